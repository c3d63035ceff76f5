package idempotency_test

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// A flushable store loses everything when it is told to. No call is under way then.
type flushable struct {
	idempotency.Store
	remember int
	guards   map[*int]func(context.Context, idempotency.Loss) error
}

func newFlushable(remember int) *flushable {
	return &flushable{memory(), remember, map[*int]func(context.Context, idempotency.Loss) error{}}
}

func (s *flushable) Remember() int { return s.remember }

func (s *flushable) OnLoss(restore func(context.Context, idempotency.Loss) error) func() {
	key := new(int)
	s.guards[key] = restore
	return func() { delete(s.guards, key) }
}

func (s *flushable) flush(t *testing.T, certain bool) {
	s.Store = memory()
	s.tell(t, idempotency.Loss{ID: time.Now().String(), Until: time.Now(), Certain: certain})
}

func (s *flushable) tell(t *testing.T, loss idempotency.Loss) {
	for _, restore := range s.guards {
		require.NoError(t, restore(t.Context(), loss))
	}
}

// byKey ends as its key says.
func byKey(w http.ResponseWriter, r *http.Request) {
	switch key := r.Header.Get("Idempotency-Key"); {
	case strings.HasPrefix(key, "lost"):
		idempotency.Declare(r.Context(), idempotency.EffectUnknown)
	case key == "refused":
		idempotency.Declare(r.Context(), idempotency.EffectNone)
	}
	fmt.Fprint(w, "ran")
}

// makeHistory leaves a key in each state, and returns what its retry must get once the store has lost it.
func makeHistory(t *testing.T, g *idempotency.Guard) map[string]string {
	serve(g.Middleware(idempotency.Route{TTL: time.Minute})(http.HandlerFunc(byKey)), post("/", "expired", ""))
	want := map[string]string{
		"paid": "response_not_kept", "lost": "outcome_unknown", "lost and found": "response_not_kept", "lost and freed": "", "refused": "",
	}
	for key := range want {
		serve(g.Middleware(idempotency.Route{})(http.HandlerFunc(byKey)), post("/", key, ""))
	}
	time.Sleep(time.Hour)
	found, err := g.Lookup(t.Context(), idempotency.RecordID("", "lost and found"))
	require.NoError(t, err)
	require.NoError(t, g.ResolveHappened(t.Context(), found.ID, found.Attempt, paid, "at the bank"))
	freed, err := g.Lookup(t.Context(), idempotency.RecordID("", "lost and freed"))
	require.NoError(t, err)
	_, err = g.ResolveDidNotHappen(t.Context(), freed.ID, freed.Attempt, "not at the bank")
	require.NoError(t, err)
	want["expired"] = ""
	return want
}

func assertRetries(t *testing.T, g *idempotency.Guard, want map[string]string) {
	t.Helper()
	time.Sleep(time.Minute)
	for key, code := range want {
		got := serve(g.Middleware(idempotency.Route{})(http.HandlerFunc(byKey)), post("/", key, ""))
		assert.Equal(t, code, got.header.Get("Idempotency-Error"), key)
		assert.Equal(t, code == "", got.body == "ran" && !got.replayed(), key)
	}
}

func TestAGuardPutsBackWhatItRemembersAndTellsOfTheLossOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log logBook
		store := newFlushable(100)
		a, b := newGuard(t, store, idempotency.Config{Logger: log.logger()}), newGuard(t, store, idempotency.Config{Logger: log.logger()})
		want := makeHistory(t, a)
		for losses := 1; losses <= 2; losses++ {
			store.flush(t, true)
			assert.Equal(t, losses, strings.Count(log.String(), "the store has lost records"))
			time.Sleep(time.Minute)
		}
		var told []string
		for info := range b.List(t.Context(), idempotency.StateUnknown) {
			told = append(told, info.Operation)
		}
		assert.Contains(t, told, "the store lost records written before 2000-01-01T01:01:00Z")
		assertRetries(t, b, want)

		time.Sleep(24 * time.Hour)
		assertRetries(t, b, map[string]string{"paid": "", "lost": "outcome_unknown"})
	})
}

func TestAGuardThatHasRestartedPutsBackWhatItsJournalHas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		journal, err := idempotency.OpenFileJournal(filepath.Join(t.TempDir(), "journal"), idempotency.FileJournalConfig{})
		require.NoError(t, err)
		defer time.Sleep(time.Hour) // for its idle workers to end
		defer journal.Close()
		store := newFlushable(100)
		before := newGuard(t, store, idempotency.Config{Journal: journal})
		store.flush(t, false)
		assert.Empty(t, listed(t, before), "an empty store has lost nothing that anyone knows of")

		want := makeHistory(t, before)
		require.NoError(t, before.Shutdown(t.Context()))
		after := newGuard(t, store, idempotency.Config{Journal: journal})
		store.flush(t, false)
		assertRetries(t, after, want)
		var verdicts []idempotency.Verdict
		for e := range journal.Search(t.Context(), idempotency.Query{}) {
			verdicts = append(verdicts, e.Verdict)
		}
		assert.Contains(t, verdicts, idempotency.VerdictRecordsLost)
	})
}

func TestAnAttemptThatIsRunningTakesItsMarkOver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlushable(100)
		h := newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(2 * time.Second)
			fmt.Fprint(w, "done")
		}))
		first := serveLater(h, pay())
		time.Sleep(time.Second)
		synctest.Wait()
		store.flush(t, true)
		retry := serve(h, pay())
		replays(t, <-first, retry)
	})
}

func TestTheResultOfALostRecordGoesToNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlushable(100)
		g := newGuard(t, store, idempotency.Config{})
		h := g.Middleware(idempotency.Route{Reconcile: func(*http.Request) (*idempotency.Response, error) { return paid, nil }})(http.HandlerFunc(givingUp))
		serve(h, post("/charges", "k", "", "Authorization", "ann"))
		store.flush(t, true)
		time.Sleep(time.Minute)
		refused(t, serve(h, post("/charges", "k", "", "Authorization", "bob")), 500, "outcome_unknown")
		require.NoError(t, g.ResolveHappened(t.Context(), payID, holder(t, g), paid, "at the bank"))
		refused(t, serve(h, post("/charges", "k", "", "Authorization", "bob")), 500, "response_not_kept")
	})
}

func TestALossThatTakesTheMarksOfTheLastIsMendedAsFarBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlushable(100)
		g := newGuard(t, store, idempotency.Config{})
		want := makeHistory(t, g)
		time.Sleep(time.Hour)
		flushed := time.Now()
		store.flush(t, true)
		time.Sleep(time.Second)
		store.Store = memory()
		store.tell(t, idempotency.Loss{ID: "second", From: flushed, Until: time.Now(), Certain: true})
		assertRetries(t, g, want)
	})
}

func TestALossIsToldOnceHoweverOftenItIsRestored(t *testing.T) {
	var log logBook
	store := newFlushable(100)
	newGuard(t, store, idempotency.Config{Logger: log.logger()})
	for range 3 {
		store.tell(t, idempotency.Loss{ID: "only", Until: time.Now(), Certain: true})
	}
	assert.Equal(t, 1, strings.Count(log.String(), "the store has lost records"))
}

func TestTheMarkOfAResumableCallCannotBeFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlushable(100)
		g := newGuard(t, store, idempotency.Config{})
		serve(g.Middleware(idempotency.Route{Resume: time.Hour})(http.HandlerFunc(byKey)), post("/", "lost", ""))
		store.flush(t, true)
		time.Sleep(time.Minute)
		mark, err := g.Lookup(t.Context(), idempotency.RecordID("", "lost"))
		require.NoError(t, err)
		_, err = g.ResolveDidNotHappen(t.Context(), mark.ID, mark.Attempt, "its last step is missing")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
		assert.NoError(t, g.ResolveHappened(t.Context(), mark.ID, mark.Attempt, paid, "finished by hand"))
	})
}

// A lateClaims store confirms its first claim only after it has done something else.
type lateClaims struct {
	*flushable
	meanwhile func()
}

func (s *lateClaims) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	held, claimed, err := s.flushable.Claim(ctx, w)
	if meanwhile := s.meanwhile; meanwhile != nil {
		s.meanwhile = nil
		meanwhile()
	}
	return held, claimed, err
}

func TestAClaimThatIsLostBeforeItIsConfirmedIsSentAgain(t *testing.T) {
	store := &lateClaims{flushable: newFlushable(100)}
	store.meanwhile = func() { store.flush(t, true) }
	var held error
	got := serve(newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, held = store.Get(r.Context(), payID)
		fmt.Fprint(w, "ran")
	})), pay())
	assert.Equal(t, "ran", got.body)
	assert.NoError(t, held)
}

// A lateLosses store has its guards restore only when the next read comes.
type lateLosses struct {
	*flushable
	t      *testing.T
	untold atomic.Bool
}

func (s *lateLosses) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	if s.untold.Swap(false) {
		s.tell(s.t, idempotency.Loss{ID: "late", Until: time.Now(), Certain: true})
	}
	return s.flushable.Get(ctx, id)
}

func TestALossDoesNotHideThatResumedCodeLacksAStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := &lateLosses{flushable: newFlushable(100), t: t}
		g := newGuard(t, store, idempotency.Config{})
		send := func(steps []string, then func(http.ResponseWriter)) answer {
			return serve(g.Middleware(idempotency.Route{Resume: time.Hour})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				for _, name := range steps {
					_, err := idempotency.Step(r.Context(), stepTask{Name: name}, func(context.Context, int) (string, error) { return name, nil })
					assert.NoError(t, err)
				}
				then(w)
			})), pay())
		}
		send([]string{"a", "b"}, func(w http.ResponseWriter) { w.WriteHeader(500) })
		time.Sleep(time.Minute)
		got := send([]string{"a"}, func(http.ResponseWriter) {
			store.Store = memory()
			store.untold.Store(true)
		})
		refused(t, got, 500, "outcome_unknown")
	})
}

func TestARestartThatLostNothingKeepsAResultThatALookUpFound(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		journal, err := idempotency.OpenFileJournal(filepath.Join(t.TempDir(), "journal"), idempotency.FileJournalConfig{})
		require.NoError(t, err)
		defer time.Sleep(time.Hour) // for its idle workers to end
		defer journal.Close()
		store := newFlushable(100)
		route := idempotency.Route{Reconcile: func(*http.Request) (*idempotency.Response, error) { return paid, nil }}
		serve(newGuard(t, store, idempotency.Config{}).Middleware(route)(http.HandlerFunc(givingUp)), pay())
		finder := newGuard(t, store, idempotency.Config{Journal: journal})
		found := serve(finder.Middleware(route)(http.HandlerFunc(givingUp)), pay())
		require.NoError(t, finder.Shutdown(t.Context()))
		time.Sleep(time.Second)
		second := idempotency.Entry{Time: time.Now(), ID: payID, Attempt: idempotency.Owner{1}.String(), Verdict: idempotency.VerdictReconciled, Status: 201}
		require.NoError(t, journal.Append(t.Context(), second), "a retry that looked it up at the same time")

		g := newGuard(t, store, idempotency.Config{Journal: journal})
		store.tell(t, idempotency.Loss{ID: "restart", Until: time.Now()})
		assert.Equal(t, found.body, serve(g.Middleware(route)(http.HandlerFunc(givingUp)), pay()).body)
		assert.Empty(t, listed(t, g))
	})
}

func TestAGuardRemembersItsLatestKeysWithinTheBound(t *testing.T) {
	store := newFlushable(80)
	h := newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(http.HandlerFunc(byKey))
	for i := range 1000 {
		serve(h, post("/", fmt.Sprint(i), ""))
	}
	store.flush(t, true)
	for i := range 1000 {
		if _, err := store.Get(t.Context(), idempotency.RecordID("", fmt.Sprint(i))); i >= 1000-80 {
			assert.NoError(t, err, i)
		} else if i < 1000-90 {
			assert.ErrorIs(t, err, idempotency.ErrNotFound, i)
		}
	}
}
