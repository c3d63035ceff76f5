package idempotency

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/idempotency/idempotency/internal/bufpool"
)

// A visit is one call's way through the state machine. This file has what it
// writes and how it words its refusals.
type visit struct {
	g     *Guard
	call  Call
	id    ID
	owner Owner
	self  identity

	replaces Owner // the attempt that this one took the key over from, if any

	ttl, unknownTTL, wait, timeout time.Duration

	arrived   time.Time
	claimSent time.Time // before the store saw the claim, so times counted from it run out first
	reported  bool
	doubtful  bool            // a claim that no attempt uses may be in the store, or on its way
	buf       *bufpool.Buffer // holds the data of the write in hand
}

// open starts a visit whose g and call are set.
func (v *visit) open() {
	cfg, call := &v.g.cfg, &v.call
	v.arrived, v.buf = time.Now(), bufpool.Get()
	v.owner = newOwner(v.arrived)
	v.ttl, v.wait, v.timeout = cmp.Or(call.TTL, cfg.TTL), cmp.Or(call.Wait, cfg.Wait), cmp.Or(call.Timeout, cfg.Timeout)
	v.unknownTTL = max(cmp.Or(call.UnknownTTL, cfg.UnknownTTL), v.ttl)
	if call.Key != "" {
		v.moveTo(RecordID(call.Scope, call.Key))
	}
}

func (v *visit) close() { v.buf.Free() }

// withdraw takes back a claim that is in doubt. It ends the visit's use of its token.
func (v *visit) withdraw() {
	if v.doubtful {
		v.g.backlog.add(withdrawal(v.id, v.owner, v.g.cfg.Lease+v.unknownTTL))
	}
}

func (v *visit) moveTo(id ID) {
	v.id = id
	v.self = identity{endpoint: [16]byte(v.call.Endpoint[:]), params: v.call.Params}
	if v.call.Caller != (Digest{}) {
		v.self.caller = callerID(id, &v.call.Caller)
	}
}

func (v *visit) waitLeft() time.Duration { return v.wait - time.Since(v.arrived) }

// unfinished is the record that stands while this visit's attempt runs.
func (v *visit) unfinished() record {
	rec := record{
		front: v.call.Front, identity: v.self, time: v.claimSent,
		ttl: v.ttl, horizon: v.timeout + v.g.cfg.Settle,
		method: v.call.method, operation: v.call.Operation,
	}
	if v.call.Transactional {
		rec.flags = flagTransactional
	}
	return rec
}

// claim returns the write that claims the key, to be sent at once.
func (v *visit) claim() Write {
	if v.claimSent.IsZero() {
		v.claimSent = v.arrived
	} else {
		v.claimSent = time.Now()
	}
	rec := v.unfinished()
	v.buf.B = rec.appendTo(v.buf.B[:0])
	lease := v.g.cfg.Lease
	return Write{ID: v.id, Owner: v.owner, Data: v.buf.B, Lease: lease, TTL: lease + v.unknownTTL}
}

// result returns the write that saves res, and the outcome that goes with it.
func (v *visit) result(owner Owner, res Result, verdict Verdict) (Write, Outcome) {
	rec := doneRecord(v.call.Front, v.self, res)
	v.buf.B = rec.appendTo(v.buf.B[:0])
	res.Effect = EffectDone
	return Write{ID: v.id, Owner: owner, Data: v.buf.B, TTL: v.ttl},
		Outcome{Result: res, Verdict: verdict, DoneAt: rec.time}
}

func (v *visit) replay(rec *record) (Outcome, *Error) {
	if rec.has(flagNotKept) {
		return Outcome{}, refusef(ErrResponseNotKept, v.id, "The request ran and was answered with status %d, "+
			"but the response was too large to keep or took over the connection. Do not send it again.", rec.status)
	}
	res := Result{Status: rec.status, Body: rec.body, Meta: rec.meta, Effect: EffectDone}
	return Outcome{Result: res, Verdict: VerdictReplayed, DoneAt: rec.time}, nil
}

// mismatch refuses a call that is not a retry of the one that made rec. The
// caller is compared first, so that a stranger learns nothing of the request.
func (v *visit) mismatch(rec *record) *Error {
	advice := "A different request needs a key of its own."
	if v.call.derived {
		advice = "The key is derived from the request, so another key in a header changes nothing."
	}
	switch {
	case rec.caller != v.self.caller:
		return refusef(ErrCallerMismatch, v.id, "This key was first used with other credentials, and that "+
			"request may have run. If it was yours, send the first credentials or check its outcome; do not take a new key.")
	case rec.front != v.call.Front || rec.endpoint != v.self.endpoint:
		return refusef(ErrRequestMismatch, v.id, "This key was first used for a different endpoint, "+
			"so this request did not run. %s", advice)
	case rec.params != v.self.params:
		return refusef(ErrRequestMismatch, v.id, "This key was first used with a different body or parameters, "+
			"so this request did not run. To get the first result, repeat the first request exactly. %s", advice)
	}
	return nil
}

func (v *visit) rememberRedirect(ctx context.Context, res Result) {
	if res.NotKept {
		return
	}
	w, _ := v.result(v.owner, res, VerdictNoEffect)
	w.ID = redirectID(v.id, &v.self)
	w.TTL += v.timeout // the key's TTL starts only when the work behind the redirect has ended
	_ = v.g.write(ctx, job{kind: jobSave, Write: w})
}

// redirectOr replays the redirect that this very call was once given, if any.
func (v *visit) redirectOr(ctx context.Context, mismatch *Error) (Outcome, *Error) {
	held, err := v.g.store.get(ctx, redirectID(v.id, &v.self))
	if errors.Is(err, ErrNotFound) {
		return Outcome{}, mismatch
	}
	var rec record
	if err == nil {
		rec, err = decodeRecord(held)
	}
	if err != nil {
		// A 4xx would tell the client to take a new key, which may be wrong.
		return Outcome{}, v.storeFailed(err)
	}
	return v.replay(&rec)
}

// awaitsRedirect reports whether the request that made rec was redirected before.
// It is then about to free the key, perhaps for this very call.
func (v *visit) awaitsRedirect(ctx context.Context, rec *record) bool {
	_, err := v.g.store.get(ctx, redirectID(v.id, &rec.identity))
	return !errors.Is(err, ErrNotFound)
}

func (v *visit) claimFailed(err error) *Error {
	if !errors.Is(err, ErrStoreFull) && !errors.Is(err, ErrRecordUnreadable) {
		v.doubtful = true
	}
	return v.storeFailed(err)
}

func (v *visit) storeFailed(err error) *Error {
	switch {
	case errors.Is(err, ErrRecordUnreadable):
		return unreadable(v.id, err)
	case errors.Is(err, ErrStoreFull):
		return refusef(ErrStoreUnavailable, v.id,
			"The idempotency store is full, so this request did not run. Send it again later, with the same key.").because(err)
	}
	return refusef(ErrStoreUnavailable, v.id,
		"The idempotency store is unavailable, so this request did not run. Send it again, with the same key.").because(err)
}

func unreadable(id ID, err error) *Error {
	return refusef(ErrRecordUnreadable, id, "The record for this key is damaged or was written by a newer version. "+
		"The request may have run before. Do not take a new key; give the record's id to the operator.").because(err)
}

func (v *visit) inProgress() *Error {
	return refusef(ErrInProgress, v.id,
		"An earlier request with this key is still running. Send the same request again, with the same key.")
}

// unknown reports an unknown outcome. If a failed look-up is why, a retry can help.
func (v *visit) unknown(lookupErr error) *Error {
	const lead = "An earlier attempt with this key ended without a result, and may have taken effect. "
	if lookupErr == nil {
		return NewError(ErrOutcomeUnknown, v.id, lead+
			"Do not repeat it under a new key: check whether it happened, or give the record's id to the operator.")
	}
	e := NewError(ErrOutcomeUnknown, v.id, lead+
		"The check for its effect failed. Send the same request again, with the same key.").because(lookupErr)
	e.RetryAfter = time.Second
	return e
}
