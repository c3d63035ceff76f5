// Package envelope reads what stands around a JSON list for signs that the list
// is not all there is. Absence from such a list proves nothing.
package envelope

import (
	"net/http"
	"slices"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// An Answer holds one list of rows.
type Answer struct {
	Body   jsontree.Value
	List   jsontree.Value // the array in Body; its rows are counted, and not read
	Header http.Header    // may be nil
	Last   bool           // a member that the user named says that no page follows
}

// Incomplete says why rows may be left out of the answer, or returns "".
func (a Answer) Incomplete() string {
	e := Extent{list: a.List}
	e.Turn()
	e.page.ended, e.scopes[0].ended = a.Last, a.Last
	e.readHeader(a.Header)
	e.Read("", a.Body, 0)
	rows := 0
	for range a.List.Items() {
		rows++
	}
	return e.Incomplete(rows)
}

// IsSet reports whether a member says anything: it is not null, false, zero or empty.
func IsSet(v jsontree.Value) bool {
	return !v.Empty() && !slices.Contains([]string{"null", "false", `""`, "0"}, v.Raw())
}
