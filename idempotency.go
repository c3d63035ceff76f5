// Package idempotency makes a retried write safe: one intent, one effect. When
// it cannot know whether an effect took place it says so, and never guesses by
// running the work again.
//
// A [Guard] claims each key in a [Store], runs the work once, and replays the
// result to every retry. [Guard.Middleware] does that for HTTP handlers and [Do]
// for functions.
//
// # What a service needs
//
// Most services need only these:
//
//   - [New] and [Config], with a store: [NewMemoryStore] for tests, [NewRedisStore],
//     or one from package sqlstore or pgxstore. [Guard.Shutdown] before the process ends.
//   - [Guard.Middleware] and [Route] for handlers, or [Do] and [Task] for functions.
//   - [Declare], to say that work had no effect, or may have had one.
//   - [Error] and the values that it matches, such as [ErrOutcomeUnknown].
//
// Some also need:
//
//   - [Intent], for callers that send no key.
//   - [Step] and [DownstreamKey], for work with several effects.
//   - [OpenFileJournal] or an SQL store's journal, for a history of every attempt.
//   - [NewKeyring], to encrypt the records.
//   - [Guard.Watch], [Guard.List], [Guard.ResolveHappened] and [Guard.ResolveDidNotHappen],
//     to find and settle unknown outcomes. The idem command does the same from a shell.
//
// # For authors of stores and fronts
//
// A service can ignore these. A store implements [Store], and perhaps [TxStore], [Tx] or [LossyStore],
// in terms of [Record], [Write] and [Owner]; package storetest checks it. A journal
// implements [Journal] and [JournalPruner], and a source of metrics [Observer].
//
// A front guards another protocol, as the middleware guards HTTP. It describes a [Call],
// passes it to [Guard.Run] with a function that returns a [Result], and turns calls away
// with [NewError] and [Guard.Refuse]. It may also need [ResumptionFromContext] or [Guard.SetDelivered].
//
// # States
//
// A record is in one of these states:
//
//	             claim                 result saved
//	absent ───────────────▶ running ─────────────────▶ done ──TTL──▶ absent
//	   ▲                     │   │                       ▲
//	   ├──── no effect ──────┘   │ lease lapses, panic,  │ a late result, or
//	   │                         ▼ effect unknown        │ "it happened"
//	   └─ "it did not happen" ─ unknown ─────────────────┘
//
// Only a reconcile hook or an operator can say whether it happened, and [Guard.Watch]
// sees to it that one of them is asked. Work that is safe to run again, with
// [Route.Resume] and [Step], is for a time interrupted instead, and a retry goes on with it.
package idempotency

// This file has the decisions that the guarantee rests on, in the order in which a
// call meets them. docs/architecture.md says how to check them.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/timing"
)

const (
	// lateResultGrace is how long a duplicate waits on a lapsed lease before it
	// calls the outcome unknown. After an outage of the store the holder is
	// usually alive, and about to renew or to save.
	lateResultGrace = 2 * time.Second

	// freeTurns is how often a call may find the record changed under it before
	// Wait starts to count against it.
	freeTurns = 8

	// slowClaim is the time after which a claim may have been sent twice by the
	// store's client, so that a copy may still be on its way.
	slowClaim = 100 * time.Millisecond
)

// A Guard runs each write once. It is safe for concurrent use, and any number
// of guards, in any number of processes, can share a store.
type Guard struct {
	cfg          Config
	store        timedStore
	storeJournal StoreJournal // cfg.Journal, if it is one
	pending      pendingWrites
	waiters      waiters
	shadows      shadowQueue
	renewals     timing.Group // most attempts end before their first renewal

	stopRestoring func() // see LossyStore

	calls  atomic.Int64 // in Run
	closed atomic.Bool  // Shutdown has been called
}

// New returns a Guard that keeps its records in store. It reports every mistake
// in cfg at once.
func New(store Store, cfg Config) (*Guard, error) {
	err := cfg.validate()
	if store == nil {
		err = errors.Join(errors.New("idempotency: the store is nil"), err)
	}
	if err != nil {
		return nil, err
	}
	g := &Guard{cfg: cfg.withDefaults()}
	g.store.init(store, &g.cfg)
	g.storeJournal, _ = cfg.Journal.(StoreJournal)
	g.pending.g, g.waiters.g, g.renewals.Delay = g, g, g.cfg.Lease/10
	g.watchForLosses(store)
	return g, nil
}

// Shutdown refuses new calls with [ErrShuttingDown], and waits until running
// handlers have ended and every pending write has reached the store or the journal. If ctx ends
// first it says what is left; that work goes on, and Shutdown may be called
// again. Call it after [net/http.Server.Shutdown] and before closing the store's
// client.
func (g *Guard) Shutdown(ctx context.Context) error {
	g.closed.Store(true)
	defer g.logDrops(ctx)
	for pause := (timing.Pause{First: time.Millisecond, Max: 50 * time.Millisecond}); ; {
		calls := g.calls.Load() // first, since a call that ends may leave a write
		writes := g.pending.count() + g.shadows.waiting.Load()
		if calls == 0 && writes == 0 {
			g.stopRestoring()
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("idempotency: shutdown ended with %d calls running and %d writes pending: %w",
				calls, writes, ctx.Err())
		case <-time.After(pause.Next()):
		}
	}
}

// admit counts a call in, unless the guard is closed. It counts before it looks,
// so that Shutdown cannot miss a call that got in.
func (g *Guard) admit(ctx context.Context) bool {
	g.calls.Add(1)
	// A call made by a running handler is part of the work that Shutdown waits for.
	if g.closed.Load() && !holderFrom(ctx).isRunningOn(g) {
		g.calls.Add(-1)
		return false
	}
	return true
}

// Run calls fn unless the call's key has been used, and returns the one result
// that belongs to the key. It is the state machine behind [Guard.Middleware] and
// [Do], for those who build a front of their own.
//
// fn runs on the calling goroutine. Its context has the values of ctx but not
// its cancellation, and ends at the call's Timeout or when the key is found
// taken over. If fn panics, the outcome is marked unknown and the panic goes on.
//
// If fn ran, Run returns its result, even if that could not be saved yet or its
// effect is unknown. The exceptions are a transactional call that did not commit, and
// a resumable one whose result would mislead.
// Every error is an [*Error], unless the call itself is malformed.
func (g *Guard) Run(ctx context.Context, call Call, fn func(context.Context) Result) (Outcome, error) {
	if err := g.checkCall(&call); err != nil {
		return Outcome{}, err
	}
	a := attempt{g: g, call: call}
	a.open()
	defer a.close()

	var ans answer
	if !g.admit(ctx) {
		ans = a.refuse(ErrShuttingDown, "This server is shutting down and did not run the request. Send it again.", nil)
		a.report(ctx, &ans)
		return ans.forCaller(a.id)
	}
	defer g.calls.Add(-1)
	defer func() {
		// Nothing is recovered, so a panic keeps its value and its stack.
		if ans.Verdict == "" {
			ans = a.concludePanic(ctx)
		}
		a.withdrawUnusedClaim()
		a.prolongGroup(ctx, ans.Verdict)
		a.report(ctx, &ans)
	}()
	ans = a.decide(ctx, fn)
	if e := ans.refusal; e != nil && a.keepsKey() && effect.OfResponse(effect.Client, e.Status, e.Code) == effect.None {
		ans.refusal = interrupted(a.id).because(e.Err) // "nothing ran" is true of this attempt at most
	}
	return ans.forCaller(a.id)
}

// ---- The state of a record

// stateWithdrawn is the state of a claim that its owner has taken back. It stands for no record at all.
const stateWithdrawn State = "withdrawn"

// stateOf works out where a record stands, given the note that its owner has left
// beside it. A lease that has lapsed shows only that the holder is silent, so by
// itself it never frees a key.
func stateOf(held *Record, rec *record, left note) State {
	switch {
	case held.Done:
		return StateDone
	case left == noteWithdrawn:
		return stateWithdrawn
	case rec.isFreedMark():
		return StateFreed
	case held.Lease > 0:
		return StateRunning
	case rec.has(flagTransactional) && left != noteGaveUp:
		return StateAbandoned // its writes commit with its result or not at all, so there are none
	case rec.window != nil && !rec.has(flagHalted) && rec.window.admits(held.Age):
		return StateInterrupted
	}
	return StateUnknown
}

// A foundRecord is a record as the store gave it, decoded, with its state.
type foundRecord struct {
	Record
	record
	plain []byte // the data, opened if it is sealed
	state State
}

// isFree reports whether the next call under the key may run, whatever it asks for.
func (f *foundRecord) isFree() bool { return f.state == stateWithdrawn || f.state == StateFreed }

// settlesIn is how much longer the record's attempt may take effect. The age is
// as of the reading, so the result errs on the safe side.
func (f *foundRecord) settlesIn() time.Duration { return max(f.horizon-f.Age, 0) }

// examine works out a record's state. It is the one place that asks for the notes
// of side_records.go. Each costs a call to the store, so it asks only for one that
// could change the state, and takes a running record at its word unless told not to.
func (g *Guard) examine(ctx context.Context, held Record, doubtRunning bool) (f foundRecord, err error) {
	f.Record, f.plain = held, g.cfg.Keyring.opened(held.ID, held.Data)
	if f.record, err = decodeRecord(f.plain, held.Done); err != nil {
		return f, err
	}
	left := noNote
	switch state := stateOf(&f.Record, &f.record, noNote); {
	case state == StateUnknown, state == StateInterrupted, state == StateRunning && doubtRunning:
		left, err = g.findNote(ctx, noteWithdrawn, held.ID, held.Owner)
	case state == StateDone && f.format < format3 && !f.has(flagResolved) && f.failed():
		err = g.applyRuling(ctx, &f)
	case state == StateAbandoned:
		left, err = g.findNote(ctx, noteGaveUp, held.ID, held.Owner)
	}
	f.state = stateOf(&f.Record, &f.record, left)
	return f, err
}

// ---- Claiming the key, or answering from the record in the way
//
// The functions here that return (answer, bool) return false if the record has
// changed under them. The call then starts again from its claim.

func (a *attempt) decide(ctx context.Context, fn work) answer {
	switch {
	case a.call.Transactional && isInTransaction(ctx):
		// Each would hold a connection while it waits for a second, and under load none gets one.
		return a.refuse(ErrNestedTransaction, "A transactional call cannot run inside another, so it did not run. "+
			"The server must write through the outer transaction, or make the call after that has ended.", ErrNestedTransaction)
	case ctx.Err() != nil:
		return a.refuse(ErrRequestCanceled, "The request was canceled before it started, and nothing ran. Send it again.", ctx.Err())
	}
	if err := a.followFormerKey(ctx); err != nil {
		return a.storeFailed(err)
	}
	for turn := 0; ; turn++ {
		if ans, ok := a.claim(ctx, fn); ok {
			return ans
		}
		if turn >= freeTurns && a.waitLeft() <= 0 || ctx.Err() != nil {
			return a.inProgress()
		}
	}
}

// followFormerKey moves the call to the record that an earlier release made of it, if that still stands.
func (a *attempt) followFormerKey(ctx context.Context) error {
	former := a.call.Former
	if former == nil || former.Key == "" || former.Key == a.call.Key {
		return nil
	}
	id := RecordID(a.call.Scope, former.Key)
	_, err := a.g.find(ctx, id)
	if err == nil {
		a.moveTo(id, a.id)
	} else if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

func (a *attempt) claim(ctx context.Context, fn work) (answer, bool) {
	held, claimed, err := a.sendClaim(ctx)
	if err != nil {
		return a.claimFailed(err), true
	}
	// Whatever this claim met, that may be gone by the time a copy of it arrives.
	if held.Resent || a.g.store.isRemote() && time.Since(a.claimSent) > slowClaim {
		a.claimInDoubt = true
	}
	switch {
	case claimed && !a.cameFrom.IsZero():
		// The nested or former record that this call followed is gone. Its duplicates will not
		// find it, so it must compete with them under its own id.
		a.hold(ctx)
		a.release(ctx)
		a.moveTo(a.cameFrom, ID{})
		return answer{}, false
	case claimed:
		return a.execute(ctx, fn, a.call.ReadBeforeWrite)
	case a.isInside(ctx, held.Owner):
		// This call comes from inside the attempt that holds the key. To wait
		// would deadlock, and to run unguarded could repeat the inner work.
		a.moveTo(nestedID(a.id), ID{})
		return answer{}, false
	}
	return a.answerFrom(ctx, held, fn)
}

// answerFrom answers a call that has found another attempt's record under its key.
func (a *attempt) answerFrom(ctx context.Context, held Record, fn work) (answer, bool) {
	for readAt := a.claimSent; ; readAt = time.Now() {
		// What looks unfinished may only lack a write that this guard is still retrying.
		if w := a.g.pending.find(held.ID, held.Owner); w != nil && !held.Done {
			return a.startAgainUnless(a.g.pending.try(ctx, w))
		}
		f, err := a.g.examine(ctx, held, false)
		mismatch := a.mismatch(&f.record)
		if err == nil && mismatch != nil && f.state == StateRunning {
			// A withdrawn claim must not tell another request to take a new key.
			f, err = a.g.examine(ctx, held, true)
		}

		var next *window
		if f.state == StateInterrupted {
			if next = f.window.continued(f.Age+time.Since(readAt), a.call.Resume, a.timeout); next == nil {
				f.state = StateUnknown // by today's settings
			}
		}
		patience := a.waitLeft()
		switch {
		case err != nil:
			return a.storeFailed(err), true
		case f.state == stateWithdrawn:
			return a.startAgainUnless(a.g.store.release(ctx, f.ID, f.Owner))
		case f.state == StateFreed, f.state == StateAbandoned && (f.step == nil || mismatch == nil):
			return a.takeOver(ctx, &f, fn, a.call.ReadBeforeWrite)
		case mismatch != nil && f.state == StateRunning && a.isCallerOf(&f.record) && a.wasRedirected(ctx, &f.identity):
			// That request is about to free the key, perhaps for this very one. Wait.
		case mismatch != nil && next != nil && f.has(flagReopened) && a.isCorrectionOf(&f) && a.g.hasNoSteps(ctx, f.window):
			return a.resume(ctx, f.Owner, next, fn) // an operator has said that nothing happened, and no step says otherwise
		case mismatch != nil && f.state == StateUnknown && f.status != 0 && f.window == nil && a.call.Reconcile != nil && a.isCorrectionOf(&f):
			return a.reconcile(ctx, &f, fn)
		case mismatch != nil:
			return a.redirectOr(ctx, &f.record, mismatch), true
		case f.state == StateDone:
			return a.replay(&f.record), true
		case next != nil:
			return a.resume(ctx, f.Owner, next, fn)
		case f.has(flagReopened) && a.call.Resume == 0:
			return a.takeOver(ctx, &f, fn, a.call.ReadBeforeWrite)
		case f.state == StateUnknown && (f.has(flagGaveUp) || f.settlesIn() == 0):
			patience = 0 // no result is on its way
		case f.state == StateUnknown:
			patience = min(patience, lateResultGrace)
		}

		switch changed, change := a.g.waiters.wait(ctx, held, patience); {
		case change == recordChanged:
			held = changed
		case change == recordGone:
			return answer{}, false
		case f.state == StateUnknown:
			return a.reconcile(ctx, &f, fn)
		default:
			return a.inProgress(), true
		}
	}
}

// startAgainUnless follows a write that was to clear the way.
func (a *attempt) startAgainUnless(err error) (answer, bool) {
	if err != nil {
		return a.storeFailed(err), true
	}
	return answer{}, false
}

// isCorrectionOf reports whether this call, which does not match f, is the same action with other
// parameters. Under a derived key it has no other key to take, so it gets this one if nothing happened.
func (a *attempt) isCorrectionOf(f *foundRecord) bool {
	return a.call.KeyDerived && f.front == a.call.Front && f.endpoint == a.self.endpoint && a.isCallerOf(&f.record)
}

// reconcile handles an unknown outcome. The look-up is only a read and takes no
// ownership, so each write that follows it is a swap against the owner seen.
func (a *attempt) reconcile(ctx context.Context, lost *foundRecord, fn work) (answer, bool) {
	if a.call.Reconcile == nil || lost.lost { // a mark does not say what was asked, or by whom
		return a.unknown(lost, nil), true
	}
	corrects := !a.hasParamsOf(&lost.record)
	lookup, cancel := context.WithTimeout(forLookUp(ctx, lost, corrects), a.timeout)
	defer cancel()
	found, err := a.call.Reconcile(lookup)
	switch {
	case corrects && (err == nil || errors.Is(err, ErrRequestMismatch)):
		return refusedWith(a.mismatch(&lost.record)), true // the first result is not this call's
	case err == nil:
		return a.adopt(ctx, lost, found)
	case !errors.Is(err, ErrDidNotHappen):
		return a.unknown(lost, err), true
	case lost.settlesIn() > 0:
		ans := a.refuse(ErrInProgress, "An earlier attempt with this key was lost or failed. Its effect has not "+
			"appeared, but still may. Send the same request again later, with the same key.", nil)
		ans.refusal.RetryAfter = max(ans.refusal.RetryAfter, lost.settlesIn())
		return ans, true
	case lost.window != nil && a.call.Resume > 0:
		// Its steps stand, whatever became of the whole.
		if w := lost.window.reopened(lost.Age, a.settle); w != nil {
			if w = w.continued(0, a.call.Resume, a.timeout); w != nil {
				return a.resume(ctx, lost.Owner, w, fn)
			}
		}
		return a.unknown(lost, nil), true
	}
	return a.takeOver(ctx, lost, fn, false)
}

// adopt saves a result that the reconcile hook found, and answers with the one
// that then stands: another look-up, or the holder, may have been first. Without a
// lost attempt, it is saved under this one's claim.
func (a *attempt) adopt(ctx context.Context, lost *foundRecord, found Result) (answer, bool) {
	owner, behind := a.owner, (*window)(nil)
	if lost != nil {
		owner, behind, a.resultTTL = lost.Owner, lost.window, max(a.ttl, lost.ttl)
	}
	w, ans := a.resultWriteAfter(behind, owner, found, VerdictReconciled)
	err := a.g.write(ctx, lastWrite{kind: writeResult, Write: w, found: !found.failed()})
	if err == nil && found.failed() {
		err = a.g.confirmSaved(ctx, w)
	}
	return ans, !errors.Is(err, ErrNotOwner) // any other failure is retried in the background
}

// takeOver replaces a lapsed attempt that is known to have had no effect, or an operator's mark that says so.
func (a *attempt) takeOver(ctx context.Context, from *foundRecord, fn work, readFirst bool) (answer, bool) {
	// A store does not say whether it sent a take-over twice. Even if this one is
	// refused, a copy may be granted later.
	a.claimInDoubt = a.claimInDoubt || a.g.store.isRemote()
	switch err := a.g.store.takeOver(ctx, from.Owner, a.claimWrite()); {
	case errors.Is(err, ErrNotOwner):
		if a.isBack(ctx, from.Owner) {
			// What was known of it no longer holds. Should a copy replace it, the key
			// must stay blocked, so this token is left and never withdrawn.
			a.claimInDoubt = false
			a.moveTo(a.id, a.cameFrom)
		}
		return answer{}, false
	case err != nil:
		return a.storeFailed(err), true
	}
	if from.state != StateFreed { // the journal has the operator's own entry for that
		a.replaces = from.Owner
	}
	return a.execute(ctx, fn, readFirst)
}

// isBack reports whether an attempt that seemed lost may take effect again.
func (a *attempt) isBack(ctx context.Context, lost Owner) bool {
	f, err := a.g.find(ctx, a.id)
	return err == nil && f.Owner == lost && !f.Done && !f.has(flagTransactional) && f.settlesIn() > 0
}

// ---- Running the work

// work is what a front has the guard run.
type work = func(context.Context) Result

// execute runs fn under a claim that this attempt has just been granted.
func (a *attempt) execute(ctx context.Context, fn work, readFirst bool) (answer, bool) {
	h := a.hold(ctx)
	switch nested, err := a.hasNestedRecord(ctx); {
	case err != nil:
		a.release(ctx)
		return a.storeFailed(err), true
	case nested:
		a.release(ctx)
		a.moveTo(nestedID(a.id), a.id)
		return answer{}, false
	}

	switch refusal, err := a.joinGroup(ctx); {
	case err != nil:
		a.release(ctx)
		return a.storeFailed(err), true
	case refusal != nil:
		a.release(ctx)
		return refusedWith(refusal), true
	}

	if readFirst {
		switch found, err := a.call.Reconcile(h); {
		case err == nil:
			h.end()
			ans, ok := a.adopt(ctx, nil, found)
			if !ok {
				a.holder = nil // the claim is gone, and nothing ran under it
			}
			return ans, ok
		case errors.Is(err, ErrRequestMismatch):
			a.release(ctx)
			return a.refuse(ErrRequestMismatch, "This action was done before with different parameters, so this request did not run.", nil), true
		case !errors.Is(err, ErrDidNotHappen):
			a.release(ctx)
			return a.refuse(ErrReconcileFailed, "The check for an earlier effect failed, so nothing ran. Send the request again.", err), true
		}
	}
	if refusal, ready := a.prepare(ctx); !ready {
		a.release(ctx)
		return refusal, true
	}

	a.started, a.resultTTL = true, a.ttl
	h.declared.Store(0) // the look-up shares the context, but does not speak for the work
	if a.window != nil && a.call.step == nil {
		h.steps = &stepRun{h: h, window: a.window, scope: a.call.Scope, secretScope: a.call.SecretScope, wait: a.wait}
	}
	return a.conclude(ctx, fn(h)), true
}

// prepare does all that must hold before the work starts.
func (a *attempt) prepare(ctx context.Context) (refusal answer, ready bool) {
	if a.call.Transactional {
		if err := a.holder.begin(ctx); err != nil {
			return a.storeFailed(err), false
		}
	}
	if err := a.journalStart(ctx); err != nil {
		return a.refuse(ErrJournalUnavailable, "The journal could not be written, so nothing ran. Send the request again.", err), false
	}
	if err := a.holder.confirm(); err != nil {
		return a.storeFailed(err), false
	}
	return answer{}, true
}

// An ending is all that is known of how a piece of work ended.
type ending struct {
	returned, declared Effect // in its result, and through Declare; zero if not
	failed             bool   // its result is a failure
	cutShort           bool   // its context had ended
	panicked           bool   // or called runtime.Goexit
	transactional      bool
	byDefault          Effect // what the table makes of its failure; zero unless that proves nothing
}

// effectOf works out what an attempt did. For a transactional one it takes for
// granted that the rollback will succeed.
func effectOf(e ending) Effect {
	switch {
	case e.panicked && e.transactional && e.declared != EffectUnknown:
		return EffectNone
	case e.panicked:
		return EffectUnknown // whatever it had declared, it did not get to the end
	case e.declared != 0:
		return e.declared
	case e.cutShort && e.failed && e.transactional:
		return EffectNone
	case e.cutShort && e.failed:
		return EffectUnknown // the failure may be only the end of the context, with the effect under way
	case e.returned != 0:
		return e.returned
	case e.byDefault != 0:
		return e.byDefault
	}
	return EffectDone
}

// conclude acts on work that has returned.
func (a *attempt) conclude(ctx context.Context, res Result) answer {
	h := a.holder
	cutShort := h.end()
	e := ending{returned: res.Effect, declared: h.effect(), failed: res.failed(), cutShort: cutShort, transactional: h.tx != nil}
	if res.provesNothing() {
		e.byDefault = Effect(effect.OfFailure(effect.Failure{
			RolledBack: e.transactional, Resumable: a.window != nil, EndsStep: a.call.step != nil,
			HasLookUp: a.call.Reconcile != nil, KeyDerived: a.call.KeyDerived,
		}))
	}
	res.Effect, a.resultTTL = effectOf(e), max(a.resultTTL, min(res.TTL, a.unknownTTL))
	ans := a.actOn(ctx, res)
	ans.Unexplained = e.byDefault != 0 && e.returned == 0 && e.declared == 0 && !e.cutShort
	return ans
}

// actOn saves a result, frees the key or gives up, as the result's effect demands.
func (a *attempt) actOn(ctx context.Context, res Result) answer {
	h := a.holder
	if a.window != nil {
		if ans, stopped := a.stopShort(ctx, res); stopped {
			return ans
		}
	}
	if h.tx != nil {
		if res.Effect == EffectDone && !res.failed() {
			return a.commit(ctx, res)
		}
		switch err := h.rollback(ctx); {
		case err != nil:
			return a.endedByHandler(ctx, err)
		case res.Effect == EffectDone:
			return a.saveRolledBack(ctx, res)
		case res.Effect == EffectUnknown && !res.failed():
			return a.withhold(ctx, "The request's transaction was rolled back, but it may have had other effects.", nil)
		}
	}

	switch res.Effect {
	case EffectDone:
		w, ans := a.resultWrite(a.owner, res, VerdictRan)
		mayBeOvertaken := a.window != nil && time.Since(h.renewed) >= a.g.cfg.Lease
		err := a.saveResult(ctx, w, &ans)
		switch {
		case errors.Is(err, ErrNotOwner) && a.window != nil:
			return answer{Outcome{Verdict: VerdictInterrupted}, overtaken(a.id)}
		case errors.Is(err, ErrNotOwner):
			a.g.logOvertaken(ctx, a.id)
		case err == nil && a.call.step != nil && (res.failed() || time.Since(h.renewed) > a.g.cfg.Lease/2):
			err = a.g.confirmSaved(ctx, w)
		}
		if err != nil && (a.call.step != nil || mayBeOvertaken) {
			ans.refusal = notSaved(a.id, err) // nothing may be built on a result that the next attempt would not get
		}
		return ans
	case EffectNone:
		if step := a.call.step; step != nil {
			w, _ := a.resultWrite(a.owner, res, VerdictNoEffect)
			w.Data, step.undecided = bytes.Clone(w.Data), &w
		}
		a.rememberRedirect(ctx, res)
		a.release(ctx)
		return answer{Outcome: Outcome{Result: res, Verdict: VerdictNoEffect}}
	default:
		h.keepFailure(&res)
		h.giveUp(ctx)
		return answer{Outcome: Outcome{Result: res, Verdict: VerdictUnknown}}
	}
}

// concludePanic acts on a panic or runtime.Goexit, of the work or of a hook before it.
func (a *attempt) concludePanic(ctx context.Context) answer {
	h := a.holder
	if !a.started {
		if h != nil {
			a.release(ctx)
		}
		return a.refuse(ErrReconcileFailed, "A panic came before the work could start.", nil)
	}
	h.end()
	did := effectOf(ending{declared: h.effect(), panicked: true, transactional: h.tx != nil && !h.txEnded})
	if h.rollback(ctx) == nil && did == EffectNone {
		a.release(ctx)
		return answer{Outcome: Outcome{Verdict: VerdictNoEffect}}
	}
	h.giveUp(ctx)
	return answer{Outcome: Outcome{Verdict: a.verdictOfLoss()}}
}

// ---- Resuming
//
// The user has said that the work is safe to run again, so a lapsed lease is enough for
// a take-over. What must not be lost is the window, from which the steps' ids follow.

// resume takes over a lapsed attempt whose work may be partly done.
func (a *attempt) resume(ctx context.Context, from Owner, w *window, fn work) (answer, bool) {
	// This needs a token that is never withdrawn, as a withdrawal would free the key.
	a.moveTo(a.id, a.cameFrom)
	a.window, a.resumes = w, from
	claim := a.claimWrite()
	switch err := a.g.store.takeOver(ctx, from, claim); {
	case errors.Is(err, ErrNotOwner):
		a.moveTo(a.id, a.cameFrom)
		return answer{}, false
	case err != nil:
		claim.Lease = 0
		a.g.pending.add(lastWrite{kind: writeLapse, Write: claim})
		return a.storeFailed(err), true
	}
	return a.execute(ctx, fn, false)
}

func (a *attempt) isResuming() bool { return a.resumes != Owner{} }

// keepsKey reports whether a step or an earlier attempt may have had an effect. Nothing then frees the key.
func (a *attempt) keepsKey() bool {
	return a.window != nil && (a.isResuming() || a.holder != nil && a.holder.steps.mayHaveActed())
}

// stopShort ends resumable work that has returned, unless its result is to be saved or its key freed.
func (a *attempt) stopShort(ctx context.Context, res Result) (ans answer, stopped bool) {
	h := a.holder
	if h.steps != nil {
		ans.refusal = h.steps.close(ctx, res.Effect == EffectDone)
	}
	if ans.refusal == nil && (res.Effect == EffectDone || res.Effect == EffectNone && !a.keepsKey() && h.stillHolds()) {
		return answer{}, false
	}
	ans.Verdict = a.verdictOfLoss()
	if ans.refusal == nil && res.Effect == EffectNone {
		ans.refusal = interrupted(a.id) // its own answer says that nothing happened
	}
	h.keepFailure(&res)
	if h.giveUp(ctx) {
		ans.Verdict, ans.refusal = VerdictInterrupted, overtaken(a.id)
	}
	ans.Result, ans.Result.Effect = res, EffectUnknown
	return ans, true
}

// verdictOfLoss is that of work that ends without a result to save.
func (a *attempt) verdictOfLoss() Verdict {
	if h := a.holder; a.window != nil && !h.steps.isHalted() && a.window.admits(time.Since(h.began)) {
		return VerdictInterrupted
	}
	return VerdictUnknown
}

// ---- Concluding a transaction
//
// A transactional result is given only once it is known to be saved, since
// without that record a retry would run again.

func (a *attempt) commit(ctx context.Context, res Result) answer {
	if refusal, err := a.rejoinGroup(ctx); err != nil || refusal != nil {
		if err := a.holder.rollback(ctx); err != nil {
			return a.endedByHandler(ctx, err)
		}
		if a.release(ctx); refusal != nil {
			return refusedWith(refusal)
		}
		return a.rolledBack(err)
	}
	w, ans := a.resultWrite(a.owner, res, VerdictRan)
	err := a.holder.commit(ctx, w)
	switch {
	case err == nil:
		return ans
	case errors.Is(err, ErrOutcomeUnknown):
		return a.endedByHandler(ctx, err)
	}
	switch saved, known := a.wasSaved(ctx, w, ans.DoneAt); {
	case saved:
		return ans
	case known || errors.Is(err, ErrNotOwner):
		return a.rolledBack(err)
	}
	return a.refuse(ErrCommitUnknown, "The request's transaction may have committed. "+
		"Send it again with the same key: it will be replayed if it did, and run if it did not.", err)
}

// saveRolledBack saves the failure of work whose writes have been rolled back.
func (a *attempt) saveRolledBack(ctx context.Context, res Result) answer {
	w, ans := a.resultWrite(a.owner, res, VerdictRan)
	if err := a.g.apply(ctx, lastWrite{kind: writeResult, Write: w}); err != nil {
		if saved, _ := a.wasSaved(ctx, w, ans.DoneAt); !saved {
			return a.rolledBack(err)
		}
	}
	return ans
}

// wasSaved finds out what became of a commit or a save that returned an error.
func (a *attempt) wasSaved(ctx context.Context, w Write, sent time.Time) (saved, known bool) {
	// The release does nothing if the write landed, and else stops a commit from
	// landing later, unless a copy of the claim comes first.
	stopped := a.release(ctx) && !a.claimInDoubt
	held, err := a.g.store.get(ctx, a.id)
	if err == nil && held.Owner == a.owner && bytes.Equal(a.g.cfg.Keyring.opened(a.id, held.Data), w.Data) {
		// A commit can be visible before it is safe, as when a standby lacks it. A
		// repeated save succeeds only once it is.
		saved = a.g.store.finish(ctx, w) == nil
		return saved, saved
	}
	absent := errors.Is(err, ErrNotFound) || err == nil && held.Owner != a.owner
	return false, stopped && absent && time.Since(sent) < w.TTL // or it may have landed, and expired
}

// endedByHandler gives up on an attempt whose handler ended the transaction itself.
func (a *attempt) endedByHandler(ctx context.Context, err error) answer {
	a.log(ctx, "idempotency: a handler ended its transaction itself", VerdictUnknown, err)
	return a.withhold(ctx, "The handler ended its transaction itself, so its writes may stand.", err)
}

// withhold gives up on an attempt whose result would mislead its caller. The
// caller gets an error, and the journal is told of work that ran.
func (a *attempt) withhold(ctx context.Context, why string, cause error) answer {
	a.holder.giveUp(ctx)
	ans := a.refuse(ErrOutcomeUnknown, why+" Do not repeat it under a new key: give the record's id to the operator.", cause)
	ans.Verdict = VerdictUnknown
	return ans
}

// ---- Freeing a key

// release frees the key of an attempt that holds it, and has had no effect. It
// reports whether the store has confirmed that; if not, it is retried.
func (a *attempt) release(ctx context.Context) bool {
	h := a.holder
	h.end()
	if a.keepsKey() {
		h.giveUp(ctx)
		return false
	}
	_ = h.rollback(ctx) // if the work ran, it has been rolled back already
	a.claimInDoubt = a.claimInDoubt || h.claimedAgain
	w := lastWrite{kind: writeRelease, Write: Write{ID: a.id, Owner: a.owner}}
	if a.claimInDoubt {
		w = a.withdrawal()
	}
	return a.g.write(ctx, w) == nil
}

// free frees the key of an unknown outcome or a saved result, as an operator has seen it.
// It leaves a mark in the operator's name, and does not delete: a delayed copy of one of the
// attempt's writes would bring a deleted record back, and "it happened" can replace a mark.
func (g *Guard) free(ctx context.Context, seen *foundRecord, operator Owner) error {
	return g.amend(ctx, seen.ID, func(f *foundRecord) (Owner, time.Duration, error) {
		if f.Owner != seen.Owner || f.state != seen.state || f.Done && !bytes.Equal(f.plain, seen.plain) {
			return Owner{}, 0, ErrNotOwner
		}
		mark := record{
			flags: flagResolved, freed: f.Owner, front: f.front, identity: f.identity, time: f.time, step: f.step,
			operation: f.operation, work: f.work,
			// A success has no horizon, and a result of the older formats no TTL.
			ttl: cmp.Or(f.ttl, max(g.cfg.TTL, g.cfg.UnknownTTL)), horizon: cmp.Or(f.horizon, g.cfg.Settle),
		}
		// A final result may be a look-up's or an operator's, with the attempt's own still to come.
		if f.isOwnFailure() || f.has(flagGaveUp) {
			mark.flags |= flagGaveUp
		}
		f.record = mark
		return operator, g.cfg.UnknownTTL, nil
	})
}

// reopen is free for a resumable call. Its steps stand, so it gets a new window instead.
func (g *Guard) reopen(ctx context.Context, lost *foundRecord, w *window, operator Owner) error {
	rec := lost.record
	rec.flags, rec.window, rec.time, rec.told = flagGaveUp|flagReopened, w, w.opened, notice{}
	return g.store.takeOver(ctx, lost.Owner, Write{ID: lost.ID, Owner: operator, Data: rec.appendTo(nil), TTL: w.life})
}

// withdrawUnusedClaim takes back a claim that this attempt was not told it holds,
// but that may be in the store or on its way there. The attempt must not use its
// token under this id again.
func (a *attempt) withdrawUnusedClaim() {
	if a.claimInDoubt && a.holder == nil {
		a.g.pending.add(a.withdrawal())
	}
}

// moveTo starts again with a new token, after nothing has run under the old one.
// cameFrom is the call's own id, if it leaves that for another record that it has found.
func (a *attempt) moveTo(id, cameFrom ID) {
	a.withdrawUnusedClaim()
	a.holder, a.claimInDoubt, a.replaces, a.startJournaled = nil, false, Owner{}, false
	a.window, a.resumes = nil, Owner{}
	a.owner, a.cameFrom = newOwner(time.Now()), cameFrom
	a.setID(id)
}
