package operator

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/serve"
)

// A Decision is what an operator has found out about an attempt.
type Decision struct {
	ID         idempotency.ID
	Attempt    string // empty for whichever the record has
	Happened   bool
	Reason, By string

	// Acknowledge takes the record of a loss off the list, in place of saying whether it happened.
	Acknowledge bool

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

	Loss *history.Loss `json:"loss,omitempty"` // the one that was acknowledged

	Operation string `json:"-"`
	Mark      bool   `json:"-"` // it names no caller, so it keeps no response for one
	LostStep  Record `json:"-"` // the one that Next waits for
}

// NextText says what a retry will do. It is empty if that is not known, or waits for another decision.
func (v Resolution) NextText() string {
	switch v.Next {
	case history.NextReplays:
		if v.Mark {
			return "Retries get response_not_kept, which says that it ran: the store has lost who the caller was."
		}
		return fmt.Sprintf("Retries get status %d.", v.Status)
	case history.NextSkipsSteps:
		return fmt.Sprintf("Retries get status %d, and no more of its steps run.", v.Status)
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

// Resolve settles a record, sealed as the servers would seal it.
func (s *Sources) Resolve(ctx context.Context, d Decision) (v Resolution, err error) {
	id, resp := d.ID, &d.Response
	switch {
	case !d.Happened:
	case resp.Status < 200 || resp.Status > 599:
		return v, fmt.Errorf("status %d: want 200 to 599", resp.Status)
	case len(resp.Body) > 0 && !allowsBody(resp.Status):
		return v, fmt.Errorf("a response with status %d has no body", resp.Status)
	}
	b, err := s.open(ctx, backend.Resolve)
	if err != nil {
		return v, err
	}
	defer func() { err = errors.Join(err, b.Close()) }()
	if err := b.CheckSealing(ctx, id); err != nil {
		return v, err
	}
	// The caller says in its own words all that the guard would log.
	g, err := idempotency.New(b.Store, idempotency.Config{Journal: b.Journal, Keyring: b.Keyring, Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return v, err
	}

	info, err := g.Lookup(ctx, id)
	if corrects := d.Happened && info.State == idempotency.StateFreed; err != nil && !corrects {
		return v, err
	}
	v = Resolution{ID: id, Attempt: cmp.Or(strings.ToLower(strings.TrimSpace(d.Attempt)), info.Attempt)}
	v.StepOf, v.Step, v.Operation, v.Mark = info.StepOf, info.Step, info.Operation, history.IsMark(info)
	ctx = idempotency.WithOperator(ctx, d.By)
	switch loss, isLoss := history.LossOf(info.Front, info.Operation); {
	case isLoss && d.Acknowledge:
		if err := keepLoss(ctx, b.Store, acknowledged{id, loss}); err != nil {
			return v, err
		}
		v.Verdict, v.Next, v.Loss = idempotency.VerdictResolvedHappened, history.NextNothing, &loss
		return v, g.ResolveHappened(ctx, id, v.Attempt, &idempotency.Response{Status: http.StatusOK}, d.Reason)
	case isLoss:
		return v, fmt.Errorf("%w: it is no write, but tells that the store lost records; --acknowledge takes it off the list", idempotency.ErrNotResolvable)
	case d.Acknowledge:
		return v, fmt.Errorf("%w: it tells of no loss that waits to be acknowledged", idempotency.ErrNotResolvable)
	}
	defer func() {
		if err == nil {
			next, lost := history.AfterResolution(ctx, g, info, d.Happened)
			v.Next, v.LostStep = next, viewRecord(lost)
		}
	}()
	if !d.Happened {
		v.Verdict = idempotency.VerdictResolvedDidNotHappen
		v.Early, err = g.ResolveDidNotHappen(ctx, id, v.Attempt, d.Reason)
		return v, err
	}
	// A function's result has a type of its caller's, which only an empty body is sure to fit.
	if resp.Body == nil && info.Front != "do" && info.Front != serve.Front && info.Step == 0 && allowsBody(resp.Status) {
		resp.Body = fmt.Appendf(nil, `{"outcome":"happened","id":"%s"}`, id)
	}
	if len(resp.Body) > 0 && resp.Header["Content-Type"] == nil {
		if resp.Header.Set("Content-Type", "application/json"); !json.Valid(resp.Body) {
			resp.Header.Set("Content-Type", "text/plain; charset=utf-8")
		}
	}
	v.Verdict, v.Status = idempotency.VerdictResolvedHappened, resp.Status
	return v, g.ResolveHappened(ctx, id, v.Attempt, resp, d.Reason)
}

func allowsBody(status int) bool {
	return status != http.StatusNoContent && status != http.StatusResetContent && status != http.StatusNotModified
}
