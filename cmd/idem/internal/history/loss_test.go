package history

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestALossIsReadBackFromItsOperation(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for i := range 1000 {
		want := Loss{Until: time.Unix(r.Int64N(1<<32), 0).UTC()}
		if i%2 == 0 {
			want.From = want.Until.Add(-time.Duration(r.IntN(1e6)) * time.Second)
		}
		operation := lossPrefix + want.String()
		got, ok := LossOf("store", operation)
		require.True(t, ok, operation)
		require.Equal(t, want, got)
		_, ok = LossOf("store", operation[:r.IntN(len(operation))])
		require.False(t, ok, "it is cut short")
		_, ok = LossOf("do", operation)
		require.False(t, ok, "a caller named it")
	}
}

func TestALossAffectsWhatRanInItOrMayBeARetry(t *testing.T) {
	const day = 24 * time.Hour
	from := time.Date(2020, 3, 1, 0, 0, 0, 0, time.UTC)
	losses := Losses{{from, from.Add(time.Hour)}}
	affects := func(began, took time.Duration, verdict idempotency.Verdict) bool {
		return len(losses.Affecting([]Attempt{{Entry: idempotency.Entry{Time: from.Add(began), Duration: took, Verdict: verdict}}})) > 0
	}
	assert.False(t, affects(-time.Hour, time.Second, idempotency.VerdictRan))
	assert.True(t, affects(-time.Hour, time.Hour, idempotency.VerdictRan))
	assert.True(t, affects(-time.Hour, 0, idempotency.VerdictStarted))
	assert.True(t, affects(29*day, 0, idempotency.VerdictRan))
	assert.False(t, affects(31*day, 0, idempotency.VerdictRan))
}

func TestACaveatCoversEveryLossOnceAndStaysShort(t *testing.T) {
	var losses Losses
	for _, day := range []int{5, 1, 5, 3, 2, 4} {
		from := time.Date(2020, 3, day, 0, 0, 0, 0, time.UTC)
		losses = losses.With(Loss{from, from.Add(time.Hour)})
	}
	assert.Len(t, losses, 5)
	assert.Contains(t, losses.Caveat(), "written at times before 2020-03-02T01:00:00Z, and from 2020-03-03T00:00:00Z")
}
