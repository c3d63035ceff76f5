package audit

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/rowfile"
)

const (
	maxUncounted  = 100_000 // lines that are reported
	maxValueWords = 16      // a value is sought by its first words, which bounds the cost of each word of text
	maxQuoted     = 80      // characters of a reported line
	shortNumber   = 3       // digits
)

// word keeps a date or an amount whole. In scripts that use no spaces, each letter is a word.
var word = regexp.MustCompile(`\p{Lo}|(?:\d+(?:[-./:]\d+)+|[\p{Lu}\p{Ll}\p{N}])+`)

// An Uncounted is a line that was not counted as an effect, but holds a run's value.
type Uncounted struct {
	Line        int
	Value, Text string
}

// A phrase is the first words of one or more runs' values.
type phrase struct {
	value      string // set if one ends here
	identifies bool   // no other field tells more runs apart than this value's
	named      int    // the first line that is a finding for it
	seen       int    // the first line that holds it at all
}

type nextWord struct {
	after *phrase // nil at the start
	word  string
}

// indexValues prepares the search for the runs' values. A clean file never needs it.
func (a *audit) indexValues() {
	a.phrases = map[nextWord]*phrase{}
	fields := make([]map[*phrase]bool, len(a.Matches))
	for i := range fields {
		fields[i] = map[*phrase]bool{}
	}
	for _, s := range a.subjects {
		if len(s.runs) == 0 {
			continue
		}
		for i, value := range s.values() {
			p := a.addPhrase(value)
			s.phrases, fields[i][p] = append(s.phrases, p), true
		}
	}
	most := len(slices.MaxFunc(fields, func(a, b map[*phrase]bool) int { return len(a) - len(b) }))
	for _, field := range fields {
		for p := range field {
			p.identifies = p.identifies || len(field) == most
		}
	}
}

func (a *audit) addPhrase(value string) (p *phrase) {
	words := word.FindAllString(norm.NFKC.String(value), maxValueWords)
	if len(words) == 0 {
		return &phrase{}
	}
	if len(words) > 1 && len(value) > history.MaxValueBytes/2 { // the journal may have cut its last word
		words = words[:len(words)-1]
	}
	for _, w := range words {
		next := nextWord{p, loosen(canonical(w))}
		if p = a.phrases[next]; p == nil {
			p = &phrase{}
			a.phrases[next] = p
		}
	}
	p.value = cmp.Or(p.value, value)
	return p
}

// searchSkipped looks for the runs' values in text that is not counted, since it may be a run's row.
func (a *audit) searchSkipped(skipped rowfile.Skipped) {
	if a.phrases == nil {
		a.indexValues()
	}
	var own []*phrase
	if key, ok := a.key(skipped.NoteOn); ok && a.byKey[key] != nil {
		own = a.byKey[key].phrases
	}
	text := norm.NFKC.String(skipped.Text)
	places := word.FindAllStringIndex(text, -1)
	words := make([]string, len(places))
	for i, at := range places {
		words[i] = loosen(canonical(text[at[0]:at[1]]))
	}
	for i, at := range places {
		var p *phrase
		for _, w := range words[i:] {
			if p = a.phrases[nextWord{p, w}]; p == nil {
				break
			}
			if p.value == "" || slices.Contains(own, p) {
				continue
			}
			p.seen = cmp.Or(p.seen, skipped.Line)
			if p.identifies && !isCount(p.value, text[:at[0]]) {
				p.named = cmp.Or(p.named, skipped.Line)
				a.reportUncounted(skipped, p.value)
			}
		}
	}
}

// isCount reports whether a value is a short number that does not begin its cell, as in "Page 1 of 2".
func isCount(value, before string) bool {
	before = strings.TrimRight(before, " ")
	return len(value) <= shortNumber && strings.Trim(value, "0123456789") == "" &&
		before != "" && !strings.ContainsAny(before[len(before)-1:], ",;\t|\"'#")
}

func (a *audit) reportUncounted(skipped rowfile.Skipped, value string) {
	found := a.report.Uncounted
	if n := len(found); n == maxUncounted || n > 0 && found[n-1].Line == skipped.Line {
		return
	}
	text := []rune(rowfile.Trim(skipped.Text))
	a.report.Uncounted = append(found, Uncounted{skipped.Line, value, string(text[:min(len(text), maxQuoted)])})
}

// skippedAt returns a line that is a finding for one of the subject's values, and one that holds any.
func (s *subject) skippedAt() (named, seen int) {
	for _, p := range s.phrases {
		named, seen = cmp.Or(named, p.named), cmp.Or(seen, p.seen)
	}
	return named, seen
}

// mayHaveShifted reports whether Where may have left a row out for what stands in the wrong column.
func (a *audit) mayHaveShifted(row rowfile.Row, known bool) bool {
	for i, f := range a.Where {
		value := row.Values[len(a.Matches)+i]
		if f.has(value) {
			continue
		}
		odd, blank := row.Short || !known, value == ""
		elsewhere := func(cell string) bool { return cell != "" && f.has(cell) }
		if odd && blank || (odd || blank) && slices.ContainsFunc(row.Cells, elsewhere) {
			return true
		}
	}
	return false
}
