package jsontree

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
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
	doc          *document
	index, start int32
}

// Kind returns the value's type.
func (v Value) Kind() Kind {
	if v.doc == nil {
		return Missing
	}
	switch v.doc.src[v.start] {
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

func (v Value) end() int32 { return v.doc.ends[v.index] }

// next returns the index of the first value that is not inside v, which is the first
// that ends later. It takes the logarithm of the number that are inside.
func (v Value) next() int32 {
	later, end := v.doc.ends[v.index+1:], v.end()
	bound := 0
	for bound < len(later) && later[bound] < end {
		bound = 2*bound + 1
	}
	inside, _ := slices.BinarySearch(later[:min(bound, len(later))], end)
	return v.index + 1 + int32(inside)
}

// valueOf returns the value of the member whose name is v.
func (v Value) valueOf() Value { return Value{v.doc, v.index + 1, v.doc.startAfter(v.end())} }

// Raw returns the value as it was written. Like [Value.Text] and members' names,
// it keeps the whole document in memory: clone what is to be kept for long.
func (v Value) Raw() string {
	if v.doc == nil {
		return ""
	}
	return v.doc.src[v.start:v.end()]
}

// Text returns a string's decoded content, and [Value.Raw] for any other kind.
func (v Value) Text() string {
	if v.Kind() == String {
		return unquote(v.Raw())
	}
	return v.Raw()
}

// Empty reports whether v is an array or an object with nothing in it.
func (v Value) Empty() bool { return v.Kind() >= Array && v.next() == v.index+1 }

// children yields the names and values of an object's members, or an array's items twice.
func (v Value) children(yield func(name, child Value) bool) {
	object := v.Kind() == Object
	for i, at, end := v.index+1, v.start+1, v.next(); i < end; {
		name := Value{v.doc, i, v.doc.startAfter(at)}
		child := name
		if object {
			child = name.valueOf()
		}
		if !yield(name, child) {
			return
		}
		i, at = child.next(), child.end()
	}
}

// Items yields an array's values.
func (v Value) Items() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		if v.Kind() == Array {
			v.children(func(_, item Value) bool { return yield(item) })
		}
	}
}

// Members yields an object's decoded names and their values, in order and with
// any repeats.
func (v Value) Members() iter.Seq2[string, Value] {
	return func(yield func(string, Value) bool) {
		if v.Kind() == Object {
			v.children(func(name, m Value) bool { return yield(name.Text(), m) })
		}
	}
}

// Sorted visits an object's members in the order of their names, each rune of which
// is first put through normal. Those that are then alike keep their order. It takes
// 4 bytes for each member.
func (v Value) Sorted(normal func(rune) rune, visit func(name string, member Value)) {
	var few [16]int32
	inside := v.doc.ends[v.index+1 : v.next()]
	for _, start := range v.sortedNames(few[:0], normal) {
		// All of the members before a name end before it starts, and all else later.
		before, _ := slices.BinarySearch(inside, start+1)
		name := Value{v.doc, v.index + 1 + int32(before), start}
		visit(name.Text(), name.valueOf())
	}
}

// HasRepeatFold is [Value.RepeatedFold] in 4 bytes for each member.
func (v Value) HasRepeatFold() bool {
	var few [16]int32
	names := v.sortedNames(few[:0], foldRune)
	for i := 1; i < len(names); i++ {
		if compareText(v.doc.src[names[i-1]:], v.doc.src[names[i]:], foldRune) == 0 {
			return true
		}
	}
	return false
}

// sortedNames returns where the names start.
func (v Value) sortedNames(names []int32, normal func(rune) rune) []int32 {
	if v.Kind() != Object {
		return nil
	}
	count := 0
	for range v.children {
		count++
	}
	if count > cap(names) {
		names = make([]int32, 0, count)
	}
	for name := range v.children {
		names = append(names, name.start)
	}
	slices.SortFunc(names, func(a, b int32) int {
		return cmp.Or(compareText(v.doc.src[a:], v.doc.src[b:], normal), cmp.Compare(a, b))
	})
	return names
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
