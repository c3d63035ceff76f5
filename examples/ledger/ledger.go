package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// No constraint here knows of keys: only the guard stops a second booking.
const schema = `
SELECT pg_advisory_xact_lock(1);
CREATE TABLE IF NOT EXISTS accounts (
	name    text PRIMARY KEY,
	balance bigint NOT NULL CHECK (balance >= 0)
);
CREATE TABLE IF NOT EXISTS transfers (
	id     bigserial PRIMARY KEY,
	payer  text NOT NULL REFERENCES accounts,
	payee  text NOT NULL REFERENCES accounts,
	amount bigint NOT NULL
);
INSERT INTO accounts SELECT unnest(ARRAY['alice', 'bob']), 1000000 WHERE NOT EXISTS (SELECT FROM accounts)`

const (
	checkViolation      = "23514"
	foreignKeyViolation = "23503"
)

type transfer struct {
	ID     int64  `json:"id"`
	From   string `json:"from"`
	To     string `json:"to"`
	Amount int64  `json:"amount"`
}

func createTransfer(w http.ResponseWriter, r *http.Request) {
	var t transfer
	if err := json.NewDecoder(r.Body).Decode(&t); err != nil || t.Amount <= 0 || t.From == t.To {
		http.Error(w, "send JSON with two accounts, from and to, and a positive amount", http.StatusBadRequest)
		return
	}

	// Any error status rolls back what book has written, and is saved.
	err := book(r.Context(), &t)
	pgErr, _ := errors.AsType[*pgconn.PgError](err)
	switch {
	case err == nil:
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		_ = json.NewEncoder(w).Encode(t)
	case pgErr != nil && pgErr.Code == checkViolation:
		http.Error(w, "insufficient funds", http.StatusPaymentRequired)
	case pgErr != nil && pgErr.Code == foreignKeyViolation:
		http.Error(w, "no such account", http.StatusNotFound)
	default:
		// This one may pass, and the rollback leaves nothing, so let the retry run.
		slog.Error("booking failed", "error", err)
		idempotency.Declare(r.Context(), idempotency.EffectNone)
		http.Error(w, "the ledger is unavailable; send the request again", http.StatusServiceUnavailable)
	}
}

func book(ctx context.Context, t *transfer) error {
	tx, ok := sqlstore.TxFromContext(ctx)
	if !ok {
		return errors.New("the route is not transactional")
	}
	// Locking in the order of the names keeps opposite transfers from deadlocking.
	const lock = `SELECT FROM accounts WHERE name IN ($1, $2) ORDER BY name FOR NO KEY UPDATE`
	const add = `UPDATE accounts SET balance = balance + $2 WHERE name = $1`
	if _, err := tx.ExecContext(ctx, lock, t.From, t.To); err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, add, t.To, t.Amount); err != nil {
		return fmt.Errorf("credit: %w", err)
	}
	if _, err := tx.ExecContext(ctx, add, t.From, -t.Amount); err != nil {
		return fmt.Errorf("debit: %w", err)
	}
	return tx.QueryRowContext(ctx, `INSERT INTO transfers (payer, payee, amount) VALUES ($1, $2, $3) RETURNING id`,
		t.From, t.To, t.Amount).Scan(&t.ID)
}

func listAccounts(db *sql.DB) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var balances string
		if err := db.QueryRowContext(r.Context(), `SELECT json_object_agg(name, balance) FROM accounts`).Scan(&balances); err != nil {
			http.Error(w, "the ledger is unavailable", http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintln(w, balances)
	}
}
