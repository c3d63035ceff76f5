package intent

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// A finder returns a field's value or what is wrong with it, or neither if the
// field is not there. allowGaps accepts an array in which only some items have it.
type finder func(path string, allowGaps bool) (v value, problem string)

// A derivation builds one [Identity].
type derivation struct {
	input  *input // of the key's hash
	like   *likening
	fields map[string]string
	err    error // the first; reading goes on, for the journal's sake
}

// derive reads the labels, the headers and the named fields. If the spec names
// no fields, the caller adds what stands for all of them.
func (s Spec) derive(header http.Header, find finder) *derivation {
	d := &derivation{input: newInput(), like: newLikening(s.Near, s.Hints), fields: labels(s.Labels, find)}
	d.input.text("", s.Name)
	d.like.field("the action or its path", s.Name)
	for _, name := range sortedLower(s.Headers) {
		d.header(name, header.Values(name), LabelsHeader(s.Labels, name))
	}
	for _, path := range slices.Sorted(slices.Values(s.Fields)) {
		v, problem := find(path, false)
		if !v.present() {
			d.err = cmp.Or(d.err, fieldError(path, cmp.Or(problem, "is missing")))
			continue
		}
		d.input.text("F", path)
		v.canonical(d.input)
		d.like.field(path, v.text)
		d.keep(path, strings.Clone(v.text))
	}
	return d
}

func sortedLower(names []string) []string {
	lower := make([]string, len(names))
	for i, name := range names {
		lower[i] = strings.ToLower(name)
	}
	slices.Sort(lower)
	return lower
}

// header adds a header byte for byte: it is not in the fingerprint, so nothing
// else would tell two spellings of a number apart.
func (d *derivation) header(lower string, values []string, labelled bool) {
	name := http.CanonicalHeaderKey(lower)
	var problem string
	switch {
	case len(values) == 0:
		problem = "is missing"
	case len(values) > 1:
		problem = givenTwice
	case isBlank(values[0]):
		problem = isEmpty
	default:
		text := strings.Trim(values[0], " \t")
		d.input.text("H", lower)
		d.input.text("", text)
		d.like.exactly(lower, text)
		if labelled {
			d.keep(name, text)
		}
		return
	}
	d.err = cmp.Or[error](d.err, &Error{name, fmt.Sprintf("the header %s %s", name, problem)})
}

func (d *derivation) identity(params [32]byte) (Identity, error) {
	if d.err != nil {
		return Identity{Fields: d.fields}, d.err
	}
	sum := d.input.sum()
	key := "intent1_" + hex.EncodeToString(sum[:])
	return Identity{Key: key, Params: params, Fields: d.fields, Likeness: d.like.likeness(key)}, nil
}

// keep notes a field's text for the journal.
func (d *derivation) keep(name, text string) {
	if d.fields == nil {
		d.fields = map[string]string{}
	}
	d.fields[name] = text
}
