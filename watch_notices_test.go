package idempotency_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// lose leaves n unknown records, each with its key as the label "invoice".
func lose(t *testing.T, g *idempotency.Guard, n int) {
	h := g.Middleware(idempotency.Route{Labels: []string{"invoice"}})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		idempotency.Declare(r.Context(), idempotency.EffectUnknown)
	}))
	for i := range n {
		serve(h, post("/pay", fmt.Sprint(i), fmt.Sprintf(`{"invoice":"%d"}`, i), "Content-Type", "application/json"))
	}
	require.Len(t, listed(t, g, idempotency.StateUnknown), n)
}

// startWatcher runs a watcher on a guard of its own, as another process would.
func (w *workshop) startWatcher(store idempotency.Store, cfg idempotency.WatchConfig) (stop func()) {
	ctx, stop := context.WithCancel(w.t.Context())
	g := newGuard(w.t, store, idempotency.Config{Journal: &w.journal, Logger: w.log.logger()})
	go func() { assert.NoError(w.t, g.Watch(ctx, cfg)) }()
	return stop
}

var findsAll = lookUps{"/": func(context.Context, idempotency.Unsettled) (*idempotency.Response, error) {
	return &idempotency.Response{Status: 201}, nil
}}

func TestWatchersThatStartTogetherTellOnce(t *testing.T) {
	for _, hooks := range []lookUps{nil, findsAll} {
		for _, bursts := range []bool{false, true} {
			inWorkshop(t, func(t *testing.T, w *workshop) {
				lose(t, w.office, 100)
				var messages, notices atomic.Int64
				take := func(_ context.Context, all []idempotency.Unsettled) error {
					time.Sleep(20 * time.Second) // so that a hundred outlast a turn that is not renewed
					messages.Add(1)
					notices.Add(int64(len(all)))
					return nil
				}
				cfg, want := idempotency.WatchConfig{Reconcile: hooks}, 100
				cfg.Notify = func(ctx context.Context, u idempotency.Unsettled) error { return take(ctx, []idempotency.Unsettled{u}) }
				if bursts {
					cfg.NotifyBurst, want = take, 1
				}
				for range 2 {
					for range 3 {
						w.startWatcher(w.store, cfg)
					}
					time.Sleep(10 * time.Minute)
				}
				assert.EqualValues(t, 100, notices.Load())
				assert.EqualValues(t, want, messages.Load())
			})
		}
	}
}

func TestAnotherWatcherTellsWhatOneThatCrashedDidNot(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		lose(t, w.office, 1)
		link := newWire(w.store)
		w.startWatcher(link, idempotency.WatchConfig{Notify: func(context.Context, idempotency.Unsettled) error {
			link.cut.Store(true)
			<-t.Context().Done()
			return errOutage
		}})
		time.Sleep(time.Second)
		in := w.watch(nil)
		time.Sleep(2 * time.Minute)
		assert.Equal(t, "unknown:unknown", in.String())
	})
}

func TestAllWatchersWaitForRetryAfter(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		lose(t, w.office, 1)
		stop := w.startWatcher(w.store, idempotency.WatchConfig{Notify: func(context.Context, idempotency.Unsettled) error {
			return &idempotency.Error{RetryAfter: 10 * time.Minute}
		}})
		time.Sleep(time.Second)
		stop()
		in := w.watch(nil)
		time.Sleep(10*time.Minute - 2*time.Second)
		assert.Empty(t, in.String())
		time.Sleep(2 * time.Minute)
		assert.Equal(t, "unknown:unknown", in.String())
	})
}

func TestAResultIsSavedThoughItsNoticeIsRefusedAndTheNoticeOutlivesTheWatcher(t *testing.T) {
	for _, refusal := range []error{errOutage, &idempotency.Error{RetryAfter: time.Hour}} {
		inWorkshop(t, func(t *testing.T, w *workshop) {
			lose(t, w.office, 2)
			stop := w.startWatcher(w.store, idempotency.WatchConfig{
				Reconcile: findsAll, Notify: func(context.Context, idempotency.Unsettled) error { return refusal },
			})
			time.Sleep(time.Minute + time.Second)
			assert.Empty(t, listed(t, w.office, idempotency.StateUnknown))
			time.Sleep(10 * time.Minute)
			stop()

			in := new(inbox)
			for range 2 {
				w.startWatcher(w.store, idempotency.WatchConfig{Notify: func(ctx context.Context, u idempotency.Unsettled) error {
					assert.Equal(t, map[string]string{"invoice": u.Work.Key}, u.Fields)
					assert.True(t, u.InScope(""))
					return in.notify(ctx, u)
				}})
			}
			time.Sleep(2 * time.Hour)
			assert.Equal(t, "unknown:done unknown:done", in.String())
		})
	}
}

func TestResultsAreSavedWhenTooManyNoticesWait(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		const records = 1500
		lose(t, w.office, records)
		in := w.watch(findsAll)
		in.shut.Store(true)
		time.Sleep(time.Minute + time.Second)
		assert.Empty(t, listed(t, w.office, idempotency.StateUnknown))
		in.shut.Store(false)
		time.Sleep(time.Minute)
		dropped := strings.Count(w.log.String(), "notice is dropped")
		assert.Positive(t, dropped)
		assert.Equal(t, records, dropped+strings.Count(in.String(), "done"))
	})
}

func TestSlowLookUpsDoNotHoldNoticesBack(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		lose(t, w.office, 100)
		in := w.watch(lookUps{"/": func(ctx context.Context, _ idempotency.Unsettled) (*idempotency.Response, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		}})
		time.Sleep(2 * time.Minute)
		assert.NotEmpty(t, in.String())
		time.Sleep(3 * time.Hour)
		assert.Len(t, strings.Fields(in.String()), 100)
	})
}

func TestAFileJournalIsReadOnceForARound(t *testing.T) {
	// Each reading logs the damaged line.
	path, log := filepath.Join(t.TempDir(), "journal.jsonl"), new(logBook)
	require.NoError(t, os.WriteFile(path, []byte("damaged\n"), 0o600))
	journal, err := idempotency.OpenFileJournal(path, idempotency.FileJournalConfig{Logger: log.logger()})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, journal.Close()) })
	g := newGuard(t, memory(), idempotency.Config{Journal: journal, Logger: log.logger()})
	lose(t, g, 20)

	ctx, stop := context.WithCancel(t.Context())
	require.NoError(t, g.Watch(ctx, idempotency.WatchConfig{
		Notify: new(inbox).notify,
		NotifyBurst: func(_ context.Context, all []idempotency.Unsettled) error {
			defer stop()
			assert.Len(t, all, 20)
			for _, u := range all {
				assert.Equal(t, map[string]string{"invoice": u.Work.Key}, u.Fields)
			}
			return nil
		},
	}))
	assert.Equal(t, 1, strings.Count(log.String(), "skipped a damaged line"))
}
