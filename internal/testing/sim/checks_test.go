package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/idempotency/idempotency"
)

// A violation is a way in which a history can break the guarantee.
type violation string

// Duplicates and mix-ups.
const (
	twoEffects       violation = "two effects"
	bothBranches     violation = "a step and its fall-back both took effect"
	ranAgainUnasked  violation = "ran again, though nobody had said that the last run had no effect"
	ranAfterResolved violation = "ran after an operator had supplied the result"
	successForgotten violation = "a success was forgotten"
	wrongRequest     violation = "the work got the wrong request"
	wrongResponse    violation = "a caller got another's response"
	toldNothingRan   violation = "told that nothing ran, though it did"
)

// Omissions.
const (
	successWithoutEffect violation = "a success with no effect behind it"
	effectHidden         violation = "a stale failure hides the effect"
	failureBelieved      violation = "a failure that nobody vouched for was saved, under an intent or beside a look-up"
	blockedForNothing    violation = "blocked, though nothing ran"
	freedRecordCameBack  violation = "a freed failure came back, though no retry had taken the key"
	neverAtRest          violation = "never at rest"
	stageSkipped         violation = "a step was skipped"
	neverEnds            violation = "an order never ends"
)

// Of near repeats.
const (
	ranBesideRecord violation = "another spelling ran, though the first one's record stands"
	heldByNothing   violation = "another spelling was refused, though no record stands"
	groupListed     violation = "a group was listed as work"
)

// Of a watcher.
const (
	noticeLost   violation = "a notice was lost"
	falseFinding violation = "a finding was false"
	watcherFreed violation = "a watcher took a key from its attempt"
)

// Of a store that loses writes.
const (
	lossUntold    violation = "nobody was told of a loss"
	lossToldTwice violation = "a loss was told twice"
)

// violate notes a violation. The caller holds mu, as do those of the next three checks.
func (w *world) violate(v violation, format string, args ...any) {
	if _, seen := w.broken[v]; !seen {
		w.broken[v] = fmt.Sprintf(format, args...)
		w.tracef("BROKEN: %s: %s", v, w.broken[v])
	}
}

// checkStart judges work that is about to start.
func (w *world) checkStart(a *actor, got request) {
	if got != a.request || a.ran {
		w.violate(wrongRequest, "%s got %+v, and had run before: %v", a.name, got, a.ran)
	}
	if a.process.dead() {
		return // it only unwinds, and has no effect
	}
	// An operator's guard remembers the record, but only the first run's remembers its other spellings.
	if a.sentAfter != nil && !w.forgot(a.sentAfter.process) && (!w.respelt || !w.isForgotten(a.key)) {
		w.violate(ranAfterResolved, "%s after %s", a.name, a.sentAfter.name)
	}
	if w.transactional {
		return // any number may start, since only one can commit
	}
	for _, call := range a.key.calls {
		if earlier := call.worker(); earlier.ran && !earlier.harmless && !earlier.cleared && !w.forgot(earlier.process) {
			w.violate(ranAgainUnasked, "%s after %s", a.name, earlier.name)
		}
	}
}

// checkEffect judges an effect that is about to land.
func (w *world) checkEffect(a *actor) {
	if len(a.key.ledger) > 0 && !a.key.misled {
		w.violateUnlessForgotten(a.key, twoEffects, "%s and %s", a.key.ledger[0].name, a.name)
	}
}

// checkAnswer judges an answer as the caller gets it.
func (w *world) checkAnswer(a *actor) {
	if a.answer.author == "" {
		return
	}
	switch author := a.key.workerNamed(a.answer.author); {
	case author == nil || author.request != a.request:
		w.violate(wrongResponse, "%s got %q", a.name, a.answer.author)
	case a.answer.success() && !author.landed:
		w.violate(successWithoutEffect, "%s got %s's", a.name, author.name)
	case author != a.worker() && author.does.ending == fails && !a.answer.success() && w.doubtsFailures(a):
		w.violate(failureBelieved, "%s got %s's", a.name, author.name)
	}
}

// doubtsFailures reports whether a call's record must not keep a failure of which nothing was declared.
func (w *world) doubtsFailures(a *actor) bool {
	if a.front == viaNestedDo {
		return w.intent && !w.transactional // the middleware around it has no look-up, and no transaction
	}
	return w.intent || w.reconcile && !w.transactional
}

func (k *keyTruth) workerNamed(name string) *actor {
	for _, call := range k.calls {
		if call.worker().name == name {
			return call.worker()
		}
	}
	return nil
}

// checkEnd judges the world at rest, through a new guard on the healed store.
func (w *world) checkEnd() {
	inspector := w.newProcess("inspector")
	if w.watched {
		w.checkNotices(inspector)
	}
	if w.lossy {
		w.checkLossesTold(inspector)
	}
	for _, o := range w.orders {
		w.finishOrder(o, inspector)
		w.locked(func() { w.checkOrder(o) })
	}
	for _, name := range keys {
		key := w.keys[name]
		if len(key.calls) == 0 {
			continue
		}
		for _, id := range key.records {
			info, err := inspector.guard.Lookup(context.Background(), id)
			w.locked(func() { w.checkRecord(key, info, err) })
		}
		w.checkLastRetry(name, inspector)
		w.locked(func() {
			// Only now is it known whether a commit that was in doubt has landed.
			for _, a := range key.calls {
				if a.answer.nothingRan && a.worker().landed {
					w.violate(toldNothingRan, "%s got %d %s", a.name, a.answer.status, a.answer.code)
				}
			}
		})
	}
	if w.respelt {
		w.checkSpellingsOverTime(inspector)
	}
	w.shutDown(inspector)
}

func (w *world) checkRecord(key *keyTruth, info idempotency.RecordInfo, err error) {
	owner := w.owners[info.Attempt]
	switch {
	case errors.Is(err, idempotency.ErrNotFound), info.State == idempotency.StateAbandoned:
	case err != nil || info.State == idempotency.StateRunning:
		w.violate(neverAtRest, "a record is %s: %v", info.State, err)
	case owner == nil && info.State == idempotency.StateDone: // saved in its finder's name
	case owner.freed && w.happened == 0 && len(key.ledger) == 0:
		w.violate(freedRecordCameBack, "%s's is %s", owner.name, info.State)
	case info.State == idempotency.StateUnknown && !owner.process.dead() && !key.mayComeBack && (!owner.ran || owner.harmless):
		w.violate(blockedForNothing, "%s's record is unknown", owner.name)
	}
}

// checkLastRetry sends one more retry, to see what the key will say from now on.
func (w *world) checkLastRetry(name string, inspector *process) {
	key := w.keys[name]
	retry := &actor{key: key, process: inspector, move: move{
		name: "last-" + name, does: behaviour{atOnce, succeeds}, request: request{Key: name, Amount: usualAmount},
	}}
	taker, tookEffect := key.taker, len(key.ledger) > 0
	if tookEffect {
		retry.request, retry.front = key.ledger[0].request, key.ledger[0].front
	} else if taker != nil {
		retry.request, retry.front = taker.request, taker.front
	}
	// A guard that dies with a claim cannot tell anyone that it ran nothing.
	mustBeFree := !key.mayComeBack && !slices.ContainsFunc(key.calls, func(a *actor) bool { return a.worker().ran || a.process.dead() })

	w.call(retry)

	w.mu.Lock()
	defer w.mu.Unlock()
	ran, author := retry.worker().ran, key.workerNamed(retry.answer.author)
	switch {
	case mustBeFree && !ran:
		w.violate(blockedForNothing, "%s got %d %s", retry.name, retry.answer.status, retry.answer.code)
	case ran && taker != nil && taker.ran && taker.landed && taker.caller().answer.success() && !taker.process.dead():
		// This holds even against a hasty operator.
		w.violate(successForgotten, "%s ran after %s, and no other call had taken the key", retry.name, taker.name)
	case tookEffect && author != nil && !author.landed && !key.misled:
		w.violateUnlessForgotten(key, effectHidden, "%s got %s's", retry.name, author.name)
	}
}
