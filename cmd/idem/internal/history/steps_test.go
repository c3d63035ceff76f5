package history_test

import (
	"context"
	"iter"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// A crashyJournal holds back the ends of interrupted attempts, as a crash or a slow disk does.
type crashyJournal struct{ entries, held []idempotency.Entry }

func (j *crashyJournal) Append(_ context.Context, e idempotency.Entry) error {
	if e.Verdict == idempotency.VerdictInterrupted {
		j.held = append(j.held, e)
	} else {
		j.entries = append(j.entries, e)
	}
	return nil
}

func (j *crashyJournal) Search(_ context.Context, q idempotency.Query) iter.Seq2[idempotency.Entry, error] {
	return func(yield func(idempotency.Entry, error) bool) {
		for _, e := range j.entries {
			if q.Match(e) && !yield(e, nil) {
				return
			}
		}
	}
}

type tally struct {
	least, most int
	partly      bool
}

func TestACallIsOneRunThroughCrashesAndAClosedWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, j := t.Context(), &crashyJournal{}
		g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Journal: j, Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		defer func() { assert.NoError(t, g.Shutdown(ctx)) }()
		id, fields := idempotency.RecordID("", "k"), map[string]string{"invoice": "A-7"}
		send := func(end error) {
			task := idempotency.Task[map[string]string, int]{Name: "checkout", Key: "k", Params: fields, Labels: []string{"invoice"}, Resume: time.Hour}
			_, _, err := idempotency.Do(ctx, g, task, func(ctx context.Context, _ map[string]string) (int, error) {
				_, err := idempotency.Step(ctx, idempotency.Task[int, int]{Name: "charge"}, func(context.Context, int) (int, error) { return 1, nil })
				require.NoError(t, err)
				return 1, end
			})
			require.ErrorIs(t, err, end)
		}
		check := func(when string, want tally, unknown, unresolved int) {
			t.Helper()
			trail, err := history.Find(ctx, j, history.Search{Fields: fields})
			require.NoError(t, err)
			require.NoError(t, history.Consult(ctx, trail.Runs, g.Lookup))
			require.NoError(t, history.NoteSteps(ctx, g, trail.Runs))
			actions := history.Actions(trail.Runs)
			require.Len(t, actions, 1, when)
			assert.Equal(t, want, tally{actions[0].AtLeast, actions[0].AtMost, actions[0].Partly}, when)
			s, err := history.Summarize(ctx, j, history.Period{}, g.Lookup)
			require.NoError(t, err)
			assert.Equal(t, []int{1, unknown, unresolved}, []int{s.Runs, s.Unknown, s.Unresolved}, when)
		}
		partly, once := tally{0, 1, true}, tally{1, 1, false}

		send(context.DeadlineExceeded)
		check("lost", partly, 0, 0)
		time.Sleep(2 * time.Hour)
		check("the window has closed", partly, 1, 1)

		info, err := g.Lookup(ctx, id)
		require.NoError(t, err)
		_, err = g.ResolveDidNotHappen(ctx, id, info.Attempt, "not shipped")
		require.NoError(t, err)
		check("reopened", partly, 1, 0)

		send(context.DeadlineExceeded)
		check("lost again", partly, 1, 0)
		send(nil)
		check("done", once, 1, 0)
		j.entries = append(j.entries, j.held...)
		check("the ends came late", once, 1, 0)
	})
}
