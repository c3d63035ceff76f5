package effect

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/idempotency/idempotency/internal/effect/rpcerr"
)

// The verdicts of idemclient, which the guard knows without importing it.
var (
	ErrFailed          = errors.New("idemclient: the write failed")
	ErrMayHaveHappened = errors.New("idemclient: the write may have happened")
)

// ErrNotSent is wrapped by our stores in the error of a call that provably never left the process.
var ErrNotSent = errors.New("nothing was sent")

// Relayed reports whether err holds another's word that a call may have happened:
// idemclient's, or that of a guard behind an RPC.
func Relayed(err error) bool {
	return errors.Is(err, ErrMayHaveHappened) || slices.ContainsFunc(rpcerr.Refusals(err), IsDoubtful)
}

// IsDoubtful reports whether a guard's error code says that the call may have happened.
func IsDoubtful(code string) bool {
	return OfResponse(Middleware, http.StatusInternalServerError, code) == Unknown
}

// CutShort reports whether err means only that no answer came: a context ended, a
// time ran out, or a connection broke after it was made.
func CutShort(err error) bool {
	if errors.Is(err, ErrFailed) {
		return false
	}
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op != "dial" {
		return true
	}
	if _, ok := errors.AsType[*url.Error](err); ok && errors.Is(err, io.EOF) {
		return true
	}
	return errors.Is(err, context.Canceled) || errors.Is(err, io.ErrUnexpectedEOF) || timedOut(err) || rpcerr.CutShort(err)
}

// timedOut asks every error in the tree, as a wrapper may deny what its cause admits.
func timedOut(err error) bool {
	if t, ok := err.(interface{ Timeout() bool }); ok && t.Timeout() {
		return true
	}
	switch wrapper := err.(type) { //nolint:errorlint // this is the walk that errors.As would cut short
	case interface{ Unwrap() error }:
		return timedOut(wrapper.Unwrap())
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(wrapper.Unwrap(), timedOut)
	}
	return false
}
