package idempotency_test

import (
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
