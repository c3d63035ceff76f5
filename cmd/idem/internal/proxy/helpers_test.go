package proxy_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
)

// A rig is a proxy in front of an upstream that keeps what it is sent.
type rig struct {
	t               *testing.T
	proxy           *proxy.Proxy
	front, upstream *httptest.Server

	mu   sync.Mutex
	seen []*http.Request
}

func newProxy(t testing.TB, upstream, file string, clientTimeout time.Duration) *proxy.Proxy {
	t.Helper()
	cfg, err := config.Parse("idem.yaml", []byte(file))
	require.NoError(t, err)
	up, err := proxy.ParseUpstream(upstream)
	require.NoError(t, err)
	log := slog.New(slog.DiscardHandler)
	g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Logger: log, Wait: time.Minute})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, g.Shutdown(context.Background())) })
	return proxy.New(g, proxy.Options{Upstream: up, Config: cfg, Logger: log, ClientTimeout: clientTimeout})
}

func newRig(t *testing.T, file string, upstream http.HandlerFunc) *rig {
	return newRigAt(t, "http://HOST", file, 0, upstream)
}

// newRigAt takes the upstream's URL, in which HOST stands for its address.
func newRigAt(t *testing.T, url, file string, clientTimeout time.Duration, upstream http.HandlerFunc) *rig {
	t.Helper()
	r := &rig{t: t}
	r.upstream = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		io.Copy(io.Discard, req.Body)
		r.mu.Lock()
		r.seen = append(r.seen, req.Clone(context.Background()))
		r.mu.Unlock()
		upstream(w, req)
	}))
	t.Cleanup(r.upstream.Close)
	r.proxy = newProxy(t, strings.Replace(url, "HOST", r.upstream.Listener.Addr().String(), 1), file, clientTimeout)
	r.front = httptest.NewServer(r.proxy)
	t.Cleanup(r.front.Close)
	return r
}

// sent returns the upstream's requests, or those with the given method.
func (r *rig) sent(method string) (requests []*http.Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, req := range r.seen {
		if method == "" || req.Method == method {
			requests = append(requests, req)
		}
	}
	return requests
}

// caller never re-sends a request or follows a redirect.
var caller = &http.Transport{DisableKeepAlives: true, DisableCompression: true}

func (r *rig) request(line, body string, headers ...string) *http.Request {
	r.t.Helper()
	method, path, _ := strings.Cut(line, " ")
	req, err := http.NewRequestWithContext(r.t.Context(), method, r.front.URL+path, strings.NewReader(body))
	require.NoError(r.t, err)
	for _, h := range headers {
		name, value, _ := strings.Cut(h, ": ")
		req.Header.Add(name, value)
	}
	return req
}

type answer struct {
	*http.Response
	body, code string
	replayed   bool
}

func try(req *http.Request) (answer, error) {
	resp, err := caller.RoundTrip(req)
	if err != nil {
		return answer{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return answer{resp, string(body), resp.Header.Get("Idempotency-Error"), resp.Header.Get("Idempotent-Replayed") == "true"}, err
}

func (r *rig) do(line, body string, headers ...string) answer {
	r.t.Helper()
	a, err := try(r.request(line, body, headers...))
	require.NoError(r.t, err)
	return a
}

// hangUp sends these bytes in place of a response, and closes the connection.
func hangUp(w http.ResponseWriter, raw string) {
	conn, _, _ := http.NewResponseController(w).Hijack()
	io.WriteString(conn, raw)
	conn.Close()
}

func created(w http.ResponseWriter, _ *http.Request) {
	w.WriteHeader(http.StatusCreated)
	io.WriteString(w, `{"id":1}`)
}

const (
	noRoutes = "routes: []"
	key      = "Idempotency-Key: k"
)
