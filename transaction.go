package idempotency

import (
	"context"
	"errors"
	"time"
)

// A TxStore is a [Store] that can save a result in the same transaction as the
// handler's own writes. Transactional routes and calls need one.
type TxStore interface {
	Store

	// Begin opens a transaction. ctx bounds only the opening: the transaction
	// lasts until Commit or Rollback. Open transactions, however many, must not
	// keep the store's other methods from working. [TxClaimFromContext] tells
	// which record the transaction is for.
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
	// be atomic with Release, TakeOver and Replace: once one of those has removed
	// the record, this commit can never take effect.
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
// handlers a handle that cannot commit. Of a Tx that wraps another, and says so with a
// method Unwrap() Tx, it returns the innermost.
//
// A guarded call inside a transactional one does not see the outer transaction.
// Its record outlasts a rollback, so its writes must too.
func TxFromContext(ctx context.Context) (Tx, bool) {
	h := holderFrom(ctx)
	if h == nil || h.tx == nil {
		return nil, false
	}
	tx := h.tx
	for {
		wrapper, ok := tx.(interface{ Unwrap() Tx })
		if !ok {
			return tx, true
		}
		tx = wrapper.Unwrap()
	}
}

// A TxClaim is the unfinished record that a guard opens a transaction for.
type TxClaim struct {
	ID    ID
	Owner Owner

	// Prolong renews the lease once for the whole attempt, so that the record does not
	// change while the transaction is open. A transaction that works on one snapshot
	// cannot write a record that has changed since, so its Begin calls Prolong first.
	// Others should not: after a crash, the key then waits for the attempt's Timeout.
	Prolong func() error
}

type txClaimKey struct{}

// TxClaimFromContext returns the claim in the context that a guard gives to
// [TxStore.Begin], and false for any other. Being in the context, it also reaches a
// store that is inside a wrapper.
func TxClaimFromContext(ctx context.Context) (TxClaim, bool) {
	c, ok := ctx.Value(txClaimKey{}).(TxClaim)
	return c, ok
}

var errNoTransactions = errors.New("idempotency: Transactional needs a store with transactions, such as sqlstore's for PostgreSQL")

// isInTransaction reports whether ctx is that of transactional work that is running.
func isInTransaction(ctx context.Context) bool {
	for h := holderFrom(ctx); h != nil; h = h.outer {
		if h.tx != nil && !h.over.Load() {
			return true
		}
	}
	return false
}

// begin opens the holder's transaction, whose statements end with the attempt.
func (h *holder) begin(ctx context.Context) error {
	tx, err := h.g.store.begin(context.WithValue(ctx, txClaimKey{}, TxClaim{ID: h.id, Owner: h.owner, Prolong: h.prolong}))
	if err != nil {
		return err
	}
	h.tx = tx
	context.AfterFunc(h, func() {
		if !h.over.Load() {
			tx.Interrupt()
		}
	})
	return nil
}

// prolong takes one lease for the whole of the attempt. The next renewal is then due
// only after its Timeout, when the transaction has been interrupted.
func (h *holder) prolong() error {
	h.renewing.lock()
	defer h.renewing.unlock()
	left := max(h.timeout-time.Since(h.began), 0)
	err := h.renew(left + h.g.cfg.Lease)
	if err == nil {
		h.renewed = h.renewed.Add(left)
	}
	return err
}

func (h *holder) commit(ctx context.Context, w Write) error {
	h.txEnded = true
	defer h.g.waiters.wake(h.id, h.owner)
	return h.g.store.do(ctx, "commit", func(ctx context.Context) error { return h.tx.Commit(ctx, h.g.cfg.Keyring.sealed(w)) })
}

// rollback returns an error only if writes may stand, because the handler ended
// the transaction itself.
func (h *holder) rollback(ctx context.Context) error {
	if h.tx == nil || h.txEnded {
		return nil
	}
	h.txEnded = true
	if err := h.g.store.do(ctx, "rollback", h.tx.Rollback); errors.Is(err, ErrOutcomeUnknown) {
		return err
	}
	return nil
}
