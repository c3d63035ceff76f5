package idempotency

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"time"
)

// The reasons for which a [Guard] answers in place of the handler. An [*Error]
// matches the one for its code under [errors.Is].
var (
	// ErrKeyMissing means that a key is required, and there is none.
	ErrKeyMissing = newReason("key_missing", http.StatusBadRequest, noRetry)
	// ErrKeyInvalid means that the key is malformed.
	ErrKeyInvalid = newReason("key_invalid", http.StatusBadRequest, noRetry)
	// ErrIntentInvalid means that a field of the intent is missing or ambiguous.
	ErrIntentInvalid = newReason("intent_invalid", http.StatusBadRequest, noRetry)
	// ErrBodyUnreadable means that the body was cut off, or consumed before the guard.
	ErrBodyUnreadable = newReason("body_unreadable", http.StatusBadRequest, noRetry)
	// ErrRequestTooLarge means that the body is past its limit.
	ErrRequestTooLarge = newReason("request_too_large", http.StatusRequestEntityTooLarge, noRetry)
	// ErrRequestMismatch means that the key was used for a different request.
	ErrRequestMismatch = newReason("request_mismatch", http.StatusUnprocessableEntity, noRetry)
	// ErrInProgress means that an earlier attempt is running, or may still take effect.
	ErrInProgress = newReason("in_progress", http.StatusConflict, retry)
	// ErrCallerMismatch means that the key was used with other credentials.
	ErrCallerMismatch = newReason("caller_mismatch", http.StatusConflict, noRetry)
	// ErrOutcomeUnknown means that an attempt may have taken effect.
	ErrOutcomeUnknown = newReason("outcome_unknown", http.StatusInternalServerError, noRetry)
	// ErrResponseNotKept means that it ran, but its result cannot be replayed.
	ErrResponseNotKept = newReason("response_not_kept", http.StatusInternalServerError, noRetry)
	// ErrScopeMissing means that the caller could not be told.
	ErrScopeMissing = newReason("scope_missing", http.StatusInternalServerError, noRetry)
	// ErrRecordUnreadable means that the record is damaged, of a newer format, or sealed with a key that is not in the keyring.
	ErrRecordUnreadable = newReason("record_unreadable", http.StatusInternalServerError, noRetry)
	// ErrNestedTransaction means that a transactional call was made inside another.
	ErrNestedTransaction = newReason("nested_transaction", http.StatusInternalServerError, noRetry)
	// ErrNoTransactions means that a step is transactional, and the guard's store is no [TxStore].
	ErrNoTransactions = newReason("no_transactions", http.StatusInternalServerError, noRetry)

	// ErrUpstreamUnreachable means that a proxy never reached its backend.
	ErrUpstreamUnreachable = newReason("upstream_unreachable", http.StatusBadGateway, retry)
	// ErrStoreUnavailable means that the store is down or full.
	ErrStoreUnavailable = newReason("store_unavailable", http.StatusServiceUnavailable, retry)
	// ErrCommitUnknown means that a transaction may have committed. A retry with
	// the same key gets its result if it did, and runs if it did not.
	ErrCommitUnknown = newReason("commit_unknown", http.StatusServiceUnavailable, retry)
	// ErrInterrupted means that a resumable call stopped before its end, and may have
	// done a part of its work. A retry with the same key goes on from there.
	ErrInterrupted = newReason("interrupted", http.StatusServiceUnavailable, retry)
	// ErrJournalUnavailable means that the journal could not be written.
	ErrJournalUnavailable = newReason("journal_unavailable", http.StatusServiceUnavailable, retry)
	// ErrReconcileFailed means that the look-up before a write failed.
	ErrReconcileFailed = newReason("reconcile_failed", http.StatusServiceUnavailable, retry)
	// ErrShuttingDown means that [Guard.Shutdown] has been called.
	ErrShuttingDown = newReason("shutting_down", http.StatusServiceUnavailable, retry)
	// ErrRequestCanceled means that the call ended before it had any effect.
	ErrRequestCanceled = newReason("request_canceled", http.StatusServiceUnavailable, retry)
)

// A reason is one row of the error table.
type reason struct {
	code   string
	status int
	retry  bool
}

const retry, noRetry = true, false

func newReason(code string, status int, retry bool) error { return &reason{code, status, retry} }

func (r *reason) Error() string { return "idempotency: " + r.code }

// An Error is the guard's answer when it has no result to give.
type Error struct {
	Code   string // such as "in_progress"
	Status int    // the HTTP status that goes with the code
	ID     ID     // the record concerned; zero if there is none
	Detail string // the cause and what to do, in words fit for the caller

	// RetryAfter is positive if sending the same request again can help, and
	// says how long to wait first.
	RetryAfter time.Duration

	// Err is the underlying failure, if any. It may name hosts and tables, so it
	// is for logs and not for the caller.
	Err error
}

// NewError returns the Error for one of this package's reasons, such as
// [ErrUpstreamUnreachable], for fronts built on [Guard.Run] and for handlers
// that answer with [WriteError]. Any other reason is taken as the cause of an
// [ErrOutcomeUnknown].
func NewError(why error, id ID, detail string) *Error {
	r, ok := why.(*reason) //nolint:errorlint // a wrapped reason tells of some other call
	if !ok {
		return NewError(ErrOutcomeUnknown, id, detail).because(why)
	}
	e := &Error{Code: r.code, Status: r.status, ID: id, Detail: detail}
	if r.retry {
		e.RetryAfter = time.Second
	}
	return e
}

func refusef(why error, id ID, format string, args ...any) *Error {
	return NewError(why, id, fmt.Sprintf(format, args...))
}

func (e *Error) because(err error) *Error {
	e.Err = err
	return e
}

func (e *Error) Error() string {
	s := "idempotency: " + e.Code + ": " + e.Detail
	if !e.ID.IsZero() {
		s += " (record " + e.ID.String() + ")"
	}
	if e.Err != nil {
		s += ": " + e.Err.Error()
	}
	return s
}

// Is reports whether target is the reason for e's code.
func (e *Error) Is(target error) bool {
	r, ok := target.(*reason)
	return ok && r.code == e.Code
}

// Unwrap returns e.Err.
func (e *Error) Unwrap() error { return e.Err }

// ErrDidNotHappen is what a reconcile hook returns when the target's own record
// shows that the effect did not take place.
var ErrDidNotHappen = errors.New("idempotency: the effect did not happen")

// headerError carries the code of a refusal, so that a client or another guard
// can tell it from the handler's own errors without reading the body.
const headerError = "Idempotency-Error"

// A problem is the body of a refusal, after RFC 9457.
type problem struct {
	Type   string `json:"type"`
	Title  string `json:"title"`
	Status int    `json:"status"`
	Code   string `json:"code"`
	Detail string `json:"detail"`
	ID     ID     `json:"id,omitzero"`

	// Message repeats Detail where many SDKs look for it.
	Message string `json:"message"`

	// Without this member, Stripe's Node client takes a 4xx for a success.
	Error struct {
		Type    string `json:"type"`
		Code    string `json:"code"`
		Message string `json:"message"`
	} `json:"error"`
}

// WriteError sends e as application/problem+json, with the headers that tell
// clients whether to retry. It leaves out e.Err.
func WriteError(w http.ResponseWriter, _ *http.Request, e *Error) {
	p := problem{
		Type: "urn:idempotency:" + e.Code, Title: http.StatusText(e.Status), Status: e.Status,
		Code: e.Code, Detail: e.Detail, ID: e.ID, Message: e.Detail,
	}
	p.Error.Type, p.Error.Code, p.Error.Message = "idempotency_error", e.Code, e.Detail

	h := w.Header()
	setErrorHeaders(h, e)
	h.Del("Content-Length")
	h.Set("Content-Type", "application/problem+json")
	h.Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(e.Status)
	_ = json.NewEncoder(w).Encode(p) // only a client that has gone can make it fail
}

func setErrorHeaders(h http.Header, e *Error) {
	should := strconv.FormatBool(e.RetryAfter > 0)
	h.Set(headerError, e.Code)
	h.Set("X-Should-Retry", should)
	h.Set("Stripe-Should-Retry", should)
	if e.RetryAfter > 0 {
		h.Set("Retry-After", strconv.FormatInt(int64((e.RetryAfter+time.Second-1)/time.Second), 10))
	}
}
