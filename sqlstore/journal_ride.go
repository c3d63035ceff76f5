package sqlstore

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// rideBreak is how long writes go without entries after one that had an entry has
// failed, so that a journal that is broken or locked does not hold up each of them.
const rideBreak = time.Second

// A rider is an entry that waits in a context for the commit of its record.
type rider struct {
	*entry
	taken, written atomic.Bool
}

type riderKey struct{ journal *journal }

// Attach offers e to the first Claim or Finish of e's record that the journal's own
// store is given with the returned context. If that call writes, e is in the same
// commit. The function ends the offer, and reports whether e is durably written:
// if not, the caller appends it.
func (j *journal) Attach(ctx context.Context, e idempotency.Entry) (context.Context, func() bool) {
	it, err := newEntry(e)
	if until := j.noRidesUntil.Load(); err != nil || until != nil && time.Now().Before(*until) {
		return ctx, func() bool { return false }
	}
	r := &rider{entry: it}
	return context.WithValue(ctx, riderKey{j}, r), func() bool {
		r.taken.Store(true)
		return r.written.Load()
	}
}

// takeRider returns the entry that ctx offers to this write, or nil.
func (j *journal) takeRider(ctx context.Context, k kind, id idempotency.ID) *rider {
	if k != kindClaim && k != kindFinish {
		return nil
	}
	r, ok := ctx.Value(riderKey{j}).(*rider)
	if !ok || r.id != id || r.taken.Swap(true) {
		return nil
	}
	return r
}

// send puts o through a batch, together with the entry that ctx offers. A write
// that the database refuses with its entry is sent again alone.
func (r *records) send(ctx context.Context, o *op) error {
	rider := r.journal.takeRider(ctx, o.kind, o.ID)
	if rider == nil {
		return r.ops.do(ctx, o, len(o.Data))
	}
	o.entry = rider.entry
	err := r.ops.do(ctx, o, len(o.Data)+rider.size())
	if err == nil {
		rider.written.Store(o.wrote)
		if o.isRepeat() { // the copy that wrote had the entry
			r.journal.doubts.add(rider.entry)
		}
		return nil
	}
	if !o.neverSent() {
		r.journal.doubts.add(rider.entry)
	}
	r.journal.noRidesUntil.Store(new(time.Now().Add(rideBreak)))
	if o.abandoned || ctx.Err() != nil || !r.ops.undone(err) {
		return err
	}
	o.entry = nil
	return r.ops.do(ctx, o, len(o.Data))
}
