package proxy

import (
	"context"
	"net/http"

	"github.com/idempotency/idempotency"
)

// passer returns the handler of a route in shadow mode, which forwards as for an unguarded write.
func (p *Proxy) passer(rt *route) http.Handler {
	rp := p.reverseProxy(p.transport, p.writeFailed)
	rp.ModifyResponse = func(resp *http.Response) error {
		idempotency.Declare(resp.Request.Context(), rt.effect(resp))
		return p.Upstream.relocate(resp)
	}
	return rp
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
