package idempotency_test

import (
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
)

func journalingGuard(t *testing.T) (*idempotency.Guard, func() []idempotency.Entry) {
	t.Helper()
	j, err := idempotency.OpenFileJournal(filepath.Join(t.TempDir(), "journal.jsonl"), idempotency.FileJournalConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { j.Close() })
	g := newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Journal: j})
	return g, func() []idempotency.Entry { return journaltest.Search(t, j, idempotency.Query{}) }
}

func keyless(body string) *http.Request {
	r := post("/pay", "k", body)
	r.Header.Del("Idempotency-Key")
	return r
}

func readAndCreate(w http.ResponseWriter, r *http.Request) {
	io.Copy(io.Discard, r.Body)
	w.WriteHeader(http.StatusCreated)
}

func TestAWriteWithoutAKeyIsJournaledBeforeItCanAct(t *testing.T) {
	g, entries := journalingGuard(t)
	const body = `{"invoice":"A-7"}`
	var before []idempotency.Entry
	h := g.Middleware(idempotency.Route{Labels: []string{"invoice"}})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		readAndCreate(w, r)
		before = entries()
	}))
	assert.Equal(t, http.StatusCreated, serve(h, keyless(body)).status)
	require.Len(t, before, 1)
	serve(h, post("/pay", "k", body))
	serve(h, keyless(`{"invoice":"A-7","note":1}`))

	all := entries()
	require.Len(t, all, 6)
	assert.Equal(t, []idempotency.Verdict{"started", "ran"}, []idempotency.Verdict{all[0].Verdict, all[1].Verdict})
	assert.Equal(t, all[0].Attempt, all[1].Attempt)
	assert.Zero(t, all[1].ID)
	assert.Equal(t, map[string]string{"invoice": "A-7"}, all[1].Fields)
	assert.Equal(t, all[1].Request, all[3].Request, "the same request, with a key")
	assert.NotEqual(t, all[1].Request, all[5].Request)
}

func TestAWriteWithoutAKeyIsNeverRefusedAndIsJournaledOnce(t *testing.T) {
	g, entries := journalingGuard(t)
	route := idempotency.Route{Labels: []string{"invoice"}, MaxRequestBytes: 100, Scope: func(*http.Request) string { return "" }}
	h := g.Middleware(route)(g.Middleware(route)(http.HandlerFunc(readAndCreate)))
	for i, body := range []string{`{"invoice":"A-7"}`, `{"invoice":`, strings.Repeat("x", 1000)} {
		assert.Equal(t, http.StatusCreated, serve(h, keyless(body)).status)
		assert.Len(t, entries(), 2*i+2)
	}
	serve(g.Middleware(idempotency.Route{})(http.HandlerFunc(readAndCreate)), keyless("{}"))
	assert.Len(t, entries(), 6, "a route without labels")
}

func TestAKeysHashIsJournaledUnlessItsScopeIsASecret(t *testing.T) {
	g, entries := journalingGuard(t)
	h := g.Middleware(idempotency.Route{Scope: func(r *http.Request) string { return r.Header.Get("Scope") }})(http.HandlerFunc(readAndCreate))
	serve(h, post("/pay", "1234", "{}", "Scope", "acme"))
	serve(h, post("/pay", "1234", "{}", "Scope", "a long token", "Authorization", "a long token"))
	all := entries()
	assert.Equal(t, idempotency.KeyHash("1234"), all[0].KeyHash)
	assert.Zero(t, all[2].KeyHash)
}

func TestALongListIsKeptBeyondItsField(t *testing.T) {
	g, entries := journalingGuard(t)
	h := g.Middleware(idempotency.Route{Labels: []string{"invoice"}})(http.HandlerFunc(readAndCreate))
	for _, items := range []int{100, 10_000} {
		serve(h, post("/pay", fmt.Sprint(items), `{"invoice":[`+strings.Repeat(`"A-1",`, items)+`"A-7"]}`))
	}
	all, last := entries(), idempotency.Query{Like: []string{"a-7"}}
	assert.Len(t, all[0].Fields["invoice"], 256)
	assert.True(t, last.Match(all[0]))
	assert.Len(t, all[2].Lists["invoice"], 8<<10)
	assert.False(t, last.Match(all[2]))
}
