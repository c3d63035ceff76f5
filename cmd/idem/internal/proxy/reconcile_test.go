package proxy_test

import (
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func lookUpFirst(reconcile string) string {
	return `{scope: {header: X-Tenant}, routes: [{match: POST /pay, intent: {fields: [invoice]}, read_before_write: true, reconcile: {` + reconcile + `}}]}`
}

const (
	tenant     = "X-Tenant: acme"
	absent     = "absent"
	cannotTell = "cannot tell"
)

// pay returns the body that the look-up found, or what else it concluded.
func (r *rig) pay(invoice string) string {
	a := r.do("POST /pay", `{"amount":5,"invoice":`+invoice+`}`, tenant)
	switch {
	case len(r.sent("POST")) > 0:
		return absent
	case a.code == "reconcile_failed":
		return cannotTell
	}
	return a.body
}

func TestALookUpSaysAbsentOnlyWhenItIsSure(t *testing.T) {
	const (
		byStatus = `get: "/find/{invoice}", found: ., absent: 404`
		byList   = `get: "/find?q={invoice}", list: data.items, more: has_more`
		byCursor = `get: "/find?q={invoice}", list: data, more: "paging.next?"`
		byMember = `get: "/find/{invoice}", absent: 404, found: payment.id`
		byItem   = `get: /find, list: ., more: none, where: {ref.no: invoice}`
	)
	for _, tc := range []struct {
		reconcile  string
		status     int
		body, link string
		want       string
	}{
		{byStatus, 200, `{"amount":9}`, "", `{"amount":9}`},
		{byStatus, 404, "", "", absent},
		{byStatus, 410, "", "", cannotTell},
		{byStatus, 302, "", "", cannotTell},
		{byStatus, 401, "", "", cannotTell},
		{byStatus, 202, "", "", cannotTell},
		{byStatus, 200, strings.Repeat("x", 4<<20+1), "", cannotTell},
		{byList, 200, `{"data":{"items":[{"id":1},{"id":2}]}}`, "", `{"id":1}`},
		{byList, 200, `{"data":{"items":[]},"has_more":false,"next":null,"total":0}`, "", absent},
		{byList, 404, `{"data":{"items":[]}}`, "", cannotTell},
		{byList, 200, `{"data":{}}`, "", cannotTell},
		{byList, 200, `{"data":{"items":null}}`, "", cannotTell},
		{byList, 200, `{"data":{"items":[{}],"items":[]}}`, "", cannotTell},
		{byList, 200, `<html>`, "", cannotTell},
		{byList, 200, `{"data":{"items":[]},"has_more":true}`, "", cannotTell},
		{byList, 200, `{"data":{"items":[]}}`, "", cannotTell},
		{byList, 200, `{"data":{"items":[]},"has_more":"0"}`, "", cannotTell},
		{byList, 200, `{"data":{"items":[]},"has_more":null}`, "", absent},
		{byCursor, 200, `{"data":[]}`, "", absent},
		{byCursor, 200, `{"data":[],"paging":null}`, "", absent},
		{byCursor, 200, `{"data":[],"paging":{"previous":"a"}}`, "", absent},
		{byCursor, 200, `{"data":[],"paging":{"next":""}}`, "", absent},
		{byCursor, 200, `{"data":[],"paging":{"next":"b"}}`, "", cannotTell},
		{byCursor, 200, `{"data":[],"paging":{"next":"b","next":null}}`, "", cannotTell},
		{byCursor, 200, `{"data":[],"paging":"b"}`, "", cannotTell},
		{byMember, 200, `{"payment":{"id":"p"}}`, "", `{"payment":{"id":"p"}}`},
		{byMember, 200, `{"payments":[],"environment":"production"}`, "", cannotTell},
		{byMember, 200, `{"payment":{"id":null}}`, "", cannotTell},
		{byMember, 200, `{"payment":{"id":""}}`, "", cannotTell},
		{byMember, 200, `{"payment":{"id":0.0}}`, "", cannotTell},
		{byMember, 200, `{"payment":{"id":false}}`, "", cannotTell},
		{byMember, 200, `{"payment":{"id":[ ]}}`, "", cannotTell},
		{byMember, 200, `<html>`, "", cannotTell},
		{byMember, 200, ``, "", cannotTell},
		{byItem, 200, `[]`, `</find?page=1>; rel="prev", </next>; rel="first"`, absent},
		{byItem, 200, `[{"ref":{"no":1}},{"ref":{"no":7e1},"amount":9}]`, "", `{"ref":{"no":7e1},"amount":9}`},
		{byItem, 200, `[{"ref":{"no":1}}]`, "", absent},
		{byItem, 200, `[{"ref":{"no":1}}]`, `</find?page=2>; rel="next"`, cannotTell},
		{byItem, 200, `[{"number":70}]`, "", cannotTell},
		{byItem, 200, `[{"ref":{"no":"0070"}}]`, "", cannotTell},
	} {
		r := newRig(t, lookUpFirst(tc.reconcile), func(w http.ResponseWriter, req *http.Request) {
			if req.Method == http.MethodGet {
				w.Header().Set("Link", tc.link)
				w.WriteHeader(tc.status)
				io.WriteString(w, tc.body)
			}
		})
		assert.Equal(t, tc.want, r.pay(`"70"`), "%s: %d %.80s", tc.reconcile, tc.status, tc.body)
	}
}

func TestAValueCannotChangeTheLookUpsPath(t *testing.T) {
	for _, tc := range []struct{ get, invoice, uri, want string }{
		{"/find/{invoice}", `"a?b#c d%"`, "/find/a%3Fb%23c%20d%25", absent},
		{"/find/{invoice}", `"{invoice}"`, "/find/%7Binvoice%7D", absent},
		{"/find/{invoice}", `"2026/1"`, "/find/2026%2F1", cannotTell},
		{"/find?n={invoice}", `"../a&b=c+"`, "/find?n=..%2Fa%26b%3Dc%2B", absent},
		{"/find/{invoice}", `".."`, "", cannotTell},
		{"/find/{invoice}", `"."`, "", cannotTell},
		{"/find/{invoice}", `"a/../../b"`, "", cannotTell},
		{"/find/{invoice}", `["a","b"]`, "", cannotTell},
		{"/find/{invoice}", strconv.Quote(strings.Repeat("x", 9000)), "", cannotTell},
	} {
		r := newRig(t, lookUpFirst(`found: ., absent: 404, get: "`+tc.get+`"`), http.NotFound)
		assert.Equal(t, tc.want, r.pay(tc.invoice), tc.invoice)
		uri := ""
		for _, req := range r.sent("GET") {
			uri += req.RequestURI
		}
		assert.Equal(t, tc.uri, uri)
	}
}

func TestALookUpHasTheCallersCredentialsAndNothingOfTheWrite(t *testing.T) {
	r := newRig(t, lookUpFirst(`get: "/find/{invoice}", found: ., absent: 404, status: 201`), func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Set-Cookie", "a=b")
		io.WriteString(w, "paid")
	})
	kept := []string{tenant, "Authorization: Bearer t", "Cookie: s=1", "X-Account: 7"}
	dropped := []string{key, "X-Idempotency-Key: k", "If-None-Match: *", "Range: bytes=0-1", "Content-Type: application/json", "X-Http-Method-Override: POST"}
	a := r.do("POST /pay", `{"invoice":"A-7"}`, append(dropped, kept...)...)
	assert.Equal(t, []any{201, "paid", ""}, []any{a.StatusCode, a.body, a.Header.Get("Set-Cookie")})

	require.Len(t, r.sent(""), 1)
	var header strings.Builder
	r.sent("GET")[0].Header.Write(&header)
	for _, h := range kept {
		assert.Contains(t, header.String(), h)
	}
	for _, h := range append(dropped, "Content-Length") {
		assert.NotContains(t, header.String(), h)
	}
}

func TestALookUpSpellsANumberAsTheLostAttemptDid(t *testing.T) {
	const file = `{scope: single, routes: [{match: POST /pay, intent: {fields: [invoice]}, reconcile: {get: "/find/{invoice}", found: ., absent: 404}}]}`
	for _, tc := range []struct {
		first, retry, codes string
		posts, gets         int
	}{
		{`7`, `7.0`, "outcome_unknown outcome_unknown", 1, 0},
		{`1000`, `1e3`, "outcome_unknown outcome_unknown", 1, 0},
		{`7.0`, `7`, "intent_invalid outcome_unknown", 1, 0},
		{`-0`, `7.50`, "intent_invalid intent_invalid", 0, 0},
		{`"7.0"`, `"7"`, "outcome_unknown request_mismatch", 1, 0},
		{`"2026.10"`, `"2026.10"`, "outcome_unknown in_progress", 1, 1},
		{`-0.5`, `-0.5`, "outcome_unknown in_progress", 1, 1},
	} {
		r := newRig(t, strings.Replace(file, "intent:", "wait: 0, intent:", 1), func(w http.ResponseWriter, req *http.Request) {
			if req.Method == http.MethodPost {
				hangUp(w, "")
				return
			}
			http.NotFound(w, req)
		})
		pay := func(invoice string) string { return r.do("POST /pay", `{"amount":5.00,"invoice":`+invoice+`}`).code }
		assert.Equal(t, tc.codes, pay(tc.first)+" "+pay(tc.retry), tc.first)
		assert.Len(t, r.sent("POST"), tc.posts, tc.first)
		assert.Len(t, r.sent("GET"), tc.gets, tc.first)
	}

	r := newRig(t, file, created)
	r.do("POST /pay", `{"invoice":7}`)
	assert.True(t, r.do("POST /pay", `{"invoice":7.0}`).replayed)

	r = newRig(t, lookUpFirst(`get: "/find/{invoice}", found: ., absent: 404`), http.NotFound)
	a := r.do("POST /pay", `{"invoice":7.0}`, tenant)
	assert.Equal(t, []any{400, "intent_invalid", ""}, []any{a.StatusCode, a.code, a.Header.Get("Retry-After")})
	assert.Empty(t, r.sent(""))
}

func TestAbsentIsBelievedOnlyIfTheLookUpCarriesTheWritesQuery(t *testing.T) {
	const byPath = `found: ., absent: 404, get: "/find/{invoice}"`
	for _, tc := range []struct {
		reconcile, query, uri string
		runs                  int
	}{
		{byPath, "account=eu", "/find/A", 0},
		{byPath, "invoice=A&trace=1&trace[at]=2", "/find/A", 1},
		{byPath + ", forward_query: [account]", "account=e%26u&account=b", "/find/A?account=e%26u&account=b", 1},
		{byPath + ", forward_query: [account]", "account=eu&key=k", "/find/A?account=eu", 0},
		{`found: ., absent: 404, get: "/find?n={invoice}&account=eu"`, "account=eu", "/find?n=A&account=eu", 1},
		{`found: ., absent: 404, get: "/find?n={invoice}&account=eu"`, "account=us", "/find?n=A&account=eu", 0},
		{`list: ., more: none, get: "/list?n={invoice}"`, "account=eu", "/list?n=A", 0},
		{`list: ., more: none, get: "/list?n={invoice}", forward_query: [account]`, "account=eu", "/list?n=A&account=eu", 1},
	} {
		r := newRig(t, strings.Replace(lookUpFirst(tc.reconcile), "[invoice]", "[invoice], ignore: [trace]", 1), func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path != "/list" {
				w.WriteHeader(http.StatusNotFound)
			}
			io.WriteString(w, "[]")
		})
		r.do("POST /pay?"+tc.query, `{"invoice":"A"}`, tenant)
		require.Len(t, r.sent("GET"), 1, tc)
		assert.Equal(t, tc.uri, r.sent("GET")[0].RequestURI)
		assert.Len(t, r.sent("POST"), tc.runs, tc)
	}
}

func TestALookUpFindsOnlyIfItAsksByAllOfTheIntent(t *testing.T) {
	for _, tc := range []struct {
		intent, get string
		finds       bool
	}{
		{`name: pay, fields: [invoice]`, "/{invoice}", true},
		{`name: pay, fields: [invoice, amount]`, "/{invoice}", false},
		{`name: pay, fields: [invoice], headers: [X-Task]`, "/{invoice}", false},
		{`name: pay, fields: [invoice], headers: [X-Task]`, "/{invoice}?task={X-Task}", true},
		{`fields: [invoice]`, "/{invoice}", false},
		{`fields: [invoice]`, "/{account}/{invoice}", true},
		{``, "/{account}/{invoice}", false},
		{`ignore: [amount]`, "/{account}/{invoice}", true},
	} {
		file := `{scope: single, routes: [{match: "POST /{account}/pay", labels: [invoice], intent: {` + tc.intent + `}, ` +
			`read_before_write: true, reconcile: {get: "` + tc.get + `", absent: 404, found: invoice}}]}`
		pay := func(r *rig) string { return r.do("POST /eu/pay", `{"invoice":"A","amount":5}`, "X-Task: 2").code }

		r := newRig(t, file, func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, `{"invoice":"A","amount":5}`) })
		assert.Equal(t, map[bool]string{false: "reconcile_failed"}[tc.finds], pay(r), tc)
		assert.Empty(t, r.sent("POST"), tc)
		assert.Equal(t, strings.NewReplacer("{account}", "eu", "{invoice}", "A", "{X-Task}", "2").Replace(tc.get), r.sent("GET")[0].RequestURI)

		r = newRig(t, file, http.NotFound)
		pay(r)
		assert.Len(t, r.sent("POST"), 1, tc)
	}
}

func TestACorrectionIsLookedUpOnlyByWhatItCannotHaveChanged(t *testing.T) {
	for forward, want := range map[string]string{"": "in_progress", ", forward_query: [account]": "request_mismatch"} {
		file := strings.Replace(lookUpFirst(`get: "/{invoice}", absent: 404, found: id`+forward), "read_before_write: true", "wait: 0", 1)
		r := newRig(t, file, func(w http.ResponseWriter, req *http.Request) {
			w.WriteHeader(map[string]int{"POST": 500, "GET": 404}[req.Method])
		})
		r.do("POST /pay", `{"invoice":"A","amount":5}`, tenant)
		assert.Equal(t, want, r.do("POST /pay", `{"invoice":"A","amount":6}`, tenant).code)
	}
}

func TestANamedCredentialReachesTheLookUp(t *testing.T) {
	r := newRig(t, "{credentials: [content-token], "+lookUpFirst(`get: "/find/{invoice}", found: ., absent: 404`)[1:], http.NotFound)
	r.do("POST /pay", `{"invoice":"A-7"}`, tenant, "Content-Token: t")
	require.Len(t, r.sent("GET"), 1)
	assert.Equal(t, "t", r.sent("GET")[0].Header.Get("Content-Token"))
}
