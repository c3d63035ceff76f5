package report

import (
	"math/bits"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/settings"
)

const (
	// soon is how long after a write its retries come. It is also the ttl of a rule in which no field names the action.
	soon = 10 * time.Minute

	// muchLater is when an equal write is safely beyond that ttl, however long the first one ran.
	muchLater = time.Hour

	// maxIgnored is the most fields that a trial sets aside.
	maxIgnored = 16
)

// A fieldSet has a bit for each of a trial's ignored fields.
type fieldSet uint16

// A trial is what would become of an operation's writes under an intent that ignores some
// fields. Writes that agree in all the others are either retries or, if not, twins: real
// writes that the intent could not tell apart.
type trial struct {
	ignored []nameID
	names   *names

	retries int              // soon after a lost answer
	changes map[fieldSet]int // those of them that a guard takes for new writes, or refuses

	retriesUnderNewKey int // those of the changes that it would run

	// A write is recovered if retries follow its lost answer, and the last of them is answered.
	// That counts once, so one outage is not many pieces of evidence, and not at all if a
	// guard knows each retry by its key, which says nothing for an intent in the key's place.
	recovered     int
	recoveredWith [maxIgnored]int // by a retry that changed this field

	twins      [maxIgnored]int // that differ in this field
	twinsSoon  int             // however they differ
	equalTwins int             // that differ in no field, and come before muchLater
	recurring  int             // the same, but after it

	afterFailure, rescues     int // came soon after a 5xx, which speaks for neither; and did not fail too
	afterUnknown              int // retries that a guard would have blocked
	keyless, keylessAfterLost int // equal a recent write, and have no key
	underNewKey               int // equal an earlier write that had another key or none, and are no retries
}

// try compares each write with at most one other.
func try(writes []*write, ignored []nameID, names *names) trial {
	t := trial{ignored: ignored, names: names, changes: map[fieldSet]int{}}
	for same := range alike(writes, func(w *write) uint64 {
		if !w.comparable() {
			return 0
		}
		return join(w.without(ignored), w.caller)
	}) {
		t.follow(same)
	}
	return t
}

// follow takes writes that agree in all but the ignored fields.
func (t *trial) follow(writes []*write) {
	type chain struct {
		first, last *write
		changed     fieldSet
		needsRule   bool
	}
	c, scratch := chain{first: writes[0], last: writes[0]}, make([]nameID, 0, maxIgnored)
	for _, w := range writes[1:] {
		var changed fieldSet
		scratch = differing(scratch[:0], c.last, w)
		for _, name := range scratch {
			if i := slices.Index(t.ignored, name); i >= 0 {
				changed |= 1 << i
			}
		}
		equal, isSoon := changed == 0 && w.fingerprint == c.last.fingerprint, w.since(c.first) <= soon
		keyless := equal && isSoon && w.id == 0
		counts := w.refusal == noRefusal // else it is counted as refused
		if keyless && counts {
			t.keyless++
		}
		isRetry := isSoon && c.last.has(lost) && (equal || changed != 0)
		if equal && counts && !isRetry && w.hasNewKey() && w.id != c.last.id && w.since(c.last) <= settings.TTL {
			t.underNewKey++
		}
		next := chain{first: w, last: w}
		switch {
		case isRetry:
			next.first, next.changed = c.first, c.changed|changed
			next.needsRule = c.needsRule || !w.has(repeatsKey)
			t.retries++
			if keyless && counts {
				t.keylessAfterLost++
			} else if !keyless && !w.has(repeatsKey) {
				t.changes[changed]++
				if w.refusal == noRefusal && !w.has(reusesKey) {
					t.retriesUnderNewKey++
				}
			}
			if c.last.has(unknown) {
				t.afterUnknown++
			}
			if next.needsRule && !w.has(lost) {
				t.recovered++
				tally(&t.recoveredWith, next.changed)
			}
		case w.has(repeatsKey) && !w.has(contentKey): // its key says that it is no new write
			next.first = c.first
		case isSoon && c.last.has(failed):
			t.afterFailure++
			if !w.has(failed) || w.has(lost) {
				t.rescues++
			}
		case changed == 0 && w.since(c.last) > muchLater:
			t.recurring++
		default:
			tally(&t.twins, changed)
			if changed == 0 {
				t.equalTwins++
			}
			if w.since(c.last) <= soon {
				t.twinsSoon++
			}
		}
		c = next
	}
}

func tally(counts *[maxIgnored]int, set fieldSet) {
	for ; set != 0; set &= set - 1 {
		counts[bits.TrailingZeros16(uint16(set))]++
	}
}

// named returns the names of some ignored fields, in order.
func (t *trial) named(set fieldSet) []string {
	named := []string{}
	for i, id := range t.ignored {
		if set&(1<<i) != 0 {
			named = append(named, t.names.text[id])
		}
	}
	slices.Sort(named)
	return named
}

// comparable reports whether w was read, and would hold its key under an intent.
func (w *write) comparable() bool { return w.fingerprint != 0 && !w.has(turnedDown) }

// hasNewKey reports whether w's caller sent a key, under which a guard would have run it.
func (w *write) hasNewKey() bool {
	return w.id != 0 && w.traits&(intentKey|contentKey|repeatsKey|reusesKey) == 0
}

// without returns a hash of all of w but the ignored fields and its caller.
func (w *write) without(ignored []nameID) uint64 {
	if w.has(partial) {
		return join(w.place, w.fingerprint)
	}
	var sum uint64
	for _, f := range w.fields {
		if !slices.Contains(ignored, f.name()) {
			sum += join(0, f.value())
		}
	}
	return join(w.place, sum)
}

// sharedByCallers counts the writes that an intent would take for another caller's.
func sharedByCallers(writes []*write, ignored []nameID) (n int) {
	for same := range alike(writes, func(w *write) uint64 {
		if !w.comparable() {
			return 0
		}
		return w.without(ignored)
	}) {
		for i, w := range same[1:] {
			if before := same[i]; before.caller != w.caller && w.since(before) <= settings.TTL {
				n++
			}
		}
	}
	return n
}
