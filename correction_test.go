package idempotency_test

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// overruling returns the confirmation for the result that id has now, and its attempt.
func overruling(t *testing.T, g *idempotency.Guard, id idempotency.ID) (context.Context, string) {
	t.Helper()
	info, err := g.Lookup(t.Context(), id)
	require.NoError(t, err)
	require.True(t, info.Final)
	return idempotency.WithOverrule(t.Context(), info.Time), info.Attempt
}

func TestSuccessIsFreedOnlyWithAConfirmation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var journal notebook
		f := newFleet(t, idempotency.Config{Journal: &journal}, idempotency.Route{}, taking(0))
		first := serve(f.a, pay())
		confirmed, attempt := overruling(t, f.gb, payID)
		_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, attempt, "it was a refusal")
		require.ErrorIs(t, err, idempotency.ErrResultFinal)
		replays(t, first, serve(f.b, pay()))

		_, err = f.gb.ResolveDidNotHappen(confirmed, payID, attempt, "it was a refusal")
		require.NoError(t, err)
		assert.Equal(t, 200, journal.all()[len(journal.all())-1].Status, "the journal has what was overruled")
		assert.False(t, serve(f.b, pay()).replayed())

		_, err = f.gb.ResolveDidNotHappen(confirmed, payID, attempt, "sent twice")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
		assert.True(t, serve(f.b, pay()).replayed())
		assert.Equal(t, 2, f.backend.count())
	})
}

func TestFinalResultIsReplacedOnlyAsItWasSeen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusAccepted) })
		serve(f.a, pay())
		ofAccepted, attempt := overruling(t, f.gb, payID)
		require.ErrorIs(t, f.gb.ResolveHappened(t.Context(), payID, attempt, paid, "it has ended"), idempotency.ErrResultFinal)

		operator := newGuard(t, f.store, idempotency.Config{Observer: spy{func() { assert.True(t, serve(f.b, pay()).replayed()) }}})
		require.NoError(t, operator.ResolveHappened(ofAccepted, payID, attempt, &idempotency.Response{Status: 201, Body: []byte("piad")}, "it has ended"))
		assert.ErrorIs(t, f.gb.ResolveHappened(ofAccepted, payID, attempt, paid, "from an old page"), idempotency.ErrNotResolvable)
		_, err := f.gb.ResolveDidNotHappen(ofAccepted, payID, attempt, "from an old page")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)

		ofMistyped, _ := overruling(t, f.gb, payID)
		require.NoError(t, operator.ResolveHappened(ofMistyped, payID, attempt, paid, "mistyped"))
		replays(t, answer{status: 201, body: "paid"}, serve(f.b, pay()))
		refused(t, serve(f.b, post("/charges", "k", "other")), 422, "request_mismatch")
		assert.Equal(t, 1, f.backend.count())
	})
}

func TestOverruledAnswerGivesWayToItsAttemptsOwnResult(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFleet(t, idempotency.Config{}, idempotency.Route{}, taking(lease))
		f.die(pay())
		time.Sleep(2 * lease)
		require.NoError(t, f.gb.ResolveHappened(t.Context(), payID, holder(t, f.gb), paid, "a guess"))
		confirmed, attempt := overruling(t, f.gb, payID)
		_, err := f.gb.ResolveDidNotHappen(confirmed, payID, attempt, "another guess")
		require.NoError(t, err)

		f.wire.cut.Store(false)
		time.Sleep(time.Second)
		replays(t, answer{status: 200, body: "done"}, serve(f.b, pay()))
		assert.Equal(t, 1, f.backend.count())
	})
}

// shipOrder is a resumable call whose first step is lost whenever it runs.
func shipOrder(t *testing.T, g *idempotency.Guard, charges *int) (int, error) {
	task := idempotency.Task[int, int]{Name: "order", Key: "k", Resume: time.Hour}
	charge, _, err := idempotency.Do(t.Context(), g, task, func(ctx context.Context, _ int) (int, error) {
		return idempotency.Step(ctx, idempotency.Task[int, int]{Name: "charge"}, func(context.Context, int) (int, error) {
			*charges++
			return 0, context.DeadlineExceeded
		})
	})
	return charge, err
}

func TestStepsResultOfTheWrongTypeCanBeReplacedButNeverFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, charges := newGuard(t, memory(), idempotency.Config{}), 0
		_, err := shipOrder(t, g, &charges)
		require.Error(t, err)
		steps, err := g.Steps(t.Context(), payID)
		require.NoError(t, err)
		step := steps[0]
		assert.ErrorContains(t, g.ResolveHappened(t.Context(), step.ID, step.Attempt, &idempotency.Response{Body: []byte("{881")}, "why"), "must be JSON")
		require.NoError(t, g.ResolveHappened(t.Context(), step.ID, step.Attempt, &idempotency.Response{Body: []byte(`"881"`)}, "why"))
		_, err = shipOrder(t, g, &charges)
		require.ErrorIs(t, err, idempotency.ErrRecordUnreadable)

		confirmed, _ := overruling(t, g, step.ID)
		_, err = g.ResolveDidNotHappen(confirmed, step.ID, step.Attempt, "why")
		assert.ErrorContains(t, err, "could repeat")
		require.NoError(t, g.ResolveHappened(confirmed, step.ID, step.Attempt, &idempotency.Response{Body: []byte("881")}, "why"))
		charge, err := shipOrder(t, g, &charges)
		require.NoError(t, err)
		assert.Equal(t, []int{881, 1}, []int{charge, charges})

		confirmed, attempt := overruling(t, g, payID)
		_, err = g.ResolveDidNotHappen(confirmed, payID, attempt, "why")
		assert.ErrorContains(t, err, "could repeat")
	})
}

func TestHappenedTakesBackAReopenedCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, charges := newGuard(t, memory(), idempotency.Config{Journal: &notebook{}}), 0
		_, err := shipOrder(t, g, &charges)
		require.Error(t, err)
		attempt := holder(t, g)
		_, err = g.ResolveDidNotHappen(t.Context(), payID, attempt, "not found")
		require.NoError(t, err)
		require.NoError(t, g.ResolveHappened(t.Context(), payID, attempt, &idempotency.Response{Body: []byte("7")}, "found"))
		got, err := shipOrder(t, g, &charges)
		require.NoError(t, err)
		assert.Equal(t, 7, got)
	})
}

func TestHappenedAfterARetryIsJournaled(t *testing.T) {
	for _, retry := range []string{"succeeded", "is running", "had no effect", "crossed it"} {
		t.Run("the retry "+retry, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var journal notebook
				var f *fleet
				f = newFleet(t, idempotency.Config{Journal: &journal}, idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
					switch {
					case f.backend.count() == 1:
						idempotency.Declare(r.Context(), idempotency.EffectUnknown)
					case retry == "had no effect":
						idempotency.Declare(r.Context(), idempotency.EffectNone)
					case retry == "is running":
						time.Sleep(time.Second)
					}
				})
				serve(f.a, pay())
				first, slow := holder(t, f.gb), newWire(f.store)
				operator := newGuard(t, slow, idempotency.Config{Journal: &journal})
				_, err := operator.ResolveDidNotHappen(t.Context(), payID, first, "not on page one")
				require.NoError(t, err)
				if retry == "crossed it" {
					slow.once("Replace", func(apply func() error) error { serve(f.b, pay()); return apply() })
				} else {
					serveLater(f.b, pay())
					synctest.Wait()
				}

				err = operator.ResolveHappened(idempotency.WithOperator(t.Context(), "lee"), payID, first, paid, "on page two")
				require.ErrorIs(t, err, idempotency.ErrResolvedLate)
				late := journal.all()[len(journal.all())-1]
				assert.Equal(t, []string{"resolved_happened_late", first, "lee", "on page two"}, []string{string(late.Verdict), late.Replaces, late.By, late.Reason})
				assert.NotErrorIs(t, operator.ResolveHappened(t.Context(), payID, "mistyped", paid, "why"), idempotency.ErrResolvedLate)
				assert.NotEqual(t, "paid", serve(f.b, pay()).body, "the retry's record is left alone")
			})
		})
	}
}
