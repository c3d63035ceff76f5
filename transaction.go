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
type Tx interface {
	// Commit makes w.Owner's unfinished record done, as [Store.Finish] would,
	// and commits that together with the handler's writes. If the record is
	// absent, done or another's, it rolls back and returns [ErrNotOwner]. It must
	// be atomic with Release and TakeOver: once one of those has removed the
	// record, this commit can never take effect.
	Commit(ctx context.Context, w Write) error

	// Rollback discards the handler's writes. They must stay uncommitted even if
	// it returns an error.
	Rollback(ctx context.Context) error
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

// commit concludes a transactional attempt. Its result is given only once it is
// known to be saved, since without that record a retry would run again.
func (v *visit) commit(ctx context.Context, a *attempt, w Write, out Outcome) (Outcome, *Error) {
	var err error
	if out.Result.failed() {
		a.rollback(ctx)
		err = v.g.apply(ctx, job{kind: jobSave, Write: w})
	} else {
		a.txEnded = true
		err = v.g.store.do(ctx, "commit", func(ctx context.Context) error { return a.tx.Commit(ctx, w) })
		v.g.watches.wake(v.id, v.owner)
	}
	if err == nil {
		return out, nil
	}

	// The release does nothing if the commit landed, and else stops it from landing later.
	a.release(ctx)
	if held, err := v.g.store.get(ctx, v.id); err == nil && held.Owner == v.owner && bytes.Equal(held.Data, w.Data) {
		return out, nil
	}
	if errors.Is(err, ErrNotOwner) {
		return Outcome{}, refusef(ErrInProgress, v.id, "This attempt lost its key to a later one and was rolled back. "+
			"Send the same request again, with the same key, for the result.")
	}
	return Outcome{}, refusef(ErrStoreUnavailable, v.id, "The request's transaction is not known to have committed. "+
		"Send it again with the same key: it will be replayed if it did, and run if it did not.").because(err)
}

func (a *attempt) rollback(ctx context.Context) {
	if a.tx != nil && !a.txEnded {
		a.txEnded = true
		_ = a.g.store.do(ctx, "rollback", a.tx.Rollback) // it stays uncommitted either way
	}
}
