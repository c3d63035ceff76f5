package idempotency

import (
	"context"
	"maps"
	"net/http"
	"reflect"

	"github.com/idempotency/idempotency/internal/recorder"
)

// An exchange is one run of a handler: the request that it gets and the response
// that it writes. It is not pooled, since a handler may keep either.
type exchange struct {
	route    *Route
	request  http.Request
	body     recorder.BodyReader
	recorder recorder.Recorder

	// silent says that the context ended and the handler wrote nothing.
	silent bool

	// inner is what a guard further in made of this same response.
	inner struct {
		status int
		effect Effect
	}
}

func newExchange(ctx context.Context, h *guarded, w http.ResponseWriter, r *http.Request, body []byte) *exchange {
	x := &exchange{route: &h.route}
	holderFrom(ctx).exchange = x
	x.request = *r.WithContext(ctx)
	if r.Body != nil && r.Body != http.NoBody {
		x.body.Lend(body)
		x.request.Body = &x.body
	}
	if narrowed, ok := recorder.NarrowEncodings(r.Header["Accept-Encoding"]); ok {
		x.request.Header = maps.Clone(r.Header)
		x.request.Header["Accept-Encoding"] = []string{narrowed}
	}
	x.recorder.Start(w, h.route.MaxResponseBytes, h.route.Transactional)
	return x
}

// result says what the handler, which has returned, did.
func (x *exchange) result(ctx context.Context) Result {
	rec := &x.recorder
	// The status of a stream was sent before it could know how it would end.
	if (rec.Status() == 0 || rec.Flushed() && rec.Status() < 400) && ctx.Err() != nil && holderFrom(ctx).effect() != EffectDone {
		x.silent = rec.Status() == 0
		return Result{Status: http.StatusGatewayTimeout}
	}
	meta, body, kept := rec.Finish()
	res := Result{Status: rec.Status(), Meta: meta, Body: body, NotKept: !kept}
	if rec.Lost() {
		// The response is lost, so the transaction must not commit.
		x.silent = true
		Declare(ctx, EffectNone)
		return Result{Status: http.StatusInternalServerError}
	}

	res.Redirect = res.Status == http.StatusTemporaryRedirect || res.Status == http.StatusPermanentRedirect
	if x.route.Effect != nil {
		resp := &Response{Status: res.Status}
		resp.Header, resp.Trailer, resp.Body = rec.Copy()
		res.Effect = x.route.Effect(resp)
	}
	if res.Effect == 0 {
		res.Effect = x.defaultEffect(&res)
	}
	return res
}

func (x *exchange) defaultEffect(res *Result) Effect {
	switch {
	case x.inner.status == res.Status:
		return x.inner.effect
	case res.Redirect:
		return EffectNone
	case !res.failed():
		return EffectDone
	}
	if effect := refusalEffect(x.recorder.HeaderValue(headerError)); effect != 0 {
		return effect
	}
	if x.route.Intent != nil && isRejection(res.Status) {
		return EffectNone
	}
	return EffectDone
}

// outerExchange returns the exchange of a guard further out, if w is writing its
// response. A request that a handler makes of its own has none.
func outerExchange(w http.ResponseWriter, r *http.Request) *exchange {
	h := holderFrom(r.Context())
	if h == nil || h.exchange == nil || h.over.Load() ||
		reflect.ValueOf(w.Header()).Pointer() != reflect.ValueOf(h.exchange.recorder.Header()).Pointer() {
		return nil
	}
	return h.exchange
}

// apartFromOuterGuard keeps an unguarded request that a guarded handler makes, as
// a batch endpoint would, from declaring the effect of that whole handler.
func apartFromOuterGuard(w http.ResponseWriter, r *http.Request) *http.Request {
	if holderFrom(r.Context()) == nil || outerExchange(w, r) != nil {
		return r
	}
	return r.WithContext(context.WithValue(r.Context(), declareKey{}, false))
}

// close cuts the handler off from pooled memory, and does for the copy of the
// request what the server does for the original. x may be nil.
func (x *exchange) close(original *http.Request) {
	if x == nil {
		return
	}
	_ = x.body.Close()
	x.recorder.Close()
	if original.Pattern != x.request.Pattern {
		original.Pattern = x.request.Pattern
	}
	if original.MultipartForm == nil {
		removeUploads(&x.request)
	}
}

func removeUploads(r *http.Request) {
	if r.MultipartForm != nil {
		_ = r.MultipartForm.RemoveAll()
	}
}
