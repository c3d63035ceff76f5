package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/httpio/recorder"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/identity/caller"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/identity/keyheader"
)

// Middleware returns middleware that runs a handler once for each key, and
// replays its response to retries. It panics if route.Validate fails, or if the
// route is transactional and the store is not a [TxStore].
//
// Mount it inside authentication, rate limits and [http.TimeoutHandler]. A
// replay skips all that the guard wraps, and whatever is answered in there is
// saved as the result.
func (g *Guard) Middleware(route Route) func(http.Handler) http.Handler {
	err := route.Validate()
	if route.Transactional && g.store.txStore == nil {
		err = errors.Join(err, errNoTransactions)
	}
	if err == nil {
		check := checkOf("Route")
		check.Resume(route.Resume, cmp.Or(route.Timeout, g.cfg.Timeout), g.cfg.Lease, false)
		err = check.Err()
	}
	if err != nil {
		panic(err)
	}
	route = route.withDefaults()
	compared := append(slices.Clip(route.Vary), route.Header)
	return func(next http.Handler) http.Handler {
		if route.Shadow {
			return &shadowed{&guarded{g: g, route: route, next: next, compared: compared}}
		}
		return &guarded{g: g, route: route, next: next, compared: compared}
	}
}

type guarded struct {
	g     *Guard
	route Route
	next  http.Handler

	// compared are the headers that are a part of the request, and so none of its caller.
	compared []string

	// first is the first endpoint seen. Most handlers have no other, and are spared a hash.
	first atomic.Pointer[endpoint]

	warnedIgnoredPath atomic.Bool
}

type endpoint struct {
	method, path string
	digest       Digest
}

func (h *guarded) endpointOf(r *http.Request, path string) Digest {
	first := h.first.Load()
	if first != nil && first.path == path && first.method == r.Method {
		return first.digest
	}
	digest := fingerprint.Endpoint(r)
	if first == nil {
		h.first.Store(&endpoint{r.Method, path, digest})
	}
	return digest
}

func (h *guarded) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch isWrite := slices.Contains(h.route.Methods, r.Method); {
	case isWrite && (h.route.Required || len(r.Header[h.route.Header]) > 0):
		h.guard(w, r)
	case isWrite && len(h.route.Labels) > 0 && h.g.cfg.Journal != nil:
		h.passKeyless(w, r)
	default:
		h.next.ServeHTTP(w, apartFromOuterGuard(w, r))
	}
}

// warnOnce tells of a route that works, but probably not as it was meant to.
func (h *guarded) warnOnce(warned *atomic.Bool, r *http.Request, msg string, attrs ...slog.Attr) {
	if !warned.Swap(true) {
		attrs = append(attrs, slog.String("operation", clip(withMethod(r.Method, cmp.Or(h.patternOf(r), fingerprint.Path(r))), maxOperationBytes)))
		h.g.cfg.logger().LogAttrs(r.Context(), slog.LevelWarn, msg, attrs...)
	}
}

func (h *guarded) guard(w http.ResponseWriter, r *http.Request) {
	if h.route.hasFields() {
		leaveKeylessToInnerGuard(r)
	}
	body := spool.New()
	defer body.Free()

	call := Call{
		Front: frontHTTP, method: r.Method, Operation: fingerprint.Path(r), Pattern: h.patternOf(r), outermost: true, Work: Work{API: h.route.API},
		ReadBeforeWrite: h.route.ReadBeforeWrite, Transactional: h.route.Transactional, Resume: h.route.Resume,
		TTL: h.route.TTL, Wait: h.route.Wait, Timeout: h.route.Timeout, Settle: h.route.Settle,
	}
	if refusal := h.identify(&call, r, body); refusal != nil {
		h.g.Refuse(r.Context(), call, refusal)
		h.refuse(w, r, refusal)
		return
	}
	call.Params = fingerprint.Vary(call.Params, r, h.route.Vary)
	call.replayBuffer = body.Spare()
	if h.route.Reconcile != nil {
		call.Reconcile = func(ctx context.Context) (Result, error) { return h.lookUp(ctx, r, body) }
	}

	var x *exchange
	defer func() { x.close(r) }()
	out, err := h.g.Run(r.Context(), call, func(ctx context.Context) Result {
		x = newExchange(ctx, h, w, r, body)
		h.next.ServeHTTP(&x.recorder, &x.request)
		return x.result(ctx)
	})

	switch {
	case x != nil && x.missed && (x.sentAround || err == nil && !x.route.Transactional):
		x.recorder.StepAside() // but not after a rollback, where the router might go on to report a success
	case err != nil:
		refusal, ok := errors.AsType[*Error](err)
		if !ok {
			panic(err) // a malformed call, which Middleware has ruled out
		}
		if x != nil {
			x.recorder.Discard()
		}
		h.refuse(w, r, refusal)
	case x == nil:
		id := out.ID // out must be dead by now, or it pins a body that Replay moves to disk
		if err := recorder.Replay(w, r, &recorder.Saved{Status: out.Result.Status, Meta: out.Result.Meta, Body: out.Result.Body}); err != nil {
			h.refuse(w, r, unreadable(id, err))
		}
	case x.silent && out.Verdict != VerdictRan, x.route.Resume > 0 && x.recorder.Lost(),
		// A client would take this status for "not executed", and a new key.
		out.Result.Effect == EffectUnknown && readsAsRejection(out.Result.Status) && !x.recorder.Live():
		x.recorder.Discard()
		h.refuse(w, r, cutShort(out))
	default:
		did := out.Result.Effect // as with id above
		if out.Unexplained && did == EffectDone {
			did = 0 // it is saved only by default, which may be another further out
		}
		x.recorder.Send()
		if outer := outerExchange(w, r); outer != nil {
			// A guard around this one must not save what this one has freed.
			outer.inner.status, outer.inner.effect = x.recorder.Status(), did
		}
	}
}

// readsAsRejection reports whether common clients take a status for "not executed".
func readsAsRejection(status int) bool {
	return status/100 == 4 && status != http.StatusRequestTimeout && status != http.StatusConflict
}

// identify fills in who asks for what. It reads the body last, as that makes the
// server send "100 Continue".
func (h *guarded) identify(call *Call, r *http.Request, body *spool.Body) *Error {
	key, path := "", call.Operation
	if h.route.Intent == nil {
		var refusal *Error
		if key, refusal = h.headerKey(r); refusal != nil {
			return refusal
		}
	} else if name := h.route.Intent.Name; name != "" {
		call.method, call.Operation, call.Pattern = "", name, ""
	}

	if h.route.Scope != nil {
		if call.Scope = h.route.Scope(r); call.Scope == "" {
			return refusef(ErrScopeMissing, ID{}, "The server could not tell who the caller is, so nothing ran. "+
				"The idempotency guard must be mounted inside authentication.")
		}
		call.SecretScope = caller.Source(h.sender(r)).Shows(call.Scope)
	}
	if h.route.Scope == nil || h.route.BindCredentials {
		call.Sender = h.sender(r)
	}
	call.Key, call.Endpoint, call.KeyDerived = key, h.endpointOf(r, path), h.route.Intent != nil

	if err := recorder.ReadBody(r, body, h.route.MaxRequestBytes); err != nil {
		if errors.Is(context.Cause(r.Context()), http.ErrServerClosed) {
			return refusef(ErrShuttingDown, ID{}, "The server shut down before the request's body had come, so nothing ran. Send it again.")
		}
		return h.badBody(err)
	}
	return h.identifyBody(call, r, body)
}

func (h *guarded) sender(r *http.Request) Sender {
	return Sender{Request: r, Credentials: h.route.Credentials, Except: h.compared}
}

// identifyBody parses a body, once there is memory for that.
func (h *guarded) identifyBody(call *Call, r *http.Request, spooled *spool.Body) *Error {
	size := spooled.Len()
	if len(r.Header["Content-Encoding"]) > 0 {
		size = max(size, fingerprint.InflatedSize(r.Header, spooled.Reader(), h.route.MaxRequestBytes))
	}
	leave, err := spool.Parsing.Enter(r.Context(), size)
	if err != nil {
		return refusef(ErrRequestCanceled, ID{}, "The request ended while it waited behind other large ones, so nothing ran. Send it again.")
	}
	defer leave()
	body, err := spooled.Bytes()
	if err != nil {
		return h.badBody(err)
	}
	return h.identifyParams(call, r, body)
}

func (h *guarded) identifyParams(call *Call, r *http.Request, body []byte) *Error {
	if h.route.Intent != nil {
		return h.deriveKey(call, r, body)
	}
	var err error
	if call.Params, err = h.fingerprint(r, body); err != nil {
		return h.badBody(err)
	}
	call.Fields = h.labels(r, body)
	return nil
}

func (h *guarded) labels(r *http.Request, body []byte) map[string]string {
	if len(h.route.Labels) == 0 {
		return nil
	}
	return intent.RequestLabels(h.route.Labels, r, body, h.route.MaxRequestBytes)
}

func (h *guarded) headerKey(r *http.Request) (string, *Error) {
	values := r.Header[h.route.Header]
	if len(values) == 0 {
		return "", refusef(ErrKeyMissing, ID{}, "This request needs the header %s. "+
			"Send a unique value, such as a UUID, and the same one with every retry.", h.route.Header)
	}
	key, err := keyheader.Parse(values)
	if err != nil {
		return "", refusef(ErrKeyInvalid, ID{}, "The header %s is not valid: %v.", h.route.Header, err)
	}
	return key, nil
}

func (h *guarded) fingerprint(r *http.Request, body []byte) (Digest, error) {
	switch parsed, err := recorder.ParsedOutside(r, body); {
	case err != nil:
		return Digest{}, err
	case parsed:
		return fingerprint.Form(r.URL.RawQuery, r.PostForm, r.MultipartForm)
	case h.route.Fingerprint != nil:
		return h.route.Fingerprint(r, body)
	}
	return fingerprint.Request(r.URL.RawQuery, r.Header, body, h.route.MaxRequestBytes)
}

func (h *guarded) badBody(err error) *Error {
	if errors.Is(err, spool.ErrDisk) {
		return refusef(ErrStoreUnavailable, ID{}, "The server has no room for the request's body, so nothing ran. Send it again later.").because(err)
	}
	limit := h.route.MaxRequestBytes
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		limit = tooLarge.Limit
	} else if !errors.Is(err, fingerprint.ErrTooLarge) {
		return refusef(ErrBodyUnreadable, ID{}, "The request's body could not be read, so nothing ran: %v.", err).because(err)
	}
	return refusef(ErrRequestTooLarge, ID{}, "The request's body is larger than %d bytes, as sent or once inflated, so nothing ran.", limit)
}

// lookUp calls the reconcile hook with a copy of the request.
func (h *guarded) lookUp(ctx context.Context, r *http.Request, body *spool.Body) (Result, error) {
	if IsCorrection(ctx) && len(h.route.Vary) > 0 {
		return Result{}, ErrRequestMismatch // it may be for another account, where the hook would find nothing
	}
	clone := r.Clone(ctx)
	if data, ok := body.InMemory(); ok {
		clone.Body = io.NopCloser(bytes.NewReader(bytes.Clone(data)))
	} else {
		lent := new(recorder.BodyReader)
		lent.Lend(body)
		defer lent.Close()
		clone.Body = lent
	}
	if r.MultipartForm == nil {
		defer removeUploads(clone)
	}
	resp, err := h.route.Reconcile(clone)
	if err != nil {
		return Result{}, err
	}
	res, err := resp.result(frontHTTP)
	res.NotKept = res.NotKept || int64(len(res.Body)) > h.route.MaxResponseBytes
	return res, err
}

func (h *guarded) refuse(w http.ResponseWriter, r *http.Request, e *Error) {
	setErrorHeaders(w.Header(), e)
	h.route.WriteError(w, r, e)
}

// cutShort stands in for a response that would mislead, such as the implicit 200
// of a handler that returned because its context had ended.
func cutShort(out Outcome) *Error {
	switch out.Verdict {
	case VerdictNoEffect:
		return refusef(ErrRequestCanceled, out.ID, "The request was cut short and had no effect. Send it again.")
	case VerdictInterrupted:
		return interrupted(out.ID)
	case VerdictRan:
		return notKept(out.ID, out.Result.Status)
	default:
		return refusef(ErrOutcomeUnknown, out.ID, "The request ended without a result and may have taken effect. "+
			"Do not repeat it under a new key: check whether it happened, or give the record's id to the operator.")
	}
}

// An exchange is one run of a handler: the request that it gets and the response
// that it writes. It is not pooled, since a handler may keep either.
type exchange struct {
	route    *Route
	request  http.Request
	body     recorder.BodyReader
	recorder recorder.Recorder

	// silent says that the context ended and the handler wrote nothing.
	silent bool

	returned   bool // the handler did not panic
	missed     bool // its router answers outside the guard
	sentAround bool // and the caller has that answer already

	// inner is what a guard further in made of this same response.
	inner struct {
		status int
		effect Effect
	}
}

func newExchange(ctx context.Context, h *guarded, w http.ResponseWriter, r *http.Request, body *spool.Body) *exchange {
	x := &exchange{route: &h.route}
	holderFrom(ctx).exchange = x
	x.request = *r.WithContext(ctx)
	if r.Body != nil && r.Body != http.NoBody {
		x.body.Lend(body)
		x.request.Body = &x.body
	}
	x.request.Header = recorder.HeaderForHandler(r.Header)
	x.recorder.Start(w, h.route.MaxResponseBytes, h.route.Transactional || h.route.Resume > 0)
	return x
}

// result says what the handler, which has returned, did.
func (x *exchange) result(ctx context.Context) Result {
	rec := &x.recorder
	x.returned = true
	if sent, missed := rec.Missed(); missed {
		return x.missedResult(ctx, sent)
	}
	// The status of a stream was sent before it could know how it would end.
	if (rec.Status() == 0 || rec.Flushed() && rec.Status() < 400) && ctx.Err() != nil && holderFrom(ctx).effect() != EffectDone {
		x.silent = rec.Status() == 0
		return Result{Status: http.StatusGatewayTimeout}
	}
	meta, body, kept := rec.Finish()
	res := Result{Status: rec.Status(), Meta: meta, Body: body, NotKept: !kept}
	res.Text = rec.HeaderValue(headerError) // the body of a guard's own error would say nothing new
	code, err := rec.RPCCode()
	code = cmp.Or(code, rec.UnaryConnectCode(x.request.Header))
	res.failedRPC, res.rpcStatus = code != 0, effect.StatusOfCode(code)
	if err != nil && x.route.Transactional {
		h := holderFrom(ctx)
		h.g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: a transaction was rolled back, as its handler may have failed",
			slog.String("id", h.id.String()), slog.Any("error", err))
	}
	if x.route.Transactional && (rec.Lost() || err != nil) {
		// The response is lost or cannot be judged, so the transaction must not commit.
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
		res.Effect = x.defaultEffect(holderFrom(ctx), &res)
	}
	return res
}

// missedResult is the result of a handler whose response the guard did not see. sent
// is the status that the caller has been given, or zero if that is still to come.
func (x *exchange) missedResult(ctx context.Context, sent int) Result {
	h := holderFrom(ctx)
	h.g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: a response cannot be replayed, as the router writes it outside the guard; "+
		"replace echo.WrapMiddleware, or a bare c.Next() in Gin, with the adapter in docs/recipes.md", slog.String("id", h.id.String()))
	x.missed, x.sentAround, x.silent = true, sent != 0, sent == 0
	if x.sentAround {
		return Result{Status: sent, NotKept: true}
	}
	if h.effect() != EffectNone {
		Declare(ctx, EffectUnknown) // even if it is done, there is no result to save
	}
	return Result{Status: http.StatusInternalServerError, Text: "the guard did not see the router's response"}
}

func (x *exchange) defaultEffect(h *holder, res *Result) Effect {
	if x.inner.status == res.Status {
		return x.inner.effect
	}
	in := effect.Middleware
	if x.route.Intent != nil {
		if in |= effect.Intent; x.route.Reconcile != nil {
			in |= effect.IntentWithLookUp
		}
	}
	refusal := x.recorder.HeaderValue(headerError)
	status := res.Status
	if res.failedRPC && status < 500 {
		status = cmp.Or(res.rpcStatus, http.StatusInternalServerError)
	}
	said := Effect(effect.OfResponse(in, status, refusal))
	if said == EffectNone && h.mayHaveActed() && effect.OfResponse(effect.Proxy, status, refusal) != effect.None {
		return EffectDone // no correction can take the key now, and this is no "come back later"
	}
	return said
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
	if !x.returned {
		x.recorder.StepAsideAfterPanic()
	}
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
