package idempotency

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/storage/seal"
)

const (
	maxShadowQueue  = 4096
	maxShadowFields = 64
	dropLogPause    = 10 * time.Second

	// verdictShadowDropped is what an observer gets for a write whose entry the journal lacks.
	verdictShadowDropped Verdict = "shadow_dropped"
)

var errShadowQueueFull = errors.New("too many entries are waiting for the journal")

// A ShadowedCall is a write that a front has let pass unguarded, as it describes it
// to [Guard.RecordShadow].
type ShadowedCall struct {
	// Call is what the front would have given to [Guard.Run]. Only Front, Scope, Key, Caller, Sender,
	// Endpoint, Params, Operation and Fields count. Key is empty if there was no usable one.
	Call Call

	// These go to the journal as the fields of [Shadow] with the same names.
	KeyFrom, Route, Refusal string
	Delivered, Partial      bool

	// FieldDigests has a SHA-256 of each field's value, by its name in an [Intent].
	// The journal keeps the first 64 by name.
	FieldDigests map[string][32]byte

	// Began is when the write began. Status and Effect are as in its [Result].
	Began  time.Time
	Status int
	Effect Effect

	// Complete, if set, fills in what takes too long to work out while the caller waits.
	// It runs on another goroutine, and not at all if too many entries are waiting.
	Complete func(context.Context)

	// Release, if set, frees what the front has kept for Complete, once that has run or been skipped.
	Release func()
}

// A shadowQueue counts the entries of shadow mode that are on their way. Each has a
// goroutine, since journals write concurrent entries together.
type shadowQueue struct {
	waiting, dropped atomic.Int64
	logged, loggedAt atomic.Int64 // the count of drops that was last logged, and when
}

// RecordShadow gives a front shadow mode: it journals a write that has just ended, with
// [VerdictShadowed], and does not use the store. After the call only w.Complete may touch w.
//
// It never waits, since shadow mode must not slow a service down. If the journal fails or
// falls behind, the entry is dropped, and the log and the observer are told.
func (g *Guard) RecordShadow(ctx context.Context, w *ShadowedCall) {
	ended := time.Now()
	if g.shadows.waiting.Add(1) > maxShadowQueue {
		g.shadows.waiting.Add(-1)
		if w.Release != nil {
			g.shielded(ctx, w.Release)
		}
		g.dropShadow(ctx, g.shadowEntry(w, ended), errShadowQueueFull)
		return
	}
	go func() {
		defer g.shadows.waiting.Add(-1)
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), g.cfg.StoreTimeout)
		defer cancel()
		if w.Complete != nil {
			g.shielded(ctx, func() { w.Complete(ctx) })
		}
		if w.Release != nil {
			g.shielded(ctx, w.Release)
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
	e.Verdict, e.Shadow = verdictShadowDropped, nil
	g.cfg.observe(func(o Observer) { o.Attempt(ctx, e) })
}

// logDrops tells the total, if it has grown.
func (g *Guard) logDrops(ctx context.Context, attrs ...slog.Attr) {
	if n := g.shadows.dropped.Load(); g.shadows.logged.Swap(n) != n {
		g.cfg.logger().LogAttrs(ctx, slog.LevelWarn, "idempotency: writes seen in shadow mode are missing from the journal",
			append(attrs, slog.Int64("dropped", n))...)
	}
}

// shadowEntry makes a write's entry. How it hashes is a stored format. Fronts hand over whole
// digests, so that only this function decides how much of them a reader of the journal sees.
func (g *Guard) shadowEntry(w *ShadowedCall, ended time.Time) Entry {
	c := &w.Call
	a := attempt{g: g, owner: newOwner(ended), call: Call{Front: clip(c.Front, maxFrontBytes), Scope: c.Scope, Operation: c.Operation, Fields: c.Fields, SecretScope: c.SecretScope}}
	s := &Shadow{
		Route: clip(w.Route, maxOperationBytes), Refusal: w.Refusal,
		Effect: cmp.Or(w.Effect, EffectDone).String(), Delivered: w.Delivered, Partial: w.Partial || len(w.FieldDigests) > maxShadowFields,
	}
	key := g.cfg.Keyring.shadowKey()
	shortHash := func(n int, text []byte) string { return hex.EncodeToString(key.Hash(text)[:n]) }
	s.HashKey = hashKeyName(key)
	if c.Key != "" {
		a.id, s.KeyFrom = RecordID(c.Scope, c.Key), w.KeyFrom
		// A guess at the fields of a derived key, or at a password, could be checked against the record's id.
		if w.KeyFrom != "caller" || c.SecretScope {
			a.id = ID(key.Hash(append([]byte("id"), a.id[:]...)))
		}
	}
	if s.KeyFrom == "caller" {
		a.call.Key, a.call.Work = c.Key, c.Work
	}
	if c.SecretScope {
		a.scopeHash = shortHash(16, []byte("scope"+ScopeHash(c.Scope)))
	}
	if c.Params != (Digest{}) {
		s.Fingerprint = hashRequest(key, c)
	}
	// The retries of a write without a key are to be counted, whichever unknown header they change.
	if who := c.bindingOf(ID{}, nil, s.KeyFrom == "caller"); who.Sum != (ID{}) {
		s.Caller = shortHash(8, who.Sum[:])
	}
	if names := slices.Sorted(maps.Keys(w.FieldDigests)); len(names) > 0 {
		s.Fields = map[string]string{}
		for _, name := range names[:min(len(names), maxShadowFields)] {
			digest := w.FieldDigests[name]
			s.Fields[name] = shortHash(8, digest[:])
		}
	}
	e := a.entry(VerdictShadowed)
	e.Time, e.Status, e.Duration, e.Shadow = ended.UTC(), w.Status, ended.Sub(cmp.Or(w.Began, ended)), s
	return e
}

func hashKeyName(key seal.Key) string { return hex.EncodeToString(key.Hash([]byte("hash key"))[:4]) }

func hashRequest(key seal.Key, c *Call) string {
	return hex.EncodeToString(key.Hash(slices.Concat(c.Endpoint[:], c.Params[:]))[:16])
}

// shadowKey returns the key of shadow mode's hashes, and of [Entry.Request]. Without one, whoever reads the
// journal could find a PIN by hashing every number.
func (k *Keyring) shadowKey() seal.Key {
	if k == nil {
		return processKey()
	}
	return k.keys[0]
}

var processKey = sync.OnceValue(func() seal.Key {
	secret := make([]byte, seal.KeyBytes)
	rand.Read(secret)
	return seal.NewKey(secret)
})
