package history

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// MaxRuns is how many runs a ledger holds.
const MaxRuns = 20_000_000

// The refusals that say something of a run.
const (
	verdictOutcomeUnknown   idempotency.Verdict = "outcome_unknown"
	verdictMismatch         idempotency.Verdict = "request_mismatch"
	verdictNotKept          idempotency.Verdict = "response_not_kept"
	verdictStoreUnavailable idempotency.Verdict = "store_unavailable"
)

// verdictCommitUnknown ends a transactional run that had its effect once, or left nothing.
const verdictCommitUnknown idempotency.Verdict = entryjson.CommitUnknown

// promptRetry is how soon the next run under a key must begin to show that a commit
// in doubt left nothing. A later one may have found the committed record expired,
// and the journal does not hold the TTL.
const promptRetry = time.Minute

// A Ledger follows runs through a journal. Its memory does not grow with replays
// and refusals, and it keeps the fields only of runs that may be lost.
type Ledger struct {
	subject   func(idempotency.Entry) (string, bool)
	describes bool // each run is to keep what it was for

	seen    seen
	runs    []*Run
	latest  map[idempotency.ID]*Run
	started map[string]*Run // by attempt, until it ends; nil if it is not followed
	lost    map[string]*Run // by attempt, those that ended unknown or failed, which an operator may yet settle
	linked  map[string]*Run // by attempt, those that were resumed or that an operator may have reopened
	names   map[string]string

	resolutions []resolution
	canceled    map[string]bool // by attempt
}

// NewLedger returns a ledger of the runs for whose first entry subject reports true.
func NewLedger(subject func(idempotency.Entry) (string, bool)) *Ledger {
	return &Ledger{
		subject: subject, latest: map[idempotency.ID]*Run{},
		started: map[string]*Run{}, lost: map[string]*Run{}, linked: map[string]*Run{},
		canceled: map[string]bool{}, names: map[string]string{},
	}
}

// Finish returns the runs, oldest first. It ends the use of the ledger.
func (l *Ledger) Finish() []*Run {
	// This waits until now, as the next run's entry can come before the run's own verdict.
	for _, r := range l.runs {
		if r.commitUnknown && r.retriedPromptly && r.Effect == Unknown {
			r.Effect, r.Witness = None, Store
		}
	}
	for _, res := range l.resolutions {
		if !l.canceled[res.Attempt] {
			res.apply()
		}
	}
	for _, res := range l.resolutions {
		if r := res.run; r.foundLate && r.Effect == Unknown && !l.latest[r.ID].mayHaveEffectSince(r) {
			r.Effect = Done
		}
	}
	runs := slices.DeleteFunc(l.runs, func(r *Run) bool { return r.neverRan })
	*l = Ledger{}
	return runs
}

// Add takes the journal's next entry.
func (l *Ledger) Add(e idempotency.Entry) error {
	_, err := l.take(e)
	return err
}

// take is Add, and also reports whether e told anything new.
func (l *Ledger) take(e idempotency.Entry) (bool, error) {
	if e.Verdict == idempotency.VerdictRecordsLost || !l.seen.isNew(&e) { // a loss is no attempt
		return false, nil
	}
	if len(l.runs) >= MaxRuns {
		return false, fmt.Errorf("the journal has more than %d runs; prune it", MaxRuns)
	}
	if e.Replaces != "" && kindOf(e.Verdict) != Resolved {
		l.replace(e)
	}
	if call := l.latest[e.StepOf]; call != nil {
		call.HasSteps = true
	}
	switch r, ok := l.started[e.Attempt]; {
	case ok && e.Verdict != idempotency.VerdictStarted:
		delete(l.started, e.Attempt)
		l.end(r, e)
	case e.Verdict == idempotency.VerdictShadowed:
		l.shadowed(e)
	case ok:
	case e.ID.IsZero():
		l.keyless(e)
	case e.Resumes != "":
		l.resume(e)
	case l.linked[e.Attempt] != nil && kindOf(e.Verdict) != Resolved:
		// It came after the entry of the attempt that resumed it.
	case e.Verdict == idempotency.VerdictStarted:
		attempt, r := strings.Clone(e.Attempt), l.begin(e)
		if l.started[attempt] = r; r != nil {
			r.Attempt = attempt
		}
	case kindOf(e.Verdict) == Ran:
		l.end(l.begin(e), e)
	case kindOf(e.Verdict) == Resolved:
		l.resolve(e)
	default:
		l.observe(e)
	}
	return true, nil
}

// unguarded begins a run that had no record, and so says nothing of any other. It returns
// nil if that is not followed.
func (l *Ledger) unguarded(e idempotency.Entry) *Run {
	subject, ok := l.subject(e)
	if !ok {
		return nil
	}
	r := &Run{
		ID: e.ID, Attempt: strings.Clone(e.Attempt), Began: arrival(e), Subject: strings.Clone(subject),
		front: l.intern(e.Front), Operation: l.intern(e.Operation), Scope: l.intern(e.Scope), Gone: true, write: l.describe(e),
	}
	l.runs = append(l.runs, r)
	return r
}

func (l *Ledger) describe(e idempotency.Entry) *write {
	if !l.describes {
		return nil
	}
	return writeOf(e)
}

// keyless takes the first entry of an attempt that had no usable key.
func (l *Ledger) keyless(e idempotency.Entry) {
	if e.Verdict == idempotency.VerdictStarted {
		l.started[strings.Clone(e.Attempt)] = l.unguarded(e)
	} else if kindOf(e.Verdict) == Ran {
		l.end(l.unguarded(e), e)
	}
}

func (l *Ledger) shadowed(e idempotency.Entry) {
	r := l.unguarded(e)
	if r == nil {
		return
	}
	r.Status, r.ended = e.Status, true
	switch cmp.Or(e.Shadow, new(idempotency.Shadow)).Effect {
	case idempotency.EffectDone.String():
		r.Effect = effectOf(e.Status)
	case idempotency.EffectNone.String():
		r.Effect = None
	default:
		r.gaveUp = true
	}
}

// resume takes the first entry of an attempt that went on with another's work. If
// the journal lacks that other, nothing shows which run it was, so a new one begins.
func (l *Ledger) resume(e idempotency.Entry) {
	r, ran := cmp.Or(l.linked[e.Resumes], l.started[e.Resumes], l.lost[e.Resumes]), kindOf(e.Verdict) == Ran
	if last := l.latest[e.ID]; r == nil && last != nil && last.Attempt == e.Resumes {
		r = last // its result was not saved
	}
	if r == nil && ran {
		r = l.begin(e)
	}
	attempt := strings.Clone(e.Attempt)
	if e.Verdict == idempotency.VerdictStarted {
		l.started[attempt] = r
	}
	if r == nil {
		return
	}
	// One that was refused may hold the record all the same.
	l.link(r, strings.Clone(e.Resumes))
	if l.link(r, attempt); !ran {
		return
	}
	r.Resumes++
	r.Attempt, r.resumed, r.ended, r.neverRan, r.Interrupted = attempt, arrival(e), false, false, false
	if r.Effect != Done && r.Effect != Found {
		r.Effect, r.Status, r.Witness = Unknown, 0, Itself
	}
	if e.Verdict != idempotency.VerdictStarted {
		l.end(r, e)
	}
}

func (l *Ledger) link(r *Run, attempt string) {
	if l.linked[attempt] != r {
		l.linked[attempt], r.owners = r, append(r.owners, attempt)
	}
}

// replace takes the word of an attempt that took a key over: the lost one had no effect.
func (l *Ledger) replace(e idempotency.Entry) {
	r := cmp.Or(l.started[e.Replaces], l.lost[e.Replaces])
	if r == nil || r.Effect != Unknown {
		return
	}
	switch r.Gone = true; {
	case r.transactional && !r.gaveUp:
		r.Effect, r.Witness = None, Store
	case respelled(r.fields, e.Fields):
		// A look-up for 7.0 may have missed the effect of 7.
	default:
		r.Effect, r.Witness = None, Hook
	}
}

// begin returns nil for a run that is not followed.
func (l *Ledger) begin(e idempotency.Entry) *Run {
	other := l.latest[e.ID]
	// A run's entries can come after those of a later run, or of retries that met it.
	overtaken := other != nil && !other.Inferred && e.Verdict != idempotency.VerdictStarted && kindOf(e.Verdict) == Ran && e.Time.Before(other.Began)
	switch {
	case other == nil || overtaken:
	case other.Inferred && other.Witness != Hook && kindOf(e.Verdict) == Ran && e.Replaces == "" && arrival(e).Before(other.met):
		other.Inferred, other.Began, other.transactional, other.fields = false, arrival(e), e.Transactional, e.Fields
		other.write = l.describe(e)
		return other
	default:
		other.Gone, other.retriedPromptly = true, e.Time.Sub(other.Began) < promptRetry
		delete(l.latest, e.ID)
	}
	subject, ok := l.subject(e)
	if !ok {
		return nil
	}
	r := &Run{
		ID: e.ID, Began: arrival(e), Subject: strings.Clone(subject),
		front: l.intern(e.Front), Operation: l.intern(e.Operation), Scope: l.intern(e.Scope), transactional: e.Transactional, fields: e.Fields,
		StepOf: e.StepOf, Step: e.Step, call: l.latest[e.StepOf], write: l.describe(e),
	}
	if l.runs = append(l.runs, r); overtaken {
		r.previous, other.previous = other.previous, r
	} else {
		l.latest[e.ID], r.previous = r, other
	}
	return r
}

func (l *Ledger) intern(s string) string {
	kept, ok := l.names[s]
	if !ok {
		kept = strings.Clone(s)
		l.names[kept] = kept
	}
	return kept
}

// end takes a run's own verdict. It may come late, and outweighs what others
// have said meanwhile unless it is "unknown".
func (l *Ledger) end(r *Run, e idempotency.Entry) {
	if r == nil || r.Resumes > 0 && r.Attempt != e.Attempt && (e.Verdict != idempotency.VerdictRan || r.Effect != Unknown) {
		return // of a resumed run, the last attempt has the word
	}
	if r.ended = true; r.Attempt == "" {
		r.Attempt = strings.Clone(e.Attempt)
	}
	switch {
	case e.Verdict == idempotency.VerdictRan:
		r.Effect, r.Status, r.Witness = effectOf(e.Status), e.Status, Itself
		r.failed = r.Effect == Failed
	case e.Verdict == idempotency.VerdictInterrupted, e.Resumes != "" && e.Verdict != idempotency.VerdictUnknown:
		r.Interrupted = true // if this attempt did nothing, an earlier one may have
	case e.Verdict == idempotency.VerdictNoEffect:
		r.Effect, r.Status, r.Witness = None, e.Status, Itself
	case e.Verdict == idempotency.VerdictUnknown:
		r.gaveUp = true
	case e.Verdict == verdictCommitUnknown:
		r.commitUnknown = true
	case r.transactional && e.Verdict == verdictStoreUnavailable:
		// Older programs write this refusal for a commit that got no answer, too.
	default:
		r.Effect, r.neverRan = None, true
	}
	if r.Effect == Unknown || r.Effect == Failed {
		l.lost[r.Attempt] = r
	}
	if r.Effect != Unknown {
		r.fields = nil
	}
}

// observe takes an attempt that did not run, for what it saw of an earlier one.
func (l *Ledger) observe(e idempotency.Entry) {
	var effect Effect
	witness := Replay
	switch e.Verdict {
	case idempotency.VerdictReplayed:
		effect = effectOf(e.Status)
	case idempotency.VerdictReconciled:
		if effect, witness = effectOf(e.Status), Hook; effect == Done {
			effect = Found
		}
	case verdictOutcomeUnknown, verdictNotKept:
	default:
		return
	}

	r := l.latest[e.ID]
	if r != nil && r.write != nil && len(r.write.fields) == 0 && len(e.Fields) > 0 && !e.Time.Before(r.Began) {
		// It ran before its route had labels. This attempt is the same request, and has them.
		r.Subject, _ = l.subject(e)
		r.write = writeOf(e)
	}
	switch {
	case r == nil || r.Effect == None && witness == Hook:
		if r = l.begin(e); r == nil {
			return
		}
		if r.Inferred, r.met, r.fields = true, e.Time, nil; effect == Done {
			effect = Found // the result may be one that a hook found
		}
	case e.Time.Before(r.Began) && witness == Replay:
		return // it came late, and tells of an earlier run
	case r.Effect == Unknown:
	case witness == Hook && (r.Witness == Replay || r.Effect == Failed):
		// A replay of what the hook found can reach the journal before the hook's entry.
	default:
		return
	}
	if effect != Unknown {
		r.Effect, r.Status, r.Witness = effect, e.Status, witness
	}
}

// resolve only takes note, since a resolution may yet be canceled.
func (l *Ledger) resolve(e idempotency.Entry) {
	if e.Verdict == idempotency.VerdictResolveFailed {
		l.canceled[e.Attempt] = true
	} else if r := l.settledBy(e); r != nil {
		l.resolutions = append(l.resolutions, resolution{r, r.Resumes, e})
		if e.Verdict == idempotency.VerdictResolvedDidNotHappen {
			l.link(r, strings.Clone(e.Attempt)) // a resumable call's record passes to the operator
		}
	}
}

// settledBy returns the run that a resolution is about. Its entry can reach the
// journal after that of a later run.
func (l *Ledger) settledBy(e idempotency.Entry) *Run {
	if r := l.latest[e.ID]; r != nil && (e.Replaces == "" || r.Inferred || r.Attempt == e.Replaces) {
		return r
	}
	if r := cmp.Or(l.linked[e.Replaces], l.started[e.Replaces], l.lost[e.Replaces]); r != nil {
		return r
	}
	r := l.latest[e.ID]
	for r != nil && r.Attempt != e.Replaces {
		r = r.previous
	}
	return r
}

type resolution struct {
	run     *Run
	resumes int // the run's, until then
	idempotency.Entry
}

// mayHaveEffectSince reports whether r, or a run between earlier and r, may have had its effect.
func (r *Run) mayHaveEffectSince(earlier *Run) bool {
	for r != nil && r != earlier && r.Effect == None {
		r = r.previous
	}
	return r != earlier
}

func (res resolution) apply() {
	r := res.run
	switch r.elsewhere = res.Elsewhere; {
	case res.Elsewhere:
		r.Effect, r.Status, r.Witness = None, 0, Operator
		return
	case res.Verdict == idempotency.VerdictResolvedHappenedLate:
		if r.foundLate = r.Effect == None || r.foundLate; r.Effect == None {
			r.Effect, r.Status, r.Witness, r.Gone = Unknown, 0, Operator, true // what was found may be the retry's effect
		} else if !r.foundLate && r.Effect != Done && r.Effect != Found {
			r.Effect, r.Status, r.Witness, r.Gone = Done, 0, Operator, true
		}
		return
	case res.Verdict == idempotency.VerdictResolvedDidNotHappen && res.Status != 0: // it overrules a saved success
		r.Effect, r.Status, r.Witness = None, 0, Operator
		return
	case res.Verdict == idempotency.VerdictResolvedHappened && r.Effect == Done && r.Status == http.StatusAccepted:
		r.Status, r.Witness = res.Status, Operator
		return
	}
	resumable := r.Step == 0 && r.resumable()
	r.blocked = r.blocked || resumable && (r.Effect == Unknown || r.Resumes > res.resumes)
	if r.Resumes > res.resumes && res.Verdict == idempotency.VerdictResolvedDidNotHappen {
		return // it has gone on since
	}
	if r.Witness == Itself && r.Effect != Unknown && r.Effect != Failed {
		return // the run's own verdict came after all
	}
	if res.Verdict == idempotency.VerdictResolvedHappened {
		r.Effect, r.Status, r.Witness = Done, res.Status, Operator
	} else if resumable && r.Effect == Unknown {
		r.Interrupted, r.Witness = true, Operator // its steps stand
	} else if r.Effect != Found && r.Effect != Done {
		r.Effect, r.Status, r.Witness = None, 0, Operator
	}
}
