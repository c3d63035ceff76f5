package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// A Decision is what an operator has found out about an attempt.
type Decision struct {
	ID         idempotency.ID
	Attempt    string // empty for whichever the record has
	Happened   bool
	Reason, By string

	// Elsewhere goes with Happened: the attempt had no effect, but its work was done under another key.
	Elsewhere bool

	// Separate says that the attempt and its twin are separate writes: its key may be freed, and its effect counts.
	Separate bool

	// Acknowledge takes the record of a loss off the list, in place of saying whether it happened.
	Acknowledge bool

	// Overrule confirms a change to a final result: to the one saved at Saved or, if that is zero, to whichever there is.
	Overrule bool
	Saved    time.Time

	// Response is what retries get if it happened. A nil Body and a zero Status stand for the defaults.
	Response idempotency.Response
}

// A Resolution is the answer of "idem resolve".
type Resolution struct {
	ID      idempotency.ID      `json:"id"`
	Attempt string              `json:"attempt"`
	Verdict idempotency.Verdict `json:"verdict"`
	Status  int                 `json:"status,omitzero"`
	Early   time.Duration       `json:"early_ns,omitzero"`
	StepOf  idempotency.ID      `json:"step_of,omitzero"`
	Step    int                 `json:"step,omitzero"`
	Next    history.Next        `json:"next"`
	Warning string              `json:"warning,omitempty"`

	// EarlierFreed is an attempt that was settled as not happened, and whose effect this may be.
	EarlierFreed string `json:"earlier_freed,omitempty"`

	Elsewhere bool           `json:"elsewhere,omitzero"`  // as in the decision
	Twin      *Run           `json:"twin,omitempty"`      // an equal write that was done
	FreedTwin idempotency.ID `json:"freed_twin,omitzero"` // the record of an equal write, whose key is free
	Expired   bool           `json:"expired,omitzero"`    // the attempt's record is gone, so only the journal has changed

	Loss *history.Loss `json:"loss,omitempty"` // the one that was acknowledged

	Answer    Answer `json:"-"`
	Operation string `json:"-"`
	Mark      bool   `json:"-"` // it names no caller, so it keeps no response for one
	LostStep  Record `json:"-"` // the one that Next waits for
}

// Late reports whether the attempt was found to have happened only after a retry had its key.
func (v Resolution) Late() bool {
	return v.Verdict == idempotency.VerdictResolvedHappenedLate && !v.Expired
}

// Answered reports whether a retry will get the Answer.
func (v Resolution) Answered() bool { return v.Status != 0 && !v.Mark && v.Next != history.NextNothing }

// NextText says what a retry will do. It is empty if that is not known, or waits for another decision.
func (v Resolution) NextText() string {
	if v.Expired {
		return "The record of that attempt is gone, so this changes only the journal's answers, and not what a retry does."
	}
	if v.Late() {
		return v.lateText()
	}
	switch v.Next {
	case history.NextReplays:
		if v.Mark {
			return "Retries get response_not_kept, which says that it ran: the store has lost who the caller was."
		}
		return v.Answer.Text()
	case history.NextSkipsSteps:
		return strings.TrimSuffix(v.Answer.Text(), ".") + ", and no more of its steps run."
	case history.NextRuns:
		return "The next retry runs."
	case history.NextResumes:
		switch {
		case v.Step == 0:
			return "The steps that are done stand, and the next retry goes on from there."
		case v.Verdict == idempotency.VerdictResolvedHappened:
			return "The next retry of the call gets this result for the step, and goes on."
		}
		return "The next retry of the call runs this step, and goes on."
	case history.NextNothing:
		return "Its call has ended, so no retry comes to this step."
	default:
		return ""
	}
}

// TwinText says what else may need a decision, because of equal writes. It may be empty.
func (v Resolution) TwinText() string {
	switch {
	case !v.FreedTwin.IsZero():
		return fmt.Sprintf("The key of an equal write is free, so its retry would do this again. Settle the record %s as done elsewhere.", v.FreedTwin)
	case v.Verdict != idempotency.VerdictResolvedHappened || v.Elsewhere == (v.Twin != nil):
		return ""
	case v.Elsewhere:
		return "The journal shows no equal write that was done. Retries no longer run, so be sure that the work was."
	}
	return "An equal write was done too. If the effect that you found is that one's, overrule this as done elsewhere."
}

func (v Resolution) lateText() string {
	twice := "It was settled as not happened, and a retry has since had the key, so it may have been done twice. The journal now says so. "
	if v.Elsewhere {
		twice = "A retry has since had the key, and may have repeated what was done elsewhere. "
	}
	switch v.Next {
	case history.NextReplays:
		if v.Mark {
			return "It was settled as not happened, and a retry has since had the key but left it free. The journal has your finding, " +
				"and the key is now closed: retries get response_not_kept, which says that it ran."
		}
		return twice + "Retries get the later attempt's result. Look for a second effect at the target."
	case history.NextRuns:
		return twice + "The key is free, so another retry would run: stop its caller."
	default:
		return twice + "The later attempt has not succeeded. If it had no effect, settle it as done elsewhere, so that no further retry runs."
	}
}

// A resolver settles records, sealed as the servers would seal them. Its backend must be closed.
type resolver struct {
	backend *backend.Backend
	guard   *idempotency.Guard
	many    bool // so the journal is not searched for each
	twins   map[idempotency.ID]history.Twins
}

// resolver opens the store and the journal for writing.
func (s *Sources) resolver(ctx context.Context) (*resolver, error) {
	b, err := s.open(ctx, backend.Resolve)
	if err != nil {
		return nil, err
	}
	// The caller says in its own words all that the guard would log.
	g, err := idempotency.New(b.Store, idempotency.Config{Journal: b.Journal, Keyring: b.Keyring, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return &resolver{backend: b, guard: g}, nil
}

// Resolve settles one record.
func (s *Sources) Resolve(ctx context.Context, d Decision) (Resolution, error) {
	r, err := s.resolver(ctx)
	if err != nil {
		return Resolution{}, err
	}
	var v Resolution
	if err = r.findTwins(ctx, d, d.ID); err == nil {
		v, err = r.resolve(ctx, d)
	}
	return v, errors.Join(err, r.backend.Close())
}

// ErrTwin means that a key was not freed, since its write has a twin that was done.
var ErrTwin = fmt.Errorf("%w: an equal write has been done, under another key or by an earlier attempt, so a retry of this one would repeat it", idempotency.ErrNotResolvable)

func (r *resolver) findTwins(ctx context.Context, d Decision, ids ...idempotency.ID) (err error) {
	if r.backend.Journal != nil && !d.Acknowledge {
		r.twins, err = history.FindTwins(ctx, r.backend.Journal, ids)
	}
	return err
}

// Twins is [history.FindTwins]. It finds none without a journal.
func (s *Sources) Twins(ctx context.Context, records []Record) (map[idempotency.ID]history.Twins, error) {
	if !s.HasJournal() {
		return nil, nil
	}
	journal, err := s.Journal(ctx)
	if err != nil {
		return nil, err
	}
	return history.FindTwins(ctx, journal, ViewAll(records, func(r Record) idempotency.ID { return r.ID }))
}

func (r *resolver) resolve(ctx context.Context, d Decision) (v Resolution, err error) {
	id, g := d.ID, r.guard
	var info idempotency.RecordInfo
	if err = r.backend.CheckSealing(ctx, id); err == nil {
		info, err = g.Lookup(ctx, id)
	}
	if err != nil && !errors.Is(err, idempotency.ErrNotFound) {
		return v, err
	}
	if err == nil || d.Happened {
		v, err = r.resolveRecord(ctx, d, info)
	}
	// A record that is another attempt's may be a retry's, of which the operator has yet to learn.
	gone := errors.Is(err, idempotency.ErrNotFound) || errors.Is(err, idempotency.ErrNotResolvable) && d.Overrule
	if gone && d.attempt() != info.Attempt && !d.Acknowledge {
		if corrected, correctErr := r.correctJournal(ctx, d, err); correctErr == nil || !errors.Is(correctErr, err) {
			return corrected, correctErr
		}
	}
	return v, err
}

// resolveRecord is given a zero info if there is no record.
func (r *resolver) resolveRecord(ctx context.Context, d Decision, info idempotency.RecordInfo) (v Resolution, err error) {
	id, g, twins := d.ID, r.guard, r.twins[d.ID]
	v = Resolution{ID: id, Attempt: cmp.Or(d.attempt(), info.Attempt)}
	if v.Attempt != info.Attempt || twins.Done != nil && twins.Done.Attempt == v.Attempt {
		twins = history.Twins{} // they are another attempt's
	}
	// To mend the answer does not make the effect this attempt's.
	d.Elsewhere = d.Elsewhere || d.Happened && twins.Elsewhere && !d.Separate
	if v.Elsewhere = d.Elsewhere; twins.Done != nil {
		v.Twin = new(ViewRun(twins.Done))
	}
	if d.Happened && twins.Freed != nil {
		v.FreedTwin = twins.Freed.ID
	}
	v.StepOf, v.Step, v.Operation, v.Mark = info.StepOf, info.Step, info.Operation, history.IsMark(info)
	ctx = idempotency.WithOperator(ctx, d.By)
	if d.Overrule {
		ctx = idempotency.WithOverrule(ctx, cmp.Or(d.Saved, info.Time))
	}
	if d.Elsewhere {
		ctx = idempotency.WithEffectElsewhere(ctx)
	}
	switch loss, isLoss := history.LossOf(info.Front, info.Operation); {
	case isLoss && d.Acknowledge:
		if err := keepLoss(ctx, r.backend.Store, acknowledged{id, loss}); err != nil {
			return v, err
		}
		v.Verdict, v.Next, v.Loss = idempotency.VerdictResolvedHappened, history.NextNothing, &loss
		return v, g.ResolveHappened(ctx, id, v.Attempt, &idempotency.Response{Status: http.StatusOK}, d.Reason)
	case isLoss:
		return v, fmt.Errorf("%w: it is no write, but tells that the store lost records; --acknowledge takes it off the list", idempotency.ErrNotResolvable)
	case d.Acknowledge:
		return v, fmt.Errorf("%w: it tells of no loss that waits to be acknowledged", idempotency.ErrNotResolvable)
	case d.Elsewhere && r.many && v.Twin == nil:
		return v, fmt.Errorf("%w: the journal shows no equal write that was done; if there is one, settle this record by itself", idempotency.ErrNotResolvable)
	case d.Happened:
		err = r.happened(ctx, d, info, &v)
	case v.Twin != nil && !d.Separate && info.State != idempotency.StateRunning:
		return v, ErrTwin
	default:
		v.Verdict = idempotency.VerdictResolvedDidNotHappen
		v.Early, err = g.ResolveDidNotHappen(ctx, id, v.Attempt, d.Reason)
	}
	if err == nil && !v.Late() {
		next, lost := history.AfterResolution(ctx, g, info, d.Happened)
		v.Next, v.LostStep = next, viewRecord(lost)
	}
	return v, err
}

// happened fills in v. The info is zero if there is no record.
func (r *resolver) happened(ctx context.Context, d Decision, info idempotency.RecordInfo, v *Resolution) (err error) {
	if d.Elsewhere && d.Response.Body == nil && info.Final && !info.NotKept && v.Attempt == info.Attempt {
		d.Response.Body, d.Response.Header = info.Response.Body, info.Response.Header // only the journal was wrong
	}
	record := viewRecord(info)
	record.ID = d.ID
	if v.Answer, err = record.Answer(d.Response); err != nil {
		return err
	}
	if d.Overrule && d.Response.Body == nil && info.Final && v.Attempt == info.Attempt && losesBody(info.Response, v.Answer) {
		return invalid("the saved result has a body, which the default answer would replace; give the body that retries are to get")
	}
	v.Warning = v.Answer.Warning
	if d.Attempt == "" && !d.Overrule && !info.Resolved && !r.many {
		if err := r.chooseAttempt(ctx, info, v); err != nil {
			return err
		}
	}
	if v.Attempt == "" {
		return idempotency.ErrNotFound
	}
	err = r.guard.ResolveHappened(ctx, d.ID, v.Attempt, &v.Answer.Response, d.Reason)
	if !errors.Is(err, idempotency.ErrResolvedLate) {
		v.Verdict, v.Status = idempotency.VerdictResolvedHappened, v.Answer.Status
		return err
	}
	v.Verdict, v.Warning, v.Next = idempotency.VerdictResolvedHappenedLate, "", history.NextNotChecked
	if now, err := r.guard.Lookup(ctx, d.ID); errors.Is(err, idempotency.ErrNotFound) {
		v.Next = history.NextRuns
	} else if now.Final {
		v.Next, v.Mark = history.NextReplays, now.Attempt == v.Attempt
	}
	return nil
}

// chooseAttempt is for a "happened" that names no attempt. If the record's own cannot be
// settled, the finding is about the earlier one that was settled as not having happened.
func (r *resolver) chooseAttempt(ctx context.Context, info idempotency.RecordInfo, v *Resolution) error {
	var freeing idempotency.Entry
	if r.backend.Journal != nil && info.State != idempotency.StateFreed {
		for e, err := range r.backend.Journal.Search(ctx, idempotency.Query{ID: v.ID}) {
			if err != nil {
				return err
			}
			if e.Verdict == idempotency.VerdictResolvedDidNotHappen && e.Replaces != info.Attempt && e.Attempt != info.Attempt {
				freeing = e
			}
		}
	}
	switch {
	case freeing.Replaces == "":
	case info.Attempt == "", info.Final, info.State == idempotency.StateRunning:
		v.Attempt = freeing.Replaces
	default:
		v.EarlierFreed = freeing.Replaces
	}
	return nil
}
