package redisconn

import (
	"context"
	"errors"

	"github.com/redis/go-redis/v9"
)

// obeysDeadlines reports whether a call of the client returns at its context's
// deadline: it sets that on its sockets, and runs no code of the user's while it connects.
func obeysDeadlines(client redis.UniversalClient) bool {
	single, ok := client.(*redis.Client)
	if !ok {
		return false
	}
	o := single.Options()
	return o.ContextTimeoutEnabled && o.ReadTimeout >= 0 && o.WriteTimeout >= 0 && o.OnConnect == nil && o.Limiter == nil &&
		o.CredentialsProvider == nil && o.CredentialsProviderContext == nil && o.StreamingCredentialsProvider == nil
}

// doDirectly sends a command on the caller's goroutine, and reports whether it did. With
// nothing to share a pipeline with, the way to a worker and back is only a delay. It is
// for the guard's calls, which end only at their deadline.
func (c *Conn) doDirectly(ctx context.Context, cmd *redis.Cmd) bool {
	if !c.direct || c.calls.Load() > 1 || !c.cfg.EndsOnlyAtDeadline(ctx) {
		return false
	}
	if err := c.client.Process(ctx, cmd); err == nil || errors.Is(err, redis.Nil) {
		c.cfg.Answered()
	}
	return true
}
