package idempotency

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"
)

const (
	// renewRetry is the pause after a failed renewal.
	renewRetry = 250 * time.Millisecond

	// slowClaim is the time after which a claim may have been sent twice by the
	// store's client, so that a copy may still be on its way.
	slowClaim = 100 * time.Millisecond
)

var (
	errTakenOver = errors.New("idempotency: the key was taken over by another attempt")
	errTooLate   = errors.New("idempotency: the attempt's Timeout passed before it could start")
)

// An attempt holds a claim and keeps its lease. It is also the context of the
// work that runs under the claim: see context.go.
type attempt struct {
	g          *Guard
	id         ID
	owner      Owner
	outer      *attempt // the attempt whose work made this call, if any
	unknownTTL time.Duration
	began      time.Time
	place      int // in the nursery, under its lock; negative once it has left
	tx         Tx
	txEnded    bool
	exchange   *exchange // set by the middleware, for a guard further in

	attemptContext

	// leaseMu is held through each renewal, so that none can land after the
	// attempt's last write.
	leaseMu  sync.Mutex
	rec      record
	timer    *time.Timer
	renewed  time.Time // when the last write that the store confirmed was sent
	doubtful bool      // a copy of the claim may yet reach the store
	stopped  bool
}

func (v *visit) startAttempt(ctx context.Context) *attempt {
	a := &attempt{
		g: v.g, id: v.id, owner: v.owner, outer: attemptFrom(ctx), unknownTTL: v.unknownTTL,
		began: v.claimSent, renewed: v.claimSent, rec: v.unfinished(),
	}
	a.values, a.deadline = ctx, v.claimSent.Add(v.timeout)
	a.doubtful, v.doubtful = v.doubtful || v.g.store.memory == nil && time.Since(v.claimSent) > slowClaim, false
	v.g.nursery.add(a)
	return a
}

// isInside reports whether the visit is made by the work of the attempt that has
// this token. The same call made again, with the context of an attempt that has
// ended, is not: it is a retry.
func (v *visit) isInside(ctx context.Context, owner Owner) bool {
	for a := attemptFrom(ctx); a != nil; a = a.outer {
		if a.owner == owner {
			return !a.over.Load() || a.rec.front != v.call.Front || a.rec.endpoint != v.self.endpoint
		}
	}
	return false
}

func (a *attempt) isRunningOn(g *Guard) bool {
	return a != nil && a.g == g && !a.over.Load()
}

// keepLease renews the lease if that is due, and sets a timer for the next time.
func (a *attempt) keepLease() {
	a.leaseMu.Lock()
	defer a.leaseMu.Unlock()
	if a.stopped {
		return
	}
	every := a.g.cfg.Lease / 3
	next := every - time.Since(a.renewed)
	if next <= 0 {
		switch err := a.renew(a.g.cfg.Lease); {
		case errors.Is(err, errTakenOver):
			return
		case err != nil:
			next = min(every, renewRetry)
		default:
			next = every - time.Since(a.renewed)
		}
	}
	a.timer = time.AfterFunc(next, a.keepLease)
}

// renew extends the lease, or with zero ends it. The caller holds leaseMu.
func (a *attempt) renew(lease time.Duration) error {
	sent := time.Now()
	if sent.After(a.deadline) {
		// Work that overruns its Timeout can still have effects, so the time
		// that they need to settle starts later.
		a.rec.horizon = sent.Sub(a.began) + lease + a.g.cfg.Settle
	}
	w := Write{ID: a.id, Owner: a.owner, Data: a.rec.appendTo(nil), Lease: lease, TTL: lease + a.unknownTTL}
	err := a.g.store.renew(a.values, w)
	if errors.Is(err, ErrNotOwner) {
		err = a.reclaim(w)
	}
	if err == nil {
		a.renewed = sent
	}
	return err
}

// reclaim finds out why a renewal was refused. If the store has lost the record,
// as in a failover, it puts the claim back before a retry can find the key free.
func (a *attempt) reclaim(w Write) error {
	held, claimed, err := a.g.claimAgain(a.values, w)
	a.doubtful = a.doubtful || held.Resent
	switch {
	case err != nil:
		a.doubtful = true
		return err
	case claimed:
		return nil
	case held.Owner != a.owner:
		a.cancel(errTakenOver)
	}
	// Else a look-up has saved this attempt's result, and its work may as well end in peace.
	return errTakenOver
}

// confirm checks that the claim still holds. A slow store or journal, or a pause
// of the process, can put any time between the claim and the work.
func (a *attempt) confirm(timeout time.Duration) error {
	if time.Since(a.began) < min(a.g.cfg.Lease/3, timeout) {
		return nil
	}
	a.leaseMu.Lock()
	defer a.leaseMu.Unlock()
	if time.Since(a.renewed) > a.g.cfg.Lease/2 {
		if err := a.renew(a.g.cfg.Lease); err != nil {
			return err
		}
	}
	if time.Since(a.began) >= timeout {
		return errTooLate
	}
	return a.canceled()
}

// end stops the renewals and the context, and reports whether the context had
// ended by itself.
func (a *attempt) end() (cutShort bool) {
	cutShort = a.Err() != nil
	a.over.Store(true)
	a.cancel(context.Canceled)
	if a.g.nursery.remove(a) {
		return cutShort
	}
	a.leaseMu.Lock()
	defer a.leaseMu.Unlock()
	if a.stopped = true; a.timer != nil {
		a.timer.Stop()
	}
	return cutShort
}

// release frees the key of an attempt that has ended without effect.
func (a *attempt) release(ctx context.Context) {
	_ = a.rollback(ctx) // if the work ran, the caller has rolled back already
	j := withdrawal(a.id, a.owner, a.g.cfg.Lease+a.unknownTTL)
	if !a.doubtful {
		j.kind = jobRelease
	}
	_ = a.g.write(ctx, j)
}

// giveUp marks the outcome of an attempt that has ended as unknown.
func (a *attempt) giveUp(ctx context.Context) {
	_ = a.rollback(ctx) // the outcome is unknown either way
	a.leaseMu.Lock()
	defer a.leaseMu.Unlock()
	a.rec.flags = flagGaveUp
	err := a.renew(0)
	if err != nil && !errors.Is(err, errTakenOver) {
		// The lease would lapse by itself, but the record may have been lost or
		// may still say that it is safe to run again.
		a.g.backlog.add(job{kind: jobGiveUp, Write: Write{
			ID: a.id, Owner: a.owner, Data: a.rec.appendTo(nil), TTL: a.unknownTTL,
		}})
	}
	a.g.watches.wake(a.id, a.owner)
}

func (g *Guard) logOvertaken(ctx context.Context, id ID) {
	g.cfg.logger().LogAttrs(ctx, slog.LevelError,
		"idempotency: an attempt finished after its key was taken over; check for a repeated effect",
		slog.String("id", id.String()))
}
