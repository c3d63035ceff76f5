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

	// Acknowledge takes the record of a loss off the list, in place of saying whether it happened.
	Acknowledge bool

	// Overrule confirms a change to a final result: to the one saved at Saved or, if that is zero, to whichever there is.
	Overrule bool
	Saved    time.Time

	// Response is what retries get if it happened. A nil Body stands for the default.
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

	Loss *history.Loss `json:"loss,omitempty"` // the one that was acknowledged

	Answer    Answer `json:"-"`
	Operation string `json:"-"`
	Mark      bool   `json:"-"` // it names no caller, so it keeps no response for one
	LostStep  Record `json:"-"` // the one that Next waits for
}

// Late reports whether only the journal could be told that the attempt happened.
func (v Resolution) Late() bool { return v.Verdict == idempotency.VerdictResolvedHappenedLate }

// Answered reports whether a retry will get the Answer.
func (v Resolution) Answered() bool { return v.Status != 0 && !v.Mark && v.Next != history.NextNothing }

// NextText says what a retry will do. It is empty if that is not known, or waits for another decision.
func (v Resolution) NextText() string {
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

func (v Resolution) lateText() string {
	const twice = "It was settled as not happened, and a retry has since had the key, so it may have been done twice. The journal now says so. "
	switch v.Next {
	case history.NextReplays:
		return twice + "Retries get the later attempt's result. Look for a second effect at the target."
	case history.NextRuns:
		return twice + "The key is free, so another retry would run: stop its caller."
	default:
		return twice + "The later attempt has no result yet. If that needs settling, say that it happened, or yet another retry may run."
	}
}

// A resolver settles records, sealed as the servers would seal them. Its backend must be closed.
type resolver struct {
	backend *backend.Backend
	guard   *idempotency.Guard
	many    bool // so the journal is not searched for each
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
	v, err := r.resolve(ctx, d)
	return v, errors.Join(err, r.backend.Close())
}

func (r *resolver) resolve(ctx context.Context, d Decision) (v Resolution, err error) {
	id, g := d.ID, r.guard
	var info idempotency.RecordInfo
	if err = r.backend.CheckSealing(ctx, id); err == nil {
		info, err = g.Lookup(ctx, id)
	}
	if corrects := d.Happened && errors.Is(err, idempotency.ErrNotFound); err != nil && !corrects {
		return v, err
	}
	v = Resolution{ID: id, Attempt: cmp.Or(strings.ToLower(strings.TrimSpace(d.Attempt)), info.Attempt)}
	v.StepOf, v.Step, v.Operation, v.Mark = info.StepOf, info.Step, info.Operation, history.IsMark(info)
	ctx = idempotency.WithOperator(ctx, d.By)
	if d.Overrule {
		ctx = idempotency.WithOverrule(ctx, cmp.Or(d.Saved, info.Time))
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
	case d.Happened:
		err = r.happened(ctx, d, info, &v)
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
	if v.Answer, err = (Record{ID: d.ID, Front: info.Front}).Answer(d.Response); err != nil {
		return err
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
		v.Next = history.NextReplays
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
