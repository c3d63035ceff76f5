package idemmcp_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// sendGuarded spares an endpoint the guard's own tools/list.
var sendGuarded = tools("send", idemmcp.Tool{Mode: idemmcp.ModeGuarded})

func sendOver(t *testing.T, h http.Handler, headers ...string) reply {
	t.Helper()
	w := post(h, callMessage(1, "send", toAlice), headers...)
	assert.Equal(t, http.StatusOK, w.Code)
	return readReply(t, w.Body.String())
}

func TestCallsAreScopedByCallerAndServerButNotBySession(t *testing.T) {
	s := &script{tools: defaultTools, answer: numbered}
	core, unscoped := newGuards(t, idemmcp.Config{})
	h := unscoped.Middleware(s)
	assert.Equal(t, "ran", sendOver(t, h, "Authorization", "alice", "Mcp-Session-Id", "1").verdict)
	assert.Equal(t, "replayed", sendOver(t, h, "Authorization", "alice", "Mcp-Session-Id", "2").verdict)
	stranger := sendOver(t, h, "Authorization", "bob")
	assert.Equal(t, "caller_mismatch", stranger.verdict)
	assert.NotContains(t, stranger.Raw(), "call 1")
	assert.Equal(t, "ran", sendOver(t, h, "Idempotency-Key", "k").verdict)

	for _, name := range []string{"one", "two"} {
		scoped, err := idemmcp.New(core, idemmcp.Config{Name: name, Scope: func(r *http.Request) string { return r.Header.Get("User") }})
		require.NoError(t, err)
		h = scoped.Middleware(s)
		assert.Equal(t, "ran", sendOver(t, h, "User", "alice").verdict)
		assert.Equal(t, "ran", sendOver(t, h, "User", "bob").verdict)
		assert.Equal(t, "scope_missing", sendOver(t, h).verdict)
	}
}

func TestWhatAnHTTPFailureMeans(t *testing.T) {
	status := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("WWW-Authenticate", "Bearer")
			w.WriteHeader(code)
		}
	}
	for name, tc := range map[string]struct {
		endpoint     http.HandlerFunc
		status, runs int
		verdict      string
	}{
		"401":                           {status(401), 401, 2, ""},
		"404":                           {status(404), 404, 2, ""},
		"202":                           {status(202), 200, 1, "outcome_unknown"},
		"502":                           {status(502), 200, 1, "outcome_unknown"},
		"503, as for a commit in doubt": {status(503), 200, 1, "outcome_unknown"},
		"never reached": {func(w http.ResponseWriter, r *http.Request) {
			idempotency.WriteError(w, r, idempotency.NewError(idempotency.ErrUpstreamUnreachable, idempotency.ID{}, ""))
		}, 200, 2, "upstream_unreachable"},
		"a stream that breaks": {func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			io.WriteString(w, `data: {"jsonrpc":"2.0"`)
			panic(http.ErrAbortHandler)
		}, 200, 1, "outcome_unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			_, g := newGuards(t, sendGuarded)
			runs := 0
			h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if body, _ := io.ReadAll(r.Body); strings.Contains(string(body), "tools/call") {
					runs++
				}
				tc.endpoint(w, r)
			}))
			for range 2 {
				w := post(h, callMessage(1, "send", toAlice))
				require.Equal(t, tc.status, w.Code)
				if tc.verdict == "" {
					assert.Equal(t, "Bearer", w.Header().Get("WWW-Authenticate"))
				} else {
					assert.Equal(t, tc.verdict, readReply(t, w.Body.String()).verdict)
				}
			}
			assert.Equal(t, tc.runs, runs)
		})
	}
}

func TestStreamThatEndsEarlyIsResumedByTheGuard(t *testing.T) {
	bubble(t, func(t *testing.T) {
		const progress = `{"jsonrpc":"2.0","method":"notifications/progress","params":{}}`
		var id string
		var seen []string
		_, g := newGuards(t, sendGuarded)
		h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			switch seen = append(seen, r.Method+r.Header.Get("Last-Event-ID")); len(seen) {
			case 1:
				body, _ := io.ReadAll(r.Body)
				id = parse(string(body)).Get("id").Raw()
				io.WriteString(w, "id: 1\nretry: 2000\ndata:\n\n")
			case 2:
				io.WriteString(w, "id: 2\ndata: "+progress+"\n\nid: 3\ndata: {\"half")
			case 3:
				w.WriteHeader(http.StatusConflict)
			default:
				fmt.Fprintf(w, "id: 3\ndata: {\"jsonrpc\":\"2.0\",\"id\":%s,\ndata: %s}\n\n", id, numbered(jsontree.Value{}, 1))
				<-r.Context().Done() // a server may keep the stream open
			}
		}))
		stream := post(h, callMessage(1, "send", toAlice)).Body.String()
		assert.Equal(t, []string{"POST", "GET1", "GET2", "GET2"}, seen)
		assert.Regexp(t, `^event: message\ndata: `+progress+`\n\nevent: message\ndata: .*"id":1,.*call 1.*\n\n$`, stream)
		assert.Equal(t, "call 1", sendOver(t, h).texts[0])
	})
}

func TestRunningCallHoldsUpRetriesRepeatsAndTheEndOfItsSession(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := &script{tools: defaultTools, answer: func(params jsontree.Value, n int) string {
			time.Sleep(time.Minute)
			return numbered(params, n)
		}}
		start, closedAfter := time.Now(), make(chan time.Duration, 1)
		_, g := newGuards(t, idemmcp.Config{})
		h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodDelete {
				closedAfter <- time.Since(start)
				return
			}
			s.ServeHTTP(w, r)
		}))
		go sendOver(t, h, "Mcp-Session-Id", "s")
		synctest.Wait()
		r := httptest.NewRequest(http.MethodDelete, "/mcp", nil)
		r.Header.Set("Mcp-Session-Id", "s")
		go h.ServeHTTP(httptest.NewRecorder(), r)

		busy := sendOver(t, h)
		assert.Equal(t, "in_progress", busy.verdict)
		assert.True(t, busy.isError)
		assert.Contains(t, busy.line(), "It has not failed")
		assert.Contains(t, post(h, callMessage(2, "send", repeatOf(busy.id))).Body.String(), "in_progress")
		assert.Equal(t, time.Minute, <-closedAfter)
		assert.Equal(t, 1, s.count())
	})
}

func TestCallInTheBodyOfAGetIsNotPassedOn(t *testing.T) {
	_, g := newGuards(t, idemmcp.Config{})
	got := "not called"
	h := g.Middleware(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		got = string(body)
	}))
	h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/mcp", strings.NewReader(callMessage(1, "send", toAlice))))
	assert.Empty(t, got)
}

func TestURLTellsCallersApartWithoutAScope(t *testing.T) {
	_, g := newGuards(t, idemmcp.Config{})
	h := g.Middleware(&script{tools: defaultTools, answer: numbered})
	for i, target := range []string{"/mcp?key=alice", "/mcp?key=bob", "/bob/mcp?key=alice"} {
		w := httptest.NewRecorder()
		h.ServeHTTP(w, httptest.NewRequest("POST", target, strings.NewReader(callMessage(1, "send", toAlice))))
		assert.Equal(t, i > 0, readReply(t, w.Body.String()).verdict == "caller_mismatch", target)
	}
}

func TestOnlyUTF8IsPassedOn(t *testing.T) {
	_, g := newGuards(t, idemmcp.Config{})
	h := g.Middleware(&script{})
	for label, status := range map[string]int{
		`application/json; charset="UTF-8"`: 200, "application/json;charset=utf-7": 400, "a/b; charset=utf-8; Charset=utf-7": 400,
	} {
		assert.Equal(t, status, post(h, `{"id":1,"method":"tools+AC8-call"}`, "Content-Type", label).Code, label)
	}
}

func TestCallRunsOnlyWhereItsRetryWillFindIt(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := &script{tools: defaultTools, answer: func(params jsontree.Value, n int) string {
			time.Sleep(time.Second)
			if n%2 == 1 {
				return `"error":{"code":-32020,"message":"Tool send disabled"}`
			}
			return numbered(params, n)
		}}
		_, g := newGuards(t, sendGuarded)
		h := g.Middleware(s)
		whileRunning := func(running, waiting string) reply {
			go post(h, callMessage(1, "send", running))
			synctest.Wait()
			return readReply(t, post(h, callMessage(2, "send", waiting)).Body.String())
		}
		_, twin := newGuards(t, sendGuarded)
		id := sendOver(t, twin.Middleware(&script{answer: numbered})).id

		// One that names the running attempt does not take its place.
		assert.Equal(t, "request_canceled", whileRunning(toAlice, repeatOf(id)).verdict)
		assert.Equal(t, "ran", sendOver(t, h).verdict)
		// A plain retry does not take that of a repeat.
		assert.Equal(t, "request_canceled", whileRunning(repeatOf(id), toAlice).verdict)
		assert.Equal(t, "replayed", sendOver(t, h).verdict)
		assert.Equal(t, 3, s.count())
	})
}

func TestClosingASessionFailsItsOpenElicitation(t *testing.T) {
	bubble(t, func(t *testing.T) {
		answers := make(chan string)
		_, g := newGuards(t, sendGuarded)
		h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if strings.Contains(string(body), "tools/call") {
				w.Header().Set("Content-Type", "text/event-stream")
				io.WriteString(w, `data: {"jsonrpc":"2.0","id":1,"method":"elicitation/create"}`+"\n\n")
				fmt.Fprintf(w, "data: {\"id\":%s,\"result\":{\"got\":%s}}\n\n", parse(string(body)).Get("id").Raw(), <-answers)
			} else if len(body) > 0 {
				answers <- string(body)
			}
		}))
		r := httptest.NewRequest(http.MethodDelete, "/mcp", nil)
		r.Header.Set("Mcp-Session-Id", "s")
		time.AfterFunc(time.Second, func() { h.ServeHTTP(httptest.NewRecorder(), r) })
		assert.Regexp(t, `no longer there.*"verdict":"ran"`, post(h, callMessage(1, "send", toAlice), "Mcp-Session-Id", "s").Body.String())
	})
}
