package idempotency

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/storage/recall"
	"github.com/idempotency/idempotency/internal/timing"
)

// This file puts back the marks for one loss. A store that has gone back to an earlier moment
// may lack a record, or have an older one in its place, which a retry or an operator could act on.

const (
	restoreWorkers = 256 // enough to fill a store's pipelines

	// markTries keeps a single failed call from starting a whole restore again.
	markTries = 3

	// takeBackTime is the age until which a claim may be one that the store is going to take back.
	takeBackTime = 1500 * time.Millisecond
)

// putBack sees to it that the store stands for each entry.
func putBack(ctx context.Context, entries []recall.Entry, one func(context.Context, recall.Entry) error) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var next atomic.Int64
	var wg sync.WaitGroup
	for range min(restoreWorkers, len(entries)) {
		wg.Go(func() {
			for i := next.Add(1) - 1; i < int64(len(entries)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				err := one(ctx, entries[i])
				for try := 1; !isFinal(err) && try < markTries; try++ {
					err = one(ctx, entries[i])
				}
				if !isFinal(err) { // an unreadable record blocks its key as well as a mark would
					fail(err)
				}
			}
		})
	}
	wg.Wait()
	return context.Cause(ctx)
}

func (r *restoration) putBackOne(ctx context.Context, e recall.Entry) error {
	store := &r.g.store
	if e.State == recall.Free {
		return store.release(ctx, e.ID, e.Owner) // in case its claim has come back
	}
	left := time.Until(time.UnixMilli(e.Expires))
	if left < time.Millisecond {
		return nil
	}
	// Once one is known to be missing, to look before each write would only take longer.
	if e.State != recall.Unknown && !e.Overrules && r.missing.Load() {
		if err := store.finish(ctx, r.mark(e, left, true)); !errors.Is(err, ErrNotOwner) {
			return err
		}
	}
	pause := timing.Pause{First: 10 * time.Millisecond, Max: 100 * time.Millisecond}
	for began := time.Now(); time.Since(began) < 2*takeBackTime+freeTurns*store.Timeout; {
		stands, err := r.mend(ctx, e, left)
		if err != nil && !errors.Is(err, ErrNotOwner) {
			return err
		}
		if stands && err == nil {
			if now := store.written.Get(e.ID); now.Owner == e.Owner && now.State == recall.Free {
				return store.release(ctx, e.ID, e.Owner) // its attempt has freed the key meanwhile
			}
			return nil
		}
		if !sleep(ctx, pause.Next()) {
			return ctx.Err()
		}
	}
	return errChanging
}

// mend makes the next write that e's key needs, if any, and reports whether no more can follow.
func (r *restoration) mend(ctx context.Context, e recall.Entry, left time.Duration) (stands bool, _ error) {
	store, done, asked := &r.g.store, e.State != recall.Unknown, time.Now()
	f, err := r.g.read(ctx, e.ID, true)
	absent := errors.Is(err, ErrNotFound)
	switch {
	case err != nil && !absent:
		return false, err
	case !absent && !r.outweighs(e, &f, asked):
		return f.Done || f.lost || f.Age > takeBackTime, nil
	}
	r.missing.Store(true)
	switch {
	case f.Done:
		return true, store.replace(ctx, f.Record, r.mark(e, left, done), done)
	case done && (absent || f.Owner == e.Owner):
		return true, store.finish(ctx, r.mark(e, left, true))
	case absent:
		_, _, err := store.claim(ctx, r.mark(e, left, false), nil)
		return false, err
	case f.Lease > 0:
		// To release the record would leave the key free, if this guard stopped next.
		return false, store.renew(ctx, Write{ID: f.ID, Owner: f.Owner, Data: f.plain, TTL: max(left, r.g.cfg.UnknownTTL)})
	}
	return false, store.takeOver(ctx, f.Owner, r.mark(e, left, false))
}

// outweighs reports whether e is later than f, which was asked for at the given time. In doubt it is.
func (r *restoration) outweighs(e recall.Entry, f *foundRecord, asked time.Time) bool {
	written := time.UnixMilli(e.Written + 1)
	switch {
	case f.Owner == e.Owner && f.Done:
		return e.State == recall.Ran && f.isOwnFailure()
	case f.Owner == e.Owner:
		return e.State != recall.Unknown
	case f.state == StateFreed && f.freed == e.Owner:
		return e.State == recall.Ran || e.State == recall.Failed && !f.has(flagGaveUp)
	case f.isFree():
		return true
	case f.endsSteps():
		return true // code that lacks e's step has found its place empty, and has marked its end there
	case f.Done && e.Unnamed && (!f.isOwnFailure() || e.State == recall.Failed):
		return false // it is the result that the look-up found
	case f.Done:
		// An attempt that had been overtaken may have saved its failure since the loss.
		mayBeEarlier := !f.has(flagFailedWork) || f.time.Add(-f.took).Before(written)
		return f.time.Before(written) || f.isOwnFailure() && mayBeEarlier && f.time.After(r.Until.Add(-takeBackTime))
	}
	// Another instance's clock may be ahead, and a record that was put back has lost its age.
	return f.time.Before(written) || asked.Add(-f.Age).Before(written)
}

// mark returns the write of e's mark. It has the owner of the record that it
// stands for, so an attempt that is still running takes it over.
func (r *restoration) mark(e recall.Entry, left time.Duration, done bool) Write {
	cfg := &r.g.cfg
	mark := record{identity: identity{lost: true}, time: time.UnixMilli(e.Written), ttl: cfg.TTL, horizon: cfg.Timeout + cfg.Settle}
	if done {
		mark.flags, mark.status = flagResult|flagNotKept, http.StatusOK
	} else if e.HasSteps {
		// A window with no life left cannot be reopened. If the key were freed, all the steps would run again.
		mark.window = &window{opened: mark.time}
	}
	return Write{ID: e.ID, Owner: e.Owner, Data: mark.appendTo(nil), TTL: left, Lease: cfg.Lease}
}
