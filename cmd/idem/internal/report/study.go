package report

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/bits"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

const (
	// A set of fields marks retries if it changes this many times as often after a lost answer as after another.
	odds = 4

	// A rule needs minRecovered recovered writes, and so many that new writes would
	// all have followed a lost answer with no more than this chance.
	minRecovered = 5
	chance       = 0.001

	// These bound the passes over an operation's writes, and the memory of the first.
	maxCandidates = 8
	maxNarrowings = 4
	maxSets       = 1 << 16
	maxIndexBits  = 22
)

// findings say which of an operation's fields change in retries.
type findings struct {
	likely trial             // ignores the fields that seem to
	firm   trial             // ignores those of them that are safe to ignore
	doubts map[string]string // why each of the others is not
	needed int               // how many recovered writes are enough
}

func study(writes []*write, names *names) findings {
	f := findings{likely: try(writes, nil, names), doubts: map[string]string{}, needed: needed(writes)}
	plain := f.likely
	for _, set := range candidates(writes, names) {
		wider := slices.Concat(f.likely.ignored, set)
		slices.Sort(wider)
		if wider = slices.Compact(wider); len(wider) == len(f.likely.ignored) || len(wider) > maxIgnored {
			continue
		}
		if t := try(writes, wider, names); t.retries-f.likely.retries > odds*max(t.twinsSoon-f.likely.twinsSoon, 0) {
			f.likely = t
		}
	}

	// To keep one field can take the evidence for another away, so the rest is tried again.
	f.firm = f.likely
	for round := 1; len(f.firm.ignored) > 0; round++ {
		f.doubt(writes, round == maxNarrowings)
		rest := slices.DeleteFunc(slices.Clone(f.firm.ignored), func(id nameID) bool { return f.doubts[names.text[id]] != "" })
		switch len(rest) {
		case len(f.firm.ignored):
			return f
		case 0:
			f.firm = plain
		default:
			f.firm = try(writes, rest, names)
		}
	}
	return f
}

// needed grows with the share of lost answers: where most are lost, it says little that a write follows one.
func needed(writes []*write) int {
	all, losses := 1.0, 0.0
	for _, w := range writes {
		if !w.comparable() {
			continue
		}
		if all++; w.has(lost) {
			losses++
		}
	}
	return max(minRecovered, int(math.Ceil(math.Log(chance)/math.Log(losses/all))))
}

// candidates returns the sets of fields in which writes differ mostly after a lost answer, the smallest first.
// It compares each write only with the last one at its place, and the last one that shares each of its values.
func candidates(writes []*write, names *names) (sets [][]nameID) {
	type candidate struct {
		fields                []nameID
		afterLost, afterOther int
	}
	var (
		found   = map[uint64]*candidate{}
		last    = make([]uint32, 1<<min(bits.Len(uint(len(writes)))+6, maxIndexBits)) // places in writes, from 1; a collision only costs a comparison
		earlier []*write
		changed []nameID
	)
	meet := func(i int, value uint64) {
		w := writes[i]
		slot := &last[join(join(w.place, w.caller), value)%uint64(len(last))]
		if *slot != 0 {
			if e := writes[*slot-1]; e != w && e.place == w.place && e.caller == w.caller && w.since(e) <= soon && !slices.Contains(earlier, e) {
				earlier = append(earlier, e)
			}
		}
		*slot = uint32(i + 1)
	}
	for i, w := range writes {
		if !w.comparable() || w.has(partial) {
			continue
		}
		earlier = earlier[:0]
		meet(i, 0)
		for _, f := range w.fields {
			meet(i, f.value())
		}
		for _, e := range earlier {
			if changed = differing(changed[:0], e, w); len(changed) == 0 || len(changed) > maxIgnored {
				continue
			}
			var key uint64
			for _, name := range changed {
				key = join(key, uint64(name))
			}
			switch c := found[key]; {
			case c == nil && e.has(lost) && len(found) < maxSets:
				found[key] = &candidate{fields: slices.Clone(changed), afterLost: 1}
			case c == nil:
			case e.has(lost):
				c.afterLost++
			case !e.has(failed):
				c.afterOther++
			}
		}
	}

	best := slices.DeleteFunc(slices.Collect(maps.Values(found)), func(c *candidate) bool { return c.afterLost <= c.afterOther })
	text := func(c *candidate) (list []string) {
		for _, id := range c.fields {
			list = append(list, names.text[id])
		}
		slices.Sort(list)
		return list
	}
	slices.SortFunc(best, func(a, b *candidate) int {
		if by := cmp.Or((b.afterLost-b.afterOther)-(a.afterLost-a.afterOther), len(a.fields)-len(b.fields)); by != 0 {
			return by
		}
		return slices.Compare(text(a), text(b))
	})
	for _, c := range best[:min(len(best), maxCandidates)] {
		sets = append(sets, c.fields)
	}
	slices.SortStableFunc(sets, func(a, b []nameID) int { return len(a) - len(b) })
	return sets
}

// doubt says which of the firm fields must stay in the key. In the last round, one doubt counts for all.
func (f *findings) doubt(writes []*write, lastRound bool) {
	t, before := &f.firm, len(f.doubts)
	each := func(why func(i int, name string) string) {
		for i, id := range t.ignored {
			name := t.names.text[id]
			if reason := why(i, name); reason != "" && f.doubts[name] == "" {
				f.doubts[name] = reason
			}
		}
	}
	seen, partials := map[nameID]bool{}, 0
	for _, w := range writes {
		if w.has(partial) {
			partials++
		}
		for _, field := range w.fields {
			seen[field.name()] = true
		}
	}
	each(func(i int, name string) string {
		switch {
		case partials > 0:
			return fmt.Sprintf("the journal lacks some fields of %s, so it may tell those apart", counted(partials, "write", "writes"))
		case namesIdentity(name):
			return "its name suggests that it tells real writes apart"
		case !nameable(name, seen, t.names):
			return "an intent cannot name it alone"
		case t.recoveredWith[i] < f.needed:
			return fmt.Sprintf("the evidence is thin, as it changed in the retries of %s, and %d are needed",
				counted(t.recoveredWith[i], "write", "writes"), f.needed)
		}
		return ""
	})
	if len(f.doubts) == before { // else the twins may differ in a field that now stays
		each(func(i int, _ string) string {
			if t.twins[i] == 0 {
				return ""
			}
			return fmt.Sprintf("it helps to tell %s from an earlier one that was answered, or came long before", counted(t.twins[i], "write", "writes"))
		})
	}
	if lastRound && len(f.doubts) > before {
		each(func(int, string) string {
			return "the evidence is thin, as it changed along with fields that must stay"
		})
	}
}

// nameable reports whether ignoring name leaves out that field and no other. An intent
// matches names in any letter case, and leaves out all that lies inside a field.
func nameable(name string, seen map[nameID]bool, names *names) bool {
	if strings.ContainsRune(name, utf8.RuneError) || strings.ContainsAny(name, "[]") || (intent.Spec{Ignore: []string{name}}).Validate("") != nil {
		return false
	}
	depth := strings.Count(name, ".") + 1
	for id := range seen {
		other := names.text[id]
		if parts := strings.SplitN(other, ".", depth+1); other != name && strings.EqualFold(strings.Join(parts[:min(depth, len(parts))], "."), name) {
			return false
		}
	}
	return true
}

var (
	word = regexp.MustCompile(`[A-Z]?[a-z]+|[A-Z]+`)

	identityWord = regexp.MustCompile(`(?i)^(idempotency|id|uuid|guid|number|no|ref|reference|code|sku|invoice|order|account|iban|card|customer|user|` +
		`supplier|payee|to|cc|bcc|recipient|destination|email|phone|address|amount|total|price|quantity|currency|path|url)s?$`)
	remarkWord = regexp.MustCompile(`(?i)^(note|memo|comment|description|reason|message|subject|body|text|html|at|timestamp)s?$`)
	perAttempt = regexp.MustCompile(`(?i)(^|\.)(request|trace|span|attempt|correlation)[_-]?id$`)
)

// namesIdentity reports whether a name says who, what or how much, as amount.value does and
// customer_note does not. A sample can lack the two writes that only such a field tells
// apart, so its name alone keeps it.
func namesIdentity(name string) bool {
	words := word.FindAllString(name, -1)
	return slices.ContainsFunc(words, identityWord.MatchString) && !remarkWord.MatchString(words[len(words)-1]) && !perAttempt.MatchString(name)
}
