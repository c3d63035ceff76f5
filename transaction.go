package idempotency

import (
	"bytes"
	"context"
	"errors"
)

// A TxStore is a [Store] that can save a result in the same transaction as the
// handler's own writes. Transactional routes and calls need one.
type TxStore interface {
	Store

	// Begin opens a transaction. ctx bounds only the opening: the transaction
	// lasts until Commit or Rollback. Open transactions, however many, must not
	// keep the store's other methods from working.
	Begin(ctx context.Context) (Tx, error)
}

// A Tx is a transaction of a [TxStore]. The guard ends it with one call of
// Commit or Rollback, each of which returns soon after its context ends.
//
// If either finds that the handler has ended the transaction itself, its error
// wraps [ErrOutcomeUnknown], since writes may stand without a result. The guard
// then neither frees the key nor saves a result.
type Tx interface {
	// Commit makes w.Owner's unfinished record done, as [Store.Finish] would,
	// and commits that together with the handler's writes. If the record is
	// absent, done or another's, it rolls back and returns [ErrNotOwner]. It must
	// be atomic with Release and TakeOver: once one of those has removed the
	// record, this commit can never take effect.
	Commit(ctx context.Context, w Write) error

	// Rollback discards the handler's writes. They must stay uncommitted even if
	// it returns an error, other than [ErrOutcomeUnknown].
	Rollback(ctx context.Context) error

	// Interrupt stops the handler's running statements and refuses later ones,
	// whatever their contexts. The guard calls it from another goroutine when the
	// attempt is cut short. It must not block, and may overlap or follow the end.
	Interrupt()
}

// TxFromContext returns the transaction of the nearest guarded call, and false if
// that call is not transactional. It is for a [TxStore]'s package, which gives
// handlers a handle that cannot commit.
//
// A guarded call inside a transactional one does not see the outer transaction.
// Its record outlasts a rollback, so its writes must too.
func TxFromContext(ctx context.Context) (Tx, bool) {
	if a := attemptFrom(ctx); a != nil && a.tx != nil {
		return a.tx, true
	}
	return nil, false
}

var errNoTransactions = errors.New("idempotency: Transactional needs a store with transactions, such as sqlstore's for PostgreSQL")

// refuseNested answers a transactional call made by the work of another. Each
// would hold a connection while it waits for a second, and under load none gets one.
func (v *visit) refuseNested(ctx context.Context) *Error {
	for a := attemptFrom(ctx); a != nil; a = a.outer {
		if a.tx != nil && !a.over.Load() {
			return refusef(ErrNestedTransaction, v.id, "A transactional call cannot run inside another, so it did not run. "+
				"The server must write through the outer transaction, or make the call after that has ended.").
				because(ErrNestedTransaction) // which has it logged
		}
	}
	return nil
}

// adoptTx makes tx the attempt's, and ends its statements with the attempt.
func (a *attempt) adoptTx(tx Tx) {
	a.tx = tx
	context.AfterFunc(a, func() {
		if !a.over.Load() {
			tx.Interrupt()
		}
	})
}

// concludeUncommitted rolls back an attempt that does not succeed, and refuses its
// result if that would mislead.
func (v *visit) concludeUncommitted(ctx context.Context, a *attempt, res Result) *Error {
	if err := a.rollback(ctx); err != nil {
		return v.escaped(ctx, a, err)
	}
	if res.Effect == EffectUnknown && !res.failed() {
		return v.withhold(ctx, a, "The request's transaction was rolled back, but it may have had other effects.")
	}
	return nil
}

// escaped gives up on an attempt whose handler ended the transaction itself.
func (v *visit) escaped(ctx context.Context, a *attempt, err error) *Error {
	v.log(ctx, "idempotency: a handler ended its transaction itself", VerdictUnknown, err)
	return v.withhold(ctx, a, "The handler ended its transaction itself, so its writes may stand.").because(err)
}

// withhold gives up on an attempt, and returns what stands in for its result. It
// is reported as work that ran, which a refusal would not be.
func (v *visit) withhold(ctx context.Context, a *attempt, why string) *Error {
	a.giveUp(ctx)
	e := refusef(ErrOutcomeUnknown, v.id, "%s Do not repeat it under a new key: give the record's id to the operator.", why)
	_, _ = v.report(ctx, Outcome{Result: Result{Status: e.Status}, Verdict: VerdictUnknown}, nil)
	return e
}

// commit concludes a transactional attempt. Its result is given only once it is
// known to be saved, since without that record a retry would run again.
func (v *visit) commit(ctx context.Context, a *attempt, w Write, out Outcome) (Outcome, *Error) {
	var err error
	if out.Result.failed() { // it has been rolled back
		err = v.g.apply(ctx, job{kind: jobSave, Write: w})
	} else {
		a.txEnded = true
		err = v.g.store.do(ctx, "commit", func(ctx context.Context) error { return a.tx.Commit(ctx, w) })
		if errors.Is(err, ErrOutcomeUnknown) {
			return Outcome{}, v.escaped(ctx, a, err)
		}
		v.g.watches.wake(v.id, v.owner)
	}
	if err == nil {
		return out, nil
	}

	// The release does nothing if the commit landed, and else stops it from landing later.
	a.release(ctx)
	if held, err := v.g.store.get(ctx, v.id); err == nil && held.Owner == v.owner && bytes.Equal(held.Data, w.Data) {
		// A commit can be visible before it is safe, as when a standby lacks it. A
		// repeated save succeeds only once it is.
		if v.g.store.finish(ctx, w) == nil {
			return out, nil
		}
	}
	if errors.Is(err, ErrNotOwner) {
		return Outcome{}, refusef(ErrInProgress, v.id, "This attempt lost its key to a later one and was rolled back. "+
			"Send the same request again, with the same key, for the result.")
	}
	return Outcome{}, refusef(ErrStoreUnavailable, v.id, "The request's transaction is not known to have committed. "+
		"Send it again with the same key: it will be replayed if it did, and run if it did not.").because(err)
}

// rollback returns an error only if writes may stand, because the handler ended
// the transaction itself.
func (a *attempt) rollback(ctx context.Context) error {
	if a.tx == nil || a.txEnded {
		return nil
	}
	a.txEnded = true
	if err := a.g.store.do(ctx, "rollback", a.tx.Rollback); errors.Is(err, ErrOutcomeUnknown) {
		return err
	}
	return nil
}
