package idemmcp_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
)

func rpcError(code int, message string) string {
	return fmt.Sprintf(`"error":{"code":%d,"message":%q}`, code, message)
}

func TestOnlyAnErrorFromBeforeTheToolFreesTheKey(t *testing.T) {
	for last, runs := range map[string]int{
		`"error":{"code":-32042,"message":"sign in","data":{"elicitations":[]}}`:   2,
		rpcError(-32602, `unknown tool "send"`):                                    1,
		rpcError(-32602, `unknown tool "log_contact"`):                             1,
		rpcError(-32602, "Unknown tool: send_copy"):                                1,
		rpcError(-32602, "MCP error -32602: MCP error -32602: Tool send disabled"): 1,
		rpcError(-32602, "Invalid request parameters"):                             1,
		rpcError(-32602, "Invalid params: invalid literal for int()"):              1,
		rpcError(-32601, "Method not found"):                                       1,
		rpcError(-32600, "Sampling not supported"):                                 1,
		rpcError(-32022, `sent, but: calling "tools/call": unsupported version`):   1,
	} {
		eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
			r.answer = always(last)
			r.call("send", toAlice)
			r.call("send", toAlice)
			assert.Equal(t, runs, r.count(), last)
		})
	}
}

var byRecipient = &idempotency.Intent{Fields: []string{"to"}}

const timedOut = `"result":{"content":[{"type":"text","text":"{\"why\":\"timed out\"}"}],"isError":true}`

func TestErrorUnderAnIntentIsUnknownUnlessVouchedFor(t *testing.T) {
	for retry, tool := range map[string]idemmcp.Tool{
		"The server said": {},
		"Not run again":   {ErrorsAreDone: true},
		"call 2":          {ErrorsAreDone: true, Answers: []idemmcp.Answer{{Where: map[string][]string{"why": {"timed out"}}, Effect: idempotency.EffectNone}}},
	} {
		tool.Intent = byRecipient
		eachFront(t, tools("send", tool), func(t *testing.T, r *rig) {
			r.answer = always(timedOut)
			assert.Equal(t, []string{`{"why":"timed out"}`}, r.call("send", toAlice).texts)
			r.set(func() { r.answer = numbered })
			assert.Contains(t, r.call("send", toAlice).line(), retry)
		})
	}
}

func TestCallThatTheListRulesOutTakesNoKey(t *testing.T) {
	eachFront(t, tools("send", idemmcp.Tool{Intent: byRecipient}), func(t *testing.T, r *rig) {
		r.tools = `{"name":"other","inputSchema":{}}`
		assert.Contains(t, r.call("send", `{"to":"a"}`).Raw(), "Unknown tool")
		r.set(func() { r.tools = `{"name":"send","inputSchema":{"required":["body"]}}` })
		assert.Contains(t, r.call("send", `{"to":"a"}`).line(), "body")
		assert.Equal(t, "call 1", r.call("send", `{"to":"a","body":"b"}`).line())

		r.set(func() { r.answer = always(rpcError(-32602, "no")) })
		r.call("gone", toAlice)
		r.call("gone", toAlice)
		assert.Equal(t, 3, r.count())
	})
}

func TestEffectsOverrideWhatACodeMeans(t *testing.T) {
	cfg := tools("send", idemmcp.Tool{Effects: map[int]idempotency.Effect{
		-32000: idempotency.EffectNone, -32001: idempotency.EffectDone, -32603: idempotency.EffectUnknown,
	}})
	for code, retry := range map[int]string{-32000: `"message":"no"}`, -32001: "Not run again", -32603: "outcome_unknown", -32800: "outcome_unknown"} {
		eachFront(t, cfg, func(t *testing.T, r *rig) {
			r.answer = always(rpcError(code, "no"))
			r.call("send", toAlice)
			assert.Contains(t, r.call("send", toAlice).Raw(), retry)
			assert.Equal(t, code == -32000, r.count() == 2)
		})
	}
	err := idemmcp.Tool{ErrorsAreUnknown: true, ErrorsHaveNoEffect: true, Effects: map[int]idempotency.Effect{1: 0}}.Validate("send")
	assert.ErrorContains(t, err, "rule each other out")
	assert.ErrorContains(t, err, "the code 1 in Effects")
}

func TestServersMessageIsLogged(t *testing.T) {
	for last, want := range map[string]string{
		rpcError(-32000, "call sign_in\nfirst"):                                    `WARN.*code=-32000 tool=send error="call sign_in\\nfirst"`,
		rpcError(-32603, "boom"):                                                   `INFO.*code=-32603 tool=send error=boom`,
		`"result":{"content":[{"type":"text","text":"timed out"}],"isError":true}`: `WARN.*tool=send error="timed out"`,
	} {
		bubble(t, func(t *testing.T) {
			g, log := logging(t, tools("send", idemmcp.Tool{ErrorsAreUnknown: true}))
			post(g.Middleware(&script{tools: defaultTools, answer: always(last)}), callMessage(1, "send", toAlice))
			assert.Regexp(t, want, log.String())
		})
	}
}

// After its effect the tool makes a call of its own, whose code the SDK sends as the tool's.
func TestInnerCallsErrorDoesNotFreeTheKey(t *testing.T) {
	connect := func(t *testing.T, transport mcp.Transport) *mcp.ClientSession {
		session, err := mcp.NewClient(&mcp.Implementation{Name: "client"}, nil).Connect(t.Context(), transport, nil)
		require.NoError(t, err)
		t.Cleanup(func() { session.Close() })
		return session
	}
	near, far := mcp.NewInMemoryTransports()
	_, err := mcp.NewServer(&mcp.Implementation{Name: "crm"}, nil).Connect(t.Context(), far, nil)
	require.NoError(t, err)
	crm := connect(t, near)

	for name, inner := range map[string]func(context.Context, *mcp.CallToolRequest) error{
		"to another server": func(ctx context.Context, _ *mcp.CallToolRequest) error {
			_, err := crm.CallTool(ctx, &mcp.CallToolParams{Name: "send"})
			return err
		},
		"to the client": func(ctx context.Context, r *mcp.CallToolRequest) error {
			_, err := r.Session.CreateMessage(ctx, &mcp.CreateMessageParams{MaxTokens: 5}) //nolint:staticcheck // servers still do
			return err
		},
	} {
		for _, stateless := range []bool{false, true} { // a stateless server sends -32602 with HTTP 400
			t.Run(fmt.Sprint(name, ", stateless ", stateless), func(t *testing.T) {
				var sent atomic.Int32
				server := mcp.NewServer(&mcp.Implementation{Name: "mail"}, nil)
				server.AddTool(&mcp.Tool{Name: "send", InputSchema: map[string]any{"type": "object"}},
					func(ctx context.Context, r *mcp.CallToolRequest) (*mcp.CallToolResult, error) {
						sent.Add(1)
						return nil, inner(ctx, r)
					})
				_, g := newGuards(t, idemmcp.Config{})
				front := httptest.NewServer(g.Middleware(mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: stateless})))
				t.Cleanup(front.Close)
				session := connect(t, &mcp.StreamableClientTransport{Endpoint: front.URL})
				for range 3 {
					_, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "send"})
					require.Error(t, err)
				}
				assert.EqualValues(t, 1, sent.Load())
			})
		}
	}
}
