// Package idempotency makes a retried write safe: one intent, one effect. When
// it cannot know whether an effect took place it says so, and never guesses by
// running the work again.
//
// A [Guard] claims each key in a [Store], runs the work once, and replays the
// result to every retry. [Guard.Middleware] does that for HTTP handlers and [Do]
// for functions; both are thin fronts on [Guard.Run].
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
// Only a reconcile hook or an operator can say whether it happened.
package idempotency

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// lateResultGrace is how long a duplicate waits on a lapsed lease before it
	// calls the outcome unknown. After an outage of the store the holder is
	// usually alive, and about to renew or to save.
	lateResultGrace = 2 * time.Second

	// freeTurns is how often a call may find the record changed under it before
	// Wait starts to count against it.
	freeTurns = 8
)

// A Guard runs each write once. It is safe for concurrent use, and any number
// of guards, in any number of processes, can share a store.
type Guard struct {
	cfg      Config
	store    timedStore
	backlog  backlog
	watches  watches
	inFlight inFlight
	nursery  nursery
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
	g.backlog.g, g.watches.g = g, g
	return g, nil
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
// effect is unknown. The exception is a transactional call that did not commit.
// Every error is an [*Error], unless the call itself is malformed.
func (g *Guard) Run(ctx context.Context, call Call, fn func(context.Context) Result) (Outcome, error) {
	if err := g.checkCall(&call); err != nil {
		return Outcome{}, err
	}
	v := visit{g: g, call: call}
	v.open()
	defer v.close()

	// A call made by a running handler is part of the work that Shutdown waits for.
	if !g.inFlight.enter(attemptFrom(ctx).isRunningOn(g)) {
		return v.report(ctx, Outcome{}, refusef(ErrShuttingDown, v.id,
			"This server is shutting down and did not run the request. Send it again."))
	}
	defer g.inFlight.leave()
	defer v.withdraw()
	defer v.reportPanic(ctx)

	out, refusal := v.decide(ctx, fn)
	if v.reported { // see withhold
		return Outcome{ID: v.id, Verdict: VerdictUnknown}, refusal
	}
	return v.report(ctx, out, refusal)
}

// decide claims the key and runs fn, or answers from the record in the way.
func (v *visit) decide(ctx context.Context, fn func(context.Context) Result) (Outcome, *Error) {
	if v.call.Transactional {
		if refusal := v.refuseNested(ctx); refusal != nil {
			return Outcome{}, refusal
		}
	}
	for turn := 0; ; turn++ {
		if err := ctx.Err(); err != nil && turn == 0 {
			return Outcome{}, refusef(ErrRequestCanceled, v.id,
				"The request was canceled before it started, and nothing ran. Send it again.").because(err)
		}
		if turn > freeTurns && v.waitLeft() <= 0 || turn > 0 && ctx.Err() != nil {
			return Outcome{}, v.inProgress()
		}
		if out, refusal := v.tryClaim(ctx, fn); refusal != lookAgain {
			return out, refusal
		}
	}
}

func (v *visit) tryClaim(ctx context.Context, fn func(context.Context) Result) (Outcome, *Error) {
	held, claimed, err := v.g.store.claim(ctx, v.claim(), v.call.room)
	v.doubtful = v.doubtful || held.Resent
	switch {
	case err != nil:
		return Outcome{}, v.claimFailed(err)
	case claimed && v.call.Front == frontDo:
		return v.executeUnlessNested(ctx, fn)
	case claimed:
		return v.execute(ctx, fn, v.call.ReadBeforeWrite)
	case v.isInside(ctx, held.Owner):
		// This call comes from inside the attempt that holds the key. To wait
		// would deadlock, and to run unguarded could repeat the inner work.
		v.moveTo(nestedID(v.id))
		return Outcome{}, lookAgain
	case !held.Done && time.Since(v.claimSent) > slowClaim:
		v.doubtful = true
	}
	return v.meet(ctx, held, fn)
}

// executeUnlessNested looks for the record that this call would have left if it
// had been made before from inside a request with the same key. That request's own
// record may be gone while the effect stands.
func (v *visit) executeUnlessNested(ctx context.Context, fn func(context.Context) Result) (Outcome, *Error) {
	held, err := v.g.store.get(ctx, nestedID(v.id))
	var rec record
	if err == nil {
		rec, err = decodeRecord(held)
	}
	if errors.Is(err, ErrNotFound) || err == nil && rec.endpoint != v.self.endpoint {
		return v.execute(ctx, fn, v.call.ReadBeforeWrite)
	}
	a := v.startAttempt(ctx)
	a.end()
	a.release(ctx)
	if err != nil {
		return Outcome{}, v.storeFailed(err)
	}
	v.moveTo(held.ID)
	return Outcome{}, lookAgain
}

// lookAgain tells decide that the record has changed. No caller sees it.
var lookAgain = new(Error) //nolint:errname // a marker, not a failure

// meet answers a call that has found another attempt's record under its key.
func (v *visit) meet(ctx context.Context, held Record, fn func(context.Context) Result) (Outcome, *Error) {
	for {
		rec, err := decodeRecord(held)
		if err != nil {
			return Outcome{}, v.storeFailed(err)
		}
		mismatch := v.mismatch(&rec)
		lapsed := !held.Done && held.Lease <= 0

		if !held.Done {
			// What looks unfinished may only lack a write that is known to be due.
			switch repaired, err := v.g.repair(ctx, held, lapsed || mismatch != nil); {
			case err != nil:
				return Outcome{}, v.storeFailed(err)
			case repaired:
				return Outcome{}, lookAgain
			}
		}

		patience := v.waitLeft()
		switch {
		case lapsed && rec.has(flagTransactional):
			// Its writes commit with its result or not at all, so there are none.
			return v.takeOver(ctx, held, fn, v.call.ReadBeforeWrite)
		case mismatch != nil && held.Lease > 0 && rec.caller == v.self.caller && v.awaitsRedirect(ctx, &rec):
			// A mismatch would tell the client to take a new key. Wait instead.
		case mismatch != nil:
			return v.redirectOr(ctx, mismatch)
		case held.Done:
			return v.replay(&rec)
		case lapsed && (rec.has(flagGaveUp) || held.Age >= rec.horizon):
			patience = 0
		case lapsed:
			patience = min(patience, lateResultGrace)
		}

		switch next, news := v.g.watches.wait(ctx, held, patience); {
		case news == recordChanged:
			held = next
		case news == recordGone:
			return Outcome{}, lookAgain
		case lapsed:
			return v.reconcile(ctx, held, &rec, fn)
		default:
			return Outcome{}, v.inProgress()
		}
	}
}

// reconcile handles an unknown outcome. The look-up is only a read and takes no
// ownership, so each write that follows it is a swap against the owner seen.
func (v *visit) reconcile(ctx context.Context, held Record, rec *record, fn func(context.Context) Result) (Outcome, *Error) {
	if v.call.Reconcile == nil {
		return Outcome{}, v.unknown(nil)
	}
	lookup, cancel := context.WithTimeout(ctx, v.timeout)
	defer cancel()
	found, err := v.call.Reconcile(lookup)
	switch {
	case err == nil:
		return v.adopt(ctx, held.Owner, found)
	case !errors.Is(err, ErrDidNotHappen):
		return Outcome{}, v.unknown(err)
	case held.Age < rec.horizon:
		// The age was read before the look-up began, so it errs on the safe side.
		e := refusef(ErrInProgress, v.id, "An earlier attempt with this key was lost. Its effect has not "+
			"appeared, but still may. Send the same request again later, with the same key.")
		e.RetryAfter = max(e.RetryAfter, rec.horizon-held.Age)
		return Outcome{}, e
	}
	return v.takeOver(ctx, held, fn, false)
}

// adopt saves a result that the reconcile hook found, and answers with the one
// that then stands: another look-up, or the holder, may have been first.
func (v *visit) adopt(ctx context.Context, owner Owner, found Result) (Outcome, *Error) {
	w, out := v.result(owner, found, VerdictReconciled)
	switch err := v.g.write(ctx, job{kind: jobSave, Write: w}); {
	case errors.Is(err, ErrNotOwner):
		return Outcome{}, lookAgain
	case err != nil:
		return out, nil //nolint:nilerr // the backlog goes on saving it
	}
	if held, err := v.g.store.get(ctx, v.id); err == nil && held.Done && !bytes.Equal(held.Data, w.Data) {
		return Outcome{}, lookAgain
	}
	return out, nil
}

// takeOver replaces a lapsed attempt that is known to have had no effect.
func (v *visit) takeOver(ctx context.Context, held Record, fn func(context.Context) Result, readFirst bool) (Outcome, *Error) {
	switch err := v.g.store.takeOver(ctx, held.Owner, v.claim()); {
	case errors.Is(err, ErrNotOwner):
		return Outcome{}, lookAgain
	case err != nil:
		return Outcome{}, v.claimFailed(err)
	}
	v.replaces = held.Owner
	return v.execute(ctx, fn, readFirst)
}

// execute runs fn under a claim that this visit holds.
func (v *visit) execute(ctx context.Context, fn func(context.Context) Result, readFirst bool) (Outcome, *Error) {
	a := v.startAttempt(ctx)
	started, concluded := false, false
	defer func() {
		if concluded {
			return
		}
		// A refusal, a panic or runtime.Goexit. Nothing is recovered, so a panic
		// keeps its value and its stack.
		a.end()
		switch {
		case !started:
			a.release(ctx)
		case a.tx != nil && a.effect() != EffectUnknown && a.rollback(ctx) == nil:
			a.release(ctx)
			_, _ = v.report(ctx, Outcome{Verdict: VerdictNoEffect}, nil)
		default:
			a.giveUp(ctx)
			_, _ = v.report(ctx, Outcome{Verdict: VerdictUnknown}, nil)
		}
	}()

	if readFirst {
		switch found, err := v.call.Reconcile(a); {
		case err == nil:
			concluded = true
			a.end()
			return v.adopt(ctx, v.owner, found)
		case errors.Is(err, ErrRequestMismatch):
			return Outcome{}, refusef(ErrRequestMismatch, v.id,
				"This action was done before with different parameters, so this request did not run.")
		case !errors.Is(err, ErrDidNotHappen):
			return Outcome{}, refusef(ErrReconcileFailed, v.id,
				"The check for an earlier effect failed, so nothing ran. Send the request again.").because(err)
		}
	}
	if refusal := v.prepare(ctx, a); refusal != nil {
		return Outcome{}, refusal
	}

	started = true
	a.declared.Store(0) // the look-up shares the context, but does not speak for the work
	res := fn(a)
	concluded = true
	return v.conclude(ctx, a, res)
}

// prepare does all that must hold before the work starts.
func (v *visit) prepare(ctx context.Context, a *attempt) *Error {
	if v.call.Transactional {
		tx, err := v.g.store.begin(ctx)
		if err != nil {
			return v.storeFailed(err)
		}
		a.adoptTx(tx)
	}
	if err := v.journalStart(ctx); err != nil {
		return refusef(ErrJournalUnavailable, v.id,
			"The journal could not be written, so nothing ran. Send the request again.").because(err)
	}
	if err := a.confirm(v.timeout); err != nil {
		return v.storeFailed(err)
	}
	return nil
}

// conclude acts on what the work says that it did.
func (v *visit) conclude(ctx context.Context, a *attempt, res Result) (Outcome, *Error) {
	cutShort := a.end()
	switch declared := a.effect(); {
	case declared != 0:
		res.Effect = declared
	case cutShort && res.failed() && a.tx != nil:
		res.Effect = EffectNone
	case cutShort && res.failed():
		// The failure may be only the end of the context, with the effect under way.
		res.Effect = EffectUnknown
	case res.Effect == 0:
		res.Effect = EffectDone
	}
	if a.tx != nil && (res.Effect != EffectDone || res.failed()) {
		if refusal := v.concludeUncommitted(ctx, a, res); refusal != nil {
			return Outcome{}, refusal
		}
	}

	switch res.Effect {
	case EffectDone:
		w, out := v.result(v.owner, res, VerdictRan)
		if a.tx != nil {
			return v.commit(ctx, a, w, out)
		}
		if errors.Is(v.g.write(ctx, job{kind: jobSave, Write: w}), ErrNotOwner) {
			v.g.logOvertaken(ctx, v.id)
		}
		return out, nil
	case EffectNone:
		if res.Redirect {
			v.rememberRedirect(ctx, res)
		}
		a.release(ctx)
		return Outcome{Result: res, Verdict: VerdictNoEffect}, nil
	default:
		a.giveUp(ctx)
		return Outcome{Result: res, Verdict: VerdictUnknown}, nil
	}
}

// Shutdown refuses new calls with [ErrShuttingDown], and waits until running
// handlers have ended and every pending write has reached the store. If ctx ends
// first it says what is left; that work goes on, and Shutdown may be called
// again. Call it after [net/http.Server.Shutdown] and before closing the store's
// client.
func (g *Guard) Shutdown(ctx context.Context) error {
	g.inFlight.close()
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		calls := g.inFlight.count()
		writes := g.backlog.count()
		if calls == 0 && writes == 0 {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("idempotency: shutdown ended with %d calls running and %d writes pending: %w",
				calls, writes, ctx.Err())
		case <-time.After(pause):
		}
	}
}
