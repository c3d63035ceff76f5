package history

import (
	"hash/maphash"

	"github.com/idempotency/idempotency"
)

// recentAttempts is how many replays, and how many refusals, are remembered at least.
const recentAttempts = 50_000

// seen tells the entries that add nothing: an append that got no answer is made
// again, so an entry can come twice, and "started" can come after its attempt's end.
//
// It remembers every run, but only recent replays and refusals, of which there may
// be any number. A copy of an older one changes a count, and no run.
type seen struct {
	lasting           map[attemptKey]uint32 // the hash of the last verdict
	replays, refusals window
}

// An attemptKey is long enough that no two attempts share one.
type attemptKey [3]uint32

var seeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

// isNew takes note of e.
func (s *seen) isNew(e *idempotency.Entry) bool {
	if e.Attempt == "" {
		return true
	}
	id := maphash.Bytes(seeds[0], e.ID[:])
	both := maphash.String(seeds[0], e.Attempt) ^ id
	key := attemptKey{uint32(both), uint32(both >> 32), uint32(maphash.String(seeds[1], e.Attempt))}
	verdict := uint32(maphash.String(seeds[0], string(e.Verdict)))
	last, known := s.lasting[key]
	switch kind := kindOf(e.Verdict); {
	case known && last == verdict:
		return false
	case e.Verdict == idempotency.VerdictStarted && (known || s.refusals.has(key) || s.replays.has(key)):
		return false
	case !known && kind == Replayed:
		return s.replays.add(key)
	case !known && kind == Refused:
		return s.refusals.add(key)
	}
	if s.lasting == nil {
		s.lasting = map[attemptKey]uint32{}
	}
	s.lasting[key] = verdict
	return true
}

// A window is a set that forgets its older half whenever the newer is full.
type window struct{ newer, older map[attemptKey]bool }

func (w *window) has(key attemptKey) bool { return w.newer[key] || w.older[key] }

// add reports whether key is new.
func (w *window) add(key attemptKey) bool {
	if w.has(key) {
		return false
	}
	if w.newer == nil || len(w.newer) == recentAttempts {
		w.newer, w.older = map[attemptKey]bool{}, w.newer
	}
	w.newer[key] = true
	return true
}
