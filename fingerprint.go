package idempotency

import (
	"net/http"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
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
