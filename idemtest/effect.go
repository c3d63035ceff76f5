package idemtest

import (
	"context"
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	// latency is how long a call takes to reach a provider, so that a handler that does not wait for it always answers first.
	latency = time.Millisecond

	// longestSilence ends a silence if the context does not. It is longer than the guard's default Timeout.
	longestSilence = 6 * time.Minute

	// outage is how long a look-up keeps failing. The guard asks again after Timeout and Settle, so it must outlast those.
	outage = 20 * time.Minute
)

// Effect is for a fake of something outside the service, such as a bank. It counts an effect under name, and calls land to
// make it happen. In some scenarios it returns an error instead, or as well, or waits until ctx ends, or the service
// crashes and it never returns. If ctx has already ended, it returns ctx's error and nothing happens.
//
// Give it the context that the fake was called with. Two providers that can do the same thing give it one name.
// A call that changes nothing, such as one that the fake declines, is no effect. Report a search with [World.LookUp].
//
// Hold no lock while you call it, as a crash would never release that: take the lock inside land.
func (w *World) Effect(ctx context.Context, name string, land func()) error {
	if err := w.checkBubble(name); err != nil {
		return err
	}
	kind := atEffect
	if exchangeOf(ctx) != nil {
		kind = atHTTPEffect
	} else if isBehindHTTPClient() {
		w.locked(func() { w.bareHTTP = name })
	}
	w.wait(context.Background(), latency)
	return w.effect(ctx, kind, name, func(e effect, _ strike) error {
		land()
		w.count(e)
		return nil
	})
}

// TxEffect is [World.Effect] for a write in the guard's transaction. It counts only once that commits.
// It returns any error of write's.
//
// One scenario rolls the transaction back and then calls write. A write that still works was not made in the transaction.
func (w *World) TxEffect(ctx context.Context, name string, write func() error) error {
	if err := w.checkBubble(name); err != nil {
		return err
	}
	tx := w.store.transactionOf(ctx)
	if tx == nil {
		return fmt.Errorf("idemtest: the effect %q is not in a transaction of the guard's", name)
	}
	w.locked(func() { w.txWrites = true })
	return w.effect(ctx, atTxEffect, name, func(e effect, s strike) error {
		if s.mishap == rollback {
			_ = tx.Rollback(context.Background()) // the writes are discarded even if it fails
			w.note("the transaction is rolled back")
		}
		err := write()
		switch {
		case err != nil:
		case s.mishap == rollback:
			w.locked(func() { w.outlived = name })
			w.count(e)
		default:
			w.locked(func() { tx.effects = append(tx.effects, e) })
		}
		return err
	})
}

// LookUp is for a fake's search, such as the one that a Reconcile hook makes. Call it first, and if it returns an error,
// return that without searching. In some scenarios it fails for 20 minutes, as a provider that is down does.
func (w *World) LookUp(ctx context.Context, name string) error {
	if err := w.checkBubble(name); err != nil {
		return err
	}
	from := w.originOf(ctx)
	from.process.stopIfDead()
	// The handler's own search runs as the owner of the key. A Reconcile hook's asks about another attempt.
	about := w.ownerOf(ctx)
	byHook := about.nth != 0 && about.attempt != from.attempt
	kind := atLookUp
	if exchangeOf(ctx) != nil {
		kind = atHTTPLookUp
	}
	s, _ := w.visit(kind, name)
	var failing mishap
	w.locked(func() {
		w.lookUps++
		if s.mishap != "" {
			w.outage = true
		}
		if w.outage && time.Since(w.lastStruck) < outage {
			if last := w.plan.faults[w.struck-1]; last.point.name == name {
				failing = last.mishap
			}
		}
		if byHook {
			w.hookSearched, w.hookFailed = true, failing != ""
		}
	})
	if s.mishap != "" {
		w.note("the look-up %q fails from now on, for %v: %v", name, outage, failing)
	}
	if failing == "" {
		return nil
	}
	return exchangeOf(ctx).fail(failing, failing.err())
}

func (w *World) effect(ctx context.Context, kind pointKind, name string, land func(effect, strike) error) error {
	from := w.originOf(ctx)
	from.process.stopIfDead()
	if err := ctx.Err(); err != nil {
		w.locked(func() { w.tooLate = name })
		w.note("%q is not sent, as its context has ended", name)
		return exchangeOf(ctx).fail(silence, err)
	}
	e := effect{name: name, attempt: from.attempt, owner: w.ownerOf(ctx).nth}
	e.record, _ = idempotency.IDFromContext(ctx)
	e.reopened = w.store.reopeningOf(e.record)

	var err error
	s := w.pass(from.process, kind, name, func(s strike) {
		if s.after || s.mishap.err() == nil || s.mishap == rollback {
			err = land(e, s)
		}
	})
	if s.mishap == brokenBody {
		return exchangeOf(ctx).fail(brokenBody, err)
	}
	if s.mishap.err() == nil {
		return err
	}
	w.locked(func() { w.failedIn = append(w.failedIn, from.attempt) })
	if err = s.mishap.err(); s.mishap == silence {
		w.note("%q gets no answer", name)
		w.wait(ctx, longestSilence)
		from.process.stopIfDead()
		if ctx.Err() != nil {
			err = ctx.Err()
		}
	}
	w.note("%q returns an error: %v", name, err)
	return exchangeOf(ctx).fail(s.mishap, err)
}

func (w *World) count(e effect) {
	w.locked(func() {
		e.afterAnswer = len(w.answers) > 0
		w.effects = append(w.effects, e)
	})
	w.note("%q takes effect", e.name)
}
