// Package lookup reads a look-up's answer for whether it shows one write. The proxy
// and the MCP guard each fetch the answer, and leave the judgement to it.
package lookup

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// ErrAbsent says that the answer rules the write out. Any other error means "cannot tell".
var ErrAbsent = errors.New("the look-up found nothing")

// A Condition holds for an item of a list whose member Item has the value of the write's Field.
type Condition struct{ Item, Field string }

// A Search says what one write looks like in an answer.
type Search struct {
	List  string // the dotted path of a list in the answer, or "." for the answer itself
	Where []Condition

	// More is the dotted path of what says that the list has another page, with "?"
	// after it if the last page leaves it out, or "none".
	More string

	// Omitted is what tells writes apart, and was not asked by.
	Omitted []string

	// IsAnothers, if set, reports whether an item that meets Where is known to be another write's.
	IsAnothers func(item jsontree.Value) bool

	Values map[string]string // the write's, for the fields in Where
}

// Find returns the first item that meets the conditions. It returns [ErrAbsent] only
// if the list is complete and each item is clearly another. header may be nil.
func (s Search) Find(doc jsontree.Value, header http.Header) (none jsontree.Value, err error) {
	list := At(doc, s.List)
	if list.Kind() != jsontree.Array {
		return none, fmt.Errorf("the look-up's answer has no list at %q", s.List)
	}
	unclear := false
	for item := range list.Items() {
		switch compareItem(item, s.Where, s.Values) {
		case same:
			if err := s.CheckAsked(); err == nil {
				return item, nil
			} else if s.IsAnothers == nil || !s.IsAnothers(item) {
				return none, err
			}
		case doubtful:
			unclear = true
		case different:
		}
	}
	if unclear {
		return none, errors.New("an item in the look-up's list lacks a member that where names, or has its value in another spelling")
	}
	return none, cmp.Or(s.checkLastPage(doc, header), ErrAbsent)
}

// CheckAsked fails if what the look-up found may be another write, one that differs
// only in what was not asked by.
func (s Search) CheckAsked() error {
	if len(s.Omitted) > 0 {
		return fmt.Errorf("the look-up found a record, but it may be another write's, since it does not ask by %.64q: "+
			"ask by that too, or leave it out of the intent", s.Omitted[0])
	}
	return nil
}

// ValuesAt returns every member that some parser would find at a dotted path.
func ValuesAt(v jsontree.Value, path string) (found []jsontree.Value) {
	for name, member := range v.Members() {
		if n := len(name); n < len(path) && path[n] == '.' && strings.EqualFold(path[:n], name) {
			found = append(found, ValuesAt(member, path[n+1:])...)
		} else if strings.EqualFold(path, name) {
			found = append(found, member)
		}
	}
	return found
}

// At follows a dotted path, or "." for v itself. It returns the zero Value if the
// path is missing or ambiguous.
func At(v jsontree.Value, path string) jsontree.Value {
	if path == "." {
		return v
	}
	for name := range strings.SplitSeq(path, ".") {
		var err error
		if v, err = v.Only(name); err != nil {
			return jsontree.Value{}
		}
	}
	return v
}

type likeness int

const (
	same likeness = iota
	doubtful
	different
)

func compareItem(item jsontree.Value, where []Condition, values map[string]string) (result likeness) {
	if item.Kind() == jsontree.Null {
		return doubtful
	}
	for _, c := range where {
		result = max(result, compareValue(At(item, c.Item), values[c.Field]))
	}
	return result
}

func compareValue(v jsontree.Value, want string) likeness {
	switch got := v.Text(); {
	case v.Kind() != jsontree.String && v.Kind() != jsontree.Number && v.Kind() != jsontree.Bool:
		return doubtful
	case got == want, jsontree.IsNumber(got) && jsontree.IsNumber(want) && valueKey(got) == valueKey(want):
		return same
	case strings.EqualFold(tidy(got), tidy(want)):
		return doubtful // the upstream may have tidied what it was sent
	}
	return different
}

func tidy(s string) string { return strings.TrimLeft(strings.TrimSpace(s), "0") }

// valueKey is equal for the spellings of a JSON value that give one key, and empty
// for a value that gives none.
func valueKey(raw string) string {
	id, _ := intent.Spec{Fields: []string{"n"}}.JSON([]byte(`{"n":`+raw+`}`), nil)
	return id.Key
}
