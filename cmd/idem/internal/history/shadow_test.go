package history_test

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

func TestShadowedWritesAreRunsWithOrWithoutAKey(t *testing.T) {
	l := history.NewLedger(func(idempotency.Entry) (string, bool) { return "", true })
	for i, effect := range []string{"done", "done", "done", "done", "none", "unknown"} {
		require.NoError(t, l.Add(idempotency.Entry{
			ID: idempotency.ID{byte(i % 2)}, Attempt: strconv.Itoa(i), Status: 201,
			Verdict: idempotency.VerdictShadowed, Shadow: &idempotency.Shadow{Effect: effect},
		}))
	}
	runs := l.Finish()
	require.Len(t, runs, 6)
	least, most := history.Bounds(runs)
	assert.Equal(t, 4, least)
	assert.Equal(t, 5, most)
	assert.False(t, runs[5].Open(), "there is no record to resolve")
}
