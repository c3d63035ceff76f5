package intent

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// A matching says when a name in a request is the name in a spec.
type matching func(a, b string) bool

func exactCase(a, b string) bool { return a == b }

// anyCase is how encoding/json matches, and many form decoders.
func anyCase(a, b string) bool { return strings.EqualFold(a, b) }

// step reports whether name is the first segment of path, or the first several,
// and returns the segments after it.
func step(path, name string, same matching) (rest string, ok bool) {
	for i := range len(path) {
		if path[i] == '.' && same(path[:i], name) {
			return path[i+1:], true
		}
	}
	return "", same(path, name)
}

// within reports whether name is path, or lies inside it.
func within(name, path string, same matching) bool {
	// Cutting name once, by segments, keeps one with very many dots cheap.
	end := -1
	for range strings.Count(path, ".") + 1 {
		i := strings.IndexByte(name[end+1:], '.')
		if i < 0 {
			return same(name, path)
		}
		end += i + 1
	}
	return same(name[:end], path)
}

// formPath turns the brackets that many frameworks use in a form's names into a
// path: items[0][sku] is items.sku. As in JSON, a path has no indexes.
func formPath(name string) string {
	if !strings.Contains(name, "[") {
		return name
	}
	var path strings.Builder
	path.Grow(len(name))
	first := true
	for segment := range strings.FieldsFuncSeq(name, func(c rune) bool { return c == '[' || c == ']' }) {
		if segment = strings.TrimPrefix(segment, "."); first {
			path.WriteString(segment)
		} else if strings.Trim(segment, "0123456789") != "" {
			path.WriteByte('.')
			path.WriteString(segment)
		}
		first = false
	}
	return path.String()
}

const (
	givenTwice    = "is given twice"
	isEmpty       = "is empty"
	inAnotherCase = "is given in another letter case"
)

func spelled(name string) string { return fmt.Sprintf("%s, as %q", inAnotherCase, name) }

// A search finds the values that one path leads to in a document.
type search struct {
	visit   func(jsontree.Value)
	list    bool   // the path went through an array
	gaps    bool   // and some of its items had no value
	problem string // why parsers could disagree on the values
}

// walk reports whether it found anything. It follows every name that a parser
// might take for the one in the path.
func (s *search) walk(v jsontree.Value, path string) (found bool) {
	if path == "" {
		s.visit(v)
		return true
	}
	gaps := false
	for item := range v.Items() {
		if s.walk(item, path) {
			found, s.list = true, true
		} else {
			gaps = true
		}
	}
	s.gaps = s.gaps || found && gaps

	followed := make([]string, 0, 4) // what was left of the path after each member so far
	for name, member := range v.Members() {
		rest, ok := step(path, name, anyCase)
		if !ok {
			continue
		}
		here := s.walk(member, rest)
		if _, exact := step(path, name, exactCase); slices.Contains(followed, rest) || here && found {
			s.problem = givenTwice
			return true
		} else if here && !exact && s.problem == "" {
			s.problem = spelled(name)
		}
		followed, found = append(followed, rest), found || here
	}
	return found
}

// findJSON returns the zero value if the document does not have the field.
func findJSON(doc jsontree.Value, path string, allowGaps bool) (value, string) {
	var (
		last    jsontree.Value
		size    int
		problem string
	)
	s := search{visit: func(v jsontree.Value) {
		last, size = v, size+len(v.Raw())+1
		if problem == "" {
			problem = unfit(v)
		}
	}}
	switch found := s.walk(doc, path); {
	case s.problem != "" || !found:
		return value{}, s.problem
	case s.gaps && !allowGaps:
		return value{}, "is missing from some items of an array"
	case problem != "":
		return value{}, problem
	case !s.list:
		return value{last.Text(), func(in *input) { in.json(last, loosely, new(jsontree.Edits)) }}, ""
	}
	// The values are found again each time, since there may be millions.
	each := func(visit func(jsontree.Value)) { (&search{visit: visit}).walk(doc, path) }
	var text strings.Builder
	text.Grow(size + 1)
	before := "["
	each(func(v jsontree.Value) {
		text.WriteString(before)
		text.WriteString(v.Raw())
		before = ","
	})
	text.WriteString("]")
	return value{text.String(), func(in *input) {
		var none jsontree.Edits
		in.raw("[")
		each(func(v jsontree.Value) { in.json(v, loosely, &none) })
		in.raw("]")
	}}, ""
}

// unfit says why v cannot be a field's value, if it cannot.
func unfit(v jsontree.Value) string {
	switch {
	case v.Kind() == jsontree.Null:
		return "is null"
	case v.Empty() || isBlank(v.Text()):
		return isEmpty
	case repeatsName(v):
		return "has a member that " + givenTwice
	}
	return ""
}

func isBlank(s string) bool { return strings.TrimSpace(s) == "" }

func repeatsName(v jsontree.Value) bool {
	for item := range v.Items() {
		if repeatsName(item) {
			return true
		}
	}
	for _, member := range v.Members() {
		if repeatsName(member) {
			return true
		}
	}
	return v.HasRepeatFold()
}

// without returns the text that doc was parsed from, less the members that paths lead to.
func without(doc jsontree.Value, text []byte, paths []string, same matching) ([]byte, error) {
	if len(paths) == 0 {
		return bytes.Trim(text, " \t\r\n"), nil
	}
	return removals(doc, paths, same).Apply(doc)
}

func removals(doc jsontree.Value, paths []string, same matching) *jsontree.Edits {
	edits := new(jsontree.Edits)
	for _, path := range paths {
		remove(edits, doc, path, same)
	}
	return edits
}

func remove(edits *jsontree.Edits, v jsontree.Value, path string, same matching) {
	for item := range v.Items() {
		remove(edits, item, path, same)
	}
	for name, member := range v.Members() {
		if rest, ok := step(path, name, same); ok && rest == "" {
			edits.Remove(member)
		} else if ok {
			remove(edits, member, rest, same)
		}
	}
}
