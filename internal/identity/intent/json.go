package intent

import (
	"bytes"
	"cmp"
	"fmt"
	"net/http"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

var (
	bom      = []byte("\ufeff")
	noParams = []byte("{}")
)

// JSON derives the identity of a call from its parameters, which count as {} if
// there are none. header has the values for s.Headers, and may be nil. The error
// is an [*Error].
func (s Spec) JSON(params []byte, header http.Header) (Identity, error) {
	if len(params) == 0 {
		params = noParams
	}
	params = bytes.TrimPrefix(params, bom)
	doc, err := jsontree.ParseInPlace(params)
	if err != nil {
		return Identity{}, s.unreadable(fmt.Errorf("the parameters are not valid JSON: %w", err))
	}
	d := s.derive(header, jsonFinder(doc))
	if len(s.Fields) == 0 {
		d.addDocument(doc, s.Ignore)
	}
	kept, err := without(doc, params, s.Ignore, exactCase)
	d.err = cmp.Or(d.err, err)
	return d.identity(fingerprint.JSON(kept))
}

// JSONLabels returns the text of those labels that the parameters clearly have.
func JSONLabels(paths []string, params []byte) map[string]string {
	if len(paths) == 0 {
		return nil
	}
	doc, _ := jsontree.ParseInPlace(bytes.TrimPrefix(params, bom)) // what does not parse has none
	return labels(paths, jsonFinder(doc))
}

func jsonFinder(doc jsontree.Value) finder {
	return func(path string, allowGaps bool) (value, string) {
		if doc.Kind() == jsontree.String {
			return value{}, "cannot be read, because the parameters are one JSON string, as when JSON is encoded twice"
		}
		return findJSON(doc, path, allowGaps)
	}
}

// addDocument makes all of doc the intent. The key leaves out an ignored name in
// any letter case and the fingerprint only as it is spelled, so a change under
// another spelling is a mismatch: neither a second run nor a wrong replay.
func (d *derivation) addDocument(doc jsontree.Value, ignore []string) {
	d.input.raw("A")
	removed := removals(doc, ignore, anyCase)
	d.input.json(doc, strictly, removed)
	d.like.document(doc, removed)
}

// unreadable is the error for a request in which a handler might find a field
// that we cannot.
func (s Spec) unreadable(cause error) error {
	switch {
	case len(s.Fields) > 0:
		return fieldError(s.Fields[0], "cannot be read, because "+cause.Error())
	case len(s.Ignore) > 0:
		return fieldError(s.Ignore[0], "cannot be left out, because "+cause.Error())
	}
	return &Error{Reason: cause.Error()}
}
