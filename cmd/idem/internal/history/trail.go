package history

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	// MaxAttempts is how many attempts a [Trail] lists, and how many keys it covers.
	MaxAttempts = 1_000_000

	// listedAlike is how many of a run's replays, or refusals, with one verdict and
	// status are listed. The last of them stands for the rest too.
	listedAlike = 20
)

var errTooMany = fmt.Errorf("more than %d attempts in the journal match; ask for less", MaxAttempts)

// A Trail is what the journal has of some records. Its lists are oldest first.
type Trail struct {
	Attempts []Attempt
	Counts   Counts // with the repeats
	Runs     []*Run
}

// Follow returns the trail of some records, from a time on.
func Follow(ctx context.Context, j idempotency.Journal, ids []idempotency.ID, since time.Time) (Trail, error) {
	t := newTracker(func(idempotency.Entry) (string, bool) { return "", true })
	if err := searchRecords(ctx, j, ids, since, func(e idempotency.Entry) error { return t.add(e, true) }); err != nil {
		return Trail{}, err
	}
	return t.finish(), nil
}

// A tracker builds a trail in memory that does not grow with replays and refusals.
type tracker struct {
	Trail
	ledger *Ledger
	open   openAttempts
	runs   map[idempotency.ID]int // how many each record has had
	groups map[groupKey]group
	calls  map[idempotency.ID]bool // those whose steps are counted apart
}

// A groupKey is what attempts have in common when a trail shows them as one group.
type groupKey struct {
	id          idempotency.ID
	verdict     idempotency.Verdict
	run, status int
}

// A group is the listed attempts of one groupKey; last is an index of Attempts.
type group struct{ listed, last int }

func newTracker(subject func(idempotency.Entry) (string, bool)) *tracker {
	return &tracker{ledger: NewLedger(subject), open: openAttempts{}, runs: map[idempotency.ID]int{}, groups: map[groupKey]group{}}
}

// add takes the next entry. One that is not shown still tells of the runs.
func (t *tracker) add(e idempotency.Entry, shown bool) error {
	if len(t.Attempts)+len(t.open) >= MaxAttempts {
		return errTooMany
	}
	isNew, err := t.ledger.take(e)
	if isNew && shown {
		if a, ok := t.open.add(e); ok {
			t.list(a)
		}
	}
	return err
}

func (t *tracker) list(a Attempt) {
	if t.calls[a.StepOf] {
		t.Counts.addStep(a)
	} else {
		t.Counts.Add(a)
	}
	if kind := a.Kind(); kind == Replayed || kind == Refused {
		like := groupKey{a.ID, a.Verdict, t.runs[a.ID], a.Status}
		g := t.groups[like]
		if g.listed == listedAlike {
			last := &t.Attempts[g.last]
			if last.Repeats++; a.Time.After(last.LastTime) {
				last.LastTime = a.Time
			}
			return
		}
		t.groups[like] = group{g.listed + 1, len(t.Attempts)}
	} else {
		t.runs[a.ID]++
	}
	t.Attempts = append(t.Attempts, a)
}

func (t *tracker) finish() Trail {
	for _, a := range t.open {
		t.list(a)
	}
	slices.SortFunc(t.Attempts, func(a, b Attempt) int {
		return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Attempt, b.Attempt))
	})
	t.Runs = t.ledger.Finish()
	slices.SortStableFunc(t.Runs, func(a, b *Run) int { return a.Began.Compare(b.Began) })
	return t.Trail
}
