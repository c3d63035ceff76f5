package idempotency_test

import (
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// sendTwice makes the next call of a method behave as with a client that times
// out and sends it again. It returns a function that delivers the first copy.
func (w *wire) sendTwice(method string) (deliver func() error) {
	var firstCopy func() error
	w.once(method, func(apply func() error) error {
		firstCopy = apply
		time.Sleep(time.Second)
		return apply()
	})
	return func() error { return firstCopy() }
}

func TestLateCopyOfAClaimThatWonIsWithdrawn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
		})
		deliver := f.wire.sendTwice("Claim")
		assert.Equal(t, 200, serve(f.a, pay()).status)
		require.NoError(t, deliver())

		time.Sleep(2 * lease)
		assert.Equal(t, 200, serve(f.b, pay()).status)
		assert.Equal(t, 2, f.backend.count())
	})
}

func TestRetryLandsAPendingResultWithoutWaitingForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fleet
		f = newFleet(t, idempotency.Config{Wait: -1}, idempotency.Route{}, func(w http.ResponseWriter, _ *http.Request) {
			f.wire.cut.Store(true)
			io.WriteString(w, "charged")
		})
		first := serve(f.a, pay())
		time.Sleep(2 * lease)
		synctest.Wait() // the retries in the background are between two tries
		f.wire.cut.Store(false)
		replays(t, first, serve(f.a, pay()))
	})
}

func TestLateCopyOfAClaimThatMetAResultIsWithdrawn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFleet(t, idempotency.Config{TTL: time.Minute}, idempotency.Route{}, nil)
		first := serve(f.b, pay())
		deliver := f.wire.sendTwice("Claim")
		replays(t, first, serve(f.a, pay()))
		time.Sleep(time.Minute)
		require.NoError(t, deliver())

		time.Sleep(2 * lease)
		assert.Empty(t, listed(t, f.gb))
		assert.Equal(t, "run 2", serve(f.b, pay()).body)
	})
}

func TestLateCopyOfARefusedTakeOverIsWithdrawn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		route := idempotency.Route{Reconcile: func(*http.Request) (*idempotency.Response, error) {
			return nil, idempotency.ErrDidNotHappen
		}}
		f := newFleet(t, idempotency.Config{}, route, func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		})
		serve(f.b, pay())
		time.Sleep(time.Hour)
		lost, err := f.store.Get(t.Context(), payID)
		require.NoError(t, err)
		var deliver func() error
		f.wire.once("TakeOver", func(apply func() error) error {
			deliver = apply
			require.NoError(t, f.store.Renew(t.Context(), // a late copy of a renewal
				idempotency.Write{ID: payID, Owner: lost.Owner, Data: lost.Data, Lease: lease, TTL: time.Hour}))
			return apply()
		})
		refused(t, serve(f.a, pay()), 409, "in_progress")
		time.Sleep(lease)
		require.NoError(t, deliver())

		time.Sleep(2 * lease)
		assert.Empty(t, listed(t, f.gb))
	})
}

func TestResultGetsPastAWithdrawnClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, taking(9*time.Second))
		first := serveLater(f.b, pay())
		synctest.Wait()
		deliver := f.wire.sendTwice("Claim")
		refused(t, serve(f.a, pay()), 409, "in_progress")
		running, err := f.store.Get(t.Context(), payID)
		require.NoError(t, err)
		require.NoError(t, f.store.Release(t.Context(), payID, running.Owner)) // a failover loses it
		time.Sleep(time.Second)
		require.NoError(t, deliver())

		replays(t, <-first, serve(f.b, pay()))
	})
}

func TestRenewalCanTakeTimeUnderSynctest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, taking(lease/3+time.Second))
		f.wire.once("Renew", func(apply func() error) error {
			time.Sleep(3 * time.Second) // the handler ends meanwhile
			return apply()
		})
		replays(t, serve(f.a, pay()), serve(f.b, pay()))
		assert.Equal(t, 1, f.wire.count("Renew"))
	})
}

func TestLateCopyOfATakeOverDoesNotFreeAHolderThatCameBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, goOn := memory(), make(chan struct{})
		b := &backend{then: func(_ http.ResponseWriter, r *http.Request) {
			<-goOn
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		}}
		holder, retrier := newWire(store), newWire(store)
		first := serveLater(newGuard(t, holder, idempotency.Config{}).Middleware(idempotency.Route{})(b), pay())
		synctest.Wait()
		holder.cut.Store(true)
		time.Sleep(time.Hour)

		g := newGuard(t, retrier, idempotency.Config{})
		var deliver func() error
		retrier.once("TakeOver", func(apply func() error) error {
			deliver = apply
			holder.cut.Store(false)
			time.Sleep(time.Second)
			return apply()
		})
		refused(t, serve(g.Middleware(idempotency.Route{Reconcile: func(*http.Request) (*idempotency.Response, error) {
			return nil, idempotency.ErrDidNotHappen
		}})(b), pay()), 409, "in_progress")
		close(goOn)
		<-first
		require.NoError(t, deliver())

		time.Sleep(2 * lease)
		refused(t, serve(g.Middleware(idempotency.Route{})(b), pay()), 500, "outcome_unknown")
		time.Sleep(time.Second)
	})
}

func TestLateRenewalDoesNotUndoATransactionsUnknownOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := txWire{newWire(memory())}
		h := newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{Transactional: true})(
			http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				time.Sleep(lease / 2)
				idempotency.Declare(r.Context(), idempotency.EffectUnknown)
			}))
		deliver := store.sendTwice("Renew")
		refused(t, serve(h, pay()), 500, "outcome_unknown")
		require.NoError(t, deliver())

		time.Sleep(2 * lease)
		refused(t, serve(h, pay()), 500, "outcome_unknown")
		assert.Equal(t, 0, store.count("TakeOver"))
		time.Sleep(time.Second)
	})
}
