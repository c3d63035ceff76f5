package proxy_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestAWriteIsNotSentAgainWhenAReusedConnectionDies(t *testing.T) {
	for _, tc := range []struct{ name, line, body, header string }{
		{"keyed", "POST /drop", "{}", key},
		{"keyed and empty", "POST /drop", "", key},
		{"unguarded with the other key header", "POST /drop", "", "X-Idempotency-Key: k"},
		{"an unguarded method", "DELETE /drop", "", key},
		{"a guarded GET", "GET /drop", "", key},
		{"a keyless GET on its route", "GET /drop", "", "A: b"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := newRig(t, "routes: [{match: GET /drop}]", func(w http.ResponseWriter, req *http.Request) {
				if req.URL.Path == "/drop" {
					hangUp(w, "")
				}
			})
			r.do("OPTIONS /warm", "")
			assert.Equal(t, "outcome_unknown", r.do(tc.line, tc.body, tc.header).code)
			require.Len(t, r.sent(""), 2)
			name, value, _ := strings.Cut(tc.header, ": ")
			assert.Equal(t, value, r.sent("")[1].Header.Get(name))
		})
	}
}

func TestConnectionsAreReused(t *testing.T) {
	r := newRig(t, noRoutes, created)
	for i := range 20 {
		r.do("POST /a", strings.Repeat("x", i%2), "Idempotency-Key: "+strconv.Itoa(i))
	}
	connections := map[string]bool{}
	for _, req := range r.sent("") {
		connections[req.RemoteAddr] = true
	}
	assert.Less(t, len(connections), 10)
}

func TestAnUnreachableUpstreamLeavesTheKeyFree(t *testing.T) {
	addr := "127.0.0.1:" + strconv.Itoa(testenv.FreePort(t))
	r := &rig{t: t, front: httptest.NewServer(newProxy(t, "http://"+addr, noRoutes, 0))}
	defer r.front.Close()
	for _, line := range []string{"POST /a", "PUT /a", "GET /a"} {
		a := r.do(line, "{}", key)
		assert.Equal(t, 502, a.StatusCode)
		assert.Equal(t, "upstream_unreachable", a.code)
	}
	l, err := net.Listen("tcp", addr)
	require.NoError(t, err)
	defer l.Close()
	go http.Serve(l, http.HandlerFunc(created))
	assert.Equal(t, 201, r.do("POST /a", "{}", key).StatusCode)
}

func TestABrokenAnswerIsUnknownAndNeverRunsAgain(t *testing.T) {
	const ok = "HTTP/1.1 200 OK\r\n"
	for name, tc := range map[string]struct {
		raw     string
		aborted bool
	}{
		"dropped":          {raw: ""},
		"not HTTP":         {raw: "hello\r\n\r\n"},
		"cut in a header":  {raw: ok + "Content-Le"},
		"short":            {raw: ok + "Content-Length: 9\r\n\r\nabc"},
		"cut in chunks":    {raw: ok + "Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n"},
		"unframed JSON":    {raw: ok + "Content-Type: application/json\r\n\r\n{\"id\":"},
		"a stream":         {raw: ok + "Content-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n", aborted: true},
		"past the limit":   {raw: ok + "Content-Length: 999\r\n\r\n" + strings.Repeat("x", 500), aborted: true},
		"a refusal cut in": {raw: "HTTP/1.1 401 No\r\nContent-Length: 9\r\n\r\nabc"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "routes: [{match: /a, max_response_bytes: 100}]", func(w http.ResponseWriter, _ *http.Request) { hangUp(w, tc.raw) })
			first, err := try(r.request("POST /a", "{}", key))
			if tc.aborted {
				require.Error(t, err)
			} else {
				require.NoError(t, err)
				assert.Equal(t, "outcome_unknown", first.code)
				assert.Contains(t, first.body, idempotency.RecordID("", "k").String())
			}
			assert.Equal(t, "outcome_unknown", r.do("POST /a", "{}", key).code)
			assert.Len(t, r.sent(""), 1)
		})
	}
}

func TestWholeAnswersAreReplayedInEveryFraming(t *testing.T) {
	for name, raw := range map[string]string{
		"length":   "Content-Length: 2\r\n\r\n{}",
		"chunks":   "Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n",
		"trailer":  "Trailer: Sum\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\nSum: 7\r\n\r\n",
		"unframed": "Content-Type: application/json\r\n\r\n{}",
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, noRoutes, func(w http.ResponseWriter, _ *http.Request) { hangUp(w, "HTTP/1.1 201 Created\r\n"+raw) })
			for i := range 2 {
				a := r.do("POST /a", strings.Repeat("x", 10_000), key)
				assert.Equal(t, []any{201, "{}", i == 1}, []any{a.StatusCode, a.body, a.replayed})
				assert.Equal(t, name == "trailer", a.Trailer.Get("Sum") == "7")
			}
		})
	}
}

func TestTheFirstCallerGetsAnAnswerPastTheLimitWhole(t *testing.T) {
	long := strings.Repeat("0123456789", 20_000)
	r := newRig(t, "routes: [{match: /a, max_response_bytes: 1KiB}]", func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, long) })
	assert.Equal(t, long, r.do("POST /a", "", key).body)
	assert.Equal(t, "response_not_kept", r.do("POST /a", "", key).code)
}

func TestAStatusSaysWhatHappened(t *testing.T) {
	const ran, replayed, unknown = "ran", "replayed", "outcome_unknown"
	for _, tc := range []struct {
		status              int
		effect, code, retry string
	}{
		{401, "", "", ran}, {403, "", "", ran}, {429, "", "", ran}, {307, "", "", ran},
		{502, "", "", unknown}, {504, "", "", unknown}, {500, "", "", replayed}, {400, "", "", replayed},
		{429, "429: done", "", replayed}, {500, "5xx: unknown", "", unknown}, {502, "502: none", "", ran},
		{502, "", "upstream_unreachable", ran}, {500, "5xx: none", unknown, unknown},
	} {
		r := newRig(t, "routes: [{match: /a, effect: {"+tc.effect+"}}]", func(w http.ResponseWriter, _ *http.Request) {
			if tc.code != "" {
				w.Header().Set("Idempotency-Error", tc.code)
			}
			w.WriteHeader(tc.status)
		})
		assert.Equal(t, tc.status, r.do("POST /a", "", key).StatusCode, tc)
		a := r.do("POST /a", "", key)
		got := a.code
		if len(r.sent("")) == 2 {
			got = ran
		} else if a.replayed {
			got = replayed
		}
		assert.Equal(t, tc.retry, got, tc)
	}
}

func TestAClientThatHangsUpDoesNotEndTheCall(t *testing.T) {
	ctx, leave := context.WithCancel(t.Context())
	left := make(chan struct{})
	r := newRig(t, noRoutes, func(w http.ResponseWriter, req *http.Request) {
		leave()
		<-left
		created(w, req)
	})
	_, err := try(r.request("POST /a", "{}", key).WithContext(ctx))
	require.Error(t, err)
	close(left)
	assert.Equal(t, 201, r.do("POST /a", "{}", key).StatusCode)
	assert.Len(t, r.sent(""), 1)
}

func TestStreamsAreLive(t *testing.T) {
	for _, tc := range []struct{ line, contentType string }{
		{"GET /a", "text/plain"}, {"PUT /a", "text/plain"}, {"POST /a", "text/event-stream"}, {"POST /a", "application/x-ndjson"},
	} {
		read := make(chan struct{})
		r := newRig(t, noRoutes, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", tc.contentType)
			io.WriteString(w, "one\n")
			w.(http.Flusher).Flush()
			<-read
		})
		resp, err := caller.RoundTrip(r.request(tc.line, "", key))
		require.NoError(t, err)
		line, _ := bufio.NewReader(resp.Body).ReadString('\n')
		assert.Equal(t, "one\n", line)
		close(read)
		resp.Body.Close()
	}
}

func TestASlowClientIsBounded(t *testing.T) {
	dial := func(r *rig, length int) net.Conn {
		conn, err := net.Dial("tcp", r.front.Listener.Addr().String())
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		fmt.Fprintf(conn, "POST /a HTTP/1.1\r\nHost: a\r\n%s\r\nContent-Length: %d\r\n\r\n", key, length)
		return conn
	}
	t.Run("in sending", func(t *testing.T) {
		r := newRigAt(t, "http://HOST", noRoutes, 50*time.Millisecond, created)
		_, err := io.ReadAll(dial(r, 10))
		require.NoError(t, err)
		assert.Empty(t, r.sent(""))
	})
	t.Run("in reading", func(t *testing.T) {
		done := make(chan error)
		r := newRigAt(t, "http://HOST", "routes: [{match: /a, max_response_bytes: 1}]", 50*time.Millisecond, func(w http.ResponseWriter, _ *http.Request) {
			_, err := w.Write(make([]byte, 64<<20))
			done <- err
		})
		dial(r, 0)
		assert.NoError(t, <-done)
	})
}

func TestUnguardedRequestsPassAsTheyAre(t *testing.T) {
	r := newRig(t, "routes: [{match: POST /tree/}]", created)
	for i, line := range []string{"GET //a/../b/./%2F?x=1;y=%zz", "POST /tree", "PUT /a"} {
		assert.Equal(t, 201, r.do(line, "", "X-Forwarded-For: 10.0.0.1", "X-Forwarded-Proto: https").StatusCode)
		got := r.sent("")[i]
		assert.Equal(t, line, got.Method+" "+got.RequestURI)
		assert.Empty(t, got.Header["Accept-Encoding"])
		assert.Equal(t, "10.0.0.1, 127.0.0.1", got.Header.Get("X-Forwarded-For"))
		assert.Equal(t, "https", got.Header.Get("X-Forwarded-Proto"))
	}
	assert.EqualValues(t, 2, r.proxy.UnguardedWrites())
}

func TestTheUpstreamsURLIsPutBeforeEachRequest(t *testing.T) {
	r := newRigAt(t, "http://me:pw@HOST/api?v=2", noRoutes, 0, func(w http.ResponseWriter, req *http.Request) {
		http.Redirect(w, req, "http://"+req.Host+"/api/b", http.StatusTemporaryRedirect)
	})
	assert.Equal(t, "/b", r.do("POST /a?x=1", "", key).Header.Get("Location"))
	assert.Equal(t, 400, r.do("POST /../api/a", "").StatusCode)
	require.Len(t, r.sent(""), 1)
	user, password, _ := r.sent("")[0].BasicAuth()
	assert.Equal(t, []string{"/api/a?v=2&x=1", "me", "pw"}, []string{r.sent("")[0].RequestURI, user, password})
}

func TestAWrongUpstreamIsRefusedWithoutItsPassword(t *testing.T) {
	for _, s := range []string{"me:secret@host", "ftp://me:secret@host", "http://me:secret%@host", "http://me:1/secret@host", "http://me:1#secret@host", "http://"} {
		_, err := proxy.ParseUpstream(s)
		require.Error(t, err, s)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestAScopeHeaderIsOnlyAClaimUnlessTrusted(t *testing.T) {
	for trusted, want := range map[string]string{"false": "caller_mismatch", "true": ""} {
		r := newRig(t, "scope: {header: X-Tenant, trusted: "+trusted+"}", created)
		r.do("POST /a", "", key, "X-Tenant: a", "Authorization: one")
		assert.Equal(t, want, r.do("POST /a", "", key, "X-Tenant: a", "Authorization: two").code)
		assert.Contains(t, r.do("POST /a", "", key, "X-Tenant: b", "X-Tenant: a").body, "is given twice")
		assert.Equal(t, "scope_missing", r.do("POST /a", "", key).code)
		assert.Len(t, r.sent(""), 1)
		assert.False(t, r.do("POST /a", "", key, "X-Tenant: b").replayed)
	}
}
