package compat_test

import (
	"bufio"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

type middleware = func(http.Handler) http.Handler

// A mounting is where the guard and the router's panic recovery stand.
type mounting string

const (
	perRoute       mounting = "per route"
	around         mounting = "around the router"
	aroundRecovery mounting = "around the router and its recovery"
)

// An app is what every router serves at POST /orders/{id}/pay. The query's "do"
// chooses among the behaviours that the tests below expect.
type app struct {
	runs   atomic.Int32
	resume chan struct{} // lets a stream go on past its first line
}

var routers = map[string]func(*app, middleware, mounting) http.Handler{
	"chi": chiRouter, "Gin": ginRouter, "Echo 4": echo4Router, "Echo 5": echo5Router,
}

func newGuard(t *testing.T) middleware {
	return guardOn(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))
}

func guardOn(t *testing.T, store idempotency.Store) middleware {
	guard, err := idempotency.New(store, idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	return guard.Middleware(idempotency.Route{})
}

func serve(t *testing.T, h http.Handler) *httptest.Server {
	server := httptest.NewUnstartedServer(h)
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server.Config.SetKeepAlivesEnabled(false) // or net/http would retry by itself
	server.Start()
	t.Cleanup(server.Close)
	return server
}

func open(server *httptest.Server, path, key string) (*http.Response, error) {
	req, err := http.NewRequest(http.MethodPost, server.URL+path, strings.NewReader(`{"amount":500}`))
	if err != nil {
		return nil, err
	}
	if key != "" {
		req.Header.Set("Idempotency-Key", key)
	}
	return server.Client().Do(req)
}

type reply struct {
	status                     int
	body, contentType, refusal string
	replayed                   bool
}

func post(t *testing.T, server *httptest.Server, path, key string) reply {
	t.Helper()
	resp, err := open(server, path, key)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	h := resp.Header
	return reply{resp.StatusCode, string(body), h.Get("Content-Type"), h.Get("Idempotency-Error"), h.Get("Idempotent-Replayed") == "true"}
}

func eachMounting(t *testing.T, test func(*testing.T, *app, *httptest.Server, mounting)) {
	for name, router := range routers {
		for _, m := range []mounting{perRoute, around, aroundRecovery} {
			t.Run(name+"/"+string(m), func(t *testing.T) {
				a := &app{resume: make(chan struct{})}
				test(t, a, serve(t, router(a, newGuard(t), m)), m)
			})
		}
	}
}

func TestARetryGetsWhatTheFirstCallerGot(t *testing.T) {
	eachMounting(t, func(t *testing.T, a *app, server *httptest.Server, _ mounting) {
		for do, want := range map[string]reply{
			"json":   {status: 201, body: `"order":"42"`},
			"status": {status: 204},
			"error":  {status: 402, body: "declined"},
		} {
			a.runs.Store(0)
			path := "/orders/42/pay?do=" + do
			first := post(t, server, path, do)
			assert.Equal(t, want.status, first.status, do)
			assert.Contains(t, first.body, want.body, do)
			assert.False(t, first.replayed, do)
			assert.Equal(t, first, post(t, server, path, ""), "%s: as without a key", do)

			first.replayed = true
			assert.Equal(t, first, post(t, server, path, do), do)
			assert.EqualValues(t, 2, a.runs.Load(), "%s: once with the key and once without", do)
		}
	})
}

func TestAnotherPathParameterIsAMismatch(t *testing.T) {
	eachMounting(t, func(t *testing.T, a *app, server *httptest.Server, _ mounting) {
		post(t, server, "/orders/42/pay?do=json", "k")
		second := post(t, server, "/orders/43/pay?do=json", "k")
		assert.Equal(t, 422, second.status)
		assert.Equal(t, "request_mismatch", second.refusal)
		assert.EqualValues(t, 1, a.runs.Load())
	})
}

func TestAHandlerCanDeclareThatNothingHappened(t *testing.T) {
	eachMounting(t, func(t *testing.T, a *app, server *httptest.Server, _ mounting) {
		for range 2 {
			assert.Equal(t, 503, post(t, server, "/orders/42/pay?do=nothing", "k").status)
		}
		assert.EqualValues(t, 2, a.runs.Load())
	})
}

func TestAPanicIsNeverRunAgain(t *testing.T) {
	eachMounting(t, func(t *testing.T, a *app, server *httptest.Server, m mounting) {
		const path = "/orders/42/pay?do=panic"
		if m == around {
			_, err := open(server, path, "k")
			assert.Error(t, err, "net/http cuts the connection")
		} else {
			assert.Equal(t, 500, post(t, server, path, "k").status)
		}
		retry := post(t, server, path, "k")
		assert.Equal(t, 500, retry.status)
		if m == aroundRecovery {
			assert.True(t, retry.replayed, "the guard saw no panic, only a 500")
		} else {
			assert.Equal(t, "outcome_unknown", retry.refusal)
		}
		assert.EqualValues(t, 1, a.runs.Load())
	})
}

func TestAStreamIsLiveAndIsReplayedWhole(t *testing.T) {
	eachMounting(t, func(t *testing.T, a *app, server *httptest.Server, _ mounting) {
		const path = "/orders/42/pay?do=stream"
		resp, err := open(server, path, "k")
		require.NoError(t, err)
		defer resp.Body.Close()
		lines := bufio.NewReader(resp.Body)
		first, _ := lines.ReadString('\n')
		close(a.resume)
		rest, _ := io.ReadAll(lines)
		assert.Equal(t, "one\n", first)
		assert.Equal(t, "two\n", string(rest))

		retry := post(t, server, path, "k")
		assert.Equal(t, "one\ntwo\n", retry.body)
		assert.True(t, retry.replayed)
		assert.EqualValues(t, 1, a.runs.Load())
	})
}
