package idempotency

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Declare lets a handler say what its attempt did, whatever status it returns.
// The last declaration counts. A panic makes the outcome unknown all the same.
// Outside a guarded call Declare does nothing.
//
// A declaration is about the whole of the nearest guarded call around it. Declare
// [EffectNone] only when you know that none of that had an effect: the retry will
// run all of it.
func Declare(ctx context.Context, e Effect) {
	if a, ok := ctx.Value(declareKey{}).(*attempt); ok {
		a.declared.Store(uint32(e))
	}
}

// IDFromContext returns the id of the record that the calling handler runs
// under, and false outside a guarded call.
func IDFromContext(ctx context.Context) (ID, bool) {
	if a := attemptFrom(ctx); a != nil {
		return a.id, true
	}
	return ID{}, false
}

// DownstreamKey returns an idempotency key for a call that the handler makes to
// another service, and false outside a guarded call. The key is the same in
// every attempt under one record, and differs by step, so give each of a
// handler's calls a step of its own.
func DownstreamKey(ctx context.Context, step string) (string, bool) {
	id, ok := IDFromContext(ctx)
	if !ok {
		return "", false
	}
	return hashID("downstream", string(id[:]), step).String(), true
}

type (
	attemptKey struct{}
	declareKey struct{} // the same attempt, unless it is hidden from Declare
)

func attemptFrom(ctx context.Context) *attempt {
	a, _ := ctx.Value(attemptKey{}).(*attempt)
	return a
}

// attemptContext behaves as WithDeadline(WithoutCancel(values), deadline). It
// builds that context only when someone waits on it or it ends, since most fast
// handlers do neither and it costs as much as the rest of the guard.
type attemptContext struct {
	values   context.Context
	deadline time.Time
	declared atomic.Uint32
	over     atomic.Bool // the work has returned

	mu    sync.Mutex
	built context.Context
	stop  func(cause error)
	cause error
}

func (a *attempt) Value(key any) any {
	if key == (attemptKey{}) || key == (declareKey{}) {
		return a
	}
	a.mu.Lock()
	built := a.built
	a.mu.Unlock()
	if built != nil {
		// This lets package context link children to it without a goroutine.
		return built.Value(key)
	}
	return a.values.Value(key)
}

func (c *attemptContext) Deadline() (time.Time, bool) { return c.deadline, true }

func (c *attemptContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.build().Done()
}

func (c *attemptContext) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil && time.Until(c.deadline) > 0 {
		return nil
	}
	ctx := c.build()
	// Its timer may be a moment behind a child's, or a socket's, for the same deadline.
	<-ctx.Done()
	return ctx.Err()
}

func (c *attemptContext) build() context.Context {
	if c.built == nil {
		ctx, cancel := context.WithCancelCause(context.WithoutCancel(c.values))
		if c.cause != nil {
			cancel(c.cause)
		}
		ctx, stopTimer := context.WithDeadline(ctx, c.deadline)
		c.built, c.stop = ctx, func(cause error) {
			cancel(cause)
			stopTimer()
		}
	}
	return c.built
}

func (c *attemptContext) cancel(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.cause = cause
		if c.stop != nil {
			c.stop(cause)
		}
	}
}

func (c *attemptContext) canceled() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause
}

func (c *attemptContext) effect() Effect { return Effect(c.declared.Load()) }
