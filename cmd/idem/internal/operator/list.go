package operator

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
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

// List returns the records that are in these states, or else not done, with their fields.
func (s *Sources) List(ctx context.Context, states ...idempotency.State) (Listing, error) {
	records, err := s.Records(ctx, states...)
	if err == nil {
		s.AddFields(ctx, records)
	}
	return Listing{records}, err
}

// listings returns the records in these states: from the store those that are not
// done, and by way of the journal the saved failures.
func (s *Sources) listings(ctx context.Context, states []idempotency.State) (lists []iter.Seq2[idempotency.RecordInfo, error], err error) {
	var unfinished []idempotency.State
	for _, state := range states {
		switch state {
		case idempotency.StateUnknown, idempotency.StateInterrupted, idempotency.StateRunning, idempotency.StateAbandoned, idempotency.StateUnreadable:
			unfinished = append(unfinished, state)
		case StateFailed:
		default:
			return nil, fmt.Errorf("cannot list state %q: want unknown, interrupted, running, abandoned, unreadable or failed", state)
		}
	}
	g, err := s.Store(ctx)
	if err != nil {
		return nil, err
	}
	if len(states) == 0 || len(unfinished) > 0 {
		lists = append(lists, g.List(ctx, unfinished...))
	}
	if slices.Contains(states, StateFailed) {
		journal, err := s.Journal(ctx)
		if err != nil {
			return nil, fmt.Errorf("--state failed: %w", err)
		}
		lists = append(lists, history.SavedFailures(ctx, journal, g.Lookup))
	}
	return lists, nil
}

// Records is [Sources.List] without the fields. The oldest comes first.
func (s *Sources) Records(ctx context.Context, states ...idempotency.State) ([]Record, error) {
	lists, err := s.listings(ctx, states)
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
			records = append(records, viewRecord(info))
		}
	}
	if records, err = s.withoutSettled(ctx, records); err != nil {
		return nil, err
	}
	slices.SortFunc(records, func(a, b Record) int {
		return cmp.Or(a.Time.Compare(b.Time), slices.Compare(a.ID[:], b.ID[:]))
	})
	return records, nil
}

// withoutSettled removes the failures that an operator supplied, as those are final.
func (s *Sources) withoutSettled(ctx context.Context, records []Record) ([]Record, error) {
	var failed []idempotency.ID
	for _, r := range records {
		if r.State == StateFailed {
			failed = append(failed, r.ID)
		}
	}
	if len(failed) == 0 {
		return records, nil
	}
	trail, err := history.Follow(ctx, s.journal, failed, time.Time{})
	settled := map[idempotency.ID]bool{}
	for _, run := range trail.Runs { // a record's latest comes last
		settled[run.ID] = run.Witness == history.Operator && run.Effect == history.Done
	}
	return slices.DeleteFunc(records, func(r Record) bool { return settled[r.ID] }), err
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
