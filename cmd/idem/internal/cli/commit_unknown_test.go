package cli_test

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/idemclient"
)

// doubtfulStore adds transactions to a store. Its first commit gets no answer, and
// nor does the read with which the guard tries to find out.
type doubtfulStore struct {
	idempotency.Store
	firstLands bool

	tries, commits atomic.Int32
	failRead       atomic.Bool
}

var errNoAnswer = errors.New("the connection broke")

func (s *doubtfulStore) Begin(context.Context) (idempotency.Tx, error) { return s, nil }
func (s *doubtfulStore) Rollback(context.Context) error                { return nil }
func (s *doubtfulStore) Interrupt()                                    {}

func (s *doubtfulStore) Commit(ctx context.Context, w idempotency.Write) error {
	first := s.tries.Add(1) == 1
	if !first || s.firstLands {
		if err := s.Finish(ctx, w); err != nil {
			return err
		}
		s.commits.Add(1)
	}
	if first {
		s.failRead.Store(true)
		return errNoAnswer
	}
	return nil
}

func (s *doubtfulStore) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	if s.failRead.Swap(false) {
		return idempotency.Record{}, errNoAnswer
	}
	return s.Store.Get(ctx, id)
}

func quietGuard(t *testing.T, store idempotency.Store, journal idempotency.Journal) *idempotency.Guard {
	t.Helper()
	g, err := idempotency.New(store, idempotency.Config{Journal: journal, Logger: slog.New(slog.DiscardHandler), StoreTimeout: time.Minute})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, g.Shutdown(context.Background())) })
	return g
}

// doubtfulServer serves a transactional route on the desk's store and journal.
func (d *desk) doubtfulServer(firstLands bool) (*httptest.Server, *doubtfulStore) {
	store := &doubtfulStore{Store: d.backend.Store, firstLands: firstLands}
	once := quietGuard(d.t, store, d.backend.Journal).Middleware(idempotency.Route{Transactional: true, Labels: []string{"invoice"}})
	server := httptest.NewServer(once(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) })))
	d.t.Cleanup(server.Close)
	return server, store
}

// payOnce makes one attempt under the key, and returns idemclient's verdict.
func payOnce(ctx context.Context, server *httptest.Server, key string) error {
	req, err := http.NewRequestWithContext(idemclient.WithKey(ctx, key), http.MethodPost, server.URL+"/pay", strings.NewReader(`{"invoice":"A-7"}`))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := (&http.Client{Transport: &idemclient.Transport{Base: server.Client().Transport, MaxAttempts: 1}}).Do(req)
	if err == nil {
		defer resp.Body.Close()
	}
	return idemclient.Check(resp, err)
}

func TestARetrySettlesACommitInDoubtForTheOperator(t *testing.T) {
	for name, tc := range map[string]struct {
		landed                 bool
		before, counts, writes string
	}{
		"it committed": {true, `"effects_at_least":1,"effects_at_most":1`, "2 attempts, 1 run, 1 replay", "0 unknown outcomes in 1 write"},
		"it did not":   {false, `"effects_at_least":0,"effects_at_most":1`, "2 attempts, 2 runs", "0 unknown outcomes in 2 writes"},
	} {
		for place, journal := range map[string]string{"SQL": "", "file": "file:" + filepath.Join(t.TempDir(), "journal.jsonl")} {
			t.Run(name+"/"+place, func(t *testing.T) {
				d := newDesk(t, "sqlite:"+filepath.Join(t.TempDir(), "idem.db"), journal)
				server, store := d.doubtfulServer(tc.landed)
				err := payOnce(t.Context(), server, "k")
				require.ErrorIs(t, err, idemclient.ErrMayHaveHappened)
				require.ErrorContains(t, err, "commit_unknown")
				assert.Contains(t, strings.Join(strings.Fields(d.text("find", "invoice=A-7", "--json")), ""), tc.before)

				require.NoError(t, payOnce(t.Context(), server, "k"))
				assert.EqualValues(t, 1, store.commits.Load())
				assert.Contains(t, d.text("find", "invoice=A-7"), "No. As far as the journal shows, it was done once.")
				shown := d.text("show", deskID("k"))
				assert.Contains(t, shown, "commit_unknown")
				assert.Contains(t, shown, tc.counts)
				assert.Contains(t, d.text("stats"), tc.writes)

				d.stdin = "invoice\nA-7\n"
				d.idem(0, "audit", "--effects", "-", "--match", "invoice")
				d.stdin = "invoice\nA-7\nA-7\n"
				stdout, _ := d.idem(1, "audit", "--effects", "-", "--match", "invoice")
				assert.Contains(t, stdout, "Effects that no attempt explains: 1")
			})
		}
	}
}

func TestACommitInDoubtBlocksTheDoThatCausedIt(t *testing.T) {
	d := sqliteDesk(t)
	server, store := d.doubtfulServer(true)
	outer := quietGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}), nil)
	for _, key := range []string{"a", "b"} {
		_, _, err := idempotency.Do(t.Context(), outer, idempotency.Task[string, string]{Name: "pay", Key: "A-7"},
			func(ctx context.Context, _ string) (string, error) { return "", payOnce(ctx, server, key) })
		assert.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)
	}
	assert.EqualValues(t, 1, store.commits.Load())
}

// An agent takes a new key each time, so only the proxy's intent stops a repeat.
func TestACommitInDoubtBlocksTheProxysIntent(t *testing.T) {
	server, store := sqliteDesk(t).doubtfulServer(true)
	cfg, err := config.Parse("idem.yaml", []byte("scope: single\nroutes: [{match: POST /pay, intent: {fields: [invoice]}}]"))
	require.NoError(t, err)
	upstream, err := proxy.ParseUpstream(server.URL)
	require.NoError(t, err)
	front := httptest.NewServer(proxy.New(quietGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}), nil),
		proxy.Options{Upstream: upstream, Config: cfg, Logger: slog.New(slog.DiscardHandler)}))
	defer front.Close()

	assert.ErrorContains(t, payOnce(t.Context(), front, "a"), "commit_unknown")
	assert.ErrorContains(t, payOnce(t.Context(), front, "b"), "outcome_unknown")
	assert.EqualValues(t, 1, store.commits.Load())
}
