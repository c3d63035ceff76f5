// Package timing has the pauses between retries, and contexts and timers that cost
// less than the standard library's, since they set a timer late or share one.
package timing

import (
	"context"
	"sync"
	"time"
)

// A Detached behaves as WithDeadline(WithoutCancel(values), deadline). It builds
// that context only when someone waits on it or asks after its end, since most
// fast handlers do neither and it costs as much as the rest of the guard.
type Detached struct {
	values   context.Context
	deadline time.Time

	mu    sync.Mutex
	built context.Context
	stop  func(cause error)
	cause error
}

// Init must be called before any other method.
func (c *Detached) Init(values context.Context, deadline time.Time) {
	c.values, c.deadline = values, deadline
}

// Parent returns the context whose values c has.
func (c *Detached) Parent() context.Context { return c.values }

// Deadline implements [context.Context].
func (c *Detached) Deadline() (time.Time, bool) { return c.deadline, true }

// Value implements [context.Context].
func (c *Detached) Value(key any) any {
	c.mu.Lock()
	built := c.built
	c.mu.Unlock()
	if built != nil {
		// This lets package context link children to it without a goroutine.
		return built.Value(key)
	}
	return c.values.Value(key)
}

// Done implements [context.Context].
func (c *Detached) Done() <-chan struct{} { return c.build().Done() }

// Err implements [context.Context].
func (c *Detached) Err() error {
	if c.Canceled() == nil && time.Until(c.deadline) > 0 {
		return nil
	}
	ctx := c.build()
	// Its timer may be a moment behind a child's, or a socket's, for the same deadline.
	<-ctx.Done()
	return ctx.Err()
}

func (c *Detached) build() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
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

// Cancel ends the context, unless it has been canceled before.
func (c *Detached) Cancel(cause error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause == nil {
		c.cause = cause
		if c.stop != nil {
			c.stop(cause)
		}
	}
}

// Canceled returns the cause that Cancel was first given, or nil.
func (c *Detached) Canceled() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause
}
