//go:build unix

package crash_test

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
)

// A notice is what a watcher told of a call, or of one of its steps.
type notice struct {
	Call    idempotency.ID
	Attempt string
	Began   time.Time // the attempt
	Finding idempotency.Effect
}

func (n notice) saysOwed() bool { return n.Finding == idempotency.EffectNone }

// isFalse judges a notice by its own attempt and those before it. A later one may pay what
// was owed: a claim that led to no run can be withdrawn after a watcher has told of it.
func (n notice) isFalse(runs []run) bool {
	if n.saysOwed() {
		return slices.ContainsFunc(runs, func(r run) bool {
			return r.Effects > 0 && (r.Attempt == n.Attempt || r.Started.Before(n.Began))
		})
	}
	return n.Finding == idempotency.EffectDone && effects(runs) == 0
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
			p.post("notices", notice{cmp.Or(u.StepOf, u.ID), u.Attempt, u.Time, u.Finding}, &struct{}{})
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

func (l *ledger) noticesOf(invoice int) []notice {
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
	notices := w.ledger.noticesOf(in.invoice)
	if in.route == watched && !in.last.fromMark {
		return !slices.ContainsFunc(notices, notice.saysOwed)
	}
	return len(notices) == 0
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
	return in.route == watched && slices.ContainsFunc(w.ledger.noticesOf(in.invoice), func(n notice) bool { return n.isFalse(runs) })
}

func TestANoticeIsJudgedByItsOwnAttemptAndThoseBefore(t *testing.T) {
	began := time.Now()
	before, after := began.Add(-time.Second), began.Add(time.Second)
	owed := notice{Attempt: "told", Began: began, Finding: idempotency.EffectNone}
	done := notice{Attempt: "told", Began: began, Finding: idempotency.EffectDone}

	assert.True(t, owed.isFalse([]run{{Attempt: "told", Started: after, Effects: 1}}))
	assert.True(t, owed.isFalse([]run{{Attempt: "earlier", Started: before, Effects: 1}}))
	assert.False(t, owed.isFalse([]run{{Attempt: "told", Started: after}}))
	assert.False(t, owed.isFalse([]run{{Attempt: "later", Started: after, Effects: 1}}))
	assert.True(t, done.isFalse([]run{{Attempt: "told", Started: after}}))
	assert.False(t, done.isFalse([]run{{Attempt: "told", Started: after, Effects: 1}}))
}
