package sqlstore

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// attachPause is how long writes go without entries after one that had an entry has
// failed, so that a journal that is broken or locked does not hold up each of them.
const attachPause = time.Second

var _ idempotency.StoreJournal = (*journal)(nil)

// An attachment is an entry that waits in a context for the commit of its record.
type attachment struct {
	*entry
	taken, written atomic.Bool
}

type attachmentKey struct{ journal *journal }

// Attach implements [idempotency.StoreJournal]. It offers e to the first Claim or Finish
// of e's record that the journal's own store is given with the returned context. If that
// call writes, e is in the same commit. The function ends the offer, and reports whether
// e is durably written: if not, the caller appends it.
func (j *journal) Attach(ctx context.Context, e idempotency.Entry) (context.Context, func() bool) {
	it, err := newEntry(e)
	if until := j.attachPausedUntil.Load(); err != nil || until != nil && time.Now().Before(*until) {
		return ctx, func() bool { return false }
	}
	a := &attachment{entry: it}
	return context.WithValue(ctx, attachmentKey{j}, a), func() bool {
		a.taken.Store(true)
		return a.written.Load()
	}
}

// takeAttachment returns the entry that ctx offers to this write, or nil.
func (j *journal) takeAttachment(ctx context.Context, k kind, id idempotency.ID) *attachment {
	if k != kindClaim && k != kindFinish {
		return nil
	}
	a, ok := ctx.Value(attachmentKey{j}).(*attachment)
	if !ok || a.id != id || a.taken.Swap(true) {
		return nil
	}
	return a
}

// send puts o through a batch, together with the entry that ctx offers. A write
// that the database refuses with its entry is sent again alone.
func (r *records) send(ctx context.Context, o *op) error {
	attached := r.journal.takeAttachment(ctx, o.kind, o.ID)
	if attached == nil {
		return r.ops.do(ctx, o, len(o.Data))
	}
	o.entry = attached.entry
	err := r.ops.do(ctx, o, len(o.Data)+attached.size())
	if err == nil {
		attached.written.Store(o.wrote)
		if o.isRepeat() { // the copy that wrote had the entry
			r.journal.unconfirmed.add(attached.entry)
		}
		return nil
	}
	if !o.neverSent() {
		r.journal.unconfirmed.add(attached.entry)
	}
	r.journal.attachPausedUntil.Store(new(time.Now().Add(attachPause)))
	if o.abandoned || ctx.Err() != nil || !r.ops.undone(err) {
		return err
	}
	o.entry = nil
	return r.ops.do(ctx, o, len(o.Data))
}
