package proxy

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync/atomic"
	"time"
)

const (
	connectTimeout = 10 * time.Second

	// A write on a connection that the upstream is just closing has an unknown
	// outcome, so we close first. Common servers wait 2 s.
	idleTimeout = time.Second

	maxIdleConnections     = 1024
	maxResponseHeaderBytes = 1 << 20
)

// A Transport sends each request at most once, over connections that it reuses.
// It takes no proxy from the environment and asks for no compression of its own.
// Call RoundTrip directly: an [http.Client] follows redirects.
type Transport struct{ base *http.Transport }

// NewTransport returns a Transport.
func NewTransport() *Transport {
	// HTTP/2 has retries of its own, which refuseResend does not see.
	protocols := new(http.Protocols)
	protocols.SetHTTP1(true)
	return &Transport{&http.Transport{
		Proxy:                  refuseResend,
		Protocols:              protocols,
		DialContext:            (&net.Dialer{Timeout: connectTimeout}).DialContext,
		TLSHandshakeTimeout:    connectTimeout,
		IdleConnTimeout:        idleTimeout,
		MaxIdleConnsPerHost:    maxIdleConnections,
		MaxResponseHeaderBytes: maxResponseHeaderBytes,
		DisableCompression:     true,
	}}
}

// RoundTrip implements [http.RoundTripper]. Ask [NeverSent] about its error.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	tr := &trip{Context: r.Context()}
	tr.trace.GotConn = tr.gotConn
	resp, err := t.base.RoundTrip(r.WithContext(httptrace.WithClientTrace(tr, &tr.trace)))
	if err != nil && !tr.connected.Load() {
		// The error's own type proves nothing: a refused connection can be the second.
		return nil, neverSentError{err}
	}
	return resp, err
}

// CloseIdleConnections closes the connections that are not in use.
func (t *Transport) CloseIdleConnections() { t.base.CloseIdleConnections() }

// NeverSent reports whether err, from a [Transport], proves that no byte of the
// request has left.
func NeverSent(err error) bool {
	_, ok := errors.AsType[neverSentError](err)
	return ok
}

type neverSentError struct{ error }

func (e neverSentError) Unwrap() error { return e.error }

// A trip is the context of one call to RoundTrip.
type trip struct {
	context.Context
	trace     httptrace.ClientTrace
	connected atomic.Bool
}

type tripKey struct{}

func (t *trip) Value(key any) any {
	if key == (tripKey{}) {
		return t
	}
	return t.Context.Value(key)
}

func (t *trip) gotConn(info httptrace.GotConnInfo) {
	if t.connected.Swap(true) {
		_ = info.Conn.Close() // should a release of Go get past refuseResend
	}
}

var errConnectionLost = errors.New("the connection was lost before an answer came")

// refuseResend is called before each of http.Transport's tries. When a reused
// connection dies, that tries again any GET, and any request with a key and no body.
func refuseResend(r *http.Request) (*url.URL, error) {
	if t, ok := r.Context().Value(tripKey{}).(*trip); ok && t.connected.Load() {
		return nil, errConnectionLost
	}
	return nil, nil
}
