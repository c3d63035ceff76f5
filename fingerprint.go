package idempotency

import (
	"net/http"

	"github.com/idempotency/idempotency/internal/fingerprint"
)

// A Digest is a SHA-256 hash.
type Digest [32]byte

// RawFingerprint is a [Route.Fingerprint] that compares the query and the body
// byte for byte. It is faster than the default, but takes a retry whose JSON is
// spelled differently, or whose upload has a new boundary, for another request.
// It never fails.
func RawFingerprint(r *http.Request, body []byte) (Digest, error) {
	return fingerprint.Raw(r.URL.RawQuery, body), nil
}

// endpointDigest stands for the method and [requestPath].
func endpointDigest(r *http.Request) Digest { return fingerprint.Endpoint(r) }

// callerDigest stands for the request's credentials. It is zero without any.
func callerDigest(r *http.Request) Digest { return fingerprint.Caller(r) }

// requestPath is the escaped path as the client sent it, before any prefix was
// stripped, with one spelling for equivalent escapes.
func requestPath(r *http.Request) string { return fingerprint.Path(r) }
