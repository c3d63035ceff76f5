package idemtest

import (
	"context"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

// A sharedStore is the store that outlives the processes. A database's clock is not the
// bubble's, so it keeps the leases and ages of unfinished records by virtual time itself.
type sharedStore struct {
	idempotency.Store
	world *World

	mu           sync.Mutex
	claims       map[idempotency.ID]*claim
	reopened     map[idempotency.ID]reopening
	owners       map[string]owner
	transactions map[idempotency.Tx]*transaction
}

func share(store idempotency.Store, w *World) *sharedStore {
	return &sharedStore{
		Store: store, world: w, claims: map[idempotency.ID]*claim{}, owners: map[string]owner{},
		reopened: map[idempotency.ID]reopening{}, transactions: map[idempotency.Tx]*transaction{},
	}
}

type claim struct {
	write          idempotency.Write
	began, renewed time.Time
	freed          bool
}

// An owner is an attempt that has claimed a key.
type owner struct {
	attempt int
	nth     int // of the scenario's owners, from 1. An attempt that was sent later may claim first.
}

func (s *sharedStore) noteOwner(ctx context.Context, w idempotency.Write) {
	from, _ := ctx.Value(originKey{}).(origin)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.owners[w.Owner.String()] = owner{from.attempt, len(s.owners) + 1}
}

// ownerOf returns the owner that guarded work runs as, or that a Reconcile hook is asked about. Elsewhere it is zero.
func (w *World) ownerOf(ctx context.Context) owner {
	name, ok := idempotency.AttemptFromContext(ctx)
	if !ok || w.latest() == nil { // the setup function may search before there is a store
		return owner{}
	}
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	return w.store.owners[name]
}

func (s *sharedStore) noteClaim(w idempotency.Write) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.claims[w.ID]
	if c == nil || c.write.Owner != w.Owner {
		c = &claim{began: time.Now()}
		s.claims[w.ID] = c
	}
	c.write, c.renewed = w, time.Now()
	c.write.Data = append([]byte(nil), w.Data...)
}

// noteFreshClaim notes a claim of a key that had no record. If it had one before that nobody freed, that has expired.
func (s *sharedStore) noteFreshClaim(w idempotency.Write) {
	s.mu.Lock()
	c := s.claims[w.ID]
	if c != nil && c.freed {
		s.reopened[w.ID] = freed
	} else if c != nil && c.write.Owner != w.Owner {
		s.reopened[w.ID] = expired
	}
	s.mu.Unlock()
	s.noteClaim(w)
	s.world.locked(func() { s.world.claimed = true })
}

func (s *sharedStore) noteFreed(id idempotency.ID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.claims[id]; c != nil {
		c.freed = true
	}
}

func (s *sharedStore) noteTakeOver(w idempotency.Write) {
	s.noteClaim(w)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reopened[w.ID] = takenOver
}

func (s *sharedStore) reopeningOf(id idempotency.ID) reopening {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reopened[id]
}

// lapse ends the lease of a record in the store, if virtual time has.
func (s *sharedStore) lapse(ctx context.Context, id idempotency.ID) {
	s.mu.Lock()
	c := s.claims[id]
	due := c != nil && c.write.Lease > 0 && time.Since(c.renewed) >= c.write.Lease
	var w idempotency.Write
	if due {
		c.write.Lease = 0
		w = c.write
	}
	s.mu.Unlock()
	if due {
		_ = s.Renew(ctx, w) // which changes nothing if the record is done or another's
	}
}

func (s *sharedStore) aged(r idempotency.Record) idempotency.Record {
	s.mu.Lock()
	defer s.mu.Unlock()
	if c := s.claims[r.ID]; c != nil && c.write.Owner == r.Owner && !r.Done {
		r.Age = time.Since(c.began)
	}
	return r
}

func (s *sharedStore) transactionOf(ctx context.Context) *transaction {
	s.mu.Lock()
	defer s.mu.Unlock()
	tx, _ := idempotency.TxFromContext(ctx)
	return s.transactions[tx]
}

// seenBy returns the store as one process has it.
func (s *sharedStore) seenBy(p *process) idempotency.Store {
	if _, ok := s.Store.(idempotency.TxStore); ok {
		return processTxStore{processStore{s, p}}
	}
	return processStore{s, p}
}

// A processStore has a point at each write, and stops a process that is dead.
type processStore struct {
	shared *sharedStore
	p      *process
}

const renewal = "the store's renewal"

func (s processStore) write(ctx context.Context, name string, id idempotency.ID, do func(idempotency.Store) error) (err error) {
	kind := atWrite
	if name == renewal {
		kind = atRenewal
	}
	s.shared.world.pass(s.p, kind, name, func(strike) {
		s.shared.lapse(ctx, id)
		err = do(s.shared.Store)
	})
	return err
}

func (s processStore) Claim(ctx context.Context, w idempotency.Write) (held idempotency.Record, claimed bool, err error) {
	err = s.write(ctx, "the store's claim", w.ID, func(store idempotency.Store) (err error) {
		if held, claimed, err = store.Claim(ctx, w); claimed {
			s.shared.noteFreshClaim(w)
			s.shared.noteOwner(ctx, w)
		}
		return err
	})
	return s.shared.aged(held), claimed, err
}

func (s processStore) Renew(ctx context.Context, w idempotency.Write) error {
	renew := func(store idempotency.Store) error {
		err := store.Renew(ctx, w)
		if err == nil {
			s.shared.noteClaim(w)
		}
		return err
	}
	if w.Lease == 0 {
		return s.write(ctx, "the store's mark of an open outcome", w.ID, renew)
	}
	return s.write(ctx, renewal, w.ID, renew)
}

func (s processStore) Finish(ctx context.Context, w idempotency.Write) error {
	return s.write(ctx, "the store's save", w.ID, func(store idempotency.Store) error { return store.Finish(ctx, w) })
}

func (s processStore) Release(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return s.write(ctx, "the store's release", id, func(store idempotency.Store) error {
		s.shared.noteFreed(id)
		s.shared.world.note("the guard frees a key, as nothing is said to have happened")
		return store.Release(ctx, id, owner)
	})
}

func (s processStore) TakeOver(ctx context.Context, from idempotency.Owner, w idempotency.Write) error {
	return s.write(ctx, "the store's take-over", w.ID, func(store idempotency.Store) error {
		err := store.TakeOver(ctx, from, w)
		if err == nil {
			s.shared.noteTakeOver(w)
			s.shared.noteOwner(ctx, w)
			s.shared.world.note("the guard takes a key over from an earlier attempt")
		}
		return err
	})
}

func (s processStore) Replace(ctx context.Context, old idempotency.Record, w idempotency.Write, done bool) error {
	return s.write(ctx, "the store's replacement", w.ID, func(store idempotency.Store) error { return store.Replace(ctx, old, w, done) })
}

func (s processStore) Forget(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return s.write(ctx, "the store's deletion", id, func(store idempotency.Store) error {
		s.shared.noteFreed(id)
		return store.Forget(ctx, id, owner)
	})
}

func (s processStore) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	s.p.stopIfDead()
	s.shared.lapse(ctx, id)
	r, err := s.shared.Get(ctx, id)
	return s.shared.aged(r), err
}

func (s processStore) ListUnfinished(ctx context.Context, cursor string, limit int) ([]idempotency.Record, string, error) {
	s.p.stopIfDead()
	page, next, err := s.shared.ListUnfinished(ctx, cursor, limit)
	for i := range page {
		s.shared.lapse(ctx, page[i].ID) // for the next listing
		page[i] = s.shared.aged(page[i])
	}
	return page, next, err
}

type processTxStore struct{ processStore }

func (s processTxStore) Begin(ctx context.Context) (idempotency.Tx, error) {
	s.p.stopIfDead()
	inner, err := s.shared.Store.(idempotency.TxStore).Begin(ctx)
	if err != nil {
		return nil, err
	}
	tx := &transaction{Tx: inner, store: s.processStore}
	s.shared.world.locked(func() { s.p.open = append(s.p.open, tx) })
	s.shared.mu.Lock()
	defer s.shared.mu.Unlock()
	s.shared.transactions[inner] = tx
	return tx, nil
}

// A transaction has a point at its commit, and holds its effects until then.
type transaction struct {
	idempotency.Tx
	store   processStore
	effects []effect
	ended   bool
}

// Unwrap lets the store's package find its own transaction.
func (t *transaction) Unwrap() idempotency.Tx { return t.Tx }

// end reports whether the transaction was still open. A crash may end it beside the guard.
func (t *transaction) end() (wasOpen bool) {
	t.store.shared.world.locked(func() { wasOpen, t.ended = !t.ended, true })
	return wasOpen
}

func (t *transaction) Commit(ctx context.Context, w idempotency.Write) error {
	return t.store.write(ctx, "the commit", w.ID, func(idempotency.Store) error {
		if !t.end() {
			return idempotency.ErrNotOwner
		}
		if err := t.Tx.Commit(ctx, w); err != nil {
			return err
		}
		for _, e := range t.effects {
			t.store.shared.world.count(e)
		}
		return nil
	})
}

func (t *transaction) Rollback(ctx context.Context) error {
	if !t.end() {
		return nil
	}
	return t.Tx.Rollback(ctx)
}
