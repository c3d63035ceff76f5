package proxy_test

import (
	"cmp"
	"compress/gzip"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func gzipped(w http.ResponseWriter, body string) {
	w.Header().Set("Content-Encoding", "gzip")
	zw := gzip.NewWriter(w)
	io.WriteString(zw, body)
	zw.Close()
}

func TestAnswersSayWhatABodyMeans(t *testing.T) {
	const file = `
routes:
  - match: POST /pay
    max_response_bytes: 100
    effect: {503: none}
    answers:
      - {status: 200, where: {errors.code: [BUSY, LOCKED]}, effect: none}
      - {contains: maybe, effect: unknown}
`
	const busy = `{"errors":[{"code":"BUSY"}]}`
	for name, c := range map[string]struct {
		status      int
		label, body string
		runs        int
		code        string
	}{
		"a refusal":             {200, "", busy, 2, ""},
		"a compressed refusal":  {200, "gzip", busy, 2, ""},
		"a success":             {200, "", `{"id":1}`, 1, ""},
		"a refusal of one item": {200, "", `[` + busy + `,{"id":1}]`, 1, ""},
		"a partial success":     {200, "", `{"data":{"pay":{"id":1}},"errors":[{"code":"BUSY"}]}`, 1, ""},
		"a refusal with data":   {200, "", `{"data":{"pay":null},"errors":[{"code":"BUSY"}]}`, 2, ""},
		"a doubt":               {200, "", "maybe", 1, "outcome_unknown"},
		"a rule before effect":  {503, "", "maybe", 1, "outcome_unknown"},
		"no rule":               {503, "", "no", 2, ""},
		"too large":             {503, "", strings.Repeat("x", 101), 1, "outcome_unknown"},
		"too large inflated":    {200, "gzip", busy + strings.Repeat(" ", 100), 1, ""},
		"a stream":              {429, "text/event-stream", "no", 1, "outcome_unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, file, func(w http.ResponseWriter, _ *http.Request) {
				if c.label == "gzip" {
					gzipped(w, c.body)
					return
				}
				w.Header().Set("Content-Type", c.label)
				w.WriteHeader(c.status)
				if c.label != "" {
					http.NewResponseController(w).Flush()
				}
				io.WriteString(w, c.body)
			})
			assert.Equal(t, c.status, r.do("POST /pay", "{}", key, "Accept-Encoding: gzip").StatusCode)
			assert.Equal(t, c.code, r.do("POST /pay", "{}", key).code)
			assert.Len(t, r.sent(""), c.runs)
		})
	}
}

func TestOnlyPicksARouteByTheRequestsFields(t *testing.T) {
	const file = `
scope: single
routes:
  - {match: POST /in, only: {op: [pay, refund]}, intent: {}, max_request_bytes: 200}
  - {match: POST /in, only: {payload.type: click}, required: true}
`
	const form = "Content-Type: application/x-www-form-urlencoded"
	for _, c := range []struct {
		query, body, header string
		runs                int
		code                string
	}{
		{"", `{"op":"pay"}`, "", 1, ""},
		{"", `[{"op":"pay"},{"op":"refund"}]`, "", 1, ""},
		{"", `{"op":"pay"}`, form, 1, ""},
		{"", `op=pay`, form, 1, ""},
		{"?op=pay", ``, "", 1, ""},
		{"", "--b\r\nContent-Disposition: form-data; name=op\r\n\r\npay\r\n--b--", "Content-Type: multipart/form-data; boundary=b", 1, ""},
		{"", `{"op":"read"}`, "", 2, ""},
		{"", ``, "", 2, ""},
		{"", `{"op":"read"}`, key, 1, ""},
		{"", `{"payload":{"type":"click"}}`, "", 0, "key_missing"},
		{"", `payload={"type":"click"}`, form, 0, "key_missing"},
		{"", `[{"op":"pay"},{"op":"read"}]`, "", 0, "intent_invalid"},
		{"", `{"op":"pay","op":"read"}`, "", 0, "intent_invalid"},
		{"", `{"OP":"pay"}`, "", 0, "intent_invalid"},
		{"", `op=read&op=pay`, form, 0, "intent_invalid"},
		{"", `{"op":"pay",}`, "", 0, "body_unreadable"},
		{"", `{"op":"read"}`, "Content-Encoding: br", 0, "body_unreadable"},
		{"", strings.Repeat(" ", 200) + `{"op":"pay"}`, "", 0, "request_too_large"},
	} {
		r := newRig(t, file, created)
		for range 2 {
			assert.Equal(t, c.code, r.do("POST /in"+c.query, c.body, cmp.Or(c.header, "Accept: */*")).code, c.body)
		}
		assert.Len(t, r.sent(""), c.runs, c.body)
	}
}

func TestAJSONRPCReplayHasTheRetrysIDs(t *testing.T) {
	const file = "scope: single\nroutes: [{match: POST /rpc, intent: {ignore: [id]}}]"
	for name, c := range map[string]struct{ call, answer string }{
		"one call": {`{"jsonrpc":"2.0","id":ONE,"method":"a"}`, `{"id":ONE,"result":{"id":1}}`},
		"a batch in another order": {
			`[{"jsonrpc":"2.0","id":ONE,"method":"a"},{"jsonrpc":"2.0","method":"note"},{"jsonrpc":"2.0","id":TWO,"method":"b"}]`,
			`[{"id":TWO,"error":"b"},{"id":null,"error":"?"},{"id":ONE,"result":"a"}]`,
		},
		"not JSON-RPC": {`{"id":ONE,"method":"card"}`, `{"id":1,"result":"ok"}`},
	} {
		t.Run(name, func(t *testing.T) {
			first := strings.NewReplacer("ONE", "1", "TWO", "2")
			r := newRig(t, file, func(w http.ResponseWriter, _ *http.Request) { gzipped(w, first.Replace(c.answer)) })
			assert.Empty(t, r.do("POST /rpc", first.Replace(c.call), "Accept-Encoding: gzip").Header["Idempotency-Call-Order"])
			retry := strings.NewReplacer("ONE", "2", "TWO", `"a longer one"`)
			for _, accept := range []string{"identity", "gzip"} {
				a := r.do("POST /rpc", retry.Replace(c.call), "Accept-Encoding: "+accept)
				assert.Equal(t, strconv.Itoa(len(a.body)), a.Header.Get("Content-Length"))
				if a.Header.Get("Content-Encoding") == "gzip" {
					zr, err := gzip.NewReader(strings.NewReader(a.body))
					require.NoError(t, err)
					plain, _ := io.ReadAll(zr)
					a.body = string(plain)
				}
				assert.Equal(t, retry.Replace(c.answer), a.body)
				assert.Empty(t, a.Header["Idempotency-Call-Order"])
			}
			assert.Len(t, r.sent(""), 1)
		})
	}
}

func TestARouteSettlesInItsOwnTime(t *testing.T) {
	const file = "routes: [{match: 'POST /pay/{n}', timeout: 1m, settle: 2h, reconcile: {get: '/pay/{n}', absent: 404, found: id}}]"
	r := newRig(t, file, func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodGet {
			w.WriteHeader(http.StatusNotFound)
		} else {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	assert.Equal(t, http.StatusServiceUnavailable, r.do("POST /pay/1", "", key).StatusCode)
	retry := r.do("POST /pay/1", "", key)
	assert.Equal(t, "in_progress", retry.code)
	seconds, err := strconv.Atoi(retry.Header.Get("Retry-After"))
	require.NoError(t, err)
	assert.Greater(t, seconds, 3600)
}

func TestConnectsResourceExhaustedIsNoRateLimit(t *testing.T) {
	for label, runs := range map[string]int{"application/json": 1, "text/plain": 2} {
		r := newRig(t, "{scope: single, routes: [{match: POST /pay, intent: {}}]}", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", label)
			w.WriteHeader(http.StatusTooManyRequests)
			io.WriteString(w, `{"code":"resource_exhausted"}`)
		})
		r.do("POST /pay", "{}", "Connect-Protocol-Version: 1")
		r.do("POST /pay", "{}", "Connect-Protocol-Version: 1")
		assert.Len(t, r.sent(""), runs, label)
	}
}

func TestARefusedCallDoesNotFreeTheNotificationInItsBatch(t *testing.T) {
	const file = "{scope: single, routes: [{match: POST /rpc, intent: {ignore: [id]}, answers: [{where: {error.code: -32005}, effect: none}]}]}"
	r := newRig(t, file, func(w http.ResponseWriter, _ *http.Request) {
		io.WriteString(w, `[{"jsonrpc":"2.0","id":1,"error":{"code":-32005}}]`)
	})
	const batch = `[{"jsonrpc":"2.0","method":"pay"},{"jsonrpc":"2.0","id":1,"method":"mail"}]`
	r.do("POST /rpc", batch)
	assert.Equal(t, "outcome_unknown", r.do("POST /rpc", batch).code)
}
