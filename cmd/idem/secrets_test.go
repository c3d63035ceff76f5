//go:build unix

package main_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestABackgroundLookUpHasTheHeadersThatLabelsName(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodPost:
			panic(http.ErrAbortHandler)
		case r.URL.Path == "/paid/t1/hunter2" && r.Header.Get("X-Task") == "t1":
			fmt.Fprint(w, "paid")
		default:
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(upstream.Close)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(`
scope: single
routes:
  - match: POST /pay/{token}
    intent: {fields: [token], headers: [x-task]}
    labels: [X-TASK]
    reconcile: {get: "/paid/{x-task}/{token}", found: ., absent: 404, background: true}
`), 0o600))
	chat, next := newChat(t)
	idem := testenv.StartIdem(t, dir, "proxy", "--upstream", upstream.URL, "--config", "idem.yaml", "--notify", chat, "--watch", "100ms")
	assert.Contains(t, callProxy("POST", idem.URL+"/pay/hunter2", "{}", "X-Task: t1", "Content-Type: application/json"), "unknown")
	assert.Equal(t, "happened", next().Finding)
	assert.Contains(t, idem.Log(), "POST /pay/{token}")
	assert.NotContains(t, idem.Log(), "hunter2")
}

func TestShadowModeServesWithoutItsDatabase(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "paid") }))
	t.Cleanup(upstream.Close)
	down := httptest.NewServer(http.NotFoundHandler()) // it does not speak PostgreSQL
	t.Cleanup(down.Close)
	dir := t.TempDir()
	env := []string{"XDG_STATE_HOME=" + dir, "IDEM_STORE=postgres://idem:hunter2@" + down.Listener.Addr().String() + "/idem"}
	idem := testenv.StartIdemWithEnv(t, dir, env, "proxy", "--shadow", "--upstream", upstream.URL, "--admin", "127.0.0.1:0")
	assert.Contains(t, callProxy("POST", idem.URL, "{}"), "paid")
	assert.Contains(t, callProxy("GET", idem.AdminURL+"/readyz", ""), "ok")
	assert.NotContains(t, idem.Log(), "hunter2")
}
