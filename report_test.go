package idempotency_test

import (
	"context"
	"encoding/json"
	"iter"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// A notebook is a journal in memory that can be made to fail.
type notebook struct {
	broken  atomic.Bool
	mu      sync.Mutex
	entries []idempotency.Entry
}

func (n *notebook) Append(_ context.Context, e idempotency.Entry) error {
	if n.broken.Load() {
		return errOutage
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.entries = append(n.entries, e)
	return nil
}

func (n *notebook) Search(_ context.Context, q idempotency.Query) iter.Seq2[idempotency.Entry, error] {
	return func(yield func(idempotency.Entry, error) bool) {
		for _, e := range n.all() {
			if q.Match(e) && !yield(e, nil) {
				return
			}
		}
	}
}

func (n *notebook) all() []idempotency.Entry {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.entries)
}

func (n *notebook) verdicts() string {
	var list []string
	for _, e := range n.all() {
		list = append(list, string(e.Verdict))
	}
	return strings.Join(list, " ")
}

func TestJournalHasEveryAttemptAndNoSecrets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var journal notebook
		route := idempotency.Route{Required: true, Scope: func(*http.Request) string { return "secret-scope" }}
		f := newFleet(t, idempotency.Config{Journal: &journal, Instance: "web-1"}, route, func(w http.ResponseWriter, r *http.Request) {
			assert.True(t, strings.HasSuffix(journal.verdicts(), "started"))
			if r.URL.Path == "/panic" {
				panic("lost")
			}
			taking(time.Second)(w, r)
		})
		send := func(path, key, body string) { serve(f.a, post(path, key, body, "Authorization", "secret-token")) }
		send("/charges?secret-query", "secret-key", "secret-body")
		send("/charges?secret-query", "secret-key", "secret-body")
		send("/charges", "secret-key", "other")
		send("/"+strings.Repeat("é", 500), "", "")
		assert.Panics(t, func() { send("/panic", "secret-key-2", "") })
		send("/panic", "secret-key-2", "")

		require.Equal(t, "started ran replayed request_mismatch key_missing started unknown outcome_unknown", journal.verdicts())
		entries := journal.all()
		assert.Equal(t, idempotency.Entry{
			Time: entries[0].Time.Add(time.Second), ID: idempotency.RecordID("secret-scope", "secret-key"),
			Attempt: entries[0].Attempt, Scope: entries[0].Scope, Front: "http", Operation: "POST /charges",
			Verdict: idempotency.VerdictRan, Status: 200, Duration: time.Second, Instance: "web-1",
		}, entries[1])
		assert.NotEmpty(t, entries[1].Scope)
		assert.NotEqual(t, entries[1].Attempt, entries[2].Attempt)
		assert.True(t, len(entries[4].Operation) <= 256 && utf8.ValidString(entries[4].Operation))
		text, err := json.Marshal(entries)
		require.NoError(t, err)
		assert.NotContains(t, string(text), "secret")
	})
}

func TestBrokenJournalStopsRunsButNotReplays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var journal notebook
		var log logBook
		f := newFleet(t, idempotency.Config{Journal: &journal, Logger: log.logger()}, idempotency.Route{}, nil)
		journal.broken.Store(true)
		refused(t, serve(f.a, pay()), 503, "journal_unavailable")
		assert.Zero(t, f.backend.count())

		journal.broken.Store(false)
		first := serve(f.b, pay())
		journal.broken.Store(true)
		replays(t, first, serve(f.a, pay()))
		assert.Contains(t, log.String(), "missing from the journal")
	})
}

// A clumsyObserver takes notes and then panics.
type clumsyObserver struct {
	mu    sync.Mutex
	notes []string
}

func (o *clumsyObserver) note(s string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.notes = append(o.notes, s)
	panic("clumsy")
}

func (o *clumsyObserver) Attempt(_ context.Context, e idempotency.Entry) { o.note(string(e.Verdict)) }
func (o *clumsyObserver) PendingSaves(n int)                             { o.note(strings.Repeat("|", n) + "pending") }

func (o *clumsyObserver) StoreCall(_ context.Context, op string, _ time.Duration, err error) {
	if err != nil {
		op += "!"
	}
	o.note(op)
}

func TestObserverSeesAllAndChangesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var o clumsyObserver
		f := newFleet(t, idempotency.Config{Observer: &o}, idempotency.Route{}, nil)
		f.wire.once("Finish", func(func() error) error { return errOutage })
		first := serve(f.a, pay())
		synctest.Wait()
		replays(t, first, serve(f.b, pay()))
		assert.ElementsMatch(t, []string{"claim", "finish!", "|pending", "ran", "finish", "pending", "claim", "replayed"}, o.notes)
	})
}
