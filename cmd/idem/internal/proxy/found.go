package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect/envelope"
	"github.com/idempotency/idempotency/internal/effect/lookup"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

var errEmptyAnswer = errors.New("the look-up got 200, but its answer is empty: if that means absent, set list")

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
func checkFound(header http.Header, answer []byte, limit int64, search lookup.Search) error {
	text := plainText(header, answer, limit)
	if len(text) == 0 {
		return errEmptyAnswer
	}
	doc, _ := jsontree.Parse(text) // what is not JSON is taken as it is
	if doc.Kind() != jsontree.Missing && envelope.IsBare(doc) {
		return errEmptyAnswer
	}
	for item := range doc.Items() {
		if err := search.Check(item); err != nil {
			return err
		}
	}
	return search.Check(doc)
}

// plainText returns a body inflated, if it can be, and without a BOM or outer space.
func plainText(header http.Header, body []byte, limit int64) []byte {
	if inflated, err := fingerprint.Inflate(header, body, limit); err == nil {
		body = inflated
	}
	return bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
}
