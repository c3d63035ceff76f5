// Package resumed tells the proxy about the resumable call that it is running in.
package resumed

import "context"

// A Call is one use of a key, over all its attempts.
type Call struct {
	Key   string // the same in each attempt, and another once the key has expired
	Again bool   // an earlier attempt may have had an effect
}

// ContextKey is that of the Call in the context of resumable work.
type ContextKey struct{}

// From returns the nearest guarded call, if that is resumable.
func From(ctx context.Context) (Call, bool) {
	c, ok := ctx.Value(ContextKey{}).(Call)
	return c, ok
}
