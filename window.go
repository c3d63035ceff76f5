package idempotency

import (
	"time"

	"github.com/idempotency/idempotency/internal/settings"
)

// A window is the time in which one use of a key may be resumed. Each attempt
// copies it into its own record.
type window struct {
	use     Owner         // random; the ids of the steps follow from it
	opened  time.Time     // by the opener's clock
	elapsed time.Duration // by the store's, from the opening to this record's claim
	length  time.Duration
	life    time.Duration // from the opening until the steps' records may expire
	timeout time.Duration // of the attempt that wrote it

	// keysFromUse is set in a window that was opened before format 3. Its steps' downstream keys
	// follow from their ids, and a provider may have seen those.
	keysFromUse bool
}

func (a *attempt) newWindow() *window {
	return &window{
		use: newOwner(a.claimSent), opened: a.claimSent, length: a.call.Resume, timeout: a.timeout,
		life: min(a.call.Resume+a.timeout+a.unknownTTL, settings.DurationLimit),
	}
}

// age is how long the window has been open, for a record of the given age. A store
// that loses a record forgets its age, and a clock may be behind: the longer counts.
func (w *window) age(recordAge time.Duration) time.Duration {
	return max(w.elapsed+recordAge, time.Since(w.opened))
}

// admits reports whether an attempt like the last, begun now, would end inside the window.
func (w *window) admits(recordAge time.Duration) bool { return w.age(recordAge)+w.timeout <= w.length }

// continued returns the window of an attempt that takes a record over, or nil if
// it would end outside that or outside today's setting.
func (w window) continued(recordAge, resume, timeout time.Duration) *window {
	w.elapsed, w.timeout = w.age(recordAge), timeout
	if w.elapsed+timeout > min(w.length, resume) {
		return nil
	}
	return &w
}

// reopened returns a window that opens now, or nil if the steps would not outlast an attempt in it.
func (w window) reopened(recordAge, settle time.Duration) *window {
	w.life -= w.age(recordAge)
	w.opened, w.elapsed, w.length = time.Now(), 0, min(w.length, w.life-settle)
	if !w.admits(0) {
		return nil
	}
	return &w
}
