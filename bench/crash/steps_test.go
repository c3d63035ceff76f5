//go:build unix

package crash_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/idempotency/idempotency"
)

// A keyedCall goes to a provider that honours keys: each key is one effect.
type keyedCall struct {
	Invoice   int
	Step, Key string
}

// serveInSteps pays between two steps that are sent under downstream keys.
func (p payer) serveInSteps(w http.ResponseWriter, r *http.Request) {
	this := runOf(r)
	keyed := func(name string) error {
		_, err := idempotency.Step(r.Context(), idempotency.Task[int, struct{}]{Name: name, Params: this.Invoice, Resume: time.Hour},
			func(ctx context.Context, invoice int) (done struct{}, _ error) {
				key, _ := idempotency.DownstreamKey(ctx, name)
				p.post("keyed", keyedCall{invoice, name, key}, &done)
				return done, nil
			})
		return err
	}
	payment := idempotency.Task[int, string]{Name: "pay", Params: this.Invoice}
	if this.Route == reconcileStep {
		payment.Reconcile = func(_ context.Context, invoice int) (string, error) {
			found, err := p.find(fmt.Sprint("/payments/", invoice))
			if err != nil {
				return "", err
			}
			return string(found.Body), nil
		}
	}

	// It tries to pay even after an error, which only the guard can stop.
	failed := keyed("hold") != nil
	body, err := idempotency.Step(r.Context(), payment, func(ctx context.Context, _ int) (string, error) {
		paid, err := p.pay(ctx, this)
		_, body := paid.response()
		return body, err
	})
	if failed || err != nil || keyed("receipt") != nil {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	w.WriteHeader(http.StatusCreated)
	io.WriteString(w, body)
}

// stepsHold checks the steps around the payment: each has one key, and none was
// left out before a later step or a result.
func (w *world) stepsHold(in *intent, runs []run) bool {
	w.ledger.mu.Lock()
	defer w.ledger.mu.Unlock()
	keys := map[string]string{}
	for _, c := range w.ledger.keyed[in.invoice] {
		if earlier, ok := keys[c.Step]; c.Key == "" || ok && earlier != c.Key {
			return false
		}
		keys[c.Step] = c.Key
	}
	held, receipted := keys["hold"] != "", keys["receipt"] != ""
	return (held || len(runs) == 0) && (effects(runs) > 0 || !receipted) && (receipted || !in.isResult(in.last))
}
