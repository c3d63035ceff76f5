package envelope

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// An Extent gathers the signs on a run of pages, for a reader that cannot hold a
// whole page in memory. Each page starts with [Extent.Turn].
type Extent struct {
	list   jsontree.Value
	pages  int
	scopes []scope // the objects and arrays that are open, outermost first

	page             pageSigns // of the latest page
	earlier          sign      // of the first page
	failure          sign      // of any page
	total, pageCount sign      // the largest of each
}

type pageSigns struct {
	next     sign
	paged    sign // shows that the API pages, but not whether this page is the last
	ended    bool // something says that it is
	hasTotal bool
	total    float64
	moreLine int
}

type scope struct {
	name   words
	cursor sign
	ended  bool // a member says that no page follows, which outweighs a cursor in this scope
	other  bool // it is about something else, such as a rate limit or a second list's rows
}

// A sign is a member that may mean that rows are left out. Its name is empty if there is none.
type sign struct {
	name   string
	line   int
	number float64
}

func (s sign) String() string {
	if s.line == 0 {
		return fmt.Sprintf("%.40q", s.name)
	}
	return fmt.Sprintf("%.40q on line %d", s.name, s.line)
}

// Turn starts a page.
func (e *Extent) Turn() {
	e.pages, e.page, e.scopes = e.pages+1, pageSigns{}, append(e.scopes[:0], scope{})
}

// Enter opens the object or array of this name, until [Extent.Leave].
func (e *Extent) Enter(name string, kind jsontree.Kind) {
	outer, w := e.innermost(), wordsOf(name)
	if name == "" {
		w = outer.name
	}
	rows := kind == jsontree.Array && name != "" && !w.has("meta", "metadata", "paging", "pagination", "page", "cursors", "total", "count")
	e.scopes = append(e.scopes, scope{name: w, other: outer.other || rows || w.measureOtherThings()})
}

// Leave closes what was last entered.
func (e *Extent) Leave() {
	inner := *e.innermost()
	e.scopes = e.scopes[:len(e.scopes)-1]
	if outer := e.innermost(); !inner.ended {
		outer.cursor = cmp.Or(outer.cursor, inner.cursor)
	}
}

func (e *Extent) innermost() *scope { return &e.scopes[len(e.scopes)-1] }

// Read takes a value that is no row, and all that is in it. An array's item has no name.
func (e *Extent) Read(name string, v jsontree.Value, line int) {
	if v.Kind() == jsontree.Array && v == e.list {
		return
	}
	e.Note(name, v, line)
	if v.Kind() != jsontree.Object && v.Kind() != jsontree.Array {
		return
	}
	e.Enter(name, v.Kind())
	for item := range v.Items() {
		e.Read("", item, line)
	}
	for name, member := range v.Members() {
		e.Read(name, member, line)
	}
	e.Leave()
}

// Note takes a member, without what is in it. The zero v stands for one too large to parse.
func (e *Extent) Note(name string, v jsontree.Value, line int) {
	w, s := wordsOf(name), sign{name: name, line: line}
	switch outer := e.innermost(); {
	case w.is("rel", "relation", "name", "type", "label") && outer.name.has("link", "links"), w.is("rel"):
		e.noteRelation(s, v.Text())
	case w.is("relation") && outer.name.has("total") && v.Text() == "gte":
		e.page.next = s // the total is only a lower bound
	case w.is("failed") && outer.name.has("shards") && IsSet(v):
		e.failure = s
	case outer.other:
		if w.arePlain() && w.has("next", "more") && len(w) > 1 && IsSet(v) || w.is("next") && outer.name.has("links") && IsSet(v) {
			e.page.next = s
		}
	case v.Kind() == jsontree.Object && w.is("cursor", "cursors") && hasPointers(v):
		// Its members tell.
	default:
		if w.is("value", "count", "total", "current", "token", "key") && outer.name.has("total", "pages", "page", "paging", "pagination") &&
			(!w.is("count", "total") || outer.name.is("total", "pages")) {
			if w.is("current") {
				w = words{"page"}
			} else {
				w = slices.Concat(outer.name, w)
			}
		}
		text := v.Text()
		if v.Empty() || v.Kind() == jsontree.Object && holdsOnlyNulls(v) {
			text = ""
		} else if v.Kind() == jsontree.Missing {
			text = "{"
		}
		e.noteText(w, text, s)
	}
}

func (e *Extent) noteRelation(s sign, relation string) {
	if w := wordsOf(relation); w.has("next") {
		e.page.next = s
	} else if w.has("prev", "previous") && e.pages == 1 {
		e.earlier = s
	}
}

func hasPointers(v jsontree.Value) bool {
	for name := range v.Members() {
		if wordsOf(name).has("next", "after", "more") {
			return true
		}
	}
	return false
}

func holdsOnlyNulls(v jsontree.Value) bool {
	for _, member := range v.Members() {
		if member.Kind() != jsontree.Null {
			return false
		}
	}
	return true
}

// noteText takes a value as text, since headers and many APIs quote numbers and truth values.
func (e *Extent) noteText(w words, text string, s sign) {
	isTrue, isFalse := isOneOf(text, "true", "yes") || w.has("is") && text == "1", isOneOf(text, "false", "no") || w.has("is") && text == "0"
	number, err := strconv.ParseFloat(text, 64)
	if s.number = number; math.IsNaN(number) {
		s.number = 0
	}
	set := !isFalse && !slices.Contains([]string{"", "null", "0"}, text)
	switch m := meaningOf(w, isTrue || isFalse, err == nil); {
	case m == next && set, m == last && isFalse:
		if e.page.next = s; isTrue && slices.Contains([]string{"hasmore", "hasnextpage"}, strings.Join(w, "")) {
			e.page.moreLine = s.line
		}
	case m == next && w.arePlain(), m == last && w.has("last", "final", "end"):
		e.page.ended, e.innermost().ended = true, true
	case m == cursor && set:
		e.innermost().cursor = s
	case m == cursor, m == last:
		e.page.ended = true
	case m == failure && set, m == success && isFalse, w.is("status") && isOneOf(text, "error", "fail", "failed", "failure", "partial", "incomplete"):
		e.failure = s
	case e.pages == 1 && (m == previous && set || m == pageIndex && s.number > 1):
		e.earlier = s
	case m == pageIndex, m == pageSize, m == offset, w.is("paging", "pagination") && set:
		e.page.paged = s
	case m == pageCount:
		if e.page.ended = e.page.ended || s.number >= 0; s.number > e.pageCount.number {
			e.pageCount = s
		}
	case m == total, m == count:
		if m == total {
			e.page.hasTotal, e.page.total = true, s.number
		}
		if s.number > e.total.number {
			e.total = s
		}
	}
}

func isOneOf(text string, choices ...string) bool {
	return slices.ContainsFunc(choices, func(choice string) bool { return strings.EqualFold(text, choice) })
}

// MoreLine returns the line on which the latest page says outright that others follow, or 0.
func (e *Extent) MoreLine() int { return e.page.moreLine }

// Incomplete says why the pages may leave rows out, given how many they had, or returns "".
func (e *Extent) Incomplete(rows int) string {
	if e.pages == 0 {
		return ""
	}
	pointer := e.page.next
	if top := e.scopes[0]; !top.ended {
		pointer = cmp.Or(pointer, top.cursor)
	}
	switch {
	case pointer.name != "":
		return fmt.Sprintf("%s points to another page", pointer)
	case e.failure.name != "":
		return fmt.Sprintf("%s tells of a failure", e.failure)
	case e.total.number > float64(rows):
		return fmt.Sprintf("%s is more than the count of its records, %d", e.total, rows)
	case e.pageCount.number > float64(e.pages):
		return fmt.Sprintf("%s is more than the count of its pages, %d", e.pageCount, e.pages)
	case e.earlier.name != "":
		return fmt.Sprintf("%s tells of an earlier page", e.earlier)
	case e.page.paged.name != "" && !e.page.ended && (!e.page.hasTotal || e.page.total != float64(rows)):
		return fmt.Sprintf("%s shows that it is a page, and nothing says that it is the last", e.page.paged)
	}
	return ""
}
