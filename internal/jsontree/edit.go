package jsontree

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"strings"
)

// Edits collects changes to one document, which itself stays as it was parsed.
// The zero Edits is ready to use. A mistake is reported by [Edits.Apply].
type Edits struct {
	doc     *document
	changes map[int32]change
	removed bitset // a document may lose millions of values
	err     error
}

type change struct {
	replacement string
	added       []addition
}

// An addition is a new item, or with a label (a quoted name and a colon) a new member.
type addition struct{ label, raw string }

// Remove takes v out of its array, or with its name out of its object. Removing
// the zero Value does nothing.
func (e *Edits) Remove(v Value) {
	if v.doc != nil && e.owns(v) {
		if e.removed == nil {
			e.removed = make(bitset, len(v.doc.ends)/64+1)
		}
		e.removed[v.index/64] |= 1 << (v.index % 64)
	}
}

// Removed reports whether v itself, a value of the edited document, has been removed.
func (e *Edits) Removed(v Value) bool { return e.removed.anyIn(v.index, v.index+1) }

// A bitset has a bit for each value of a document, or is nil.
type bitset []uint64

func (b bitset) anyIn(from, to int32) bool {
	for i := from; int(i/64) < len(b) && i < to; i = (i | 63) + 1 {
		if word := b[i/64] >> (i % 64); word != 0 {
			return i+int32(bits.TrailingZeros64(word)) < to
		}
	}
	return false
}

// Replace puts the JSON text raw in the place of v.
func (e *Edits) Replace(v Value, raw []byte) {
	if e.check(v.doc != nil, "Replace needs a value") && e.valid(raw) {
		e.change(v, func(c *change) { *c = change{replacement: string(raw)} })
		if e.doc == v.doc && e.Removed(v) {
			e.removed[v.index/64] &^= 1 << (v.index % 64)
		}
	}
}

// Set gives the JSON text raw to the object's members of this name, or adds one
// at the end. It takes time in proportion to the number of members.
func (e *Edits) Set(object Value, name string, raw []byte) {
	if !e.check(object.Kind() == Object, "Set needs an object") || !e.valid(raw) {
		return
	}
	found := false
	for n, m := range object.Members() {
		if n == name {
			e.Replace(m, raw)
			found = true
		}
	}
	if found {
		return
	}
	quoted, _ := json.Marshal(name) // a string cannot fail
	label := string(quoted) + ":"
	e.change(object, func(c *change) {
		c.added = slices.DeleteFunc(c.added, func(a addition) bool { return a.label == label })
		c.added = append(c.added, addition{label, string(raw)})
	})
}

// Append adds the JSON text raw at the end of an array.
func (e *Edits) Append(array Value, raw []byte) {
	if e.check(array.Kind() == Array, "Append needs an array") && e.valid(raw) {
		e.change(array, func(c *change) { c.added = append(c.added, addition{raw: string(raw)}) })
	}
}

func (e *Edits) check(ok bool, mistake string) bool {
	if !ok && e.err == nil {
		e.err = errors.New("jsontree: " + mistake)
	}
	return ok
}

func (e *Edits) valid(raw []byte) bool {
	_, err := Parse(raw)
	if err != nil && e.err == nil {
		e.err = fmt.Errorf("jsontree: a new value is not JSON: %w", err)
	}
	return err == nil
}

func (e *Edits) owns(v Value) bool {
	if e.doc == nil {
		e.doc, e.changes = v.doc, map[int32]change{}
	}
	return e.check(v.doc == e.doc, "the edits are of two documents")
}

func (e *Edits) change(v Value, update func(*change)) {
	if e.owns(v) {
		c := e.changes[v.index]
		update(&c)
		e.changes[v.index] = c
	}
}

// Apply returns the text of v with the changes that lie within it. All the rest
// is byte for byte as it was written.
func (e *Edits) Apply(v Value) ([]byte, error) {
	switch {
	case e.err != nil:
		return nil, e.err
	case v.doc == nil || e.doc != nil && v.doc != e.doc || e.Removed(v):
		return nil, errors.New("jsontree: Apply needs a value that the edited document still has")
	}
	w := writer{e, slices.Sorted(maps.Keys(e.changes)), make([]byte, 0, len(v.Raw()))}
	w.value(v)
	return w.out, nil
}

type writer struct {
	*Edits
	changed []int32 // the keys of changes, in order
	out     []byte
}

func (w *writer) value(v Value) {
	i, _ := slices.BinarySearch(w.changed, v.index)
	if next := v.next(); (i == len(w.changed) || w.changed[i] >= next) && !w.removed.anyIn(v.index, next) {
		w.out = append(w.out, v.Raw()...)
	} else if c := w.changes[v.index]; c.replacement != "" {
		w.out = append(w.out, c.replacement...)
	} else {
		w.container(v, c.added)
	}
}

func (w *writer) container(v Value, added []addition) {
	src := v.doc.src
	w.out = append(w.out, src[v.start])
	at, empty := v.start+1, true
	for _, child := range v.children {
		// What lies before a value: white space, a comma but for the first, a name.
		lead := src[at:child.start]
		at = child.end()
		if w.Removed(child) {
			continue
		}
		if empty {
			if rest, ok := strings.CutPrefix(strings.TrimLeft(lead, " \t\r\n"), ","); ok {
				lead = rest
			}
		}
		w.out, empty = append(w.out, lead...), false
		w.value(child)
	}
	for _, a := range added {
		if !empty {
			w.out = append(w.out, ',')
		}
		w.out, empty = append(append(w.out, a.label...), a.raw...), false
	}
	w.out = append(w.out, src[at:v.end()]...)
}
