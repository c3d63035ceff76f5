package idempotency

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
	"github.com/idempotency/idempotency/internal/storage/recall"
)

// A LossyStore is a [Store] that can lose writes that it has confirmed, as Redis can, and
// notices when it has. A guard on it remembers the ids that it writes. After a loss it puts
// back a mark, "it ran" or "unknown", for each of those and of its journal's that is missing.
type LossyStore interface {
	Store

	// Remember is how many ids a guard should keep. With zero it keeps none, and OnLoss is not called.
	Remember() int

	// OnLoss has the store call restore after each loss, and again if that fails, until stop is called.
	// From the loss until the guards of all instances have returned from it, the store lets no claim,
	// take-over or Get succeed but those made with restore's context. A claim or take-over that it finds
	// to have been applied in that time it takes back within a second. Claim still returns a record in the way.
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
	// lossMargin is how far an instance's clock, or the journal's order, may be off.
	lossMargin = time.Minute
)

// watchForLosses makes g remember its writes, if the store can lose them.
func (g *Guard) watchForLosses(store Store) {
	g.stopRestoring = func() {}
	if lossy, ok := store.(LossyStore); ok && lossy.Remember() > 0 {
		g.store.written = &writeMemory{Memory: recall.New(lossy.Remember()), joined: recall.New(lossy.Remember())}
		g.stopRestoring = lossy.OnLoss((&restorer{g: g, limit: lossy.Remember()}).restore)
	}
}

// A restorer deals with one loss at a time.
type restorer struct {
	g     *Guard
	limit int

	busy    patientLock
	current *restoration // it outlasts a try that fails

	// The last try put back what had been written from since on, and ended at ended.
	since, ended time.Time
}

// A restoration is one guard's work after one loss.
type restoration struct {
	Loss
	g       *Guard
	teller  Owner       // of the record that tells of the loss, so that a try after a lost reply is still the first
	missing atomic.Bool // a record has been found to be lost
	told    bool
}

func (r *restorer) restore(ctx context.Context, loss Loss) error {
	r.busy.lock()
	defer r.busy.unlock()
	g := r.g
	if r.current == nil || r.current.ID != loss.ID {
		r.current = &restoration{g: g, teller: newOwner(time.Now())}
	}
	r.current.Loss = loss
	// If the last try's marks may be lost in turn, this one must go back as far.
	if since := loss.From.Add(-lossMargin); since.After(r.ended) || since.Before(r.since) {
		r.since = since
	}
	defer func() { r.ended = time.Now() }()

	ctx = context.WithValue(ctx, restoringKey{}, true)
	g.store.written.restores.Add(1)
	journaled := recall.New(r.limit)
	journalErr := g.recallJournal(ctx, journaled, time.Now().Add(-min(time.Since(r.since), max(g.cfg.UnknownTTL, g.cfg.TTL))))
	if err := putBack(ctx, merge(g.store.written.Since(r.since.UnixMilli()), journaled), r.current.putBackOne); err != nil {
		return err
	}
	if err := putBack(ctx, g.store.written.joined.Since(r.since.UnixMilli()), r.current.listAgain); err != nil {
		return err
	}
	if journalErr != nil {
		// To try until the journal is back would hold up the writes of the whole fleet.
		g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: the journal could not be read for the records that the store has lost", slog.Any("error", journalErr))
	}
	if r.current.told || !loss.Certain && !r.current.missing.Load() {
		return nil
	}
	err := g.tellOfLoss(ctx, loss, r.current.teller)
	r.current.told = err == nil
	return err
}

// merge returns one entry for each id. The journal may know better than the guard, as of a key that
// an operator has freed since. Of the free entries only the guard's own are left.
func merge(own []recall.Entry, journaled *recall.Memory) []recall.Entry {
	entries := own[:0]
	for _, e := range own {
		switch other := journaled.Get(e.ID); {
		case other.Owner != e.Owner && other.State != recall.Free && e.State == recall.Free: // it may have been overtaken
		case other.Written <= e.Written, e.State == recall.Ran && other.State == recall.Ran, other.Owner == e.Owner && other.State == recall.Unknown:
			entries = append(entries, e)
			journaled.Free(other, e.Written)
		}
	}
	return append(entries, slices.DeleteFunc(journaled.Since(0), func(e recall.Entry) bool { return e.State == recall.Free })...)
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
		// What a look-up finds is saved in the lost attempt's name, which may be in another instance's journal.
		found := e.Verdict == VerdictReconciled
		if found && was.State != recall.Free {
			owner = was.Owner
		}
		if call := known.Get(e.StepOf); call.State == recall.Unknown && !call.HasSteps {
			call.HasSteps = true
			known.Note(call)
		}
		ttl := cmp.Or(e.TTL, settings.TTL)
		unknownUntil := now + max(ttl, g.cfg.UnknownTTL).Milliseconds()
		switch {
		case e.Verdict == VerdictStarted && was.Owner != owner: // or its end came first
			known.Note(recall.Entry{ID: e.ID, Owner: owner, Written: now, Expires: unknownUntil, State: recall.Unknown, HasSteps: was.HasSteps})
		case (e.Verdict == VerdictRan || found) && (&record{status: e.Status}).failed():
			known.Note(recall.Entry{ID: e.ID, Owner: owner, Written: now, Expires: now + ttl.Milliseconds(), State: recall.Failed, Unnamed: found})
		case e.Verdict == VerdictRan, found, e.Verdict == VerdictResolvedHappened:
			known.Note(recall.Entry{ID: e.ID, Owner: owner, Written: now, Expires: now + ttl.Milliseconds(), State: recall.Ran,
				Overrules: e.Verdict != VerdictRan, Unnamed: found})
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

// tellOfLoss leaves an unknown outcome for the loss itself, so that it is listed and someone is
// told. No guard can know what instances that have stopped had written. The first to come tells.
func (g *Guard) tellOfLoss(ctx context.Context, loss Loss, teller Owner) error {
	period := "before " + loss.Until.UTC().Format(time.RFC3339)
	if !loss.From.IsZero() {
		period = fmt.Sprintf("from %s to %s", loss.From.UTC().Format(time.RFC3339), loss.Until.UTC().Format(time.RFC3339))
	}
	operation := "the store lost records written " + period
	rec := record{
		flags: flagGaveUp, front: entryjson.FrontStore, identity: identity{lost: true}, time: loss.Until, ttl: g.cfg.TTL, horizon: time.Millisecond, operation: operation,
	}
	w := Write{ID: hashID("loss", loss.ID, ""), Owner: teller, Data: rec.appendTo(nil), TTL: g.cfg.UnknownTTL}
	if _, first, err := g.store.claim(ctx, w, nil); !first {
		return err
	}
	g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: the store has lost records; those that a running instance or its journal "+
		"remembers are put back, and a retry of any other runs again", slog.String("written", period), slog.String("id", w.ID.String()))
	e := Entry{
		Time: loss.Until.UTC(), Attempt: w.Owner.String(), Front: entryjson.FrontStore, Operation: operation, Verdict: VerdictRecordsLost, Instance: g.cfg.Instance,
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
