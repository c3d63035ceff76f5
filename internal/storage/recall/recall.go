// Package recall remembers which ids a guard has written to its store, so that it can
// put back a mark for each that the store loses.
package recall

import (
	"slices"
	"sync"
)

// A State is what is remembered of the work under an id.
type State uint8

// The states.
const (
	Free    State = iota // nothing is to be put back
	Unknown              // it began
	Failed               // it has a result that an operator may free
	Ran                  // it has any other result
)

// An Entry is the last that was written under an id. Times are Unix milliseconds.
// It has no pointer, so the garbage collector need not look into a million of them.
type Entry struct {
	ID, Owner        [16]byte
	Written, Expires int64
	State            State
	HasSteps         bool // it is a resumable call
	Overrules        bool // its result may stand in place of a failure of the same owner
	Unnamed          bool // its result may have been saved in the name of another owner
}

type value struct {
	owner               [16]byte
	written, expires    int64
	state               State
	hasSteps, overrules bool
	unnamed             bool
}

func (v value) entry(id [16]byte) Entry {
	return Entry{id, v.owner, v.written, v.expires, v.state, v.hasSteps, v.overrules, v.unnamed}
}

// generations is how many parts the memory has. It forgets one at a time.
const generations = 8

type generation struct {
	values           map[[16]byte]value
	written, expires int64 // the latest of each
}

func (g generation) has(id [16]byte) bool {
	_, ok := g.values[id]
	return ok
}

// A Memory has the entries of the ids that were written last. It is safe for concurrent use.
type Memory struct {
	perGeneration int

	mu    sync.Mutex
	parts []generation // the newest first
}

// New returns a Memory of about limit ids: at most an eighth more, and fewer by those that
// were written again much later, which count twice.
func New(limit int) *Memory { return &Memory{perGeneration: (limit + generations - 1) / generations} }

// Note remembers e in place of what its id had.
func (m *Memory) Note(e Entry) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.note(e)
}

func (m *Memory) note(e Entry) {
	if len(m.parts) == 0 || len(m.parts[0].values) >= m.perGeneration && !m.parts[0].has(e.ID) {
		m.parts = slices.Insert(m.parts, 0, generation{values: map[[16]byte]value{}})
	}
	newest := &m.parts[0]
	newest.values[e.ID] = value{e.Owner, e.Written, e.Expires, e.State, e.HasSteps, e.Overrules, e.Unnamed}
	newest.written, newest.expires = max(newest.written, e.Written), max(newest.expires, e.Expires)

	// Only the oldest goes, or an entry that a newer one has replaced would count again.
	last := len(m.parts) - 1
	if oldest := m.parts[last]; last > generations || last > 0 && oldest.expires < e.Written {
		m.parts = slices.Delete(m.parts, last, last+1)
	}
}

// Free notes that the record of an entry is gone, unless its id has another entry by now.
func (m *Memory) Free(was Entry, now int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if was.State != Free && m.get(was.ID) == was {
		m.note(Entry{ID: was.ID, Owner: was.Owner, Written: now})
	}
}

// Get returns an id's entry, which is Free if there is none.
func (m *Memory) Get(id [16]byte) Entry {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.get(id)
}

func (m *Memory) get(id [16]byte) Entry {
	for _, part := range m.parts {
		if v, ok := part.values[id]; ok {
			return v.entry(id)
		}
	}
	return Entry{ID: id}
}

// Since returns the entries that were written from this time on, the newer ones first, free ones included.
func (m *Memory) Since(written int64) (entries []Entry) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for age, part := range m.parts {
		if part.written < written {
			continue
		}
		for id, v := range part.values {
			replaced := func(newer generation) bool { return newer.has(id) }
			if v.written >= written && !slices.ContainsFunc(m.parts[:age], replaced) {
				entries = append(entries, v.entry(id))
			}
		}
	}
	return entries
}
