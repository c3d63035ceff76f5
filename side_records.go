package idempotency

import (
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/receipt"
)

// A store has one kind of record and eight methods. What else the guard must
// remember is kept in ordinary records, most of them under ids of their own. The
// ids are a stored format.
//
//	Record     Under                     Says                               Lasts
//	nested     nestedID(id)              what a call did that the holder    as any record
//	                                     of id made, with the same key
//	withdrawn  noteWithdrawn.id(…)       that nothing ran under owner's     longer than the claim
//	                                     claim, whenever it arrives
//	gave up    noteGaveUp.id(…)          that owner's transaction may have  longer than the claim
//	                                     had effects all the same
//	redirect   redirectID(id, request)   where this request was sent, and   TTL + Timeout
//	                                     took its key along
//	ruling     rulingID(id, owner)       whether a failure that owner saves longer than that
//	                                     is replaced, or may be deleted     failure, or an hour
//	receipt    noteReceipt.id(…)         that owner's result has been sent  as the result
//	                                     to its caller
//	freed      id itself                 that an operator is freeing the    until it is released,
//	                                     key                                or an hour

// ---- Nested

func nestedID(id ID) ID { return hashID("nested", string(id[:]), "") }

// hasNestedRecord looks for the record that this call would have left if it had
// been made before from inside a call with the same key. That call's own record
// may be gone while the effect stands.
func (a *attempt) hasNestedRecord(ctx context.Context) (bool, error) {
	if a.call.outermost || a.isResuming() {
		return false, nil
	}
	rec, found, err := a.g.sideRecord(ctx, nestedID(a.id))
	return found && rec.front == a.call.Front && rec.endpoint == a.self.endpoint, err
}

// ---- Withdrawn, and gave up

// A note is what an owner has to say of its claim, where no late write can undo it.
type note string

const (
	noNote        note = ""
	noteWithdrawn note = "withdrawn"
	noteGaveUp    note = "gave up"
	noteReceipt   note = "receipt"
)

func (n note) id(id ID, owner Owner) ID { return hashID(string(n), string(id[:]), string(owner[:])) }

// write returns the write that leaves the note for a claim that lasts claimTTL.
func (n note) write(id ID, owner Owner, claimTTL time.Duration) Write {
	rec := doneRecord(string(n), identity{}, Result{})
	// The note must outlive a write that is applied after it.
	return Write{ID: n.id(id, owner), Owner: owner, Data: rec.appendTo(nil), TTL: claimTTL + time.Hour}
}

// findNote returns n if it has been left, and else noNote.
func (g *Guard) findNote(ctx context.Context, n note, id ID, owner Owner) (note, error) {
	if _, found, err := g.sideRecord(ctx, n.id(id, owner)); !found {
		return noNote, err
	}
	return n, nil
}

// withdrawal returns the write that frees the key, also if the claim arrives only later.
func (a *attempt) withdrawal() lastWrite {
	return lastWrite{kind: writeWithdrawal, Write: Write{ID: a.id, Owner: a.owner, TTL: a.g.cfg.Lease + a.unknownTTL}}
}

// withdraw releases a claim. A release cannot remove one that has not arrived, so
// it first leaves a note for whoever meets that claim.
func (g *Guard) withdraw(ctx context.Context, w Write) error {
	noted := g.store.finish(ctx, noteWithdrawn.write(w.ID, w.Owner, w.TTL))
	if noted != nil && !errors.Is(noted, ErrStoreFull) {
		return noted
	}
	return errors.Join(noted, g.store.release(ctx, w.ID, w.Owner))
}

// ---- Redirect

func redirectID(id ID, who *identity) ID {
	return hashID("redirect", string(id[:]), string(who.endpoint[:])+string(who.params[:])+string(who.caller[:]))
}

// rememberRedirect saves a result without effect, if it is a redirect.
func (a *attempt) rememberRedirect(ctx context.Context, res Result) {
	if !res.Redirect || res.NotKept {
		return
	}
	w, _ := a.resultWrite(a.owner, res, VerdictNoEffect)
	w.ID = redirectID(a.id, &a.self)
	w.TTL += a.timeout // the key's TTL starts only when the work behind the redirect has ended
	_ = a.g.write(ctx, lastWrite{kind: writeResult, Write: w})
}

// redirectOr replays the redirect that this very call was once given, if any.
func (a *attempt) redirectOr(ctx context.Context, mismatch *Error) answer {
	switch rec, found, err := a.g.sideRecord(ctx, redirectID(a.id, &a.self)); {
	case err != nil:
		// A 4xx would tell the client to take a new key, which may be wrong.
		return a.storeFailed(err)
	case found:
		return a.replay(&rec)
	}
	return refusedWith(mismatch)
}

// wasRedirected reports whether a request under this key may have been redirected before.
func (a *attempt) wasRedirected(ctx context.Context, who *identity) bool {
	_, found, err := a.g.sideRecord(ctx, redirectID(a.id, who))
	return found || err != nil
}

// ---- Ruling
//
// A store cannot replace a result, and deletes one by its owner alone, whenever that
// call arrives. So "it happened" and "it did not happen" first compete to write the
// attempt's ruling. If the first wins, its result stands in for the attempt's
// failure, which is then never deleted.

func rulingID(id ID, owner Owner) ID { return hashID("ruling", string(id[:]), string(owner[:])) }

// ruleHappened comes before w, which saves a result that finder has found for a lost
// or failed attempt. If that attempt's key has been freed, a copy of the deletion may
// be on its way, so w is changed to be the finder's own.
func (g *Guard) ruleHappened(ctx context.Context, w *Write, finder Owner, keep time.Duration) error {
	err := g.store.finish(ctx, Write{ID: rulingID(w.ID, w.Owner), Owner: w.Owner, Data: w.Data, TTL: keep})
	if !errors.Is(err, ErrNotOwner) {
		return err
	}
	freed := w.Owner
	w.Owner = finder
	// If these fail, the save is refused or gets through, and its caller hears which.
	_, _ = g.store.release(ctx, w.ID, freed), g.store.forget(ctx, w.ID, freed)
	return nil
}

// forgetFailure frees the key of a saved failure, unless it is ruled to have happened.
func (g *Guard) forgetFailure(ctx context.Context, id ID, owner Owner) error {
	// All who rule this way share a token, so that one can finish what another began.
	token, rec := owner, doneRecord("ruling", identity{}, Result{})
	token[0] ^= 0xff
	if err := g.store.finish(ctx, Write{ID: rulingID(id, owner), Owner: token, Data: rec.appendTo(nil), TTL: time.Hour}); err != nil {
		return err
	}
	return g.store.forget(ctx, id, owner)
}

// overrule puts in f, a saved failure, the result that stands in for it, if any.
func (g *Guard) overrule(ctx context.Context, f *foundRecord) error {
	ruling, err := g.store.get(ctx, rulingID(f.ID, f.Owner))
	if errors.Is(err, ErrNotFound) || err == nil && ruling.Owner != f.Owner {
		return nil
	}
	if err == nil {
		f.Data = ruling.Data
		f.record, err = decodeRecord(ruling)
	}
	return err
}

// ---- Receipt

func init() {
	receipt.Of = func(g receipt.Guard) receipt.Book { return receipts{g.(*Guard)} }
}

type receipts struct{ g *Guard }

// with calls f with the owner of a result, unless that is gone.
func (b receipts) with(ctx context.Context, r receipt.Result, f func(Owner) error) error {
	found, err := b.g.find(ctx, r.ID)
	if err == nil && found.Done && found.time.UnixMilli() == r.SavedMillis {
		err = f(found.Owner)
	}
	if errors.Is(err, ErrNotFound) || errors.Is(err, ErrNotOwner) {
		return nil
	}
	return err
}

func (b receipts) Give(ctx context.Context, r receipt.Result, keep time.Duration) error {
	return b.with(ctx, r, func(o Owner) error { return b.g.store.finish(ctx, noteReceipt.write(r.ID, o, keep)) })
}

func (b receipts) TakeBack(ctx context.Context, r receipt.Result) error {
	return b.with(ctx, r, func(o Owner) error { return b.g.store.forget(ctx, noteReceipt.id(r.ID, o), o) })
}

func (b receipts) Has(ctx context.Context, r receipt.Result) (has bool, err error) {
	err = b.with(ctx, r, func(o Owner) (err error) {
		_, has, err = b.g.sideRecord(ctx, noteReceipt.id(r.ID, o))
		return err
	})
	return has, err
}

func (b receipts) Drop(ctx context.Context, r receipt.Result) error {
	return b.with(ctx, r, func(o Owner) error { return b.g.store.forget(ctx, r.ID, o) })
}

// ---- Freed

// free frees the key of an unknown outcome, for an operator whose token is given.
// It takes the record over before it releases it, since only a take-over checks
// that the holder has not renewed its lease meanwhile. The mark in between says
// "nothing happened", so the key is free even if the release fails.
func (g *Guard) free(ctx context.Context, lost *foundRecord, operator Owner) error {
	mark := lost.record
	mark.flags, mark.window = flagTransactional|flagResolved, nil
	w := Write{ID: lost.ID, Owner: operator, Data: mark.appendTo(nil), TTL: time.Hour}
	if err := g.store.takeOver(ctx, lost.Owner, w); err != nil {
		return err
	}
	_ = g.store.release(ctx, w.ID, w.Owner)
	return nil
}

// reopen is free for a resumable call. Its steps stand, so it gets a new window instead.
func (g *Guard) reopen(ctx context.Context, lost *foundRecord, w *window, operator Owner) error {
	rec := lost.record
	rec.flags, rec.window, rec.time = flagGaveUp|flagReopened, w, w.opened
	return g.store.takeOver(ctx, lost.Owner, Write{ID: lost.ID, Owner: operator, Data: rec.appendTo(nil), TTL: w.life})
}

func (r *record) isFreedMark() bool { return r.has(flagResolved) && !r.has(flagResult) }

// ---- Getting past them

func (g *Guard) sideRecord(ctx context.Context, id ID) (rec record, found bool, err error) {
	held, err := g.store.get(ctx, id)
	if errors.Is(err, ErrNotFound) {
		return record{}, false, nil
	}
	if err == nil {
		rec, err = decodeRecord(held)
	}
	return rec, err == nil, err
}

// clearVoid removes a record if it stands for nothing, and reports whether it did.
func (g *Guard) clearVoid(ctx context.Context, held Record) (bool, error) {
	switch f, err := g.examine(ctx, held, true); {
	case errors.Is(err, ErrRecordUnreadable):
		return false, nil
	case err != nil || f.state != stateVoid:
		return false, err
	}
	err := g.store.release(ctx, held.ID, held.Owner)
	return err == nil, err
}

// save finishes w.Owner's record. A result outweighs a record that stands for
// nothing, and so an operator's word that there is no result.
func (g *Guard) save(ctx context.Context, w Write) error {
	if err := g.store.finish(ctx, w); !errors.Is(err, ErrNotOwner) {
		return err
	}
	held, err := g.store.get(ctx, w.ID)
	if err == nil {
		_, err = g.clearVoid(ctx, held)
	}
	if err != nil && !errors.Is(err, ErrNotFound) {
		return err
	}
	return g.store.finish(ctx, w)
}

// claimAgain puts back the record of an attempt that has lost it, unless another has the key.
func (g *Guard) claimAgain(ctx context.Context, w Write) (Record, bool, error) {
	held, claimed, err := g.store.claim(ctx, w, nil)
	if claimed || err != nil {
		return held, claimed, err
	}
	if cleared, err := g.clearVoid(ctx, held); !cleared {
		return held, false, err
	}
	return g.store.claim(ctx, w, nil)
}
