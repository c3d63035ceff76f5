package idemmcp_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const modernMeta = `"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{}}`

func TestPrivateIDsAreOfTheClientsKind(t *testing.T) {
	for _, id := range []string{`1`, `"1"`} {
		_, g := newGuards(t, idemmcp.Config{})
		s := &script{tools: defaultTools, answer: numbered, rewrite: func(response string) string {
			got := parse(response).Get("id").Raw()
			_, err := strconv.ParseInt(got, 10, 32)
			assert.Equal(t, id == `1`, err == nil, got)
			assert.NotEqual(t, id, got)
			return response
		}}
		c := startStdio(t, g, s)
		assert.Contains(t, c.roundTrip(`{"jsonrpc":"2.0","id":`+id+`,"method":"tools/list"}`), `"id":`+id+`,"result"`)
		assert.Contains(t, c.roundTrip(`{"jsonrpc":"2.0","id":`+id+`,"method":"tools/call","params":{"name":"send"}}`), `"ran"`)
	}
}

func TestResponseThatIsSlightlyOffHoldsUpNoCall(t *testing.T) {
	replace := func(old, with string) func(string) string {
		return func(s string) string { return strings.Replace(s, old, with, 1) }
	}
	for name, tc := range map[string]struct {
		rewrite func(string) string
		verdict string
	}{
		"BOM":             {replace("{", "\uFEFF{"), "ran"},
		"text before":     {replace("{", `working "hard {...{`), "ran"},
		"JSON before":     {replace("{", `{"id":4,"level":"info"}{`), "ran"},
		"text after":      {func(s string) string { return s + "done}" }, "ran"},
		"NaN":             {replace(`"content"`, `"structuredContent":{"a":[NaN,-Infinity,Infinity]},"content"`), "ran"},
		"a tab in text":   {replace(`"content"`, "\"x\":\"\t\",\"content\""), "ran"},
		"no version":      {replace(`"jsonrpc":"2.0",`, ""), "ran"},
		"a null method":   {replace(`"result"`, `"method":null,"result"`), "ran"},
		"the id as text":  {func(s string) string { return replace(`,"result"`, `","result"`)(replace(`"id":`, `"id":"`)(s)) }, "ran"},
		"the id as float": {replace(`,"result"`, `.0,"result"`), "ran"},
		"not JSON":        {replace(`"content"`, `'content'`), "outcome_unknown"},
		"cut off":         {replace(`1"}]}}`, ""), "outcome_unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
				r.set(func() { r.rewrite = tc.rewrite })
				start := time.Now()
				got := r.call("send", toAlice)
				assert.Equal(t, tc.verdict, got.verdict)
				assert.Equal(t, tc.verdict == "ran", got.texts[0] == "call 1")
				assert.Zero(t, time.Since(start), "on the fake clock")
				r.call("send", toAlice)
				assert.Equal(t, 1, r.count())
			})
		})
	}
}

func TestMendingLeavesTextAlone(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pieces := []string{"NaN", "-Infinity", `"`, `\`, "{", "}", "é", " ", `{"jsonrpc":`}
	eachFront(t, sendGuarded, func(t *testing.T, r *rig) {
		for i := range 100 {
			text := ""
			for range random.IntN(12) {
				text += pieces[random.IntN(len(pieces))]
			}
			r.set(func() {
				r.answer = func(jsontree.Value, int) string {
					return fmt.Sprintf(`"result":{"content":[{"type":"text","text":%q}],"n":NaN}`, text)
				}
			})
			got := r.call("send", fmt.Sprintf(`{"n":%d}`, i))
			assert.Equal(t, []string{text}, got.texts)
			assert.Equal(t, "null", got.Get("result").Get("n").Raw())
		}
	})
}

func TestServersLogIsNotTakenForItsResponse(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := &script{tools: defaultTools, answer: numbered, rewrite: func(response string) string {
			id := parse(response).Get("id").Raw()
			return fmt.Sprintf(`got {"jsonrpc":"2.0","method":"tools/call","id":%s}`+"\n"+`began {"tool":"send","id":%[1]s}`+"\n"+
				`{"id":%[1]s,"error":{"retrying":true}}`+"\nsending %s\n%[2]s", id, response)
		}}
		c := startStdio(t, g, s)
		assert.Equal(t, []string{"call 1"}, readReply(t, c.roundTrip(callMessage(1, "send", toAlice))).texts)
		assert.Equal(t, []string{"call 2"}, readReply(t, c.roundTrip(callMessage(2, "count", toAlice))).texts)
		time.Sleep(time.Minute)
		synctest.Wait()
		assert.Empty(t, c.toClient)

		s.set(func() { s.rewrite = func(response string) string { return "working..." + response } })
		assert.Regexp(t, `"id":3,"error".*mixed with other output`, c.roundTrip(callMessage(3, "count", toAlice)))
	})
}

func TestEmptyCursorEndsOnlyAnOlderList(t *testing.T) {
	_, g := newGuards(t, idemmcp.Config{})
	s := &script{tools: defaultTools, answer: numbered}
	h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Content-Type", "application/json")
		response := s.respond(strings.Replace(string(body), `"cursor":""`, `"cursor":"2"`, 1))
		io.WriteString(w, strings.Replace(response, `"nextCursor":"2"`, `"nextCursor":""`, 1))
	}))
	assert.Empty(t, readReply(t, post(h, callMessage(1, "count", `{}`, modernMeta)).Body.String()).verdict)
	assert.Equal(t, "ran", readReply(t, post(h, callMessage(1, "count", `{}`)).Body.String()).verdict)
}

func TestHandleIsReplayedOnlyToAClientThatKnowsIt(t *testing.T) {
	knowing := []string{`"task":{}`, strings.Replace(modernMeta, "{}", `{"extensions":{"io.modelcontextprotocol/tasks":{}}}`, 1)}
	for i, handle := range []string{`{"task":{"taskId":"t1"}`, `{"resultType":"task","taskId":"t1"`} {
		eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
			r.set(func() { r.answer = func(jsontree.Value, int) string { return `"result":` + handle + "}" } })
			r.call("send", toAlice, knowing[i])
			again := r.call("send", toAlice, knowing[i])
			assert.Equal(t, "replayed", again.verdict)
			assert.Contains(t, again.Raw(), handle)
			assert.Empty(t, again.texts)
			for _, other := range []string{knowing[1-i], modernMeta, `"_meta":{}`} {
				got := r.call("send", toAlice, other)
				assert.True(t, got.isError)
				assert.Contains(t, got.line(), `the task "t1"`)
				assert.NotContains(t, got.Raw(), "taskId")
			}
			assert.Equal(t, 1, r.count())
		})
	}
}

func TestDismissedConfirmationIsSavedUnlessErrorsHaveNoEffect(t *testing.T) {
	for noEffect, runs := range map[bool]int{false: 1, true: 2} {
		cfg := tools("send", idemmcp.Tool{Intent: &idempotency.Intent{Fields: []string{"to"}}, ErrorsHaveNoEffect: noEffect})
		eachFront(t, cfg, func(t *testing.T, r *rig) {
			r.set(func() {
				r.answer = func(jsontree.Value, int) string { return `"result":{"content":[],"isError":true}` }
			})
			r.call("send", toAlice)
			r.call("send", toAlice)
			assert.Equal(t, runs, r.count())
		})
	}
}

func TestLookUpRepeatsArgumentsInHeadersAsTheSDKWants(t *testing.T) {
	server := mcp.NewServer(&mcp.Implementation{Name: "mail"}, nil)
	server.AddTool(&mcp.Tool{Name: "send", InputSchema: map[string]any{"type": "object"}},
		func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
			return nil, &jsonrpc.Error{Code: -32603}
		})
	marked := func(kind, header string) map[string]string {
		return map[string]string{"type": kind, "x-mcp-header": header}
	}
	server.AddTool(&mcp.Tool{Name: "find", Annotations: &mcp.ToolAnnotations{ReadOnlyHint: true}, InputSchema: map[string]any{
		"type": "object", "properties": map[string]any{
			"to": marked("string", "To"), "n": marked("integer", "N"),
			"how": map[string]any{"type": "object", "properties": map[string]any{"urgent": marked("boolean", "Urgent")}},
		},
	}}, func(context.Context, *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: "true"}}}, nil
	})
	_, g := newGuards(t, tools("send", idemmcp.Tool{ReadBeforeWrite: true, Reconcile: &idemmcp.Lookup{
		Tool: "find", Arguments: map[string]string{"to": "to", "n": "n", "how": "how"}, Found: ".",
	}}))
	h := g.Middleware(mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true}))
	for _, to := range []string{"alice", "Zoë", " padded", "a\nb", "=?base64?eA==?="} {
		w := post(h, callMessage(1, "send", fmt.Sprintf(`{"to":%q,"n":7,"how":{"urgent":true}}`, to), modernMeta),
			"Content-Type", "application/json", "Accept", "application/json, text/event-stream",
			"Mcp-Protocol-Version", "2026-07-28", "Mcp-Method", "tools/call", "Mcp-Name", "send")
		assert.Equal(t, "reconciled", readReply(t, w.Body.String()).verdict, to)
	}
}

func TestErrorUnderAnHTTPStatusIsJudgedByItsBody(t *testing.T) {
	const afterTheTool = `"error":{"code":-32602,"message":"sent, but the result is invalid"}`
	for name, tc := range map[string]struct {
		status       int
		meta, answer string
		runs         int
	}{
		"after the tool":       {400, modernMeta, afterTheTool, 1},
		"under 404":            {404, modernMeta, afterTheTool, 1},
		"before the tool":      {400, modernMeta, `"error":{"code":-32020,"message":"header mismatch"}`, 2},
		"no JSON-RPC":          {400, modernMeta, "", 2},
		"a challenge":          {401, modernMeta, afterTheTool, 2},
		"an older transport's": {400, `"_meta":{}`, `"error":{"code":-32000,"message":"no session"}`, 2},
	} {
		t.Run(name, func(t *testing.T) {
			_, g := newGuards(t, sendGuarded)
			s := &script{tools: defaultTools, answer: func(jsontree.Value, int) string { return tc.answer }}
			h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.WriteHeader(tc.status)
				s.ServeHTTP(w, r)
			}))
			w := post(h, callMessage(1, "send", toAlice, tc.meta))
			assert.Equal(t, tc.status, w.Code)
			if tc.answer != "" {
				assert.Contains(t, w.Body.String(), `"id":1,"error"`)
			}
			post(h, callMessage(2, "send", toAlice, tc.meta))
			assert.Equal(t, tc.runs, s.count())
		})
	}
}

func TestRedirectNeverReachesTheClient(t *testing.T) {
	for name, tc := range map[string]struct {
		status       int
		to           string
		first, retry string
	}{
		"to a path":       {307, "/mcp/", "ran", "replayed"},
		"to this host":    {308, "http://example.com/mcp/", "ran", "replayed"},
		"to itself":       {307, "/mcp", "upstream_unreachable", "upstream_unreachable"},
		"to another host": {307, "http://other.example/mcp/?key=secret", "upstream_unreachable", "upstream_unreachable"},
		"after the work":  {303, "/mcp/", "outcome_unknown", "outcome_unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			_, g := newGuards(t, idemmcp.Config{})
			mux := http.NewServeMux()
			mux.Handle("/mcp", http.RedirectHandler(tc.to, tc.status))
			mux.Handle("/mcp/", &script{tools: defaultTools, answer: numbered})
			h := g.Middleware(mux)
			assert.Equal(t, tc.first, sendOver(t, h).verdict)
			assert.Equal(t, tc.retry, sendOver(t, h).verdict)

			w := post(h, `{"jsonrpc":"2.0","id":1,"method":"initialize"}`)
			assert.Empty(t, w.Header().Get("Location"))
			if where, _, _ := strings.Cut(tc.to, "?"); tc.first == "ran" {
				assert.Contains(t, w.Body.String(), `"result"`)
			} else {
				assert.Equal(t, http.StatusBadGateway, w.Code)
				assert.Contains(t, w.Body.String(), where+", which")
			}
		})
	}
}

func TestReplayGoesOnlyToACallerWhomTheServerLetsIn(t *testing.T) {
	for name, cfg := range map[string]idemmcp.Config{"listed": {}, "always guarded": sendGuarded, "hints distrusted": {DistrustHints: true}} {
		t.Run(name, func(t *testing.T) {
			const page = "https://app.example"
			cfg.Scope = func(*http.Request) string { return "alice" }
			_, g := newGuards(t, cfg)
			s := &script{tools: defaultTools, answer: func(jsontree.Value, int) string {
				return `"result":{"content":[],"structuredContent":{"secret":1}}`
			}}
			down := false
			h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				switch origin := r.Header.Get("Origin"); {
				case down:
					w.WriteHeader(http.StatusBadGateway)
				case r.Header.Get("Authorization") == "revoked":
					w.Header().Set("WWW-Authenticate", "Bearer")
					w.WriteHeader(http.StatusUnauthorized)
				case r.Host != "example.com":
					w.WriteHeader(http.StatusMisdirectedRequest)
				case origin != "" && origin != page:
					w.WriteHeader(http.StatusForbidden)
				default:
					w.Header().Set("Access-Control-Allow-Origin", origin)
					s.ServeHTTP(w, r)
				}
			}))
			call := callMessage(1, "send", toAlice)
			for _, verdict := range []string{"ran", "repeated"} {
				w := post(h, call, "Origin", page)
				require.Equal(t, verdict, readReply(t, w.Body.String()).verdict)
				assert.Equal(t, []string{page}, w.Header().Values("Access-Control-Allow-Origin"))
			}
			refused := func(status int, w *httptest.ResponseRecorder) {
				assert.Equal(t, status, w.Code)
				assert.NotContains(t, w.Body.String(), "secret")
				assert.Equal(t, status == 401, w.Header().Get("WWW-Authenticate") == "Bearer")
			}
			refused(401, post(h, call, "Authorization", "revoked"))
			refused(403, post(h, call, "Origin", "https://other.example"))
			w := httptest.NewRecorder()
			h.ServeHTTP(w, httptest.NewRequest("POST", "http://other.example/mcp", strings.NewReader(call)))
			refused(421, w)

			down = true
			refused(503, post(h, call, "Origin", "https://other.example"))
			assert.Equal(t, "repeated", sendOver(t, h).verdict)
			assert.Equal(t, 1, s.count())
		})
	}
}
