//go:build !race

// Under the race detector, sync.Pool drops items at random.

package fingerprint_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

func TestOrdinaryRequestsCostNoAllocation(t *testing.T) {
	small, large := []byte(payment), []byte(batch(16<<10))
	r := httptest.NewRequest(http.MethodPost, "/v1/charges", nil)
	r.Header = http.Header{"Content-Type": {jsonType + "; charset=utf-8"}, "Authorization": {strings.Repeat("t", 2000)}}
	browser := &http.Request{Header: http.Header{"Cookie": {"b=2; a=1", "c=3"}}}
	for name, f := range map[string]func(){
		"small JSON": func() { fingerprint.Request("", r.Header, small, 1<<20) },
		"large JSON": func() { fingerprint.Request("", r.Header, large, 1<<20) },
		"bytes":      func() { fingerprint.Request("", nil, large[1:], 1<<20) },
		"raw":        func() { fingerprint.Raw("a=1", large) },
		"endpoint":   func() { fingerprint.Endpoint(r) },
		"token":      func() { fingerprint.Caller(r) },
		"cookies":    func() { fingerprint.Caller(browser) },
	} {
		assert.Zero(t, testing.AllocsPerRun(100, f), name)
	}
}
