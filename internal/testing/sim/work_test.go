package sim

import (
	"context"
	"net/http"
	"time"

	"github.com/idempotency/idempotency"
)

// work is what the guard protects, behind every front. It returns an HTTP status.
// It keeps the user's side of the bargain: no effect lands later than Settle after
// its context has ended.
func (w *world) work(ctx context.Context, got request) int {
	a := actorOf(ctx)
	w.locked(func() {
		w.tracef("%s: work starts (%v)", a.name, a.does)
		w.checkStart(a, got)
		a.ran, a.mayLand = true, a.does.effect != never
	})
	defer w.locked(func() { a.ended = true })

	select {
	case <-time.After(a.before):
	case <-ctx.Done():
	case <-a.process.life.Done():
		w.locked(func() { w.reached[crashedAtWork]++ })
	}
	if ctx.Err() != nil || a.process.dead() {
		w.locked(func() { a.mayLand = false })
		return http.StatusGatewayTimeout
	}
	w.takeEffect(ctx, a)

	if a.does.ending == panics {
		panic(http.ErrAbortHandler)
	}
	time.Sleep(a.after)
	switch a.does.ending {
	case overruns:
		time.Sleep(timeout)
	case fails:
		w.locked(func() { w.reached[failedUndeclared]++ })
		return http.StatusInternalServerError
	case rejects:
		// The middleware frees an intent after a 4xx that comes in time. Do does not.
		w.locked(func() { a.harmless = w.intent && a.front == viaMiddleware && ctx.Err() == nil })
		return http.StatusBadRequest
	case declaresNone:
		w.locked(func() { a.harmless = true })
		idempotency.Declare(ctx, idempotency.EffectNone)
		return http.StatusServiceUnavailable
	case declaresUnknown:
		idempotency.Declare(ctx, idempotency.EffectUnknown)
		return http.StatusBadGateway
	case succeeds, panics:
	}
	return http.StatusOK
}

func (w *world) takeEffect(ctx context.Context, a *actor) {
	tx, inTransaction := idempotency.TxFromContext(ctx)
	switch {
	case a.does.effect == never:
	case inTransaction:
		tx.(*transaction).staged = a
		w.locked(func() { a.mayLand = false }) // freeing the key stops the commit
	case a.does.effect == afterReturning:
		deadline, _ := ctx.Deadline()
		w.running.Go(func() {
			time.Sleep(min(3*a.after, time.Until(deadline)+settle-time.Millisecond))
			w.land(a)
		})
	default:
		w.land(a)
	}
}

// land enters an effect in the ledger.
func (w *world) land(a *actor) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if a.task != nil {
		w.landTask(a)
		return
	}
	w.tracef("%s: EFFECT on %s", a.name, a.Key)
	w.checkEffect(a)
	a.landed, a.mayLand = true, false
	a.key.ledger = append(a.key.ledger, a)
}

// lookUp is the reconcile hook behind every front. It reads the ledger, and
// returns the name of the call whose effect is there.
func (w *world) lookUp(ctx context.Context) (name string, err error) {
	a := actorOf(ctx)
	time.Sleep(a.after / 3)
	w.locked(func() {
		switch ledger := a.key.ledger; {
		case len(ledger) == 0:
			err = idempotency.ErrDidNotHappen
			for _, call := range a.key.calls {
				worker := call.worker()
				worker.cleared = worker.cleared || worker.ran
			}
		case ledger[0].request != a.request:
			err = idempotency.ErrRequestMismatch
		default:
			name = ledger[0].name
			w.reached[reconciled]++
		}
		w.tracef("%s: the hook finds %q, %v", a.name, name, err)
	})
	time.Sleep(a.before / 3)
	return name, err
}
