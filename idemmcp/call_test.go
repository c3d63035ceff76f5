package idemmcp_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	toAlice = `{"to":"alice"}`
	modern  = `"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","progressToken":7}`
)

func always(last string) func(jsontree.Value, int) string {
	return func(jsontree.Value, int) string { return last }
}

func tools(name string, tool idemmcp.Tool) idemmcp.Config {
	return idemmcp.Config{Tools: map[string]idemmcp.Tool{name: tool}}
}

func TestEqualCallIsARetryForTenMinutes(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		first := r.call("send", `{"to":"alice","n":9007199254740993}`)
		assert.Equal(t, []string{"call 1"}, first.texts)
		assert.Equal(t, "ran", first.verdict)
		assert.Equal(t, `{"name":"send","arguments":{"to":"alice","n":9007199254740993}}`, r.calls[0])

		time.Sleep(9 * time.Minute)
		retry := r.call("send", `{"n":9007199254740993, "to":"alice"}`, modern)
		assert.Equal(t, "call 1", retry.texts[0])
		assert.Contains(t, retry.line(), "2000-01-01T00:00:00Z. It was not repeated")
		assert.Equal(t, []string{"replayed", first.id}, []string{retry.verdict, retry.id})
		assert.Equal(t, "complete", retry.Get("result").Get("resultType").Text())
		assert.False(t, retry.isError)

		assert.Equal(t, "ran", r.call("send", `{"to":"alice","n":9007199254740992}`).verdict)
		assert.Equal(t, "ran", r.call("unlisted", `{"to":"alice","n":9007199254740993}`).verdict)
		time.Sleep(2 * time.Minute)
		assert.Equal(t, "ran", r.call("send", `{"to":"alice","n":9007199254740993}`).verdict)
	})
}

func TestReplayKeepsTheResultAsItWasWritten(t *testing.T) {
	const members = `"structuredContent":{"id":9007199254740993,"x":1.50},"novel":[1]`
	eachFront(t, idemmcp.Config{Repeats: idemmcp.RepeatsReplay}, func(t *testing.T, r *rig) {
		r.answer = always(`"result":{"content":[],` + members + `,"_meta":{"own":1}}`)
		for range 2 {
			got := r.call("send", toAlice).Get("result")
			assert.Contains(t, got.Raw(), members)
			assert.Equal(t, "1", got.Get("_meta").Get("own").Raw())
		}
	})
}

func TestExplicitKeyWinsOverTheArguments(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		assert.Equal(t, "ran", r.call("send", toAlice, `"idempotencyKey":"a"`).verdict)
		assert.Equal(t, "ran", r.call("send", toAlice, `"idempotencyKey":"b"`).verdict)
		time.Sleep(23 * time.Hour)
		assert.Equal(t, "replayed", r.call("send", toAlice, `"_meta":{"idempotencyKey":"a"}`).verdict)
		for verdict, got := range map[string]reply{
			"request_mismatch": r.call("send", `{"to":"bob"}`, `"idempotencyKey":"a"`),
			"key_invalid":      r.call("send", toAlice, `"idempotencyKey":7`),
		} {
			assert.Equal(t, verdict, got.verdict)
			assert.True(t, got.isError)
			assert.Contains(t, got.line(), "Not run")
		}
		first := r.call("send", toAlice, `"idempotencyKey":"a"`)
		assert.Equal(t, "request_mismatch", r.call("send", `{"to":"bob","repeat_of":"`+first.id+`"}`, `"idempotencyKey":"a"`).verdict)
		assert.Equal(t, 2, r.count())
	})
}

func TestIntentWinsOverAnyKey(t *testing.T) {
	cfg := tools("send", idemmcp.Tool{Intent: &idempotency.Intent{Fields: []string{"to", "order"}, Ignore: []string{"body"}}})
	eachFront(t, cfg, func(t *testing.T, r *rig) {
		first := r.call("send", `{"to":"alice","order":7,"body":"Hi"}`, `"idempotencyKey":"a"`)
		time.Sleep(time.Hour)
		retry := r.call("send", `{"to":"alice","order":7,"body":"Hello","repeat_of":"`+first.id+`"}`, `"idempotencyKey":"b"`)
		assert.Equal(t, []string{"repeated", first.id}, []string{retry.verdict, retry.id})
		assert.NotContains(t, retry.texts[0], "repeat_of")
		assert.Equal(t, "request_mismatch", r.call("send", `{"to":"alice","order":7,"cc":"bob"}`).verdict)
		assert.Contains(t, r.call("send", toAlice).line(), `"order"`)
		assert.Equal(t, "intent_invalid", r.call("send", `{"to":"bob","to":"alice","order":7}`).verdict)
		assert.Equal(t, 1, r.count())
	})
}

func TestWhichToolsAreGuarded(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg     idemmcp.Config
		guarded []string
	}{
		"by default":          {idemmcp.Config{}, []string{"send"}},
		"with hints distrust": {idemmcp.Config{DistrustHints: true}, []string{"send", "count"}},
		"with one guarded":    {tools("count", idemmcp.Tool{Mode: idemmcp.ModeGuarded}), []string{"send", "count"}},
		"with one exempt":     {tools("send", idemmcp.Tool{Mode: idemmcp.ModeExempt}), nil},
	} {
		t.Run(name, func(t *testing.T) {
			eachFront(t, tc.cfg, func(t *testing.T, r *rig) {
				var replayed, offered []string
				for _, tool := range []string{"send", "count"} {
					if first := r.call(tool, `{}`); first.texts[0] == r.call(tool, `{}`).texts[0] {
						replayed = append(replayed, tool)
					}
				}
				list := parse(r.roundTrip(`{"jsonrpc":"2.0","id":"l","method":"tools/list","params":{"cursor":"2"}}`))
				for tool := range list.Get("result").Get("tools").Items() {
					if tool.Get("inputSchema").Get("properties").Get("repeat_of").Kind() == jsontree.Object {
						offered = append(offered, tool.Get("name").Text())
					}
				}
				assert.Equal(t, "l", list.Get("id").Text())
				assert.Equal(t, tc.guarded, replayed)
				assert.Equal(t, tc.guarded, offered)
			})
		})
	}
}

func TestToolThatStopsBeingReadOnlyIsGuardedAtOnce(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		assert.Empty(t, r.call("count", `{}`).verdict)
		r.set(func() { r.tools = `{"name":"count"}` })
		assert.Equal(t, "ran", r.call("count", `{}`).verdict)
		assert.Equal(t, "replayed", r.call("count", `{}`).verdict)
	})
}

func TestWhatAnAnswerMeans(t *testing.T) {
	failure := func(code int, text string) string { return fmt.Sprintf(`"error":{"code":%d,"message":%q}`, code, text) }
	const isError = `"result":{"content":[{"type":"text","text":"no"}],"isError":true}`
	for name, tc := range map[string]struct {
		cfg   idemmcp.Config
		last  string
		runs  int
		retry string
	}{
		"isError":                {last: isError, runs: 1, retry: `"isError":true`},
		"isError without effect": {tools("send", idemmcp.Tool{ErrorsHaveNoEffect: true}), isError, 2, `"text":"no"}]`},
		"header mismatch":        {last: failure(-32020, "Header mismatch"), runs: 2, retry: `"Header mismatch"`},
		"invalid output":         {last: failure(-32602, "Invalid structured content"), runs: 1, retry: "Not run again"},
		"an invalid result":      {last: failure(-32602, "Invalid tools/call result: no text"), runs: 1, retry: "Not run again"},
		"an internal error":      {last: failure(-32603, "boom"), runs: 1, retry: `"code":-32603,"message":"boom\nNot run again`},
		"a gateway's timeout":    {last: failure(-32001, "timed out"), runs: 1, retry: "outcome_unknown"},
		"no result":              {last: `"result":null`, runs: 1, retry: "outcome_unknown"},
		"input required":         {last: `"result":{"resultType":"input_required"}`, runs: 2, retry: `"result":{"resultType":"input_required"}`},
		"too large": {
			idemmcp.Config{MaxMessageBytes: 2000}, `"result":{"content":[],"x":"` + strings.Repeat("x", 100_000) + `"}`, 1, "response_not_kept",
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachFront(t, tc.cfg, func(t *testing.T, r *rig) {
				r.answer = always(tc.last)
				r.call("send", toAlice)
				assert.Contains(t, r.call("send", toAlice).Raw(), tc.retry)
				assert.Equal(t, tc.runs, r.count())
			})
		})
	}
}

func TestUnknownOutcomeBlocksForADayOrUntilAnOperatorSettlesIt(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.answer = always("")
		r.tools = `{"name":"send"},{"name":"typed","outputSchema":{"type":"object"}}`
		lost, typed, other := r.call("send", toAlice), r.call("typed", toAlice), r.call("send", `{"to":"bob"}`)
		time.Sleep(23 * time.Hour)
		for _, got := range []reply{lost, r.call("send", toAlice), r.call("send", `{"to":"alice","repeat_of":"`+lost.id+`"}`)} {
			assert.Equal(t, "outcome_unknown", got.verdict)
			assert.True(t, got.isError)
			assert.Contains(t, got.line(), "Do not retry it, and do not reword it")
			assert.Contains(t, got.line(), lost.id)
		}

		for tool, got := range map[string]reply{"send": lost, "typed": typed} {
			info, err := r.core.Lookup(t.Context(), got.record(t))
			require.NoError(t, err)
			require.NoError(t, r.core.ResolveHappened(t.Context(), info.ID, info.Attempt, &idempotency.Response{Body: []byte("sent by hand")}, "seen"))
			settled := r.call(tool, toAlice)
			assert.Equal(t, "sent by hand", settled.texts[0])
			assert.Equal(t, tool == "typed", settled.isError, "a client would refuse a success without structured content")
		}
		assert.Equal(t, 3, r.count())

		time.Sleep(2 * time.Hour)
		r.set(func() { r.answer = numbered })
		again := r.call("send", `{"to":"bob"}`)
		assert.Equal(t, []string{"ran", other.id}, []string{again.verdict, again.id})
	})
}

func repeatOf(id string) string { return `{"to":"alice","repeat_of":"` + id + `"}` }

func TestDeliberateRepeat(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.call("send", repeatOf("")) // models fill in optional arguments
		retry := r.call("send", toAlice)
		assert.Contains(t, retry.line(), `"repeat_of": "`+retry.id+`"`)
		assert.Equal(t, "replayed", r.call("send", repeatOf(strings.Repeat("0", 32))).verdict)

		assert.Equal(t, []string{"call 2"}, r.call("send", repeatOf(retry.id)).texts)
		retried := r.call("send", repeatOf(retry.id))
		assert.Equal(t, "call 2", retried.texts[0])
		assert.Equal(t, retried.texts, r.call("send", toAlice).texts)
		assert.Equal(t, []string{`{"name":"send","arguments":{"to":"alice"}}`, r.calls[0]}, r.calls)

		// There is a bound on repeats in a row, but not over time.
		for id, n := retried.id, 3; n < 50; n++ {
			got := r.call("send", repeatOf(id))
			if got.isError {
				assert.Contains(t, got.line(), "14 times in a row")
				time.Sleep(11 * time.Minute)
				got = r.call("send", repeatOf(id))
			}
			require.Equal(t, []string{fmt.Sprint("call ", n)}, got.texts)
			require.Equal(t, "replayed", r.call("send", repeatOf(id)).verdict)
			id = got.id
		}
	})
}

func TestLostRepeatBlocksAlsoAfterTheFirstCallHasExpired(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		first := r.call("send", toAlice)
		r.set(func() { r.answer = always("") })
		lost := r.call("send", repeatOf(first.id))
		time.Sleep(time.Hour)
		for _, args := range []string{toAlice, repeatOf(first.id), repeatOf(lost.id)} {
			assert.Equal(t, "outcome_unknown", r.call("send", args).verdict)
		}
		assert.Equal(t, 2, r.count())
	})
}

func TestRepeatsCanBeTurnedOff(t *testing.T) {
	eachFront(t, idemmcp.Config{NoRepeat: true}, func(t *testing.T, r *rig) {
		retry := r.call("send", repeatOf(r.call("send", toAlice).id))
		assert.Equal(t, "replayed", retry.verdict)
		assert.NotContains(t, retry.line()+r.roundTrip(`{"id":1,"method":"tools/list","params":{"cursor":"2"}}`), "repeat_of")
	})
}

func TestToolKeepsARepeatOfOfItsOwn(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.tools = `{"name":"send","inputSchema":{"properties":{"repeat_of":{"type":"string"}}}}`
		r.call("send", repeatOf("a"))
		r.call("send", repeatOf("b"))
		assert.NotContains(t, r.call("send", repeatOf("b")).line(), "repeat_of")
		require.Len(t, r.calls, 2)
		assert.Contains(t, r.calls[1], `"repeat_of":"b"`)
	})
}

func TestReadOnlyToolSettlesAnUnknownOutcome(t *testing.T) {
	byPath := idemmcp.Lookup{Tool: "count", Arguments: map[string]string{"recipient": "to"}, Found: "mail.sent"}
	byText := idemmcp.Lookup{Tool: "count", Arguments: byPath.Arguments, FoundText: "delivered", AbsentText: "no such"}
	writes := idemmcp.Lookup{Tool: "other", Arguments: byPath.Arguments, Found: "."}
	for name, tc := range map[string]struct {
		lookup          idemmcp.Lookup
		answer, verdict string
	}{
		"a list":           {byPath, `"structuredContent":{"mail":{"sent":[1]}}`, "reconciled"},
		"an empty list":    {byPath, `"structuredContent":{"mail":{"sent":[]}}`, "outcome_unknown"},
		"an id":            {byPath, `"structuredContent":{"mail":{"sent":"m1"}}`, "reconciled"},
		"null":             {byPath, `"structuredContent":{"mail":{"sent":null}}`, "outcome_unknown"},
		"false, as text":   {byPath, `"content":[{"type":"text","text":"{\"mail\":{\"sent\":false}}"}]`, "ran"},
		"no such member":   {byPath, `"structuredContent":{"mail":{}}`, "outcome_unknown"},
		"an error":         {byPath, `"structuredContent":{"mail":{"sent":[]}},"isError":true`, "outcome_unknown"},
		"the found text":   {byText, `"content":[{"type":"text","text":"delivered"}]`, "reconciled"},
		"the absent text":  {byText, `"content":[{"type":"text","text":"no such mail"}],"isError":true`, "ran"},
		"both texts":       {byText, `"content":[{"type":"text","text":"no such mail delivered"}]`, "outcome_unknown"},
		"a tool that acts": {writes, `"structuredContent":[]`, "outcome_unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			eachFront(t, tools("send", idemmcp.Tool{Reconcile: &tc.lookup}), func(t *testing.T, r *rig) {
				r.answer = func(params jsontree.Value, n int) string {
					if params.Get("name").Text() == "send" {
						return map[bool]string{true: numbered(params, n)}[n > 1]
					}
					assert.Equal(t, `{"name":"count","arguments":{"recipient":"alice"},"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28"}}`, params.Raw())
					return `"result":{` + tc.answer + `}`
				}
				r.call("send", toAlice)
				time.Sleep(7 * time.Minute)
				assert.Equal(t, tc.verdict, r.call("send", toAlice, modern).verdict)
			})
		})
	}
}

func TestNoSpellingSlipsACallPastTheGuard(t *testing.T) {
	call := callMessage(1, "send", toAlice)
	for name, message := range map[string]string{
		"a batch":             `[{"jsonrpc":"2.0","id":0,"method":"ping"},` + call + `]`,
		"a batch in a batch":  `[[` + call + `]]`,
		"two names":           `{"id":1,"method":"tools/call","params":{"name":"send","name":"count"}}`,
		"two cases of a name": `{"id":1,"method":"tools/call","params":{"name":"send","Name":"count"}}`,
		"two methods":         `{"id":1,"method":"tools/call","method":"ping","params":{"name":"send"}}`,
		"a capital Method":    `{"id":1,"Method":"tools/call","params":{"name":"send"}}`,
		"two params":          `{"id":1,"method":"tools/call","params":{"name":"send"},"paramſ":{"name":"count"}}`,
		"a method in a list":  `{"id":1,"method":["tools/call"],"params":{"name":"send"}}`,
		"no id":               `{"method":"tools/call","params":{"name":"send"}}`,
		"two messages":        `{"id":0,"method":"ping"} ` + call,
		"a BOM":               "\uFEFF" + call,
		"too large":           callMessage(1, "send", `{"x":"`+strings.Repeat("x", 100_000)+`"}`),
	} {
		t.Run(name, func(t *testing.T) {
			eachFront(t, idemmcp.Config{MaxMessageBytes: 2000}, func(t *testing.T, r *rig) {
				got := r.roundTrip(message)
				assert.Regexp(t, `"error":.*passed on`, got)
				if name == "too large" {
					assert.Regexp(t, `"id":1,.*2000 bytes`, got)
				}
				assert.Empty(t, append(r.calls, r.received...))
			})
		})
	}
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.call("send", toAlice)
		assert.Contains(t, r.roundTrip(strings.Replace(call, "tools/call", `tools\/c\u0061ll`, 1)), "replayed")
	})
}

func TestOtherMessagesPassUnchanged(t *testing.T) {
	const message = `{ "jsonrpc":"2.0", "id":9007199254740993, "method":"novel/method", "params":{"n":1.50}, "more":[] }`
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		assert.Equal(t, `{"jsonrpc":"2.0","id":9007199254740993,"result":{}}`, r.roundTrip(message))
		assert.Equal(t, []string{message}, r.received)
	})
}

func TestEveryMistakeInTheConfigIsReported(t *testing.T) {
	_, err := idemmcp.New(nil, idemmcp.Config{Window: -1, MaxMessageBytes: -1, Tools: map[string]idemmcp.Tool{
		"a": {Mode: idemmcp.ModeExempt, Intent: &idempotency.Intent{Fields: []string{"x"}, Ignore: []string{"x"}}},
		"b": {ReadBeforeWrite: true, TTL: -1},
		"c": {Reconcile: &idemmcp.Lookup{Tool: "c", FoundText: "yes"}},
	}})
	for _, want := range []string{"guard is nil", "Name", "Window", "MaxMessageBytes", "exempt", `"x"`, "ReadBeforeWrite", "TTL", "Reconcile.Tool", "either List", "Arguments"} {
		assert.ErrorContains(t, err, want)
	}
}
