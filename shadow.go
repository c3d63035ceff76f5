package idempotency

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/shadow"
)

const (
	maxShadowQueue = 4096
	dropLogPause   = 10 * time.Second
)

var errShadowQueueFull = errors.New("too many entries are waiting for the journal")

func init() {
	shadow.Record = func(ctx context.Context, g shadow.Guard, w *shadow.Write) { g.(*Guard).recordShadow(ctx, w, nil) }
}

// A shadowQueue counts the entries of shadow mode that are on their way. Each has a
// goroutine, since journals write concurrent entries together.
type shadowQueue struct {
	waiting, dropped atomic.Int64
	logged, loggedAt atomic.Int64 // the count of drops that was last logged, and when
}

// A sighting is the work on a write that is put off until its caller has the answer.
type sighting interface {
	complete(context.Context)
	free()
}

// recordShadow never waits. rest may be nil.
func (g *Guard) recordShadow(ctx context.Context, w *shadow.Write, rest sighting) {
	ended := time.Now()
	if g.shadows.waiting.Add(1) > maxShadowQueue {
		g.shadows.waiting.Add(-1)
		if rest != nil {
			rest.free()
		}
		g.dropShadow(ctx, g.shadowEntry(w, ended), errShadowQueueFull)
		return
	}
	go func() {
		defer g.shadows.waiting.Add(-1)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), g.cfg.StoreTimeout)
		defer cancel()
		if rest != nil {
			g.shielded(ctx, func() { rest.complete(ctx) })
			rest.free()
		}
		e, err := g.shadowEntry(w, ended), errors.New("the journal panicked")
		g.shielded(ctx, func() { err = g.journal(ctx, e) })
		if err != nil {
			g.dropShadow(ctx, e, err)
			return
		}
		g.cfg.observe(func(o Observer) { o.Attempt(ctx, e) })
	}()
}

// shielded calls a user's hook, whose panic must not reach the caller or end the process.
func (g *Guard) shielded(ctx context.Context, hook func()) {
	defer func() {
		if p := recover(); p != nil {
			g.cfg.logger().LogAttrs(ctx, slog.LevelError, "idempotency: a hook panicked in shadow mode", slog.String("panic", fmt.Sprint(p)))
		}
	}()
	hook()
}

func (g *Guard) dropShadow(ctx context.Context, e Entry, why error) {
	q, now := &g.shadows, time.Now().UnixNano()
	q.dropped.Add(1)
	if last := q.loggedAt.Load(); now-last > int64(dropLogPause) && q.loggedAt.CompareAndSwap(last, now) {
		g.logDrops(ctx, slog.Any("error", why))
	}
	e.Verdict, e.Shadow = shadow.Dropped, nil
	g.cfg.observe(func(o Observer) { o.Attempt(ctx, e) })
}

// logDrops tells the total, if it has grown.
func (g *Guard) logDrops(ctx context.Context, attrs ...slog.Attr) {
	if n := g.shadows.dropped.Load(); g.shadows.logged.Swap(n) != n {
		g.cfg.logger().LogAttrs(ctx, slog.LevelWarn, "idempotency: writes seen in shadow mode are missing from the journal",
			append(attrs, slog.Int64("dropped", n))...)
	}
}

// shadowEntry makes a write's entry. How it hashes is a stored format.
func (g *Guard) shadowEntry(w *shadow.Write, ended time.Time) Entry {
	a := attempt{g: g, owner: newOwner(ended), call: Call{Front: w.Front, Scope: w.Scope, Operation: w.Operation, Fields: w.Labels}}
	s := &Shadow{
		Route: clip(w.Route, maxOperationBytes), Refusal: w.Refusal,
		Effect: Effect(w.Effect).String(), Delivered: w.Delivered, Partial: w.Digests.Partial,
	}
	if w.Key != "" {
		a.id, s.KeyFrom = RecordID(w.Scope, w.Key), w.KeyFrom
	}
	keys := g.cfg.Keyring
	if keys != nil {
		s.HashKey = keys.shortHash(4, []byte("hash key"))
	}
	if w.Params != [32]byte{} {
		s.Fingerprint = keys.shortHash(16, append(w.Endpoint[:], w.Params[:]...))
	}
	if w.Caller != [32]byte{} {
		s.Caller = keys.shortHash(8, w.Caller[:])
	}
	if len(w.Digests.Fields) > 0 {
		s.Fields = make(map[string]string, len(w.Digests.Fields))
		for name, digest := range w.Digests.Fields {
			s.Fields[name] = keys.shortHash(8, digest[:])
		}
	}
	e := a.entry(VerdictShadowed)
	e.Time, e.Status, e.Duration, e.Shadow = ended.UTC(), w.Status, ended.Sub(w.Began), s
	return e
}

// shortHash returns n bytes in hexadecimal, of a hash that is keyed unless k is nil.
func (k *Keyring) shortHash(n int, text []byte) string {
	if k != nil {
		return hex.EncodeToString(k.keys[0].Hash(text)[:n])
	}
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:n])
}
