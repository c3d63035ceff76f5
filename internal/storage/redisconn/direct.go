package redisconn

import (
	"context"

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

// isDirect reports whether a call goes out on the caller's goroutine. With nothing to
// share a pipeline with, the way to a worker and back is only a delay. It is for the
// guard's calls, which end only at their deadline.
func (c *Conn) isDirect(ctx context.Context) bool {
	return c.direct && c.calls.Load() == 1 && c.cfg.EndsOnlyAtDeadline(ctx)
}
