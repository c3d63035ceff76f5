package idemmcp_test

import (
	"context"
	"fmt"
	"log/slog"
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

const callA, callB = `{"to":"a"}`, `{"to":"b"}`

var allRepeats = []idemmcp.Repeats{idemmcp.RepeatsAuto, idemmcp.RepeatsReplay, idemmcp.RepeatsAsk, idemmcp.RepeatsRun}

func cancellation(id int64) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":%d}}`, id)
}

func slowly(params jsontree.Value, n int) string {
	time.Sleep(5 * time.Second)
	return numbered(params, n)
}

func TestARepeatOfAnAnsweredCallFollowsTheSetting(t *testing.T) {
	for repeats, want := range map[idemmcp.Repeats]string{
		idemmcp.RepeatsAuto:   "ran replayed ran repeated repeated replayed",
		idemmcp.RepeatsReplay: "ran replayed ran replayed replayed replayed",
		idemmcp.RepeatsAsk:    "ran repeated ran repeated repeated repeated",
		idemmcp.RepeatsRun:    "ran ran ran ran ran ran",
	} {
		for _, noRepeat := range []bool{false, true} {
			t.Run(fmt.Sprint(repeats, noRepeat), func(t *testing.T) {
				eachFront(t, idemmcp.Config{Repeats: repeats, NoRepeat: noRepeat}, func(t *testing.T, r *rig) {
					var verdicts []string
					for _, args := range []string{callA, callA, callB, callA, callA, callB} {
						got := r.call("send", args)
						verdicts = append(verdicts, got.verdict)
						assert.Equal(t, got.verdict == "repeated", got.isError)
					}
					assert.Equal(t, want, strings.Join(verdicts, " "))
					assert.Equal(t, strings.Count(want, "ran"), r.count())
				})
			})
		}
	}
}

func TestAQuestionHasNoStructuredContentAndCanBeAnswered(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.answer = func(jsontree.Value, int) string { return `"result":{"content":[],"structuredContent":{"ok":true}}` }
		r.call("send", callA)
		r.call("send", callB)
		asked := r.call("send", callA)
		assert.Equal(t, jsontree.Missing, asked.Get("result").Get("structuredContent").Kind())
		assert.Contains(t, asked.texts[0], asked.id)
		assert.JSONEq(t, `{"ok":true}`, asked.texts[1])
		assert.Equal(t, "ran", r.call("send", `{"to":"a","repeat_of":"`+asked.id+`"}`).verdict)
	})
}

func TestAutoAsksAfterAnotherWriteWhateverTheHints(t *testing.T) {
	for _, hints := range []string{`{}`, `{"openWorldHint":true}`, `{"openWorldHint":false}`} {
		eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
			r.tools = `{"name":"send","inputSchema":{},"annotations":` + hints + `}`
			r.call("send", callA)
			r.call("send", callB)
			assert.Equal(t, "repeated", r.call("send", callA).verdict, hints)
		})
	}
}

func TestRunHasNoLimitButLeavesKeysAndIntentsAlone(t *testing.T) {
	tools := map[string]idemmcp.Tool{
		"pay_*": {NoArgumentCheck: true, Intent: &idempotency.Intent{Fields: []string{"to"}}}, "*mail": {Repeats: idemmcp.RepeatsReplay},
	}
	eachFront(t, idemmcp.Config{Repeats: idemmcp.RepeatsRun, Tools: tools}, func(t *testing.T, r *rig) {
		for range 50 {
			require.Equal(t, "ran", r.call("send", callA).verdict)
		}
		for _, want := range []string{"ran", "replayed"} {
			assert.Equal(t, want, r.call("send", callA, `"idempotencyKey":"k"`).verdict)
			assert.Equal(t, want, r.call("pay_invoice", callA).verdict)
			assert.Equal(t, want, r.call("pay_tax", callA).verdict)
			assert.Equal(t, want, r.call("email", callA).verdict)
		}
	})
}

func TestALostRepeatBlocksAndIsNotLookedUp(t *testing.T) {
	lookup := &idemmcp.Lookup{Tool: "count", Arguments: map[string]string{"to": "to"}, Found: "found"}
	eachFront(t, idemmcp.Config{Repeats: idemmcp.RepeatsRun, Tools: map[string]idemmcp.Tool{"send": {Reconcile: lookup}}}, func(t *testing.T, r *rig) {
		r.call("send", callA)
		r.set(func() {
			r.answer = func(jsontree.Value, int) string { return `"error":{"code":-32000,"message":"the bank timed out"}` }
		})
		assert.Contains(t, r.call("send", callA).line(), "the bank timed out")
		assert.Equal(t, "outcome_unknown", r.call("send", callA).verdict)
		assert.Equal(t, 2, r.count())
	})
}

func TestAnAnswerThatDidNotReachTheClientIsReplayed(t *testing.T) {
	const session = "Mcp-Session-Id"
	losses := map[string]func(*testing.T, *idemmcp.Guard, *script){
		"stdio, cancelled while it ran": func(t *testing.T, g *idemmcp.Guard, s *script) {
			c := startStdio(t, g, s)
			c.write(callMessage(1, "send", callA))
			time.Sleep(time.Second)
			c.write(cancellation(1))
		},
		"stdio, cancelled after it was sent": func(t *testing.T, g *idemmcp.Guard, s *script) {
			c := startStdio(t, g, s)
			c.roundTrip(callMessage(1, "send", callA))
			c.write(cancellation(1))
		},
		"stdio, the client left": func(t *testing.T, g *idemmcp.Guard, s *script) {
			c := startStdio(t, g, s)
			c.write(callMessage(1, "send", callA))
			c.fromClient.Close()
		},
		"HTTP, cancelled while it ran": func(_ *testing.T, g *idemmcp.Guard, s *script) {
			go post(g.Middleware(s), callMessage(1, "send", callA), session, "s")
			time.Sleep(time.Second)
			post(g.Middleware(s), cancellation(1), session, "s")
		},
		"HTTP, cancelled after it was sent": func(_ *testing.T, g *idemmcp.Guard, s *script) {
			post(g.Middleware(s), callMessage(1, "send", callA), session, "s")
			post(g.Middleware(s), cancellation(1), session, "s")
		},
		"HTTP, overtaken by its cancellation": func(_ *testing.T, g *idemmcp.Guard, s *script) {
			post(g.Middleware(s), cancellation(1), session, "s")
			post(g.Middleware(s), callMessage(1, "send", callA), session, "s")
		},
		"HTTP, the client left": func(t *testing.T, g *idemmcp.Guard, s *script) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			r := httptest.NewRequestWithContext(ctx, "POST", "/mcp", strings.NewReader(callMessage(1, "send", callA)))
			g.Middleware(s).ServeHTTP(httptest.NewRecorder(), r)
		},
	}
	for name, lose := range losses {
		for _, repeats := range allRepeats {
			for _, restart := range []bool{false, true} {
				t.Run(fmt.Sprint(name, "/", repeats, "/", restart), func(t *testing.T) {
					bubble(t, func(t *testing.T) {
						core, g := newGuards(t, idemmcp.Config{Repeats: repeats})
						s := &script{tools: defaultTools, answer: slowly}
						lose(t, g, s)
						time.Sleep(10 * time.Second)
						retry := func() string {
							if restart {
								g, _ = idemmcp.New(core, idemmcp.Config{Name: "mail", Repeats: repeats})
							}
							defer synctest.Wait()
							if strings.HasPrefix(name, "stdio") {
								return readReply(t, startStdio(t, g, s).roundTrip(callMessage(2, "send", callA))).verdict
							}
							return readReply(t, post(g.Middleware(s), callMessage(2, "send", callA)).Body.String()).verdict
						}
						assert.Equal(t, "replayed", retry())
						assert.Equal(t, 1, s.count())
						// That one did get through.
						want := map[idemmcp.Repeats]string{"auto": "replayed", "replay": "replayed", "ask": "repeated", "run": "ran"}
						assert.Equal(t, want[repeats], retry())
					})
				})
			}
		}
	}
}

func TestACallThatComesBeforeTheAnswerIsARetry(t *testing.T) {
	for _, repeats := range allRepeats {
		bubble(t, func(t *testing.T) {
			_, g := newGuards(t, idemmcp.Config{Repeats: repeats})
			s := &script{tools: defaultTools, answer: slowly}
			c := startStdio(t, g, s)
			c.write(callMessage(1, "send", callA))
			time.Sleep(time.Second)
			c.write(callMessage(2, "send", callA))
			assert.ElementsMatch(t, []string{"ran", "replayed"}, []string{readReply(t, <-c.toClient).verdict, readReply(t, <-c.toClient).verdict})
		})
	}
}

func TestAPassedCancellationReachesTheToolAndLeavesItUnknown(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{Repeats: idemmcp.RepeatsRun, Tools: map[string]idemmcp.Tool{"*": {PassCancel: true}}})
		s := &script{tools: defaultTools, answer: slowly}
		c := startStdio(t, g, s)
		c.write(callMessage(1, "send", callA))
		time.Sleep(time.Second)
		c.write(cancellation(1))
		time.Sleep(10 * time.Second)
		assert.Equal(t, "outcome_unknown", readReply(t, c.roundTrip(callMessage(2, "send", callA))).verdict)
		assert.Equal(t, 1, s.count())
		s.set(func() {
			require.Len(t, s.received, 2, "the client's own, and one for the id that the server knows")
			assert.NotEqual(t, s.received[0], s.received[1])
		})
	})
}

func TestAConfiguredToolThatIsNotListedIsWarnedOfOnce(t *testing.T) {
	var log strings.Builder
	core, _ := newGuards(t, idemmcp.Config{})
	g, err := idemmcp.New(core, idemmcp.Config{
		Name: "mail", Logger: slog.New(slog.NewTextHandler(&log, nil)), Tools: map[string]idemmcp.Tool{"s-end": {}, "cou*": {}},
	})
	require.NoError(t, err)
	for id := range int64(2) {
		post(g.Middleware(&script{tools: defaultTools, answer: numbered}), callMessage(id, "send", callA))
	}
	assert.Equal(t, 1, strings.Count(log.String(), "does not list"))
	assert.Contains(t, log.String(), "tool=s-end")
}

func TestACallThatWasToldToComeBackDoesNotRunAgain(t *testing.T) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{Repeats: idemmcp.RepeatsRun, Tools: map[string]idemmcp.Tool{"send": {Wait: time.Second}}})
		s := &script{tools: defaultTools, answer: slowly}
		c := startStdio(t, g, s)
		c.write(callMessage(1, "send", callA)) // the client gives up without a word
		time.Sleep(time.Second)
		assert.Equal(t, "in_progress", readReply(t, c.roundTrip(callMessage(2, "send", callA))).verdict)
		<-c.toClient
		assert.Equal(t, "replayed", readReply(t, c.roundTrip(callMessage(3, "send", callA))).verdict)
		assert.Equal(t, "ran", readReply(t, c.roundTrip(callMessage(4, "send", callA))).verdict)
	})
}

func TestClientsWithoutASessionMayUseTheSameID(t *testing.T) {
	for _, pass := range []bool{false, true} {
		bubble(t, func(t *testing.T) {
			_, g := newGuards(t, idemmcp.Config{Repeats: idemmcp.RepeatsRun, Tools: map[string]idemmcp.Tool{"send": {PassCancel: pass}}})
			s := &script{tools: defaultTools, answer: slowly}
			h := g.Middleware(s)
			verdict := func(id int64, args string) string {
				return readReply(t, post(h, callMessage(id, "send", args)).Body.String()).verdict
			}
			for _, args := range []string{callA, callB} {
				go post(h, callMessage(1, "send", args))
				time.Sleep(time.Second)
			}
			post(h, cancellation(1))
			post(h, cancellation(9)) // of a request that is no tool call
			time.Sleep(time.Minute)
			assert.Equal(t, "replayed", verdict(2, callA))
			assert.Equal(t, "replayed", verdict(3, callB))
			assert.Equal(t, "ran", verdict(9, callA))
			assert.Equal(t, "ran", verdict(10, callA))
		})
	}
}

func TestAutoAsksOfAResultThatALaterSessionHasOutdated(t *testing.T) {
	bubble(t, func(t *testing.T) {
		core, g := newGuards(t, idemmcp.Config{})
		s := &script{tools: defaultTools, answer: numbered}
		startStdio(t, g, s).roundTrip(callMessage(1, "send", callA))
		time.Sleep(time.Second)
		g, _ = idemmcp.New(core, idemmcp.Config{Name: "mail"})
		c := startStdio(t, g, s)
		var verdicts []string
		for id, args := range []string{callB, callA, callA, callB} {
			verdicts = append(verdicts, readReply(t, c.roundTrip(callMessage(int64(id), "send", args))).verdict)
		}
		assert.Equal(t, []string{"ran", "repeated", "repeated", "replayed"}, verdicts)
	})
}
