package main

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestARetriedChargeIsMadeOnce(t *testing.T) {
	t.Run("memory", func(t *testing.T) { chargeTwice(t, "") })
	testenv.EachRedis(t, chargeTwice)
}

func chargeTwice(t *testing.T, redisAddr string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	served := make(chan error)
	go func() { served <- serve(ctx, listener, redisAddr) }()

	send := func(method, body string) (*http.Response, string) {
		req, err := http.NewRequest(method, "http://"+listener.Addr().String()+"/charges", strings.NewReader(body))
		require.NoError(t, err)
		req.Header.Set("Idempotency-Key", "order-42")
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		got, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		return resp, string(got)
	}
	invalid, _ := send("POST", `{"amount":500}`)
	assert.Equal(t, 400, invalid.StatusCode)
	created, first := send("POST", `{"amount":500,"currency":"eur"}`)
	assert.Equal(t, 201, created.StatusCode)
	retry, second := send("POST", `{"amount":500,"currency":"eur"}`)
	assert.Equal(t, "true", retry.Header.Get("Idempotent-Replayed"))
	assert.Equal(t, first, second)

	var charges []charge
	_, list := send("GET", "")
	require.NoError(t, json.Unmarshal([]byte(list), &charges))
	assert.Len(t, charges, 1)

	stop()
	assert.NoError(t, <-served)
}
