package idempotency

import (
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/timing"
)

// A timedStore is the guard's way to its store. Each call is bounded by
// StoreTimeout and observed. None follows the caller's cancellation, which
// would only leave a write in doubt. Data is sealed on its way in. It comes
// out as it is stored, which is how Replace needs it, and [Guard.examine] opens it.
type timedStore struct {
	store   Store
	txStore TxStore
	cfg     *Config
	memory  *MemoryStore // which never blocks, so that a deadline would be wasted on it
	written *writeMemory // nil unless the store is a LossyStore
	timing.Deadlines
}

func (s *timedStore) init(store Store, cfg *Config) {
	s.store, s.cfg, s.Timeout = store, cfg, cfg.StoreTimeout
	s.txStore, _ = store.(TxStore)
	s.memory, _ = store.(*MemoryStore)
}

// isRemote reports whether a call can be slow, or arrive twice.
func (s *timedStore) isRemote() bool { return s.memory == nil }

func (s *timedStore) do(ctx context.Context, op string, f func(context.Context) error) error {
	bounded := context.Background()
	if s.isRemote() {
		bounded = s.Bound(ctx)
	}
	if s.cfg.Observer == nil {
		return f(bounded)
	}
	start := time.Now()
	err := f(bounded)
	failure := err
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNotOwner) {
		failure = nil
	}
	s.cfg.observe(func(o Observer) { o.StoreCall(ctx, op, time.Since(start), failure) })
	return err
}

// claim may put the data that it returns in buf, unless that is nil.
func (s *timedStore) claim(ctx context.Context, w Write, buf []byte) (held Record, claimed bool, err error) {
	if s.memory != nil && s.cfg.Observer == nil && s.cfg.Keyring == nil {
		return s.memory.claim(&w, buf)
	}
	restores := s.written.restoresBegun()
	err = s.do(ctx, "claim", func(ctx context.Context) (err error) {
		held, claimed, err = s.store.Claim(ctx, s.cfg.Keyring.sealed(w))
		return err
	})
	held.ID = w.ID // a seal is checked against the id that was asked for
	if claimed && err == nil && !s.written.note(ctx, &w, restores) {
		held, claimed, err = s.claim(ctx, w, buf)
		held.Resent = true
	}
	return held, claimed, err
}

func (s *timedStore) renew(ctx context.Context, w Write) error {
	return s.do(ctx, "renew", func(ctx context.Context) error { return s.store.Renew(ctx, s.cfg.Keyring.sealed(w)) })
}

func (s *timedStore) finish(ctx context.Context, w Write) error {
	restores := s.written.restoresBegun()
	err := s.do(ctx, "finish", func(ctx context.Context) error { return s.store.Finish(ctx, s.cfg.Keyring.sealed(w)) })
	if err == nil && !s.written.note(ctx, &w, restores) {
		return s.finish(ctx, w)
	}
	if !isFinal(err) {
		s.written.noteInDoubt(ctx, &w)
	}
	return err
}

func (s *timedStore) release(ctx context.Context, id ID, owner Owner) error {
	s.written.free(s.written.entryOf(ctx, id, owner, false))
	return s.do(ctx, "release", func(ctx context.Context) error { return s.store.Release(ctx, id, owner) })
}

func (s *timedStore) takeOver(ctx context.Context, from Owner, w Write) error {
	restores := s.written.restoresBegun()
	err := s.do(ctx, "take_over", func(ctx context.Context) error { return s.store.TakeOver(ctx, from, s.cfg.Keyring.sealed(w)) })
	if err == nil && !s.written.note(ctx, &w, restores) {
		return s.takeOver(ctx, from, w)
	}
	return err
}

func (s *timedStore) replace(ctx context.Context, old Record, w Write, done bool) error {
	restores, was := s.written.restoresBegun(), s.written.entryOf(ctx, w.ID, old.Owner, old.Done)
	err := s.do(ctx, "replace", func(ctx context.Context) error { return s.store.Replace(ctx, old, s.cfg.Keyring.sealed(w), done) })
	switch {
	case err != nil || w.TTL == keepExpiry: // the latter changes only a flag
	case !done:
		s.written.free(was)
	case !s.written.note(ctx, &w, restores):
		return s.replace(ctx, old, w, done)
	}
	return err
}

func (s *timedStore) forget(ctx context.Context, id ID, owner Owner) error {
	s.written.free(s.written.entryOf(ctx, id, owner, true))
	return s.do(ctx, "forget", func(ctx context.Context) error { return s.store.Forget(ctx, id, owner) })
}

func (s *timedStore) get(ctx context.Context, id ID) (rec Record, err error) {
	err = s.do(ctx, "get", func(ctx context.Context) (err error) {
		rec, err = s.store.Get(ctx, id)
		return err
	})
	rec.ID = id
	return rec, err
}

func (s *timedStore) list(ctx context.Context, cursor string, limit int) (page []Record, next string, err error) {
	err = s.do(ctx, "list", func(ctx context.Context) (err error) {
		page, next, err = s.store.ListUnfinished(ctx, cursor, limit)
		return err
	})
	return page, next, err
}

func (s *timedStore) begin(ctx context.Context) (tx Tx, err error) {
	err = s.do(ctx, "begin", func(ctx context.Context) (err error) {
		tx, err = s.txStore.Begin(ctx)
		return err
	})
	return tx, err
}
