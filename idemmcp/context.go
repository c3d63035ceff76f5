package idemmcp

import (
	"context"
	"crypto/rand"
	"net/http"
	"sync"
)

// callHeader carries a random token from the guard to the endpoint that it wraps.
const callHeader = "Idempotency-Call"

// openCalls has the context of each call that is with its endpoint, by that token.
var openCalls sync.Map

// CallContext returns ctx as a part of the guarded call whose HTTP request had this header, so that
// [idempotency.Declare] and [idempotency.DownstreamKey] work with it. A tool of a stateful server
// behind [Guard.Middleware] needs it, since the SDK runs that under its session's context:
//
//	ctx = idemmcp.CallContext(ctx, req.Extra.Header)
//
// It returns ctx itself for a call that is not guarded in this process, or has ended.
func CallContext(ctx context.Context, header http.Header) context.Context {
	call, ok := openCalls.Load(header.Get(callHeader))
	if !ok {
		return ctx
	}
	return withValuesOf{ctx, call.(context.Context)}
}

type withValuesOf struct {
	context.Context
	call context.Context
}

func (c withValuesOf) Value(key any) any {
	if v := c.Context.Value(key); v != nil {
		return v
	}
	return c.call.Value(key)
}

// offerContext lets [CallContext] find r's context, until withdraw is called.
func offerContext(r *http.Request) (withdraw func()) {
	token := rand.Text()
	r.Header.Set(callHeader, token)
	openCalls.Store(token, r.Context())
	return func() { openCalls.Delete(token) }
}
