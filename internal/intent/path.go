package intent

import (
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
	segments := make([]string, 0, 4)
	for segment := range strings.FieldsFuncSeq(name, func(c rune) bool { return c == '[' || c == ']' }) {
		if segment = strings.TrimPrefix(segment, "."); len(segments) == 0 || strings.Trim(segment, "0123456789") != "" {
			segments = append(segments, segment)
		}
	}
	return strings.Join(segments, ".")
}

const (
	givenTwice = "is given twice"
	isEmpty    = "is empty"
)

func spelled(name string) string { return fmt.Sprintf("is given in another letter case, as %q", name) }

// A search finds the values that one path leads to in a document.
type search struct {
	values  []jsontree.Value
	list    bool   // the path went through an array
	gaps    bool   // and some of its items had no value
	problem string // why parsers could disagree on the values
}

// walk reports whether it found anything. It follows every name that a parser
// might take for the one in the path.
func (s *search) walk(v jsontree.Value, path string) (found bool) {
	if path == "" {
		s.values = append(s.values, v)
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

	var followed []string // what was left of the path after each member so far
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
	var s search
	switch found := s.walk(doc, path); {
	case s.problem != "" || !found:
		return value{}, s.problem
	case s.gaps && !allowGaps:
		return value{}, "is missing from some items of an array"
	}
	var canonical []byte
	for _, v := range s.values {
		switch {
		case v.Kind() == jsontree.Null:
			return value{}, "is null"
		case v.Empty() || isBlank(v.Text()):
			return value{}, isEmpty
		case repeatsName(v):
			return value{}, "has a member that " + givenTwice
		}
		canonical = appendJSON(canonical, v, loosely)
	}
	if !s.list {
		return value{string(canonical), s.values[0].Text()}, ""
	}
	raw := make([]string, len(s.values))
	for i, v := range s.values {
		raw[i] = v.Raw()
	}
	return value{"[" + string(canonical) + "]", "[" + strings.Join(raw, ",") + "]"}, ""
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
	_, repeated := v.RepeatedFold()
	return repeated
}

// without returns the text of a document less the members that paths lead to.
func without(doc jsontree.Value, paths []string, same matching) ([]byte, error) {
	var edits jsontree.Edits
	for _, path := range paths {
		remove(&edits, doc, path, same)
	}
	return edits.Apply(doc)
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
