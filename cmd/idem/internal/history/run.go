package history

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
)

// An Effect is what is known of a run's effect.
type Effect uint8

// The effects.
const (
	Unknown Effect = iota
	Running
	Done   // it had its effect
	Found  // an effect exists, which may be this run's, another's or one made by hand
	Failed // a saved failure, which may or may not have had an effect
	None
)

func (e Effect) String() string {
	return [...]string{"unknown", "running", "done", "found", "failed", "none"}[e]
}

// A Witness is the source of what is known of an effect.
type Witness uint8

// The witnesses.
const (
	Itself Witness = iota
	Replay
	Hook
	Operator
	Store
)

func (w Witness) String() string {
	return [...]string{"run", "replay", "reconcile", "operator", "store"}[w]
}

// A Run is one execution of the work, with all the attempts that resumed it.
type Run struct {
	ID               idempotency.ID
	Attempt          string // the last; empty if it is inferred, until the store names it
	Began            time.Time
	Subject          string // as the ledger's function gave it
	Operation, Scope string
	Status           int
	Effect           Effect
	Witness          Witness

	// SettlesAfter is how long after it began it may take effect. It is zero unless
	// the store has its record, with the outcome unknown.
	SettlesAfter time.Duration

	StepOf  idempotency.ID // the call that it is a step of
	Step    int            // its place there, from 1
	Resumes int            // how many attempts went on with it

	HasSteps    bool // the entries that were read show some
	Interrupted bool // if its effect is unknown: it stopped before its end, and a retry goes on with it
	Inferred    bool // the journal has no entry of the run, only of what it left
	Gone        bool // its record has expired, was freed, or is a later run's
	Settling    bool // the store says that it may still take effect

	gaveUp, ended, transactional, neverRan bool
	commitUnknown, retriedPromptly         bool

	blocked   bool // it is resumable, and yet came to need an operator
	elsewhere bool // an operator has said that another run did its work
	foundLate bool // an operator found its effect after its key had been freed, or its record had expired
	failed    bool // by its own verdict, whatever was found later

	front    string
	write    *write // only from [Find]
	fallback []*Run // from [NoteFallbacks]: a step that may have had its effect, and the next

	previous *Run     // the run before it under its key
	call     *Run     // for a step, if that is followed
	owners   []string // attempts besides the last that may hold its record
	resumed  time.Time
	met      time.Time         // if it is inferred, when an attempt first saw what it left
	fields   map[string]string // kept only while a later attempt may replace it
}

func effectOf(status int) Effect {
	if status >= http.StatusBadRequest {
		return Failed
	}
	return Done
}

// DoneElsewhere reports whether an operator has said that another run did its work.
func (r *Run) DoneElsewhere() bool { return r.elsewhere }

// LastBegan returns when the run's last attempt began.
func (r *Run) LastBegan() time.Time {
	if r.Resumes > 0 {
		return r.resumed
	}
	return r.Began
}

// MayBePartlyDone reports whether the run is known to be resumable, and not to have reached its end.
func (r *Run) MayBePartlyDone() bool { return r.Effect == Unknown && r.resumable() }

func (r *Run) resumable() bool { return r.HasSteps || r.Interrupted || r.Resumes > 0 || r.blocked }

// WasUnknown reports whether the run left an unknown outcome, settled since or not.
// An interruption is none, unless no retry came in time.
func (r *Run) WasUnknown() bool {
	saved := r.Witness == Replay || r.Witness == Store
	lost := !r.ended && !r.transactional && !saved
	if r.Interrupted {
		lost = r.Effect == Unknown && r.Gone
	}
	return !r.Inferred && (r.gaveUp || r.blocked || lost)
}

// Open reports whether the run's outcome is unknown and, as far as is known,
// still has a record to resolve.
func (r *Run) Open() bool { return r.Effect == Unknown && !r.Gone }

// Outcome ends a sentence that begins "The attempt".
func (r *Run) Outcome() string {
	switch partly := r.MayBePartlyDone(); {
	case r.Effect == Unknown && r.ID.IsZero():
		return "may have had its effect"
	case r.Effect == Unknown && r.Witness == Operator && r.Gone && !partly:
		return "was found to have happened only after a retry had its key, so the effect may be the retry's"
	case partly && r.Gone:
		return "may be partly done; its record is gone"
	case partly && r.Interrupted:
		return "stopped before its end, so it may be partly done"
	case partly:
		return "may be partly done"
	case r.Effect == Running:
		return "is still running"
	case r.Effect == Unknown && r.Gone:
		return "may have had its effect; its record is gone"
	case r.Effect == Unknown:
		return "may have had its effect"
	case r.Effect == Failed:
		return "failed" + WithStatus(r.front, r.Status) + ", and may have had an effect"
	case r.Effect == Found && r.Witness == Replay:
		return "replayed a result whose run is not in the journal"
	case r.Effect == Found && r.Inferred:
		return "found an effect, which may have been made by hand"
	case r.Effect == Found:
		return "was lost, and a look-up then found an effect"
	case r.Effect == Done && r.Witness == Operator:
		return "happened, an operator said"
	case r.Effect == Done && r.Witness == Store && r.Status == 0:
		return "ran, but the store has lost its result"
	case r.Effect == Done:
		return "succeeded" + WithStatus(r.front, r.Status)
	case r.elsewhere && r.Witness == Operator:
		return "had no effect, and its work was done elsewhere, an operator said"
	case r.Witness == Operator:
		return "did not happen, an operator said"
	case r.Witness == Hook:
		return "was lost, and a look-up then found no effect"
	}
	return "had no effect"
}

// A Lookup is [idempotency.Guard.Lookup].
type Lookup func(context.Context, idempotency.ID) (idempotency.RecordInfo, error)

// ErrNoStore is what a Lookup returns if there is no store to ask.
var ErrNoStore = errors.New("the store cannot be read")

// Consult asks the store about each run that the journal leaves open.
func Consult(ctx context.Context, runs []*Run, lookup Lookup) error {
	for _, r := range runs {
		// The journal may not show that a call is resumable, and so kept its key and its steps.
		freed := r.Effect == None && r.Witness == Operator && !r.Gone
		if !r.Open() && !freed {
			continue
		}
		switch info, err := lookup(ctx, r.ID); {
		case errors.Is(err, ErrNoStore), errors.Is(err, idempotency.ErrRecordUnreadable):
		case errors.Is(err, idempotency.ErrNotFound):
			r.Gone = true
		case err != nil:
			return fmt.Errorf("look up record %s: %w", r.ID, err)
		case freed:
			if slices.Contains(r.owners, info.Attempt) && info.State != idempotency.StateDone {
				r.Effect, r.Attempt, r.blocked, r.Interrupted = Unknown, info.Attempt, true, info.State == idempotency.StateInterrupted
			}
		case !r.Inferred && info.Attempt != r.Attempt && !slices.Contains(r.owners, info.Attempt):
			r.Gone = true // the later run is newer than what was read, or in another journal
		case info.State == idempotency.StateDone && IsMark(info):
			r.Effect, r.Witness = Done, Store
		case info.State == idempotency.StateDone:
			r.Effect, r.Status, r.Witness = effectOf(info.Response.Status), info.Response.Status, Store
		case info.State == idempotency.StateRunning:
			r.Effect, r.Witness = Running, Store
		case info.State == idempotency.StateAbandoned:
			r.Effect, r.Witness = None, Store
		default:
			r.blocked = r.blocked || info.State == idempotency.StateUnknown && (r.Interrupted || r.Resumes > 0)
			r.Interrupted = info.State == idempotency.StateInterrupted
			r.Attempt, r.Settling = info.Attempt, info.SettlesIn > 0
			r.SettlesAfter = info.SettlesAfter + max(info.Time.Sub(r.Began), 0)
		}
	}
	return nil
}

// Writes returns the runs without the steps that one of them has as its parts:
// those of its record and its subject.
func Writes(runs []*Run) []*Run {
	type call struct {
		id      idempotency.ID
		subject string
	}
	present := map[call]bool{}
	for _, r := range runs {
		if r.Step > 0 {
			present[call{r.StepOf, r.Subject}] = false
		}
	}
	if len(present) == 0 {
		return runs
	}
	for _, r := range runs {
		if _, wanted := present[call{r.ID, r.Subject}]; wanted {
			present[call{r.ID, r.Subject}] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(runs), func(r *Run) bool { return present[call{r.StepOf, r.Subject}] })
}

// Bounds returns how many effects there are at least, and how many the runs
// allow at most. The runs are oldest first.
func Bounds(runs []*Run) (least, most int) {
	found := 0 // a found effect may be that of any earlier run, so they do not add up
	done := 0
	for _, r := range runs {
		switch {
		case r.Effect == None:
		case r.Effect == Unknown && r.foundLate:
			least, most = 1, most+1 // the effect may be a later run's, but there is one
		case r.Effect == Found && r.Inferred:
			found, most = max(found, 1), max(most, 1)
		case r.Effect == Found:
			found, most = max(found, 1), most+1
		case r.Effect == Done && found > 0:
			found, done, most = found+1, done+1, most+1
		case r.Effect == Done:
			done, most = done+1, most+1
		default:
			most++
		}
	}
	return max(least, done, found), most
}
