package idempotency

import (
	"context"
	"log/slog"
	"time"
)

// An Observer is told what a [Guard] does, for metrics and traces. Its methods
// are called concurrently and on the request's path, so they must not block or
// call the guard. A panic in one is logged and changes nothing.
type Observer interface {
	// Attempt is called once for each attempt, when it has its verdict. ctx is
	// the caller's. Only Front and Verdict have few enough values for a label.
	Attempt(ctx context.Context, e Entry)

	// StoreCall is called after each call to the store. op is one of claim,
	// renew, finish, release, take_over, replace, forget, get, list, begin, commit
	// and rollback. err is nil unless the store failed.
	StoreCall(ctx context.Context, op string, took time.Duration, err error)

	// PendingSaves is called with the number of writes that wait to be retried,
	// whenever it changes.
	PendingSaves(n int)
}

func (c *Config) observe(tell func(Observer)) {
	if c.Observer == nil {
		return
	}
	defer func() {
		if p := recover(); p != nil {
			c.logger().LogAttrs(context.Background(), slog.LevelError, "idempotency: the observer panicked", slog.Any("panic", p))
		}
	}()
	tell(c.Observer)
}

func (g *Guard) observePending(n int64) {
	g.cfg.observe(func(o Observer) { o.PendingSaves(int(n)) })
}
