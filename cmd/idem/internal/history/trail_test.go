package history_test

import (
	"context"
	"iter"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
)

// A madeJournal makes its n entries as they are read.
type madeJournal struct {
	idempotency.Journal
	n       int
	entry   func(int) idempotency.Entry
	queries []idempotency.Query
}

func (j *madeJournal) Search(_ context.Context, q idempotency.Query) iter.Seq2[idempotency.Entry, error] {
	j.queries = append(j.queries, q)
	return func(yield func(idempotency.Entry, error) bool) {
		for i := range j.n {
			if e := j.entry(i); q.Match(e) && !yield(e, nil) {
				return
			}
		}
	}
}

func liveHeap() int64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestAMillionReplaysAreFoldedInBoundedMemory(t *testing.T) {
	const replays = 1_000_001
	run, before, grown := journaltest.Entry(0), liveHeap(), int64(0)
	j := &madeJournal{n: 1 + replays, entry: func(i int) idempotency.Entry {
		e := run
		if i > 0 {
			e.Verdict, e.Attempt, e.Time = idempotency.VerdictReplayed, strconv.Itoa(i), e.Time.Add(time.Duration(i)*time.Second)
		}
		if i == replays {
			grown = max(grown, liveHeap()-before)
		}
		return e
	}}
	trail, err := history.Find(t.Context(), j, history.Search{Fields: run.Fields})
	require.NoError(t, err)
	assert.Less(t, grown, int64(16<<20))
	assert.Equal(t, history.Counts{Attempts: 1 + replays, Runs: 1, Replays: replays}, trail.Counts)
	require.Len(t, trail.Attempts, 21)
	assert.Equal(t, replays-20, trail.Attempts[20].Repeats)
	assert.Equal(t, run.Time.Add(replays*time.Second-run.Duration), trail.Attempts[20].LastTime)
}

func TestFindSearchesAnIndexedJournalByKey(t *testing.T) {
	j := &madeJournal{n: 1000, entry: func(i int) idempotency.Entry {
		e := journaltest.Entry(i)
		e.Fields["batch"] = strconv.Itoa(i % 20)
		return e
	}}
	trail, err := history.Find(t.Context(), j, history.Search{Fields: map[string]string{"batch": "7"}})
	require.NoError(t, err)
	assert.Len(t, trail.Runs, 50)
	for _, q := range j.queries {
		assert.True(t, !q.ID.IsZero() || len(q.Fields)+len(q.Like) > 0, "%v reads everything", q)
	}
}

func TestAnEntryThatComesTwiceCountsOnce(t *testing.T) {
	verdicts := []idempotency.Verdict{"ran", "started", "replayed", "in_progress", "resolved_happened"}
	j := &madeJournal{n: 2 * len(verdicts), entry: func(i int) idempotency.Entry {
		i %= len(verdicts)
		e := journaltest.Entry(max(i, 1))
		e.ID, e.Verdict = idempotency.ID{1}, verdicts[i]
		return e
	}}
	want := history.Counts{Attempts: 3, Runs: 1, Replays: 1, Refusals: 1, Resolutions: 1}
	trail, err := history.Follow(t.Context(), j, []idempotency.ID{{1}}, time.Time{})
	require.NoError(t, err)
	assert.Equal(t, want, trail.Counts)
	stats, err := history.Summarize(t.Context(), j, history.Period{}, nil)
	require.NoError(t, err)
	assert.Equal(t, want, stats.Counts)
	assert.Zero(t, stats.Unknown)
}
