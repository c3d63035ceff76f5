package idempotency_test

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestARollbackDoesNotBringAnOverruledSuccessBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlushable(100)
		g := newGuard(t, store, idempotency.Config{})
		h := g.Middleware(idempotency.Route{})(taking(0))
		serve(h, pay())
		old, err := store.Get(t.Context(), payID)
		require.NoError(t, err)
		time.Sleep(time.Minute)
		confirmed, attempt := overruling(t, g, payID)
		_, err = g.ResolveDidNotHappen(confirmed, payID, attempt, "it was a refusal")
		require.NoError(t, err)
		serve(h, pay())

		time.Sleep(time.Minute)
		store.Store = memory()
		require.NoError(t, store.Finish(t.Context(), idempotency.Write{ID: payID, Owner: old.Owner, Data: old.Data, TTL: time.Hour}))
		store.tell(t, idempotency.Loss{ID: "1", Until: time.Now(), Certain: true})
		require.Equal(t, "response_not_kept", serve(h, pay()).header.Get("Idempotency-Error"))
	})
}

func TestAnOlderAttemptsMarkDoesNotReplaceALaterFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := newFlushable(100)
		first, other := newGuard(t, store, idempotency.Config{}), newGuard(t, store.Store, idempotency.Config{})
		serve(first.Middleware(idempotency.Route{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		})), pay())
		time.Sleep(time.Minute)
		_, err := other.ResolveDidNotHappen(t.Context(), payID, holder(t, other), "not on the statement")
		require.NoError(t, err)
		failing := other.Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusBadGateway)
		}))
		serve(failing, pay())

		store.tell(t, idempotency.Loss{ID: "1", Until: time.Now(), Certain: true})
		info, err := other.Lookup(t.Context(), payID)
		require.NoError(t, err)
		require.Equal(t, idempotency.StateDone, info.State)
		require.Equal(t, http.StatusBadGateway, info.Response.Status)
	})
}
