package idempotency_test

import (
	"bytes"
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestTheLogHasARoutesPatternAndNotItsPath(t *testing.T) {
	for _, aroundMux := range []bool{false, true} {
		var log bytes.Buffer
		var journal notebook
		g := newGuard(t, memory(), idempotency.Config{Journal: &journal, Logger: slog.New(slog.NewTextHandler(&log, nil))})
		once := g.Middleware(idempotency.Route{})
		lost := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		})
		mux := http.NewServeMux()
		h := http.Handler(mux)
		if aroundMux {
			mux.Handle("/reset/{token}", lost)
			h = once(mux)
		} else {
			mux.Handle("POST /reset/{token}", once(lost))
		}
		for range 2 {
			r := httptest.NewRequest(http.MethodPost, "/reset/hunter2", nil)
			r.Header.Set("Idempotency-Key", "k")
			h.ServeHTTP(httptest.NewRecorder(), r)
		}
		ctx, stop := context.WithCancel(t.Context())
		require.NoError(t, g.Watch(ctx, idempotency.WatchConfig{Notify: func(context.Context, idempotency.Unsettled) error { stop(); return nil }}))

		assert.Contains(t, log.String(), `operation="POST /reset/{token}"`)
		assert.Contains(t, log.String(), "a record is unsettled")
		assert.NotContains(t, log.String(), "hunter2")
		assert.Equal(t, "POST /reset/hunter2", journal.all()[0].Operation)
	}
}
