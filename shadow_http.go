package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/httpio/tee"
	"github.com/idempotency/idempotency/internal/identity/caller"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// shadowed is the middleware of a route in shadow mode.
type shadowed struct{ *guarded }

// A shadowedRequest is one write on its way through. Parsing and hashing wait until
// it has ended, so that they do not delay its caller.
type shadowedRequest struct {
	h     *shadowed
	write ShadowedCall
	asked *http.Request // as it came, without its body
	body  *tee.Body
	tap   tee.Response

	// These are kept only for Route.Effect.
	header http.Header
	answer tee.Copy
}

func (h *shadowed) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !slices.Contains(h.route.Methods, r.Method) {
		h.next.ServeHTTP(w, apartFromOuterGuard(w, r))
		return
	}
	if h.route.hasFields() {
		leaveKeylessToInnerGuard(r)
	}
	h.watch(w, r, nil, func(ctx context.Context, p *shadowedRequest) {
		p.write.Complete, p.write.Release = p.complete, p.free
		h.g.RecordShadow(ctx, &p.write)
	})
}

// watch runs the handler unguarded, and copies what passes. before may be nil, and returns
// the handler's context. after is called also on a panic, and must see the copies freed.
func (h *shadowed) watch(w http.ResponseWriter, original *http.Request,
	before func(context.Context, *shadowedRequest) context.Context, after func(context.Context, *shadowedRequest),
) {
	r := apartFromOuterGuard(w, original)
	ctx := r.Context()
	p := &shadowedRequest{h: h, write: ShadowedCall{Call: Call{Front: frontHTTP}, Began: time.Now()}, asked: r.Clone(context.WithoutCancel(ctx))}
	if p.asked.Body = http.NoBody; h.route.Scope != nil {
		h.g.shielded(ctx, func() { p.write.Call.Scope = h.route.Scope(p.asked.WithContext(ctx)) })
	}
	declared, ok := ctx.Value(declareKey{}).(*holder) // an outer guard must still hear Declare
	if !ok {
		declared = new(holder)
		ctx = context.WithValue(ctx, declareKey{}, declared)
	}
	r = r.WithContext(ctx)
	p.body, p.tap.ResponseWriter = tee.Request(r, h.route.MaxRequestBytes), w
	if h.route.Effect != nil {
		p.answer.Limit, p.tap.Copy = h.route.MaxResponseBytes, &p.answer
	}
	if before != nil {
		r = r.WithContext(before(ctx, p))
	}

	returned := false
	defer func() { // nothing is recovered, so a panic keeps its value and its stack
		if original.Pattern != r.Pattern {
			original.Pattern = r.Pattern
		}
		if original.MultipartForm == nil {
			removeUploads(r)
		}
		p.end(r, returned, declared.effect())
		after(ctx, p)
	}()
	h.next.ServeHTTP(&p.tap, r)
	returned = true
}

// end notes what cannot be seen once the server has the response back.
func (p *shadowedRequest) end(r *http.Request, returned bool, declared Effect) {
	w, tap, gone := &p.write, &p.tap, r.Context().Err() != nil
	w.Route, w.Status, w.Delivered = r.Pattern, tap.Status, returned && tap.Delivered(r.Context())
	switch {
	case !returned:
		w.Effect = EffectUnknown
		return
	case declared != 0:
		w.Effect = declared
	case tap.Hijacked, gone && (tap.Status == 0 || tap.Flushed && tap.Status < 400):
		w.Effect = EffectUnknown
	}
	if tap.Hijacked {
		return
	}
	if w.Status == 0 && !gone {
		w.Status = http.StatusOK
	}
	if tap.Header().Get("Connection") != "close" {
		p.body.ReadRest()
	}
	if p.h.route.Effect != nil {
		p.header = tap.Header().Clone()
	} else if refusal := tap.Header()[headerError]; refusal != nil {
		p.header = http.Header{headerError: slices.Clone(refusal)}
	}
}

func (p *shadowedRequest) free() {
	p.body.Free()
	p.answer.Free()
}

func (p *shadowedRequest) complete(ctx context.Context) {
	p.judge(ctx)
	route, r, w := &p.h.route, p.asked, &p.write
	w.Call.Operation, w.Call.Endpoint, w.Partial = r.Method+" "+fingerprint.Path(r), fingerprint.Endpoint(r), true
	if route.Scope == nil || route.BindCredentials {
		w.Call.Sender = p.h.sender(r)
	}

	w.Call.SecretScope = w.Call.Scope != "" && caller.Source(p.h.sender(r)).Shows(w.Call.Scope)

	var call Call
	var badKey, noScope *Error
	if route.Intent == nil {
		call.Key, badKey = p.h.headerKey(r)
		w.KeyFrom = "caller"
	} else {
		w.KeyFrom, w.Call.Operation = "intent", cmp.Or(route.Intent.Name, w.Call.Operation)
	}
	if route.Scope != nil && w.Call.Scope == "" {
		noScope = refusef(ErrScopeMissing, ID{}, "")
	}
	var badBody *Error
	p.h.g.shielded(ctx, func() { badBody = p.readBody(ctx, &call) })
	if w.Call.Fields = call.Fields; call.Params != (Digest{}) {
		w.Call.Params = fingerprint.Vary(call.Params, r, route.Vary)
	}
	if noScope == nil {
		w.Call.Key = call.Key
	}
	if refusal := cmp.Or(badKey, noScope, badBody); refusal != nil && (route.Required || len(r.Header[route.Header]) > 0) {
		w.Refusal = refusal.Code
	}
}

// readBody identifies the call, if its whole body was seen.
func (p *shadowedRequest) readBody(ctx context.Context, call *Call) *Error {
	h, r := p.h.guarded, p.asked
	limit, whole := h.route.MaxRequestBytes, p.body.Whole()
	body, size, kept := p.body.Bytes()
	switch {
	case max(size, r.ContentLength) > limit:
		return h.badBody(&http.MaxBytesError{Limit: limit})
	case r.MultipartForm != nil && len(r.MultipartForm.File) > 0: // the server may have removed them
		return nil
	case !kept, !whole && r.MultipartForm == nil && len(r.PostForm) == 0:
		return nil
	}
	if len(r.Header["Content-Encoding"]) > 0 {
		size = max(size, fingerprint.InflatedSize(r.Header, bytes.NewReader(body), limit))
	}
	leave, err := spool.Parsing.Enter(ctx, size)
	if err != nil {
		return nil // the entry says that it is partial
	}
	defer leave()
	if h.route.Shadow {
		digests := intent.RequestDigests(r, body, limit)
		varies := slices.ContainsFunc(h.route.Vary, func(name string) bool { return len(r.Header[name]) > 0 })
		p.write.FieldDigests, p.write.Partial = digests.Fields, digests.Partial || varies
	}
	return h.identifyParams(call, r, body)
}

// judge works out the effect that a guard would have seen in the response.
func (p *shadowedRequest) judge(ctx context.Context) {
	route, w := &p.h.route, &p.write
	if w.Effect == 0 && route.Effect != nil {
		body, _, _ := p.answer.Bytes()
		w.Effect = EffectUnknown // should it panic
		p.h.g.shielded(ctx, func() { w.Effect = route.Effect(p.response(body)) })
	}
	in := effect.Middleware
	if route.Intent != nil {
		in |= effect.Intent
	}
	w.Effect = cmp.Or(w.Effect, Effect(effect.OfResponse(in, w.Status, p.header.Get(headerError))))
}

func (p *shadowedRequest) response(body []byte) *Response {
	resp := &Response{Status: p.write.Status, Header: p.header, Trailer: http.Header{}, Body: body}
	for name, values := range p.header {
		if name, ok := strings.CutPrefix(name, http.TrailerPrefix); ok {
			resp.Trailer[http.CanonicalHeaderKey(name)] = values
		}
	}
	for name := range strings.SplitSeq(strings.Join(p.header["Trailer"], ","), ",") {
		if name = http.CanonicalHeaderKey(strings.TrimSpace(name)); p.header[name] != nil {
			resp.Trailer[name] = p.header[name]
		}
	}
	return resp
}
