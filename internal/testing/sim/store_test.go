package sim

import (
	"context"
	"errors"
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

// plainWrite sends a call that does nothing but change the store.
func (s faultyStore) plainWrite(ctx context.Context, op operation, owner idempotency.Owner, apply func(*idempotency.MemoryStore) error) error {
	return s.write(ctx, op, owner, func() error { return s.change(apply) })
}

// detached copies w's data, which the guard reuses before a late copy is applied.
func detached(w idempotency.Write) idempotency.Write {
	w.Data = slices.Clone(w.Data)
	return w
}

func (s faultyStore) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	w = detached(w)
	got, err := s.send(ctx, storeCall{opClaim, w.Owner, func() (reply, error) {
		if s.holds(ctx) {
			return s.claimDuringHold(w)
		}
		var got reply
		err := s.change(func(m *idempotency.MemoryStore) (err error) {
			got.record, got.claimed, err = m.Claim(context.Background(), w)
			return err
		})
		if got.claimed {
			s.noteTaken(ctx, w, opClaim)
		}
		return got, err
	}})
	return got.record, got.claimed, err
}

func (s faultyStore) TakeOver(ctx context.Context, from idempotency.Owner, w idempotency.Write) error {
	w = detached(w)
	if a := actorOf(ctx); a != nil && a.kind == moveWatcher {
		s.locked(func() { s.violate(watcherFreed, "%s", a.name) })
	}
	return s.write(ctx, opTakeOver, w.Owner, func() error {
		if s.holds(ctx) {
			return errHeld
		}
		err := s.change(func(m *idempotency.MemoryStore) error { return m.TakeOver(context.Background(), from, w) })
		if err == nil {
			s.noteTaken(ctx, w, opTakeOver)
		}
		return err
	})
}

// noteTaken is how the world learns the ids of a key's records, without knowing
// how the guard computes them.
func (s faultyStore) noteTaken(ctx context.Context, w idempotency.Write, by operation) {
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.owners[w.Owner.String()]
	if isRestoring(ctx) {
		if a != nil {
			s.reached[markPutBack]++
		}
		return
	}
	if last := s.owners[s.lastOwners[w.ID].String()]; s.lossy && last != nil && last != a && last.key != nil {
		last.key.mayComeBack = last.key.mayComeBack || slices.ContainsFunc(last.key.calls, func(c *actor) bool {
			return c != a.caller() && c.process == a.process
		})
	}
	s.lastOwners[w.ID] = w.Owner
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
	return s.plainWrite(ctx, op, w.Owner, func(m *idempotency.MemoryStore) error { return m.Renew(context.Background(), w) })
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
	return s.plainWrite(ctx, op, w.Owner, func(m *idempotency.MemoryStore) error { return m.Finish(context.Background(), w) })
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
		err := s.change(func(m *idempotency.MemoryStore) error { return m.Replace(context.Background(), old, w, done) })
		if err == nil && before.Done && !done && !isRestoring(ctx) {
			s.locked(func() { s.owners[old.Owner.String()].freed = true })
		}
		return err
	})
}

func (s faultyStore) Release(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return s.plainWrite(ctx, opRelease, owner, func(m *idempotency.MemoryStore) error { return m.Release(context.Background(), id, owner) })
}

func (s faultyStore) Forget(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return s.plainWrite(ctx, opForget, owner, func(m *idempotency.MemoryStore) error { return m.Forget(context.Background(), id, owner) })
}

func (s faultyStore) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	var about idempotency.Owner // a restore reads many at once, and each needs a name of its own
	if isRestoring(ctx) {
		s.locked(func() { about = s.lastOwners[id] })
	}
	got, err := s.send(ctx, storeCall{opGet, about, func() (reply, error) {
		if s.holds(ctx) {
			return reply{}, errHeld
		}
		held, err := s.memory.Get(context.Background(), id)
		return reply{record: held}, err
	}})
	if about != (idempotency.Owner{}) && errors.Is(err, idempotency.ErrNotFound) {
		s.locked(func() {
			if len(s.process.owes) > 0 {
				s.process.owes[0].noticed = true
			}
		})
	}
	return got.record, err
}

func (s faultyStore) ListUnfinished(ctx context.Context, cursor string, limit int) ([]idempotency.Record, string, error) {
	if err := s.write(ctx, opList, idempotency.Owner{}, func() error { return nil }); err != nil {
		return nil, "", err
	}
	s.delivery.Lock()
	defer s.delivery.Unlock()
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
