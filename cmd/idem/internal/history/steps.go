package history

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
)

// stepSlack allows for the clocks of the hosts that ran one call.
const stepSlack = time.Minute

// StepRuns returns the runs of a call's steps, oldest first. A journal cannot be asked
// for them, so this reads all that was written while the call's attempts ran.
func StepRuns(ctx context.Context, j idempotency.Journal, call idempotency.ID, attempts []Attempt) ([]*Run, error) {
	ran := slices.DeleteFunc(slices.Clone(attempts), func(a Attempt) bool { return a.Kind() != Ran })
	if len(ran) == 0 {
		return nil, nil
	}
	q := idempotency.Query{Since: ran[0].Time.Add(-stepSlack)}
	if last := ran[len(ran)-1]; last.Verdict != idempotency.VerdictStarted {
		q.Until = last.Time.Add(last.Duration + stepSlack)
	}
	var ids []idempotency.ID
	for e, err := range j.Search(ctx, q) {
		switch {
		case err != nil:
			return nil, err
		case len(ids) == MaxAttempts:
			return nil, errTooMany
		case e.StepOf == call:
			ids = append(ids, e.ID)
		}
	}
	trail, err := Follow(ctx, j, ids, q.Since)
	return trail.Runs, err
}

// NoteFallbacks looks among the steps of the runs' calls for one that may have had its effect
// although it failed, and after which the call went on: the next step may have done the same.
func NoteFallbacks(ctx context.Context, j idempotency.Journal, runs []*Run, lookup Lookup) error {
	var calls []idempotency.ID
	for _, r := range runs {
		calls = append(calls, cmp.Or(r.StepOf, r.ID))
	}
	wanted, queries := queriesFor(j, calls, func(id idempotency.ID) idempotency.Query { return idempotency.Query{StepOf: id} })
	stepIDs, troubled := map[idempotency.ID][]idempotency.ID{}, map[idempotency.ID]bool{}
	err := visitAll(ctx, j, func(e idempotency.Entry) error {
		if wanted[e.StepOf] && kindOf(e.Verdict) == Ran {
			stepIDs[e.StepOf] = append(stepIDs[e.StepOf], e.ID)
			troubled[e.StepOf] = troubled[e.StepOf] || effectOf(e.Status) == Failed || e.Verdict == idempotency.VerdictUnknown
		}
		return nil
	}, queries...)
	if err != nil {
		return err
	}
	var ids []idempotency.ID
	for call := range troubled {
		if troubled[call] {
			ids = append(ids, stepIDs[call]...)
		}
	}
	trail, err := Follow(ctx, j, ids, time.Time{})
	if err == nil {
		err = Consult(ctx, trail.Runs, lookup)
	}
	fallbacks := map[idempotency.ID][]*Run{}
	for _, step := range trail.Runs {
		switch found := fallbacks[step.StepOf]; {
		case step.Effect == None:
		case len(found) == 0 && (step.failed || step.Effect == Unknown), len(found) == 1 && step.Step > found[0].Step:
			fallbacks[step.StepOf] = append(found, step)
		}
	}
	for _, r := range runs {
		if found := fallbacks[cmp.Or(r.StepOf, r.ID)]; len(found) == 2 && (r.Step == 0 || slices.ContainsFunc(found, r.isSame)) {
			r.fallback = found
		}
	}
	return err
}

// NoteSteps asks the store which of the open runs have steps, for a trail that lacks the steps' entries.
func NoteSteps(ctx context.Context, g *idempotency.Guard, runs []*Run) error {
	for _, r := range runs {
		if !r.Open() || r.HasSteps || r.Step > 0 {
			continue
		}
		steps, err := g.Steps(ctx, r.ID)
		if err != nil && !errors.Is(err, idempotency.ErrNotFound) && !errors.Is(err, idempotency.ErrRecordUnreadable) {
			return err
		}
		r.HasSteps = len(steps) > 0
	}
	return nil
}

// Next is what a retry does after a resolution.
type Next string

// What a retry can do.
const (
	NextReplays      Next = "replays"        // it gets the operator's response
	NextSkipsSteps   Next = "skips_steps"    // so too, and the steps that have not run never will
	NextRuns         Next = "runs"           // the key is free
	NextResumes      Next = "resumes"        // it goes on with the call
	NextWaitsForStep Next = "waits_for_step" // a step is still unknown
	NextWaitsForCall Next = "waits_for_call" // the step's call is unknown
	NextNothing      Next = "nothing"        // the step's call has ended
	NextNotChecked   Next = "not_checked"    // the store did not say, or a retry is under way
)

// AfterResolution asks the store what follows now that a record is settled, and for which
// step that waits, if any. It has no error, as the resolution stands whatever it finds.
func AfterResolution(ctx context.Context, g *idempotency.Guard, settled idempotency.RecordInfo, happened bool) (_ Next, lost idempotency.RecordInfo) {
	id, isStep := settled.ID, settled.Step > 0
	if isStep {
		id = settled.StepOf
	}
	steps, stepsErr := g.Steps(ctx, id)
	if happened && !isStep {
		if len(steps) > 0 && settled.State != idempotency.StateDone {
			return NextSkipsSteps, lost
		}
		return NextReplays, lost
	}
	call, err := g.Lookup(ctx, id)
	switch gone := errors.Is(err, idempotency.ErrNotFound); {
	case isStep && (gone || call.State == idempotency.StateDone):
		return NextNothing, lost
	case gone:
		return NextRuns, lost
	case isStep && call.State == idempotency.StateUnknown:
		return NextWaitsForCall, lost
	case stepsErr != nil || call.State != idempotency.StateInterrupted:
		return NextNotChecked, lost
	}
	if i := slices.IndexFunc(steps, func(s idempotency.RecordInfo) bool { return s.State == idempotency.StateUnknown }); i >= 0 {
		return NextWaitsForStep, steps[i]
	}
	return NextResumes, lost
}
