package sim

import (
	"context"
	"slices"
	"strconv"

	"github.com/idempotency/idempotency"
)

// checkTaskStart judges a task that is about to run. The caller holds mu.
func (w *world) checkTaskStart(a *actor) {
	if kind := a.task.kind; a.process.dead() || kind != plainTask && kind != reconciledTask {
		return
	}
	for _, earlier := range a.task.runs {
		if !earlier.harmless && !earlier.cleared && !w.isForgotten(a.key) {
			w.violate(ranAgainUnasked, "%s after %s", a.name, earlier.name)
		}
	}
}

// finishOrder retries an order on the healed store, with an operator if it may need one, until it has ended.
func (w *world) finishOrder(o *order, inspector *process) {
	next := func(name string, kind moveKind) *actor {
		return &actor{move: move{name: name + o.key, kind: kind}, key: &o.keyTruth, truth: o, process: inspector}
	}
	// Each round gets past one step at least, or reopens the call.
	for round := 0; !w.place(next("last"+strconv.Itoa(round)+"-", moveClient)); round++ {
		if w.happened > 0 && w.restsOnMark(o, inspector) {
			return
		}
		if round > branches*len(o.tasks) || o.needsNoOperator() {
			// The effects of a forgotten run can lead an operator to settle a later run's steps in a way that no retry gets past.
			w.locked(func() {
				w.violateUnlessForgotten(&o.keyTruth, neverEnds, "%s: %s", o.key, o.calls[len(o.calls)-1].answer.code)
			})
			return
		}
		w.settleOrder(next("operator-", moveOrderOperator))
	}
}

// restsOnMark reports whether the call or a step has only a mark, with which an order cannot go on.
func (w *world) restsOnMark(o *order, inspector *process) bool {
	isMark := func(info idempotency.RecordInfo) bool { return info.Front == "" }
	id := idempotency.RecordID(idempotency.SingleCaller(nil), o.key)
	call, err := inspector.guard.Lookup(context.Background(), id)
	steps, _ := inspector.guard.Steps(context.Background(), id)
	return err == nil && isMark(call) || slices.ContainsFunc(steps, isMark)
}

// checkOrder judges the answers that an order got, now that no more effects can land. The caller holds mu.
func (w *world) checkOrder(o *order) {
	for i, a := range o.calls {
		// Without steps a decline is given even if it is not saved yet. If it never is, a later call may run.
		stage, err := strconv.Atoi(a.answer.author)
		if err == nil && o.doerOf(stage) != nil && !slices.Contains(o.calls[i+1:], o.doerOf(stage)) {
			w.violateUnlessForgotten(&o.keyTruth, effectHidden, "%s was declined at stage %d, which %s has done", a.name, stage, o.doerOf(stage).name)
		}
		if a.answer.nothingRan && a.answer.author == "" && a.landed {
			w.violate(toldNothingRan, "%s got %d %s", a.name, a.answer.status, a.answer.code)
		}
	}
}
