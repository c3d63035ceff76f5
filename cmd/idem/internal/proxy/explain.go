package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/identity/keyheader"
)

// An Explanation says what the proxy would make of a request.
type Explanation struct {
	Route   string `json:"route,omitempty"` // empty for the default route
	Line    int    `json:"line,omitzero"`
	Guarded bool   `json:"guarded"`
	Scope   string `json:"scope,omitempty"` // how callers are told apart

	KeyFrom   string            `json:"key_from,omitempty"` // "intent", or the name of a header
	Key       string            `json:"key,omitempty"`
	ID        idempotency.ID    `json:"id,omitzero"`
	Operation string            `json:"operation,omitempty"`
	Fields    map[string]string `json:"fields,omitempty"`
	Ignored   []string          `json:"ignored,omitempty"`

	LookUp      string `json:"look_up,omitempty"`
	LookUpError string `json:"look_up_error,omitempty"`
	LookUpDoubt string `json:"look_up_doubt,omitempty"` // why "absent" would not be believed

	LookUpOmits []string `json:"look_up_omits,omitempty"` // what it does not ask by, so that "found" would not be believed

	Refusal *Refusal `json:"refusal,omitempty"`
}

// A Refusal is the answer to a request that would not reach the upstream.
type Refusal struct {
	Status int    `json:"status"`
	Code   string `json:"code"`
	Detail string `json:"detail"`
}

// Explain runs a request with this body through a guard of its own, which has no upstream.
func Explain(c *config.Config, r *http.Request, body []byte) (Explanation, error) {
	r = r.Clone(r.Context())
	r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
	defer freeBody(r)
	rt, r, unclear := newRouter(c).choose(r, func(int64) {})
	e := Explanation{Route: rt.Match, Line: rt.Line, Guarded: rt.guards(r), KeyFrom: rt.Header}
	if unclear != nil {
		e.Guarded, e.Refusal = true, &Refusal{unclear.Status, unclear.Code, unclear.Detail}
		return e, nil
	}
	if !e.Guarded {
		return e, nil
	}

	var last lastEntry
	g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
		idempotency.Config{Observer: &last, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return e, err
	}
	guarded := rt.guardRoute()
	guarded.Resume = 0 // it changes no key, and may not fit this guard's timeout
	guarded.WriteError = func(w http.ResponseWriter, r *http.Request, refusal *idempotency.Error) {
		rt.writeError(w, r, refusal)
		e.Refusal = &Refusal{refusal.Status, refusal.Code, refusal.Detail}
	}
	g.Middleware(guarded)(http.NotFoundHandler()).ServeHTTP(httptest.NewRecorder(), r)
	err = g.Shutdown(r.Context())

	e.Scope, e.ID, e.Operation, e.Fields = rt.Scope.String(), last.entry.ID, last.entry.Operation, last.entry.Fields
	if rt.Intent != nil {
		e.KeyFrom, e.Ignored = "intent", rt.Intent.Ignore
	}
	if e.Refusal != nil {
		return e, err
	}
	if rt.Reconcile != nil {
		e.addLookUp(rt.question(r, body))
	}
	var keyErr error
	e.Key, keyErr = rt.key(r, body)
	return e, errors.Join(err, keyErr)
}

func (e *Explanation) addLookUp(q question, err error) {
	switch spelling, odd := errors.AsType[spellingError](err); {
	case odd:
		refusal := spelling.refusal()
		e.Refusal = &Refusal{refusal.Status, refusal.Code, refusal.Detail}
	case err != nil:
		e.LookUpError = err.Error()
	default:
		e.LookUp, e.LookUpOmits = "GET "+q.target.RequestURI(), q.omitted
		if q.doubt != nil {
			e.LookUpDoubt = q.doubt.Error()
		}
	}
}

// key returns what the guard keeps to itself.
func (rt *route) key(r *http.Request, body []byte) (string, error) {
	in := rt.Intent
	if in == nil {
		return keyheader.Parse(r.Header[rt.Header])
	}
	id, err := intent.Spec{Name: in.Name, Fields: in.Fields, Headers: in.Headers, Ignore: in.Ignore}.Request(r, body, rt.MaxRequestBytes)
	return id.Key, err
}

type lastEntry struct{ entry idempotency.Entry }

func (l *lastEntry) Attempt(_ context.Context, e idempotency.Entry)        { l.entry = e }
func (*lastEntry) StoreCall(context.Context, string, time.Duration, error) {}
func (*lastEntry) PendingSaves(int)                                        {}
