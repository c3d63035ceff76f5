package idempotency

import (
	"bytes"
	"context"
	"errors"
	"time"
)

// This file says what outweighs what, when a write meets a record that is not its own:
//
//   - A withdrawn claim stands for nothing, and gives way to anything.
//   - The mark of a freed key gives way to an attempt that turns out to be alive or to
//     have a result, unless the operator had seen that attempt's last write.
//   - A result that a look-up or an operator has found outweighs any such mark, and
//     also its attempt's own failure.

// keepExpiry is the TTL of a replacement that is to expire when the old record would have.
const keepExpiry = time.Millisecond

// errChanging is the end of a write that found its record changed each time it tried.
var errChanging = errors.New("idempotency: the record keeps changing")

// read returns the record under id, whatever its state.
func (g *Guard) read(ctx context.Context, id ID, doubtRunning bool) (foundRecord, error) {
	held, err := g.store.get(ctx, id)
	if err != nil {
		return foundRecord{}, err
	}
	return g.examine(ctx, held, doubtRunning)
}

// amend replaces the record under id with what change makes of it, and starts again if
// another write comes between. change returns the new record's owner and TTL, or an error.
func (g *Guard) amend(ctx context.Context, id ID, change func(*foundRecord) (Owner, time.Duration, error)) error {
	for range freeTurns {
		f, err := g.find(ctx, id)
		if err != nil {
			return err
		}
		owner, ttl, err := change(&f)
		if err != nil {
			return err
		}
		err = g.store.replace(ctx, f.Record, Write{ID: id, Owner: owner, Data: f.appendTo(nil), TTL: ttl}, f.has(flagResult))
		if !errors.Is(err, ErrNotOwner) {
			return err
		}
	}
	return errChanging
}

// freedForGood reports whether f is the mark of an operator who had seen this attempt's
// last write. What arrives from the attempt now is a copy, and tells nothing new.
func (f *foundRecord) freedForGood(attempt Owner) bool {
	return f.state == StateFreed && f.has(flagGaveUp) && f.freed == attempt
}

// save finishes w.Owner's record. If w.Owner has a result already, that stands.
func (g *Guard) save(ctx context.Context, w Write) error {
	for range freeTurns {
		if err := g.store.finish(ctx, w); !errors.Is(err, ErrNotOwner) {
			return err
		}
		f, err := g.read(ctx, w.ID, true)
		if err == nil && f.freedForGood(w.Owner) {
			return nil
		}
		if over, err := g.saveOver(ctx, &f, err, w, f.state == StateFreed); over {
			return err
		}
	}
	return errChanging
}

// saveFinding saves a result that was found for the attempt w.Owner. It returns
// ErrNotOwner if another result stands, or another attempt has the key.
func (g *Guard) saveFinding(ctx context.Context, w Write) error {
	for range freeTurns {
		if err := g.store.finish(ctx, w); err != nil && !errors.Is(err, ErrNotOwner) {
			return err
		}
		f, err := g.read(ctx, w.ID, true)
		if err == nil && bytes.Equal(f.plain, w.Data) {
			return nil
		}
		ownFailure := f.state == StateDone && f.Owner == w.Owner && f.failed() && !f.has(flagResolved)
		if over, err := g.saveOver(ctx, &f, err, w, f.state == StateFreed || ownFailure); over {
			return err
		}
	}
	return errChanging
}

// saveOver deals with f, which was read with readErr and is in the way of the result w.
// It reports false if the way may now be clear, and the save is to be tried again.
func (g *Guard) saveOver(ctx context.Context, f *foundRecord, readErr error, w Write, outweighs bool) (over bool, err error) {
	switch {
	case errors.Is(readErr, ErrNotFound):
		return false, nil
	case errors.Is(readErr, ErrRecordUnreadable):
		return true, ErrNotOwner
	case readErr != nil:
		return true, readErr
	case f.state == stateWithdrawn:
		err = g.store.release(ctx, f.ID, f.Owner)
		return err != nil, err
	case outweighs:
		err = g.store.replace(ctx, f.Record, w, true)
		return !errors.Is(err, ErrNotOwner), err
	}
	return true, ErrNotOwner
}

// claimAgain puts back the record of an attempt that has lost it, unless another has the key.
func (g *Guard) claimAgain(ctx context.Context, w Write) (Record, bool, error) {
	held, claimed, err := g.store.claim(ctx, w, nil)
	if claimed || err != nil {
		return held, claimed, err
	}
	switch f, err := g.examine(ctx, held, true); {
	case errors.Is(err, ErrRecordUnreadable):
		return held, false, nil
	case err != nil:
		return held, false, err
	case f.state == stateWithdrawn:
		if err := g.store.release(ctx, held.ID, held.Owner); err != nil {
			return held, false, err
		}
	case f.state == StateFreed && !f.freedForGood(w.Owner):
		if err := g.store.takeOver(ctx, held.Owner, w); err != nil && !errors.Is(err, ErrNotOwner) {
			return held, false, err
		}
	default:
		return held, false, nil
	}
	return g.store.claim(ctx, w, nil)
}
