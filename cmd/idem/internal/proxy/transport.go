package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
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
type Transport struct {
	base *http.Transport

	// unpooled, if it is set, carries the guarded writes, each on a new connection.
	unpooled *http.Transport
}

// NewTransport returns a Transport.
func NewTransport() *Transport {
	// HTTP/2 has retries of its own, which refuseResend does not see.
	protocols := new(http.Protocols)
	protocols.SetHTTP1(true)
	dialer := &net.Dialer{Timeout: connectTimeout}
	return &Transport{base: &http.Transport{
		Proxy:                  refuseResend,
		Protocols:              protocols,
		DialContext:            watchWrites(dialer.DialContext),
		DialTLSContext:         watchWrites((&tls.Dialer{NetDialer: dialer}).DialContext),
		IdleConnTimeout:        idleTimeout,
		MaxIdleConnsPerHost:    maxIdleConnections,
		MaxResponseHeaderBytes: maxResponseHeaderBytes,
		DisableCompression:     true,
	}}
}

func (u *Upstream) newTransport() *Transport {
	t := NewTransport()
	if u.NewConnections {
		// DisableKeepAlives would send "Connection: close", after which a server may
		// mark the end of a body only by closing, and one that is cut off looks whole.
		t.unpooled = t.base.Clone()
		t.unpooled.MaxIdleConnsPerHost = -1
	}
	return t
}

// RoundTrip implements [http.RoundTripper]. Ask [NeverSent] about its error.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	via := t.base
	if t.unpooled != nil {
		if _, guarded := idempotency.IDFromContext(r.Context()); guarded {
			via = t.unpooled
		}
	}
	tr := &trip{Context: r.Context()}
	tr.trace.GotConn = tr.gotConn
	resp, err := via.RoundTrip(r.WithContext(httptrace.WithClientTrace(tr, &tr.trace)))
	if err != nil && tr.wroteNothing() {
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

	// HTTP/1 calls gotConn on the goroutine of RoundTrip, so these need no lock.
	conn         *watchedConn
	writesBefore int64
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
		t.conn = nil
	} else if conn, ok := info.Conn.(*watchedConn); ok {
		t.conn, t.writesBefore = conn, conn.beginRequest()
	}
}

// wroteNothing reports whether no byte of a failed request has left, or ever will.
func (t *trip) wroteNothing() bool {
	return !t.connected.Load() || t.conn != nil && t.conn.stopAt(t.writesBefore)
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
