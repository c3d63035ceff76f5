package report

import (
	"cmp"
	"slices"
	"strings"
	"time"
	"unique"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
)

// What one report holds at most.
const (
	maxWrites = 2_000_000
	maxFields = 16_000_000 // of all writes together
	maxNames  = 1 << 16    // of fields; a write with yet another one counts as partial
)

const (
	maxFieldsOfWrite = 64
	maxNameBytes     = 255

	// The journal cuts an operation at 256 bytes, between characters.
	cutOperationBytes = 250
)

// A write is an entry, reduced to numbers. A report's memory is mostly these, so each byte counts.
type write struct {
	fields  []field // in order
	refusal unique.Handle[string]

	start, end int64 // in microseconds

	id, fingerprint, caller uint64
	place                   uint64 // the scope, the path with its ids, and the hash key: writes compare only within one

	attempt, scope, hashKey uint32 // these are only ever compared in pairs, so half a hash will do
	group                   groupID
	traits                  trait
}

var noRefusal = unique.Make("")

type trait uint16

const (
	lost       trait = 1 << iota // its caller could not tell whether it had happened
	unknown                      // nor could a guard have
	failed                       // it was answered with a 5xx
	noEffect                     // it would have freed its key
	turnedDown                   // it would have under an intent
	partial                      // its fields do not cover it
	intentKey
	contentKey
	callersKey
	searchable // its entry has labels, or an intent's fields

	// These come from followKeys.
	repeatsKey
	reusesKey
	keyFromElsewhere // the key that it reuses was another endpoint's
	afterLost
)

func (w *write) has(t trait) bool { return w.traits&t == t }

func (w *write) set(t trait, when bool) {
	if when {
		w.traits |= t
	}
}

// since returns how long after the end of earlier w began.
func (w *write) since(earlier *write) time.Duration {
	return time.Duration(w.start-earlier.end) * time.Microsecond
}

// A field has the number of its name in the top 16 bits, and below that a hash of its name and value.
type field uint64

func (f field) name() nameID  { return nameID(f >> 48) }
func (f field) value() uint64 { return uint64(f) << 16 }

// value returns the hash of one of w's fields, or zero if it lacks that field.
func (w *write) value(name nameID) uint64 {
	if i := slices.IndexFunc(w.fields, func(f field) bool { return f.name() == name }); i >= 0 {
		return w.fields[i].value()
	}
	return 0
}

type nameID uint16

// names numbers the names of fields.
type names struct {
	ids  map[string]nameID
	text []string
}

func (n *names) id(name string) (nameID, bool) {
	id, ok := n.ids[name]
	if !ok && len(n.text) < maxNames && len(name) <= maxNameBytes {
		name, id, ok = strings.Clone(name), nameID(len(n.text)), true
		n.ids[name], n.text = id, append(n.text, name)
	}
	return id, ok
}

// differing appends the names of the fields that only one write has, or that have two values.
func differing(to []nameID, x, y *write) []nameID {
	a, b := x.fields, y.fields
	for len(a) > 0 || len(b) > 0 {
		switch {
		case len(b) == 0 || len(a) > 0 && a[0].name() < b[0].name():
			to, a = append(to, a[0].name()), a[1:]
		case len(a) == 0 || b[0].name() < a[0].name():
			to, b = append(to, b[0].name()), b[1:]
		default:
			if a[0] != b[0] {
				to = append(to, a[0].name())
			}
			a, b = a[1:], b[1:]
		}
	}
	return to
}

// traffic collects the writes of a report.
type traffic struct {
	writes []*write
	fields int
	names  names
	groups *groups

	// Writes and fields are cut from blocks. One by one, they would lie scattered among the decoder's garbage.
	spareWrites []write
	spareFields []field
}

const blockLength = 1024

// cut returns n items from the end of a block, and starts another block if it must.
func cut[T any](spare *[]T, n int) []T {
	if len(*spare) < n {
		*spare = make([]T, blockLength)
	}
	rest := len(*spare) - n
	items := (*spare)[rest:len(*spare):len(*spare)]
	*spare = (*spare)[:rest]
	return items
}

func newTraffic() *traffic {
	return &traffic{names: names{ids: map[string]nameID{}}, groups: newGroups()}
}

func (t *traffic) full() bool { return len(t.writes) >= maxWrites || t.fields >= maxFields }

func (t *traffic) add(e idempotency.Entry) {
	s := e.Shadow
	w := &cut(&t.spareWrites, 1)[0]
	*w = write{
		start: e.Time.Add(-e.Duration).UnixMicro(), end: e.Time.UnixMicro(),
		fingerprint: hash(s.Fingerprint), caller: hash(s.Caller),
		attempt: halfHash(e.Attempt), scope: halfHash(e.Scope), hashKey: halfHash(s.HashKey),
		refusal: unique.Make(s.Refusal), fields: cut(&t.spareFields, min(len(s.Fields), maxFieldsOfWrite))[:0],
	}
	if !e.ID.IsZero() {
		w.id = hash(string(e.ID[:]))
	}
	g, endpoint := t.groups.of(e)
	w.group, w.place = g.id, join(join(endpoint, hash(e.Scope)), hash(s.HashKey))

	w.set(lost, !s.Delivered || s.Effect == "unknown")
	w.set(unknown, s.Delivered && s.Effect == "unknown") // a guard would have outwaited a caller who left
	w.set(failed, e.Status >= 500)
	w.set(noEffect, s.Effect == "none")
	w.set(turnedDown, s.Effect == "none" || effect.OfResponse(effect.Intent, e.Status, "") == effect.None)
	w.set(partial, s.Partial || s.Fingerprint == "" || len(s.Fields) > maxFieldsOfWrite || len(e.Operation) >= cutOperationBytes)
	w.set(intentKey, s.KeyFrom == "intent")
	w.set(contentKey, s.KeyFrom == "content")
	w.set(callersKey, s.KeyFrom == "caller" && !e.ID.IsZero() || s.Refusal == "key_invalid")
	w.set(searchable, len(e.Fields) > 0)

	for name, value := range s.Fields {
		id, ok := t.names.id(name)
		if w.set(partial, !ok); w.has(partial) {
			w.fields = nil
			break
		}
		w.fields = append(w.fields, field(id)<<48|field(join(hash(name), hash(value))>>16))
	}
	slices.Sort(w.fields)
	t.writes, t.fields = append(t.writes, w), t.fields+len(w.fields)
}

// inOrder hands over the writes, by when they began. A journal may hold an entry twice.
func (t *traffic) inOrder() []*write {
	slices.SortFunc(t.writes, func(a, b *write) int {
		return cmp.Or(cmp.Compare(a.start, b.start), cmp.Compare(a.attempt, b.attempt))
	})
	writes := t.writes
	t.writes = nil // so that the list can go once the groups have theirs
	return slices.CompactFunc(writes, func(a, b *write) bool { return a.attempt == b.attempt && a.start == b.start })
}

// hash is FNV-1a, so that one journal always gives one report. It is zero for no text.
func hash(s string) uint64 {
	if s == "" {
		return 0
	}
	h := uint64(14695981039346656037)
	for i := range len(s) {
		h = (h ^ uint64(s[i])) * 1099511628211
	}
	return h
}

func halfHash(s string) uint32 {
	h := hash(s)
	return uint32(h ^ h>>32)
}

// join makes one well-spread hash of two numbers, in their order.
func join(a, b uint64) uint64 {
	h := a*0x9e3779b97f4a7c15 + b + 1
	h = (h ^ h>>32) * 0xd6e8feb86659fd93
	h = (h ^ h>>32) * 0xd6e8feb86659fd93
	return h ^ h>>32
}
