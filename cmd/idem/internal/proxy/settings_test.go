package proxy_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
)

func newGuard(t testing.TB) *idempotency.Guard {
	g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, g.Shutdown(context.Background())) })
	return g
}

func newProxyOn(t testing.TB, g *idempotency.Guard, upstream, file, name string, newConnections bool) *proxy.Proxy {
	cfg, err := config.Parse("idem.yaml", []byte(file))
	require.NoError(t, err)
	up, err := proxy.ParseUpstream(upstream)
	require.NoError(t, err)
	cfg.ProxyName, up.NewConnections = name, newConnections
	return proxy.New(g, proxy.Options{Upstream: up, Config: cfg, Logger: slog.New(slog.DiscardHandler)})
}

func postKeyed(ctx context.Context, p *proxy.Proxy, key, token string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequestWithContext(ctx, http.MethodPost, "/pay", strings.NewReader("{}")), httptest.NewRecorder()
	r.Header.Set("Idempotency-Key", key)
	r.Header.Set("Authorization", token)
	p.ServeHTTP(w, r)
	return w
}

func TestANameKeepsKeysApartAndCredentialsBound(t *testing.T) {
	for file, otherCaller := range map[string]int{
		noRoutes: 409, "scope: {header: Host}": 409, "routes: [{match: example.com/pay}]": 409,
		"scope: single\nroutes: [{match: /pay, intent: {}}]": 201,
	} {
		r, g := newRig(t, noRoutes, created), newGuard(t)
		for _, name := range []string{"", "a", "b", "example.com", "a", ""} {
			p := newProxyOn(t, g, r.upstream.URL, file, name, false)
			assert.Equal(t, 201, postKeyed(t.Context(), p, "k", "mine").Code, file)
			assert.Equal(t, otherCaller, postKeyed(t.Context(), p, "k", "theirs").Code, file)
		}
		assert.Len(t, r.sent(""), 4, file)
	}
}

func TestWhatWasNeverWrittenIsNotUnknown(t *testing.T) {
	r := newRig(t, noRoutes, created)
	require.Equal(t, 201, postKeyed(t.Context(), r.proxy, "warm", "").Code)
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(c httptrace.GotConnInfo) { c.Conn.Close() }})
	assert.Equal(t, "upstream_unreachable", postKeyed(ctx, r.proxy, "k", "").Header().Get("Idempotency-Error"))
	assert.Equal(t, 201, postKeyed(t.Context(), r.proxy, "k", "").Code)
	assert.Len(t, r.sent(""), 2)
}

func TestNewConnectionsAreNeverReused(t *testing.T) {
	r := newRig(t, noRoutes, created)
	p, addresses := newProxyOn(t, newGuard(t), r.upstream.URL, noRoutes, "", true), map[string]bool{}
	for i := range 3 {
		postKeyed(t.Context(), p, strconv.Itoa(i), "")
		addresses[r.sent("")[i].RemoteAddr] = true
		assert.False(t, r.sent("")[i].Close, "that would allow a body without a length")
	}
	assert.Len(t, addresses, 3)
}

func TestGatewayStatusesKeepTheirMeaningUnderAClass(t *testing.T) {
	for _, route := range []string{"", "effect: {4xx: none}", "effect: {4xx: done}", "intent: {}"} {
		for status, runs := range map[int]int{421: 2, 425: 2, 444: 1, 460: 1, 499: 1} {
			r := newRig(t, "scope: single\nroutes:\n- match: /pay\n  "+route, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) })
			r.do("POST /pay", "{}", key)
			retry, about := r.do("POST /pay", "{}", key), fmt.Sprint(status, route)
			assert.Len(t, r.sent(""), runs, about)
			assert.Equal(t, runs == 1, retry.code == "outcome_unknown", about)
		}
	}
}

func TestHeadersUnderVaryMustMatch(t *testing.T) {
	for _, file := range []string{"vary: [stripe-account]", "routes: [{match: /pay, vary: [Stripe-Account]}]", "vary: [Stripe-Account]\nroutes: [{match: /pay}]"} {
		r := newRig(t, file, created)
		r.do("POST /pay", "{}", key, "Stripe-Account: a")
		assert.True(t, r.do("POST /pay", "{}", key, "Stripe-Account: a").replayed, file)
		assert.Equal(t, "request_mismatch", r.do("POST /pay", "{}", key, "Stripe-Account: b").code, file)
	}
}

func TestEveryKindOfLocationPointsAtTheProxy(t *testing.T) {
	names := []string{"Location", "Content-Location", "Operation-Location", "Resource-Location", "Azure-AsyncOperation"}
	for _, preserve := range []bool{false, true} {
		r := newRigAt(t, "http://HOST/api", fmt.Sprint("preserve_host: ", preserve), 0, func(w http.ResponseWriter, req *http.Request) {
			for _, name := range names {
				w.Header().Set(name, "http://"+req.Host+"/api/jobs/1?v=2")
			}
		})
		for range 2 {
			a := r.do("POST /pay", "{}", key)
			for _, name := range names {
				assert.Equal(t, "/jobs/1?v=2", a.Header.Get(name), name)
			}
		}
		assert.Equal(t, preserve, "http://"+r.sent("")[0].Host == r.front.URL)
	}
}

func TestAPageCanReadReplaysAndTheProxysErrors(t *testing.T) {
	const a, b = "https://a.example", "https://b.example"
	r := newRig(t, "cors: {origins: ["+a+", "+b+"], credentials: true}", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", a)
		w.Header().Set("Access-Control-Expose-Headers", "X-Own")
	})
	preflight := r.do("OPTIONS /pay", "", "Origin: "+b, "Access-Control-Request-Method: POST", "Access-Control-Request-Headers: idempotency-key")
	assert.Equal(t, "idempotency-key", preflight.Header.Get("Access-Control-Allow-Headers"))
	assert.Empty(t, r.sent(""))

	r.do("POST /pay", "{}", key, "Origin: "+a)
	replay, refusal := r.do("POST /pay", "{}", key, "Origin: "+b), r.do("POST /pay", "[]", key, "Origin: "+b)
	require.True(t, replay.replayed)
	assert.Contains(t, replay.Header["Access-Control-Expose-Headers"], "X-Own")
	r.upstream.Close()
	for _, got := range []answer{replay, refusal, r.do("GET /pay", "", "Origin: "+b)} {
		assert.Equal(t, []string{b}, got.Header["Access-Control-Allow-Origin"])
		assert.Equal(t, "true", got.Header.Get("Access-Control-Allow-Credentials"))
		assert.Contains(t, got.Header.Get("Access-Control-Expose-Headers"), "Idempotency-Error, Idempotent-Replayed")
		assert.Contains(t, got.Header["Vary"], "Origin")
	}
	assert.Empty(t, r.do("POST /pay", "[]", key, "Origin: https://other.example").Header["Access-Control-Allow-Origin"])
}
