package redisconn

import (
	"context"
	"errors"
	"fmt"

	"github.com/idempotency/idempotency/internal/effect"
)

// Claim stores w under key if that is free, and else returns what it holds. A claim counts only
// if no loss was being mended when it was applied, and once the master's replicas have it.
// The error wraps [effect.ErrNotSent] if the claim has not left this process, and never will.
func (c *Conn) Claim(ctx context.Context, key string, w Write) (held Record, claimed bool, err error) {
	if isRestoring(ctx) {
		return c.claimOnce(ctx, key, w, nil)
	}
	sent, resent := false, false
	defer func() {
		held.Resent = resent && !held.Done
		if err != nil && !sent && !errors.Is(err, effect.ErrNotSent) {
			err = fmt.Errorf("%w: %w", effect.ErrNotSent, err)
		}
	}()
	for {
		p, err := c.newPass(ctx, key)
		if err != nil {
			return Record{}, false, err
		}
		if p.held() {
			// Replays go on. A claim would only stand in the way of a mark.
			if r, found, err := c.read(ctx, key, nil); err != nil || found && (r.Done || r.Owner != w.Owner) {
				return r, false, err
			}
			if err := p.server.shard.awaitHoldsEnd(ctx); err != nil {
				return Record{}, false, err
			}
			continue
		}
		r, claimed, err := c.claimOnce(ctx, key, w, &p)
		resent = resent || r.Resent
		if sent && errors.Is(err, effect.ErrNotSent) {
			err = noReply(err) // an earlier try was
		}
		sent = true
		if !claimed {
			return r, false, err
		}
		counts, err := p.counts(ctx)
		if err != nil {
			return Record{}, false, err
		}
		if counts {
			err := c.awaitReplicas(ctx, &p, key, w)
			return Record{}, err == nil, err
		}
		if _, err := c.Release(ctx, key, w.Owner); err != nil {
			return Record{}, false, err
		}
		if p.server.shard.view.Load().epoch != p.before.epoch {
			// If its attempt was running already, the restore may have taken this record for the mark.
			p.server.shard.restoreAgain()
		}
		if err := p.awaitNextTry(ctx); err != nil {
			return Record{}, false, err
		}
	}
}

// TakeOver replaces from's unfinished record if its lease has lapsed, and reports
// whether the key is now w.Owner's. It counts when a claim would.
func (c *Conn) TakeOver(ctx context.Context, key string, from [16]byte, w Write) (bool, error) {
	if isRestoring(ctx) {
		return c.takeOverOnce(ctx, key, from, w, nil)
	}
	for {
		p, err := c.newPass(ctx, key)
		if err != nil {
			return false, err
		}
		if p.held() {
			if err := p.server.shard.awaitHoldsEnd(ctx); err != nil {
				return false, err
			}
			continue
		}
		var old Record
		if p.watched() {
			var found bool
			if old, found, err = c.read(ctx, key, nil); !found {
				return false, err
			}
		}
		if taken, err := c.takeOverOnce(ctx, key, from, w, &p); !taken {
			return false, err
		}
		counts, err := p.counts(ctx)
		if err != nil {
			return false, err
		}
		if counts {
			err := c.awaitReplicas(ctx, &p, key, w)
			return err == nil, err
		}
		// The record may be one whose result was lost. It goes back to its owner, for the mark to replace it.
		lapsed := Write{Owner: w.Owner, Data: w.Data, TTL: w.TTL}
		if _, err := c.Renew(ctx, key, lapsed); err != nil {
			return false, err
		}
		if _, err := c.Replace(ctx, key, Record{Owner: w.Owner, Data: w.Data}, Write{Owner: old.Owner, Data: old.Data, TTL: w.TTL}, false); err != nil {
			return false, err
		}
		if err := p.awaitNextTry(ctx); err != nil {
			return false, err
		}
	}
}

// Get returns the record under key. What it finds counts when a claim would, since a mark
// may be about to take the place of a record that is lost or has gone back to an earlier state.
func (c *Conn) Get(ctx context.Context, key string) (_ Record, found bool, _ error) {
	if isRestoring(ctx) || c.watch.Load() == nil {
		return c.read(ctx, key, nil)
	}
	for {
		p, err := c.newPass(ctx, key)
		if err != nil {
			return Record{}, false, err
		}
		r, found, err := c.read(ctx, key, &p)
		if err != nil || !p.watched() {
			return r, found, err
		}
		switch counts, err := p.counts(ctx); {
		case err != nil:
			return Record{}, false, err
		case counts:
			return r, found, nil
		}
		if err := p.awaitNextTry(ctx); err != nil {
			return Record{}, false, err
		}
	}
}
