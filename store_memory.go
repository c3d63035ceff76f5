package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/idempotency/idempotency/internal/storage/memtable"
)

const defaultMemoryBytes = 1 << 30

// MemoryConfig configures a [MemoryStore]. The zero value is ready to use.
type MemoryConfig struct {
	// MaxBytes is the size at which the store refuses new claims. Zero means
	// 1 GiB, and more than 1 TiB means 1 TiB. A record counts for its data and
	// 55 bytes, or 71 while it is unfinished.
	//
	// Attempts that are running still save their results, which can take the
	// store past the limit. Spare room between records is not counted. It is a
	// few percent as a rule, and at worst about 70% plus 48 MiB.
	MaxBytes int64
}

// A MemoryStore is a [Store] in the memory of one process. Its records end with
// the process, so a retry that comes after a restart, or that reaches another
// instance, runs again.
//
// It never evicts a record. It gives memory back as records expire, also when
// idle, and needs no closing. Its methods never wait for anything but each
// other, and ignore their context.
//
// A store that is used inside a [testing/synctest] bubble must be made in that
// bubble, and used nowhere else.
type MemoryStore struct {
	table *memtable.Table
}

var _ Store = (*MemoryStore)(nil)

// NewMemoryStore returns an empty store. It panics if cfg.MaxBytes is negative.
func NewMemoryStore(cfg MemoryConfig) *MemoryStore {
	if cfg.MaxBytes < 0 {
		panic(fmt.Sprintf("idempotency: MemoryConfig.MaxBytes is %d: want a positive size, or zero for 1 GiB", cfg.MaxBytes))
	}
	return &MemoryStore{table: memtable.New(cmp.Or(cfg.MaxBytes, defaultMemoryBytes))}
}

// Claim implements [Store]. It is the only method that returns [ErrStoreFull].
func (m *MemoryStore) Claim(_ context.Context, w Write) (held Record, claimed bool, err error) {
	return m.claim(&w, nil)
}

// claim appends the data of the record in the way to buf.
func (m *MemoryStore) claim(w *Write, buf []byte) (held Record, claimed bool, err error) {
	held, claimed, err = m.tryClaim(w, buf)
	if err != nil && m.table.Reclaim(len(w.Data)) {
		return m.tryClaim(w, buf)
	}
	return held, claimed, err
}

func (m *MemoryStore) tryClaim(w *Write, buf []byte) (Record, bool, error) {
	var s memtable.Slot
	m.table.Lock(&s, w.ID)
	defer s.Unlock()
	switch {
	case slotClaimedBy(&s, w.Owner):
	case s.Found:
		return copyFromTable(&s.Record, s.Now, buf), false, nil
	case !s.Add(slotClaim(&s, w, s.Now)):
		return Record{}, false, ErrStoreFull
	}
	return Record{}, true, nil
}

// Renew implements [Store].
func (m *MemoryStore) Renew(_ context.Context, w Write) error {
	var s memtable.Slot
	m.table.Lock(&s, w.ID)
	defer s.Unlock()
	if !slotClaimedBy(&s, w.Owner) {
		return ErrNotOwner
	}
	s.Put(slotClaim(&s, &w, s.Claimed))
	return nil
}

// Finish implements [Store].
func (m *MemoryStore) Finish(_ context.Context, w Write) error {
	var s memtable.Slot
	m.table.Lock(&s, w.ID)
	defer s.Unlock()
	if s.Found && s.Owner != w.Owner {
		return ErrNotOwner
	}
	if !s.Found || !s.Done {
		s.Put(&memtable.Record{ID: w.ID, Owner: w.Owner, Data: w.Data, Done: true, Expires: s.After(w.TTL)})
	}
	return nil
}

// Release implements [Store].
func (m *MemoryStore) Release(_ context.Context, id ID, owner Owner) error {
	var s memtable.Slot
	m.table.Lock(&s, id)
	defer s.Unlock()
	if slotClaimedBy(&s, owner) {
		s.Delete()
	}
	return nil
}

// TakeOver implements [Store].
func (m *MemoryStore) TakeOver(_ context.Context, from Owner, w Write) error {
	var s memtable.Slot
	m.table.Lock(&s, w.ID)
	defer s.Unlock()
	switch {
	case slotClaimedBy(&s, w.Owner):
	case slotClaimedBy(&s, from) && s.Lapses <= s.Now:
		s.Put(slotClaim(&s, &w, s.Now))
	default:
		return ErrNotOwner
	}
	return nil
}

// Replace implements [Store].
func (m *MemoryStore) Replace(_ context.Context, old Record, w Write, done bool) error {
	var s memtable.Slot
	m.table.Lock(&s, w.ID)
	defer s.Unlock()
	holds := func(owner Owner, data []byte, done bool) bool {
		return s.Found && s.Owner == owner && s.Done == done && bytes.Equal(s.Data, data)
	}
	if holds(w.Owner, w.Data, done) {
		return nil
	}
	if !holds(old.Owner, old.Data, old.Done) || !s.Done && s.Lapses > s.Now {
		return ErrNotOwner
	}
	next := memtable.Record{ID: w.ID, Owner: w.Owner, Data: w.Data, Done: done, Claimed: s.Now, Lapses: s.Now, Expires: s.After(w.TTL)}
	if !s.Done {
		next.Claimed = s.Claimed
	}
	if s.Done || !done {
		next.Expires = max(next.Expires, s.Expires)
	}
	s.Put(&next)
	return nil
}

// Forget implements [Store].
func (m *MemoryStore) Forget(_ context.Context, id ID, owner Owner) error {
	var s memtable.Slot
	m.table.Lock(&s, id)
	defer s.Unlock()
	if s.Found && s.Done && s.Owner == owner {
		s.Delete()
	}
	return nil
}

// Get implements [Store].
func (m *MemoryStore) Get(_ context.Context, id ID) (Record, error) {
	var s memtable.Slot
	m.table.Lock(&s, id)
	defer s.Unlock()
	if !s.Found {
		return Record{}, ErrNotFound
	}
	return copyFromTable(&s.Record, s.Now, nil), nil
}

// ListUnfinished implements [Store]. A cursor is good only for the store that
// returned it.
func (m *MemoryStore) ListUnfinished(_ context.Context, cursor string, limit int) (page []Record, next string, err error) {
	if limit <= 0 {
		return nil, "", fmt.Errorf("idempotency: the limit of a page is %d: want a positive number", limit)
	}
	position, err := strconv.ParseUint(cmp.Or(cursor, "0"), 16, 64)
	if err != nil || position >= memtable.End {
		return nil, "", fmt.Errorf("idempotency: %.64q is not a cursor of a memory store", cursor)
	}
	position = m.table.Unfinished(position, limit, func(r *memtable.Record, now time.Duration) {
		page = append(page, copyFromTable(r, now, nil))
	})
	if position < memtable.End {
		next = strconv.FormatUint(position, 16)
	}
	return page, next, nil
}

func slotClaimedBy(s *memtable.Slot, owner Owner) bool {
	return s.Found && !s.Done && s.Owner == owner
}

// slotClaim returns the unfinished record for w, of an attempt that began at since.
func slotClaim(s *memtable.Slot, w *Write, since time.Duration) *memtable.Record {
	return &memtable.Record{ID: w.ID, Owner: w.Owner, Data: w.Data, Claimed: since, Lapses: s.After(w.Lease), Expires: s.After(w.TTL)}
}

func copyFromTable(r *memtable.Record, now time.Duration, buf []byte) Record {
	if buf == nil {
		buf = []byte{}
	}
	out := Record{ID: r.ID, Owner: r.Owner, Data: append(buf, r.Data...), Done: r.Done}
	if !r.Done {
		out.Lease, out.Age = max(r.Lapses-now, 0), now-r.Claimed
	}
	return out
}
