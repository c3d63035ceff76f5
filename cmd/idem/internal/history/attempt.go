// Package history folds a journal's entries into attempts, and into runs with
// what is known of their effects.
package history

import (
	"time"

	"github.com/idempotency/idempotency"
)

// An Attempt is the last of the entries that share an attempt's id, with the
// time at which it began. Its Verdict is "started" if it has not been seen to
// end, and "resolve_failed" for a resolution that was canceled.
type Attempt struct {
	idempotency.Entry

	// Repeats is how many more attempts like it this one stands for. The last began at LastTime.
	Repeats  int       `json:"repeats,omitzero"`
	LastTime time.Time `json:"last_time,omitzero"`
}

// A Kind is the part that an attempt played.
type Kind uint8

// The kinds of attempt.
const (
	Ran Kind = iota
	Replayed
	Reconciled
	Refused
	Resolved // by an operator, so not a caller's attempt
)

// Kind returns the part that a played.
func (a Attempt) Kind() Kind { return kindOf(a.Verdict) }

func kindOf(v idempotency.Verdict) Kind {
	switch v {
	case idempotency.VerdictStarted, idempotency.VerdictRan, idempotency.VerdictNoEffect, idempotency.VerdictUnknown,
		idempotency.VerdictInterrupted, idempotency.VerdictShadowed, verdictCommitUnknown:
		return Ran
	case idempotency.VerdictReplayed:
		return Replayed
	case idempotency.VerdictReconciled:
		return Reconciled
	case idempotency.VerdictResolvedHappened, idempotency.VerdictResolvedDidNotHappen, idempotency.VerdictResolveFailed,
		idempotency.VerdictResolvedHappenedLate:
		return Resolved
	default:
		return Refused
	}
}

// arrival is when the attempt of e began, as far as e alone can tell.
func arrival(e idempotency.Entry) time.Time { return e.Time.Add(-e.Duration) }

// openAttempts holds the attempts that may yet get a second entry.
type openAttempts map[string]Attempt

// add returns the attempt that e completes, if it does.
func (f openAttempts) add(e idempotency.Entry) (Attempt, bool) {
	a := Attempt{Entry: e}
	a.Time = arrival(e)
	if first, ok := f[e.Attempt]; ok {
		a.Time = first.Time
		delete(f, e.Attempt)
	}
	switch e.Verdict {
	case idempotency.VerdictStarted, idempotency.VerdictResolvedHappened, idempotency.VerdictResolvedDidNotHappen:
		f[e.Attempt] = a
		return Attempt{}, false
	default:
		return a, true
	}
}

// Counts are attempts by kind. Attempts is the sum of all but Resolutions and Steps.
type Counts struct {
	Attempts    int `json:"attempts"`
	Runs        int `json:"runs"`
	Replays     int `json:"replays"`
	Reconciled  int `json:"reconciled"`
	Refusals    int `json:"refusals"`
	Resolutions int `json:"resolutions"`

	Resumes int `json:"resumes,omitzero"` // attempts that went on with an earlier one's run
	Steps   int `json:"steps,omitzero"`   // attempts at the steps of these calls
}

// addStep counts a step's attempt, which is a part of its call's.
func (c *Counts) addStep(a Attempt) {
	if a.Kind() == Resolved {
		c.Add(a)
	} else {
		c.Steps++
	}
}

// Add counts a.
func (c *Counts) Add(a Attempt) {
	switch a.Kind() {
	case Ran:
		if a.Resumes != "" {
			c.Resumes++
		} else {
			c.Runs++
		}
	case Replayed:
		c.Replays++
	case Reconciled:
		c.Reconciled++
	case Refused:
		c.Refusals++
	case Resolved:
		if a.Verdict != idempotency.VerdictResolveFailed {
			c.Resolutions++
		}
		return
	}
	c.Attempts++
}
