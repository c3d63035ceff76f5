package idempotency_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

var byAmount = idempotency.Route{Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{Fields: []string{"amount"}}}

func TestVaryNamesHeadersThatMustMatch(t *testing.T) {
	for name, route := range map[string]idempotency.Route{"key": {}, "raw": {Fingerprint: idempotency.RawFingerprint}, "intent": byAmount} {
		t.Run(name, func(t *testing.T) {
			g, b := newGuard(t, memory(), idempotency.Config{}), &backend{}
			before := serve(g.Middleware(route)(b), post("/charges", "old", `{"amount":1}`))
			route.Vary = []string{"stripe-account", "X-HTTP-Method-Override"}
			h := g.Middleware(route)(b)
			replays(t, before, serve(h, post("/charges", "old", `{"amount":1}`)))

			send := func(headers ...string) answer { return serve(h, post("/charges", "k", `{"amount":2}`, headers...)) }
			replays(t, send("Stripe-Account", "a"), send("Stripe-Account", "a", "User-Agent", "other"))
			for _, headers := range [][]string{
				{}, {"Stripe-Account", "b"}, {"Stripe-Account", "a", "Stripe-Account", "b"},
				{"X-HTTP-Method-Override", "a"}, {"Stripe-Account", "a", "X-HTTP-Method-Override", "DELETE"},
			} {
				refused(t, send(headers...), 422, "request_mismatch")
			}
			assert.Equal(t, 2, b.count())
		})
	}
	assert.ErrorContains(t, idempotency.Route{Vary: []string{"a b"}}.Validate(), "Vary")
}

func TestGatewaysLostConnectionIsUnknownUnderAnIntent(t *testing.T) {
	for _, status := range []int{444, 460, 499} {
		h, b := guardedBackend(t, byAmount, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) })
		refused(t, serve(h, pay()), 500, "outcome_unknown")
		refused(t, serve(h, pay()), 500, "outcome_unknown")
		assert.Equal(t, 1, b.count())
	}
}

func TestIgnoredPartOfThePathIsWarnedOfUnlessTheIntentHasAName(t *testing.T) {
	for name, warnings := range map[string]int{"": 1, "pay": 0} {
		var log logBook
		mux := http.NewServeMux()
		mux.Handle("POST /runs/{run}/payments", newGuard(t, memory(), idempotency.Config{Logger: log.logger()}).Middleware(idempotency.Route{
			Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{Name: name, Ignore: []string{"run"}},
		})(&backend{}))
		serve(mux, post("/runs/1/payments", "", `{}`))
		serve(mux, post("/runs/2/payments", "", `{}`))
		assert.Equal(t, warnings, strings.Count(log.String(), "Intent.Name"))
	}
}

func TestTransactionalAndResumeImplyRequired(t *testing.T) {
	for _, route := range []idempotency.Route{{Transactional: true}, {Resume: time.Hour}} {
		b := &backend{}
		h := newGuard(t, txWire{newWire(memory())}, idempotency.Config{}).Middleware(route)(b)
		assert.Equal(t, "key_missing", serve(h, post("/orders", "", "")).header.Get("Idempotency-Error"))
		assert.Zero(t, b.count())
	}
}

// ginWriter has the methods by which the guard knows Gin's writer.
type ginWriter struct{ *httptest.ResponseRecorder }

func (w ginWriter) Status() int   { return w.Code }
func (w ginWriter) Written() bool { return w.Body.Len() > 0 }
func (ginWriter) WriteHeaderNow() {}

func TestATransactionFollowsWhatItsRouterToldTheCaller(t *testing.T) {
	for sent, want := range map[int]struct{ status, commits int }{201: {201, 1}, 402: {402, 0}, 0: {500, 0}} {
		var log logBook
		store, router := txWire{newWire(memory())}, ginWriter{httptest.NewRecorder()}
		once := newGuard(t, store, idempotency.Config{Logger: log.logger()}).Middleware(idempotency.Route{Transactional: true})
		once(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			if sent != 0 {
				http.Error(router, "around the guard", sent)
			}
		})).ServeHTTP(router, pay())
		assert.Equal(t, want.status, router.Code)
		assert.Equal(t, want.commits, store.count("Commit"), sent)
		assert.Contains(t, log.String(), "docs/recipes.md")
	}
}

func TestFailedRPCIsRolledBackAndCanBeFreed(t *testing.T) {
	for status, commits := range map[string]int{"0": 1, "13": 0} {
		var journal notebook
		store := txWire{newWire(memory())}
		g := newGuard(t, store, idempotency.Config{Journal: &journal})
		h := g.Middleware(idempotency.Route{Transactional: true})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/grpc")
			w.Header().Set("Trailer", "Grpc-Status")
			w.WriteHeader(200)
			w.Header().Set("Grpc-Status", status)
		}))
		serve(h, pay())
		retry := serve(h, pay())
		require.True(t, retry.replayed())
		assert.Equal(t, status, retry.trailer.Get("Grpc-Status"))
		assert.Equal(t, commits, store.count("Commit"))
		assert.Equal(t, commits == 0, journal.all()[1].Status == 500)
		_, err := g.ResolveDidNotHappen(context.Background(), payID, holder(t, g), "rolled back")
		assert.Equal(t, commits == 0, err == nil)
	}
}

func TestRPCClientsDeadlineDoesNotReachTheHandler(t *testing.T) {
	h, b := guardedBackend(t, idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
		assert.Equal(t, http.Header{"Idempotency-Key": {"k"}}, r.Header)
	})
	r := post("/charges", "k", "", "Grpc-Timeout", "1m", "Connect-Timeout-Ms", "1")
	serve(h, r)
	assert.Equal(t, 1, b.count())
	assert.Len(t, r.Header, 3)
}
