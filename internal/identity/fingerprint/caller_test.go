package fingerprint_test

import (
	"crypto/sha256"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

func TestMoreCredentialsChangeOnlyTheDigestOfARequestThatHasThem(t *testing.T) {
	usual, names := [32]byte{1}, fingerprint.HeaderNames([]string{"x-b", "X-A", "x-a"})
	header := http.Header{"X-A": {"1"}, "X-B": {"2"}}
	assert.Equal(t, usual, fingerprint.MoreCredentials(usual, header, nil))
	assert.Equal(t, usual, fingerprint.MoreCredentials(usual, http.Header{"X-A": {" "}}, names))
	assert.Equal(t, sha256.Sum256([]byte("M"+string(usual[:])+"\x03X-A\x01\x011\x03X-B\x01\x012")), fingerprint.MoreCredentials(usual, header, names))
}
