package idempotency

import (
	"context"
	"errors"
	"time"
)

// An operator frees an unknown outcome in two steps, and between them the key
// holds a mark: see record.isFreed. This file writes that mark, and lets the
// attempt's own late writes past it as if the key were absent.

// free takes the record over before it releases it, since only a take-over
// checks that the holder has not renewed its lease meanwhile. The record in
// between says "nothing happened", so the key is free even if the release fails.
func (r *resolution) free(ctx context.Context) error {
	rec := r.rec
	rec.flags = flagTransactional | flagResolved
	w := Write{ID: r.held.ID, Owner: r.owner, Data: rec.appendTo(nil), TTL: time.Hour}
	if err := r.g.store.takeOver(ctx, r.held.Owner, w); err != nil {
		return err
	}
	_ = r.g.store.release(ctx, w.ID, w.Owner)
	return nil
}

// save finishes w.Owner's record. A result outweighs an operator's word that there is none.
func (g *Guard) save(ctx context.Context, w Write) error {
	if err := g.store.finish(ctx, w); !errors.Is(err, ErrNotOwner) {
		return err
	}
	switch held, err := g.store.get(ctx, w.ID); {
	case errors.Is(err, ErrNotFound):
	case err != nil:
		return err
	case !isFreedMark(held):
		return ErrNotOwner
	default:
		if err := g.store.release(ctx, held.ID, held.Owner); err != nil {
			return err
		}
	}
	return g.store.finish(ctx, w)
}

// claimAgain puts back the record of an attempt that has lost it, unless another has the key.
func (g *Guard) claimAgain(ctx context.Context, w Write) (Record, bool, error) {
	first, claimed, err := g.store.claim(ctx, w, nil)
	if claimed || err != nil || !isFreedMark(first) {
		return first, claimed, err
	}
	if err := g.store.release(ctx, first.ID, first.Owner); err != nil {
		return first, false, err
	}
	held, claimed, err := g.store.claim(ctx, w, nil)
	held.Resent = held.Resent || first.Resent
	return held, claimed, err
}

func isFreedMark(held Record) bool {
	rec, err := decodeRecord(held)
	return err == nil && rec.isFreed()
}
