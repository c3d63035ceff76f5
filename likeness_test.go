package idempotency_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func invoiceNamed(json string) *http.Request { return post("/pay", "", `{"invoice":`+json+`}`) }

func TestAnotherSpellingOfAStandingIntentDoesNotRun(t *testing.T) {
	for _, in := range []*idempotency.Intent{{Fields: []string{"invoice"}}, {}} {
		for _, in.Exact = range []bool{false, true} {
			h, b := guardedBackend(t, idempotency.Route{Scope: idempotency.SingleCaller, Intent: in}, nil)
			first := serve(h, invoiceNamed(`"A-7"`))
			for _, spelling := range []string{`"a-7"`, `"A-7 "`, `["A-7"]`} {
				if got := serve(h, invoiceNamed(spelling)); in.Exact {
					assert.Equal(t, 201, got.status)
				} else {
					assert.Contains(t, refused(t, got, 422, "request_mismatch").Detail, `spell "invoice"`)
				}
			}
			replays(t, first, serve(h, invoiceNamed(`"A-7"`)))
			assert.Equal(t, !in.Exact, b.count() == 1)
		}
	}
}

func TestOfSpellingsThatArriveTogetherOneRuns(t *testing.T) {
	for range 50 {
		h, b := guardedBackend(t, byInvoice, nil)
		var wg sync.WaitGroup
		for i := range 8 {
			wg.Go(func() { serve(h, invoiceNamed(`"A-7`+strings.Repeat(" ", i)+`"`)) })
		}
		wg.Wait()
		require.Equal(t, 1, b.count())
	}
}

func TestASpellingIsHeldOnlyWhileTheOthersRecordStands(t *testing.T) {
	for effect, heldFor := range map[idempotency.Effect]time.Duration{
		idempotency.EffectNone: 0, idempotency.EffectDone: 24 * time.Hour, idempotency.EffectUnknown: 30 * 24 * time.Hour,
	} {
		synctest.Test(t, func(t *testing.T) {
			h, b := guardedBackend(t, byInvoice, func(_ http.ResponseWriter, r *http.Request) { idempotency.Declare(r.Context(), effect) })
			for round := range 3 { // each spelling's record is then the one that stands
				serve(h, invoiceNamed(fmt.Sprintf(`"A-7%*s"`, round, "")))
				require.Equal(t, round+1, b.count())
				if heldFor > 0 {
					time.Sleep(heldFor - time.Second)
					refused(t, serve(h, invoiceNamed(`"a-7"`)), 422, "request_mismatch")
				}
				time.Sleep(2 * time.Second)
			}
		})
	}
}

func TestLikenessCostsAFirstRunOneWriteAndAnOwnKeyNothing(t *testing.T) {
	calls := func(task idempotency.Task[string, int]) int {
		store := newWire(memory())
		g := newGuard(t, store, idempotency.Config{})
		task.Name, task.Scope, task.Params = "pay", "acme", "A-7"
		for range 2 {
			_, _, err := idempotency.Do(t.Context(), g, task, func(context.Context, string) (int, error) { return 1, nil })
			require.NoError(t, err)
		}
		return store.count("Claim") + store.count("Get") + store.count("Finish") + store.count("Replace")
	}
	own := calls(idempotency.Task[string, int]{Key: "k"})
	assert.Equal(t, own, calls(idempotency.Task[string, int]{Intent: &idempotency.Intent{Exact: true}}))
	assert.Equal(t, own+1, calls(idempotency.Task[string, int]{Intent: &idempotency.Intent{}}))
}

// runAlike runs a call of one group, whose Judge holds it back only for the note that it names.
func runAlike(ctx context.Context, g *idempotency.Guard, key, heldBy string, effect idempotency.Effect) error {
	judge := func(_ context.Context, earlier []idempotency.NearCall) *idempotency.Error {
		for _, call := range earlier {
			if string(call.Note) == heldBy {
				return idempotency.NewError(idempotency.ErrRequestMismatch, call.ID, "It is a near repeat.")
			}
		}
		return nil
	}
	call := idempotency.Call{Front: "test", Key: key, Likeness: &idempotency.Likeness{Note: []byte(key), Judge: judge}}
	_, err := g.Run(ctx, call, func(context.Context) idempotency.Result { return idempotency.Result{Status: 200, Effect: effect} })
	return err
}

func TestAFullGroupForgetsOnlyOldResults(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	run := func(key, heldBy string, effect idempotency.Effect) error {
		return runAlike(t.Context(), g, key, heldBy, effect)
	}
	for i := range 40 {
		require.NoError(t, run(fmt.Sprint("unknown", i), "", idempotency.EffectUnknown))
	}
	for i := range 40 {
		require.NoError(t, run(fmt.Sprint("done", i), "", idempotency.EffectDone))
	}
	require.ErrorIs(t, run("again", "unknown0", idempotency.EffectNone), idempotency.ErrRequestMismatch)
	require.ErrorIs(t, run("again", "done8", idempotency.EffectNone), idempotency.ErrRequestMismatch)
	require.NoError(t, run("again", "done7", idempotency.EffectNone))

	for i := 40; i < 256-31; i++ {
		require.NoError(t, run(fmt.Sprint("unknown", i), "", idempotency.EffectUnknown))
	}
	require.ErrorIs(t, run("one too many", "", idempotency.EffectDone), idempotency.ErrStoreUnavailable)
	require.ErrorIs(t, run("again", "unknown0", idempotency.EffectNone), idempotency.ErrRequestMismatch)

	info, err := g.Lookup(t.Context(), idempotency.RecordID("", "unknown1"))
	require.NoError(t, err)
	_, err = g.ResolveDidNotHappen(t.Context(), info.ID, info.Attempt, "not in the ledger")
	require.NoError(t, err)
	require.NoError(t, run("one too many", "", idempotency.EffectDone))
}

func TestAFreedCallHoldsOthersBackOnceItIsFoundToHaveHappened(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	require.NoError(t, runAlike(t.Context(), g, "first", "", idempotency.EffectUnknown))
	info, err := g.Lookup(t.Context(), idempotency.RecordID("", "first"))
	require.NoError(t, err)
	_, err = g.ResolveDidNotHappen(t.Context(), info.ID, info.Attempt, "not in the ledger")
	require.NoError(t, err)
	require.NoError(t, runAlike(t.Context(), g, "second", "first", idempotency.EffectNone))

	require.NoError(t, g.ResolveHappened(t.Context(), info.ID, info.Attempt, &idempotency.Response{Status: 200}, "in the ledger after all"))
	require.ErrorIs(t, runAlike(t.Context(), g, "third", "first", idempotency.EffectDone), idempotency.ErrRequestMismatch)
}

func TestACallThatWasLostBeforeItJoinedDoesNotResumeBesideAnotherSpelling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, runs := memory(), 0
		pay := func(s idempotency.Store, invoice string) error {
			task := idempotency.Task[string, int]{Name: "pay", Scope: "acme", Params: invoice, Intent: &idempotency.Intent{}, Resume: time.Hour}
			_, _, err := idempotency.Do(t.Context(), newGuard(t, s, idempotency.Config{}), task, func(context.Context, string) (int, error) {
				runs++
				return runs, nil
			})
			return err
		}
		require.Error(t, pay(diesAfterClaim{store}, "A-7"))
		require.NoError(t, pay(store, "a-7"))
		time.Sleep(time.Minute)
		require.ErrorIs(t, pay(store, "A-7"), idempotency.ErrRequestMismatch)
		assert.Equal(t, 1, runs)
	})
}

// diesAfterClaim leaves in a store what a process does that dies after its claim.
type diesAfterClaim struct{ idempotency.Store }

func (diesAfterClaim) Finish(context.Context, idempotency.Write) error { return errOutage }

func (diesAfterClaim) Release(context.Context, idempotency.ID, idempotency.Owner) error { return nil }
