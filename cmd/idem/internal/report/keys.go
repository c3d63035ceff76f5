package report

import (
	"time"
	"unique"

	"github.com/idempotency/idempotency/internal/settings"
)

var callerMismatch = unique.Make("caller_mismatch")

// followKeys marks each write that would have met the record of an earlier one.
// It takes all operations together, since they share their keys.
func followKeys(writes []*write) {
	type record struct{ first, last *write }
	records := map[uint64]record{}
	for _, w := range writes {
		if w.id == 0 || w.refusal != noRefusal {
			continue
		}
		r, held := records[w.id]
		// Hashes of two keys differ for equal requests, so there the id alone decides.
		sameHashes := held && r.first.hashKey == w.hashKey
		switch {
		case !held || w.since(r.first) > lifetime(r.first):
			if !w.has(noEffect) {
				records[w.id] = record{w, w}
			}
		case sameHashes && w.caller != r.first.caller:
			w.refusal = callerMismatch
		case sameHashes && w.fingerprint != r.first.fingerprint:
			w.traits |= reusesKey
		default:
			w.traits |= repeatsKey
			w.set(afterLost, r.last.has(lost))
			records[w.id] = record{r.first, w}
		}
	}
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
