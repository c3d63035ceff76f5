// Package memtable keeps expiring records in a form that the garbage collector
// need not look into.
//
// Records lie end to end in segments of plain bytes, and an index of integers
// finds them. Space is won back one segment at a time, and the index is resized
// one leaf at a time, so no step takes longer in a larger table.
package memtable

import (
	"hash/maphash"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"
)

const (
	// MaxLimit is the largest limit that a table accepts. An entry can address
	// twice as much, even if every record has a segment to itself.
	MaxLimit = 1 << 40

	// End is the position after every record; see [Table.Unfinished].
	End = 1 << (shardBits + hashBits)

	shardBits = 6
	never     = time.Duration(math.MaxInt64)

	// sweepDelay lets one wake-up deal with a second's worth of expiries.
	sweepDelay = time.Second
)

// A Record is what a table holds. Its times are readings of the table's clock.
type Record struct {
	ID, Owner [16]byte
	Data      []byte
	Done      bool
	Expires   time.Duration
	Claimed   time.Duration // not kept if Done
	Lapses    time.Duration // not kept if Done
}

func (r *Record) state() byte {
	if r.Done {
		return done
	}
	return unfinished
}

func (r *Record) size() int {
	if r.Done {
		return doneHeader + len(r.Data)
	}
	return fullHeader + len(r.Data)
}

func (r *Record) cost() int64 { return int64(r.size()) + indexCost }

// A Table is a set of records by id. It is safe for concurrent use.
type Table struct {
	seed   maphash.Seed // secret, so that no one can choose ids that collide
	epoch  time.Time
	limit  int64
	shards [1 << shardBits]shard
	used   atomic.Int64

	timerMu  sync.Mutex
	timer    *time.Timer
	timerDue atomic.Int64 // the time that the timer is set for, less sweepDelay
}

// New returns a table in which [Slot.Add] fails beyond limit bytes.
func New(limit int64) *Table {
	t := &Table{seed: maphash.MakeSeed(), epoch: time.Now(), limit: min(limit, MaxLimit)}
	t.timerDue.Store(int64(never))
	for i := range t.shards {
		t.shards[i].table = t
		t.shards[i].due.Store(int64(never))
	}
	return t
}

func (t *Table) now() time.Duration { return time.Since(t.epoch) }

func (t *Table) locate(id *[16]byte) (*shard, uint32) {
	return t.split(maphash.Bytes(t.seed, id[:]) % End)
}

func (t *Table) split(position uint64) (*shard, uint32) {
	return &t.shards[position>>hashBits], uint32(position % (1 << hashBits))
}

// A Slot is the locked place of one id. It allows one change, then Unlock.
type Slot struct {
	Record               // if Found; Data is the table's, and valid until the change or Unlock
	Found  bool          // whether a record is there that has not expired
	Now    time.Duration // the table's clock

	shard *shard
	hash  uint32
	entry entry
}

// Lock locks the place of id and describes it in s, which must be zero.
func (t *Table) Lock(s *Slot, id [16]byte) {
	s.shard, s.hash = t.locate(&id)
	s.shard.mu.Lock()
	s.Now = t.now() // under the lock, so that a record never sees time go back
	if s.entry = s.shard.find(&id, s.hash); s.entry != 0 {
		s.shard.cell(s.entry).read(&s.Record)
		if s.Found = s.Expires > s.Now; !s.Found {
			s.Delete()
		}
	}
}

// Unlock ends the use of s.
func (s *Slot) Unlock() { s.shard.unlock() }

// After returns the clock's reading d from now, without overflow.
func (s *Slot) After(d time.Duration) time.Duration { return s.Now + min(max(d, 0), never-s.Now) }

// Add copies r into an empty slot if the limit allows, and reports whether it did.
func (s *Slot) Add(r *Record) bool {
	if !s.shard.reserve(r.cost()) {
		return false
	}
	s.Put(r)
	return true
}

// Put copies r into the slot, whatever was there and whatever the limit.
func (s *Slot) Put(r *Record) {
	s.Delete()
	s.shard.put(r, s.hash, s.Now)
}

// Delete empties the slot.
func (s *Slot) Delete() {
	if s.entry != 0 {
		s.shard.drop(s.entry, s.Now)
		s.entry = 0
	}
}

// Reclaim deletes expired records to make room for an unfinished one with size
// bytes of data, and reports whether there is room. Its work is in proportion
// to size. The caller must hold no Slot.
func (t *Table) Reclaim(size int) bool {
	fits := func() bool { return t.used.Load()+fullHeader+int64(size)+indexCost <= t.limit }
	now := t.now()
	for range 4 + size/segmentSize {
		swept := false
		for i := range t.shards {
			if t.shards[i].sweepOne(now) {
				if swept = true; fits() {
					return true
				}
			}
		}
		if !swept {
			break
		}
	}
	return fits()
}

// Unfinished visits about limit of the records that are not done, starting at a
// position, and returns the position to go on from. Positions run from zero to
// End, and an id keeps its position for the life of the table. The record and
// its Data are valid only during visit, which must not use the table.
func (t *Table) Unfinished(position uint64, limit int, visit func(r *Record, now time.Duration)) uint64 {
	var (
		r     Record
		ahead []entry
	)
	for position < End && limit > 0 {
		s, from := t.split(position)
		s.mu.Lock()
		x := s.indexes[unfinished].leaf(from)
		ahead = ahead[:0]
		for _, e := range x.slots {
			if e != 0 && e.hash() >= from {
				ahead = append(ahead, e)
			}
		}
		slices.Sort(ahead)

		now := t.now()
		next := (from | (1<<(hashBits-x.depth) - 1)) + 1 // the start of the next leaf
		for i, e := range ahead {
			// Records with one hash have one position, so a page cannot part them.
			if limit <= 0 && e.hash() != ahead[i-1].hash() {
				next = e.hash()
				break
			}
			limit--
			if s.cell(e).read(&r); r.Expires > now {
				visit(&r, now)
			}
		}
		s.mu.Unlock()
		position += uint64(next - from)
	}
	return position
}

// schedule makes sure that a sweep starts within sweepDelay of due.
func (t *Table) schedule(due time.Duration) {
	if int64(due) >= t.timerDue.Load() {
		return
	}
	t.timerMu.Lock()
	defer t.timerMu.Unlock()
	if int64(due) >= t.timerDue.Load() {
		return
	}
	t.timerDue.Store(int64(due))
	wait := min(max(due-t.now(), 0), never-sweepDelay) + sweepDelay
	if t.timer != nil {
		t.timer.Reset(wait)
		return
	}
	// The runtime holds on to a pending timer, which must not keep the table
	// alive. No cleanup stops it, as stopping a timer of a synctest bubble from
	// outside is fatal: it fires once more and finds nothing.
	table := weak.Make(t)
	t.timer = time.AfterFunc(wait, func() {
		if t := table.Value(); t != nil {
			t.sweep()
		}
	})
}

// sweep deletes all that has expired. It takes the shards in turn, a segment at
// a time, so that callers get their locks in between.
func (t *Table) sweep() {
	now := t.now()
	for more := true; more; {
		more = false
		for i := range t.shards {
			more = t.shards[i].sweepOne(now) || more
		}
	}

	// A write either finds the timer unset and sets it, or is seen below.
	t.timerMu.Lock()
	t.timerDue.Store(int64(never))
	t.timerMu.Unlock()
	for i := range t.shards {
		t.schedule(time.Duration(t.shards[i].due.Load()))
	}
}
