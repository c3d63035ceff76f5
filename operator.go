package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/settings"
)

// A State says where a record stands.
type State string

// The states of a record.
const (
	StateRunning     State = "running"     // an attempt holds the lease
	StateDone        State = "done"        // a result is saved
	StateUnknown     State = "unknown"     // an attempt ended without a result, and may have had its effect
	StateAbandoned   State = "abandoned"   // a transactional attempt ended without effect; a retry will run
	StateInterrupted State = "interrupted" // a resumable attempt ended without a result; a retry goes on with it
	StateFreed       State = "freed"       // an operator has said that it did not happen, and no retry has come since
	StateUnreadable  State = "unreadable"  // damaged, or of a newer format
)

// RecordInfo describes a record to an operator.
type RecordInfo struct {
	ID    ID
	State State
	Front string
	Time  time.Time // when the attempt began or, once done, when its result was saved

	// Attempt is the attempt that the record tells of, as in [Entry.Attempt]. A key
	// that is freed or taken over keeps its ID, and gets another Attempt.
	Attempt string

	// Operation is known until the record is done; after that the journal has it.
	Operation string

	// Work is known until the record is done, and of a saved failure.
	Work Work

	// Failure has the status and the first 1 KiB of the body of the answer that left
	// the record unknown or interrupted. It is nil if there was none, as after a crash.
	Failure *Response

	// SettlesIn is how much longer an unfinished attempt may take effect. Until it
	// is zero, an effect that the target lacks may still appear. A saved failure
	// has it too; if an earlier release saved that, it is by this guard's Timeout and Settle.
	SettlesIn time.Duration

	// SettlesAfter is how long after Time it may take effect in all: its own Timeout
	// plus Settle, or more if it overran.
	SettlesAfter time.Duration

	// Response is the saved result of a record that is done. If NotKept, it has
	// a status alone. For [Do], its body is the value's JSON or the error's text.
	Response *Response
	NotKept  bool

	// Resolved says that an operator supplied the result. Final says that it is such a
	// one or a success, which no resolution changes without [WithOverrule].
	Resolved, Final bool

	// StepOf is the record of the call that this is a [Step] of, and Step its place
	// there, from 1. A step's Operation is its name, also once it is done.
	StepOf ID
	Step   int
}

// ErrNotResolvable means that a record is not in a state that an operator's
// resolution applies to, is now another attempt's, or changed while it was being
// resolved.
var ErrNotResolvable = errors.New("idempotency: the record cannot be resolved")

const (
	listPageSize     = 256
	maxReasonBytes   = 4096
	maxOperatorBytes = 256
)

// Lookup describes the record with this id, or returns [ErrNotFound] if its key is free.
// If an operator has freed it, that error comes with a description in [StateFreed], so that
// [Guard.ResolveHappened] can correct them.
func (g *Guard) Lookup(ctx context.Context, id ID) (RecordInfo, error) {
	f, err := g.find(ctx, id)
	if err != nil && f.state != StateFreed {
		return RecordInfo{}, err
	}
	return g.describe(&f), err
}

// find is read, with ErrNotFound for a record that leaves its key free.
func (g *Guard) find(ctx context.Context, id ID) (foundRecord, error) {
	f, err := g.read(ctx, id, false)
	if err == nil && f.isFree() {
		err = ErrNotFound
	}
	return f, err
}

// List yields the records that are in one of the given states, in no order. With
// no state it yields all that are not done. Done records cannot be listed: find
// them in the journal. An error ends the sequence.
func (g *Guard) List(ctx context.Context, states ...State) iter.Seq2[RecordInfo, error] {
	return func(yield func(RecordInfo, error) bool) {
		if err := g.list(ctx, states, func(info RecordInfo) bool { return yield(info, nil) }); err != nil {
			yield(RecordInfo{}, err)
		}
	}
}

func (g *Guard) list(ctx context.Context, states []State, yield func(RecordInfo) bool) error {
	for _, s := range states {
		if s != StateRunning && s != StateUnknown && s != StateInterrupted && s != StateAbandoned && s != StateUnreadable {
			return fmt.Errorf("idempotency: cannot list state %q: want running, unknown, interrupted, abandoned or unreadable", s)
		}
	}
	return g.scan(ctx, listPageSize, 0, func(f *foundRecord) bool {
		return len(states) > 0 && !slices.Contains(states, f.state) || yield(g.describe(f))
	})
}

// scan yields each unfinished record once. After a page it rests that many times as long as the page took.
func (g *Guard) scan(ctx context.Context, pageSize int, rest time.Duration, yield func(*foundRecord) bool) error {
	seen := map[ID]bool{} // a store may repeat itself
	for cursor := ""; ctx.Err() == nil; {
		asked := time.Now()
		page, next, err := g.store.list(ctx, cursor, pageSize)
		if err != nil {
			return err
		}
		took := time.Since(asked)
		for _, held := range page {
			if seen[held.ID] {
				continue
			}
			seen[held.ID] = true
			f, err := g.examine(ctx, held, false)
			if errors.Is(err, ErrRecordUnreadable) {
				f, err = foundRecord{Record: held, state: StateUnreadable}, nil
			}
			if err != nil || !f.isFree() && !yield(&f) {
				return err
			}
		}
		if cursor = next; cursor == "" {
			return nil
		}
		sleep(ctx, min(rest*took, maxWatchRest))
	}
	return ctx.Err()
}

func (g *Guard) describe(f *foundRecord) RecordInfo {
	if f.state == StateUnreadable {
		return RecordInfo{ID: f.ID, State: f.state}
	}
	info := RecordInfo{ID: f.ID, State: f.state, Attempt: f.attempt().String(), Front: f.front, Time: f.time, Operation: f.operation, Work: f.work}
	if s := f.step; s != nil {
		info.StepOf, info.Step, info.Operation = s.parent, s.position, s.name
	}
	if f.state == StateDone {
		info.Response, info.NotKept = f.response(), f.has(flagNotKept)
		if info.Resolved, info.Final = f.has(flagResolved), f.isFinalResult(); !info.Final {
			info.SettlesIn = max(cmp.Or(f.horizon, g.cfg.Timeout+g.cfg.Settle)-time.Since(f.time), 0)
		}
	} else if f.state != StateAbandoned && f.state != StateFreed {
		info.SettlesIn, info.SettlesAfter = f.settlesIn(), f.horizon
		if f.status != 0 {
			info.Failure = &Response{Status: f.status, Body: f.body}
		}
	}
	return info
}

// attempt is the one that the record tells of. The mark of a freed key is owned by its operator.
func (f *foundRecord) attempt() Owner { return cmp.Or(f.freed, f.Owner) }

// WithOperator returns a context that names who resolves a record, in at most 256 bytes.
// [Guard.ResolveHappened] and [Guard.ResolveDidNotHappen] keep the name as [Entry.By].
// They take it on trust.
func WithOperator(ctx context.Context, name string) context.Context {
	return context.WithValue(ctx, operatorKey{}, name)
}

type operatorKey struct{}

// ResolveHappened settles an unknown outcome or a saved failure as having happened,
// with no moment at which the key is free. Retries then get resp, which is final whatever
// its status: see [WithOverrule]. For a record made by [Do] or [Step], resp.Body is the JSON
// of the value to return. Only the middleware replays headers.
//
// It also takes back [Guard.ResolveDidNotHappen], until a retry has taken the key. After
// that it tells the journal, and returns [ErrResolvedLate].
//
// The attempt is the [RecordInfo.Attempt] that the evidence is about; a record
// that has passed to another is left alone. The reason, which is required, is in
// the journal before anything changes, with the name from [WithOperator].
func (g *Guard) ResolveHappened(ctx context.Context, id ID, attempt string, resp *Response, reason string) error {
	err := g.saveHappened(ctx, id, attempt, resp, reason)
	if errors.Is(err, ErrNotResolvable) || errors.Is(err, ErrNotFound) {
		return g.takeBack(ctx, id, attempt, resp, reason, err)
	}
	return err
}

func (g *Guard) saveHappened(ctx context.Context, id ID, attempt string, resp *Response, reason string) error {
	r, err := g.openResolution(ctx, id, attempt, reason)
	if err != nil {
		return err
	}
	res, err := resp.result(r.front)
	if err = cmp.Or(err, r.checkOverrule(ctx)); err != nil {
		return err
	}
	// A result of an older format does not say how long it lasts. The store sees to it
	// that its replacement lasts no less.
	done := doneRecord(r.front, r.identity, res, cmp.Or(r.ttl, g.cfg.TTL))
	done.flags, done.window, done.step = done.flags|flagResolved, r.window, r.step
	if r.isFinalResult() {
		return r.apply(ctx, VerdictResolvedHappened, res.Status, func() error { return g.overrule(ctx, &r.foundRecord, done) })
	}
	w := Write{ID: id, Owner: r.attempt(), Data: done.appendTo(nil), TTL: done.ttl}
	save := g.apply
	if r.state == StateFreed {
		save = g.write // the key is free until this lands, so it is retried
	}
	return r.apply(ctx, VerdictResolvedHappened, res.Status, func() error {
		return save(ctx, lastWrite{kind: writeResult, Write: w, found: true})
	})
}

// ResolveDidNotHappen frees the key of an unknown outcome, or of a saved failure
// (status 400 and up, or a failed RPC) that no operator supplied, so that the next retry runs.
// Any other result needs [WithOverrule].
//
// A resumable call keeps its key and its steps, and gets a new window. The saved result of
// a step, or of a call that had steps or was resumed, cannot be freed.
//
// If the attempt began less than Timeout plus Settle ago it may still take
// effect. The key is freed all the same, a warning is logged, and early says how
// long the danger lasts.
//
// The attempt and the reason are as for [Guard.ResolveHappened].
func (g *Guard) ResolveDidNotHappen(ctx context.Context, id ID, attempt, reason string) (early time.Duration, err error) {
	r, err := g.openResolution(ctx, id, attempt, reason)
	if err == nil && r.state == StateFreed {
		err = ErrNotFound
	}
	if err != nil {
		return 0, err
	}
	free, early := func() error { return g.free(ctx, &r.foundRecord, r.operator) }, g.describe(&r.foundRecord).SettlesIn
	if r.state == StateDone {
		if r.window != nil || r.step != nil {
			return 0, fmt.Errorf("%w: it is a step, or has steps or earlier attempts behind it, so a new run could repeat their effects", ErrNotResolvable)
		}
		if err := r.checkOverrule(ctx); err != nil {
			return 0, err
		}
	} else if r.window != nil && r.step == nil {
		w := r.window.reopened(r.Age, max(r.horizon-r.window.timeout, g.cfg.Settle))
		if w == nil && r.lost {
			return 0, fmt.Errorf("%w: the store has lost the records of its steps, so a new run could repeat their effects", ErrNotResolvable)
		}
		if w == nil {
			return 0, fmt.Errorf("%w: the records of its steps are about to expire, so a new run could repeat their effects", ErrNotResolvable)
		}
		free = func() error { return g.reopen(ctx, &r.foundRecord, w, r.operator) }
	}
	overruled := 0 // tells a reader of the journal that this outweighs the run's own verdict
	if r.isFinalResult() {
		overruled = r.status
	}
	if err := r.apply(ctx, VerdictResolvedDidNotHappen, overruled, free); err != nil {
		return 0, err
	}
	if early > 0 {
		g.cfg.logger().LogAttrs(ctx, slog.LevelWarn, "idempotency: a key was freed while its attempt may still take effect",
			slog.String("id", id.String()), slog.Duration("early", early))
	}
	return early, nil
}

// A resolution is an operator's decision on a record as it was seen.
type resolution struct {
	g        *Guard
	operator Owner // stands where an attempt's token does
	reason   string
	by       string
	foundRecord
}

func (g *Guard) openResolution(ctx context.Context, id ID, attempt, reason string) (*resolution, error) {
	if attempt == "" {
		return nil, errors.New("idempotency: a resolution needs the attempt that it is about, from RecordInfo.Attempt")
	}
	if strings.TrimSpace(reason) == "" || len(reason) > maxReasonBytes {
		return nil, fmt.Errorf("idempotency: a resolution needs a reason of 1 to %d bytes", maxReasonBytes)
	}
	by, _ := ctx.Value(operatorKey{}).(string)
	if len(by) > maxOperatorBytes {
		return nil, fmt.Errorf("idempotency: the name of who resolves is longer than %d bytes", maxOperatorBytes)
	}
	r := &resolution{g: g, operator: newOwner(time.Now()), reason: reason, by: by}
	var err error
	if r.foundRecord, err = g.find(ctx, id); err != nil && r.state != StateFreed {
		return nil, err
	}
	// Every change below is conditional on this owner, so no later attempt can slip in.
	if attempt != r.attempt().String() {
		return nil, fmt.Errorf("%w: it is now that of attempt %s, not %.64q; look at it again", ErrNotResolvable, r.attempt().String(), attempt)
	}
	if r.state == StateRunning || g.pending.find(id, r.Owner) != nil {
		return nil, fmt.Errorf("%w: its attempt is still running", ErrNotResolvable)
	}
	return r, nil
}

// apply journals the decision, and then makes the change.
func (r *resolution) apply(ctx context.Context, verdict Verdict, status int, change func() error) error {
	e := Entry{
		Time: time.Now().UTC(), ID: r.ID, Attempt: r.operator.String(), Front: r.front, Operation: r.operation,
		Verdict: verdict, Status: status, Instance: r.g.cfg.Instance, Reason: r.reason, By: r.by, Replaces: r.attempt().String(),
	}
	if verdict == VerdictResolvedHappened {
		if e.Elsewhere = ctx.Value(elsewhereKey{}) != nil; r.ttl != settings.TTL {
			e.TTL = r.ttl
		}
	}
	if s := r.step; s != nil {
		e.StepOf, e.Step, e.Operation = s.parent, s.position, s.name
	}
	if err := r.g.journal(ctx, e); err != nil {
		return NewError(ErrJournalUnavailable, e.ID, "The journal could not be written, so nothing was changed.").because(err)
	}
	err := change()
	if err == nil {
		r.g.cfg.logger().LogAttrs(ctx, slog.LevelInfo, "idempotency: a record was resolved",
			slog.String("id", e.ID.String()), slog.String("verdict", string(verdict)), slog.String("reason", r.reason), slog.String("by", r.by))
		return nil
	}
	if errors.Is(err, ErrNotOwner) || errors.Is(err, ErrNotFound) {
		err = fmt.Errorf("%w: it changed meanwhile; look at it again", ErrNotResolvable)
	} else {
		err = fmt.Errorf("idempotency: the resolution was not confirmed, but may have been applied; look at the record again: %w", err)
	}
	e.Time, e.Verdict, e.Status = time.Now().UTC(), VerdictResolveFailed, 0
	return errors.Join(err, r.g.journal(ctx, e))
}
