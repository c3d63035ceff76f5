package intent

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/storage/counted"
)

// A Nearness says which requests with other keys may be taken for repeats of this one.
type Nearness uint8

// Each nearness includes those before it.
const (
	Exact    Nearness = iota // none
	Spelling                 // those whose values are only spelled differently
	Prose                    // those that differ in text with spaces in it
	Words                    // those that differ in a lone word that may be prose, or in an argument that may be a default: see wording.go
)

// NearnessOf returns that of an intent, which the user may have said is exact.
func NearnessOf(exact bool) Nearness {
	if exact {
		return Exact
	}
	return Spelling
}

// A Likeness is what finds a request's near repeats. How it is made is a stored format.
type Likeness struct {
	// Group is the same for requests that are near each other.
	Group [32]byte

	// Note is for [Compare]. It has a hash of the key, one of the values whatever their
	// spelling, for Words one of each lone word, and the name
	// and a short hash of each field, as far as those fit.
	Note []byte
}

const (
	noteHashBytes, fieldHashBytes = 16, 4
	maxNoteBytes                  = 512
)

// SetKey tells the note which key the request has, if that is not the intent's.
func (l *Likeness) SetKey(key string) {
	sum := sha256.Sum256([]byte(key))
	copy(l.Note, sum[:noteHashBytes])
}

// A Comparison says how two requests of one group differ.
type Comparison struct {
	SameKey   bool
	Respelt   bool     // they differ at most in spelling, and in no prose
	Distinct  bool     // they are not near after all, as one says "open" where the other says "closed"
	Differing []string // names of fields, in order; it may lack some
}

// Compare compares two requests by their notes.
func Compare(a, b []byte) Comparison {
	ra, rb := counted.Reader{Rest: a}, counted.Reader{Rest: b}
	c := Comparison{
		SameKey: bytes.Equal(ra.Take(noteHashBytes), rb.Take(noteHashBytes)),
		Respelt: bytes.Equal(ra.Take(noteHashBytes), rb.Take(noteHashBytes)),
	}
	wordsA, wordsB := ra.Counted(), rb.Counted()
	c.Distinct = !c.Respelt && (contradicts(wordsA, wordsB) || contradicts(wordsB, wordsA))
	count := map[string]int{} // by name and hash
	for sign, r := range map[int]*counted.Reader{1: &ra, -1: &rb} {
		for len(r.Rest) > 0 {
			if name, hash := r.Counted(), r.Take(fieldHashBytes); !r.Short {
				count[string(name)+string(hash)] += sign
			}
		}
	}
	for field, n := range count {
		if n != 0 {
			c.Differing = append(c.Differing, field[:len(field)-fieldHashBytes])
		}
	}
	slices.Sort(c.Differing)
	c.Differing = slices.Compact(c.Differing)
	return c
}

// A likening builds a [Likeness] beside a key. Its methods do nothing on nil.
type likening struct {
	spelling *input
	wording  *wording // only from Prose up
	fields   []byte
}

func newLikening(near Nearness, hints Hints) *likening {
	switch near {
	case Spelling:
		return &likening{spelling: newInput()}
	case Prose, Words:
		return &likening{spelling: newInput(), wording: &wording{near: near, hints: hints, group: newInput()}}
	default:
		return nil
	}
}

// write calls f for each input that must have all of a value.
func (l *likening) write(f func(in *input)) {
	if f(l.spelling); l.wording != nil {
		f(l.wording.group)
	}
}

// exactly adds what must be the same to the letter.
func (l *likening) exactly(name, text string) {
	if l != nil {
		l.write(func(in *input) {
			in.text("X", name)
			in.text("", text)
		})
	}
}

// maxRereadBytes bounds a value whose text is parsed once more. A longer one counts as it is spelled.
const maxRereadBytes = 64 << 10

// field adds a value by its text, which for a list or an object is JSON.
func (l *likening) field(name, text string) {
	if l == nil {
		return
	}
	var doc jsontree.Value
	if len(text) <= maxRereadBytes {
		doc = asJSON(text)
	}
	if l.note(name, text); isBlank(text) {
		return
	}
	l.write(func(in *input) {
		if in.text("F", strings.ToLower(name)); doc.Kind() == jsontree.Missing {
			in.alikeText(text)
		} else {
			in.alikeJSON(doc, new(jsontree.Edits))
		}
	})
}

// form adds the fields of a query or a form that are not ignored.
func (l *likening) form(fields []formField, ignore []string) {
	if l == nil {
		return
	}
	fields = slices.Clone(fields)
	slices.SortStableFunc(fields, func(a, b formField) int { return strings.Compare(a.path, b.path) })
	for _, f := range fields {
		if slices.ContainsFunc(ignore, func(path string) bool { return within(f.path, formPath(path), anyCase) }) {
			continue
		}
		if rest, cut := withoutInner(f.path, f.text, ignore, anyCase); cut {
			f.text = rest
		}
		l.field(f.path, f.text)
	}
}

// document adds all of doc but what is removed.
func (l *likening) document(doc jsontree.Value, removed *jsontree.Edits) {
	if l == nil {
		return
	}
	if l.spelling.alikeJSON(doc, removed); l.wording != nil {
		eachValue(doc, removed, 0, 0, l.wording.add)
	}
	for name, member := range doc.Members() {
		if len(l.fields) >= maxNoteBytes-fieldHashBytes {
			break
		}
		if !removed.Removed(member) {
			l.note(name, member.Raw())
		}
	}
}

func (l *likening) note(name, text string) {
	if len(l.fields)+2+len(name)+fieldHashBytes <= maxNoteBytes {
		in := newInput()
		in.text("", text)
		sum := in.sum()
		l.fields = append(counted.Append(l.fields, name), sum[:fieldHashBytes]...)
	}
}

func (l *likening) likeness(key string) *Likeness {
	if l == nil {
		return nil
	}
	spelling := l.spelling.sum()
	like := &Likeness{Group: spelling}
	var words []byte
	if w := l.wording; w != nil {
		like.Group, words = w.group.sum(), w.words
	}
	like.Note = slices.Concat(make([]byte, noteHashBytes), spelling[:noteHashBytes], counted.Append(nil, words), l.fields)
	like.SetKey(key)
	return like
}
