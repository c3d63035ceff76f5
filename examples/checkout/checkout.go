package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// resumeFor must be shorter than the payment provider keeps its keys.
const resumeFor = 12 * time.Hour

// No constraint here knows of keys: only the guard stops a second order.
const schema = `
SELECT pg_advisory_xact_lock(1);
CREATE TABLE IF NOT EXISTS stock (item text PRIMARY KEY, price bigint NOT NULL, units bigint NOT NULL);
CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, item text NOT NULL REFERENCES stock, email text NOT NULL);
INSERT INTO stock SELECT 'book', 2500, 1000 WHERE NOT EXISTS (SELECT FROM stock)`

var (
	errSoldOut  = errors.New("the item is not in stock")
	errDeclined = errors.New("the card was declined")
)

type cart struct {
	Item  string `json:"item"`
	Card  string `json:"card"`
	Email string `json:"email"`
}

type order struct {
	ID     int64  `json:"id"`
	Price  int64  `json:"price"`
	Charge string `json:"charge"`
	Mail   string `json:"mail"`
}

func (s shop) checkout(w http.ResponseWriter, r *http.Request) {
	var c cart
	if err := json.NewDecoder(r.Body).Decode(&c); err != nil || c.Item == "" || c.Card == "" || c.Email == "" {
		http.Error(w, "send JSON with an item, a card and an email", http.StatusBadRequest)
		return
	}
	switch o, err := s.place(r.Context(), c); {
	case err == nil:
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		_ = json.NewEncoder(w).Encode(o)
	case errors.Is(err, errSoldOut):
		http.Error(w, err.Error(), http.StatusNotFound)
	case errors.Is(err, errDeclined):
		http.Error(w, err.Error(), http.StatusPaymentRequired)
	default: // with Resume a 5xx is not saved, so the retry goes on
		slog.Error("checkout stopped", "error", err)
		http.Error(w, "send the request again, with the same key", http.StatusServiceUnavailable)
	}
}

// place runs from the top in every attempt, and a step that is done only returns
// its saved result. So all that may vary, such as the price, is read in a step.
func (s shop) place(ctx context.Context, c cart) (order, error) {
	// The rows commit together with the step's record, or not at all. After any error
	// but errSoldOut, such as a deadlock, the retry runs the step again.
	o, err := idempotency.Step(ctx, idempotency.Task[cart, order]{
		Name: "reserve", Params: c, Transactional: true, Errors: []error{errSoldOut},
	}, reserve)
	if err != nil {
		return o, err
	}

	// This provider honours keys, so a lost charge is simply sent again.
	o.Charge, err = idempotency.Step(ctx, idempotency.Task[charge, string]{
		Name: "charge", Params: charge{c.Card, o.Price}, Resume: resumeFor, Errors: []error{errDeclined},
	}, s.chargeCard)
	if errors.Is(err, errDeclined) {
		if _, err := idempotency.Step(ctx, idempotency.Task[int64, bool]{Name: "cancel", Params: o.ID, Transactional: true}, cancel); err != nil {
			return o, err
		}
	}
	if err != nil {
		return o, err
	}

	// This one does not, so a lost mail is looked up first.
	o.Mail, err = idempotency.Step(ctx, idempotency.Task[message, string]{
		Name: "mail", Params: message{c.Email, o.ID}, Reconcile: s.findMail, Labels: []string{"order"},
	}, s.sendMail)
	return o, err
}

func reserve(ctx context.Context, c cart) (o order, err error) {
	tx, _ := sqlstore.TxFromContext(ctx)
	err = tx.QueryRowContext(ctx, `UPDATE stock SET units = units - 1 WHERE item = $1 AND units > 0 RETURNING price`, c.Item).Scan(&o.Price)
	if errors.Is(err, sql.ErrNoRows) {
		return o, errSoldOut
	}
	if err == nil {
		err = tx.QueryRowContext(ctx, `INSERT INTO orders (item, email) VALUES ($1, $2) RETURNING id`, c.Item, c.Email).Scan(&o.ID)
	}
	return o, err
}

func cancel(ctx context.Context, id int64) (bool, error) {
	tx, _ := sqlstore.TxFromContext(ctx)
	_, err := tx.ExecContext(ctx, `
		WITH gone AS (DELETE FROM orders WHERE id = $1 RETURNING item)
		UPDATE stock SET units = units + 1 FROM gone WHERE stock.item = gone.item`, id)
	return err == nil, err
}
