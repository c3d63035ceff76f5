package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/app/config"
	"github.com/idempotency/idempotency/internal/envelope"
	"github.com/idempotency/idempotency/internal/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// findInList returns the first item that meets the conditions. It says that the
// write did not happen only if the list is complete and each item is clearly another.
func findInList(rc *config.Reconcile, omitted []string, values map[string]string, header http.Header, answer []byte) ([]byte, error) {
	doc, err := jsontree.Parse(bytes.TrimPrefix(answer, []byte("\ufeff")))
	if err != nil {
		return nil, fmt.Errorf("the look-up's answer is not JSON: %w", err)
	}
	list := at(doc, rc.List)
	if list.Kind() != jsontree.Array {
		return nil, fmt.Errorf("the look-up's answer has no list at %q", rc.List)
	}
	unclear := false
	var another error
	for item := range list.Items() {
		switch compareItem(item, rc.Where, values) {
		case same:
			if another = checkOmitted(item, omitted, values); another == nil {
				return []byte(item.Raw()), nil
			}
		case doubtful:
			unclear = true
		case different:
		}
	}
	switch {
	case another != nil:
		return nil, another
	case unclear:
		return nil, errors.New("an item in the look-up's list lacks a member that where names, or has its value in another spelling")
	case rc.More != "" && at(doc, rc.More).Kind() == jsontree.Missing:
		return nil, fmt.Errorf("the look-up's answer has no %q to say whether there is another page", rc.More)
	case rc.More != "" && envelope.IsSet(at(doc, rc.More)):
		return nil, fmt.Errorf("the look-up's list is not complete: %q points to another page", rc.More)
	}
	if why := (envelope.Answer{Body: doc, List: list, Header: header, Last: rc.More != ""}).Incomplete(); why != "" {
		return nil, fmt.Errorf("the look-up's list may not be complete: %s", why)
	}
	return nil, idempotency.ErrDidNotHappen
}

// at returns the zero Value if the path is missing or ambiguous.
func at(v jsontree.Value, path string) jsontree.Value {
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

func compareItem(item jsontree.Value, where []config.Condition, values map[string]string) (result likeness) {
	if item.Kind() == jsontree.Null {
		return doubtful
	}
	for _, c := range where {
		result = max(result, compareValue(at(item, c.Item), values[c.Field]))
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
