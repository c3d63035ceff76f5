package sim

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
)

const maxTries = 4

// pursue is a client that retries an order until it has ended, each time through the next guard.
func (w *world) pursue(client *actor) {
	dice := diceFor(w.seed, client.name)
	for try := range maxTries {
		a := &actor{move: client.move, key: client.key, truth: client.truth, dice: dice}
		a.name += "." + strconv.Itoa(try)
		w.locked(func() { a.process = w.processes[(a.guard+try)%w.guards] })
		if w.place(a) {
			return
		}
		time.Sleep(upTo(dice, 2*lease))
	}
}

// place sends an order once, and reports whether the answer was final.
func (w *world) place(a *actor) bool {
	o := a.truth
	w.locked(func() {
		o.calls = append(o.calls, a)
		w.tracef("%s: sends %s to %s's %v, with Resume %v", a.name, o.key, a.process.name, o.front, o.resume)
	})
	var got answer
	if o.front == viaMiddleware {
		a.request = request{Key: o.key}
		got = a.send(w.checkoutHandler(a))
	} else {
		got = w.doOrder(a)
	}
	w.locked(func() {
		a.answer = got
		w.tracef("%s: gets %s%s", a.name, got.code, got.author)
		if got.author == paid && !o.isComplete() {
			w.violateUnlessForgotten(a.key, successWithoutEffect, "%s", a.name)
		}
		if got.code != "" && !w.healed {
			w.reached[refusedWith(got.code)]++
		}
	})
	return got.author != ""
}

func (w *world) checkoutHandler(a *actor) http.Handler {
	route := idempotency.Route{Resume: a.truth.resume, Scope: idempotency.SingleCaller}
	if a.truth.reconcile {
		route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
			end, err := w.lookUpOrder(r.Context(), 0)
			return successOf(end), err
		}
	}
	return a.process.guard.Middleware(route)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		switch end, err := w.checkout(r.Context()); {
		case err != nil:
			respond(rw, http.StatusServiceUnavailable, "")
		case end != paid:
			respond(rw, http.StatusPaymentRequired, end)
		default:
			respond(rw, http.StatusOK, end)
		}
	}))
}

func (w *world) doOrder(a *actor) (got answer) {
	defer func() {
		if a.process.brokeOff(recover()) {
			got = answer{}
		}
	}()
	o := a.truth
	task := idempotency.Task[int, string]{Name: "checkout", Resume: o.resume}
	fn := func(ctx context.Context, _ int) (string, error) { return w.checkout(ctx) }
	if o.resume == 0 {
		a.task = &o.tasks[0][0]
		task, fn = w.taskOf(a), w.perform
	} else if o.reconcile {
		task.Reconcile = w.lookUpOrder
	}
	task.Key, task.Scope = o.key, idempotency.SingleCaller(nil)

	end, out, err := idempotency.Do(a.in(context.Background()), a.process.guard, task, fn)
	switch refusal, refused := errors.AsType[*idempotency.Error](err); {
	case refused:
		return answer{code: refusal.Code}
	case errors.Is(err, errDeclined) && out.Verdict != idempotency.VerdictNoEffect:
		return answer{author: "0"}
	case err != nil:
		return answer{}
	case o.resume > 0:
		return answer{author: end}
	}
	w.locked(func() {
		if doer := a.task.doer; doer != nil && doer.name != end {
			w.violateUnlessForgotten(a.key, wrongResponse, "%s got %q", a.name, end)
		}
	})
	return answer{author: paid}
}

// settleOrder has an operator settle an order's steps by the ledger, and then its call.
func (w *world) settleOrder(a *actor) {
	o, ctx, guard := a.truth, a.in(context.Background()), a.process.guard
	call, err := guard.Lookup(ctx, idempotency.RecordID(idempotency.SingleCaller(nil), o.key))
	if err != nil {
		return
	}
	if o.resume == 0 {
		w.settleTask(a, &o.tasks[0][0], call)
		return
	}
	if call.State == idempotency.StateUnknown {
		w.locked(func() { w.reached[windowClosed]++ })
	}
	steps, _ := guard.Steps(ctx, call.ID)
	for _, step := range steps {
		if step.State == idempotency.StateUnreadable {
			return // the operator's process has died
		}
		if step.Operation == "" {
			continue // a mark does not say which step it stands for
		}
		w.settleTask(a, &o.tasks[step.Operation[0]-'0'][step.Operation[1]-'A'], step)
	}
	// The steps stand, so "it did not happen" must be safe at any time, even of a saved failure.
	var result *idempotency.Response
	w.locked(func() {
		if o.isComplete() && a.before < a.after {
			result = successOf(paid)
		}
	})
	w.rule(a, call, result, callSettled, callReopened)
}

func (w *world) settleTask(a *actor, t *task, info idempotency.RecordInfo) {
	// A saved failure is final for the crowd, and the guard must refuse to free that of a step.
	if info.State == idempotency.StateRunning || info.State == idempotency.StateDone && info.Step == 0 {
		return
	}
	time.Sleep(a.before / 3)
	var result *idempotency.Response
	w.locked(func() {
		if t.doer != nil {
			result = successOf(t.doer.name)
		} else if info.SettlesIn == 0 {
			t.clear()
		}
	})
	if result != nil || info.SettlesIn == 0 || info.State == idempotency.StateDone {
		time.Sleep(a.after / 3)
		w.rule(a, info, result, taskSettled, taskFreed)
	}
}

// rule resolves a record as having happened, or without a result as not.
func (w *world) rule(a *actor, info idempotency.RecordInfo, result *idempotency.Response, saved, freed milestone) {
	ctx, did := a.in(context.Background()), saved
	var err error
	if result != nil {
		err = a.process.guard.ResolveHappened(ctx, info.ID, info.Attempt, result, "in the ledger")
	} else {
		did = freed
		_, err = a.process.guard.ResolveDidNotHappen(ctx, info.ID, info.Attempt, "not in the ledger")
	}
	w.locked(func() {
		w.tracef("%s: saw %s %s, resolves it with happened=%v: %v", a.name, info.Operation, info.State, result != nil, err)
		if err == nil && !w.healed {
			w.reached[did]++
		}
	})
}
