package jsontree

import (
	"fmt"
	"iter"
	"strings"
)

// A Kind is the type of a [Value].
type Kind uint8

// The kinds. Missing is that of the zero Value.
const (
	Missing Kind = iota
	Null
	Bool
	Number
	String
	Array
	Object
)

// A Value is a place in a parsed document. Every method works on every kind, the
// zero Value included, so look-ups can be chained.
type Value struct {
	doc   *document
	index int32
}

// Kind returns the value's type.
func (v Value) Kind() Kind {
	if v.doc == nil {
		return Missing
	}
	switch v.doc.src[v.node().start] {
	case 'n':
		return Null
	case 't', 'f':
		return Bool
	case '"':
		return String
	case '[':
		return Array
	case '{':
		return Object
	}
	return Number
}

func (v Value) node() node { return v.doc.nodes[v.index] }

// Raw returns the value as it was written. Like [Value.Text] and members' names,
// it keeps the whole document in memory: clone what is to be kept for long.
func (v Value) Raw() string {
	if v.doc == nil {
		return ""
	}
	n := v.node()
	return v.doc.src[n.start:n.end]
}

// Text returns a string's decoded content, and [Value.Raw] for any other kind.
func (v Value) Text() string {
	if v.Kind() == String {
		return unquote(v.Raw())
	}
	return v.Raw()
}

// Empty reports whether v is an array or an object with nothing in it.
func (v Value) Empty() bool { return v.Kind() >= Array && v.node().next == v.index+1 }

// children yields the items of an array or the members' values of an object.
func (v Value) children(yield func(Value) bool) {
	var names int32
	if v.Kind() == Object {
		names = 1
	}
	for i, end := v.index+1, v.node().next; i < end; i = v.doc.nodes[i+names].next {
		if !yield(Value{v.doc, i + names}) {
			return
		}
	}
}

// Items yields an array's values.
func (v Value) Items() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		if v.Kind() == Array {
			v.children(yield)
		}
	}
}

// Members yields an object's decoded names and their values, in order and with
// any repeats.
func (v Value) Members() iter.Seq2[string, Value] {
	return func(yield func(string, Value) bool) {
		if v.Kind() == Object {
			v.children(func(m Value) bool { return yield(Value{v.doc, m.index - 1}.Text(), m) })
		}
	}
}

// Get returns the last member with exactly this name, or the zero Value. Where
// another parser will act on the same text, use [Value.Only].
func (v Value) Get(name string) (found Value) {
	for n, m := range v.Members() {
		if n == name {
			found = m
		}
	}
	return found
}

// Only is [Value.Get] for a member that every parser must read alike. It fails
// if the name is there twice or in another letter case.
func (v Value) Only(name string) (found Value, err error) {
	for n, m := range v.Members() {
		switch {
		case !strings.EqualFold(n, name):
		case n != name:
			return Value{}, fmt.Errorf("the member %q is spelled %q", name, n)
		case found.doc != nil:
			return Value{}, fmt.Errorf("the member %q is given twice", name)
		default:
			found = m
		}
	}
	return found, nil
}

// Repeated returns the first name that an object has twice. It does not look
// inside the members.
func (v Value) Repeated() (name string, ok bool) {
	return v.repeated(func(name string) string { return name })
}

// RepeatedFold is [Value.Repeated] regardless of letter case, as encoding/json
// matches names.
func (v Value) RepeatedFold() (name string, ok bool) { return v.repeated(fold) }

func (v Value) repeated(normal func(string) string) (string, bool) {
	seen := map[string]bool{}
	for name := range v.Members() {
		n := normal(name)
		if seen[n] {
			return name, true
		}
		seen[n] = true
	}
	return "", false
}
