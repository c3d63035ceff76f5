package timing

import (
	"context"
	"sync/atomic"
	"time"
)

// Deadlines bounds calls to the store and the journal. Calls that begin at about
// the same time share one timer, which a fast store would else spend a tenth of
// its time setting and stopping. So a call has 95 to 100% of the timeout.
type Deadlines struct {
	Timeout time.Duration
	current atomic.Pointer[sharedDeadline]
}

type sharedDeadline struct {
	context.Context
	made time.Time
	_    context.CancelFunc // never called: the deadline frees the context
}

// Bound returns a context with the values of ctx, which ends only at its deadline.
func (d *Deadlines) Bound(ctx context.Context) context.Context {
	shared := d.current.Load()
	if shared == nil || time.Since(shared.made) > d.Timeout/20 {
		now := time.Now()
		timed, cancel := context.WithDeadline(context.Background(), now.Add(d.Timeout))
		shared = &sharedDeadline{timed, now, cancel}
		d.current.Store(shared)
	}
	return &boundContext{shared.Context, ctx}
}

// IsBound reports whether ctx came from Bound, and so cannot be canceled early.
func IsBound(ctx context.Context) bool {
	_, ok := ctx.(*boundContext)
	return ok
}

type boundContext struct {
	context.Context
	values context.Context
}

func (c *boundContext) Value(key any) any {
	// The deadline's own come first, so that package context finds it and not the caller's.
	if v := c.Context.Value(key); v != nil {
		return v
	}
	return c.values.Value(key)
}
