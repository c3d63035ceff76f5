package idemmcp

import (
	"context"
	"time"
)

// maxHold is how long a call that waits, on a duplicate or on the store, may hold
// up the ones behind it.
const maxHold = listTimeout + time.Second

// A place keeps a call's order among those of its connection. Calls are prepared
// side by side, but a server that takes one at a time must get them as they were sent.
type place struct {
	leave  context.CancelFunc // the call has been sent, or will not be
	passed chan struct{}      // this call and all before it have left
}

func placeAfter(earlier *place) *place {
	left, leave := context.WithCancel(context.Background())
	p := &place{leave, make(chan struct{})}
	go func() {
		defer close(p.passed)
		earlier.await(context.Background())
		select {
		case <-left.Done():
		case <-time.After(maxHold):
		}
	}()
	return p
}

// await returns once p, which may be nil, has passed.
func (p *place) await(ctx context.Context) {
	if p != nil {
		select {
		case <-p.passed:
		case <-ctx.Done():
		}
	}
}
