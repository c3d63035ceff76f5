package lookup

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// onePage, as a Search's More, says that no member tells of other pages.
const onePage = "none"

var (
	zero     = regexp.MustCompile(`^-?0(?:\.0+)?(?:[eE][-+]?\d+)?$`)
	nextLink = regexp.MustCompile(`(?i)\brel\s*=\s*(?:"[^"]*)?\bnext\b`) // RFC 8288
)

// IsMore reports whether a text can be a Search's More.
func IsMore(text string) bool {
	return !slices.Contains(strings.Split(strings.TrimSuffix(text, "?"), "."), "")
}

// ShowsResult reports whether v, the member that a look-up's found names, is a real
// result's. Null, false, zero and empty are not, since APIs put them where there is none.
func ShowsResult(v jsontree.Value) bool {
	return v.Kind() != jsontree.Missing && !v.Empty() && !isBlank(v.Text()) && !isBlank(v.Raw())
}

func isBlank(raw string) bool {
	return raw == "null" || raw == "false" || raw == `""` || zero.MatchString(raw)
}

// checkLastPage fails unless the answer says that its list has no other page.
func (s Search) checkLastPage(doc jsontree.Value, header http.Header) error {
	if slices.ContainsFunc(header.Values("Link"), nextLink.MatchString) {
		return errors.New("the look-up's list is not complete: its Link header points to another page")
	}
	path, optional := strings.CutSuffix(s.More, "?")
	switch more := At(doc, path); {
	case s.More == onePage, optional && isLeftOut(doc, path):
		return nil
	case more.Kind() == jsontree.Missing:
		return fmt.Errorf("the look-up's answer has no one %q to say whether there is another page: "+
			"if the last page leaves it out, set more to %q", path, path+"?")
	case !more.Empty() && !isBlank(more.Raw()):
		return fmt.Errorf("the look-up's list is not complete: %q points to another page", path)
	}
	return nil
}

// isLeftOut tells a path that is not there from one that is ambiguous, in another
// letter case, or leads into what is no object.
func isLeftOut(v jsontree.Value, path string) bool {
	for name := range strings.SplitSeq(path, ".") {
		if v.Kind() == jsontree.Null || v.Empty() || v.Kind() == jsontree.Object && len(ValuesAt(v, name)) == 0 {
			return true
		}
		v = At(v, name)
	}
	return false
}
