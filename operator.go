package idempotency

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"slices"
	"strings"
	"time"
)

// A State says where a record stands.
type State string

// The states of a record.
const (
	StateRunning    State = "running"    // an attempt holds the lease
	StateDone       State = "done"       // a result is saved
	StateUnknown    State = "unknown"    // an attempt ended without a result, and may have had its effect
	StateAbandoned  State = "abandoned"  // a transactional attempt ended without effect; a retry will run
	StateUnreadable State = "unreadable" // damaged, or of a newer format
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

	// SettlesIn is how much longer an unfinished attempt may take effect.
	SettlesIn time.Duration

	// SettlesAfter is how long after Time it may take effect in all: its own Timeout
	// plus Settle, or more if it overran.
	SettlesAfter time.Duration

	// Response is the saved result of a record that is done. If NotKept, it has
	// a status alone. For [Do], its body is the value's JSON or the error's text.
	Response *Response
	NotKept  bool
}

// ErrNotResolvable means that a record is not in a state that an operator's
// resolution applies to, is now another attempt's, or changed while it was being
// resolved.
var ErrNotResolvable = errors.New("idempotency: the record cannot be resolved")

const (
	listPageSize   = 256
	maxReasonBytes = 4096
)

// Lookup describes the record with this id, or returns [ErrNotFound].
func (g *Guard) Lookup(ctx context.Context, id ID) (RecordInfo, error) {
	held, err := g.store.get(ctx, id)
	if err != nil {
		return RecordInfo{}, err
	}
	return g.describe(ctx, held)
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
		if s != StateRunning && s != StateUnknown && s != StateAbandoned && s != StateUnreadable {
			return fmt.Errorf("idempotency: cannot list state %q: want running, unknown, abandoned or unreadable", s)
		}
	}
	seen := map[ID]bool{} // a store may repeat itself
	for cursor := ""; ctx.Err() == nil; {
		page, next, err := g.store.list(ctx, cursor, listPageSize)
		if err != nil {
			return err
		}
		for _, held := range page {
			if seen[held.ID] {
				continue
			}
			seen[held.ID] = true
			info, err := g.describe(ctx, held)
			switch {
			case errors.Is(err, ErrNotFound):
				continue
			case errors.Is(err, ErrRecordUnreadable):
				info = RecordInfo{ID: held.ID, State: StateUnreadable}
			case err != nil:
				return err
			}
			if (len(states) == 0 || slices.Contains(states, info.State)) && !yield(info) {
				return nil
			}
		}
		if cursor = next; cursor == "" {
			return nil
		}
	}
	return ctx.Err()
}

func (g *Guard) describe(ctx context.Context, held Record) (RecordInfo, error) {
	rec, err := decodeRecord(held)
	if err != nil {
		return RecordInfo{}, err
	}
	info := RecordInfo{ID: held.ID, Attempt: held.Owner.String(), Front: rec.front, Time: rec.time, Operation: rec.operation}
	switch {
	case held.Done:
		info.State, info.NotKept = StateDone, rec.has(flagNotKept)
		if info.Response, err = responseOf(Result{Status: rec.status, Meta: rec.meta, Body: rec.body}); err != nil {
			// Another front's Meta need not be headers.
			info.Response = &Response{Status: rec.status, Body: rec.body}
		}
		return info, nil
	case rec.isFreed():
		return RecordInfo{}, ErrNotFound
	case held.Lease > 0:
		info.State = StateRunning
	case rec.has(flagTransactional):
		info.State = StateAbandoned
		return info, nil
	default:
		info.State = StateUnknown
		if withdrawn, err := g.isWithdrawn(ctx, held); err != nil {
			return RecordInfo{}, err
		} else if withdrawn {
			return RecordInfo{}, ErrNotFound
		}
	}
	info.SettlesIn, info.SettlesAfter = max(rec.horizon-held.Age, 0), rec.horizon
	return info, nil
}

// ResolveHappened settles an unknown outcome as having happened. Retries then get
// resp, which is final whatever its status. For a record made by [Do], resp.Body
// is the JSON of the value to return.
//
// The attempt is the [RecordInfo.Attempt] that the evidence is about; a record
// that has passed to another is left alone. The reason, which is required, is in
// the journal before anything changes.
func (g *Guard) ResolveHappened(ctx context.Context, id ID, attempt string, resp *Response, reason string) error {
	res, err := resp.result()
	if err != nil {
		return err
	}
	r, err := g.openResolution(ctx, id, attempt, reason)
	switch {
	case err != nil:
		return err
	case r.info.State == StateDone:
		return fmt.Errorf("%w: it has a result already, with status %d", ErrNotResolvable, r.rec.status)
	case r.rec.front == frontDo && !res.failed() && len(res.Body) > 0 && !json.Valid(res.Body):
		return errors.New("idempotency: this record was made by Do, so the response's body must be JSON")
	}
	done := doneRecord(r.rec.front, r.rec.identity, res)
	done.flags |= flagResolved
	w := Write{ID: id, Owner: r.held.Owner, Data: done.appendTo(nil), TTL: r.rec.ttl}

	return r.apply(ctx, VerdictResolvedHappened, res.Status, func() error {
		if err := g.apply(ctx, job{kind: jobSave, Write: w}); err != nil {
			return err
		}
		held, err := g.store.get(ctx, id)
		if err == nil && !bytes.Equal(held.Data, w.Data) {
			return ErrNotOwner // the attempt's own result came first
		}
		return err
	})
}

// ResolveDidNotHappen frees the key of an unknown outcome, or of a saved failure
// (status 400 and up) that no operator supplied, so that the next retry runs.
//
// If the attempt began less than Timeout plus Settle ago it may still take
// effect. The key is freed all the same, a warning is logged, and early says how
// long the danger lasts.
//
// The attempt and the reason are as for [Guard.ResolveHappened].
func (g *Guard) ResolveDidNotHappen(ctx context.Context, id ID, attempt, reason string) (early time.Duration, err error) {
	r, err := g.openResolution(ctx, id, attempt, reason)
	if err != nil {
		return 0, err
	}
	free, early := func() error { return r.free(ctx) }, r.info.SettlesIn
	if r.info.State == StateDone {
		if r.rec.status < 400 {
			return 0, fmt.Errorf("%w: it succeeded, with status %d", ErrNotResolvable, r.rec.status)
		}
		if r.rec.has(flagResolved) {
			return 0, fmt.Errorf("%w: an operator has settled it as having happened, with status %d", ErrNotResolvable, r.rec.status)
		}
		free = func() error { return g.store.forget(ctx, id, r.held.Owner) }
		// The record no longer says when its attempt began, or what its Timeout was.
		early = max(g.cfg.Timeout+g.cfg.Settle-time.Since(r.rec.time), 0)
	}
	if err := r.apply(ctx, VerdictResolvedDidNotHappen, 0, free); err != nil {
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
	g      *Guard
	owner  Owner
	reason string
	held   Record
	rec    record
	info   RecordInfo
}

func (g *Guard) openResolution(ctx context.Context, id ID, attempt, reason string) (*resolution, error) {
	if attempt == "" {
		return nil, errors.New("idempotency: a resolution needs the attempt that it is about, from RecordInfo.Attempt")
	}
	if strings.TrimSpace(reason) == "" || len(reason) > maxReasonBytes {
		return nil, fmt.Errorf("idempotency: a resolution needs a reason of 1 to %d bytes", maxReasonBytes)
	}
	r := &resolution{g: g, owner: newOwner(time.Now()), reason: reason}
	var err error
	if r.held, err = g.store.get(ctx, id); err != nil {
		return nil, err
	}
	if r.info, err = g.describe(ctx, r.held); err != nil {
		return nil, err
	}
	// Every change below is conditional on this owner, so no later attempt can slip in.
	if attempt != r.info.Attempt {
		return nil, fmt.Errorf("%w: it is now that of attempt %s, not %.64q; look at it again", ErrNotResolvable, r.info.Attempt, attempt)
	}
	if r.info.State == StateRunning || g.backlog.find(claimKey{id, r.held.Owner}) != nil {
		return nil, fmt.Errorf("%w: its attempt is still running", ErrNotResolvable)
	}
	r.rec, err = decodeRecord(r.held)
	return r, err
}

// apply journals the decision, and then makes the change.
func (r *resolution) apply(ctx context.Context, verdict Verdict, status int, change func() error) error {
	e := Entry{
		Time: time.Now().UTC(), ID: r.held.ID, Attempt: r.owner.String(), Front: r.rec.front, Operation: r.rec.operation,
		Verdict: verdict, Status: status, Instance: r.g.cfg.Instance, Reason: r.reason, Replaces: r.info.Attempt,
	}
	if err := r.g.journal(ctx, e); err != nil {
		return NewError(ErrJournalUnavailable, e.ID, "The journal could not be written, so nothing was changed.").because(err)
	}
	err := change()
	if err == nil {
		r.g.cfg.logger().LogAttrs(ctx, slog.LevelInfo, "idempotency: a record was resolved",
			slog.String("id", e.ID.String()), slog.String("verdict", string(verdict)), slog.String("reason", r.reason))
		return nil
	}
	if errors.Is(err, ErrNotOwner) {
		err = fmt.Errorf("%w: it changed meanwhile; look at it again", ErrNotResolvable)
	} else {
		err = fmt.Errorf("idempotency: the resolution was not confirmed, but may have been applied; look at the record again: %w", err)
	}
	e.Time, e.Verdict, e.Status = time.Now().UTC(), VerdictResolveFailed, 0
	return errors.Join(err, r.g.journal(ctx, e))
}
