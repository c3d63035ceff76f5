package memtable

// An entry points from a hash to a record. From the top it holds the hash, the
// number of a segment and an offset in it. No segment has the number zero, so
// the zero entry marks a free slot.
type entry uint64

const (
	hashBits   = 26
	offsetBits = 15
	placeBits  = 64 - hashBits
)

func newEntry(hash uint32, segment, offset int) entry {
	return entry(hash)<<placeBits | entry(segment)<<offsetBits | entry(offset)
}

func (e entry) hash() uint32 { return uint32(e >> placeBits) }
func (e entry) segment() int { return int(e & (1<<placeBits - 1) >> offsetBits) }
func (e entry) offset() int  { return int(e & (1<<offsetBits - 1)) }

// An index is a set of entries: a binary trie on the hash, whose leaves are
// small tables with linear probing. It grows and shrinks one leaf at a time,
// whereas a Go map never shrinks, and it can be walked in the order of the
// hashes, which no change to it disturbs.
type index struct {
	halves *[2]index // nil in a leaf
	slots  []entry
	count  int32
	depth  uint8 // how many leading bits all hashes here share
}

const (
	splitAt  = 512 // entries in a leaf, and so the most that one change rehashes
	mergeAt  = splitAt / 4
	minSlots = 16
)

func (x *index) half(hash uint32) *index { return &x.halves[hash>>(hashBits-1-x.depth)&1] }

func (x *index) leaf(hash uint32) *index {
	for x.halves != nil {
		x = x.half(hash)
	}
	return x
}

// home scales the bits that the trie has not used to the leaf's size.
func (x *index) home(hash uint32) int {
	return int(uint64(hash<<(32-hashBits+x.depth)) * uint64(len(x.slots)) >> 32)
}

func (x *index) after(i int) int {
	if i+1 == len(x.slots) {
		return 0
	}
	return i + 1
}

// slotOf returns the position in a leaf of an entry that is there.
func (x *index) slotOf(e entry) int {
	i := x.home(e.hash())
	for x.slots[i] != e {
		i = x.after(i)
	}
	return i
}

func (x *index) insert(e entry) {
	x = x.leaf(e.hash())
	if int(x.count+1)*5 > len(x.slots)*4 {
		if x.count >= splitAt && x.depth < hashBits {
			x.split()
			x.insert(e)
			return
		}
		x.refill(x.count+1, x.slots)
	}
	x.place(e)
}

func (x *index) place(e entry) {
	i := x.home(e.hash())
	for x.slots[i] != 0 {
		i = x.after(i)
	}
	x.slots[i] = e
	x.count++
}

// replace swaps an entry for another with the same hash.
func (x *index) replace(old, e entry) {
	x = x.leaf(old.hash())
	x.slots[x.slotOf(old)] = e
}

func (x *index) remove(e entry) {
	if x.halves != nil {
		x.half(e.hash()).remove(e)
		a, b := &x.halves[0], &x.halves[1]
		if a.halves == nil && b.halves == nil && a.count+b.count < mergeAt {
			x.refill(a.count+b.count, a.slots, b.slots)
		}
		return
	}

	// Entries that probed past the hole move back, so no tombstones pile up.
	hole := x.slotOf(e)
	for i := x.after(hole); x.slots[i] != 0; i = x.after(i) {
		if x.distance(x.home(x.slots[i].hash()), i) >= x.distance(hole, i) {
			x.slots[hole], hole = x.slots[i], i
		}
	}
	x.slots[hole] = 0
	x.count--
	if len(x.slots) > 4*minSlots && int(x.count)*4 < len(x.slots) {
		x.refill(x.count, x.slots)
	}
}

func (x *index) distance(from, to int) int {
	if to < from {
		return to - from + len(x.slots)
	}
	return to - from
}

// refill makes x a leaf with room for n entries, and copies tables into it.
func (x *index) refill(n int32, tables ...[]entry) {
	*x = index{slots: make([]entry, max(minSlots, int(n)*5/3)), depth: x.depth}
	for _, table := range tables {
		for _, e := range table {
			if e != 0 {
				x.place(e)
			}
		}
	}
}

func (x *index) split() {
	old, n := x.slots, x.count
	*x = index{halves: new([2]index), depth: x.depth}
	for i := range x.halves {
		x.halves[i].depth = x.depth + 1
		x.halves[i].refill(n / 2)
	}
	for _, e := range old {
		if e != 0 {
			x.insert(e)
		}
	}
}
