package compat_test

import (
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v85"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A lossyAPI creates customers, behind a connection that drops the first reply.
type lossyAPI struct {
	addr, url         string // of the server, and for its clients
	requests, effects atomic.Int32
}

func newLossyAPI(t *testing.T, once middleware) *lossyAPI {
	api := newAPI(t, once)
	api.loseFirstReplyFrom(t, api.addr)
	return api
}

func newAPI(t *testing.T, once middleware) *lossyAPI {
	api := new(lossyAPI)
	create := once(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"id":"cus_%d","object":"customer"}`, api.effects.Add(1))
	}))
	server := serve(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		api.requests.Add(1)
		create.ServeHTTP(w, r)
	}))
	api.addr = server.Listener.Addr().String()
	return api
}

func (api *lossyAPI) loseFirstReplyFrom(t *testing.T, addr string) {
	proxy := testenv.NewFaultProxy(t, addr)
	proxy.DropReply("POST")
	api.url = "http://" + proxy.Addr
}

func unguarded(h http.Handler) http.Handler { return h }

func (api *lossyAPI) stripeClient() *stripe.Client {
	backend := stripe.GetBackendWithConfig(stripe.APIBackend, &stripe.BackendConfig{
		URL:               new(api.url),
		HTTPClient:        &http.Client{Transport: &http.Transport{}},
		EnableTelemetry:   new(false),
		MaxNetworkRetries: new(int64(2)),
		LeveledLogger:     &stripe.LeveledLogger{Level: stripe.LevelNull},
	})
	return stripe.NewClient("sk_test_local", stripe.WithBackends(&stripe.Backends{
		API: backend, Connect: backend, Uploads: backend, MeterEvents: backend,
	}))
}

func TestStripeGoRetriesADroppedReplyUnderItsOwnKey(t *testing.T) {
	for name, tc := range map[string]struct {
		once    middleware
		effects int
	}{"guarded": {newGuard(t), 1}, "unguarded": {unguarded, 2}} {
		t.Run(name, func(t *testing.T) {
			api := newLossyAPI(t, tc.once)
			customer, err := api.stripeClient().V1Customers.Create(t.Context(), &stripe.CustomerCreateParams{Name: new("A")})
			require.NoError(t, err)
			assert.Equal(t, fmt.Sprint("cus_", tc.effects), customer.ID)
			assert.EqualValues(t, 2, api.requests.Load())
			assert.EqualValues(t, tc.effects, api.effects.Load())
		})
	}
}

func TestStripeGoReadsARefusalAndDoesNotRetryIt(t *testing.T) {
	api := newLossyAPI(t, newGuard(t))
	client := api.stripeClient()
	params := &stripe.CustomerCreateParams{Name: new("A")}
	params.SetIdempotencyKey("k")
	_, err := client.V1Customers.Create(t.Context(), params)
	require.NoError(t, err)

	params.Name = new("B")
	_, err = client.V1Customers.Create(t.Context(), params)
	var refusal *stripe.Error
	require.ErrorAs(t, err, &refusal)
	assert.Equal(t, stripe.ErrorTypeIdempotency, refusal.Type)
	assert.EqualValues(t, "request_mismatch", refusal.Code)
	assert.EqualValues(t, 3, api.requests.Load())
	assert.EqualValues(t, 1, api.effects.Load())
}

func TestRetryablehttpIsSafeOnlyWithAKey(t *testing.T) {
	for name, effects := range map[string]int{"with a key": 1, "without": 2} {
		t.Run(name, func(t *testing.T) {
			api := newLossyAPI(t, newGuard(t))
			client := retryablehttp.NewClient()
			client.Logger, client.RetryWaitMin = nil, time.Millisecond
			req, err := retryablehttp.NewRequestWithContext(t.Context(), http.MethodPost, api.url, []byte(`{"name":"A"}`))
			require.NoError(t, err)
			if name == "with a key" {
				req.Header.Set("Idempotency-Key", rand.Text())
			}
			resp, err := client.Do(req)
			require.NoError(t, err)
			defer resp.Body.Close()
			body, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.Contains(t, string(body), fmt.Sprint("cus_", effects))
			assert.EqualValues(t, 2, api.requests.Load())
			assert.EqualValues(t, effects, api.effects.Load())
		})
	}
}

// This module requires a newer go-redis than the library does, so that both are tried.
func TestADroppedReplyIsReplayedFromRedis(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		client := redis.NewClient(&redis.Options{Addr: addr})
		defer client.Close()
		api := newLossyAPI(t, guardOn(t, idempotency.NewRedisStore(client, idempotency.RedisConfig{})))
		customer, err := api.stripeClient().V1Customers.Create(t.Context(), &stripe.CustomerCreateParams{Name: new("A")})
		require.NoError(t, err)
		assert.Equal(t, "true", customer.LastResponse.Header.Get("Idempotent-Replayed"))
		assert.EqualValues(t, 1, api.effects.Load())
	})
}
