package memtable

import (
	"container/heap"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// lifetimes is the number of classes of time to live, each four times as
	// long as the one before. Records of one class and state form a stream and
	// share segments, so that a segment's records tend to die together.
	lifetimes = 12

	// linger is how long an empty segment is kept for the next write. Without
	// it every claim on a quiet shard would allocate one.
	linger = 10 * time.Second

	// indexCost is what a record takes of its index, on average.
	indexCost = 12
)

// A shard holds the records whose hashes start alike.
type shard struct {
	table *Table
	due   atomic.Int64 // of the first segment in the queue, to read without the lock

	mu       sync.Mutex
	grown    int64    // bytes that table.used has yet to learn of
	indexes  [2]index // by state, so that a listing need not pass done records
	open     [2 * lifetimes]*segment
	segments []*segment // by number
	vacant   []int      // unused numbers
	queue    queue
}

func (s *shard) unlock() {
	if s.grown != 0 {
		s.table.used.Add(s.grown)
		s.grown = 0
	}
	due := never
	if len(s.queue) > 0 {
		due = s.queue[0].due
	}
	if int64(due) != s.due.Load() {
		s.due.Store(int64(due))
		s.table.schedule(due)
	}
	s.mu.Unlock()
}

func (s *shard) cell(e entry) cell { return s.segments[e.segment()].at(e.offset()) }

// entry returns what the index holds, or is to hold, for a cell.
func (s *shard) entry(g *segment, offset int) entry {
	_, hash := s.table.locate(g.at(offset).id())
	return newEntry(hash, g.number, offset)
}

// find returns the entry for id, or zero.
func (s *shard) find(id *[16]byte, hash uint32) entry {
	for state := range s.indexes {
		x := s.indexes[state].leaf(hash)
		if x.count == 0 {
			continue
		}
		for i := x.home(hash); x.slots[i] != 0; i = x.after(i) {
			if e := x.slots[i]; e.hash() == hash && *s.cell(e).id() == *id {
				return e
			}
		}
	}
	return 0
}

// reserve counts cost towards the table's limit ahead of a put, if it fits.
func (s *shard) reserve(cost int64) bool {
	for t := s.table; ; {
		used := t.used.Load()
		if used+s.grown+cost > t.limit {
			return false
		}
		if t.used.CompareAndSwap(used, used+cost) {
			s.grown -= cost
			return true
		}
	}
}

func (s *shard) put(r *Record, hash uint32, now time.Duration) {
	g, offset := s.allocate(r.size(), r.state(), r.Expires, now)
	cell(g.buf[offset:]).write(r)
	s.indexes[r.state()].insert(newEntry(hash, g.number, offset))
	s.grown += r.cost()
}

// allocate makes room for a cell at the end of a segment.
func (s *shard) allocate(size int, state byte, expires, now time.Duration) (g *segment, offset int) {
	if size > maxSharedSize {
		g = s.newSegment(size)
	} else {
		lifetime := min(bits.Len64(uint64((expires-now)/time.Second))/2, lifetimes-1)
		g = s.openSegment(int(state)*lifetimes+lifetime, size)
	}
	offset = len(g.buf)
	g.buf = g.buf[:offset+size]
	g.live += size
	if expires < g.due {
		s.setDue(g, expires)
	}
	return g, offset
}

// openSegment returns the segment that a stream appends to, with size to spare.
func (s *shard) openSegment(stream, size int) *segment {
	g := s.open[stream]
	if g != nil && len(g.buf)+size > cap(g.buf) && g.wasteful() {
		s.squeeze(g)
	}
	if g == nil || len(g.buf)+size > segmentSize {
		capacity := segmentSize
		if g == nil {
			capacity = minSegmentSize // the stream may never fill a whole one
		}
		g = s.newSegment(capacity)
		g.stream, s.open[stream] = stream, g
	}
	if need := len(g.buf) + size; need > cap(g.buf) {
		g.buf = append(make([]byte, 0, 1<<bits.Len(uint(need-1))), g.buf...)
	}
	return g
}

func (s *shard) newSegment(capacity int) *segment {
	g := &segment{buf: make([]byte, 0, capacity), due: never}
	if n := len(s.vacant); n > 0 {
		g.number, s.vacant = s.vacant[n-1], s.vacant[:n-1]
		s.segments[g.number] = g
	} else {
		if s.segments == nil {
			s.segments = []*segment{nil} // see entry
		}
		g.number = len(s.segments)
		s.segments = append(s.segments, g)
	}
	heap.Push(&s.queue, g)
	return g
}

func (s *shard) setDue(g *segment, due time.Duration) {
	g.due = due
	heap.Fix(&s.queue, g.rank)
}

// drop deletes a record. It may move others.
func (s *shard) drop(e entry, now time.Duration) {
	s.kill(e)
	switch g := s.segments[e.segment()]; {
	case s.open[g.stream] != g:
		if g.wasteful() {
			s.sweep(g, now)
		}
	case g.live == 0:
		g.buf = g.buf[:0]
		if now+linger < g.due {
			s.setDue(g, now+linger)
		}
	}
}

func (s *shard) kill(e entry) {
	g := s.segments[e.segment()]
	c := g.at(e.offset())
	s.indexes[c[atState]].remove(e)
	c[atState] = dead
	g.live -= len(c)
	s.grown -= int64(len(c)) + indexCost
}

// liveCells yields the offset and bytes of each cell of g that is not dead. The
// loop's body may overwrite that cell and those before it.
func (g *segment) liveCells(yield func(int, cell) bool) {
	for offset := 0; offset < len(g.buf); {
		c := g.at(offset)
		if c[atState] != dead && !yield(offset, c) {
			return
		}
		offset += len(c)
	}
}

// squeeze closes the gaps in g, which lets short-lived claims use one segment
// over and over.
func (s *shard) squeeze(g *segment) {
	end := 0
	for offset, c := range g.liveCells {
		old := s.entry(g, offset)
		s.indexes[c[atState]].replace(old, newEntry(old.hash(), g.number, end))
		end += copy(g.buf[end:], c)
	}
	g.buf = g.buf[:end]
}

// sweep deletes the expired records of g. If that leaves g wasteful or empty,
// it moves the others out and frees g.
func (s *shard) sweep(g *segment, now time.Duration) {
	due := never
	for offset, c := range g.liveCells {
		if expires := c.time(atExpires); expires <= now {
			s.kill(s.entry(g, offset))
		} else {
			due = min(due, expires)
		}
	}
	if g.live > 0 && !g.wasteful() {
		s.setDue(g, due)
		return
	}

	if s.open[g.stream] == g {
		s.open[g.stream] = nil
	}
	for offset, c := range g.liveCells {
		old := s.entry(g, offset)
		to, at := s.allocate(len(c), c[atState], c.time(atExpires), now)
		copy(to.buf[at:], c)
		s.indexes[c[atState]].replace(old, newEntry(old.hash(), to.number, at))
	}
	heap.Remove(&s.queue, g.rank)
	s.segments[g.number] = nil
	s.vacant = append(s.vacant, g.number)
	if len(s.queue) == 0 {
		s.indexes, s.segments, s.vacant, s.queue = [2]index{}, nil, nil, nil
	}
}

// sweepOne sweeps the segment that is due first, and reports whether one was due.
func (s *shard) sweepOne(now time.Duration) bool {
	if s.due.Load() > int64(now) {
		return false
	}
	s.mu.Lock()
	defer s.unlock()
	if len(s.queue) > 0 && s.queue[0].due <= now {
		s.sweep(s.queue[0], now)
	}
	return true
}
