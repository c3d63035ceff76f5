package sim

import (
	"context"
	"slices"

	"github.com/idempotency/idempotency"
)

// A faultyStore is one process's way to the world's store. Each of its methods
// goes through send, and so takes time and may meet a fault.
type faultyStore struct {
	*world
	process *process
}

var _ idempotency.TxStore = faultyStore{}

type operation int

const (
	opClaim operation = iota
	opRenew
	opGiveUp // a renewal with no lease
	opFinish
	opNote // a Finish under an id that nobody has claimed
	opRelease
	opTakeOver
	opForget
	opGet
	opList
	opBegin
	opCommit
	opReplace
)

func (o operation) String() string {
	return [...]string{
		"claim", "renew", "give up", "finish", "note", "release", "take over", "forget", "get", "list", "begin", "commit", "replace",
	}[o]
}

// write sends a call whose only result is an error.
func (s faultyStore) write(ctx context.Context, op operation, owner idempotency.Owner, apply func() error) error {
	_, err := s.send(ctx, storeCall{op, owner, func() (reply, error) { return reply{}, apply() }})
	return err
}

// detached copies w's data, which the guard reuses before a late copy is applied.
func detached(w idempotency.Write) idempotency.Write {
	w.Data = slices.Clone(w.Data)
	return w
}

func (s faultyStore) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	w = detached(w)
	got, err := s.send(ctx, storeCall{opClaim, w.Owner, func() (reply, error) {
		held, claimed, err := s.memory.Claim(context.Background(), w)
		if claimed {
			s.noteTaken(w, opClaim)
		}
		return reply{held, claimed}, err
	}})
	return got.record, got.claimed, err
}

func (s faultyStore) TakeOver(ctx context.Context, from idempotency.Owner, w idempotency.Write) error {
	w = detached(w)
	if a := actorOf(ctx); a != nil && a.kind == moveWatcher {
		s.locked(func() { s.violate(watcherFreed, "%s", a.name) })
	}
	return s.write(ctx, opTakeOver, w.Owner, func() error {
		err := s.memory.TakeOver(context.Background(), from, w)
		if err == nil {
			s.noteTaken(w, opTakeOver)
		}
		return err
	})
}

// noteTaken is how the world learns the ids of a key's records, without knowing
// how the guard computes them.
func (s faultyStore) noteTaken(w idempotency.Write, by operation) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.owners[w.Owner.String()]
	if a.kind != moveCall && a.kind != moveClient {
		return
	}
	if !slices.Contains(a.key.records, w.ID) {
		a.key.records = append(a.key.records, w.ID)
	}
	a.key.taker = a
	for _, call := range a.key.calls {
		// The mark is gone, so nothing keeps a delayed write out any more.
		call.freed, call.worker().freed = false, false
	}
	if by == opTakeOver {
		s.reached[takenOver]++
	}
}

func (s faultyStore) Renew(ctx context.Context, w idempotency.Write) error {
	w = detached(w)
	op := opRenew
	if w.Lease == 0 {
		op = opGiveUp
	}
	return s.write(ctx, op, w.Owner, func() error { return s.memory.Renew(context.Background(), w) })
}

func (s faultyStore) Finish(ctx context.Context, w idempotency.Write) error {
	w = detached(w)
	op := opNote
	s.locked(func() {
		if a := actorOf(ctx); a != nil && a.kind == moveWatcher {
			s.checkWatcherSave(a, w.ID)
		}
		if a := s.owners[w.Owner.String()]; a != nil && slices.Contains(a.key.records, w.ID) {
			op = opFinish
		}
	})
	return s.write(ctx, op, w.Owner, func() error { return s.memory.Finish(context.Background(), w) })
}

func (s faultyStore) Replace(ctx context.Context, old idempotency.Record, w idempotency.Write, done bool) error {
	old.Data, w = slices.Clone(old.Data), detached(w)
	if a := actorOf(ctx); a != nil && a.kind == moveWatcher {
		s.locked(func() {
			if done {
				s.checkWatcherSave(a, w.ID)
			} else if w.Owner != old.Owner {
				s.violate(watcherFreed, "%s", a.name)
			}
		})
	}
	return s.write(ctx, opReplace, w.Owner, func() error {
		before, _ := s.memory.Get(context.Background(), w.ID)
		err := s.memory.Replace(context.Background(), old, w, done)
		if err == nil && before.Done && !done {
			s.locked(func() { s.owners[old.Owner.String()].freed = true })
		}
		return err
	})
}

func (s faultyStore) Release(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return s.write(ctx, opRelease, owner, func() error { return s.memory.Release(context.Background(), id, owner) })
}

func (s faultyStore) Forget(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return s.write(ctx, opForget, owner, func() error { return s.memory.Forget(context.Background(), id, owner) })
}

func (s faultyStore) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	got, err := s.send(ctx, storeCall{op: opGet, apply: func() (reply, error) {
		held, err := s.memory.Get(context.Background(), id)
		return reply{record: held}, err
	}})
	return got.record, err
}

func (s faultyStore) ListUnfinished(ctx context.Context, cursor string, limit int) ([]idempotency.Record, string, error) {
	if err := s.write(ctx, opList, idempotency.Owner{}, func() error { return nil }); err != nil {
		return nil, "", err
	}
	return s.memory.ListUnfinished(ctx, cursor, limit)
}

func (s faultyStore) Begin(ctx context.Context) (idempotency.Tx, error) {
	if err := s.write(ctx, opBegin, idempotency.Owner{}, func() error { return nil }); err != nil {
		return nil, err
	}
	return &transaction{store: s}, nil
}

// A transaction holds an effect back until it commits.
type transaction struct {
	store  faultyStore
	staged *actor // whose effect it holds, if any
}

func (t *transaction) Commit(ctx context.Context, w idempotency.Write) error {
	w = detached(w)
	return t.store.write(ctx, opCommit, w.Owner, func() error {
		held, err := t.store.memory.Get(context.Background(), w.ID)
		if err != nil || held.Done || held.Owner != w.Owner {
			return idempotency.ErrNotOwner
		}
		if t.staged != nil {
			t.store.land(t.staged)
		}
		return t.store.memory.Finish(context.Background(), w)
	})
}

func (*transaction) Rollback(context.Context) error { return nil }
func (*transaction) Interrupt()                     {}
