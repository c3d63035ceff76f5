package backend

import (
	"time"

	"github.com/idempotency/idempotency"
)

// Unsettled keeps the wrapper from hiding that the next observer has gauges.
func (w watcher) Unsettled(count int, oldest time.Duration) {
	if next, ok := w.Observer.(idempotency.WatchObserver); ok {
		next.Unsettled(count, oldest)
	}
}
