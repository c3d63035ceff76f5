package idempotency

import (
	"context"
	"encoding/binary"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/storage/recall"
)

// A writeMemory is what a guard remembers of its writes to a [LossyStore]. A nil one remembers nothing.
type writeMemory struct {
	*recall.Memory
	joined   *recall.Memory // see noteJoining
	restores atomic.Uint64  // how many have begun
}

// restoringKey marks the context of the writes that put marks back. They say nothing new, and are not remembered.
type restoringKey struct{}

func (m *writeMemory) restoresBegun() uint64 {
	if m == nil {
		return 0
	}
	return m.restores.Load()
}

// note remembers a write that the store has confirmed, given restoresBegun as it was sent. If a
// restore has begun since, the write may be lost and that restore not know of it. Then note
// reports false, and the write must be sent again.
func (m *writeMemory) note(ctx context.Context, w *Write, restores uint64) bool {
	if m == nil || ctx.Value(restoringKey{}) != nil {
		return true
	}
	now := time.Now()
	flags := flagsOf(w)
	e := recall.Entry{
		ID: w.ID, Owner: w.Owner, Written: now.UnixMilli(), Expires: now.Add(w.TTL).UnixMilli(),
		State: recall.Unknown, HasSteps: flags&(flagWindow|flagStep) == flagWindow,
	}
	if flags&flagResult != 0 {
		rec, _ := decodeRecord(w.Data, true) // it is our own
		switch was := m.Get(w.ID); {
		case rec.endsSteps() && was.State != recall.Free:
			e = was // its place was empty only because of a loss
		case !rec.isOwnFailure():
			e.State, e.Overrules = recall.Ran, was.Owner != w.Owner || was.State != recall.Unknown || rec.has(flagResolved)
		case was.State == recall.Ran, was.State != recall.Free && was.Owner != w.Owner:
			e = was // the first result stands, or an overtaken attempt has found the key empty after a loss
		default:
			e.State = recall.Failed
		}
	}
	m.Note(e)
	return m.restores.Load() == restores
}

// noteInDoubt remembers a step's result that may have been saved with no claim before it, as
// [stepRun.decide] does. Nobody sends it again, and yet another attempt may build on it.
func (m *writeMemory) noteInDoubt(ctx context.Context, w *Write) {
	if m == nil || ctx.Value(restoringKey{}) != nil || flagsOf(w)&flagStep == 0 || m.Get(w.ID).State != recall.Free {
		return
	}
	// Nothing builds on the mark after the last step, and a step that it would have met may stand in its place.
	if rec, err := decodeRecord(w.Data, true); err == nil && !rec.endsSteps() {
		now := time.Now()
		m.Note(recall.Entry{ID: w.ID, Owner: w.Owner, Written: now.UnixMilli(), Expires: now.Add(w.TTL).UnixMilli(), State: recall.Failed})
	}
}

// flagsOf reads no more of a record that this guard has made. To decode all of a claim would cost allocations.
func flagsOf(w *Write) recordFlags {
	bits, _ := binary.Uvarint(w.Data[1:])
	return recordFlags(bits)
}

// isOwnFailure reports whether r is a failure that its attempt saved, and not an operator.
func (r *record) isOwnFailure() bool { return r.has(flagResult) && r.failed() && !r.has(flagResolved) }

// entryOf returns what is remembered of owner's record, if that is done or not as done says.
func (m *writeMemory) entryOf(ctx context.Context, id ID, owner Owner, done bool) recall.Entry {
	if m != nil && ctx.Value(restoringKey{}) == nil {
		if e := m.Get(id); e.Owner == owner && (e.State != recall.Unknown) == done {
			return e
		}
	}
	return recall.Entry{}
}

// free notes that the record of a result of entryOf is deleted or freed.
func (m *writeMemory) free(was recall.Entry) {
	if was.State != recall.Free {
		m.Free(was, time.Now().UnixMilli())
	}
}
