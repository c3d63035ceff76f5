package proxy_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
)

func TestEverySpellingOfAPathHasOneKey(t *testing.T) {
	r := newRig(t, `{scope: single, routes: [{match: /}, {match: "POST /v1/{who}/pay", intent: {}}]}`, created)
	r.do("POST /v1/a@b/pay", "{}")
	for _, line := range []string{
		"POST //v1//a@b/pay", "POST /v1/./a@b/pay", "POST /x/../v1/a@b/pay", "POST /v1/a%40b/%70ay", "POST /v1/a@b/pay/",
		"POST /V1/a@b/Pay", "POST /v1%2Fa@b/pay", "POST /v1/a@b/pay;x=1", "POST /v1/a@b/%2e/pay", "POST /v1%5Ca@b/pay", "post /v1/a@b/pay",
	} {
		assert.True(t, r.do(line, "{}").replayed, line)
	}
	assert.Len(t, r.sent(""), 1)
	assert.False(t, r.do("POST /v1/A@b/pay", "{}").replayed, "a wildcard's case counts")
}

func TestASpellingThatTheUpstreamRejectsLeavesTheKeyFree(t *testing.T) {
	for _, status := range []int{301, 404, 405} {
		r := newRig(t, "routes: [{match: POST /pay}]", func(w http.ResponseWriter, req *http.Request) {
			if req.RequestURI != "/pay" {
				w.WriteHeader(status)
			}
		})
		assert.Equal(t, status, r.do("POST /pay/", "", key).StatusCode)
		assert.Equal(t, 200, r.do("POST /pay", "", key).StatusCode)
	}
}

func TestTheMostSpecificRouteWinsAsInAServeMux(t *testing.T) {
	file, mux := "routes:\n", http.NewServeMux()
	for _, p := range []string{"/", "POST /a/{x}/{rest...}", "POST /a/{x}", "POST /a/b", "/c", "POST /c", "/c/{$}", "/{$}", "/d/", "h.test/a/"} {
		file += "- match: " + p + "\n"
		mux.Handle(p, http.NotFoundHandler())
	}
	cfg, err := config.Parse("idem.yaml", []byte(file))
	require.NoError(t, err)
	for _, method := range []string{"POST", "PATCH"} {
		for _, target := range []string{"/", "/z", "/a/b", "/a/z", "/a/b/c/d", "/c", "/c/", "/c/d", "/d/", "/d/e", "http://h.test:80/a/b"} {
			req := httptest.NewRequest(method, target, nil)
			_, want := mux.Handler(req)
			e, err := proxy.Explain(cfg, req, nil)
			require.NoError(t, err)
			assert.Equal(t, want, e.Route, "%s %s", method, target)
		}
	}
}

func TestARoutesSettingsReachItsGuard(t *testing.T) {
	r := newRig(t, "routes: [{match: /a, methods: [PUT], header: x-id, required: true, fingerprint: raw, max_request_bytes: 8}]", created)
	assert.Equal(t, "key_missing", r.do("PUT /a", "{}", key).code)
	assert.Equal(t, "request_too_large", r.do("PUT /a", "123456789", "X-Id: 1").code)
	assert.Equal(t, 201, r.do("PUT /a", "{}", "X-Id: 1").StatusCode)
	assert.Equal(t, "request_mismatch", r.do("PUT /a", "{ }", "X-Id: 1").code)
	r.do("POST /a", "{}", key)
	assert.True(t, r.do("POST /a", "{ }", key).replayed, "another method gets the default guard")
}
