package intent

import (
	"bytes"
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	maxDigests = 64

	// A form's name of this size with no value may be a bare token, as in "?TOKEN" or "TOKEN==".
	minBareTokenBytes = 16
)

// Digests have a hash of each field of a request, by the name that a [Spec] would give it.
type Digests struct {
	Fields  map[string][32]byte
	Partial bool // two requests may differ although their Fields are equal
}

// RequestDigests hashes a request's path values, its query, and its form or JSON.
func RequestDigests(r *http.Request, body []byte, maxInflated int64) Digests {
	q, err := readRequest(r, body, maxInflated)
	d := digester{inputs: map[string]*input{}, partial: err != nil || q.unreadable != nil || q.content.unread != ""}
	for name := range wildcards(r.Pattern) {
		if in := d.input(name); in != nil {
			in.text("P", r.PathValue(name))
		}
	}
	d.form(q.queryFields)
	if q.content.unread == "" {
		d.form(q.content.form)
		d.json(q.content.doc, "", nil)
	}
	return d.sum()
}

// JSONDigests hashes the fields of a call's parameters.
func JSONDigests(params jsontree.Value) Digests {
	d := digester{inputs: map[string]*input{}}
	d.json(params, "", nil)
	return d.sum()
}

type digester struct {
	inputs  map[string]*input
	partial bool
}

// input returns nil for a field that is left out.
func (d *digester) input(path string) *input {
	in := d.inputs[path]
	switch {
	case in != nil:
	case len(d.inputs) == maxDigests || !isPath(path) || len(path) > maxNameBytes:
		d.partial = true
	default:
		in = newInput()
		in.text("", path)
		d.inputs[strings.Clone(path)] = in
	}
	return in
}

func (d *digester) form(fields []formField) {
	slices.SortFunc(fields, func(a, b formField) int { return cmp.Or(cmp.Compare(a.path, b.path), cmp.Compare(a.text, b.text)) })
	for i, f := range fields {
		d.partial = d.partial || i > 0 && fields[i-1].path == f.path // their order is lost
		if len(f.path) >= minBareTokenBytes && strings.Trim(f.text, "=") == "" {
			d.partial = true
			continue
		}
		if in := d.input(f.path); in != nil {
			in.text("s", f.text)
		}
	}
}

// json hashes each value that has no members. place has the indexes that its path lacks.
func (d *digester) json(v jsontree.Value, path string, place []byte) {
	switch kind := v.Kind(); {
	case kind == jsontree.Missing, path == "" && kind == jsontree.Object && v.Empty():
	case len(path) > maxNameBytes, len(place) > maxNameBytes:
		d.partial = true
	case kind == jsontree.Object && !v.Empty():
		if path != "" {
			path += "."
		}
		v.Sorted(func(c rune) rune { return c }, func(name string, member jsontree.Value) { d.json(member, path+name, place) })
	case kind == jsontree.Array && !v.Empty():
		var i int64
		place = bytes.Clone(place)
		for item := range v.Items() {
			d.json(item, path, append(strconv.AppendInt(place, i, 10), ','))
			i++
		}
	default:
		if in := d.input(path); in != nil {
			in.text("@", string(place))
			in.json(v, strictly, new(jsontree.Edits))
		}
	}
}

func (d *digester) sum() Digests {
	fields := make(map[string][32]byte, len(d.inputs))
	for path, in := range d.inputs {
		fields[path] = in.sum()
	}
	return Digests{fields, d.partial}
}
