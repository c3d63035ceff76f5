package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"
)

// A Call is one attempt at a write, as a front describes it to [Guard.Run].
type Call struct {
	// Front names the code that makes the call and can read its result, such as
	// "http". It is required, and at most 32 bytes long. A record that another
	// front wrote is a mismatch.
	Front string

	// Scope says who the caller is, and Key which of the caller's writes this is.
	// Together they make the record's id. Key is required.
	//
	// Give a call inside other guarded work a key of its own. One such call may share
	// the outer key, if it has the work's context and another Front or Endpoint. It
	// then gets a second record, which it finds again once the outer key is free.
	Scope, Key string

	// SecretScope says that Scope is one of the caller's credentials, so that no record may show it.
	SecretScope bool

	// Caller binds the record to credentials, and Sender to whoever sent a request.
	// A call that differs in either gets [ErrCallerMismatch].
	Caller Digest
	Sender Sender

	// Endpoint and Params say what is asked for: a call with others gets
	// [ErrRequestMismatch].
	Endpoint, Params Digest

	// Likeness, if set, keeps the call from running while a near repeat of it stands.
	Likeness *Likeness

	// Former is for a front that has changed how it derives Key, Params or Caller. A record that it
	// wrote the former way is still found, at the cost of one more read if the keys differ.
	Former *FormerCall

	// Operation and Fields describe the call to people, in the journal.
	Operation string
	Fields    map[string]string

	// Pattern is the route that the call took, such as "POST /reset/{token}". If it is set,
	// the log has it in place of Operation, as a path can hold a secret.
	Pattern string

	// Work describes it too, but only in its record. An empty Scope is the call's, and so is an
	// empty Key, unless that is derived or has a zero byte, with which fronts mark their own.
	Work Work

	// Reconcile reads the target's own record when an outcome is unknown. It
	// returns the result that it found, or [ErrDidNotHappen].
	Reconcile func(context.Context) (Result, error)

	// ReadBeforeWrite asks Reconcile before every run.
	ReadBeforeWrite bool

	// Transactional runs the work in a transaction of the store, which must be a
	// [TxStore].
	Transactional bool

	// Resume is as in [Route]. A result from 500 up is then not saved, unless its Effect says so.
	Resume time.Duration

	// These override [Config] unless they are zero.
	TTL, UnknownTTL, Wait, Timeout, Settle time.Duration

	// KeyDerived says that Key comes from an intent, so that the caller has no other.
	// That bears on what a failure means: see [Result.Effect]. [Call.Identify] sets it.
	KeyDerived bool

	// The rest spares the middleware work, and changes no decision of another front's.

	// method goes before Operation. Kept apart, the two cost no allocation until
	// someone needs the text.
	method string

	// replayBuffer is empty memory that a replayed result may be put in.
	replayBuffer []byte

	// outermost says that the call comes from a client, and need not ask the store
	// whether it was made before from inside another call.
	outermost bool

	// step is set by Step.
	step *stepCall
}

// A FormerCall is what an earlier release of a front, or other settings, made of the same request.
type FormerCall struct {
	Key            string // empty if it has not changed
	Params, Caller Digest // zero if they have not

	// Likeness, if set, is the one that the request had. Its group is read and judged, but not joined.
	Likeness *Likeness
}

// Work says what an unfinished record is for, so that a person or a look-up can find out what
// became of it. It is sealed with the record, goes when the result is saved, and never
// reaches the journal. A Scope, Key or API of more than 1 KiB is left out.
type Work struct {
	Scope string // empty if there is none, or if it is one of the request's credentials
	Key   string // the caller's own; empty if it was derived

	// API is what the call was sent to: a proxy's name or upstream, or an MCP server's name.
	// The record stays bound to it, so a call for another gets [ErrCallerMismatch].
	API string

	// Arguments are the first 4 KiB of a tool call's JSON. No HTTP body is kept.
	Arguments string
}

func (c *Call) work() Work {
	w := c.Work
	if w.Scope == "" && !c.SecretScope {
		w.Scope = c.Scope
	}
	if w.Key == "" && !c.KeyDerived && c.step == nil && !strings.Contains(c.Key, "\x00") {
		w.Key = c.Key
	}
	for _, name := range [...]*string{&w.Scope, &w.Key, &w.API} {
		if len(*name) > maxNameBytes {
			*name = "" // a part of it could be another's
		}
	}
	w.Arguments = clip(w.Arguments, maxArgumentBytes)
	return w
}

const maxFrontBytes = 32

func (g *Guard) checkCall(c *Call) error {
	switch {
	case c.Front == "" || len(c.Front) > maxFrontBytes:
		return fmt.Errorf("idempotency: Call.Front must be 1 to %d bytes long", maxFrontBytes)
	case c.Key == "":
		return errors.New("idempotency: Call.Key is empty")
	case c.ReadBeforeWrite && c.Reconcile == nil:
		return errors.New("idempotency: ReadBeforeWrite needs Reconcile")
	case c.Likeness != nil && len(c.Likeness.Note) > maxNoteBytes:
		return errors.New("idempotency: Likeness.Note is longer than 1 KiB")
	case c.Transactional && g.store.txStore == nil:
		return errNoTransactions
	case c.TTL|c.UnknownTTL|c.Wait|c.Timeout|c.Settle|c.Resume == 0:
		return nil
	}
	check := checkOf("Call")
	check.Times(c.TTL, c.Wait, c.Timeout)
	check.Duration("Settle", c.Settle)
	check.Duration("UnknownTTL", c.UnknownTTL)
	check.Resume(c.Resume, cmp.Or(c.Timeout, g.cfg.Timeout), g.cfg.Lease, c.Transactional)
	return check.Err()
}

// A Result is what a piece of work produced.
type Result struct {
	// Status is an HTTP status, or the nearest one. From 400 up it is a failure.
	Status int

	// Body is the result itself, and Meta whatever else the front needs to
	// replay it. A result supplied by an operator may have any Body.
	Body, Meta []byte

	// Effect says what the work did, unless it called [Declare]. By default a result is
	// saved. But a Status from 500 up proves nothing, so it leaves the outcome unknown if
	// the call has a look-up or a derived key, and frees a derived key after a rollback.
	Effect Effect

	// Text says a failure in words, if Body does not. An unknown record keeps the start of it.
	Text string

	// TTL keeps this result for longer than the call's TTL, but at most for its UnknownTTL.
	TTL time.Duration

	// NotKept saves the status alone: retries get [ErrResponseNotKept].
	NotKept bool

	// Redirect marks a result without effect that sends the caller to another
	// endpoint with the same key. Once the key is used there, a retry of this
	// call gets this result again, and not a mismatch.
	Redirect bool

	// failedRPC marks the middleware's result as a failure whatever its status, as gRPC's are.
	failedRPC bool

	// rpcStatus is the 4xx that such a failure counts as, if its code blames the request.
	rpcStatus int
}

func (r *Result) failed() bool { return r.Status >= 400 || r.failedRPC }

// provesNothing reports whether the result is a failure that may have come after the effect.
func (r *Result) provesNothing() bool { return r.Status >= 500 || r.failedRPC && r.rpcStatus == 0 }

// An Outcome is how a call ended.
type Outcome struct {
	Result  Result
	Verdict Verdict
	ID      ID        // the record's
	DoneAt  time.Time // when the result was saved; zero if it was not

	// Unexplained says that the work failed and nobody said what that means, so that the
	// verdict is the default for such a failure. Its caller should get the failure as it is.
	Unexplained bool
}

// An Effect says what an attempt did. The zero Effect means the default.
type Effect uint8

const (
	// EffectDone saves the result for retries, whatever its status.
	EffectDone Effect = iota + 1
	// EffectNone says that nothing happened. It frees the key, so a retry runs.
	EffectNone
	// EffectUnknown says that something may have happened. Retries get
	// [ErrOutcomeUnknown] until a reconcile hook or an operator settles it.
	EffectUnknown
)

// String returns "done", "none", "unknown" or "default".
func (e Effect) String() string {
	if e > EffectUnknown {
		return "Effect(" + strconv.Itoa(int(e)) + ")"
	}
	return [...]string{"default", "done", "none", "unknown"}[e]
}

// A Verdict is what the guard did with an attempt: one of the constants below
// or, for a refusal, the [Error.Code].
type Verdict string

// The verdicts that are not refusals.
const (
	VerdictRan         Verdict = "ran"         // the work ran, and its result stands
	VerdictNoEffect    Verdict = "no_effect"   // the work ran without effect, and the key is free
	VerdictUnknown     Verdict = "unknown"     // the work ran, and its effect is unknown
	VerdictInterrupted Verdict = "interrupted" // resumable work stopped before its end, and a retry goes on
	VerdictReplayed    Verdict = "replayed"    // an earlier result was given
	VerdictReconciled  Verdict = "reconciled"  // the reconcile hook found the result
	VerdictShadowed    Verdict = "shadowed"    // the work ran unguarded, in shadow mode
)

// Verdicts that appear only in the journal.
const (
	VerdictStarted              Verdict = "started"                 // the work is about to run
	VerdictResolvedHappened     Verdict = "resolved_happened"       // an operator supplied the result
	VerdictResolvedDidNotHappen Verdict = "resolved_did_not_happen" // an operator freed the key
	VerdictResolveFailed        Verdict = "resolve_failed"          // the store did not confirm that resolution

	// VerdictRecordsLost says that the store has lost writes of the Duration before the entry's
	// Time or, if that is zero, of any earlier time. See [LossyStore].
	VerdictRecordsLost Verdict = "records_lost"
)
