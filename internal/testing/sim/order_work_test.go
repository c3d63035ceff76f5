package sim

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
)

// An order is what really happened to an orderPlan.
type order struct {
	*orderPlan
	keyTruth
	tasks [][branches]task
}

// A task is one branch of a stage, over all attempts.
type task struct {
	order         *order
	stage, branch int
	kind          taskKind
	runs          []*actor
	doer          *actor             // whose effect landed
	provider      map[string]verdict // by downstream key
}

// A verdict is what a provider that honours keys remembers of one.
type verdict struct {
	declined bool
	until    time.Time
}

func newOrder(p *orderPlan) *order {
	o := &order{orderPlan: p, tasks: make([][branches]task, len(p.stages))}
	for stage, kinds := range p.stages {
		for branch, kind := range kinds {
			o.tasks[stage][branch] = task{order: o, stage: stage, branch: branch, kind: kind}
		}
	}
	return o
}

func (t *task) name() string { return strconv.Itoa(t.stage) + "AB"[t.branch:t.branch+1] }

// doerOf returns the run whose effect a stage has had, or nil.
func (o *order) doerOf(stage int) *actor {
	for i := range o.tasks[stage] {
		if doer := o.tasks[stage][i].doer; doer != nil {
			return doer
		}
	}
	return nil
}

func (o *order) isComplete() bool { return o.doerOf(len(o.tasks)-1) != nil }

// An order ends with paid, or with the number of the stage at which it was declined.
const paid = "paid"

var (
	errDeclined = errors.New("declined")
	errProvider = errors.New("the provider answered 500")
	errBusy     = errors.New("busy")
	savedErrors = []error{errDeclined}
)

// checkout is the resumable handler. It falls back after any error, as careless code does.
func (w *world) checkout(ctx context.Context) (string, error) {
	a := actorOf(ctx)
	for stage := range a.truth.tasks {
		if err := w.betweenSteps(ctx, a); err != nil {
			return "", err
		}
		if w.runsOtherCode(a, stage) {
			return paid, nil
		}
		if w.step(ctx, &a.truth.tasks[stage][0]) != nil && w.step(ctx, &a.truth.tasks[stage][1]) != nil {
			return strconv.Itoa(stage), nil //nolint:nilerr // a decline is an answer, to be saved
		}
	}
	return paid, w.betweenSteps(ctx, a)
}

// runsOtherCode reports whether an attempt's code lacks a stage that is done, or has renamed it.
func (w *world) runsOtherCode(a *actor, stage int) (other bool) {
	w.locked(func() {
		if other = a.truth.redeployed && a.dice != nil && a.truth.doerOf(stage) != nil && oneIn(a.dice, 4); other {
			w.tracef("%s: runs other code at stage %d", a.name, stage)
			w.reached[codeChanged]++
		}
	})
	return other
}

func (w *world) betweenSteps(ctx context.Context, a *actor) error {
	if a.dice == nil {
		return nil
	}
	switch a.dice.IntN(16) {
	case 0:
		w.locked(func() { w.reached[failedBetweenSteps]++ })
		return errBusy
	case 1:
		idempotency.Declare(ctx, idempotency.EffectNone) // which is false after a step, and must not free the key
		return errBusy
	case 2:
		panic(http.ErrAbortHandler)
	case 3, 4:
		w.pause(a)
	}
	return nil
}

// pause stops an attempt, and with it the renewals of its leases, until those have lapsed.
func (w *world) pause(a *actor) {
	d := lease + upTo(a.dice, lease)
	w.locked(func() {
		a.caller().pausedUntil = time.Now().Add(d)
		w.tracef("%s: paused for %v", a.name, d)
		w.reached[holderPaused]++
	})
	time.Sleep(d)
}

func (w *world) step(ctx context.Context, t *task) error {
	call := actorOf(ctx)
	a := &actor{move: call.move, process: call.process, key: call.key, outer: call, truth: t.order, task: t, dice: call.dice}
	a.name += "/" + t.name()
	task := w.taskOf(a)
	if w.runsOtherCode(call, t.stage) {
		task.Name += ", renamed"
	}
	name, err := idempotency.Step(a.in(ctx), task, w.perform)
	w.locked(func() {
		w.tracef("%s: Step returns %q, %v", a.name, name, err)
		if err != nil {
			return
		}
		if t.doer == nil || t.doer.name != name {
			w.violateUnlessForgotten(a.key, successWithoutEffect, "%s got %q", a.name, name)
		}
		if !a.ran && !w.healed {
			w.reached[stepReplayed]++
		}
	})
	return err
}

func (w *world) taskOf(a *actor) idempotency.Task[int, string] {
	t := a.task
	task := idempotency.Task[int, string]{
		Name: t.name(), Params: t.stage, Errors: savedErrors, Transactional: t.kind == transactionalTask, Resume: t.kind.resume(),
	}
	if t.kind == reconciledTask {
		task.Reconcile = func(context.Context, int) (name string, err error) {
			w.locked(func() {
				if t.doer == nil {
					t.clear()
					err = idempotency.ErrDidNotHappen
				} else {
					name = t.doer.name
					w.reached[taskReconciled]++
				}
				w.tracef("%s: the hook finds %q, %v", a.name, name, err)
			})
			time.Sleep(a.before / 3)
			return name, err
		}
	}
	return task
}

// clear notes that someone has said that the task's runs so far had no effect.
func (t *task) clear() {
	for _, run := range t.runs {
		run.cleared = true
	}
}

// perform is the function of every task. It keeps the same bargain as work.
func (w *world) perform(ctx context.Context, _ int) (string, error) {
	a := actorOf(ctx)
	does, before, after := a.drawBehaviour()
	w.locked(func() {
		w.tracef("%s: starts (%v: %v)", a.name, a.task.kind, does)
		w.checkTaskStart(a)
		a.ran, a.task.runs = true, append(a.task.runs, a)
	})
	if time.Sleep(before); ctx.Err() != nil || a.process.dead() {
		return "", context.DeadlineExceeded
	}

	var name string
	var err error
	key, _ := idempotency.DownstreamKey(ctx, "provider")
	switch tx, inTransaction := idempotency.TxFromContext(ctx); {
	case does.ending == declaresNone:
		w.locked(func() { a.harmless = true })
		idempotency.Declare(ctx, idempotency.EffectNone)
		return "", errBusy
	case does.ending == rejects:
		name, err = w.provide(a, key, true)
	case does.effect == never:
	case inTransaction:
		tx.(*transaction).staged, name = a, a.name
	case does.effect == afterReturning:
		deadline, _ := ctx.Deadline()
		w.running.Go(func() {
			time.Sleep(min(3*after, time.Until(deadline)+settle-time.Millisecond))
			_, _ = w.provide(a, key, false)
		})
	default:
		name, err = w.provide(a, key, false)
	}

	switch time.Sleep(after); does.ending {
	case overruns:
		w.pause(a)
	case panics:
		panic(http.ErrAbortHandler)
	case fails:
		if a.truth.resume == 0 {
			return "", context.DeadlineExceeded // a lone Do under its own key would save a plain error, and so end its order
		}
		w.locked(func() { w.reached[stepFailedUndeclared]++ })
		return "", errProvider
	case declaresUnknown:
		return "", context.DeadlineExceeded
	default:
	}
	return name, err
}

// drawBehaviour has a task go wrong in 2 runs of 5 in the contended order, and in 1 of 10 in the crowd.
func (a *actor) drawBehaviour() (does behaviour, before, after time.Duration) {
	odds := 1
	if a.truth.resume > 0 {
		odds = 4
	}
	if a.dice == nil || a.dice.IntN(10) >= odds {
		return behaviour{atOnce, succeeds}, time.Millisecond, 0
	}
	return pick(a.dice, taskBehaviours...), pauseOf(a.dice), pauseOf(a.dice)
}

// provide is a request's arrival at the provider. That of a keyed task answers a key as it did the first time.
func (w *world) provide(a *actor, key string, decline bool) (name string, err error) {
	t, fresh := a.task, true
	w.locked(func() {
		if t.kind.resume() == 0 {
			return
		}
		if v := t.provider[key]; time.Now().Before(v.until) {
			decline, fresh = v.declined, false
			w.reached[providerKnewKey]++
			return
		}
		t.provider = map[string]verdict{key: {decline, time.Now().Add(t.kind.resume() + settle)}}
	})
	if decline {
		return "", errDeclined
	}
	if fresh {
		w.land(a)
	}
	w.locked(func() { name = t.doer.name })
	return name, nil
}

// landTask enters a task's effect in the ledger. The caller holds mu.
func (w *world) landTask(a *actor) {
	t := a.task
	w.tracef("%s: EFFECT on %s", a.name, t.order.key)
	switch other := t.order.doerOf(t.stage); {
	case t.doer != nil:
		w.violateUnlessForgotten(a.key, twoEffects, "%s and %s", t.doer.name, a.name)
	case other != nil:
		w.violateUnlessForgotten(a.key, bothBranches, "%s and %s", other.name, a.name)
	case t.stage > 0 && t.order.doerOf(t.stage-1) == nil:
		w.violate(stageSkipped, "before %s", a.name)
	case t.branch > 0 && !w.healed:
		w.reached[fellBack]++
	}
	t.doer, a.landed, a.caller().landed = a, true, true
}

func diceFor(seed uint64, name string) *rand.Rand { return rand.New(rand.NewPCG(seed, hashOf(name))) }

// lookUpOrder is the reconcile hook of a resumable call.
func (w *world) lookUpOrder(ctx context.Context, _ int) (end string, err error) {
	w.locked(func() {
		if end = paid; !actorOf(ctx).truth.isComplete() {
			end, err = "", fmt.Errorf("a stage is missing: %w", idempotency.ErrDidNotHappen)
		}
	})
	return end, err
}
