package idempotency

import (
	"context"
	"errors"
	"time"
)

// SetDelivered notes in a result whether it has reached its caller. It is for a front
// whose callers send no key: there an equal call is a retry if the first answer was lost,
// and may be a second wish if it was not.
//
// The result is named by its id and the time at which it was saved, which is
// [Outcome.DoneAt] or [RecordInfo.Time]. If it is gone, nothing is done.
func (g *Guard) SetDelivered(ctx context.Context, id ID, saved time.Time, delivered bool) error {
	err := g.amend(ctx, id, func(f *foundRecord) (Owner, time.Duration, error) {
		if !f.isResultOf(saved) {
			return Owner{}, 0, ErrNotFound
		}
		if f.flags &^= flagDelivered; delivered {
			f.flags |= flagDelivered
		}
		f.revision++
		return f.Owner, keepExpiry, nil
	})
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	return err
}

// Delivered reports what [Guard.SetDelivered] was last told of a result, and false if that is gone.
func (g *Guard) Delivered(ctx context.Context, id ID, saved time.Time) (bool, error) {
	_, delivered, err := g.findDelivered(ctx, id, saved)
	return delivered, err
}

// Drop deletes a result, named as for [Guard.SetDelivered], so that the next call under its
// key runs. It leaves one that is not known to be delivered, since that call may be a retry.
func (g *Guard) Drop(ctx context.Context, id ID, saved time.Time) error {
	owner, delivered, err := g.findDelivered(ctx, id, saved)
	if !delivered {
		return err
	}
	return g.store.forget(ctx, id, owner)
}

func (g *Guard) findDelivered(ctx context.Context, id ID, saved time.Time) (_ Owner, delivered bool, _ error) {
	switch f, err := g.find(ctx, id); {
	case errors.Is(err, ErrNotFound), err == nil && !f.isResultOf(saved):
		return Owner{}, false, nil
	case err != nil:
		return Owner{}, false, err
	case f.format < format3:
		left, err := g.findNote(ctx, noteReceipt, id, f.Owner)
		return f.Owner, left == noteReceipt, err
	default:
		return f.Owner, f.has(flagDelivered), nil
	}
}

func (f *foundRecord) isResultOf(saved time.Time) bool {
	return f.Done && f.time.UnixMilli() == saved.UnixMilli()
}
