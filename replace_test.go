package idempotency_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

var paid = &idempotency.Response{Status: 201, Body: []byte("paid")}

func timingOut(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusGatewayTimeout) }

// A spy is told of each call that an operator's guard makes to the store, after it.
type spy struct{ after func() }

func (spy) Attempt(context.Context, idempotency.Entry)                {}
func (s spy) StoreCall(context.Context, string, time.Duration, error) { s.after() }
func (spy) PendingSaves(int)                                          {}

func TestHappenedReplacesASavedFailureWithoutFreeingItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ttl = 100 * 24 * time.Hour
		f := newFleet(t, idempotency.Config{TTL: ttl}, idempotency.Route{}, timingOut)
		serve(f.a, pay())
		attempt := holder(t, f.gb)
		operator := newGuard(t, f.store, idempotency.Config{Observer: spy{func() { assert.True(t, serve(f.b, pay()).replayed()) }}})
		require.NoError(t, operator.ResolveHappened(t.Context(), payID, attempt, paid, "on the statement"))

		assert.ErrorIs(t, f.gb.ResolveHappened(t.Context(), payID, attempt, paid, "again"), idempotency.ErrNotResolvable)
		_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, attempt, "it is final")
		assert.ErrorIs(t, err, idempotency.ErrNotResolvable)
		time.Sleep(ttl - time.Second)
		replays(t, answer{status: 201, body: "paid"}, serve(f.b, pay()))
		refused(t, serve(f.b, post("/charges", "k", "other")), 422, "request_mismatch")
		assert.Equal(t, 1, f.backend.count())

		time.Sleep(time.Minute)
		assert.Equal(t, 504, serve(f.b, pay()).status, "the key's next use is its own")
		assert.Equal(t, 504, serve(f.b, pay()).status)
	})
}

// Each of two operators who free a failure, and one who has found its effect, gets
// its next call to the store in every order that the seed gives.
func TestHappenedStandsAgainstCrossingDidNotHappen(t *testing.T) {
	stood := 0
	for order := range 3 * 3 * 3 * 3 * 3 * 3 * 3 * 3 {
		synctest.Test(t, func(t *testing.T) {
			f := defaultFleet(t, timingOut)
			serve(f.a, pay())
			attempt, turns := holder(t, f.gb), [3]chan struct{}{}
			var happened error
			for i := range turns {
				turns[i] = make(chan struct{}, 8)
				g := newGuard(t, f.store, idempotency.Config{Observer: spy{func() { <-turns[i] }}})
				go func() {
					if i == 0 {
						happened = g.ResolveHappened(t.Context(), payID, attempt, paid, "found")
					} else {
						g.ResolveDidNotHappen(t.Context(), payID, attempt, "not found")
					}
				}()
			}
			for n := range 8 + len(turns) {
				synctest.Wait()
				if n < 8 {
					turns[order%3] <- struct{}{}
					order /= 3
				} else {
					close(turns[n-8])
				}
			}
			synctest.Wait()
			require.NoError(t, happened)
			replays(t, answer{status: 201, body: "paid"}, serve(f.b, pay()))
			stood++
		})
	}
	assert.Equal(t, 6561, stood)
}

func TestFoundResultOutweighsALateFailureAndAFreedKey(t *testing.T) {
	for _, freed := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			var f *fleet
			f = newFleet(t, idempotency.Config{}, idempotency.Route{Reconcile: func(r *http.Request) (*idempotency.Response, error) {
				f.wire.cut.Store(false)
				time.Sleep(time.Second) // the failure is saved
				if freed {
					_, err := f.gb.ResolveDidNotHappen(r.Context(), payID, holder(t, f.gb), "too hasty")
					require.NoError(t, err)
				}
				return paid, nil
			}}, func(w http.ResponseWriter, r *http.Request) {
				f.wire.cut.Store(true)
				idempotency.Declare(r.Context(), idempotency.EffectDone)
				timingOut(w, r)
			})
			serve(f.a, pay())
			time.Sleep(time.Hour)
			assert.Equal(t, "paid", serve(f.b, pay()).body)
			replays(t, answer{status: 201, body: "paid"}, serve(f.b, pay()))
		})
	}
}

func givingUp(w http.ResponseWriter, r *http.Request) {
	idempotency.Declare(r.Context(), idempotency.EffectUnknown)
	http.Error(w, "the bank is silent"+strings.Repeat(".", 2000), http.StatusBadGateway)
}

func TestHappenedCorrectsDidNotHappenUntilARetryTakesTheKey(t *testing.T) {
	for _, handler := range []http.HandlerFunc{timingOut, givingUp} {
		for _, retried := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				const ttl = 7 * 24 * time.Hour
				f := newFleet(t, idempotency.Config{}, idempotency.Route{TTL: ttl}, handler)
				serve(f.a, pay())
				attempt := holder(t, f.gb)
				_, err := f.ga.ResolveDidNotHappen(t.Context(), payID, attempt, "too hasty")
				require.NoError(t, err)

				time.Sleep(29 * 24 * time.Hour)
				info, err := f.gb.Lookup(t.Context(), payID)
				require.ErrorIs(t, err, idempotency.ErrNotFound)
				assert.Equal(t, []string{"freed", attempt}, []string{string(info.State), info.Attempt})
				for info := range f.gb.List(t.Context()) {
					t.Errorf("a freed key is listed as %s", info.State)
				}
				if retried {
					serve(f.a, post("/charges", "k", "a free key takes any request"))
					assert.Equal(t, 2, f.backend.count())
					assert.ErrorIs(t, f.gb.ResolveHappened(t.Context(), payID, attempt, paid, "found"), idempotency.ErrNotResolvable)
					return
				}
				require.NoError(t, f.gb.ResolveHappened(t.Context(), payID, attempt, paid, "found"))
				time.Sleep(ttl - time.Second)
				replays(t, answer{status: 201, body: "paid"}, serve(f.b, pay()))
				time.Sleep(time.Minute)
				assert.False(t, serve(f.b, pay()).replayed(), "it lasts as any result of the route does")
			})
		}
	}
}

func TestAFreedFailureDoesNotComeBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, timingOut)
		var again func() error
		f.wire.once("Finish", func(apply func() error) error {
			f.wire.cut.Store(true)
			again = apply
			return loseReply(apply)
		})
		serve(f.a, pay())
		_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, holder(t, f.gb), "not at the bank")
		require.NoError(t, err)

		assert.ErrorIs(t, again(), idempotency.ErrNotOwner, "a delayed copy of the save")
		f.wire.cut.Store(false)
		time.Sleep(time.Minute) // the guard's own retry of it
		assert.False(t, serve(f.b, pay()).replayed())
		assert.Equal(t, 2, f.backend.count())
	})
}

func TestAnUnfinishedRecordDescribesItsWorkAndAResultDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		route := idempotency.Route{API: "bank", Scope: func(r *http.Request) string { return r.Header.Get("Tenant") }}
		f := newFleet(t, idempotency.Config{}, route, givingUp)
		stored := func(id idempotency.ID) string {
			held, err := f.store.Get(t.Context(), id)
			require.NoError(t, err)
			return string(held.Data)
		}
		serve(f.a, post("/charges", "order-42", "card=4242", "Tenant", "acme"))
		id := idempotency.RecordID("acme", "order-42")
		info, err := f.gb.Lookup(t.Context(), id)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Work{Scope: "acme", Key: "order-42", API: "bank"}, info.Work)
		assert.Equal(t, 502, info.Failure.Status)
		assert.Equal(t, ("the bank is silent" + strings.Repeat(".", 2000))[:1024], string(info.Failure.Body))
		assert.NotContains(t, stored(id), "4242")

		require.NoError(t, f.gb.ResolveHappened(t.Context(), id, info.Attempt, paid, "found"))
		assert.NotRegexp(t, "acme|order-42|bank", stored(id))

		const token = "sk_live_0123456789"
		serve(f.a, post("/charges", "order-42", "", "Tenant", token, "Authorization", "Bearer "+token))
		assert.NotContains(t, stored(idempotency.RecordID(token, "order-42")), token, "a scope that is a credential")
	})
}

func TestOnlyADeliveredResultCanBeDropped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, store := t.Context(), newWire(memory())
		g := newGuard(t, store, idempotency.Config{})
		run := func() idempotency.Outcome {
			_, out, err := idempotency.Do(ctx, g, idempotency.Task[int, int]{Name: "save", Key: "k"}, func(context.Context, int) (int, error) { return 1, nil })
			require.NoError(t, err)
			return out
		}
		first := run()
		dropAndRun := func() idempotency.Verdict {
			time.Sleep(time.Second)
			require.NoError(t, g.Drop(ctx, first.ID, first.DoneAt))
			return run().Verdict
		}
		assert.Equal(t, idempotency.VerdictReplayed, dropAndRun())

		var late func() error
		store.once("Replace", func(apply func() error) error { late = apply; return errOutage })
		require.ErrorIs(t, g.SetDelivered(ctx, first.ID, first.DoneAt, true), errOutage)
		require.NoError(t, g.SetDelivered(ctx, first.ID, first.DoneAt, false))
		assert.ErrorIs(t, late(), idempotency.ErrNotOwner, "what was taken back stays so")
		assert.Equal(t, idempotency.VerdictReplayed, dropAndRun())

		require.NoError(t, g.SetDelivered(ctx, first.ID, first.DoneAt, true))
		time.Sleep(23 * time.Hour)
		delivered, err := g.Delivered(ctx, first.ID, first.DoneAt)
		require.NoError(t, err)
		assert.True(t, delivered, "the result lasts as long as it did")
		assert.Equal(t, idempotency.VerdictRan, dropAndRun())
		assert.Equal(t, idempotency.VerdictReplayed, dropAndRun(), "the next result is another")
	})
}

func TestANoticeIsNotRepeatedAfterARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, givingUp)
		serve(f.a, pay())
		notices := 0
		for _, g := range []*idempotency.Guard{f.ga, f.gb, f.ga} {
			ctx, stop := context.WithTimeout(t.Context(), time.Hour)
			require.NoError(t, g.Watch(ctx, idempotency.WatchConfig{Notify: func(context.Context, idempotency.Unsettled) error { notices++; return nil }}))
			stop()
		}
		assert.Equal(t, 1, notices)
		time.Sleep(29 * 24 * time.Hour)
		refused(t, serve(f.b, pay()), 500, "outcome_unknown")
	})
}
