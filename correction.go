package idempotency

// This file has the ways in which an operator corrects a result, or an earlier decision.

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// VerdictResolvedHappenedLate is the journal's note of an [ErrResolvedLate].
const VerdictResolvedHappenedLate Verdict = "resolved_happened_late"

// Two kinds of [ErrNotResolvable], which each of them also matches.
var (
	// ErrResultFinal means that the record is [RecordInfo.Final], and the context lacks [WithOverrule].
	ErrResultFinal = fmt.Errorf("%w: its result is final", ErrNotResolvable)

	// ErrResolvedLate means that the attempt was settled as not having happened, and that its key has
	// since been taken by a retry, or has expired. The journal has the finding, and the retry's record is
	// unchanged. If the retry left the key free, it is closed: later retries get [ErrResponseNotKept].
	ErrResolvedLate = fmt.Errorf("%w: a retry has taken the key, so the work may have been done twice; the journal now says so", ErrNotResolvable)
)

// WithOverrule returns a context that confirms a change to a result that is [RecordInfo.Final].
// With it, [Guard.ResolveHappened] replaces that result, as when a 202 has got its final answer,
// and [Guard.ResolveDidNotHappen] frees its key, as when a 200 was really a refusal.
//
// The result is named by its [RecordInfo.Time], so that one which was saved since is left alone.
func WithOverrule(ctx context.Context, saved time.Time) context.Context {
	return context.WithValue(ctx, overruleKey{}, saved)
}

type overruleKey struct{}

// WithEffectElsewhere returns a context for [Guard.ResolveHappened] when the attempt had no effect,
// but its work has been done under another key. Retries get the response and do not run, and
// the journal does not count the attempt as a second effect.
func WithEffectElsewhere(ctx context.Context) context.Context {
	return context.WithValue(ctx, elsewhereKey{}, true)
}

type elsewhereKey struct{}

// isFinalResult reports whether r is a success, or an operator's answer.
func (r *record) isFinalResult() bool { return r.has(flagResult) && !r.isOwnFailure() }

// checkOverrule returns an error unless the record may be changed as it stands.
func (r *resolution) checkOverrule(ctx context.Context) error {
	switch saved, confirmed := ctx.Value(overruleKey{}).(time.Time); {
	case !r.isFinalResult():
		return nil
	case r.lost && (!r.has(flagResolved) || r.front == entryjson.FrontStore):
		return fmt.Errorf("%w: it ran, and the store has lost who its caller was and whether it had steps", ErrNotResolvable)
	case !confirmed && r.has(flagResolved):
		return fmt.Errorf("%w, as an operator has settled it as having happened, with status %d", ErrResultFinal, r.status)
	case !confirmed:
		return fmt.Errorf("%w, as it succeeded, with status %d", ErrResultFinal, r.status)
	case !r.isResultOf(saved):
		return fmt.Errorf("%w: its result is not the one that was to be overruled; look at it again", ErrNotResolvable)
	}
	return nil
}

// overrule puts done in the place of a final result, as an operator has seen it.
func (g *Guard) overrule(ctx context.Context, seen *foundRecord, done record) error {
	// A result is named by its time, so no two of one attempt may share it.
	if !done.time.After(seen.time) {
		done.time = seen.time.Add(time.Millisecond)
	}
	return g.amend(ctx, seen.ID, func(f *foundRecord) (Owner, time.Duration, error) {
		if f.Owner != seen.Owner || !f.isResultOf(seen.time) {
			return Owner{}, 0, ErrNotOwner
		}
		f.record = done
		return f.Owner, done.ttl, nil
	})
}

// takeBack follows a "happened" that the record has refused, with the error refusal. That stands
// unless the journal shows that the attempt was settled as not having happened.
func (g *Guard) takeBack(ctx context.Context, id ID, attempt string, resp *Response, reason string, refusal error) error {
	now, err := g.read(ctx, id, false)
	if err != nil && !errors.Is(err, ErrNotFound) || err == nil && now.attempt().String() == attempt {
		return refusal
	}
	late, answered, err := g.findFreeing(ctx, id, attempt)
	switch {
	case err != nil:
		return errors.Join(refusal, fmt.Errorf("idempotency: the journal could not be read: %w", err))
	case late.Attempt == "":
		return refusal
	case late.Attempt == now.Owner.String() && now.has(flagReopened):
		// A resumable call's record has passed to that operator, and no retry has come.
		return g.saveHappened(ctx, id, late.Attempt, resp, reason)
	}
	by, _ := ctx.Value(operatorKey{}).(string)
	late.Elsewhere = ctx.Value(elsewhereKey{}) != nil
	late.Time, late.Attempt, late.Instance = time.Now().UTC(), newOwner(time.Now()).String(), g.cfg.Instance
	late.Verdict, late.Status, late.Reason, late.By = VerdictResolvedHappenedLate, 0, reason, by
	if err := g.journal(ctx, late); err != nil {
		return NewError(ErrJournalUnavailable, id, "A retry has taken the key, and the journal could not be told that the attempt happened.").because(err)
	}
	if answered {
		return ErrResolvedLate // once that answer has expired, an equal request is a new one
	}
	if err := g.closeKey(ctx, id, attempt, cmp.Or(late.TTL, g.cfg.UnknownTTL)); err != nil {
		return fmt.Errorf("idempotency: the journal has the finding, but the key may still be free; settle it again: %w", err)
	}
	return ErrResolvedLate
}

// closeKey keeps a key that is free from running. The record that said who the attempt's
// caller was is gone, so it leaves a mark that gives nobody a response.
func (g *Guard) closeKey(ctx context.Context, id ID, attempt string, ttl time.Duration) error {
	var owner Owner
	if raw, err := hex.DecodeString(attempt); err != nil || copy(owner[:], raw) != len(owner) {
		return fmt.Errorf("%.64q names no attempt", attempt)
	}
	mark := doneRecord("", identity{lost: true}, Result{Status: http.StatusOK}, ttl)
	mark.flags |= flagResolved
	w := Write{ID: id, Owner: owner, Data: mark.appendTo(nil), TTL: ttl}
	f, err := g.read(ctx, id, true)
	if errors.Is(err, ErrNotFound) {
		err = g.store.finish(ctx, w)
	} else if err == nil && f.isFree() {
		err = g.store.replace(ctx, f.Record, w, true)
	}
	if errors.Is(err, ErrNotOwner) {
		return nil // a retry has it
	}
	return err
}

// findFreeing returns the last entry that settles an attempt as not having happened, or the zero Entry.
// It has the attempt's TTL. answered says that a later attempt has saved a success.
func (g *Guard) findFreeing(ctx context.Context, id ID, attempt string) (freeing Entry, answered bool, _ error) {
	if g.cfg.Journal == nil {
		return freeing, false, nil
	}
	var ttl time.Duration
	for e, err := range g.cfg.Journal.Search(ctx, Query{ID: id}) {
		if err != nil {
			return Entry{}, false, err
		}
		switch {
		case e.Front == entryjson.FrontJournal:
		case e.Attempt == attempt:
			ttl = e.TTL
		case e.Verdict == VerdictResolvedDidNotHappen:
			// One that the store did not confirm counts too, as it may have been applied.
			if answered = false; e.Replaces == attempt {
				freeing = e
			}
		case e.Verdict == VerdictRan, e.Verdict == VerdictReconciled, e.Verdict == VerdictResolvedHappened:
			answered = answered || e.Status < http.StatusBadRequest
		}
	}
	freeing.TTL = ttl
	return freeing, answered, nil
}
