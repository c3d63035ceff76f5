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

func TestFoundResultOutweighsALateFailureAndALateDeletion(t *testing.T) {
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
				timingOut(w, r)
			})
			serve(f.a, pay())
			lost, err := f.store.Get(t.Context(), payID)
			require.NoError(t, err)
			time.Sleep(time.Hour)
			assert.Equal(t, "paid", serve(f.b, pay()).body)
			if freed {
				require.NoError(t, f.store.Forget(t.Context(), payID, lost.Owner))
			}
			replays(t, answer{status: 201, body: "paid"}, serve(f.b, pay()))
		})
	}
}

func TestHappenedLandsAfterADeletionThatFailed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFleet(t, idempotency.Config{}, idempotency.Route{TTL: 7 * 24 * time.Hour}, timingOut)
		serve(f.a, pay())
		info, err := f.ga.Lookup(t.Context(), payID)
		require.NoError(t, err)
		assert.Equal(t, horizon, info.SettlesIn)
		f.wire.once("Finish", loseReply)
		_, err = f.ga.ResolveDidNotHappen(t.Context(), payID, info.Attempt, "too hasty")
		require.ErrorIs(t, err, errOutage)

		f.wire.once("Release", func(apply func() error) error {
			f.wire.once("Finish", func(func() error) error { return errOutage })
			return apply()
		})
		require.ErrorIs(t, f.ga.ResolveHappened(t.Context(), payID, info.Attempt, paid, "found"), errOutage)
		time.Sleep(6 * 24 * time.Hour)
		replays(t, answer{status: 201, body: "paid"}, serve(f.b, pay()))
	})
}
