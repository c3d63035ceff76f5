package idempotency_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

type lookUps = map[string]func(context.Context, idempotency.Unsettled) (*idempotency.Response, error)

// An inbox takes notices, unless it is shut.
type inbox struct {
	shut    atomic.Bool
	mu      sync.Mutex
	notices []string
}

func (in *inbox) notify(_ context.Context, u idempotency.Unsettled) error {
	if in.shut.Load() {
		panic("the inbox is shut")
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.notices = append(in.notices, fmt.Sprint(u.State, ":", u.Finding))
	return nil
}

func (in *inbox) String() string {
	in.mu.Lock()
	defer in.mu.Unlock()
	return strings.Join(in.notices, " ")
}

func (w *workshop) watch(hooks lookUps) *inbox {
	in := new(inbox)
	go func() {
		assert.NoError(w.t, w.office.Watch(w.t.Context(), idempotency.WatchConfig{Reconcile: hooks, Notify: in.notify}))
	}()
	return in
}

func invoice(number string) *http.Request {
	return post("/accounts/7/pay", "k", `{"invoice":"`+number+`"}`, "Content-Type", "application/json")
}

func TestTheWatcherTellsOfAResultBeforeItSavesIt(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.route = idempotency.Route{Labels: []string{"invoice"}, Scope: func(*http.Request) string { return "acme" }}
		var downstream string
		w.start(invoice("A-7"), func(s *server) {
			downstream, _ = idempotency.DownstreamKey(s.ctx, "pay")
			s.freeze()
		})
		in := w.watch(lookUps{"POST /accounts/{id}/pay": func(ctx context.Context, u idempotency.Unsettled) (*idempotency.Response, error) {
			key, _ := idempotency.DownstreamKey(ctx, "pay")
			assert.Equal(t, downstream, key)
			assert.Equal(t, []bool{true, false}, []bool{u.InScope("acme"), u.InScope("")})
			assert.Equal(t, idempotency.Work{Scope: "acme", Key: "k"}, u.Work)
			return &idempotency.Response{Status: 201, Body: []byte(u.Fields["invoice"])}, nil
		}})
		in.shut.Store(true)
		time.Sleep(time.Minute + time.Second)
		assert.Len(t, listed(t, w.office, idempotency.StateUnknown), 1)

		in.shut.Store(false)
		time.Sleep(10 * time.Minute)
		assert.Equal(t, "unknown:done", in.String())
		replays(t, answer{status: 201, body: "A-7"}, <-w.start(invoice("A-7"), running()).ended)
		assert.Equal(t, "started reconciled replayed", w.journal.verdicts())
		assert.Equal(t, w.journal.all()[0].Scope, w.journal.all()[1].Scope)
		assert.Equal(t, 1, strings.Count(w.log.String(), "a record is unsettled"))
	})
}

func TestTheWatcherNeverFreesAKey(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.route.Resume = 0
		w.start(pay(), freezingAfter())
		in := w.watch(lookUps{"POST /charges": func(context.Context, idempotency.Unsettled) (*idempotency.Response, error) {
			return nil, idempotency.ErrDidNotHappen
		}})
		time.Sleep(5*time.Minute + time.Second)
		assert.Empty(t, in.String(), "it may still land")
		time.Sleep(time.Hour)
		assert.Equal(t, "unknown:none", in.String())
		refused(t, w.send(running()), 500, "outcome_unknown")
	})
}

func TestALookUpIsNotAskedOnPartOfTheFields(t *testing.T) {
	for _, number := range []string{strings.Repeat("7", 300), "no entry"} {
		inWorkshop(t, func(t *testing.T, w *workshop) {
			w.route = idempotency.Route{Labels: []string{"invoice"}}
			w.start(invoice(number), freezingAfter())
			if number == "no entry" {
				w.journal.entries = nil
			}
			in := w.watch(lookUps{"/": func(context.Context, idempotency.Unsettled) (*idempotency.Response, error) {
				return nil, idempotency.ErrDidNotHappen
			}})
			time.Sleep(time.Hour)
			assert.Equal(t, "unknown:unknown", in.String())
		})
	}
}

func TestALookUpThatFailsIsAskedAgainMoreAndMoreRarely(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.start(pay(), func(s *server) { _ = s.step(stepTask{Name: "mail"}, s.freezeInside) })
		var asked atomic.Int64
		in := w.watch(lookUps{"mail": func(context.Context, idempotency.Unsettled) (*idempotency.Response, error) {
			if asked.Add(1) < 5 {
				return nil, errOutage
			}
			return &idempotency.Response{Body: []byte(`"found"`)}, nil
		}})
		time.Sleep(15*time.Minute + time.Second)
		assert.EqualValues(t, 4, asked.Load())
		time.Sleep(time.Minute)
		assert.Equal(t, "unknown:unknown interrupted:unknown unknown:done", in.String())
		assert.Equal(t, "foundb", w.send(running("mail", "b")).body)
	})
}

func TestACallThatNobodyComesBackForIsToldOfAndAgainWhenItTurnsUnknown(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		w.start(pay(), freezingAfter("a"))
		in := w.watch(nil)
		time.Sleep(5 * time.Minute)
		assert.Empty(t, in.String())
		time.Sleep(2 * window)
		assert.Equal(t, "interrupted:unknown unknown:unknown", in.String())
	})
}

type gauges struct {
	idempotency.Observer
	count  atomic.Int64
	oldest atomic.Int64
}

func (*gauges) StoreCall(context.Context, string, time.Duration, error) {}

func (g *gauges) Unsettled(count int, oldest time.Duration) {
	g.count.Store(int64(count))
	g.oldest.Store(int64(oldest))
}

// A slowList takes a millisecond for each of its pages, which are endless.
type slowList struct {
	idempotency.Store
	pages atomic.Int64
}

func (s *slowList) ListUnfinished(context.Context, string, int) ([]idempotency.Record, string, error) {
	s.pages.Add(1)
	time.Sleep(time.Millisecond)
	return nil, "more", nil
}

func TestTheWatcherTakesOnePercentOfAStoresTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := new(slowList)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second-time.Millisecond)
		defer cancel()
		require.NoError(t, newGuard(t, store, idempotency.Config{}).Watch(ctx, idempotency.WatchConfig{}))
		assert.EqualValues(t, 100, store.pages.Load())
	})
}

func TestUnreadableRecordsAreToldOfAndCounted(t *testing.T) {
	inWorkshop(t, func(t *testing.T, w *workshop) {
		_, _, err := w.store.Claim(t.Context(), idempotency.Write{ID: payID, Owner: idempotency.Owner{1}, Data: []byte{9}, TTL: 2 * time.Hour})
		require.NoError(t, err)
		seen := new(gauges)
		w.office = newGuard(t, w.store, idempotency.Config{Observer: seen})
		in := w.watch(nil)
		time.Sleep(time.Minute)
		later := w.watch(nil)
		time.Sleep(59*time.Minute + time.Second)
		assert.Equal(t, "unreadable:unknown", in.String()+later.String())
		assert.Equal(t, []int64{1, int64(time.Hour)}, []int64{seen.count.Load(), seen.oldest.Load()})
		time.Sleep(2 * time.Hour)
		assert.Zero(t, seen.count.Load())
	})
}

func TestWatchRefusesAMistake(t *testing.T) {
	hook := func(context.Context, idempotency.Unsettled) (*idempotency.Response, error) { return nil, errOutage }
	for want, cfg := range map[string]idempotency.WatchConfig{
		"Every": {Every: -1}, "nil function": {Reconcile: lookUps{"pay": nil}}, "bad wildcard": {Reconcile: lookUps{"POST /{": hook}},
		"needs Notify": {NotifyBurst: func(context.Context, []idempotency.Unsettled) error { return nil }},
	} {
		assert.ErrorContains(t, newGuard(t, memory(), idempotency.Config{}).Watch(t.Context(), cfg), want)
	}
}
