package sim

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemclient"
)

// An answer is what a caller was told. It is zero if the connection broke.
type answer struct {
	status     int
	code       string // of a refusal
	author     string // the call that a result names
	nothingRan bool   // as idemclient reads it
}

func (a answer) success() bool { return a.status == http.StatusOK }

// call sends a request once, through the real client. Retries are moves of their own.
func (w *world) call(a *actor) {
	w.locked(func() {
		a.key.calls, a.sentAfter = append(a.key.calls, a), a.key.resolved
		w.tracef("%s: sent to %s's %v: %+v", a.name, a.process.name, a.front, a.request)
	})
	got := a.send(w.handler(a.process.guard, a.front))
	w.locked(func() {
		a.answer = got
		w.tracef("%s: gets %d %s%s", a.name, got.status, got.code, got.author)
		w.checkAnswer(a)
		w.countAnswer(a)
	})
}

func (a *actor) send(handler http.Handler) answer {
	body, _ := json.Marshal(a.request)
	r, _ := http.NewRequestWithContext(a.in(context.Background()), http.MethodPost, "/pay", bytes.NewReader(body))
	r.Header = http.Header{"Idempotency-Key": {a.Key}, "Authorization": {fmt.Sprint(a.Caller)}, "Content-Type": {"application/json"}}

	client := idemclient.Transport{Base: connection{handler, a.process}, MaxAttempts: 1}
	resp, err := client.RoundTrip(r)
	got := answer{nothingRan: errors.Is(idemclient.Check(resp, err), idemclient.ErrFailed)}
	if err == nil {
		defer resp.Body.Close()
		got.status, got.code = resp.StatusCode, resp.Header.Get("Idempotency-Error")
		if got.code == "" && json.NewDecoder(resp.Body).Decode(&got.author) != nil {
			got.author = "an unreadable body"
		}
	}
	return got
}

// A connection takes a request to a handler without a network.
type connection struct {
	handler http.Handler
	process *process
}

var errConnectionBroke = errors.New("the connection broke")

func (c connection) RoundTrip(r *http.Request) (resp *http.Response, err error) {
	defer func() {
		if c.process.brokeOff(recover()) {
			resp, err = nil, errConnectionBroke
		}
	}()
	recorder := httptest.NewRecorder()
	c.handler.ServeHTTP(recorder, r)
	return recorder.Result(), nil
}

// brokeOff reports whether a caller is left with no answer, given what its call panicked with.
func (p *process) brokeOff(panicked any) bool {
	if panicked != nil && panicked != http.ErrAbortHandler { //nolint:errorlint // net/http compares it by identity too
		panic(panicked)
	}
	return panicked != nil || p.dead()
}

// operate has an operator look at each record of a key, and settle it if they can.
func (w *world) operate(a *actor) {
	var records []idempotency.ID
	w.locked(func() { records = a.key.records })
	for _, id := range records {
		w.resolve(a, id)
		if a.manner == hasty {
			break // without noticing that a nested Do has a record of its own
		}
	}
}

func (w *world) resolve(a *actor, id idempotency.ID) {
	ctx, guard := a.in(context.Background()), a.process.guard
	info, err := guard.Lookup(ctx, id)
	if err != nil && info.State != idempotency.StateFreed || info.State == idempotency.StateRunning {
		return
	}
	if info.Final && a.manner != hasty {
		ctx = idempotency.WithOverrule(ctx, info.Time) // one who has checked may correct any result
	}
	time.Sleep(a.before)
	var owner, doer *actor
	var didNotHappen bool
	w.locked(func() {
		if owner = w.owners[info.Attempt]; owner == nil {
			return // a result that a watcher or an operator has saved in its own name
		}
		if didNotHappen = info.State != idempotency.StateFreed && a.believesNothingHappened(info, owner); didNotHappen {
			owner.cleared = true
			// A nested Do that has run is guarded by its own record, whatever becomes of this one.
			guarded := owner.inner != nil && owner.inner.ran
			a.key.misled = a.key.misled || a.manner == hasty && !guarded
		} else {
			doer = a.findsEffectOf(owner)
		}
	})
	time.Sleep(a.after)

	var did milestone
	switch {
	case didNotHappen:
		did = operatorFreed
		_, err = guard.ResolveDidNotHappen(ctx, id, info.Attempt, "not in the ledger")
	case doer != nil:
		did = operatorSaved
		err = guard.ResolveHappened(ctx, id, info.Attempt, successOf(doer.name), "in the ledger")
	default:
		return
	}
	w.locked(func() {
		result := "done"
		switch {
		case errors.Is(err, idempotency.ErrNotResolvable):
			did, result = operatorRefused, "refused"
		case err != nil:
			did, result = operatorInDoubt, "not confirmed"
		case !didNotHappen:
			a.key.resolved = a
		}
		w.reached[did]++
		w.tracef("%s (%v): saw %s's record %s, resolves it with happened=%v: %s",
			a.name, a.manner, owner.name, info.State, !didNotHappen, result)
	})
}

func (a *actor) believesNothingHappened(info idempotency.RecordInfo, owner *actor) bool {
	switch {
	case a.manner == hasty:
		return true
	case len(a.key.ledger) > 0:
		return false
	case a.manner == knowing && owner.inner != nil:
		return owner.ended && !owner.inner.mayLand
	case a.manner == knowing:
		return owner.ran && !owner.mayLand
	}
	return info.SettlesIn == 0 && (info.State != idempotency.StateDone || owner.ended)
}

// findsEffectOf returns the call whose effect the operator takes for the owner's, or nil.
func (a *actor) findsEffectOf(owner *actor) *actor {
	if len(a.key.ledger) == 0 {
		return nil
	}
	doer := a.key.ledger[0]
	if doer == owner.worker() || a.manner == patient && doer.request == owner.request {
		return doer
	}
	return nil
}
