package history_test

import (
	"context"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

func TestStatsKeepOnlyTheRunsThatMayBeUnknown(t *testing.T) {
	const writes = 100_000
	early := []idempotency.Entry{
		{ID: idempotency.ID{1}, Attempt: "settled", Verdict: idempotency.VerdictUnknown},
		{ID: idempotency.ID{2}, Attempt: "blocks", Verdict: idempotency.VerdictUnknown},
		{ID: idempotency.ID{3}, Attempt: "slow", Verdict: idempotency.VerdictStarted},
		{ID: idempotency.ID{4}, Attempt: "call", Verdict: idempotency.VerdictStarted},
		{ID: idempotency.ID{5}, Attempt: "step", Verdict: idempotency.VerdictUnknown, StepOf: idempotency.ID{4}, Step: 1},
		{ID: idempotency.ID{4}, Attempt: "call", Verdict: idempotency.VerdictRan, Status: 200},
	}
	late := []idempotency.Entry{
		{ID: idempotency.ID{1}, Attempt: "operator", Replaces: "settled", Verdict: idempotency.VerdictResolvedHappened, Status: 200},
		{ID: idempotency.ID{3}, Attempt: "slow", Verdict: idempotency.VerdictRan, Status: 200},
	}
	var before, atEnd runtime.MemStats
	j := &madeJournal{n: len(early) + writes + len(late), entry: func(i int) (e idempotency.Entry) {
		switch n := i - len(early); {
		case n < 0:
			e = early[i]
		case n < writes:
			name := strconv.Itoa(n)
			e = idempotency.Entry{ID: idempotency.RecordID("", name), Attempt: name, Operation: "POST /bills/" + name, Verdict: idempotency.VerdictRan, Status: 201}
		default:
			e = late[n-writes]
			runtime.GC()
			runtime.ReadMemStats(&atEnd)
		}
		e.Time = time.Unix(int64(i), 0)
		return e
	}}
	runtime.GC()
	runtime.ReadMemStats(&before)
	s, err := history.Summarize(t.Context(), j, history.Period{}, func(context.Context, idempotency.ID) (idempotency.RecordInfo, error) {
		return idempotency.RecordInfo{}, history.ErrNoStore
	})
	require.NoError(t, err)
	assert.Equal(t, []int{writes + 4, 3, 1}, []int{s.Runs, s.Unknown, s.Unresolved})
	assert.Less(t, int64(atEnd.HeapAlloc)-int64(before.HeapAlloc), int64(20<<20))
}
