package operator

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// ErrNothingKnown means that neither the store nor the journal has an id.
var ErrNothingKnown = errors.New("nothing is known")

// A Story is the answer of "idem show".
type Story struct {
	Record
	Counts   *history.Counts   `json:"counts"` // nil without a journal
	Attempts []history.Attempt `json:"attempts"`
	Runs     []Run             `json:"runs"`
	Steps    []Record          `json:"steps,omitempty"`     // from the store
	StepRuns []Run             `json:"step_runs,omitempty"` // from the journal, if the store lacks the call
	Losses   history.Losses    `json:"losses,omitempty"`    // those that may have taken this record, or an earlier one of its key

	// Action is what the record's latest run did, with every other run of that, under whatever key.
	Action *Action `json:"action,omitempty"`

	// Sharing counts, by field, the runs of other actions that have the same value.
	Sharing map[string]int `json:"sharing,omitempty"`

	Finding             *Finding       `json:"-"` // has Action's answer; nil without a journal, and for a loss
	Elsewhere           []*history.Run `json:"-"` // the runs in Action that are not this record's
	Traced, TracedSteps []*history.Run `json:"-"` // what Runs and StepRuns show
}

// Show tells of a record from the store and the journal. Either is enough.
func (s *Sources) Show(ctx context.Context, id idempotency.ID) (*Story, error) {
	journal, journalErr := s.Journal(ctx)
	if journalErr != nil {
		if _, err := s.Store(ctx); err != nil {
			return nil, err
		}
		if s.HasJournal() {
			s.Warn("going by the store alone: " + journalErr.Error())
		}
	}

	// The store is read after the journal, so that it knows of every run in there.
	var trail history.Trail
	var err error
	if journal != nil {
		if trail, err = history.Follow(ctx, journal, []idempotency.ID{id}, time.Time{}); err != nil {
			return nil, err
		}
	}
	v := &Story{Record: Record{ID: id}, Attempts: append([]history.Attempt{}, trail.Attempts...), Traced: trail.Runs}
	info, lookupErr := s.Lookup(ctx, id)
	switch {
	case lookupErr == nil || info.State == idempotency.StateFreed:
		if v.Record = viewRecord(info); info.NotKept {
			if v.Loss, err = s.acknowledgedLoss(ctx, id); err != nil {
				return nil, err
			}
		}
	case errors.Is(lookupErr, idempotency.ErrRecordUnreadable):
		v.State = idempotency.StateUnreadable
	case errors.Is(lookupErr, idempotency.ErrNotFound):
		v.State = StateAbsent
	case errors.Is(lookupErr, history.ErrNoStore):
		v.State = StateNotChecked
	default:
		return nil, lookupErr
	}
	if v.Loss == nil { // a record that is there may be a retry's, after the first was lost
		losses, err := s.Losses(ctx)
		if err != nil {
			return nil, err
		}
		v.Losses = losses.Affecting(v.Attempts)
	}
	if len(v.Attempts) == 0 && (v.State == StateAbsent || v.State == StateNotChecked) {
		if len(v.Losses) > 0 {
			s.Warn(v.Losses.Caveat())
		}
		return nil, fmt.Errorf("%w of %s; check the id, and give the --store and --journal that the server uses", ErrNothingKnown, id)
	}

	err = history.Consult(ctx, v.Traced, func(context.Context, idempotency.ID) (idempotency.RecordInfo, error) { return info, lookupErr })
	v.describe(v.Attempts)
	v.Runs = ViewAll(v.Traced, ViewRun)
	if journal != nil {
		v.Counts = &trail.Counts
	}
	switch {
	case err != nil || v.Step > 0:
	case lookupErr == nil:
		var steps []idempotency.RecordInfo
		if steps, err = s.guard.Steps(ctx, id); errors.Is(err, idempotency.ErrNotFound) {
			err = nil // it has just expired
		}
		if v.Steps = ViewAll(steps, viewRecord); len(steps) > 0 && len(v.Traced) > 0 {
			v.Traced[len(v.Traced)-1].HasSteps = true
		}
	case journal != nil:
		if v.TracedSteps, err = history.StepRuns(ctx, journal, id, trail.Attempts); err == nil {
			err = history.Consult(ctx, v.TracedSteps, s.Lookup)
		}
		v.StepRuns = ViewAll(v.TracedSteps, ViewRun)
	}
	if err == nil && journal != nil && v.Loss == nil {
		err = s.addAction(ctx, v)
	}
	return v, err
}

// addAction says whether the record's action was done twice.
func (s *Sources) addAction(ctx context.Context, v *Story) (err error) {
	v.Finding, err = s.judge(ctx, history.Search{Records: []idempotency.ID{v.ID}}, func(f *Finding) Conclusion {
		for i := range slices.Backward(f.Actions) {
			if f.Actions[i].has(v.ID) {
				v.Action = &f.Actions[i]
				return v.Action.Conclusion
			}
		}
		return conclude(f)
	})
	if err != nil {
		return err
	}
	if v.Sharing = v.Finding.Sharing; v.Action != nil {
		v.Elsewhere = slices.DeleteFunc(slices.Concat(v.Action.Of.Runs, v.Action.Of.Others), func(r *history.Run) bool { return r.ID == v.ID })
	}
	return nil
}

// Failed reports whether retries get a saved failure that an operator can replace, and whether they can free its key instead.
func (v *Story) Failed() (replace, free bool) {
	n := len(v.Traced)
	replace = v.State == idempotency.StateDone && v.Status >= http.StatusBadRequest && (n == 0 || v.Traced[n-1].Witness != history.Operator)
	return replace, replace && v.Step == 0 && len(v.Steps) == 0 && (n == 0 || v.Traced[n-1].Resumes == 0)
}
