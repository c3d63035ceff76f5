package proxy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

var errEmptyAnswer = errors.New("the look-up got 200, but its answer is empty: if that means absent, set list")

// checkFound says why a 200 without a list does not show that the write happened.
func checkFound(header http.Header, answer []byte, limit int64, omitted []string, values map[string]string) error {
	text := plainText(header, answer, limit)
	if len(text) == 0 {
		return errEmptyAnswer
	}
	doc, _ := jsontree.Parse(text) // what is not JSON is taken as it is
	if doc.Kind() != jsontree.Missing && envelope.IsBare(doc) {
		return errEmptyAnswer
	}
	for item := range doc.Items() {
		if err := checkOmitted(item, omitted, values); err != nil {
			return err
		}
	}
	return checkOmitted(doc, omitted, values)
}

// plainText returns a body inflated, if it can be, and without a BOM or outer space.
func plainText(header http.Header, body []byte, limit int64) []byte {
	if inflated, err := fingerprint.Inflate(header, body, limit); err == nil {
		body = inflated
	}
	return bytes.TrimSpace(bytes.TrimPrefix(body, []byte("\ufeff")))
}

// checkOmitted fails if a record has another value for a field that was not asked by.
func checkOmitted(record jsontree.Value, omitted []string, values map[string]string) error {
	for _, field := range omitted {
		want := values[field]
		for _, got := range valuesAt(record, field) {
			if got.Text() != want && (!json.Valid([]byte(want)) || valueKey(want) == "" || valueKey(want) != valueKey(got.Raw())) {
				return fmt.Errorf("the look-up found a record with another %q: ask by that field too", field)
			}
		}
	}
	return nil
}

// valuesAt returns every member that some parser would find at a dotted path.
func valuesAt(v jsontree.Value, path string) (found []jsontree.Value) {
	for name, member := range v.Members() {
		if n := len(name); n < len(path) && path[n] == '.' && strings.EqualFold(path[:n], name) {
			found = append(found, valuesAt(member, path[n+1:])...)
		} else if strings.EqualFold(path, name) {
			found = append(found, member)
		}
	}
	return found
}
