package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
)

func TestTheEndOfAnAttemptThatStartedIsJournaledAfterAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		journal := new(notebook)
		g := newGuard(t, memory(), idempotency.Config{Journal: journal})
		h := g.Middleware(idempotency.Route{})(&backend{then: func(http.ResponseWriter, *http.Request) { journal.broken.Store(true) }})
		assert.Equal(t, http.StatusOK, serve(h, pay()).status)
		refused(t, serve(h, post("/charges", "other", "")), 503, "journal_unavailable")

		time.AfterFunc(2*time.Second, func() { journal.broken.Store(false) })
		require.NoError(t, g.Shutdown(t.Context()))
		assert.Equal(t, "started ran", journal.verdicts())
	})
}

// A narrowStore fails each save past a size.
type narrowStore struct {
	idempotency.Store
	limit atomic.Int64
	err   error
}

func (s *narrowStore) Finish(ctx context.Context, w idempotency.Write) error {
	if int64(len(w.Data)) > s.limit.Load() {
		return s.err
	}
	return s.Store.Finish(ctx, w)
}

func answering(size int) *backend {
	body := make([]byte, size)
	return &backend{then: func(w http.ResponseWriter, _ *http.Request) { w.Write(body) }}
}

func TestOfAResultThatCannotBeKeptItIsKeptThatItRan(t *testing.T) {
	for _, err := range []error{idempotency.ErrStoreFull, context.DeadlineExceeded} {
		synctest.Test(t, func(t *testing.T) {
			store, b := &narrowStore{Store: memory(), err: err}, answering(100_000)
			store.limit.Store(1000)
			g := newGuard(t, store, idempotency.Config{})
			serve(g.Middleware(idempotency.Route{})(b), pay())
			require.NoError(t, g.Shutdown(t.Context()))
			refused(t, serve(newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(b), pay()), 500, "response_not_kept")
			assert.Equal(t, 1, b.count())
		})
	}
}

func TestResultsPastThePendingOnesWaitWithTheirCallers(t *testing.T) {
	for outage, want := range map[time.Duration]int{10 * time.Second: 0, time.Minute: 2} {
		synctest.Test(t, func(t *testing.T) {
			store, b := newWire(idempotency.NewMemoryStore(idempotency.MemoryConfig{MaxBytes: 1 << 30})), answering(100<<20)
			answer := b.then
			b.then = func(w http.ResponseWriter, r *http.Request) {
				time.Sleep(time.Second) // until all have their keys
				store.cut.Store(true)
				answer(w, r)
			}
			g := newGuard(t, store, idempotency.Config{})
			h := g.Middleware(idempotency.Route{MaxResponseBytes: 128 << 20})(b)
			for i := range 4 {
				go h.ServeHTTP(discard{}, post("/charges", strconv.Itoa(i), ""))
			}
			time.Sleep(outage)
			store.cut.Store(false)
			require.NoError(t, g.Shutdown(t.Context()))
			notKept := 0
			for i := range 4 {
				info, err := g.Lookup(t.Context(), idempotency.RecordID("", strconv.Itoa(i)))
				require.NoError(t, err)
				assert.Equal(t, idempotency.StateDone, info.State)
				if info.NotKept {
					notKept++
				}
			}
			assert.Equal(t, want, notKept)
		})
	}
}

type discard http.Header

func (d discard) Header() http.Header       { return http.Header(d) }
func (discard) Write(p []byte) (int, error) { return len(p), nil }
func (discard) WriteHeader(int)             {}

func TestAClaimThatWasNeverSentLeavesNoNote(t *testing.T) {
	for err, notes := range map[error]int{fmt.Errorf("dial: %w", effect.ErrNotSent): 0, errors.New("reset"): 1} {
		store := newWire(memory())
		store.once("Claim", func(func() error) error { return err })
		g := newGuard(t, store, idempotency.Config{})
		refused(t, serve(g.Middleware(idempotency.Route{})(new(backend)), pay()), 503, "store_unavailable")
		require.NoError(t, g.Shutdown(t.Context()))
		assert.Equal(t, notes, store.count("Finish"))
	}
}
