package idempotency_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func listed(t *testing.T, g *idempotency.Guard, states ...idempotency.State) (ids []idempotency.ID) {
	t.Helper()
	for info, err := range g.List(t.Context(), states...) {
		require.NoError(t, err)
		ids = append(ids, info.ID)
	}
	return ids
}

// holder returns the attempt that holds payID.
func holder(t *testing.T, g *idempotency.Guard) string {
	t.Helper()
	info, err := g.Lookup(t.Context(), payID)
	require.NoError(t, err)
	return info.Attempt
}

func TestOperatorResolvesAnOutcomeAsHappened(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var journal notebook
		f := lostOnce(t, idempotency.Config{Journal: &journal, TTL: time.Hour}, nil)
		operator := newGuard(t, f.store, idempotency.Config{Journal: &journal})
		time.Sleep(time.Minute)
		info, err := operator.Lookup(t.Context(), payID)
		require.NoError(t, err)
		assert.Equal(t, idempotency.RecordInfo{
			ID: payID, State: idempotency.StateUnknown, Front: "http", Operation: "POST /charges",
			Time: time.UnixMilli(time.Now().Add(-time.Minute).UnixMilli()), SettlesIn: horizon - time.Minute,
			Attempt: journal.all()[0].Attempt, SettlesAfter: horizon, Work: idempotency.Work{Key: "k"},
		}, info)

		resp := &idempotency.Response{Status: 201, Header: http.Header{"Location": {"/c/1"}}, Body: []byte("ch_1")}
		assert.ErrorContains(t, operator.ResolveHappened(t.Context(), payID, holder(t, operator), resp, " "), "reason")
		require.NoError(t, operator.ResolveHappened(t.Context(), payID, holder(t, operator), resp, "it is on the statement"))
		assert.Equal(t, "started unknown resolved_happened", journal.verdicts())
		assert.Equal(t, "it is on the statement", journal.all()[2].Reason)
		assert.Equal(t, info.Attempt, journal.all()[2].Replaces)

		replays(t, answer{status: 201, body: "ch_1"}, serve(f.b, pay()))
		refused(t, serve(f.b, post("/charges", "k", "other")), 422, "request_mismatch")
		info, err = operator.Lookup(t.Context(), payID)
		require.NoError(t, err)
		assert.Equal(t, resp, info.Response)

		assert.ErrorIs(t, operator.ResolveHappened(t.Context(), payID, holder(t, operator), resp, "again"), idempotency.ErrNotResolvable)
		_, err = operator.ResolveDidNotHappen(t.Context(), payID, holder(t, operator), "a success stays")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)

		time.Sleep(time.Hour + time.Second) // the route's TTL, not the operator's
		_, err = operator.Lookup(t.Context(), payID)
		assert.ErrorIs(t, err, idempotency.ErrNotFound)
	})
}

func TestOperatorFreesAKey(t *testing.T) {
	for _, after := range []time.Duration{time.Minute, horizon} {
		for name, effect := range map[string]idempotency.Effect{"unknown": idempotency.EffectUnknown, "saved failure": idempotency.EffectDone} {
			t.Run(fmt.Sprint(name, " after ", after), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					var log logBook
					f := newFleet(t, idempotency.Config{Logger: log.logger()}, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
						idempotency.Declare(r.Context(), effect)
						w.WriteHeader(http.StatusBadGateway)
					})
					serve(f.a, pay())
					time.Sleep(after)
					early, err := f.gb.ResolveDidNotHappen(t.Context(), payID, holder(t, f.gb), "not on the statement")
					require.NoError(t, err)
					assert.Equal(t, horizon-after, early)
					if early > 0 {
						assert.Contains(t, log.String(), "level=WARN")
					} else {
						assert.NotContains(t, log.String(), "level=WARN")
					}
					assert.Empty(t, listed(t, f.gb))
					serve(f.a, pay())
					assert.Equal(t, 2, f.backend.count())
				})
			})
		}
	}
}

func TestEvidenceOfOneAttemptCannotSettleALaterOne(t *testing.T) {
	for name, effect := range map[string]idempotency.Effect{"unknown": idempotency.EffectUnknown, "saved failure": idempotency.EffectDone} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var journal notebook
				f := newFleet(t, idempotency.Config{Journal: &journal}, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
					idempotency.Declare(r.Context(), effect)
					w.WriteHeader(http.StatusBadGateway)
				})
				serve(f.a, pay())
				first := holder(t, f.gb)
				_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, first, "not on the statement")
				require.NoError(t, err)
				serve(f.a, pay())
				second, entries := holder(t, f.gb), len(journal.all())

				_, err = f.gb.ResolveDidNotHappen(t.Context(), payID, first, "the same statement")
				require.ErrorIs(t, err, idempotency.ErrNotResolvable)
				assert.ErrorContains(t, err, second)
				_, err = f.gb.ResolveDidNotHappen(t.Context(), payID, "", "why")
				assert.ErrorContains(t, err, "needs the attempt")
				assert.Len(t, journal.all(), entries)
				assert.ErrorIs(t, f.gb.ResolveHappened(t.Context(), payID, first, &idempotency.Response{}, "why"), idempotency.ErrNotResolvable)

				serve(f.a, pay())
				assert.Equal(t, 2, f.backend.count())
				assert.Equal(t, second, holder(t, f.gb))
			})
		})
	}
}

func TestHandlersOwnSuccessCannotBeFreed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, taking(0))
		first := serve(f.a, pay())
		_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, holder(t, f.gb), "why")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
		replays(t, first, serve(f.b, pay()))
	})
}

func TestFailureThatAnOperatorSuppliedIsFinal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := lostOnce(t, idempotency.Config{}, nil)
		seen := holder(t, f.gb)
		require.NoError(t, f.gb.ResolveHappened(t.Context(), payID, seen, &idempotency.Response{Status: 502, Body: []byte("paid")}, "at the bank"))
		_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, seen, "an older statement")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
		replays(t, answer{status: 502, body: "paid"}, serve(f.b, pay()))
		assert.Equal(t, 1, f.backend.count())
	})
}

func TestHolderThatComesBackWhileItsKeyIsBeingFreedKeepsIt(t *testing.T) {
	for name, takes := range map[string]time.Duration{"with its result": lease, "still running": 4 * lease} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFleet(t, idempotency.Config{}, idempotency.Route{}, taking(takes))
				slow := newWire(f.store)
				operator := newGuard(t, slow, idempotency.Config{})
				f.die(pay())
				time.Sleep(2 * lease)
				slow.once("Replace", func(apply func() error) error {
					defer time.Sleep(time.Second)
					defer f.wire.cut.Store(false)
					return apply()
				})
				_, err := operator.ResolveDidNotHappen(t.Context(), payID, holder(t, operator), "not yet on the statement")
				require.NoError(t, err)
				_, err = operator.Lookup(t.Context(), payID)
				require.NoError(t, err, "the key is not left free")

				time.Sleep(4 * lease)
				replays(t, answer{status: 200, body: "done"}, serve(f.b, pay()))
				assert.Equal(t, 1, f.backend.count())
			})
		})
	}
}

func TestKeyIsFreeThoughItsResolutionWasCutShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := lostOnce(t, idempotency.Config{}, nil)
		flaky := newWire(f.store)
		operator := newGuard(t, flaky, idempotency.Config{})
		flaky.once("Replace", loseReply)
		_, err := operator.ResolveDidNotHappen(t.Context(), payID, holder(t, operator), "why")
		require.ErrorIs(t, err, errOutage)
		assert.ErrorContains(t, err, "may have been applied")

		_, err = operator.Lookup(t.Context(), payID)
		assert.ErrorIs(t, err, idempotency.ErrNotFound)
		assert.Empty(t, listed(t, operator))
		assert.False(t, serve(f.b, pay()).replayed())
		assert.Equal(t, 2, f.backend.count())
	})
}

func TestRunningRecordCannotBeResolved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var journal notebook
		f := newFleet(t, idempotency.Config{}, idempotency.Route{}, taking(4*lease))
		slow := newWire(f.store)
		operator := newGuard(t, slow, idempotency.Config{Journal: &journal})
		f.die(pay())
		assert.ErrorIs(t, operator.ResolveHappened(t.Context(), payID, holder(t, operator), &idempotency.Response{}, "why"), idempotency.ErrNotResolvable)
		_, err := operator.ResolveDidNotHappen(t.Context(), payID, holder(t, operator), "why")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
		assert.Empty(t, journal.all())

		// The holder comes back between the operator's look and its write.
		time.Sleep(2 * lease)
		slow.once("Replace", func(apply func() error) error {
			f.wire.cut.Store(false)
			time.Sleep(time.Second)
			return apply()
		})
		_, err = operator.ResolveDidNotHappen(t.Context(), payID, holder(t, operator), "why")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
		assert.Equal(t, "resolved_did_not_happen resolve_failed", journal.verdicts())
		assert.Equal(t, []idempotency.ID{payID}, listed(t, operator, idempotency.StateRunning))
	})
}

func TestNothingIsResolvedWithoutTheJournal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var journal notebook
		f := lostOnce(t, idempotency.Config{Journal: &journal}, nil)
		journal.broken.Store(true)
		_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, holder(t, f.gb), "why")
		assert.ErrorIs(t, err, idempotency.ErrJournalUnavailable)
		refused(t, serve(f.b, pay()), 500, "outcome_unknown")
	})
}

func TestListHasEveryUnknownOutcomeAndNothingElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, func(_ http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/lost" {
				idempotency.Declare(r.Context(), idempotency.EffectUnknown)
			}
		})
		var want []idempotency.ID
		for i := range 700 {
			serve(f.a, post("/lost", fmt.Sprint(i), ""))
			serve(f.a, post("/done", fmt.Sprint("done", i), ""))
			want = append(want, idempotency.RecordID("", fmt.Sprint(i)))
		}
		var land func() error
		f.wire.once("Claim", func(apply func() error) error {
			land = apply
			return errOutage
		})
		serve(f.a, pay())
		synctest.Wait()
		require.NoError(t, land())
		damaged := idempotency.Write{ID: idempotency.ID{1}, Data: []byte("?"), TTL: time.Hour}
		_, _, err := f.store.Claim(t.Context(), damaged)
		require.NoError(t, err)
		time.Sleep(2 * lease)

		assert.ElementsMatch(t, want, listed(t, f.gb, idempotency.StateUnknown))
		assert.Equal(t, []idempotency.ID{damaged.ID}, listed(t, f.gb, idempotency.StateUnreadable))
		for _, err := range f.gb.List(t.Context(), idempotency.StateDone) {
			assert.ErrorContains(t, err, "cannot list")
		}
	})
}
