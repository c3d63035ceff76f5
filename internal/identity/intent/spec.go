// Package intent derives a key from what a request asks for.
//
// A key decides a record's id, so all that goes into one is a stored format,
// which docs/formats.md specifies.
package intent

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// A Spec says which parts of a request make it the action that it is. Fields,
// Ignore and Labels hold dotted paths. Call [Spec.Validate] before the rest.
type Spec struct {
	Name    string
	Fields  []string
	Headers []string
	Ignore  []string
	Labels  []string
	Near    Nearness
	Hints   Hints // only for Words
}

// An Identity is what a [Spec] makes of a request. With an error only its Fields
// are set, to those that could be read.
type Identity struct {
	Key string

	// Params is the fingerprint of everything but the ignored fields.
	Params [32]byte

	// Fields has the full text of the named fields, of the labels that are there,
	// and of the named headers that are also labels.
	Fields map[string]string

	// Likeness is nil if the spec is Exact.
	Likeness *Likeness

	// Former is set if releases up to format 2 derived another identity, as they
	// left out nothing from the JSON in a form's value.
	Former *Identity
}

// An Error says why a request has no clear intent, in words fit for its sender.
// It quotes names, and never values.
type Error struct {
	Field  string // the field or header concerned, if there is one
	Reason string // a whole clause, which names Field
}

func (e *Error) Error() string { return e.Reason }

// IsOfLetterCase reports whether the request has the field, but under a name in another letter case.
func (e *Error) IsOfLetterCase() bool { return strings.Contains(e.Reason, inAnotherCase) }

func fieldError(path, problem string) error {
	return &Error{path, fmt.Sprintf("the field %q %s", path, problem)}
}

// Every path costs a pass over the request, so their number is bounded.
const (
	maxNames     = 100
	maxNameBytes = 255
)

// Validate reports every mistake in the spec. Each message starts with prefix
// and the name of the setting.
func (s Spec) Validate(prefix string) error {
	var errs []error
	check := func(ok bool, format string, args ...any) {
		if !ok {
			errs = append(errs, errors.New(prefix+fmt.Sprintf(format, args...)))
		}
	}
	list := func(setting string, names []string, valid func(string) bool, want string) bool {
		if len(names) > maxNames {
			check(false, "%s has %d entries: want at most %d", setting, len(names), maxNames)
			return false
		}
		for i, name := range names {
			check(len(name) <= maxNameBytes, "%s has %.32q…: want at most %d bytes", setting, name, maxNameBytes)
			check(valid(name), "%s has %.64q: want %s", setting, name, want)
			check(!slices.ContainsFunc(names[:i], func(earlier string) bool { return strings.EqualFold(earlier, name) }),
				"%s has %.64q twice", setting, name)
		}
		return true
	}
	const path = `a name or a dotted path, such as "invoice.number"`
	check(len(s.Name) <= maxNameBytes && utf8.ValidString(s.Name), "Name is %.64q: want at most %d bytes of UTF-8", s.Name, maxNameBytes)
	fields, ignore := list("Fields", s.Fields, isPath, path), list("Ignore", s.Ignore, isPath, path)
	list("Headers", s.Headers, IsHeaderName, "the name of a header")
	list("Labels", s.Labels, isPath, path)
	check(!slices.Contains(s.Labels, "*"), `Labels has "*", but no rule can tell which fields are secret: `+
		`name each field to keep, such as "invoice", or remove it, as an unfinished record describes its own work`)
	if fields && ignore {
		for _, f := range s.Fields {
			for _, i := range s.Ignore {
				check(!overlap(f, i), "Fields has %.64q and Ignore has %.64q: nothing can be both named and ignored", f, i)
			}
		}
	}
	return errors.Join(errs...)
}

func isPath(path string) bool {
	for segment := range strings.SplitSeq(path, ".") {
		if segment == "" || segment != strings.TrimSpace(segment) {
			return false
		}
	}
	return utf8.ValidString(path)
}

// IsHeaderName reports whether name is a token in the sense of RFC 9110, section 5.6.2.
func IsHeaderName(name string) bool {
	return name != "" && !strings.ContainsFunc(name, func(c rune) bool {
		return c <= ' ' || c > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, c)
	})
}

// overlap reports whether two paths are the same, or one is inside the other.
func overlap(a, b string) bool {
	a, b = formPath(a), formPath(b)
	return within(a, b, anyCase) || within(b, a, anyCase)
}
