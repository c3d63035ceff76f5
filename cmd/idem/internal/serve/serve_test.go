package serve_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/serve"
)

type line struct {
	ID                                                       int
	Type, Record, Attempt, Key, Verdict, Text, Code, Message string
	Value, First                                             json.RawMessage
}

// A client is the program on the other side of one server.
type client struct {
	t      *testing.T
	in     io.WriteCloser
	lines  chan line
	signal context.CancelFunc
	ended  chan struct{}
	lastID int
}

// inBubble runs test in virtual time. Each call of start starts a server on the same store.
func inBubble(t *testing.T, test func(t *testing.T, start func() *client)) {
	synctest.Test(t, func(t *testing.T) {
		store, log := idempotency.NewMemoryStore(idempotency.MemoryConfig{}), slog.New(slog.DiscardHandler)
		test(t, func() *client {
			guard, err := idempotency.New(store, idempotency.Config{Logger: log})
			require.NoError(t, err)
			ctx, signal := context.WithCancel(context.Background())
			in, toServer := io.Pipe()
			fromServer, out := io.Pipe()
			c := &client{t: t, in: toServer, lines: make(chan line, 20_000), signal: signal, ended: make(chan struct{})}
			go func() {
				defer close(c.ended)
				defer out.Close()
				assert.NoError(t, serve.Serve(ctx, guard, "", log, in, out))
			}()
			go func() {
				for d := json.NewDecoder(fromServer); ; {
					var l line
					if d.Decode(&l) != nil {
						return
					}
					c.lines <- l
				}
			}()
			t.Cleanup(c.die)
			c.expect("ready")
			return c
		})
	})
}

func (c *client) die() {
	c.in.Close()
	<-c.ended
}

func (c *client) write(text string) { io.WriteString(c.in, text+"\n") }

func (c *client) expect(kind string) line {
	c.t.Helper()
	l := <-c.lines
	require.Equal(c.t, kind, l.Type, "%+v", l)
	return l
}

func (c *client) call(function, args string, more ...string) *client {
	c.lastID++
	c.write(fmt.Sprintf(`{"id":%d,"type":"call","function":%s,"args":%s%s}`, c.lastID, function, args, strings.Join(more, "")))
	return c
}

func (c *client) result(to line, result string) *client {
	c.write(fmt.Sprintf(`{"id":%d,"type":"result","result":%s}`, to.ID, result))
	return c
}

// runs expects the last call to run, and ends it with result.
func (c *client) runs(result string) line {
	c.t.Helper()
	run := c.expect("run")
	c.result(run, result).expect("answer")
	synctest.Wait()
	return run
}

const (
	refund     = `{"name":"refund","fields":["order"],"ignore":["note"]}`
	lookedUp   = `{"name":"refund","fields":["order"],"ignore":["note"],"lookup":true}`
	refundTool = `{"name":"refund","fields":["order"],"ignore":["note"],"tool":true}`
	mail       = `{"name":"mail"}`
	mailTool   = `{"name":"mail","tool":true}`

	order, reworded = `{"order":7,"note":"a b"}`, `{"order":7,"note":"c d"}`

	large   = `9007199254740993`
	done    = `{"outcome":"done","value":` + large + `}`
	notDone = `{"outcome":"not_done"}`
	failed  = `{"outcome":"failed","message":"timed out"}`
)

func TestWhatAFunctionsEndMeansForItsRetry(t *testing.T) {
	for result, want := range map[string]line{
		done:                     {Type: "answer", Verdict: "replayed", Value: json.RawMessage(large)},
		`{"outcome":"done"}`:     {Type: "answer", Verdict: "replayed"},
		notDone:                  {Type: "run"},
		failed:                   {Type: "error", Code: "outcome_unknown"},
		`{"outcome":"not_kept"}`: {Type: "error", Code: "response_not_kept"},
		`{"outcome":"done","value":"` + strings.Repeat("x", 5<<20) + `"}`:  {Type: "error", Code: "response_not_kept"},
		`{"outcome":"done","value":"` + strings.Repeat("x", 17<<20) + `"}`: {Type: "error", Code: "response_not_kept"},
	} {
		for _, takes := range []time.Duration{0, time.Hour} {
			inBubble(t, func(t *testing.T, start func() *client) {
				c := start()
				run := c.call(refund, order).expect("run")
				time.Sleep(takes)
				c.result(run, result).expect("answer")
				got := c.call(refund, reworded).expect(want.Type)
				assert.Equal(t, want, line{Type: got.Type, Verdict: got.Verdict, Value: got.Value, Code: got.Code})
			})
		}
	}
}

func TestAFunctionThatOutlastsItsTimeoutKeepsItsKey(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		start().call(lookedUp, order).expect("run")
		time.Sleep(time.Hour)
		assert.Equal(t, "in_progress", start().call(lookedUp, order).expect("error").Code)
	})
}

func TestTheClientsDeathLeavesItsCallsUnknownAtOnce(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c, began := start(), time.Now()
		c.call(refund, order).expect("run")
		c.die()
		assert.Equal(t, "outcome_unknown", start().call(refund, order).expect("error").Code)
		assert.Equal(t, began, time.Now())
	})
}

func TestASignalEndsTheServerOnlyOnceNoCallIsOpen(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		run := c.call(refund, order).expect("run")
		c.signal()
		synctest.Wait()
		c.call(mail, `{}`).runs(done)
		assert.Equal(t, "ran", c.result(run, done).expect("answer").Verdict)
		<-c.ended
	})
}

func TestAResultCanBeHandedInToAnotherServer(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		run, c := start().call(refundTool, order).expect("run"), start()
		handIn := fmt.Sprintf(`,"record":%q,"attempt":%q,"result":%s`, run.Record, run.Attempt, done)
		for range 2 {
			assert.Equal(t, "ran", c.call(refundTool, order, handIn).expect("answer").Verdict)
		}
		assert.Equal(t, large, string(c.call(refund, order).expect("answer").Value))
		assert.Contains(t, c.call(refundTool, reworded).expect("answer").Text, "The new text was not sent")
	})
}

func TestALookUpIsAskedAboutTheLostAttemptAndMustBeClear(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		run := c.call(lookedUp, order).runs(failed)
		for result, code := range map[string]string{
			notDone: "in_progress", failed: "outcome_unknown", `{"outcome":"done"}`: "outcome_unknown",
			`{"outcome":"done","value":null}`: "outcome_unknown", `{"outcome":"done","value":[ ]}`: "outcome_unknown",
			`{"outcome":"done","value":{"found":false,"id":null}}`: "outcome_unknown", `{"outcome":"done","value":{"object":"list","data":[]}}`: "outcome_unknown",
		} {
			ask := c.call(lookedUp, reworded).expect("lookup")
			assert.Equal(t, []string{run.Key, `{"note":"a b"}`}, []string{ask.Key, string(ask.First)})
			assert.Equal(t, code, c.result(ask, result).expect("error").Code, result)
		}

		time.Sleep(7 * time.Minute)
		ask := c.call(lookedUp, order).expect("lookup")
		c.write(fmt.Sprintf(`{"id":%d,"type":"cancel"}`, ask.ID))
		assert.Equal(t, "outcome_unknown", c.expect("error").Code, "a look-up that is given up has not said no")

		ask = c.call(lookedUp, `{"order":7,"cents":5}`).expect("lookup")
		assert.JSONEq(t, `{"note":"a b","cents":null}`, string(ask.First))
		assert.Equal(t, run.Key, c.result(ask, notDone).runs(failed).Key)
		ask = c.call(lookedUp, `{"order":7,"cents":5}`).expect("lookup")
		assert.Equal(t, "reconciled", c.result(ask, done).expect("answer").Verdict)
	})
}

func TestTheNextEqualActionHasAnotherDownstreamKey(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		first := c.call(mail, order).runs(done)
		time.Sleep(11 * time.Minute)
		assert.NotEqual(t, first.Key, c.call(mail, order).runs(done).Key)
	})
}

func TestADeliberateRepeatIsFoundAfterTheFirstCallHasExpired(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		first := c.call(mail, `{"to":"a"}`).runs(done)
		c.call(mail, `{"to":"a","repeat_of":"`+first.Record+`"}`).runs(failed)
		time.Sleep(time.Hour)
		assert.Equal(t, "outcome_unknown", c.call(mail, `{"to":"a"}`).expect("error").Code)
	})
}

func TestACancelledCallHoldsItsRewordingIfItRan(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		c.write(fmt.Sprintf(`{"id":%d,"type":"cancel","running":false}`, c.call(mailTool, order).expect("run").ID))
		assert.Equal(t, "no_effect", c.expect("answer").Verdict)

		run := c.call(mailTool, order).expect("run")
		c.write(fmt.Sprintf(`{"id":%d,"type":"cancel","running":true}`, run.ID))
		c.result(run, done).expect("answer")
		asked := c.call(mailTool, reworded).expect("answer")
		assert.Equal(t, []string{"repeated", run.Record}, []string{asked.Verdict, asked.Record})
		assert.Contains(t, asked.Text, large)
		assert.Equal(t, "request_mismatch", c.call(mail, reworded).expect("error").Code)
		c.call(mail, `{"order":7,"note":"c d","repeat_of":"`+run.Record+`"}`).runs(done)
	})
}

func TestOnlyCallsMadeTogetherRunBesideEachOthersProse(t *testing.T) {
	for later, want := range map[int64]string{10: "run", 100: "answer", -100: "answer"} {
		inBubble(t, func(t *testing.T, start func() *client) {
			c, now := start(), time.Now().UnixMilli()
			c.call(mailTool, order, fmt.Sprint(`,"at":`, now)).expect("run")
			c.call(mailTool, reworded, fmt.Sprint(`,"at":`, now+later)).expect(want)
		})
	}
}

func TestScopesAreKeptApartAndAnEmptyOneIsRefused(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		for _, scope := range []string{``, `,"scope":"a"`, `,"scope":"b"`} {
			c.call(refundTool, order, scope).runs(done)
		}
		for _, scope := range []string{`,"scope":""`, `,"scope":"\udc80"`} {
			assert.Equal(t, "scope_missing", c.call(refundTool, order, scope).expect("error").Code)
		}
	})
}

func TestAMistakeInACallIsNamed(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		for function, want := range map[string]string{
			`{}`: "name is empty", `{"name":"a","field":["x"]}`: `unknown field "field"`, `{"name":"a","ttl":-1}`: "ttl is -1",
			`{"name":"a","timeout":1e300}`: "timeout is", `{"name":"a","repeats":"ask"}`: "repeats is", `{"name":"a","fields":"order"}`: "fields",
			`{"name":"a","fields":["ordr"]}`: "ordr", `{"name":"a","exact":true}`: "exact needs fields",
		} {
			got := c.call(function, order).expect("error")
			assert.Contains(t, got.Message, want)
			assert.Equal(t, c.lastID, got.ID)
		}
		assert.Equal(t, "intent_invalid", c.call(mail, `[]`).expect("error").Code)
		tooLong := c.call(mail, `"`+strings.Repeat("x", 17<<20)+`"`).expect("error")
		assert.Equal(t, c.lastID, tooLong.ID)
	})
}

func TestNoDamagedLineHarmsAnOpenCall(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		run := c.call(refund, order).expect("run")
		for _, bad := range []string{`{"id":1,"type":"call"}`, `{"id":1,"type":"result"}`, `{"id":1,"type":"result","result":{"outcome":"?"}}`, `null`, `[`} {
			c.write(bad)
			assert.Zero(t, c.expect("error").ID, bad)
		}
		r := rand.New(rand.NewPCG(1, 2))
		for id := 1000; id < 4000; id++ {
			text := fmt.Appendf(nil, `{"id":%d,"type":"call","function":%s,"args":{"order":%[1]d},"scope":"s","at":5}`, id, lookedUp)
			for range 1 + r.IntN(3) {
				text[12+r.IntN(len(text)-12)] = `{}[]",:\0an `[r.IntN(12)]
			}
			c.write(string(text))
			if got := <-c.lines; got.Type == "run" {
				c.result(got, notDone).expect("answer")
			}
		}
		assert.Equal(t, "ran", c.result(run, done).expect("answer").Verdict)
	})
}

func TestOpenCallsAreBounded(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		for i := range 10_000 {
			c.call(refund, fmt.Sprintf(`{"order":%d}`, i)).expect("run")
		}
		assert.Equal(t, "store_unavailable", c.call(mail, `{}`).expect("error").Code)
	})
}

func TestAddingFieldsRunsNoEarlierCallAgain(t *testing.T) {
	for result, verdict := range map[string]string{done: "replayed", failed: "outcome_unknown", "": "in_progress"} {
		inBubble(t, func(t *testing.T, start func() *client) {
			before := start().call(`{"name":"refund","tool":true}`, order)
			if result == "" {
				before.expect("run")
			} else {
				before.runs(result)
			}
			after := start()
			assert.Equal(t, verdict, after.call(refundTool, order).expect("answer").Verdict)
			assert.Equal(t, "repeated", after.call(refundTool, reworded).expect("answer").Verdict)
			after.call(refundTool, `{"order":8,"note":"a b"}`).runs(done)
		})
	}
}

func TestOnlyAModelIsAskedAboutAChangedWord(t *testing.T) {
	inBubble(t, func(t *testing.T, start func() *client) {
		c := start()
		c.call(mailTool, `{"order":1,"subject":"Shipped"}`).runs(failed)
		assert.Equal(t, "repeated", c.call(mailTool, `{"order":1,"subject":"Order shipped"}`).expect("answer").Verdict)
		c.call(mail, `{"user":"Alice"}`).runs(failed)
		c.call(mail, `{"user":"Bob"}`).runs(done)
	})
}

func TestAValueThatAFunctionReturnedIsNotCalledASuccess(t *testing.T) {
	for function, again := range map[string]string{refundTool: reworded, mailTool: `{"order":"7","note":"a b"}`} {
		inBubble(t, func(t *testing.T, start func() *client) {
			c := start()
			c.call(function, order).runs(`{"outcome":"done","value":{"error":"timed out"}}`)
			time.Sleep(time.Second)
			text := c.call(function, again).expect("answer").Text
			assert.Contains(t, text, "timed out")
			assert.NotRegexp(t, "done|succe", text)
		})
	}
}
