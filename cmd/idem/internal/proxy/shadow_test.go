package proxy_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
)

// newShadowRig is a proxy under --shadow, which entries stops.
func newShadowRig(t *testing.T, file string, upstream http.HandlerFunc) (r *rig, entries func() []idempotency.Entry) {
	t.Helper()
	journal, err := idempotency.OpenFileJournal(filepath.Join(t.TempDir(), "journal"), idempotency.FileJournalConfig{})
	require.NoError(t, err)
	g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
		idempotency.Config{Journal: journal, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	r = newRig(t, file, upstream)
	opts := r.proxy.Options
	opts.Config.ShadowAll()
	r.front = httptest.NewServer(proxy.New(g, opts))
	stop := func() {
		r.front.Close()
		require.NoError(t, g.Shutdown(context.Background()))
	}
	t.Cleanup(func() {
		stop()
		require.NoError(t, journal.Close())
	})
	return r, func() (all []idempotency.Entry) {
		stop()
		for e, err := range journal.Search(t.Context(), idempotency.Query{}) {
			require.NoError(t, err)
			all = append(all, e)
		}
		return all
	}
}

func TestInShadowALostAnswerIsABrokenConnection(t *testing.T) {
	r, entries := newShadowRig(t, noRoutes, func(w http.ResponseWriter, _ *http.Request) { hangUp(w, "") })
	for _, line := range []string{"POST /a", "DELETE /a"} {
		_, err := try(r.request(line, "{}"))
		require.ErrorIs(t, err, io.EOF, line)
	}
	assert.Len(t, r.sent(""), 2)
	seen := entries()
	require.Len(t, seen, 1)
	assert.Equal(t, "unknown", seen[0].Shadow.Effect)
	assert.NotEmpty(t, seen[0].Shadow.Fingerprint)
}

func TestInShadowAnswersAreReadAndNothingIsRefused(t *testing.T) {
	const file = "routes: [{match: POST /a, only: {op: pay}, answers: [{where: {ok: false}, effect: none}]}]"
	r, entries := newShadowRig(t, file, func(w http.ResponseWriter, _ *http.Request) { gzipped(w, `{"ok":false}`) })
	assert.Equal(t, http.StatusOK, r.do("POST /a", `{"op":`, "Accept-Encoding: br, gzip").StatusCode)
	assert.Equal(t, "gzip", r.sent("")[0].Header.Get("Accept-Encoding"))
	seen := entries()
	require.Len(t, seen, 1)
	assert.Equal(t, "none", seen[0].Shadow.Effect)
}

func TestNoContentTypeIsMadeUp(t *testing.T) {
	upstream := func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		w.Header()["Content-Type"] = nil
		io.WriteString(w, "<html>")
	}
	shadowing, _ := newShadowRig(t, noRoutes, upstream)
	for _, r := range []*rig{shadowing, newRig(t, noRoutes, upstream)} {
		for _, line := range []string{"GET /a", "PUT /a", "POST /a", "POST /a"} {
			a := r.do(line, "", key)
			assert.Equal(t, "<html>", a.body, line)
			assert.NotContains(t, a.Header, "Content-Type", line)
		}
	}
}
