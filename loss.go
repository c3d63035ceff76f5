package idempotency

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/storage/recall"
	"github.com/idempotency/idempotency/internal/timing"
)

// A LossyStore is a [Store] that can lose writes that it has confirmed, as Redis can, and
// notices when it has. A guard on it remembers the ids that it writes. After a loss it puts
// back a mark, "it ran" or "unknown", for each of those and of its journal's that is missing.
type LossyStore interface {
	Store

	// Remember is how many ids a guard should keep. With zero it keeps none, and OnLoss is not called.
	Remember() int

	// OnLoss has the store call restore after each loss, and again if that fails, until stop is called.
	// From the loss until the guards of all instances have returned from it, the store lets no
	// claim or take-over succeed but those made with restore's context. One that it finds to have
	// been applied in that time it takes back within a second.
	OnLoss(restore func(context.Context, Loss) error) (stop func())
}

// A Loss is a period whose writes a [LossyStore] may have lost.
type Loss struct {
	// ID is the same for each instance that learns of this loss, and another for the next.
	ID string

	// From is zero if the store may have lost everything.
	From, Until time.Time

	// Certain is false if the store has only restarted, or is empty, for all that it knows.
	Certain bool
}

const (
	frontStore = "store" // of the record that tells of a loss

	restoreWorkers = 256 // enough to fill a store's pipelines

	// lossMargin is how far an instance's clock, or the journal's order, may be off.
	lossMargin = time.Minute

	// takeBackTime is how long a claim that was applied during a loss may stand in a mark's way.
	takeBackTime = 1500 * time.Millisecond
)

// restoringKey marks the context of the writes that put marks back. They say nothing new, and are not remembered.
type restoringKey struct{}

// remember notes a write that the store has confirmed.
func (s *timedStore) remember(ctx context.Context, w *Write, state recall.State) {
	if s.written != nil && ctx.Value(restoringKey{}) == nil {
		now := time.Now()
		s.written.Note(recall.Entry{ID: w.ID, Owner: w.Owner, Written: now.UnixMilli(), Expires: now.Add(w.TTL).UnixMilli(), State: state})
	}
}

// rememberFree notes that owner's record, in this state, is about to be deleted or freed.
func (s *timedStore) rememberFree(id ID, owner Owner, was recall.State) {
	if s.written != nil {
		s.written.Free(id, owner, was, time.Now().UnixMilli())
	}
}

// watchForLosses makes g remember its writes, if the store can lose them.
func (g *Guard) watchForLosses(store Store) {
	g.stopRestoring = func() {}
	if lossy, ok := store.(LossyStore); ok && lossy.Remember() > 0 {
		g.store.written = recall.New(lossy.Remember())
		g.stopRestoring = lossy.OnLoss(func(ctx context.Context, loss Loss) error { return g.restore(ctx, loss, lossy.Remember()) })
	}
}

func (g *Guard) restore(ctx context.Context, loss Loss, limit int) error {
	ctx = context.WithValue(ctx, restoringKey{}, true)
	since := time.Now().Add(-max(g.cfg.UnknownTTL, g.cfg.TTL))
	if !loss.From.IsZero() {
		since = loss.From.Add(-lossMargin)
	}
	known := recall.New(limit)
	journalErr := g.recallJournal(ctx, known, since)
	if loss.From.IsZero() {
		since = time.Time{}
	}
	own := g.store.written.Since(since.UnixMilli())
	// The journal may know better, as of a key that an operator has freed since.
	marks := own[:0]
	for _, e := range own {
		if other := known.Get(e.ID); other.Written <= e.Written || other.Owner == e.Owner && other.State == recall.Unknown {
			marks = append(marks, e)
			known.Free(e.ID, other.Owner, other.State, e.Written)
		}
	}
	journaled := known.Since(0)
	missing, err := g.putBack(ctx, append(marks, journaled...))
	if err != nil {
		return err
	}
	if journalErr != nil {
		// To try until the journal is back would hold up the writes of the whole fleet.
		g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: the journal could not be read for the records that the store has lost", slog.Any("error", journalErr))
	}
	if !loss.Certain && !missing {
		return nil
	}
	return g.tellOfLoss(ctx, loss)
}

// recallJournal notes what the journal's entries say of each id.
func (g *Guard) recallJournal(ctx context.Context, known *recall.Memory, since time.Time) error {
	if g.cfg.Journal == nil {
		return nil
	}
	for e, err := range g.cfg.Journal.Search(ctx, Query{Since: since}) {
		if err != nil {
			return err
		}
		var owner Owner
		attempt := e.Attempt
		if e.Verdict == VerdictResolvedHappened || e.Verdict == VerdictResolvedDidNotHappen {
			attempt = e.Replaces
		}
		if raw, err := hex.DecodeString(attempt); err != nil || copy(owner[:], raw) != len(owner) || e.ID.IsZero() {
			continue
		}
		now, was := e.Time.UnixMilli(), known.Get(e.ID)
		ttl := cmp.Or(e.TTL, settings.TTL)
		unknownUntil := now + max(ttl, g.cfg.UnknownTTL).Milliseconds()
		switch {
		case e.Verdict == VerdictStarted && was.Owner != owner: // or its end came first
			known.Note(recall.Entry{ID: e.ID, Owner: owner, Written: now, Expires: unknownUntil, State: recall.Unknown})
		case e.Verdict == VerdictRan, e.Verdict == VerdictReconciled, e.Verdict == VerdictResolvedHappened:
			known.Note(recall.Entry{ID: e.ID, Owner: owner, Written: now, Expires: now + ttl.Milliseconds(), State: recall.Ran})
		case e.Verdict == VerdictResolveFailed && was.State == recall.Free && was.Owner != (Owner{}):
			known.Note(recall.Entry{ID: e.ID, Owner: was.Owner, Written: now, Expires: unknownUntil, State: recall.Unknown})
		case was.Owner != owner && was.State != recall.Free: // it is about an attempt that no longer has the key
		case e.Verdict == VerdictNoEffect, e.Verdict == VerdictResolvedDidNotHappen,
			was.Owner == owner && effect.OfResponse(effect.Middleware, e.Status, string(e.Verdict)) == effect.None:
			known.Note(recall.Entry{ID: e.ID, Owner: owner, Written: now})
		}
	}
	return nil
}

// putBack writes a mark for each entry that the store lacks, and reports whether there was one.
func (g *Guard) putBack(ctx context.Context, entries []recall.Entry) (bool, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var next atomic.Int64
	var missing atomic.Bool
	var wg sync.WaitGroup
	for range min(restoreWorkers, len(entries)) {
		wg.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(entries)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				if err := g.putBackOne(ctx, entries[i], &missing); err != nil {
					fail(err)
				}
			}
		})
	}
	wg.Wait()
	return missing.Load(), context.Cause(ctx)
}

func (g *Guard) putBackOne(ctx context.Context, e recall.Entry, missing *atomic.Bool) error {
	left := time.Until(time.UnixMilli(e.Expires))
	if e.State == recall.Free || left < time.Millisecond {
		return nil
	}
	// Once one is known to be missing, to look before each write would only take longer.
	if !missing.Load() {
		held, err := g.store.get(ctx, e.ID)
		if err == nil && held.Owner == e.Owner && (held.Done || e.State == recall.Unknown) || errors.Is(err, ErrRecordUnreadable) {
			return nil
		} else if errors.Is(err, ErrNotFound) {
			missing.Store(true)
		} else if err != nil {
			return err
		}
	}
	pause := timing.Pause{First: 10 * time.Millisecond, Max: 100 * time.Millisecond}
	for began := time.Now(); ; {
		inTheWay, err := g.writeMark(ctx, e, left)
		if errors.Is(err, ErrRecordUnreadable) {
			return nil // it blocks the key as well as a mark would
		}
		if err != nil || inTheWay.Lease == 0 || time.Since(began) > takeBackTime || !sleep(ctx, pause.Next()) {
			return err
		}
	}
}

// writeMark returns the record of another attempt, if that is in the way. The mark has
// the owner of the record that it stands for, so an attempt that is still running takes it over.
func (g *Guard) writeMark(ctx context.Context, e recall.Entry, left time.Duration) (inTheWay Record, _ error) {
	mark := record{identity: identity{lost: true}, time: time.UnixMilli(e.Written), ttl: g.cfg.TTL, horizon: g.cfg.Timeout + g.cfg.Settle}
	w := Write{ID: e.ID, Owner: e.Owner, TTL: left, Lease: g.cfg.Lease}
	if e.State == recall.Ran {
		mark.flags, mark.status = flagResult|flagNotKept, http.StatusOK
		w.Data = mark.appendTo(nil)
		if err := g.save(ctx, w); !errors.Is(err, ErrNotOwner) {
			return Record{}, err
		}
		held, err := g.store.get(ctx, e.ID)
		if errors.Is(err, ErrNotFound) {
			return Record{Lease: g.cfg.Lease}, nil // it has just been taken back
		}
		return held, err
	}
	w.Data = mark.appendTo(nil)
	held, claimed, err := g.claimAgain(ctx, w)
	if now := g.store.written.Get(e.ID); claimed && now.Owner == e.Owner && now.State == recall.Free {
		return Record{}, g.store.release(ctx, e.ID, e.Owner) // its attempt has freed the key meanwhile
	}
	return held, err
}

// tellOfLoss leaves an unknown outcome for the loss itself, so that it is listed and someone is
// told. No guard can know what instances that have stopped had written. The first to come tells.
func (g *Guard) tellOfLoss(ctx context.Context, loss Loss) error {
	period := "before " + loss.Until.UTC().Format(time.RFC3339)
	if !loss.From.IsZero() {
		period = fmt.Sprintf("from %s to %s", loss.From.UTC().Format(time.RFC3339), loss.Until.UTC().Format(time.RFC3339))
	}
	operation := "the store lost records written " + period
	rec := record{
		flags: flagGaveUp, front: frontStore, identity: identity{lost: true}, time: loss.Until, ttl: g.cfg.TTL, horizon: time.Millisecond, operation: operation,
	}
	w := Write{ID: hashID("loss", loss.ID, ""), Owner: newOwner(time.Now()), Data: rec.appendTo(nil), TTL: g.cfg.UnknownTTL}
	if _, first, err := g.store.claim(ctx, w, nil); !first {
		return err
	}
	g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: the store has lost records; those that a running instance or its journal "+
		"remembers are put back, and a retry of any other runs again", slog.String("written", period), slog.String("id", w.ID.String()))
	e := Entry{
		Time: loss.Until.UTC(), Attempt: w.Owner.String(), Front: frontStore, Operation: operation, Verdict: VerdictRecordsLost, Instance: g.cfg.Instance,
	}
	if !loss.From.IsZero() {
		e.Duration = loss.Until.Sub(loss.From)
	}
	g.cfg.observe(func(o Observer) { o.Attempt(ctx, e) })
	if g.journal(ctx, e) != nil {
		g.pending.add(lastWrite{kind: writeEntry, Write: w, entry: &e})
	}
	return nil
}
