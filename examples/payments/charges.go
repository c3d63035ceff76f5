package main

import (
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

// A chargeBook stands in for a payment provider. Its handlers know nothing of
// keys: each call of create is a new charge.
type chargeBook struct {
	mu      sync.Mutex
	charges []charge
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
	b.mu.Lock()
	b.charges = append(b.charges, c)
	b.mu.Unlock()
	slog.Info("charged", "id", c.ID, "amount", c.Amount, "currency", c.Currency)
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
