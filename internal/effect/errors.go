package effect

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/url"
	"path"
	"reflect"
	"slices"
	"strings"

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
// time ran out, or a connection broke after it was made. It goes by types and codes, never by words.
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
	return errors.Is(err, context.Canceled) || errors.Is(err, io.ErrUnexpectedEOF) ||
		inTree(err, timedOut) || inTree(err, brokeHTTP2) || rpcerr.Any(err, unanswered)
}

func timedOut(err error) bool {
	t, ok := err.(interface{ Timeout() bool })
	return ok && t.Timeout()
}

// brokeHTTP2 knows a reset stream, a GOAWAY and a failed connection by the names of their
// types, since net/http does not export its copy of golang.org/x/net/http2.
func brokeHTTP2(err error) bool {
	t := reflect.TypeOf(err)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return (t.PkgPath() == "net/http" || path.Base(t.PkgPath()) == "http2") &&
		slices.Contains([]string{"StreamError", "GoAwayError", "ConnectionError"}, strings.TrimPrefix(t.Name(), "http2"))
}

// inTree asks every error in the tree, as a wrapper may deny what its cause admits.
func inTree(err error, matches func(error) bool) bool {
	if err != nil && matches(err) {
		return true
	}
	switch wrapper := err.(type) { //nolint:errorlint // this is the walk that errors.As would cut short
	case interface{ Unwrap() error }:
		return inTree(wrapper.Unwrap(), matches)
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(wrapper.Unwrap(), func(cause error) bool { return inTree(cause, matches) })
	}
	return false
}
