package idempotency

import (
	"context"
	"errors"
	"time"
)

// What the guard must remember apart from a key's own record is kept in ordinary
// records, under ids of their own. The ids are a stored format.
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
	return found && (rec.lost || rec.front == a.call.Front && rec.endpoint == a.self.endpoint), err
}

// ---- Withdrawn, and gave up

// A note is what an owner has to say of its claim, where no late write can undo it.
type note string

const (
	noNote        note = ""
	noteWithdrawn note = "withdrawn"
	noteGaveUp    note = "gave up"

	// These are only read, and only beside a result of format 1 or 2.
	noteReceipt note = "receipt" // the result was delivered
	noteRuling  note = "ruling"  // under the same owner: the result that replaces a saved failure
)

func (n note) id(id ID, owner Owner) ID { return hashID(string(n), string(id[:]), string(owner[:])) }

// write returns the write that leaves the note for a claim that lasts claimTTL.
func (n note) write(id ID, owner Owner, claimTTL time.Duration) Write {
	rec := doneRecord(string(n), identity{}, Result{}, 0)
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
	return hashID("redirect", string(id[:]), string(who.endpoint[:])+string(who.params[:])+string(who.caller.Sum[:]))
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
func (a *attempt) redirectOr(ctx context.Context, inTheWay *record, mismatch *Error) answer {
	who := a.self
	if inTheWay.caller.former {
		who.caller.Sum = a.call.formerCaller(a.id) // the redirect is as old as the record that it led to
	}
	switch rec, found, err := a.g.sideRecord(ctx, redirectID(a.id, &who)); {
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

// ---- Reading them

// applyRuling puts in f, a saved failure of format 1 or 2, the result that was found in its place, if any.
func (g *Guard) applyRuling(ctx context.Context, f *foundRecord) error {
	ruling, err := g.store.get(ctx, noteRuling.id(f.ID, f.Owner))
	if errors.Is(err, ErrNotFound) || err == nil && ruling.Owner != f.Owner {
		return nil
	}
	if err == nil {
		f.plain = g.cfg.Keyring.opened(ruling.ID, ruling.Data)
		f.record, err = decodeRecord(f.plain, ruling.Done)
	}
	return err
}

func (g *Guard) sideRecord(ctx context.Context, id ID) (rec record, found bool, err error) {
	held, err := g.store.get(ctx, id)
	if errors.Is(err, ErrNotFound) {
		return record{}, false, nil
	}
	if err == nil {
		rec, err = decodeRecord(g.cfg.Keyring.opened(id, held.Data), held.Done)
	}
	return rec, err == nil, err
}
