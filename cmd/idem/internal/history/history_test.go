package history_test

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// runsOf reads entries written as "attempt verdict [status]". An attempt's first
// letter is its key, and the key t is transactional. "b>a" is b, which replaces a.
// An entry that ends in "late" was made ten minutes before it was written.
func runsOf(t *testing.T, script string) []*history.Run {
	t.Helper()
	var entries []idempotency.Entry
	var passed time.Duration
	for i, step := range strings.Split(script, ", ") {
		if step == "an hour passes" {
			passed += time.Hour
			continue
		}
		step, late := strings.CutSuffix(step, " late")
		if late {
			i -= 600
		}
		words := append(strings.Fields(step), "0")
		status, _ := strconv.Atoi(words[2])
		attempt, replaces, _ := strings.Cut(words[0], ">")
		entries = append(entries, idempotency.Entry{
			Time: time.Unix(int64(i), 0).Add(passed), ID: idempotency.ID{step[0]}, Attempt: attempt, Replaces: replaces,
			Verdict: idempotency.Verdict(words[1]), Status: status, Transactional: step[0] == 't',
		})
	}
	l := history.NewLedger(func(idempotency.Entry) (string, bool) { return "", true })
	for _, e := range entries {
		require.NoError(t, l.Add(e))
	}
	return l.Finish()
}

func TestWhatTheJournalSaysOfEffects(t *testing.T) {
	for _, tt := range []struct {
		script, effects      string
		least, most, unknown int
	}{
		{"a1 started, a2 in_progress, a1 ran 201, a3 replayed 201", "done", 1, 1, 0},
		{"a1 started, a1 ran 201, a2 started, a2 ran 201", "done done", 2, 2, 0},
		{"a1 started, a1 ran 500, a2 replayed 500", "failed", 0, 1, 0},
		{"a1 started, a1 no_effect 422", "none", 0, 0, 0},
		{"a1 started, a1 store_unavailable 503", "", 0, 0, 0},
		{"a1 started, a1 ran 201, b1 started, b1 request_mismatch 422", "done", 1, 1, 0}, // a near repeat
		{"t1 started, t1 caller_mismatch 422", "", 0, 0, 0},
		{"a1 started, a2 outcome_unknown, a3 outcome_unknown", "unknown", 0, 1, 1},
		{"a1 started, a2 replayed 201", "done", 1, 1, 0},
		{"a1 started, a2 replayed 201, a3 reconciled 201", "found", 1, 1, 1},
		{"a1 started, a2 started, a2 ran 201", "unknown done", 1, 2, 1},
		{"a1 started, a1 ran 201, a2 reconciled 201", "done", 1, 1, 0},
		{"a1 started, a1 ran 201, b1 reconciled 201", "done found", 1, 1, 0},
		{"a1 started, a1 ran 201, b1 started, b2 reconciled 201", "done found", 1, 2, 1},
		{"a1 reconciled 201, b1 started, b1 ran 201", "found done", 2, 2, 0},
		{"a1 started, a1 unknown, a2 resolved_happened 200, a3 replayed 200", "done", 1, 1, 1},
		{"a1 started, a1 unknown, a2 resolved_did_not_happen, a3 started, a3 ran 201", "none done", 1, 1, 1},
		{"a1 started, a1 unknown, a2 resolved_did_not_happen, a2 resolve_failed", "unknown", 0, 1, 1},
		{"a1 started, a2 resolved_did_not_happen, a3 resolved_happened, a2 resolve_failed", "done", 1, 1, 1},
		{"a1 started, a2 resolved_did_not_happen, a3 started, a1 ran 201, a3 ran 201", "done done", 2, 2, 0},
		{"a1 started, a1 ran 500, a2 resolved_did_not_happen", "none", 0, 0, 0},
		{"a1 started, a1 ran 500, a2>a1 resolved_did_not_happen", "none", 0, 0, 0},
		{"a1 started, a1 unknown, a2>a1 resolved_did_not_happen, a2>a1 resolve_failed", "unknown", 0, 1, 1},
		{"a1 started, a1 unknown, a2>a1 resolved_happened 200, a3>a1 resolved_did_not_happen", "done", 1, 1, 1},
		{"a1 started, a1 unknown, a3 started, a3 unknown, a2>a1 resolved_did_not_happen", "none unknown", 0, 1, 2},
		{"a1 started, a1 ran 500, a2>a1 resolved_did_not_happen, a3 started, a3 ran 500, a4>a1 resolved_did_not_happen", "none failed", 0, 1, 0},
		{"a1 started, a1 unknown, a2>a1 resolved_did_not_happen, a3 started, a3 ran 201, a4>a1 resolved_happened_late", "unknown done", 1, 2, 1},
		{"a1 started, a1 ran 200, a2>a1 resolved_did_not_happen 200, a3 started, a3 ran 201", "none done", 1, 1, 0},
		{"a1 started, a1 ran 202, a2>a1 resolved_happened 200", "done", 1, 1, 0},
		{"a1 started, a2>a1 started, a2>a1 ran 201", "none done", 1, 1, 1},
		{"a1 started, a1 unknown, a2>a1 started, a2>a1 unknown", "none unknown", 0, 1, 2},
		{"a1 started, a2>a1 started, a1 ran 201, a2>a1 ran 201", "done done", 2, 2, 0},
		{"a1 started, a1 ran 201, a2>a1 started, a2>a1 ran 201", "done done", 2, 2, 0},
		{"a1 started, a3>a2 started, a3>a2 ran 201", "unknown done", 1, 2, 1},
		{"t1 started, t2>t1 reconciled 201", "none found", 1, 1, 0},
		{"t1 started, t2>t1 started, t2>t1 ran 201", "none done", 1, 1, 0},
		{"a1 started, a1 ran 201, a1 ran 201", "done", 1, 1, 0},
		{"a1 started, a1 started, a1 ran 201, a1 started", "done", 1, 1, 0},
		{"a1 ran 201, a1 started", "done", 1, 1, 0},
		{"a1 journal_unavailable 503, a1 started", "", 0, 0, 0},
		{"a1 started, a1 unknown, a1 unknown", "unknown", 0, 1, 1},
		{"a1 started, a1 no_effect, a2 started, a1 no_effect, a3 replayed 201", "none done", 1, 1, 0},
		{"a1 started, a2 started, a2 ran 201, an hour passes, a1 no_effect", "none done", 1, 1, 0},
		{"a1 started, a2 replayed 201, an hour passes, a1 ran 201, a1 ran 201", "done", 1, 1, 0},
		{"a2 replayed 201, a1 ran 201 late, a1 started late", "done", 1, 1, 0},
		{"a2 replayed 201, a3 started, a3 ran 201", "found done", 2, 2, 0},
		{"a2 started, a1 no_effect late, a3 replayed 201", "done none", 1, 1, 0},
		{"a1 started, a1 ran 201, a3 started, a2 replayed 201 late", "done unknown", 1, 2, 1},
		{"a1 ran 201", "done", 1, 1, 0},
		{"a2 replayed 201, a3 replayed 201", "found", 1, 1, 0},
		{"a2 outcome_unknown", "unknown", 0, 1, 0},
		{"t1 started", "unknown", 0, 1, 0},
		{"t1 started, t1 in_progress", "", 0, 0, 0},
		{"t1 started, t1 store_unavailable, t2 replayed 201", "done", 1, 1, 0},
		{"t1 started, t1 commit_unknown 503", "unknown", 0, 1, 0},
		{"t1 commit_unknown 503", "unknown", 0, 1, 0},
		{"t1 started, t1 commit_unknown 503, t2 store_unavailable 503", "unknown", 0, 1, 0},
		{"t1 started, t1 commit_unknown 503, t2 replayed 201", "done", 1, 1, 0},
		{"t1 started, t2 replayed 201, t1 commit_unknown 503", "done", 1, 1, 0},
		{"t1 started, t1 commit_unknown 503, t2 started, t2 ran 201", "none done", 1, 1, 0},
		{"t1 started, t2 started, t1 commit_unknown 503, t2 ran 201", "none done", 1, 1, 0},
		{"t1 started, t1 commit_unknown 503, t2 replayed 201, t3 started, t3 ran 201", "done done", 2, 2, 0},
		// After an hour, the committed record may have expired.
		{"t1 started, t1 commit_unknown 503, an hour passes, t2 started, t2 ran 201", "unknown done", 1, 2, 0},
		{"t1 started, t1 commit_unknown 503, t2>t1 started, t2>t1 ran 201", "none done", 1, 1, 0},
	} {
		t.Run(tt.script, func(t *testing.T) {
			runs := runsOf(t, tt.script)
			var effects []string
			unknown := 0
			for _, r := range runs {
				if effects = append(effects, r.Effect.String()); r.WasUnknown() {
					unknown++
				}
			}
			least, most := history.Bounds(runs)
			assert.Equal(t, tt.effects, strings.Join(effects, " "))
			assert.Equal(t, []int{tt.least, tt.most, tt.unknown}, []int{least, most, unknown})
		})
	}
}

func TestTheStoreSaysWhatBecameOfARunThatNeverEnded(t *testing.T) {
	for _, tt := range []struct {
		state            idempotency.State
		err              error
		effect           history.Effect
		open, wasUnknown bool
	}{
		{idempotency.StateRunning, nil, history.Running, false, false},
		{idempotency.StateDone, nil, history.Done, false, false},
		{idempotency.StateAbandoned, nil, history.None, false, false},
		{idempotency.StateUnknown, nil, history.Unknown, true, true},
		{"", idempotency.ErrNotFound, history.Unknown, false, true},
		{"", history.ErrNoStore, history.Unknown, true, true},
	} {
		runs := runsOf(t, "a1 started")
		require.NoError(t, history.Consult(t.Context(), runs, func(context.Context, idempotency.ID) (idempotency.RecordInfo, error) {
			return idempotency.RecordInfo{Attempt: "a1", State: tt.state, Response: &idempotency.Response{Status: 201}}, tt.err
		}))
		assert.Equal(t, tt.effect, runs[0].Effect, tt)
		assert.Equal(t, []bool{tt.open, tt.wasUnknown}, []bool{runs[0].Open(), runs[0].WasUnknown()}, tt)
	}
}

func TestALaterAttemptsRecordSaysNothingOfARun(t *testing.T) {
	runs := runsOf(t, "a1 started")
	require.NoError(t, history.Consult(t.Context(), runs, func(context.Context, idempotency.ID) (idempotency.RecordInfo, error) {
		return idempotency.RecordInfo{Attempt: "a2", State: idempotency.StateAbandoned}, nil
	}))
	assert.Equal(t, history.Unknown, runs[0].Effect)
	assert.False(t, runs[0].Open())
}
