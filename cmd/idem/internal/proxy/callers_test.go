package proxy_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRoutesOnDifferentHostsKeepTheirKeysApart(t *testing.T) {
	for _, tc := range []struct{ settings, stranger string }{
		{"", "caller_mismatch"},
		{"scope: single", ""},
		{"scope: {header: X-Tenant}, intent: {fields: [invoice]}", "caller_mismatch"},
		{"scope: single, intent: {name: pay}", ""},
	} {
		r := newRig(t, fmt.Sprintf("routes: [{match: POST live.test/pay, %[1]s}, {match: POST sandbox.test/pay, %[1]s}, {match: POST /pay, %[1]s}]", tc.settings), created)
		pay := func(host string, headers ...string) answer {
			req := r.request("POST /pay", `{"invoice":"A-7"}`, append(headers, key, tenant)...)
			req.Host = host
			a, err := try(req)
			require.NoError(t, err)
			return a
		}
		for _, host := range []string{"sandbox.test", "live.test", "other.test"} {
			assert.False(t, pay(host).replayed, tc)
		}
		for _, host := range []string{"sandbox.test", "LIVE.test:80", "other.test"} {
			assert.True(t, pay(host).replayed, tc)
		}
		assert.Equal(t, tc.stranger, pay("alias.test").code, tc)
		assert.Equal(t, tc.stranger, pay("live.test", "Authorization: b").code, tc)
		assert.Len(t, r.sent(""), 3, tc)
	}

	r := newRig(t, "{scope: {header: X-Tenant}, routes: [{match: POST 127.0.0.1/pay}]}", created)
	assert.Equal(t, "scope_missing", r.do("POST /pay", "", key).code)
}

func TestASharedScopeRunsOnceByAnyHostAndReplaysOnlyToItsCaller(t *testing.T) {
	r := newRig(t, "routes: [{match: POST /pay, scope: shared, intent: {fields: [invoice]}}]", created)
	pay := func(host, token string) answer {
		req := r.request("POST /pay", `{"invoice":"A-7"}`, "Authorization: "+token)
		req.Host = host
		a, err := try(req)
		require.NoError(t, err)
		return a
	}
	pay("127.0.0.1:80", "alice")
	assert.True(t, pay("localhost:81", "alice").replayed)
	assert.Equal(t, "caller_mismatch", pay("alias.test", "alice").code)
	assert.Equal(t, "caller_mismatch", pay("127.0.0.1:80", "bob").code)
	assert.Len(t, r.sent(""), 1)
}

func TestANamedCredentialBindsARecord(t *testing.T) {
	for _, rest := range []string{noRoutes, "scope: {header: X-Tenant}\nroutes: [{match: /pay, intent: {}}, {match: /b, scope: single}]"} {
		r := newRig(t, "credentials: [x-auth-token]\n"+rest, created)
		r.do("POST /pay", "{}", key, tenant, "X-Auth-Token: alice")
		assert.True(t, r.do("POST /pay", "{}", key, tenant, "X-Auth-Token: alice").replayed)
		assert.Equal(t, "caller_mismatch", r.do("POST /pay", "{}", key, tenant, "X-Auth-Token: bob").code)
		assert.Equal(t, "caller_mismatch", r.do("POST /pay", "{}", key, tenant).code)
		assert.Len(t, r.sent(""), 1)
	}
}
