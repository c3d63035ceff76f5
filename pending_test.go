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
