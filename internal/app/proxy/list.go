package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"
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
	count, unclear := 0, false
	var another error
	for item := range list.Items() {
		count++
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
	case rc.More != "" && envelope.IsSet(at(doc, rc.More)),
		nextLink.MatchString(strings.Join(header["Link"], ",")), header.Get("X-Next-Page") != "",
		exceeds(header.Get("X-Total-Count"), count), saysIncomplete(doc, count, 3):
		return nil, errors.New("the look-up's answer says that its list is not complete")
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

var (
	nextLink = regexp.MustCompile(`(?i)rel\s*=\s*"?[^";,]*\bnext\b`)
	nameMark = strings.NewReplacer("_", "", "-", "", "@odata.", "")
)

// saysIncomplete looks for the signs of another page, or of a failure, in an answer's envelope.
func saysIncomplete(v jsontree.Value, count, depth int) bool {
	for name, member := range v.Members() {
		name = nameMark.Replace(strings.ToLower(name))
		if (slices.Contains(envelope.Next, name) || slices.Contains(envelope.Failure, name)) && envelope.IsSet(member) ||
			slices.Contains(envelope.Total, name) && exceeds(member.Text(), count) ||
			slices.Contains(envelope.PageCount, name) && exceeds(member.Text(), 1) ||
			slices.Contains(envelope.Success, name) && member.Raw() == "false" ||
			depth > 0 && saysIncomplete(member, count, depth-1) {
			return true
		}
	}
	return false
}

func exceeds(total string, count int) bool {
	n, err := strconv.ParseFloat(total, 64)
	return err == nil && n > float64(count)
}
