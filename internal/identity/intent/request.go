package intent

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// Request derives the identity of an HTTP request. body is its body as sent, or
// empty if that has been parsed into r's forms. Without a Name, the action is the
// method and the path.
//
// The error is an [*Error], [fingerprint.ErrTooLarge] if gzip yields more than
// maxInflated bytes, or the failure to read an upload that r has on disk.
func (s Spec) Request(r *http.Request, body []byte, maxInflated int64) (Identity, error) {
	q, err := readRequest(r, body, maxInflated)
	if err != nil {
		return Identity{}, err
	}
	id, err := s.identify(q, body, maxInflated)
	if err == nil && slices.ContainsFunc(s.Ignore, q.reachesInto) {
		s.Ignore, s.Near = slices.DeleteFunc(slices.Clone(s.Ignore), q.reachesInto), Exact
		if former, err := s.identify(q, body, maxInflated); err == nil {
			id.Former = &former
		}
	}
	return id, err
}

func (s Spec) identify(q *request, body []byte, maxInflated int64) (Identity, error) {
	r, named := q.Request, s.Name != ""
	if !named {
		s.Name = cmp.Or(r.Method, http.MethodGet) + " " + fingerprint.Path(r)
	}
	d := s.derive(withHost(r, s.Headers), q.find)
	if len(s.Fields) == 0 && named {
		d.addPathValues(r, s.Ignore)
	}

	if q.unreadable != nil {
		if len(s.Fields)+len(s.Ignore) > 0 {
			return Identity{Fields: d.fields}, s.unreadable(q.unreadable)
		}
		// There is nothing to find or leave out, so the bytes will do.
		params, err := q.wholeDigest(body, maxInflated)
		d.err = cmp.Or(d.err, err)
		d.addDigest(params)
		d.like = nil // bytes have no spelling
		return d.identity(params)
	}
	if len(s.Fields) == 0 {
		d.addRequest(q, s.Ignore)
	}
	params, err := q.content.digest(keepValues(q.query, s.Ignore, exactCase).Encode(), s.Ignore, exactCase)
	d.err = cmp.Or(d.err, err)
	return d.identity(params)
}

// RequestLabels returns the text of those labels that a request clearly has.
func RequestLabels(paths []string, r *http.Request, body []byte, maxInflated int64) map[string]string {
	q, _ := readRequest(r, body, maxInflated) // the path and the query are still there
	return labels(paths, q.find)
}

// withHost puts back the one header that the server takes out of r.Header.
func withHost(r *http.Request, wanted []string) http.Header {
	if !slices.ContainsFunc(wanted, func(name string) bool { return strings.EqualFold(name, "Host") }) {
		return r.Header
	}
	header := r.Header.Clone()
	header["Host"] = []string{strings.ToLower(r.Host)}
	return header
}

// A request has every place in which a handler might look for a field.
type request struct {
	*http.Request
	query       url.Values
	queryFields []formField
	content     content
	unreadable  error // why a handler might find a field that is in none of them
}

func readRequest(r *http.Request, body []byte, maxInflated int64) (*request, error) {
	query, err := url.ParseQuery(r.URL.RawQuery)
	q := &request{Request: r, query: query, queryFields: formFields(query)}
	if err != nil {
		q.unreadable = errors.New("the query " + formTrouble)
	}
	if isParsed(r, body) {
		q.content, err = parsedContent(r)
		return q, err
	}
	if q.content, err = readContent(r.Header, body, maxInflated); errors.Is(err, fingerprint.ErrTooLarge) {
		return q, err
	}
	q.unreadable = cmp.Or(q.unreadable, err)
	return q, nil
}

func isParsed(r *http.Request, body []byte) bool {
	return r.MultipartForm != nil || len(body) == 0 && len(r.PostForm) > 0
}

func (q *request) wholeDigest(body []byte, maxInflated int64) ([32]byte, error) {
	if isParsed(q.Request, body) {
		return fingerprint.Form(q.URL.RawQuery, q.PostForm, q.MultipartForm)
	}
	return fingerprint.Request(q.URL.RawQuery, q.Header, body, maxInflated)
}

// find is a [finder] that looks everywhere, as we cannot know where the handler does.
func (q *request) find(path string, allowGaps bool) (found value, problem string) {
	var first string
	in := func(place string) func(value, string) {
		return func(v value, trouble string) {
			switch {
			case !v.present():
				problem = cmp.Or(problem, trouble)
			case !found.present():
				found, first = v, place
			case v.digest() != found.digest():
				problem = cmp.Or(problem, fmt.Sprintf("has one value in %s and another in %s", first, place))
			}
		}
	}
	if text := q.PathValue(path); text != "" {
		in("the path")(checkedText(text))
	}
	in("the query")(findForm(q.queryFields, path, allowGaps))
	in("the form")(findForm(q.content.form, path, allowGaps))
	in("the body")(findJSON(q.content.doc, path, allowGaps))
	if found.present() {
		in("the body read as a form, which its Content-Type says it is")(findForm(q.content.misread, path, allowGaps))
	}
	if !found.present() && problem == "" && q.content.unread != "" {
		problem = "cannot be read, because " + q.content.unread
	}
	if problem != "" {
		return value{}, problem
	}
	return found, ""
}

// addPathValues keeps /accounts/1/close apart from /accounts/2/close when the
// intent is the whole request and its name does not have the path.
func (d *derivation) addPathValues(r *http.Request, ignore []string) {
	for name := range wildcards(r.Pattern) {
		if !slices.Contains(ignore, name) {
			d.input.text("P", r.PathValue(name))
			d.like.field(name, r.PathValue(name))
		}
	}
}

func wildcards(pattern string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for segment := range strings.SplitSeq(pattern, "/") {
			name, ok := strings.CutPrefix(segment, "{")
			if end := strings.IndexAny(name, "}.:$"); ok && end > 0 && !yield(name[:end]) {
				return
			}
		}
	}
}

// addRequest makes all of the query and the body the intent. A request that has
// nothing but JSON gets the key of those parameters.
func (d *derivation) addRequest(q *request, ignore []string) {
	query := keepValues(q.query, ignore, anyCase)
	if len(query) == 0 && q.content.doc.Kind() != jsontree.Missing {
		d.addDocument(q.content.doc, ignore)
		return
	}
	digest, err := q.content.digest(query.Encode(), ignore, anyCase)
	d.err = cmp.Or(d.err, err)
	d.addDigest(digest)
	if q.content.unread != "" {
		d.like = nil
	}
	d.like.form(q.queryFields, ignore)
	d.like.form(q.content.form, ignore)
	if doc := q.content.doc; d.like != nil && doc.Kind() != jsontree.Missing {
		d.like.document(doc, removals(doc, ignore, anyCase))
	}
}

var emptyRequest, _ = fingerprint.Form("", nil, nil)

func (d *derivation) addDigest(digest [32]byte) {
	if digest == emptyRequest {
		d.input.raw("A{}")
		return
	}
	d.input.raw("R" + string(digest[:]))
}
