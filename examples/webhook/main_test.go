package main

import (
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

const event = `{"type":"invoice.paid"}`

var secret = []byte("a secret of twenty-four bytes")

// delivery is signed now, so each retry has a timestamp and a signature of its own.
func delivery(id, body string) *http.Request {
	r := httptest.NewRequest(http.MethodPost, "/webhook", strings.NewReader(body))
	timestamp := strconv.FormatInt(time.Now().Unix(), 10)
	r.Header.Set("Webhook-Id", id)
	r.Header.Set("Webhook-Timestamp", timestamp)
	r.Header.Set("Webhook-Signature", "v1,b2xk "+sign(secret, id, timestamp, []byte(body)))
	return r
}

type inbox struct {
	handler http.Handler
	down    bool
	handled int
}

func newInbox(t *testing.T) *inbox {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { guard.Shutdown(t.Context()) })
	in := new(inbox)
	in.handler = receiver(guard, secret, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if in.down {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		in.handled++
		logEvent(w, r)
	}))
	return in
}

func (in *inbox) deliver(r *http.Request) int {
	w := httptest.NewRecorder()
	in.handler.ServeHTTP(w, r)
	return w.Code
}

func TestAnEventIsHandledOnceOverDaysOfRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		in := newInbox(t)
		in.down = true
		assert.Equal(t, 503, in.deliver(delivery("evt_1", event)))
		in.down = false
		for range 7 {
			time.Sleep(24 * time.Hour)
			assert.Equal(t, 204, in.deliver(delivery("evt_1", event)))
			assert.Equal(t, 1, in.handled)
		}
		assert.Equal(t, 204, in.deliver(delivery("evt_2", event)))
		assert.Equal(t, 2, in.handled)
	})
}

func TestABadDeliveryNeitherUsesUpTheIDNorGetsTheReplay(t *testing.T) {
	for name, tc := range map[string]struct {
		spoil func(*http.Request)
		want  int
	}{
		"unsigned":     {func(r *http.Request) { r.Header.Del("Webhook-Signature") }, 401},
		"no id":        {func(r *http.Request) { r.Header.Del("Webhook-Id") }, 401},
		"another id":   {func(r *http.Request) { r.Header.Set("Webhook-Id", "evt_2") }, 401},
		"a second id":  {func(r *http.Request) { r.Header.Add("Webhook-Id", "evt_2") }, 400},
		"another body": {func(r *http.Request) { r.Body = delivery("", "{}").Body }, 401},
		"stale":        {func(*http.Request) { time.Sleep(tolerance + time.Second) }, 401},
		"too large":    {func(r *http.Request) { *r = *delivery("evt_1", strings.Repeat(" ", maxEventBytes+1)) }, 413},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				in := newInbox(t)
				for range 2 {
					bad := delivery("evt_1", event)
					tc.spoil(bad)
					assert.Equal(t, tc.want, in.deliver(bad))
					assert.Equal(t, 204, in.deliver(delivery("evt_1", event)))
				}
				assert.Equal(t, 1, in.handled)
			})
		})
	}
}

func TestTheSignatureMatchesOneMadeByOpenSSL(t *testing.T) {
	assert.Equal(t, "v1,dfvFylCyvZSTbDyuDs54l4U8/WnYFPkYhcL2gYmOH7M=", sign(secret, "evt_1", "946684800", []byte(event)))
}

func TestAMissingSecretIsRefused(t *testing.T) {
	assert.ErrorContains(t, serve(t.Context(), "127.0.0.1:0", ""), "WEBHOOK_SECRET")
}
