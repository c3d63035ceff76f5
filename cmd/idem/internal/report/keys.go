package report

import (
	"time"
	"unique"

	"github.com/idempotency/idempotency/internal/settings"
)

var callerMismatch = unique.Make("caller_mismatch")

// followKeys marks each write that would have met the record of an earlier one.
// It takes all operations together, since they share their keys.
// For each operation that reuses the keys of another endpoint, it returns the operation of one.
func followKeys(writes []*write, gs *groups) (keyFrom map[*group]*group) {
	keyFrom = map[*group]*group{}
	for same := range alike(writes, func(w *write) uint64 { return w.id }) {
		var first, last *write // of the record, if there is one
		for _, w := range same {
			// Hashes of two keys differ for equal requests, so there the id alone decides.
			sameHashes := first != nil && first.hashKey == w.hashKey
			switch {
			case w.refusal != noRefusal:
			case first == nil || w.since(first) > lifetime(first):
				if !w.has(noEffect) {
					first, last = w, w
				}
			case sameHashes && w.caller != first.caller:
				w.refusal = callerMismatch
			case sameHashes && w.fingerprint != first.fingerprint:
				w.traits |= reusesKey
				if w.place != first.place {
					w.traits |= keyFromElsewhere
					keyFrom[gs.holding(w)] = gs.holding(first)
				}
			default:
				w.traits |= repeatsKey
				w.set(afterLost, last.has(lost))
				last = w
			}
		}
	}
	return keyFrom
}

// lifetime is that of a write's record under the default settings, as an entry does not tell a route's own.
func lifetime(w *write) time.Duration {
	switch {
	case w.has(contentKey | unknown):
		return 24 * time.Hour
	case w.has(contentKey):
		return 10 * time.Minute
	case w.has(unknown):
		return settings.UnknownTTL
	}
	return settings.TTL
}
