package idempotency_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestAnotherGuardCanConcludeAnAttempt(t *testing.T) {
	for effect, next := range map[idempotency.Effect]idempotency.Verdict{
		idempotency.EffectDone: idempotency.VerdictReplayed, idempotency.EffectNone: idempotency.VerdictRan, idempotency.EffectUnknown: "outcome_unknown",
	} {
		store, call := idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Call{Front: "test", Key: "k"}
		first, err := idempotency.New(store, idempotency.Config{})
		require.NoError(t, err)
		second, err := idempotency.New(store, idempotency.Config{})
		require.NoError(t, err)

		first.Run(t.Context(), call, func(ctx context.Context) idempotency.Result {
			id, _ := idempotency.IDFromContext(ctx)
			attempt, _ := idempotency.AttemptFromContext(ctx)
			_, err := second.Conclude(t.Context(), call, id, "nobody", idempotency.Result{})
			assert.ErrorContains(t, err, "not an attempt")
			_, err = second.Conclude(t.Context(), call, id, idempotency.Owner{1}.String(), idempotency.Result{Effect: idempotency.EffectNone})
			require.NoError(t, err)
			info, _ := second.Lookup(t.Context(), id)
			assert.Equal(t, idempotency.StateRunning, info.State, "another attempt's word frees nothing")

			_, err = second.Conclude(t.Context(), call, id, attempt, idempotency.Result{Status: 200, Body: []byte("late"), Effect: effect})
			require.NoError(t, err)
			out, _ := second.Run(t.Context(), call, func(context.Context) idempotency.Result { return idempotency.Result{Status: 200} })
			assert.Equal(t, next, out.Verdict)
			assert.Equal(t, effect == idempotency.EffectDone, string(out.Result.Body) == "late")
			return idempotency.Result{Status: 200}
		})
	}
}
