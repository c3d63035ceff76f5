package idemmcp_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const failsWithTimeout = `"result":{"content":[{"type":"text","text":"timed out"}],"isError":true}`

func with(args, member string) string { return strings.TrimSuffix(args, "}") + "," + member + "}" }

func confirmed(args string, asked reply) string { return with(args, `"repeat_of":"`+asked.id+`"`) }

func mail(body string) string { return fmt.Sprintf(`{"to":"a","body":%q}`, body) }

func TestARespeltCallIsAskedAboutAndRunsOnceConfirmed(t *testing.T) {
	const first = `{"to":"a","amount":"$1,174.00"}`
	for again, differs := range map[string]string{
		`{"to":"a","amount":1174}`:             `"amount"`,
		`{"to":["A "],"amount":"$1,174.00"}`:   `"to"`,
		with(first, `"cc":null`):               `"cc"`,
		with(first, `"idempotency_key":"p-1"`): "its idempotency key",
	} {
		eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
			ran, asked := r.call("send", first), r.call("send", again)
			assert.Equal(t, []any{"repeated", true, ran.id}, []any{asked.verdict, asked.isError, asked.id}, again)
			assert.Contains(t, asked.texts[0], "differs only in "+differs)
			assert.Equal(t, "call 1", asked.texts[1])
			assert.Equal(t, "ran", r.call("send", confirmed(again, asked)).verdict)
			assert.Equal(t, "replayed", r.call("send", confirmed(again, asked)).verdict)
			assert.Equal(t, 2, r.count())
		})
	}
}

func TestNewProseIsANewActionOnlyAfterASuccessThatWasSeen(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		assert.Equal(t, "ran", r.call("send", mail("It has shipped.")).verdict)
		r.set(func() { r.answer = always(failsWithTimeout) })
		assert.Equal(t, "ran", r.call("send", mail("It is late.")).verdict)
		r.set(func() { r.answer = numbered })

		asked := r.call("send", mail("It is delayed."))
		require.Equal(t, "repeated", asked.verdict)
		assert.Contains(t, asked.texts[0], "may have taken effect. Check first")
		assert.Equal(t, "ran", r.call("send", confirmed(mail("It is delayed."), asked)).verdict)
		assert.Equal(t, "repeated", r.call("send", mail("It is running late.")).verdict, "the failure is still open")
		assert.Equal(t, "ran", r.call("send", `{"to":"b","body":"It is delayed."}`).verdict)
	})
}

func TestTheRewordedRetryOfAConfirmedCallIsAskedAboutThatCall(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.answer = always(failsWithTimeout)
		r.call("send", mail("one text"))
		asked := r.call("send", mail("another text"))
		second := r.call("send", confirmed(mail("another text"), asked))
		again := r.call("send", confirmed(mail("a third text"), asked))
		assert.Equal(t, []string{"repeated", second.id}, []string{again.verdict, again.id})
		assert.Equal(t, 2, r.count())
	})
}

func TestACallThatIsAskedAboutAnEqualAndANearOneRunsOnceBothAreAnswered(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		equal := r.call("send", `{"to":"a"}`)
		near := r.call("send", `{"to":"A","repeat_of":"`+equal.id+`"}`)
		asked := r.call("send", `{"to":"a","repeat_of":"`+equal.id+`"}`)
		assert.Equal(t, []string{"repeated", near.id}, []string{asked.verdict, asked.id})
		for _, verdict := range []string{"ran", "replayed"} {
			assert.Equal(t, verdict, r.call("send", `{"to":"a","repeat_of":"`+near.id+`"}`).verdict)
		}
		assert.Equal(t, 3, r.count())
	})
}

func TestAFailureHoldsItsRewordingAlsoAfterAnotherActionWasConfirmed(t *testing.T) {
	for _, titles := range [][3]string{{"Fix the login", "Add dark mode", "Fix login bug"}, {"ログインを修正", "ダークモード", "ログインの修正"}} {
		eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
			r.answer = always(`"result":{"content":[],"isError":true}`)
			first := r.call("send", `{"title":"`+titles[0]+`"}`)
			other := r.call("send", `{"title":"`+titles[1]+`","repeat_of":"`+first.id+`"}`)
			asked := r.call("send", `{"title":"`+titles[2]+`"}`)
			assert.Equal(t, []string{"repeated", other.id}, []string{asked.verdict, asked.id})
			assert.Contains(t, asked.texts[0], "an older call (1 in all)")
			assert.Equal(t, 2, r.count())
		})
	}
}

func TestALaterSessionIsAskedAboutProseThatItHasNotSeen(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		h := g.Middleware(&script{tools: defaultTools, answer: numbered})
		verdict := func(session, body string) string {
			return readReply(t, post(h, callMessage(1, "send", mail(body)), "Mcp-Session-Id", session).Body.String()).verdict
		}
		assert.Equal(t, []string{"ran", "repeated"}, []string{verdict("s1", "It has shipped."), verdict("s2", "It is on its way.")})
		time.Sleep(11 * time.Minute)
		assert.Equal(t, "ran", verdict("s2", "It is on its way."))
	})
}

func TestOfCallsSentTogetherOnlyTheRespeltAreHeld(t *testing.T) {
	for runs, args := range map[int]string{40: `{"to":"a","body":"message %s."}`, 1: `{"to":"a%[1]s"}`} {
		bubble(t, func(t *testing.T) {
			_, g := newGuards(t, idemmcp.Config{})
			s := &script{tools: defaultTools, answer: slowly}
			h := g.Middleware(s)
			var wg sync.WaitGroup
			for i := range 40 {
				text := fmt.Sprint(i)
				if runs == 1 {
					text = strings.Repeat(" ", i)
				}
				wg.Go(func() { post(h, callMessage(int64(i), "send", fmt.Sprintf(args, text))) })
			}
			wg.Wait()
			assert.Equal(t, runs, s.count())
		})
	}
}

func TestUnderRunOnlyACallThatWasNotAnsweredHoldsAnother(t *testing.T) {
	eachFront(t, idemmcp.Config{Repeats: idemmcp.RepeatsRun}, func(t *testing.T, r *rig) {
		r.answer = always(failsWithTimeout)
		for _, command := range []string{"make test", "make  test", "make all"} {
			assert.Equal(t, "ran", r.call("send", mail(command)).verdict)
		}
		r.set(func() { r.answer = always("") })
		assert.Equal(t, "outcome_unknown", r.call("send", mail("make deploy")).verdict)
		assert.Equal(t, "repeated", r.call("send", mail("make deploy now")).verdict)
	})
}

func TestAKeyAmongTheArgumentsMakesCallsTheSameAndNeverDifferent(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		var verdicts []string
		for _, args := range []string{
			with(mail("one"), `"idempotencyKey":"k1"`), with(mail("one"), `"idempotency_key":"k1"`), with(mail("two"), `"idempotencyKey":"k1"`),
			with(mail("one"), `"idempotencyKey":"k2"`), mail("one"), with(mail("two"), `"idempotencyKey":"k2"`),
		} {
			verdicts = append(verdicts, r.call("send", args).verdict)
		}
		assert.Equal(t, "ran replayed request_mismatch repeated repeated ran", strings.Join(verdicts, " "))
	})
	eachFront(t, idemmcp.Config{Tools: map[string]idemmcp.Tool{"send": {Intent: &idempotency.Intent{}}}}, func(t *testing.T, r *rig) {
		r.call("send", mail("one"))
		assert.Equal(t, "replayed", r.call("send", with(mail("one"), `"idempotency_key":"k1"`)).verdict)
	})
}

func TestUnderAnIntentNewTextIsNotPassedOffAsSent(t *testing.T) {
	for _, repeatOf := range []bool{false, true} {
		send := idemmcp.Tool{Intent: &idempotency.Intent{Fields: []string{"to"}, Ignore: []string{"body"}}, RepeatOf: repeatOf}
		eachFront(t, idemmcp.Config{Tools: map[string]idemmcp.Tool{"send": send}}, func(t *testing.T, r *rig) {
			r.call("send", mail("It has shipped."))
			assert.False(t, r.call("send", mail("It has shipped.")).isError)
			told := r.call("send", mail("Your parcel was lost."))
			assert.True(t, told.isError)
			assert.Contains(t, told.texts[0], "The new text was not sent")
			assert.Equal(t, repeatOf, strings.Contains(told.texts[0], "repeat_of"))
			assert.Equal(t, repeatOf, r.call("send", confirmed(mail("Your parcel was lost."), told)).verdict == "ran")
		})
	}
}

func TestAReplayThatCouldPassForANewSuccessIsAQuestion(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.tools = `{"name":"send","inputSchema":{"type":"object"}},{"name":"balance","inputSchema":{"type":"object"}}`
		r.call("balance", `{}`)
		r.call("send", callA)
		assert.Equal(t, "repeated", r.call("balance", `{}`).verdict, "a write has come between")

		r.set(func() { r.answer = always(`"result":{"content":[],"structuredContent":{"sent":true}}`) })
		r.call("send", callB)
		assert.Equal(t, "repeated", r.call("send", callB).verdict, "a client may show the structured content alone")
	})
}

func TestAToolCanSayWhatItsErrorMeans(t *testing.T) {
	for said, second := range map[string]string{"none": "ran", "unknown": "outcome_unknown", "": "replayed"} {
		eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
			r.answer = func(params jsontree.Value, n int) string {
				if n > 1 {
					return numbered(params, n)
				}
				return `"result":{"content":[],"isError":true,"_meta":{"idempotency":{"effect":"` + said + `"}}}`
			}
			r.call("send", callA)
			got := r.call("send", callA)
			assert.Equal(t, second, got.verdict)
			assert.Equal(t, said == "", strings.Contains(got.line(), "It may have taken effect all the same. Check first"))
		})
	}
}

func TestAnOperatorsResultIsASuccessIfItFitsTheOutputSchema(t *testing.T) {
	for body, fits := range map[string]bool{`{"id":"m-1"}`: true, `{"outcome":"happened"}`: false} {
		eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
			r.tools = `{"name":"send","inputSchema":{"type":"object"},"outputSchema":{"type":"object","required":["id"]}}`
			r.answer = always("")
			info, err := r.core.Lookup(t.Context(), r.call("send", callA).record(t))
			require.NoError(t, err)
			require.NoError(t, r.core.ResolveHappened(t.Context(), info.ID, info.Attempt, &idempotency.Response{Body: []byte(body)}, "in the log"))
			assert.Equal(t, !fits, r.call("send", callA).isError)
		})
	}
}

func TestAToolOfAStatefulServerCanDeclareAndHasADownstreamKey(t *testing.T) {
	var keys []string
	server := mcp.NewServer(&mcp.Implementation{Name: "bank", Version: "1"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "pay"}, func(ctx context.Context, req *mcp.CallToolRequest, _ struct{}) (*mcp.CallToolResult, any, error) {
		ctx = idemmcp.CallContext(ctx, req.Extra.Header)
		key, _ := idempotency.DownstreamKey(ctx, "pay")
		keys = append(keys, key)
		idempotency.Declare(ctx, idempotency.EffectNone)
		return &mcp.CallToolResult{IsError: true}, nil, nil
	})
	_, g := newGuards(t, idemmcp.Config{})
	url := listen(t, g.Middleware(mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)))
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, nil).
		Connect(t.Context(), &mcp.StreamableClientTransport{Endpoint: url}, &mcp.ClientSessionOptions{ProtocolVersion: "2025-06-18"})
	require.NoError(t, err)
	defer session.Close()
	for range 2 {
		_, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "pay", Arguments: struct{}{}})
		require.NoError(t, err)
	}
	require.Len(t, keys, 2)
	assert.NotEmpty(t, keys[0])
	assert.Equal(t, keys[0], keys[1])
}
