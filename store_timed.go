package idempotency

import (
	"context"
	"errors"
	"time"
)

// A timedStore is the guard's way to its store. Each call is bounded by
// StoreTimeout and observed. None follows the caller's cancellation, which
// would only leave a write in doubt.
type timedStore struct {
	store   Store
	txStore TxStore
	cfg     *Config
	memory  *MemoryStore // which never blocks, so that a deadline would be wasted on it
	deadlines
}

func (s *timedStore) init(store Store, cfg *Config) {
	s.store, s.cfg, s.timeout = store, cfg, cfg.StoreTimeout
	s.txStore, _ = store.(TxStore)
	s.memory, _ = store.(*MemoryStore)
}

func (s *timedStore) do(ctx context.Context, op string, f func(context.Context) error) error {
	bounded := context.Background()
	if s.memory == nil {
		bounded = s.bound(ctx)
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

// claim may put the data that it returns in room, unless that is nil.
func (s *timedStore) claim(ctx context.Context, w Write, room []byte) (held Record, claimed bool, err error) {
	if s.memory != nil && s.cfg.Observer == nil {
		return s.memory.claim(&w, room)
	}
	err = s.do(ctx, "claim", func(ctx context.Context) (err error) {
		held, claimed, err = s.store.Claim(ctx, w)
		return err
	})
	return held, claimed, err
}

func (s *timedStore) renew(ctx context.Context, w Write) error {
	return s.do(ctx, "renew", func(ctx context.Context) error { return s.store.Renew(ctx, w) })
}

func (s *timedStore) finish(ctx context.Context, w Write) error {
	return s.do(ctx, "finish", func(ctx context.Context) error { return s.store.Finish(ctx, w) })
}

func (s *timedStore) release(ctx context.Context, id ID, owner Owner) error {
	return s.do(ctx, "release", func(ctx context.Context) error { return s.store.Release(ctx, id, owner) })
}

func (s *timedStore) takeOver(ctx context.Context, from Owner, w Write) error {
	return s.do(ctx, "take_over", func(ctx context.Context) error { return s.store.TakeOver(ctx, from, w) })
}

func (s *timedStore) forget(ctx context.Context, id ID, owner Owner) error {
	return s.do(ctx, "forget", func(ctx context.Context) error { return s.store.Forget(ctx, id, owner) })
}

func (s *timedStore) get(ctx context.Context, id ID) (rec Record, err error) {
	err = s.do(ctx, "get", func(ctx context.Context) (err error) {
		rec, err = s.store.Get(ctx, id)
		return err
	})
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
