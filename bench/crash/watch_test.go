//go:build unix

package crash_test

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
)

// A notice is what a watcher told of a call, or of one of its steps.
type notice struct {
	Call    idempotency.ID
	Finding idempotency.Effect
}

func recordOf(invoice int) idempotency.ID { return idempotency.RecordID("", keyOf(invoice)) }

func (p payer) watch(guard *idempotency.Guard) error {
	return guard.Watch(context.Background(), idempotency.WatchConfig{
		Every: lease / 2,
		Reconcile: map[string]func(context.Context, idempotency.Unsettled) (*idempotency.Response, error){
			"POST " + string(watched): func(_ context.Context, u idempotency.Unsettled) (*idempotency.Response, error) {
				return p.find("/records/" + u.ID.String())
			},
		},
		Notify: func(_ context.Context, u idempotency.Unsettled) error {
			p.post("notices", notice{cmp.Or(u.StepOf, u.ID), u.Finding}, &struct{}{})
			return nil
		},
	})
}

func (l *ledger) lookUpRecord(w http.ResponseWriter, r *http.Request) {
	l.mu.Lock()
	invoice, ok := l.invoices[r.PathValue("id")]
	l.mu.Unlock()
	if !ok {
		http.NotFound(w, r)
		return
	}
	r.SetPathValue("invoice", strconv.Itoa(invoice))
	l.lookUp(w, r)
}

func (l *ledger) noticesOf(invoice int) []idempotency.Effect {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.notices[recordOf(invoice)])
}

// awaitsWatcher reports whether in is unknown, and the watchers still owe something.
// With a look-up that is the result, or else a notice that nothing happened.
func (w *world) awaitsWatcher(in *intent) bool {
	if !w.setup.watch || in.last.code != codeUnknown {
		return false
	}
	findings := w.ledger.noticesOf(in.invoice)
	if in.route == watched && !in.last.fromMark {
		return !slices.Contains(findings, idempotency.EffectNone)
	}
	return len(findings) == 0
}

// awaitWatchers asks again for what is unknown. A retry settles nothing on these routes.
func (w *world) awaitWatchers(intents []*intent) {
	left := slices.Clone(intents)
	for began := time.Now(); len(left) > 0 && time.Since(began) < patience; time.Sleep(lease) {
		left = slices.DeleteFunc(left, func(in *intent) bool { return !w.awaitsWatcher(in) })
		w.askAgain(left)
	}
}

func (w *world) hasFalseNotice(in *intent, runs []run) bool {
	findings, paid := w.ledger.noticesOf(in.invoice), effects(runs) > 0
	return in.route == watched &&
		(paid && slices.Contains(findings, idempotency.EffectNone) || !paid && slices.Contains(findings, idempotency.EffectDone))
}
