package idempotency

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/timing"
)

// renewRetry is the pause after a failed renewal.
const renewRetry = 250 * time.Millisecond

var (
	errTakenOver = errors.New("idempotency: the key was taken over by another attempt")
	errTooLate   = errors.New("idempotency: the attempt's Timeout passed before it could start")
)

// A holder keeps the lease of an attempt that has claimed its key. It is also the
// context of the work that runs under the claim (see context.go), so unlike the
// attempt it can outlive the call.
type holder struct {
	timing.Detached

	g          *Guard
	id         ID
	owner      Owner
	outer      *holder // of the attempt whose work made this call, if any
	unknownTTL time.Duration
	timeout    time.Duration
	settle     time.Duration
	began      time.Time
	tx         Tx
	txEnded    bool
	resumed    bool      // an earlier attempt may have had an effect
	steps      *stepRun  // set while resumable work runs
	exchange   *exchange // set by the middleware, for a guard further in

	declared atomic.Uint32 // an Effect
	over     atomic.Bool   // the work has returned

	firstRenewal timing.Timer

	// renewing is held through each renewal, so that none is sent after the
	// attempt's last write. It guards the fields below it.
	renewing     patientLock
	rec          record
	nextRenewal  *time.Timer
	renewed      time.Time // when the last write that the store confirmed was sent
	claimedAgain bool      // a renewal was refused, and the claim was sent again
}

// hold starts to keep the lease of a claim that the store has just granted.
func (a *attempt) hold(ctx context.Context) *holder {
	h := &holder{
		g: a.g, id: a.id, owner: a.owner, outer: holderFrom(ctx), unknownTTL: a.unknownTTL, timeout: a.timeout, settle: a.settle,
		began: a.claimSent, renewed: a.claimSent, rec: a.unfinished(), resumed: a.isResuming(),
	}
	h.Init(ctx, h.began.Add(h.timeout))
	a.g.renewals.Start(&h.firstRenewal, h)
	a.holder = h
	return h
}

// Fire renews the lease if that is due, and sets a timer for the next time.
func (h *holder) Fire() {
	h.renewing.lock()
	defer h.renewing.unlock()
	if h.over.Load() {
		return
	}
	every := h.g.cfg.Lease / 3
	next := every - time.Since(h.renewed)
	if next <= 0 {
		switch err := h.renew(h.g.cfg.Lease); {
		case errors.Is(err, errTakenOver):
			return
		case err != nil:
			next = min(every, renewRetry)
		default:
			next = every - time.Since(h.renewed)
		}
	}
	h.nextRenewal = time.AfterFunc(next, h.Fire)
}

// renew extends the lease, or with zero ends it. The caller holds h.renewing.
func (h *holder) renew(lease time.Duration) error {
	sent := time.Now()
	if age := sent.Sub(h.began); age > h.timeout {
		// Work that overruns its Timeout can still have effects, so the time
		// that they need to settle starts later.
		h.rec.horizon = age + lease + h.settle
	}
	w := Write{ID: h.id, Owner: h.owner, Data: h.rec.appendTo(nil), Lease: lease, TTL: lease + h.unknownTTL}
	ctx := h.Parent()
	err := h.g.store.renew(ctx, w)
	if errors.Is(err, ErrNotOwner) {
		err = h.reclaim(ctx, w)
	}
	if err == nil {
		h.renewed = sent
	}
	return err
}

// reclaim finds out why a renewal was refused. If the store has lost the record,
// as in a failover, it puts the claim back before a retry can find the key free.
func (h *holder) reclaim(ctx context.Context, w Write) error {
	h.claimedAgain = true
	held, claimed, err := h.g.claimAgain(ctx, w)
	switch {
	case err != nil || claimed:
		return err
	case held.Owner != h.owner:
		h.Cancel(errTakenOver)
	}
	// Else a look-up has saved this attempt's result, and its work may as well end in peace.
	return errTakenOver
}

// confirm checks that the claim still holds. A slow store or journal, or a pause
// of the process, can put any time between the claim and the work.
func (h *holder) confirm() error {
	if time.Since(h.began) < min(h.g.cfg.Lease/3, h.timeout) {
		return nil
	}
	h.renewing.lock()
	defer h.renewing.unlock()
	if time.Since(h.renewed) > h.g.cfg.Lease/2 {
		if err := h.renew(h.g.cfg.Lease); err != nil {
			return err
		}
	}
	if time.Since(h.began) >= h.timeout {
		return errTooLate
	}
	return h.Canceled()
}

// end stops the renewals and the context. The first call reports whether the
// context had ended by itself.
func (h *holder) end() (cutShort bool) {
	if h.over.Load() {
		return false
	}
	cutShort = h.Err() != nil
	h.over.Store(true)
	h.Cancel(context.Canceled)
	if h.firstRenewal.Stop() {
		return cutShort
	}
	h.renewing.lock()
	defer h.renewing.unlock()
	if h.nextRenewal != nil {
		h.nextRenewal.Stop()
	}
	return cutShort
}

// keepFailure has the record say how the work failed, for whoever must find out what happened.
func (h *holder) keepFailure(res *Result) {
	if !res.failed() {
		return
	}
	text := res.Body
	if res.Text != "" {
		text = []byte(res.Text)
	}
	h.renewing.lock()
	defer h.renewing.unlock()
	h.rec.status, h.rec.body = res.Status, bytes.Clone(text[:min(len(text), maxFailureBytes)])
}

// giveUp marks the outcome of an attempt that has ended as unknown, which in a window
// is interrupted. It reports whether the key has passed to another.
func (h *holder) giveUp(ctx context.Context) (overtaken bool) {
	_ = h.rollback(ctx) // the outcome is unknown either way
	h.renewing.lock()
	defer h.renewing.unlock()
	if h.rec.flags = flagGaveUp; h.steps.isHalted() {
		h.rec.flags |= flagHalted
	}
	if h.tx != nil {
		// A late copy of a renewal would put back the flag that makes it safe to run again.
		_ = h.g.write(ctx, lastWrite{kind: writeResult, Write: noteGaveUp.write(h.id, h.owner, h.g.cfg.Lease+h.unknownTTL)})
	}
	err := h.renew(0)
	if overtaken = errors.Is(err, errTakenOver); err != nil && !overtaken {
		// The lease would lapse by itself, but the record may have been lost or
		// may still say that it is safe to run again.
		h.g.pending.add(lastWrite{kind: writeGiveUp, Write: Write{
			ID: h.id, Owner: h.owner, Data: h.rec.appendTo(nil), TTL: h.unknownTTL,
		}})
	}
	h.g.waiters.wake(h.id, h.owner)
	return overtaken
}

// stillHolds reports whether the store confirms that the key is this attempt's.
func (h *holder) stillHolds() bool {
	h.renewing.lock()
	defer h.renewing.unlock()
	return h.renew(h.g.cfg.Lease) == nil
}

// A patientLock is a mutex that may be held across a call to the store. To wait
// for a [sync.Mutex] would stop the clock of package synctest, in users' tests too.
type patientLock struct {
	mu    sync.Mutex
	freed sync.Cond
	held  bool
}

func (l *patientLock) lock() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.freed.L == nil {
		l.freed.L = &l.mu
	}
	for l.held {
		l.freed.Wait()
	}
	l.held = true
}

func (l *patientLock) unlock() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held = false
	l.freed.Signal()
}
