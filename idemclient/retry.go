package idemclient

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	"github.com/idempotency/idempotency/internal/timing"
)

// longest keeps sums of pauses from overflowing.
const longest = 100 * 365 * 24 * time.Hour

// pause says whether to try again after the nth attempt, and how soon.
func (t *Transport) pause(ctx context.Context, a attempt, n int) (pause time.Duration, again bool) {
	if n >= cmp.Or(t.MaxAttempts, 5) || ctx.Err() != nil || !a.retryable() {
		return 0, false
	}
	pauses := timing.Pause{First: cmp.Or(t.Backoff, 500*time.Millisecond), Max: min(cmp.Or(t.MaxBackoff, 8*time.Second), longest)}
	most := pauses.Next()
	for ; n > 1 && most < pauses.Max; n-- {
		most = pauses.Next()
	}
	pause = most - most/2
	if a.resp != nil {
		asked := retryAfter(a.resp.Header)
		if asked > min(cmp.Or(t.MaxRetryAfter, time.Minute), longest-1) {
			return 0, false
		}
		pause = max(pause, asked)
	}
	// Jitter only adds, so that no retry comes before the time that was asked for.
	pause += rand.N(most/2 + 1)

	// The last answer tells the caller more than a deadline that passed in a pause.
	deadline, ok := ctx.Deadline()
	return pause, !ok || pause < time.Until(deadline)
}

func (a attempt) retryable() bool {
	if a.err != nil {
		_, untrusted := errors.AsType[*tls.CertificateVerificationError](a.err)
		return !untrusted
	}
	if a.resp.StatusCode < 400 || replayed(a.resp) {
		return false
	}
	switch cmp.Or(a.resp.Header.Get("X-Should-Retry"), a.resp.Header.Get("Stripe-Should-Retry")) {
	case "true":
		return true
	case "false":
		return false
	}
	switch a.resp.StatusCode {
	case http.StatusRequestTimeout, http.StatusConflict, http.StatusTooManyRequests:
		return true
	case http.StatusNotImplemented, http.StatusHTTPVersionNotSupported:
		return false
	}
	return a.resp.StatusCode >= 500
}

// retryAfter reads the header of RFC 9110, section 10.2.3. It is zero or less for
// one that is missing, malformed or past.
func retryAfter(h http.Header) time.Duration {
	value := h.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 64); err == nil || errors.Is(err, strconv.ErrRange) {
		return time.Duration(min(seconds, uint64(longest/time.Second))) * time.Second
	}
	at, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	// The date is by the server's clock, which may differ from ours.
	if now, err := http.ParseTime(h.Get("Date")); err == nil {
		return at.Sub(now)
	}
	return time.Until(at)
}
