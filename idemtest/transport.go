package idemtest

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"sync"
	"testing/iotest"
)

// Transport returns a transport that serves each request with provider, in the process. Give it to the
// http.Client with which the service calls that provider.
//
// provider calls [World.Effect] or [World.LookUp] with its request's context, and just returns if that fails.
// The client then gets what it would from a real provider: a 500, 502, 503 or 504 in some scenarios, and
// a timeout or a broken connection in others. In one, the call succeeds and the body of its response breaks off.
func (w *World) Transport(provider http.Handler) http.RoundTripper { return transport{w, provider} }

type transport struct {
	world    *World
	provider http.Handler
}

func (t transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if err := t.world.checkBubble(r.URL.Path); err != nil {
		return nil, err
	}
	from := t.world.originOf(r.Context())
	from.process.stopIfDead()
	x, recorder := new(exchange), httptest.NewRecorder()
	served := r.Clone(context.WithValue(r.Context(), exchangeKey{}, x))
	if served.Body == nil {
		served.Body = http.NoBody
	}
	defer served.Body.Close()
	t.provider.ServeHTTP(recorder, served)

	x.mu.Lock()
	defer x.mu.Unlock()
	if status, answers := statusOf[x.mishap]; answers {
		recorder = httptest.NewRecorder()
		http.Error(recorder, http.StatusText(status), status)
	} else if x.err != nil {
		return nil, x.err
	}
	response := recorder.Result()
	response.Request = r
	if body := recorder.Body.Bytes(); x.mishap == brokenBody && len(body) > 0 {
		response.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body[:len(body)/2]), iotest.ErrReader(io.ErrUnexpectedEOF)))
		t.world.noteBrokenBody(from, response.StatusCode)
	}
	return response, nil
}

func (w *World) noteBrokenBody(from origin, status int) {
	var outage bool // which has been noted once for all its look-ups
	w.locked(func() {
		if outage = w.outage; !outage {
			w.failedIn = append(w.failedIn, from.attempt)
		}
	})
	if !outage {
		w.note("the provider answers %d, and the body breaks off", status)
	}
}

// An exchange is one request through a transport, and what went wrong with it.
type exchange struct {
	mu     sync.Mutex
	mishap mishap
	err    error
}

type exchangeKey struct{}

// exchangeOf returns nil for a call that did not come through a transport.
func exchangeOf(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

// fail returns err.
func (x *exchange) fail(m mishap, err error) error {
	if x != nil {
		x.mu.Lock()
		defer x.mu.Unlock()
		x.mishap, x.err = m, err
	}
	return err
}

// isBehindHTTPClient reports whether the caller runs inside an http.Client's RoundTripper.
func isBehindHTTPClient() bool {
	var callers [64]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(0, callers[:])])
	for {
		frame, more := frames.Next()
		if found := frame.Function == "net/http.(*Client).Do"; found || !more {
			return found
		}
	}
}
