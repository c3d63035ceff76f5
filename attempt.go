package idempotency

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/httpio/bufpool"
	"github.com/idempotency/idempotency/internal/settings"
)

// An attempt is one call of [Guard.Run]. idempotency.go decides what becomes of
// it; this file has what it writes to the store, and the words of its answers.
type attempt struct {
	g     *Guard
	call  Call
	id    ID
	owner Owner
	self  identity

	ttl, unknownTTL, wait, timeout, settle time.Duration
	resultTTL                              time.Duration // ttl, or more for a result that was found

	arrived      time.Time
	claimSent    time.Time // before the store saw the claim, so times counted from it run out first
	claimInDoubt bool      // a copy of a claim or take-over may be in the store, or on its way
	holder       *holder   // set once the store has granted the claim
	replaces     Owner     // the attempt that this one took the key over from, if any
	cameFrom     ID        // see moveTo
	started      bool      // the work has been called

	window  *window // if the call is resumable
	resumes Owner   // the attempt whose work this one continues, if any

	scopeHash                    string
	startJournaled, endJournaled bool // the entry is written

	attached *Entry // the end entry that was sent with the result

	buf    *bufpool.Buffer // holds the data of the write in hand
	checks *bufpool.Buffer // holds those of self.caller
}

// open starts an attempt whose g and call are set.
func (a *attempt) open() {
	cfg, call := &a.g.cfg, &a.call
	a.arrived, a.buf, a.checks = time.Now(), bufpool.Get(), bufpool.Get()
	a.owner = newOwner(a.arrived)
	a.ttl, a.wait, a.timeout = cmp.Or(call.TTL, cfg.TTL), cmp.Or(call.Wait, cfg.Wait), cmp.Or(call.Timeout, cfg.Timeout)
	a.settle, a.resultTTL = cmp.Or(call.Settle, cfg.Settle), a.ttl
	a.unknownTTL = max(cmp.Or(call.UnknownTTL, cfg.UnknownTTL), a.ttl)
	if call.step != nil {
		a.setID(call.step.id)
	} else if call.Key != "" {
		a.setID(RecordID(call.Scope, call.Key))
	}
}

func (a *attempt) close() {
	a.buf.Free()
	a.checks.Free()
}

func (a *attempt) setID(id ID) {
	a.id = id
	a.self = identity{endpoint: [16]byte(a.call.Endpoint[:]), params: a.call.Params, caller: a.call.bindingOf(id, a.checks.B, true)}
}

func (a *attempt) waitLeft() time.Duration { return a.wait - time.Since(a.arrived) }

// unfinished is the record that stands while this attempt runs.
func (a *attempt) unfinished() record {
	rec := record{
		front: a.call.Front, identity: a.self, time: a.claimSent,
		ttl: a.findingTTL(), horizon: a.timeout + a.settle,
		method: a.call.method, operation: a.call.Operation,
		window: a.window, step: a.stepRef(), work: a.call.work(),
	}
	if a.call.Transactional {
		rec.flags = flagTransactional
	}
	return rec
}

// findingTTL is how long a result lasts that is found for this attempt. Its caller has seen only a
// failure or no answer, and may be back much later, so settling must not free the key sooner than
// leaving it unknown would. But a TTL that the user chose is their word on when a request is new.
func (a *attempt) findingTTL() time.Duration {
	if a.ttl == settings.TTL {
		return a.unknownTTL
	}
	return a.ttl
}

func (a *attempt) stepRef() *stepRef {
	if a.call.step == nil {
		return nil
	}
	return &a.call.step.stepRef
}

// claimWrite returns the write that claims the key, to be sent at once.
func (a *attempt) claimWrite() Write {
	if a.claimSent.IsZero() {
		a.claimSent = a.arrived
	} else {
		a.claimSent = time.Now()
	}
	if a.call.Resume > 0 && !a.isResuming() {
		a.window = a.newWindow()
	}
	rec := a.unfinished()
	a.buf.B = rec.appendTo(a.buf.B[:0])
	lease := a.g.cfg.Lease
	return Write{ID: a.id, Owner: a.owner, Data: a.buf.B, Lease: lease, TTL: lease + a.unknownTTL}
}

// resultWrite returns the write that saves res, and the answer that goes with it.
func (a *attempt) resultWrite(owner Owner, res Result, verdict Verdict) (Write, answer) {
	if a.window != nil && (a.isResuming() || a.holder.steps.exist()) {
		return a.resultWriteAfter(a.window, owner, res, verdict)
	}
	return a.resultWriteAfter(nil, owner, res, verdict)
}

// resultWriteAfter is resultWrite with the window, if any, of the steps or the earlier attempts behind res.
func (a *attempt) resultWriteAfter(behind *window, owner Owner, res Result, verdict Verdict) (Write, answer) {
	rec := doneRecord(a.call.Front, a.self, res, a.resultTTL)
	rec.window, rec.step = behind, a.stepRef()
	if verdict == VerdictRan && rec.failed() { // it may have to be settled, like an unknown outcome
		rec.flags, rec.took = rec.flags|flagFailedWork, time.Since(a.claimSent)
		rec.horizon, rec.work = max(a.timeout-rec.took, 0)+a.settle, a.call.work()
	}
	a.buf.B = rec.appendTo(a.buf.B[:0])
	res.Effect = EffectDone
	return Write{ID: a.id, Owner: owner, Data: a.buf.B, TTL: a.resultTTL},
		answer{Outcome: Outcome{Result: res, Verdict: verdict, DoneAt: rec.time}}
}

// An answer is how an attempt ends. It always has a verdict.
type answer struct {
	Outcome
	refusal *Error // what the caller gets in place of a result, if not nil
}

func refusedWith(e *Error) answer { return answer{Outcome{Verdict: Verdict(e.Code)}, e} }

func (ans *answer) forCaller(id ID) (Outcome, error) {
	if ans.ID = id; ans.refusal != nil {
		return ans.Outcome, ans.refusal
	}
	return ans.Outcome, nil
}

// refuse answers with one of the reasons in errors.go. cause may be nil.
func (a *attempt) refuse(why error, detail string, cause error) answer {
	return refusedWith(NewError(why, a.id, detail).because(cause))
}

func (a *attempt) replay(rec *record) answer {
	if rec.lost {
		return a.refuse(ErrResponseNotKept, "A request with this key ran, but the store has lost its response, so this one did not run. "+
			"Do not repeat it under a new key: check what became of it.", nil)
	}
	if rec.has(flagNotKept) {
		return refusedWith(notKept(a.id, rec.status))
	}
	res := Result{Status: rec.status, Body: rec.body, Meta: rec.meta, Effect: EffectDone}
	return answer{Outcome: Outcome{Result: res, Verdict: VerdictReplayed, DoneAt: rec.time}}
}

func notKept(id ID, status int) *Error {
	return refusef(ErrResponseNotKept, id, "The request ran and was answered with status %d, "+
		"but its response could not be kept, as when it is too large or took over the connection. Do not send it again.", status)
}

// mismatch refuses a call that is not a retry of the one that made rec. The
// caller is compared first, so that a stranger learns nothing of the request.
func (a *attempt) mismatch(rec *record) *Error {
	sameEndpoint := rec.front == a.call.Front && rec.endpoint == a.self.endpoint
	// A retry can differ without its sender knowing, as when a token in the query has been refreshed.
	const ifRetry = "If this is a retry, do not take a new key, as the first request may have run: repeat it exactly, " +
		"any token in its URL included, or check its outcome. Only a different request needs a key of its own."
	var detail string
	switch {
	case rec.lost:
		return nil
	case !a.isCallerOf(rec):
		return a.callerMismatch(rec)
	case sameEndpoint && a.hasParamsOf(rec):
		return nil
	case !sameEndpoint && a.call.KeyDerived:
		detail = "This action was requested before at a different endpoint, and may have taken effect, so this request did not run."
	case a.call.KeyDerived:
		detail = "This action was requested before with different parameters, and may have taken effect, so this request did not run. " +
			"To get the first result, repeat the first request exactly."
	case !sameEndpoint:
		detail = "This key was first used for a different endpoint, so this request did not run. " + ifRetry
	default:
		detail = "This key was first used with a different body or parameters, or another value of a header that counts, so this request did not run. " + ifRetry
	}
	return NewError(ErrRequestMismatch, a.id, detail)
}

func (a *attempt) hasParamsOf(rec *record) bool {
	return rec.params == a.self.params || a.call.Former != nil && a.call.Former.Params != (Digest{}) && rec.params == a.call.Former.Params
}

func (a *attempt) claimFailed(err error) answer {
	if !errors.Is(err, ErrStoreFull) && !errors.Is(err, ErrRecordUnreadable) && !errors.Is(err, effect.ErrNotSent) {
		a.claimInDoubt = true
	}
	return a.storeFailed(err)
}

func (a *attempt) storeFailed(err error) answer {
	switch {
	case errors.Is(err, ErrRecordUnreadable):
		return refusedWith(unreadable(a.id, err))
	case errors.Is(err, ErrStoreFull):
		return a.refuse(ErrStoreUnavailable,
			"The idempotency store is full, so this request did not run. Send it again later, with the same key.", err)
	}
	return a.refuse(ErrStoreUnavailable,
		"The idempotency store is unavailable, so this request did not run. Send it again, with the same key.", err)
}

// rolledBack answers transactional work that is known to have left nothing.
func (a *attempt) rolledBack(err error) answer {
	if errors.Is(err, ErrNotOwner) {
		return a.refuse(ErrInProgress, "This attempt lost its key to a later one and was rolled back. "+
			"Send the same request again, with the same key, for the result.", nil)
	}
	return a.refuse(ErrStoreUnavailable,
		"The request's transaction did not commit, so it had no effect. Send it again, with the same key.", err)
}

func unreadable(id ID, err error) *Error {
	return refusef(ErrRecordUnreadable, id, "The record for this key is damaged, is sealed with a key that this server lacks, or was written by a newer version. "+
		"The request may have run before. Do not take a new key; give the record's id to the operator.").because(err)
}

func (a *attempt) inProgress() answer {
	return a.refuse(ErrInProgress,
		"An earlier request with this key is still running. Send the same request again, with the same key.", nil)
}

func interrupted(id ID) *Error {
	return NewError(ErrInterrupted, id, "The request stopped before its end, and a part of it may have taken effect. "+
		"Send it again, with the same key, and it will go on from there.")
}

func overtaken(id ID) *Error {
	return NewError(ErrInProgress, id, "This attempt lost its key to a later one. Send the same request again, with the same key, for the result.")
}

func notSaved(id ID, err error) *Error {
	if errors.Is(err, ErrNotOwner) {
		return overtaken(id)
	}
	return interrupted(id).because(err)
}

// unknown answers a retry of the lost attempt. If a failed look-up is why, another retry can help.
func (a *attempt) unknown(lost *foundRecord, lookupErr error) answer {
	advice := "Do not repeat it under a new key: check whether it happened, or give the record's id to the operator."
	if lookupErr != nil {
		advice = "The check for its effect failed. Send the same request again, with the same key."
	}
	ended, cause := "ended without a result, and may have taken effect. ", lookupErr
	switch {
	case lost.lost:
		ended = "is missing from the store, and may have taken effect. "
	case lost.status == 0:
	case lost.front == frontDo || lost.front == frontStep:
		// A function's error is for the program, which may send the detail on to a client.
		ended, cause = "failed, but may have taken effect. ", errors.Join(fmt.Errorf("its error was %q", lost.body), lookupErr)
	default:
		ended = fmt.Sprintf("failed with status %d%s, but may have taken effect. ", lost.status, quoted(lost.body))
	}
	ans := a.refuse(ErrOutcomeUnknown, "An earlier attempt with this key "+ended+advice, cause)
	if lookupErr != nil {
		ans.refusal.RetryAfter = time.Second
	}
	return ans
}

// quoted returns the start of a failure's body to put in a sentence, or nothing if that is no text.
func quoted(body []byte) string {
	text := strings.TrimSpace(strings.TrimRight(clip(string(body), maxFailureBytes), string(utf8.RuneError))) // it may be cut in a character
	if text == "" || strings.ContainsFunc(text, func(c rune) bool { return c == utf8.RuneError || unicode.IsControl(c) && !unicode.IsSpace(c) }) {
		return ""
	}
	return fmt.Sprintf(" (%q)", text)
}
