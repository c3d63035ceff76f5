package idempotency

import "sync/atomic"

// inFlight counts the calls that Shutdown waits for.
type inFlight struct {
	n      atomic.Int64
	closed atomic.Bool
}

// enter admits a call, unless the guard is closed and the call is not exempt.
// It counts before it looks, so that Shutdown cannot miss a call that got in.
func (f *inFlight) enter(exempt bool) bool {
	f.n.Add(1)
	if f.closed.Load() && !exempt {
		f.leave()
		return false
	}
	return true
}

func (f *inFlight) leave()       { f.n.Add(-1) }
func (f *inFlight) close()       { f.closed.Store(true) }
func (f *inFlight) count() int64 { return f.n.Load() }
