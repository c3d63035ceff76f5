package idempotency_test

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// A shadowBench is a guard whose store panics if it is used.
type shadowBench struct {
	idempotency.Journal
	g      *idempotency.Guard
	before func() error
	log    bytes.Buffer

	mu      sync.Mutex
	entries []idempotency.Entry
}

func newShadowBench(t *testing.T, keys *idempotency.Keyring) *shadowBench {
	t.Helper()
	b := &shadowBench{before: func() error { return nil }}
	var err error
	b.g, err = idempotency.New(struct{ idempotency.Store }{}, idempotency.Config{
		Journal: b, Keyring: keys, StoreTimeout: time.Minute, Logger: slog.New(slog.NewTextHandler(&b.log, nil)),
	})
	require.NoError(t, err)
	return b
}

func (b *shadowBench) Append(_ context.Context, e idempotency.Entry) error {
	if err := b.before(); err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.entries = append(b.entries, e)
	return nil
}

func (b *shadowBench) last(t *testing.T) idempotency.Entry {
	t.Helper()
	require.NoError(t, b.g.Shutdown(t.Context()))
	require.NotEmpty(t, b.entries)
	return b.entries[len(b.entries)-1]
}

// echo sends a body through a route, and checks that it comes back.
func (b *shadowBench) echo(t *testing.T, route idempotency.Route, key, body string) {
	t.Helper()
	route.Shadow = true
	w := httptest.NewRecorder()
	b.g.Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusCreated)
		_, _ = io.Copy(w, r.Body)
	})).ServeHTTP(w, shadowRequest(key, body))
	require.Equal(t, http.StatusCreated, w.Code)
	require.Equal(t, body, w.Body.String())
	require.Empty(t, w.Header())
}

func shadowRequest(key, body string) *http.Request {
	r := httptest.NewRequest(http.MethodPost, "/pay", strings.NewReader(body))
	if r.Header.Set("Content-Type", "application/json"); key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	return r
}

func TestShadowTellsWhichFieldsDiffer(t *testing.T) {
	b := newShadowBench(t, nil)
	b.echo(t, idempotency.Route{}, "k", `{"invoice":"A","items":[{"n":1},{"n":2}],"at":1}`)
	first := b.last(t)
	b.echo(t, idempotency.Route{}, "k", `{"at":1.0,"items":[{"n":2},{"n":1}],"invoice":"A"}`)
	second := b.last(t)
	assert.Equal(t, idempotency.VerdictShadowed, first.Verdict)
	assert.Equal(t, idempotency.RecordID("", "k"), second.ID)
	assert.Equal(t, "POST /pay", first.Operation)
	assert.Equal(t, "done", first.Shadow.Effect)
	assert.True(t, first.Shadow.Delivered)
	assert.False(t, first.Shadow.Partial)
	assert.NotEqual(t, first.Shadow.Fingerprint, second.Shadow.Fingerprint)
	require.Len(t, first.Shadow.Fields, 3)
	for name, hash := range first.Shadow.Fields {
		assert.Equal(t, name != "items.n", hash == second.Shadow.Fields[name], name)
	}

	keys, err := idempotency.NewKeyring(make([]byte, 32))
	require.NoError(t, err)
	b = newShadowBench(t, keys)
	b.echo(t, idempotency.Route{}, "", `{"invoice":"A"}`)
	keyed := b.last(t)
	assert.Zero(t, keyed.ID)
	assert.Empty(t, keyed.Shadow.Refusal)
	assert.NotEmpty(t, keyed.Shadow.HashKey)
	assert.Len(t, keyed.Shadow.Fields["invoice"], 16)
	assert.NotEqual(t, first.Shadow.Fields["invoice"], keyed.Shadow.Fields["invoice"])
}

func TestNoGuessCanBeCheckedAgainstAShadowedEntry(t *testing.T) {
	byPassword := func(r *http.Request) string {
		r.Header.Set("Authorization", "Basic YW5uOjEyMzQ=")
		return r.Header.Get("Authorization")
	}
	keys, err := idempotency.NewKeyring(make([]byte, 32))
	require.NoError(t, err)
	entry := func(keys *idempotency.Keyring, route idempotency.Route) idempotency.Entry {
		b := newShadowBench(t, keys)
		b.echo(t, route, "k", `{"pin":"1234"}`)
		return b.last(t)
	}
	for name, route := range map[string]idempotency.Route{
		"a derived key":       {Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{}},
		"a password as scope": {Scope: byPassword},
	} {
		first, retry, elsewhere := entry(nil, route), entry(nil, route), entry(keys.OpenOnly(), route)
		assert.Equal(t, first.ID, retry.ID, name)
		assert.Equal(t, first.Shadow, retry.Shadow, name)
		assert.NotEmpty(t, first.Shadow.HashKey, name)
		assert.NotEqual(t, first.ID, elsewhere.ID, name)
		assert.NotEqual(t, first.Shadow.Fingerprint, elsewhere.Shadow.Fingerprint, name)
		assert.NotEqual(t, first.Shadow.Fields, elsewhere.Shadow.Fields, name)
		assert.Equal(t, route.Intent != nil, first.Scope == elsewhere.Scope, name)
	}
}

func TestShadowRefusesNothing(t *testing.T) {
	for _, c := range []struct {
		refusal, key string
		route        idempotency.Route
	}{
		{"key_missing", "", idempotency.Route{Required: true}},
		{"key_invalid", strings.Repeat("k", 5000), idempotency.Route{}},
		{"request_too_large", "k", idempotency.Route{MaxRequestBytes: 3}},
		{"scope_missing", "k", idempotency.Route{Scope: func(*http.Request) string { panic("scope") }}},
		{"intent_invalid", "", idempotency.Route{Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{Fields: []string{"b"}}}},
		{"", "k", idempotency.Route{Fingerprint: func(*http.Request, []byte) (idempotency.Digest, error) { panic("fingerprint") }}},
		{"", "k", idempotency.Route{Effect: func(*idempotency.Response) idempotency.Effect { panic("effect") }}},
	} {
		b := newShadowBench(t, nil)
		b.echo(t, c.route, c.key, `{"a":1}`)
		assert.Equal(t, c.refusal, b.last(t).Shadow.Refusal)
	}
	require.ErrorContains(t, idempotency.Route{Shadow: true, Transactional: true}.Validate(), "Shadow")
	require.ErrorContains(t, idempotency.Route{Shadow: true, Resume: time.Hour}.Validate(), "Shadow")
}

func TestShadowDropsWhatTheJournalDoesNotTake(t *testing.T) {
	b, stall := newShadowBench(t, nil), make(chan struct{})
	b.before = func() error { <-stall; return nil }
	for range 4096 + 5 {
		b.echo(t, idempotency.Route{}, "", "{}")
	}
	close(stall)
	b.last(t)
	assert.Len(t, b.entries, 4096)
	assert.Contains(t, b.log.String(), "dropped=5")

	b.before = func() error { return errors.New("disk full") }
	b.echo(t, idempotency.Route{}, "", "{}")
	b.last(t)
	assert.Contains(t, b.log.String(), "dropped=6")
}

func TestShadowLeavesStreamsTrailersAndCancellationAlone(t *testing.T) {
	b := newShadowBench(t, nil)
	server := httptest.NewServer(b.g.Middleware(idempotency.Route{Shadow: true})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, "first\n")
		w.(http.Flusher).Flush()
		if r.URL.Path == "/wait" {
			<-r.Context().Done()
		}
		w.Header().Set(http.TrailerPrefix+"Sum", "7")
	})))
	defer server.Close()
	post := func(path string) *http.Response {
		r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL+path, http.NoBody)
		require.NoError(t, err)
		resp, err := server.Client().Do(r)
		require.NoError(t, err)
		return resp
	}
	resp := post("/whole")
	_, _ = io.Copy(io.Discard, resp.Body)
	require.NoError(t, resp.Body.Close())
	assert.Equal(t, "7", resp.Trailer.Get("Sum"))
	assert.True(t, b.last(t).Shadow.Delivered)

	resp = post("/wait")
	line, _ := bufio.NewReader(resp.Body).ReadString('\n')
	assert.Equal(t, "first\n", line)
	require.NoError(t, resp.Body.Close())
	server.Close()
	assert.False(t, b.last(t).Shadow.Delivered)
	assert.Equal(t, "unknown", b.last(t).Shadow.Effect)
}

// BenchmarkShadow sends writes one at a time, with a file journal. Its time includes the
// entries that are still waiting at the end, and it reports those that were dropped.
func BenchmarkShadow(b *testing.B) {
	for _, mode := range []string{"bare", "shadow", "guard"} {
		b.Run(mode, func(b *testing.B) {
			j, err := idempotency.OpenFileJournal(filepath.Join(b.TempDir(), "journal"), idempotency.FileJournalConfig{})
			require.NoError(b, err)
			defer j.Close()
			g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
				idempotency.Config{Journal: j, Logger: slog.New(slog.DiscardHandler)})
			require.NoError(b, err)
			h := http.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }))
			if mode != "bare" {
				h = g.Middleware(idempotency.Route{Shadow: mode == "shadow"})(h)
			}
			b.ResetTimer()
			for i := range b.N {
				h.ServeHTTP(httptest.NewRecorder(), shadowRequest(strconv.Itoa(i), `{"invoice":"A-7","amount":1200,"note":"rent"}`))
			}
			require.NoError(b, g.Shutdown(b.Context()))
			b.StopTimer()
			if mode == "shadow" {
				dropped := b.N
				for range j.Search(b.Context(), idempotency.Query{}) {
					dropped--
				}
				b.ReportMetric(float64(dropped), "dropped")
			}
		})
	}
}
