package idempotency

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"time"
)

const maxSteps = 1000

var (
	errStepOutside  = errors.New("idempotency: Step runs only in a guarded call that has Resume, and a key")
	errStepNested   = errors.New("idempotency: a Step cannot run inside another, or beside it")
	errStepSettings = errors.New("idempotency: a Step takes its Key, Scope, Intent and TTL from its call, so the task must have none")
	errStepPanicked = errors.New("idempotency: a step panicked")
	errTooManySteps = fmt.Errorf("idempotency: a call can have at most %d steps", maxSteps)
)

// Step is [Do] for one part of a resumable call: see [Route.Resume]. It takes the
// guard, the scope and the key from ctx. An attempt that resumes the call gets the
// results of the steps that are done, and runs the rest.
//
// A step that was lost is not run again, unless its task says how that is safe:
// with Transactional, Reconcile or a Resume of its own. Else it waits for an operator.
//
// Each attempt must come to the same steps, in the same order and with the same Name
// and Params; if one does not, the call ends unknown. So make ids and read the clock
// inside a step. Steps run one at a time, do not nest, and number at most 1,000.
//
// An error of the function leaves the step unknown, since a provider can act and then fail,
// unless it is one of the task's Errors, the function has called [Declare], or its transaction
// was rolled back. Once a step is unknown, interrupted or refused, every later one fails with the
// same [*Error], which also replaces the answer of the whole call. Any other error is
// the function's own, and it is safe to fall back on another step.
func Step[P, R any](ctx context.Context, task Task[P, R], fn func(context.Context, P) (R, error)) (value R, err error) {
	h := holderFrom(ctx)
	switch {
	case h != nil && h.rec.step != nil:
		return value, h.outer.steps.halt(h.outer.steps.interrupted(errStepNested))
	case h == nil || h.steps == nil:
		return value, errStepOutside
	}
	steps := h.steps
	step, stop := steps.begin(ctx, task.Name)
	if stop != nil {
		return value, stop
	}
	stop, hadEffect := steps.interrupted(errStepPanicked), true
	defer func() {
		if stop = steps.end(step, hadEffect, stop); stop != nil {
			err = stop
		}
	}()

	call, err := task.asStep(steps, step)
	if err != nil {
		if stop = steps.interrupted(err); errors.Is(err, errNoTransactions) {
			stop = refusef(ErrNoTransactions, h.id, "The step %q is transactional, but the server's store has no transactions, so it did not run. "+
				"Earlier steps stand. Once the server is mended, send the request again with the same key.", task.Name).because(err)
		}
		return value, nil
	}
	var out Outcome
	value, out, stop, err = task.run(ctx, h.g, call, fn)
	switch hadEffect = out.Verdict != VerdictNoEffect; {
	case stop == nil && out.Verdict == "":
		stop = steps.interrupted(err)
	case stop == nil:
	case stop.Code == string(out.Verdict) && stop.Is(ErrRequestMismatch):
		stop = steps.diverged(ctx, step.position, task.Name)
	case stop.Is(ErrResponseNotKept):
		// That the step ran is not true of the call, whose later steps now cannot.
		stop = steps.cannotResume(ctx, "an earlier step's result was lost or could not be kept",
			slog.Int("step", step.position), slog.String("name", task.Name))
	case stop.Is(ErrRecordUnreadable):
		stop.Detail = "The server cannot read the record of a step, so only a part of the work may be done. " +
			"Do not repeat it under a new key: give the record's id to the operator."
	case out.Verdict == VerdictUnknown && task.Reconcile != nil:
		stop.Detail, stop.RetryAfter = "A step may have taken effect. Send the same request again, with the same key: it will check.", time.Second
	}
	return value, err
}

// asStep returns the task's call, as the given step.
func (t Task[P, R]) asStep(steps *stepRun, step *stepCall) (Call, error) {
	if t.Key != "" || t.Scope != "" || t.Intent != nil || t.TTL != 0 {
		return Call{}, errStepSettings
	}
	h := steps.h
	t.Key, t.Scope, t.Wait, t.Timeout = step.id.String(), steps.scope, cmp.Or(t.Wait, steps.wait), cmp.Or(t.Timeout, h.timeout)
	t.Settle = cmp.Or(t.Settle, h.settle)
	call, err := t.call()
	if err == nil {
		err = h.g.checkCall(&call)
	}
	call.Front, call.step, call.outermost, call.SecretScope = frontStep, step, true, steps.secretScope
	call.TTL = steps.life()
	call.UnknownTTL = call.TTL
	// The call's Timeout is what says when all of it has ended.
	call.Timeout = max(min(call.Timeout, h.timeout-time.Since(h.began)), time.Millisecond)
	return call, err
}

// A stepRef says which step a record is.
type stepRef struct {
	parent   ID
	position int    // from 1
	name     string // empty in the mark after the last step

	// keySource is what its downstream keys follow from. If it is zero, they follow from its id.
	keySource ID
}

// A stepCall is a step in the making.
type stepCall struct {
	stepRef
	id ID

	// undecided is set by an attempt that had no effect, and has let go of its record.
	// It saves that result after all.
	undecided *Write
}

func stepID(use Owner, position int) ID {
	return hashID("step", string(use[:]), strconv.Itoa(position))
}

// A stepRun is the steps of one attempt.
type stepRun struct {
	h      *holder
	window *window
	scope  string
	wait   time.Duration

	secretScope bool

	mu        sync.Mutex
	count     int
	named     map[string]int // how many steps there have been of each name
	busy      bool
	touched   bool // a step may have had an effect
	undecided *Write
	stop      *Error // why no more steps run
	halted    bool   // the code cannot go on from the recorded steps
}

// life is how much longer the steps' records must last.
func (s *stepRun) life() time.Duration {
	return max(s.window.life-s.window.elapsed-time.Since(s.h.began), s.h.timeout)
}

func (s *stepRun) interrupted(cause error) *Error { return interrupted(s.h.id).because(cause) }

// halt stops the steps, and returns the first reason that was given.
func (s *stepRun) halt(why *Error) *Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stop = cmp.Or(s.stop, why)
	return s.stop
}

// mayHaveActed reports whether a step has had an effect, or may yet. s may be nil.
func (s *stepRun) mayHaveActed() bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.touched || s.busy || s.stop != nil
}

// begin returns the next step, or why there is none.
func (s *stepRun) begin(ctx context.Context, name string) (*stepCall, *Error) {
	if err := s.h.Err(); err != nil {
		return nil, s.halt(s.interrupted(err))
	}
	step, stop := s.next(name, maxSteps)
	if stop == nil {
		stop = s.decide(ctx)
	}
	return step, stop
}

func (s *stepRun) next(name string, last int) (*stepCall, *Error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stop != nil:
	case s.busy:
		s.stop = s.interrupted(errStepNested)
	case s.count >= last:
		s.stop = s.interrupted(errTooManySteps)
	default:
		s.count++
		s.busy = true
		ref := stepRef{parent: s.h.id, position: s.count, name: clip(name, maxOperationBytes), keySource: s.nextKeySource(name)}
		return &stepCall{stepRef: ref, id: stepID(s.window.use, s.count)}, nil
	}
	return nil, s.stop
}

// nextKeySource goes by a step's name and not its place, so that a step which a later release
// puts in front changes no key, and a fallback never gets the key of the step whose place it has.
func (s *stepRun) nextKeySource(name string) ID {
	if s.window.keysFromUse {
		return ID{}
	}
	if s.named == nil {
		s.named = map[string]int{}
	}
	s.named[name]++
	return hashID("step key", string(s.h.id[:]), strconv.Itoa(s.named[name])+" "+name)
}

func (s *stepRun) end(step *stepCall, hadEffect bool, stop *Error) *Error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.busy, s.touched, s.undecided = false, s.touched || hadEffect, step.undecided
	s.stop = cmp.Or(s.stop, stop)
	return s.stop
}

// decide makes the last step's failure final, if it had no effect, before anything is
// built on it. Until then another attempt may try that step again, and only one of the
// two gets the record. So they cannot take different branches.
func (s *stepRun) decide(ctx context.Context) *Error {
	w := s.undecided
	if s.undecided = nil; w == nil {
		return nil
	}
	err := s.h.g.save(ctx, *w)
	if err == nil {
		err = s.h.g.confirmSaved(ctx, *w)
	}
	if err != nil {
		return s.halt(notSaved(w.ID, err))
	}
	return nil
}

// confirmSaved returns ErrNotOwner unless w is the result that stands. A look-up or an
// operator may have saved another in its owner's name.
func (g *Guard) confirmSaved(ctx context.Context, w Write) error {
	f, err := g.find(ctx, w.ID)
	if err == nil && !bytes.Equal(f.plain, w.Data) {
		return ErrNotOwner
	}
	return err
}

// close ends the steps of work that has returned. If its answer is to be saved, that
// must rest on all the steps that there are.
func (s *stepRun) close(ctx context.Context, saving bool) *Error {
	mark, stop := s.next("", maxSteps+1)
	if stop != nil {
		return stop
	}
	defer s.end(mark, false, nil) //nolint:errcheck // each return below has the reason to stop
	if !saving {
		return nil
	}
	if stop := s.decide(ctx); stop != nil || !s.h.resumed {
		return stop
	}
	// To write the mark is to find the place empty, and to keep an earlier attempt
	// that is still running from going further.
	rec := doneRecord(frontStep, identity{}, Result{}, 0)
	rec.step = &mark.stepRef
	err := s.h.g.save(ctx, Write{ID: mark.id, Owner: s.window.use, Data: rec.appendTo(nil), TTL: s.life()})
	if err == nil && s.h.g.store.written != nil {
		// The place may have been empty only because of a loss. A read is answered once that is mended.
		var held Record
		if held, err = s.h.g.store.get(ctx, mark.id); err == nil && held.Owner != s.window.use {
			err = ErrNotOwner
		}
	}
	switch {
	case errors.Is(err, ErrNotOwner):
		return s.halt(s.diverged(ctx, mark.position, ""))
	case err != nil:
		return s.halt(s.interrupted(err))
	}
	return nil
}

// endsSteps reports whether r is the mark that [stepRun.close] leaves after the last step.
func (r *record) endsSteps() bool { return r.step != nil && r.step.name == "" }

// diverged gives up on code that has come to another step than the recorded one. An empty name stands for its end.
func (s *stepRun) diverged(ctx context.Context, position int, name string) *Error {
	attrs := []slog.Attr{slog.Int("step", position), slog.String("now", cmp.Or(name, "(the end)"))}
	if f, err := s.h.g.find(ctx, stepID(s.window.use, position)); err == nil && f.step != nil {
		attrs = append(attrs, slog.String("recorded", cmp.Or(f.step.name, "(the end)")))
	}
	return s.cannotResume(ctx, "a step's name, place or parameters differ from an earlier attempt's", attrs...)
}

// cannotResume leaves the call unknown, as no retry could get any further.
func (s *stepRun) cannotResume(ctx context.Context, reason string, attrs ...slog.Attr) *Error {
	s.mu.Lock()
	s.halted = true
	s.mu.Unlock()
	attrs = append([]slog.Attr{slog.String("id", s.h.id.String())}, attrs...)
	s.h.g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: a call cannot resume, as "+reason, attrs...)
	return refusef(ErrOutcomeUnknown, s.h.id, "An earlier attempt with this key did a part of the work, and the server "+
		"cannot continue from it. Do not repeat it under a new key: give the record's id to the operator.")
}

// exist reports whether work whose steps are closed had any. s may be nil.
func (s *stepRun) exist() bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.count > 1 // the last place is the mark's
}

func (s *stepRun) isHalted() bool {
	if s == nil {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.halted
}

// hasNoSteps reports whether the store confirms that no step stands in a window. None runs before the first has a record.
func (g *Guard) hasNoSteps(ctx context.Context, w *window) bool {
	_, err := g.find(ctx, stepID(w.use, 1))
	return errors.Is(err, ErrNotFound)
}

// Steps describes the steps of the call with this id, in order, for as long as its
// record lasts. A call that is not resumable has none.
func (g *Guard) Steps(ctx context.Context, id ID) (steps []RecordInfo, err error) {
	call, err := g.find(ctx, id)
	if err != nil || call.window == nil {
		return nil, err
	}
	for position := 1; position <= maxSteps; position++ {
		at := stepID(call.window.use, position)
		switch f, err := g.find(ctx, at); {
		case errors.Is(err, ErrRecordUnreadable):
			steps = append(steps, RecordInfo{ID: at, State: StateUnreadable, StepOf: id, Step: position})
		case errors.Is(err, ErrNotFound), err == nil && f.endsSteps():
			return steps, nil
		case err != nil:
			return nil, err
		default:
			steps = append(steps, g.describe(&f))
		}
	}
	return steps, nil
}
