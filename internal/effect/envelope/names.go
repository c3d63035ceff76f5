package envelope

import (
	"slices"
	"strings"
	"unicode"
)

// maxNameBytes is how much of a name is judged.
const maxNameBytes = 128

// plain are the words that names about paging are made of. Any other word in a
// name may tie it to something else, as in created_after or more_info.
var plain = strings.Fields(`x odata wp ms has is was next more page pages paging pagination paginator per
	cursor cursors token marker link links url uri href after before start starting end ending last first final
	prev previous current offset skip position index at number num nb no of total count size limit max
	item items result results record records row rows element elements entry entries object objects hits found matches
	data available remaining left continuation continue scroll bookmark locator evaluated key id truncated
	incomplete partial complete completed done finished list all meta metadata info value error errors ok success older eof`)

// words are the parts of a name, in lower case.
type words []string

// wordsOf splits at punctuation and capitals, and between plain words that are run together.
func wordsOf(name string) (w words) {
	var spaced strings.Builder
	previous := ' '
	for _, c := range name[:min(len(name), maxNameBytes)] {
		if unicode.IsUpper(c) && unicode.IsLower(previous) {
			spaced.WriteByte(' ')
		}
		spaced.WriteRune(unicode.ToLower(c))
		previous = c
	}
	for word := range strings.FieldsFuncSeq(spaced.String(), func(c rune) bool { return !unicode.IsLetter(c) }) {
		if parts := plainParts(word, 4); parts != nil {
			w = append(w, parts...)
		} else {
			w = append(w, word)
		}
	}
	return w
}

// plainParts returns nil unless word is at most so many plain words.
func plainParts(word string, most int) []string {
	if slices.Contains(plain, word) {
		return []string{word}
	}
	for _, first := range plain {
		if rest, ok := strings.CutPrefix(word, first); ok && most > 1 {
			if parts := plainParts(rest, most-1); parts != nil {
				return append([]string{first}, parts...)
			}
		}
	}
	return nil
}

func (w words) has(oneOf ...string) bool {
	return slices.ContainsFunc(w, func(word string) bool { return slices.Contains(oneOf, word) })
}

func (w words) is(oneOf ...string) bool { return len(w) == 1 && w.has(oneOf...) }

func (w words) arePlain() bool {
	return len(w) > 0 && !slices.ContainsFunc(w, func(word string) bool { return !slices.Contains(plain, word) })
}

// measureOtherThings reports whether a number of this name counts no rows.
func (w words) measureOtherThings() bool {
	return w.has("amount", "sum", "price", "cents", "tax", "fee", "fees", "balance", "cost", "time", "duration", "seconds", "millis",
		"bytes", "shards", "clusters", "rate", "ratelimit", "quota", "throttle", "retry", "attempt", "cache")
}

// A meaning is what a member of some name tells.
type meaning int

const (
	nothing   meaning = iota
	next              // if set, a page follows; if not, none does
	last              // if false, a page follows; if true, none does
	previous          // if set, a page came before
	cursor            // a place to go on from, which some APIs give on the last page too
	failure           // if set, the search failed or was cut short
	success           // if false, it was
	total             // of the rows on all pages
	count             // of the rows, on this page or on all
	pageCount         // how many pages there are
	pageIndex         // which page this is
	offset            // how many rows came before
	pageSize          // how many rows a page may have
)

// meaningOf judges a name, given whether its value is true or false, or a number.
func meaningOf(w words, isBool, isNumber bool) meaning {
	isPlain := w.arePlain()
	switch {
	case w.has("sync", "delta"): // these lead to later changes, and come with the last page
		return nothing
	case isBool && w.has("no") && w.has("more", "next"):
		return last
	case w.has("prev", "previous") && isPlain:
		return previous
	case w.has("next"), w.has("more") && (isPlain && !w.has("info", "link", "url") || isBool || w.has("has")), w.has("truncated"),
		w.has("remaining", "left", "older") && isPlain, w.has("limit") && w.has("exceeded", "reached") && !w.measureOtherThings():
		return next
	case w.has("error", "errors", "incomplete", "partial") && isPlain, w.has("timed", "terminated") && isBool,
		w.has("error") && w.has("message", "msg", "code", "description"):
		return failure
	case w.is("ok", "success"):
		return success
	case isBool && isPlain && w.has("last", "final", "end", "done", "complete", "completed", "finished", "eof"):
		return last
	case isBool:
		return nothing
	case w.has("cursor", "cursors", "continuation", "continue", "marker", "scroll", "bookmark", "locator", "evaluated", "resume", "resumption"),
		w.has("token", "key", "state") && w.has("page", "paging", "pagination"), (isPlain || w.has("search")) && w.has("after"),
		isPlain && w.has("last") && w.has("key", "id", "token"), isPlain && w.has("offset") && !isNumber:
		if w.has("before", "start") && !w.has("after") {
			return nothing
		}
		return cursor
	case isNumber && !w.measureOtherThings():
		return meaningOfNumber(w, isPlain)
	}
	return nothing
}

func meaningOfNumber(w words, isPlain bool) meaning {
	switch page := w.has("page"); {
	case w.has("pages"), page && !w.has("per") && w.has("total", "count", "last"), page && len(w) == 2 && w.has("max"):
		return pageCount
	case isPlain && (w.has("limit", "per", "max") || w.is("size") || page && w.has("size")):
		return pageSize
	case isPlain && w.has("total"), isPlain && w.has("found"):
		return total
	case w.has("total", "count", "hits", "matches", "estimate"),
		isPlain && w.has("num", "number") && w.has("results", "records", "items", "rows", "entries"):
		return count
	case isPlain && page:
		return pageIndex
	case isPlain && w.has("offset", "skip", "start"):
		return offset
	}
	return nothing
}
