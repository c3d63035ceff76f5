package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/internal/effect/lookup"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// findInList returns the item that shows the write.
func findInList(header http.Header, answer []byte, search lookup.Search) ([]byte, error) {
	doc, err := jsontree.Parse(bytes.TrimPrefix(answer, []byte("\ufeff")))
	if err != nil {
		return nil, fmt.Errorf("the look-up's answer is not JSON: %w", err)
	}
	item, err := search.Find(doc, header)
	if errors.Is(err, lookup.ErrAbsent) {
		return nil, idempotency.ErrDidNotHappen
	}
	return []byte(item.Raw()), err
}

// checkFound says why a 200 without a list does not show that the write happened.
func checkFound(text []byte, found string) error {
	if found == "." {
		return nil
	}
	doc, err := jsontree.Parse(text)
	if err != nil {
		return fmt.Errorf("the look-up's answer is not JSON: %w", err)
	}
	if !lookup.ShowsResult(lookup.At(doc, found)) {
		return fmt.Errorf("the look-up got 200, but its %q is missing, null, false, zero or empty: if an empty list means absent, set list and more", found)
	}
	return nil
}

// unaskedContent returns what the look-up does not ask by in a request that is all
// intent, as it is if the intent names no fields.
func (rt *route) unaskedContent(r *http.Request, body []byte) (names []string) {
	asked, _ := rt.AskedBy()
	covered := slices.Concat(asked, rt.Intent.Ignore)
	text := plainText(r.Header, body, rt.MaxRequestBytes)
	parameters := slices.Collect(maps.Keys(r.URL.Query()))
	if doc, _ := jsontree.ParseInPlace(text); doc.Kind() == jsontree.Object {
		names = lookup.Uncovered(doc, covered)
	} else if form, err := url.ParseQuery(string(text)); err == nil {
		parameters = slices.AppendSeq(parameters, maps.Keys(form))
	} else {
		return []string{"the body"}
	}
	for i, name := range parameters {
		parameters[i] = config.FieldPath(name)
	}
	if names = append(names, lookup.Omitted(parameters, covered)...); len(names) == 0 {
		return nil
	}
	return []string{strings.Clone(slices.Min(names))} // one is enough, and the body is freed
}

// plainText returns a body inflated, if it can be, and without a BOM or outer space.
func plainText(header http.Header, body []byte, limit int64) []byte {
	if inflated, err := fingerprint.Inflate(header, body, limit); err == nil {
		body = inflated
	}
	return bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
}
