package operator

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

const (
	maxListed = 100_000

	// clockSlack allows for the clocks of the hosts that wrote a record and an entry.
	clockSlack = time.Hour
)

// A Listing is the answer of "idem list".
type Listing struct {
	Records []Record `json:"records"`
}

// A Filter selects records. Its zero value selects all that are not done.
type Filter struct {
	States    []idempotency.State
	Operation string // a * at its end stands for any text
	Period    history.Period
}

func (f Filter) hasState(r Record) bool {
	return len(f.States) == 0 || slices.Contains(f.States, r.State)
}

func (f Filter) hasOperation(r Record) bool {
	prefix, isPrefix := strings.CutSuffix(f.Operation, "*")
	return f.Operation == "" || r.Operation == f.Operation || isPrefix && strings.HasPrefix(r.Operation, prefix)
}

func (f Filter) hasTime(r Record) bool {
	return !r.Time.Before(f.Period.Since) && (f.Period.Until.IsZero() || r.Time.Before(f.Period.Until))
}

func (f Filter) selects(r Record) bool { return f.hasState(r) && f.hasOperation(r) && f.hasTime(r) }

// List returns the records that f selects, with their fields.
func (s *Sources) List(ctx context.Context, f Filter) (Listing, error) {
	records, err := s.Records(ctx, f)
	if err == nil {
		s.AddFields(ctx, records)
	}
	return Listing{records}, err
}

// listings returns the records that a list of these states is made from: from the store
// those that are not done, and by way of the journal the saved failures.
func (s *Sources) listings(ctx context.Context, states []idempotency.State) (lists []iter.Seq2[idempotency.RecordInfo, error], err error) {
	unfinished := len(states) == 0
	for _, state := range states {
		switch state {
		case idempotency.StateUnknown, idempotency.StateInterrupted, idempotency.StateRunning, idempotency.StateAbandoned, idempotency.StateUnreadable:
			unfinished = true
		case StateFailed:
		default:
			return nil, fmt.Errorf("cannot list state %q: want unknown, interrupted, running, abandoned, unreadable or failed", state)
		}
	}
	g, err := s.Store(ctx)
	if err != nil {
		return nil, err
	}
	if unfinished {
		lists = append(lists, g.List(ctx))
	}
	if slices.Contains(states, StateFailed) {
		journal, err := s.Journal(ctx)
		if err != nil {
			return nil, fmt.Errorf("saved failures are found through the journal: %w", err)
		}
		lists = append(lists, history.SavedFailures(ctx, journal, g.Lookup))
	}
	return lists, nil
}

// Records is [Sources.List] without the fields. The oldest comes first.
func (s *Sources) Records(ctx context.Context, f Filter) ([]Record, error) {
	lists, err := s.listings(ctx, f.States)
	if err != nil {
		return nil, err
	}
	records := []Record{}
collect:
	for _, list := range lists {
		for info, err := range list {
			if err != nil {
				return nil, err
			}
			if len(records) == maxListed {
				s.Warn(fmt.Sprintf("there are more records than these %d", maxListed))
				break collect
			}
			if info.State == idempotency.StateDone {
				info.State = StateFailed
			}
			// A call that is selected says which step it waits for, whether or not that is selected too.
			if r := viewRecord(info); f.selects(r) || r.Step > 0 && r.State == idempotency.StateUnknown {
				r.WaitsFor = waitOf(r.State)
				records = append(records, r)
			}
		}
	}
	slices.SortFunc(records, func(a, b Record) int {
		return cmp.Or(a.Time.Compare(b.Time), slices.Compare(a.ID[:], b.ID[:]))
	})
	return slices.DeleteFunc(foldSteps(records), func(r Record) bool { return !f.selects(r) }), nil
}

// AddFields describes records, the oldest first, from the journal. It warns if it cannot, and reports false.
func (s *Sources) AddFields(ctx context.Context, records []Record) bool {
	if len(records) > 0 && s.HasJournal() {
		if err := s.addFields(ctx, records); err != nil {
			s.Warn("the records' fields are missing: " + err.Error())
			return false
		}
	}
	return true
}

func (s *Sources) addFields(ctx context.Context, records []Record) error {
	journal, err := s.Journal(ctx)
	if err != nil {
		return err
	}
	// A record that an operator has reopened is newer than any of its runs.
	var since time.Time
	reopened := slices.ContainsFunc(records, func(r Record) bool { return r.State == idempotency.StateInterrupted })
	if oldest := records[0].Time; !oldest.IsZero() && !reopened {
		since = oldest.Add(-clockSlack)
	}
	ids := ViewAll(records, func(r Record) idempotency.ID { return r.ID })
	trail, err := history.Follow(ctx, journal, ids, since)
	attempts := map[idempotency.ID][]history.Attempt{}
	for _, a := range trail.Attempts {
		attempts[a.ID] = append(attempts[a.ID], a)
	}
	for i := range records {
		records[i].describe(attempts[records[i].ID])
	}
	return err
}
