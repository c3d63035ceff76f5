package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"log/slog"
	"net/http"
	"slices"
	"sync"

	"github.com/idempotency/idempotency"
)

// cardLimit is the largest amount, in cents, that the pretend card accepts.
const cardLimit = 1_000_000

type charge struct {
	ID       string `json:"id"`
	Amount   int64  `json:"amount"`
	Currency string `json:"currency"`
	Refunded bool   `json:"refunded"`
}

type failure struct {
	Error string `json:"error"`
}

// A chargeBook keeps the charges. Its handlers know nothing of keys: each call of create is a new charge.
type chargeBook struct {
	// bank stands for the payment provider, which calls done once it has done the thing named.
	bank func(ctx context.Context, name string, done func()) error

	mu      sync.Mutex
	charges []charge
}

func pretendBank(_ context.Context, name string, done func()) error {
	done()
	slog.Info("the bank made a " + name)
	return nil
}

func (b *chargeBook) routes(guard *idempotency.Guard) http.Handler {
	once := guard.Middleware(idempotency.Route{Required: true})
	mux := http.NewServeMux()
	mux.Handle("POST /charges", once(http.HandlerFunc(b.create)))
	mux.Handle("POST /charges/{id}/refund", once(http.HandlerFunc(b.refund)))
	mux.HandleFunc("GET /charges", b.list)
	return mux
}

func (b *chargeBook) create(w http.ResponseWriter, r *http.Request) {
	var in struct {
		Amount   int64
		Currency string
	}
	if err := json.NewDecoder(r.Body).Decode(&in); err != nil || in.Amount <= 0 || len(in.Currency) != 3 {
		// Nothing was charged, so the corrected request may use the same key.
		idempotency.Declare(r.Context(), idempotency.EffectNone)
		answer(w, http.StatusBadRequest, failure{"send JSON with a positive amount in cents and a three-letter currency"})
		return
	}
	if in.Amount > cardLimit {
		answer(w, http.StatusPaymentRequired, failure{"the card was declined"})
		return
	}

	c := charge{ID: "ch_" + rand.Text()[:12], Amount: in.Amount, Currency: in.Currency}
	err := b.bank(r.Context(), "charge", func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.charges = append(b.charges, c)
	})
	if err != nil { // the card may have been charged all the same
		idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		answer(w, http.StatusBadGateway, failure{"the bank did not confirm the charge"})
		return
	}
	answer(w, http.StatusCreated, c)
}

func (b *chargeBook) refund(w http.ResponseWriter, r *http.Request) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch i := slices.IndexFunc(b.charges, func(c charge) bool { return c.ID == r.PathValue("id") }); {
	case i < 0:
		answer(w, http.StatusNotFound, failure{"no such charge"})
	case b.charges[i].Refunded:
		answer(w, http.StatusConflict, failure{"the charge has been refunded already"})
	default:
		b.charges[i].Refunded = true
		answer(w, http.StatusOK, b.charges[i])
	}
}

func (b *chargeBook) list(w http.ResponseWriter, _ *http.Request) {
	b.mu.Lock()
	charges := append([]charge{}, b.charges...)
	b.mu.Unlock()
	answer(w, http.StatusOK, charges)
}

func answer[T charge | []charge | failure](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}
