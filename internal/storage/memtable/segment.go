package memtable

import (
	"encoding/binary"
	"math"
	"time"
)

const (
	segmentSize    = 1 << offsetBits
	minSegmentSize = 1 << 10
	maxSharedSize  = segmentSize / 8 // a larger record has a segment to itself
)

// A segment is a run of records, laid end to end.
type segment struct {
	buf    []byte
	live   int           // bytes of the records that are not dead
	due    time.Duration // when to sweep it; no record in it expires earlier
	number int           // its place in shard.segments
	rank   int           // its place in shard.queue
	stream int           // its place in shard.open, if it is there
}

// wasteful reports whether over a third of g is dead. Moving the rest only then
// costs at most two bytes copied for each byte that died.
func (g *segment) wasteful() bool { return g.live < len(g.buf)-len(g.buf)/3 }

func (g *segment) at(offset int) cell {
	c := g.buf[offset:]
	if size := binary.LittleEndian.Uint16(c[atSize:]); size != 0 {
		return c[:size]
	}
	return c
}

// A cell is one record's bytes in a segment.
type cell []byte

// The layout of a cell. A done record has no use for the last two fields, and
// its data starts in their place.
const (
	atID       = 0
	atOwner    = 16
	atExpires  = 32
	atSize     = 40 // zero: the cell fills its segment
	atState    = 42
	atClaimed  = 43
	atLapses   = 51
	doneHeader = atClaimed
	fullHeader = 59
)

// The states of a cell. The first two also select an index.
const (
	unfinished = iota
	done
	dead
)

func (c cell) id() *[16]byte { return (*[16]byte)(c[atID:]) }

func (c cell) time(at int) time.Duration { return time.Duration(binary.LittleEndian.Uint64(c[at:])) }

func (c cell) setTime(at int, t time.Duration) { binary.LittleEndian.PutUint64(c[at:], uint64(t)) }

// read sets r.Data to the cell's own bytes.
func (c cell) read(r *Record) {
	r.ID, r.Owner, r.Expires = *c.id(), [16]byte(c[atOwner:]), c.time(atExpires)
	if r.Done = c[atState] == done; r.Done {
		r.Data, r.Claimed, r.Lapses = c[doneHeader:], 0, 0
	} else {
		r.Data, r.Claimed, r.Lapses = c[fullHeader:], c.time(atClaimed), c.time(atLapses)
	}
}

func (c cell) write(r *Record) {
	*c.id(), *(*[16]byte)(c[atOwner:]) = r.ID, r.Owner
	c.setTime(atExpires, r.Expires)
	var size uint16
	if len(c) <= math.MaxUint16 {
		size = uint16(len(c))
	}
	binary.LittleEndian.PutUint16(c[atSize:], size)
	c[atState] = r.state()
	if !r.Done {
		c.setTime(atClaimed, r.Claimed)
		c.setTime(atLapses, r.Lapses)
	}
	copy(c[len(c)-len(r.Data):], r.Data)
}

// A queue is a heap of segments, the one due first on top.
type queue []*segment

func (q queue) Len() int           { return len(q) }
func (q queue) Less(i, j int) bool { return q[i].due < q[j].due }

func (q queue) Swap(i, j int) {
	q[i], q[j] = q[j], q[i]
	q[i].rank, q[j].rank = i, j
}

func (q *queue) Push(x any) {
	g := x.(*segment)
	g.rank = len(*q)
	*q = append(*q, g)
}

func (q *queue) Pop() any {
	last := len(*q) - 1
	g := (*q)[last]
	(*q)[last] = nil
	*q = (*q)[:last]
	return g
}
