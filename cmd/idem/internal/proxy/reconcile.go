package proxy

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/internal/effect/lookup"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	lookUpTimeout     = 30 * time.Second
	minAnswerLimit    = 4 << 20
	maxLookUpURLBytes = 8 << 10
)

// A question is a look-up for one request.
type question struct {
	target *url.URL
	values map[string]string

	// omitted is what tells writes apart and is not asked by, so that nothing counts as found.
	omitted []string

	// doubt says why the upstream may look elsewhere than where it wrote.
	doubt error

	// slashed says that a value has put %2F or the like into the path. Many servers
	// decode that before they route, and then answer 404 for a record that they have.
	slashed bool
}

func (rt *route) question(r *http.Request, body []byte) (question, error) {
	if err := rt.checkSpelling(r, body); err != nil {
		return question{}, err
	}
	values := map[string]string{}
	maps.Copy(values, intent.RequestLabels(rt.Reconcile.Fields(), r, body, rt.MaxRequestBytes))
	_, headers := rt.AskedBy()
	for _, name := range headers {
		if values[name] = strings.TrimSpace(r.Header.Get(name)); strings.EqualFold(name, "Host") {
			values[name] = strings.ToLower(r.Host)
		}
	}
	q, err := rt.questionFor(values, r.URL.RawQuery)
	if rt.takesWholeRequest() {
		q.omitted = append(q.omitted, rt.unaskedContent(r, body)...)
	}
	return q, err
}

func (rt *route) takesWholeRequest() bool { return rt.Intent != nil && len(rt.Intent.Fields) == 0 }

// mayAskOtherwise reports whether another request with q's key can have another look-up:
// by a value that is not in the key, or by a number, since "7.0" and "7" give one key.
func (rt *route) mayAskOtherwise(q question) bool {
	fields, _ := rt.AskedBy()
	return rt.Intent == nil || !rt.takesWholeRequest() && len(lookup.Omitted(fields, rt.KeyFields())) > 0 ||
		slices.ContainsFunc(rt.Reconcile.Get.Names(), func(name string) bool { return jsontree.IsNumber(q.values[name]) })
}

// questionFor returns the look-up of a write with these fields and this query.
func (rt *route) questionFor(values map[string]string, writeQuery string) (question, error) {
	q := question{values: values, omitted: rt.OmittedFields()}
	for _, name := range rt.Reconcile.Fields() {
		switch value := q.values[name]; {
		case value == "":
			return q, fmt.Errorf("the request has no clear value for %q", name)
		case (value[0] == '[' || value[0] == '{') && json.Valid([]byte(value)):
			return q, fmt.Errorf("the request's %q is a list or an object, which cannot be looked up", name)
		}
	}
	path, query := rt.Reconcile.Get.Expand(q.values)
	query, q.doubt = rt.carryQuery(query, writeQuery)
	if len(path)+len(query) > maxLookUpURLBytes {
		return q, errors.New("the request's values make the look-up's URL longer than 8 KiB")
	}
	q.target = &url.URL{Path: unescape(path), RawPath: path, RawQuery: query}
	if slices.ContainsFunc(looseSegments(q.target.Path), isDots) {
		// No escape keeps every server from resolving these.
		return q, errors.New(`a value would put "." or ".." into the look-up's path`)
	}
	fixed, _ := rt.Reconcile.Get.Expand(nil)
	q.slashed = countSeparators(path) > countSeparators(fixed)
	return q, nil
}

// carryQuery adds to a look-up's query what is to be forwarded of the write's. Its
// error names a parameter that is left behind, which may pick the account.
func (rt *route) carryQuery(own, write string) (query string, doubt error) {
	has, _ := url.ParseQuery(own) // the pairs that parse
	query, asked := own, rt.Reconcile.Get.Names()
	for pair := range strings.FieldsFuncSeq(write, func(c rune) bool { return c == '&' }) {
		escapedName, escapedValue, _ := strings.Cut(pair, "=")
		name, nameErr := url.QueryUnescape(escapedName)
		value, valueErr := url.QueryUnescape(escapedValue)
		switch {
		case nameErr != nil || valueErr != nil || strings.Contains(pair, ";"):
			doubt = errors.New("the write's query has a bad % escape or an unescaped semicolon")
		case slices.Contains(rt.Reconcile.ForwardQuery, name):
			if query += "&" + pair; len(query) > maxLookUpURLBytes {
				return query, doubt // the caller refuses it
			}
		case slices.Contains(asked, name), slices.Contains(has[name], value), rt.ignores(name):
		case doubt == nil:
			doubt = fmt.Errorf("the look-up does not carry the write's query parameter %.32q: name it in forward_query, or in the intent's ignore", name)
		}
	}
	return strings.TrimPrefix(query, "&"), doubt
}

// ignores reports whether the intent ignores a parameter, such as meta[time] under meta.
func (rt *route) ignores(name string) bool {
	path := config.FieldPath(name) + "."
	return rt.Intent != nil && slices.ContainsFunc(rt.Intent.Ignore, func(ignored string) bool {
		return strings.HasPrefix(path, config.FieldPath(ignored)+".")
	})
}

func countSeparators(escaped string) int {
	return strings.Count(escaped, "%2F") + strings.Count(escaped, "%5C")
}

// lookUp is the reconcile hook of a route.
func (p *Proxy) lookUp(rt *route, r *http.Request) (*idempotency.Response, error) {
	var q question
	body := spool.New()
	err := rt.parseBody(r, body, func(data []byte) (err error) {
		q, err = rt.question(r, data)
		return err
	})
	body.Free()
	if err != nil {
		return nil, err
	}
	if idempotency.IsCorrection(r.Context()) && rt.mayAskOtherwise(q) {
		return nil, idempotency.ErrRequestMismatch
	}
	found, err := p.ask(rt, r, q)
	if errors.Is(err, idempotency.ErrDidNotHappen) && q.doubt != nil {
		return nil, fmt.Errorf("the look-up found nothing, but %w", q.doubt)
	}
	return found, err
}

func (p *Proxy) ask(rt *route, r *http.Request, q question) (*idempotency.Response, error) {
	ctx, cancel := context.WithTimeout(r.Context(), lookUpTimeout)
	defer cancel()
	resp, err := p.transport.base.RoundTrip(p.lookUpRequest(rt, r, q).WithContext(ctx))
	if err != nil {
		return nil, fmt.Errorf("the look-up got no answer: %w", err)
	}
	defer resp.Body.Close()
	limit := max(rt.MaxResponseBytes, minAnswerLimit)
	answer, err := io.ReadAll(io.LimitReader(resp.Body, limit+1))

	switch absent := slices.Contains(rt.Reconcile.Absent, resp.StatusCode); {
	case absent && q.slashed:
		return nil, fmt.Errorf("the look-up got %d, but a value has a slash, which the upstream may have taken for part of the path: "+
			"put the value in the query", resp.StatusCode)
	case absent:
		return nil, idempotency.ErrDidNotHappen
	case resp.StatusCode != http.StatusOK:
		return nil, fmt.Errorf("the look-up got %d, which means neither found nor absent", resp.StatusCode)
	case err != nil:
		return nil, fmt.Errorf("the look-up's answer was cut off: %w", err)
	case resp.ContentLength < 0 && isCutJSON(resp.Header, answer):
		return nil, errors.New("the look-up's answer is JSON that is cut off or too long")
	case int64(len(answer)) > limit:
		return nil, fmt.Errorf("the look-up's answer is longer than %d bytes", limit)
	}

	found := &idempotency.Response{Status: cmp.Or(rt.Reconcile.Status, http.StatusOK), Header: http.Header{}, Body: answer}
	search := lookup.Search{List: rt.Reconcile.List, Where: rt.Reconcile.Where, More: rt.Reconcile.More, Omitted: q.omitted, Values: q.values}
	if search.List != "" {
		if found.Body, err = findInList(resp.Header, answer, search); err != nil {
			return nil, err
		}
		found.Header.Set("Content-Type", "application/json")
		return found, nil
	}
	if err := cmp.Or(checkFound(plainText(resp.Header, answer, limit), rt.Reconcile.Found), search.CheckAsked()); err != nil {
		return nil, err
	}
	for _, name := range []string{"Content-Type", "Content-Encoding"} {
		if values := resp.Header[name]; len(values) > 0 {
			found.Header[name] = values
		}
	}
	return found, nil
}

// lookUpRequest keeps the caller's headers but for those that belong to the write,
// since any other may be a credential or pick the account.
func (p *Proxy) lookUpRequest(rt *route, r *http.Request, q question) *http.Request {
	header := http.Header{"User-Agent": {""}}
	for name, values := range r.Header {
		if name == rt.Scope.Header || slices.Contains(rt.Credentials, name) && !isHopByHop(name) || name != rt.Header && !belongsToWrite(name) {
			header[name] = values
		}
	}
	header.Set("Cache-Control", "no-cache")
	header.Set("Accept-Encoding", "identity")
	if rt.Reconcile.Found != "." && !strings.Contains(header.Get("Accept"), "json") {
		header.Set("Accept", "application/json")
	}
	in := &http.Request{URL: q.target, Header: r.Header, Host: r.Host, RemoteAddr: r.RemoteAddr}
	out := &http.Request{Method: http.MethodGet, URL: new(*q.target), Header: header}
	p.Upstream.Rewrite(&httputil.ProxyRequest{In: in, Out: out})
	if r.RemoteAddr == "" { // the watcher asks for no client
		maps.DeleteFunc(out.Header, func(name string, _ []string) bool { return strings.HasPrefix(name, "X-Forwarded-") })
		maps.Copy(out.Header, r.Header)
	}
	return out
}

func belongsToWrite(canonical string) bool {
	switch canonical {
	case "Range", "Expect", "Prefer", "Digest", "Repr-Digest", "X-Http-Method", "X-Http-Method-Override", "X-Method-Override":
		return true
	}
	return isHopByHop(canonical) ||
		strings.HasPrefix(canonical, "Content-") || strings.HasPrefix(canonical, "If-") || strings.HasSuffix(canonical, "Idempotency-Key")
}

func isHopByHop(canonical string) bool {
	return slices.Contains([]string{
		"Connection", "Keep-Alive", "Te", "Trailer", "Transfer-Encoding", "Upgrade", "Proxy-Connection", "Proxy-Authorization",
	}, canonical)
}
