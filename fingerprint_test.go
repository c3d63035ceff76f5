package idempotency_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestRawFingerprintComparesBytes(t *testing.T) {
	digest := func(target, body string) idempotency.Digest {
		d, err := idempotency.RawFingerprint(httptest.NewRequest(http.MethodPost, target, nil), []byte(body))
		require.NoError(t, err)
		return d
	}
	first := digest("/?a=1&b=2", `{"n":2}`)
	for _, tc := range []struct {
		name, target, body string
		same               bool
	}{
		{"the same bytes", "/?a=1&b=2", `{"n":2}`, true},
		{"the path is compared elsewhere", "/other?a=1&b=2", `{"n":2}`, true},
		{"respelled JSON", "/?a=1&b=2", `{"n":2.0}`, false},
		{"a reordered query", "/?b=2&a=1", `{"n":2}`, false},
		{"a byte moved from the query to the body", "/?a=1&b=", `2{"n":2}`, false},
	} {
		assert.Equal(t, tc.same, first == digest(tc.target, tc.body), tc.name)
	}
}
