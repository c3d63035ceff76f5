// Package envelope knows the members beside a JSON list by which APIs say that
// the list is not all there is. Absence from such a list proves nothing.
package envelope

import (
	"slices"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// Their names, in lower case and without punctuation.
var (
	Next = []string{
		"hasmore", "more", "hasnext", "hasnextpage", "next", "nextpage", "nextpagetoken", "nextpageurl", "nextpageuri",
		"nextcursor", "nexttoken", "nextlink", "nexturl", "nextoffset", "nextmarker", "nextrecordsurl", "cursor",
		"continuationtoken", "lastevaluatedkey", "istruncated", "truncated",
	}
	Failure   = []string{"error", "errors", "incompleteresults"}
	Success   = []string{"ok", "success"}
	Total     = []string{"total", "totalcount", "totalitems", "totalresults", "totalelements", "totalrecords", "totalsize", "count"}
	PageCount = []string{"totalpages", "pagecount", "pages", "lastpage"}
)

// IsSet reports whether a member says anything: it is not null, false, zero or empty.
func IsSet(v jsontree.Value) bool {
	return !v.Empty() && !slices.Contains([]string{"null", "false", `""`, "0"}, v.Raw())
}
