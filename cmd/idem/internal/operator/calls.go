package operator

import (
	"cmp"
	"slices"

	"github.com/idempotency/idempotency"
)

// A Wait is what a listed record waits for.
type Wait string

// What a record can wait for.
const (
	WaitsForDecision Wait = "decision" // an operator's
	WaitsForStep     Wait = "step"     // a decision on its LostStep
	WaitsForRetry    Wait = "retry"    // its caller's, which will go on with it
	WaitsForAttempt  Wait = "attempt"  // the end of the one that is running
)

func waitOf(state idempotency.State) Wait {
	switch state {
	case idempotency.StateRunning:
		return WaitsForAttempt
	case idempotency.StateInterrupted, idempotency.StateAbandoned:
		return WaitsForRetry
	default:
		return WaitsForDecision
	}
}

// ToSettle returns the record that a listed one needs a decision on: itself, its lost step, or nil.
func (v Record) ToSettle() *Record {
	if v.WaitsFor == WaitsForDecision {
		return &v
	}
	return v.LostStep
}

// ToOpen returns the id of the record that an operator should look at first.
func (v Record) ToOpen() idempotency.ID { return cmp.Or(v.LostStep, &v).ID }

// foldSteps leaves one row for each call. A step keeps its own if its call is not among
// the records, or if it is a second lost one, as from an earlier use of the key.
func foldSteps(records []Record) []Record {
	calls := map[idempotency.ID]*Record{}
	for i, r := range records {
		if r.Step == 0 && r.State != StateFailed {
			calls[r.ID] = &records[i]
		}
	}
	folded := map[idempotency.ID]bool{}
	for _, step := range records {
		switch call := calls[step.StepOf]; {
		case call == nil, step.State == StateFailed:
		case step.State != idempotency.StateUnknown:
			folded[step.ID] = true
		case call.LostStep == nil:
			call.WaitsFor, call.LostStep, folded[step.ID] = WaitsForStep, &step, true
		}
	}
	return slices.DeleteFunc(records, func(r Record) bool { return folded[r.ID] })
}
