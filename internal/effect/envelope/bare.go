package envelope

import (
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// IsBare reports whether an answer is all envelope: it may tell of pages, of a
// failure or of itself, but it holds no record.
func IsBare(body jsontree.Value) bool {
	var c contents
	c.read(nil, body)
	return !c.record && (c.denied || !c.affirmed)
}

type contents struct {
	record   bool // a value that no envelope would have
	affirmed bool // a success or a count above zero, which is all that some answers give
	denied   bool // a failure, a count of zero, or an empty place for records
}

func (c *contents) read(w words, v jsontree.Value) {
	set, kind := IsSet(v), v.Kind()
	m := meaningOf(w, kind == jsontree.Bool, jsontree.IsNumber(v.Text()))
	switch {
	case m == failure:
		c.denied = c.denied || set
	case m == success, m == total, m == count, w.is("found", "exists"):
		yes := set && v.Text() != "0" && v.Text() != "false"
		c.affirmed, c.denied = c.affirmed || yes, c.denied || !yes
	case m != nothing, w.describeTheAnswer():
	case !set:
		c.denied = c.denied || kind == jsontree.Array || kind == jsontree.Object || w.has("data", "result", "results")
	case kind == jsontree.Object || kind == jsontree.Array:
		if hasNoRows(v) {
			c.denied = true
			return
		}
		for item := range v.Items() {
			c.read(nil, item)
		}
		for name, member := range v.Members() {
			c.read(wordsOf(name), member)
		}
	case w.has("status", "code") && isOneOf(v.Text(), "ok", "success", "200"):
		c.affirmed = true
	case w.has("status", "code") && wordsOf(strings.ToLower(v.Text())).has("error", "found", "zero"), w.has("status", "code") && v.Text() == "404":
		c.denied = true
	default:
		c.record = true
	}
}

// hasNoRows reports whether an object is an empty result, whatever else it repeats of the question.
func hasNoRows(v jsontree.Value) (empty bool) {
	for name, member := range v.Members() {
		switch w, isList := wordsOf(name), member.Kind() == jsontree.Array; {
		case w.is("id") && IsSet(member), isList && IsSet(member) && !w.describeTheAnswer():
			return false
		case isList && w.is("data", "results", "records", "rows", "hits"):
			empty = true
		}
	}
	return empty
}

func (w words) describeTheAnswer() bool {
	return w.is("object", "kind", "url", "uri", "href", "self", "message", "msg", "time", "timestamp", "took", "version", "etag", "livemode",
		"query", "filter", "filters", "sort", "warnings", "pageable", "metadata") ||
		w.has("meta", "link", "links", "paging", "pagination", "page", "odata", "request", "trace", "correlation", "sync", "api") ||
		w.has("response") && w.has("metadata")
}
