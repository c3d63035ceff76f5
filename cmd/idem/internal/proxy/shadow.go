package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httputil"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/httpio/recorder"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/httpio/tee"
)

// passer returns the handler of writes that are journaled but not guarded, as in shadow mode.
func (p *Proxy) passer(rt *route) http.Handler {
	rp := p.reverseProxy(p.transport, p.writeFailed)
	rp.Rewrite = func(pr *httputil.ProxyRequest) {
		p.Upstream.Rewrite(pr)
		if accept := recorder.HeaderForHandler(pr.Out.Header)["Accept-Encoding"]; accept != nil && len(rt.Answers) > 0 {
			pr.Out.Header["Accept-Encoding"] = accept // only what the rules can read
		}
	}
	rp.ModifyResponse = func(resp *http.Response) error {
		idempotency.Declare(resp.Request.Context(), rt.effect(resp, nil))
		if rt.Answers.NeedBody(resp.StatusCode) && resp.Body != http.NoBody && resp.StatusCode >= http.StatusOK && !isStream(resp) {
			resp.Body = &judgedBody{ReadCloser: resp.Body, route: rt, resp: resp, seen: tee.Copy{Limit: rt.MaxResponseBytes}}
		}
		return p.Upstream.relocate(resp)
	}
	return rp
}

// A judgedBody goes to the caller as it comes, and meets the route's answers at its end.
type judgedBody struct {
	io.ReadCloser
	route *route
	resp  *http.Response
	seen  tee.Copy
	ended bool
}

func (b *judgedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	_, _ = b.seen.Write(p[:n]) // it never fails
	b.ended = errors.Is(err, io.EOF)
	return n, err
}

func (b *judgedBody) Close() error {
	defer b.seen.Free()
	if data, _, kept := b.seen.Bytes(); kept && b.ended {
		body := spool.Park(bytes.Clone(data))
		defer body.Free()
		idempotency.Declare(b.resp.Request.Context(), b.route.effect(b.resp, body))
	}
	b.ended = false
	return b.ReadCloser.Close()
}

type answerLostKey struct{}

// serveInShadow breaks the caller's connection if the upstream's broke. Our own error
// would tell SDKs not to retry, which changes what they do and hides their duplicates.
// It breaks it only after h has returned, so that the write's entry is complete.
func serveInShadow(h http.Handler, w http.ResponseWriter, r *http.Request) {
	var lost bool
	h.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), answerLostKey{}, &lost)))
	if lost {
		panic(http.ErrAbortHandler)
	}
}

// loseInShadow reports whether the request is under serveInShadow, and tells that of the loss.
func loseInShadow(ctx context.Context) bool {
	lost, ok := ctx.Value(answerLostKey{}).(*bool)
	if ok {
		*lost = true
	}
	return ok
}
