// Package idemclient is the caller's side of a safe write. Its [Transport] gives
// each write one idempotency key and retries under it, and [Check] tells a write
// that failed from one that may have happened.
//
// Retrying is safe only against a server that honours the key. Any other server
// may perform the write once for each attempt.
package idemclient

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"
)

// A Transport is an [http.RoundTripper] that sends each write under one key, and
// retries it. The zero Transport is ready to use. It is safe for concurrent use
// as long as its fields stay unchanged. A negative field fails every write.
//
// The key is the first of these that exists: the one in the request's header,
// the one from [WithKey], the one from DeriveKey, a random UUID. It stays the
// same across the redirects that an [http.Client] follows.
type Transport struct {
	// Base sends each attempt. The default is [http.DefaultTransport]. A write is
	// known not to have been sent only if Base reports to [net/http/httptrace].
	Base http.RoundTripper

	// Methods are the methods that count as writes. The default is POST and PATCH.
	// Other requests go to Base once, as they are.
	Methods []string

	// Header carries the key. The default is Idempotency-Key.
	Header string

	// DeriveKey makes the key of a write that was given none, usually by calling
	// idempotency.IntentKey. The empty key stands for a random one, and after an
	// error nothing is sent. It must not read r.Body, nor change r or body.
	DeriveKey func(r *http.Request, body []byte) (string, error)

	// MaxAttempts counts the first attempt too, and starts afresh at each
	// redirect. The default is 5.
	MaxAttempts int

	// AttemptTimeout bounds each attempt until its response's header has come. The
	// default is no bound but the request's context, which covers all attempts.
	AttemptTimeout time.Duration

	// Backoff is the longest pause after the first attempt, and doubles after each
	// further one up to MaxBackoff. A pause is between half of that and the whole.
	// The defaults are 500 milliseconds and 8 seconds.
	Backoff, MaxBackoff time.Duration

	// MaxRetryAfter is the longest Retry-After that is waited for. A response that
	// asks for more goes to the caller. The default is 1 minute.
	MaxRetryAfter time.Duration

	// MaxBufferBytes bounds a body that must be held in memory, because the request
	// has no GetBody or DeriveKey needs it. A write with a longer one fails unsent.
	// The default is 16 MiB.
	MaxBufferBytes int64
}

// RoundTrip implements [http.RoundTripper]. It returns the response or the error
// of the last attempt. For a write, the error is an [*Error].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	h, redirected := historyOf(req.Response)
	switch {
	case t.isWrite(req.Method):
		// A redirect with no history came by a way that we did not see.
		h.doubt = h.doubt || req.Response != nil && !redirected
		return t.write(req, h)
	case redirected:
		// The client has turned a write into a GET, whose failure does not undo it.
		h.diverted, h.doubt = true, true
		resp, err := t.base().RoundTrip(req)
		if err != nil {
			return nil, h.failure(err)
		}
		return h.attach(resp, req), nil
	}
	return t.base().RoundTrip(req)
}

// CloseIdleConnections passes [http.Client.CloseIdleConnections] on to Base.
func (t *Transport) CloseIdleConnections() {
	if base, ok := t.base().(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (t *Transport) write(original *http.Request, h history) (*http.Response, error) {
	ctx := original.Context()
	req := original.WithContext(ctx)
	if req.Header = original.Header.Clone(); req.Header == nil {
		req.Header = http.Header{}
	}
	err := t.validate()
	if err == nil {
		h.key, err = t.prepare(req, h.key)
	}
	if err = cmp.Or(err, ctx.Err()); err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, h.failure(err)
	}

	for n := 1; ; n++ {
		a := t.send(req)
		h = h.record(a)
		pause, again := t.pause(ctx, a, n)
		switch {
		case !again && a.err != nil:
			return nil, h.failure(a.err)
		case !again:
			return h.attach(a.resp, req), nil
		}
		last := a.discard()
		if err = sleep(ctx, pause); err == nil {
			err = rewind(req)
		}
		if err != nil {
			return nil, h.failure(fmt.Errorf("%w, before a retry of: %w", err, last))
		}
	}
}

func (t *Transport) validate() error {
	if t.MaxAttempts < 0 || t.MaxBufferBytes < 0 || min(t.AttemptTimeout, t.Backoff, t.MaxBackoff, t.MaxRetryAfter) < 0 {
		return errors.New("a Transport's MaxAttempts, MaxBufferBytes and durations must not be negative")
	}
	return nil
}

func (t *Transport) base() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

func (t *Transport) isWrite(method string) bool {
	if len(t.Methods) == 0 {
		return method == http.MethodPost || method == http.MethodPatch
	}
	return slices.Contains(t.Methods, method)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err()
}
