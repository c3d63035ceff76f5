package idemclient

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"

	"github.com/idempotency/idempotency/internal/effect"
)

// An [*Error] matches exactly one of these under [errors.Is].
var (
	// ErrFailed means that each attempt was either not sent or turned down. It
	// says nothing of earlier calls under the same key.
	ErrFailed = effect.ErrFailed

	// ErrMayHaveHappened means that an attempt may have taken effect. Send the
	// write again only under the same key.
	ErrMayHaveHappened = effect.ErrMayHaveHappened
)

// An Error tells of a write that is not known to have succeeded.
type Error struct {
	// Key is for a later retry, through [WithKey]. It is empty if the write failed
	// before it had one, or if [Check] was given an error that is not a Transport's.
	Key string

	Attempts int   // across redirects
	Err      error // what ended the last attempt, or kept it from starting

	failed bool
}

func (e *Error) Error() string { return fmt.Sprintf("%v: %v", e.outcome(), e.Err) }

// Is reports whether target is the one of [ErrFailed] and [ErrMayHaveHappened]
// that holds.
func (e *Error) Is(target error) bool { return target == e.outcome() }

// Unwrap returns e.Err, unless that holds the outcome of another write, such as
// one by which the base transport fetched a token. It could contradict e's own.
func (e *Error) Unwrap() error {
	if inner, ok := errors.AsType[*Error](e.Err); ok {
		return inner.Unwrap()
	}
	return e.Err
}

// Timeout reports whether e.Err is a timeout, for [net/url.Error.Timeout].
func (e *Error) Timeout() bool {
	cause, ok := errors.AsType[net.Error](e.Err)
	return ok && cause.Timeout()
}

func (e *Error) outcome() error {
	if e.failed {
		return ErrFailed
	}
	return ErrMayHaveHappened
}

// Check judges what an [http.Client] with a [Transport] returned for a write, by
// all of its attempts. It returns nil for a 2xx answer to the write. Any other
// result gives an error that wraps an [*Error]. It leaves the response's body to
// the caller, to read and to close.
//
// Use it on errors too: the client has some of its own, such as that of
// [http.Client.Timeout], and Check counts those as [ErrMayHaveHappened].
func Check(resp *http.Response, err error) error {
	if _, ours := errors.AsType[*Error](err); ours {
		return err
	}
	h, known := historyOf(resp)
	switch {
	case err != nil:
		h.doubt = true
	case resp == nil:
		err = errors.New("there is neither a response nor an error")
	case h.diverted:
		err = fmt.Errorf("it was redirected to another method, and then %w", statusError(resp))
	case resp.StatusCode/100 == 2:
		return nil
	default:
		err = statusError(resp)
	}
	h.doubt = h.doubt || !known
	return h.failure(err)
}

// A history sums up a write's attempts. It travels in the context of
// Response.Request, where both [Check] and the next request of a redirect find it.
type history struct {
	key      string
	attempts int
	doubt    bool // an attempt may have taken effect
	diverted bool // the response is not the write's, but that of a GET that followed
}

type historyKey struct{}

func historyOf(resp *http.Response) (h history, ok bool) {
	if resp != nil && resp.Request != nil {
		h, ok = resp.Request.Context().Value(historyKey{}).(history)
	}
	return h, ok
}

func (h history) attach(resp *http.Response, req *http.Request) *http.Response {
	resp.Request = req.WithContext(context.WithValue(req.Context(), historyKey{}, h))
	return resp
}

func (h history) failure(err error) error {
	return &Error{Key: h.key, Attempts: h.attempts, Err: err, failed: !h.doubt}
}

// record returns h with one more attempt. A refusal speaks only for the attempt
// that got it, so doubt stays until the server replays the key's one result.
func (h history) record(a attempt) history {
	h.attempts++
	switch {
	case a.err != nil:
		h.doubt = h.doubt || a.unanswered
	case !turnedDown(a.resp):
		h.doubt = true
	case replayed(a.resp):
		// A replayed redirect means that the key has been used where it leads.
		h.doubt = a.resp.StatusCode/100 != 4
	default:
		h.doubt = h.doubt || a.unanswered
	}
	return h
}

// turnedDown reports whether resp says that its request had no effect, and shows
// no sign of another under the same key.
func turnedDown(resp *http.Response) bool {
	return effect.OfResponse(effect.Client, resp.StatusCode, resp.Header.Get("Idempotency-Error")) == effect.None
}

func replayed(resp *http.Response) bool { return resp.Header.Get("Idempotent-Replayed") == "true" }

func statusError(resp *http.Response) error {
	if code := resp.Header.Get("Idempotency-Error"); code != "" {
		return fmt.Errorf("the server answered %d %.64q", resp.StatusCode, code)
	}
	return fmt.Errorf("the server answered %d", resp.StatusCode)
}
