package idemmcp_test

import (
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const hintedTools = `{"name":"send","inputSchema":{"type":"object","$defs":{"State":{"enum":["Open","Closed","On hold"]}},"properties":{
	"state":{"anyOf":[{"$ref":"#/$defs/State"},{"type":"null"}]},"subject":{"anyOf":[{"const":"None"},{"type":"string"}]},
	"priority":{"enum":["normal","high"],"default":"normal"},"copies":{"default":1},"track":{"default":true}}}}`

// secondVerdict returns what becomes of a call after one that the server has given this answer.
func secondVerdict(t *testing.T, answer func(jsontree.Value, int) string, first, second string) (verdict string) {
	bubble(t, func(t *testing.T) {
		_, g := newGuards(t, idemmcp.Config{})
		s := &script{tools: hintedTools, answer: answer}
		h := g.Middleware(s)
		post(h, callMessage(1, "send", `{`+first+`}`))
		s.set(func() { s.tools, s.answer = "", numbered }) // too busy to list them
		verdict = readReply(t, post(h, callMessage(2, "send", `{`+second+`}`)).Body.String()).verdict
	})
	return verdict
}

func TestAChangedWordOrAnAddedDefaultIsAskedAboutOnlyAfterAFault(t *testing.T) {
	for _, pair := range [][2]string{
		{`"subject":"Shipped"`, `"subject":"Order shipped"`},
		{`"subject":"shipped"`, `"subject":"It has shipped"`},
		{`"subject":"Shipped"`, `"subject":"Shipped!"`},
		{`"subject":"Shipped"`, `"subject":"Dispatched"`},
		{`"subject":"Shipped","body":"a b"`, `"subject":"Dispatched","body":"c d"`},
		{`"subject":"ok"`, `"subject":"👍"`},
		{`"subject":"배송됨"`, `"subject":"발송됨"`},
		{`"subject":"A-7"`, `"subject":"A-7!"`},
		{`"lines":["a b"]`, `"lines":["a c","d e"]`},
		{`"order":1`, `"order":1,"priority":"normal"`},
		{`"order":1`, `"order":1,"copies":1`},
		{`"order":1`, `"order":1,"track":true`},
		{`"order":1`, `"order":1,"format":"plain_text"`},
		{`"order":1`, `"order":1,"options":{"urgent":false}`},
	} {
		for _, calls := range [][2]string{pair, {pair[1], pair[0]}} {
			assert.Equal(t, "repeated", secondVerdict(t, always(failsWithTimeout), calls[0], calls[1]), calls)
			assert.Equal(t, "repeated", secondVerdict(t, always(""), calls[0], calls[1]), calls)
			assert.Equal(t, "ran", secondVerdict(t, numbered, calls[0], calls[1]), calls)
		}
	}
}

func TestAnotherIDAddressAmountOrChoiceRunsEvenAfterAFault(t *testing.T) {
	for _, pair := range [][2]string{
		{`"to":"alice","body":"a b"`, `"to":"bob","body":"c d"`},
		{`"to":["alice"]`, `"to":["bob","carol"]`},
		{`"to":"Ann@example.com"`, `"to":"Bob@example.com"`},
		{`"id":"A-7"`, `"id":"A-8"`},
		{`"path":"/Users"`, `"path":"/Library"`},
		{`"amount":5`, `"amount":6`},
		{`"currency":"EUR"`, `"currency":"USD"`},
		{`"status":"open"`, `"status":"in_progress"`},
		{`"state":"Open"`, `"state":"Closed"`},
		{`"state":"Open"`, `"state":"On hold"`},
		{`"urgent":true`, `"urgent":false`},
		{`"priority":"normal"`, `"priority":"high"`},
		{`"order":1`, `"order":1,"priority":"high"`},
		{`"order":1`, `"order":1,"track":false`},
		{`"order":1`, `"order":1,"copies":2`},
	} {
		for _, calls := range [][2]string{pair, {pair[1], pair[0]}} {
			assert.Equal(t, "ran", secondVerdict(t, always(""), calls[0], calls[1]), calls)
		}
	}
}

func TestAnErrorThatMayHaveTakenEffectIsRememberedForADay(t *testing.T) {
	eachFront(t, idemmcp.Config{}, func(t *testing.T, r *rig) {
		r.answer = always(failsWithTimeout)
		r.call("send", mail("It has shipped."))
		r.set(func() { r.answer = numbered })
		for n := range 40 { // these share its group
			require.Equal(t, "ran", r.call("send", `{"to":"`+string(rune('b'+n%20))+string(rune('b'+n/20))+`"}`).verdict)
		}
		time.Sleep(23 * time.Hour)
		assert.Contains(t, r.call("send", mail("It has shipped.")).line(), "It may have taken effect")
		assert.Equal(t, "repeated", r.call("send", mail("It is on its way.")).verdict)
		time.Sleep(2 * time.Hour)
		assert.Equal(t, "ran", r.call("send", mail("It has shipped.")).verdict)
	})
}

const findableTools = `{"name":"send","inputSchema":{"type":"object"}},{"name":"find","inputSchema":{"type":"object"},"annotations":{"readOnlyHint":true}}`

func sendWithIntent(lookUp bool) idemmcp.Tool {
	send := idemmcp.Tool{Intent: &idempotency.Intent{Fields: []string{"to"}, Ignore: []string{"body"}}}
	if lookUp {
		send.Reconcile = &idemmcp.Lookup{Tool: "find", Arguments: map[string]string{"to": "to"}, Found: "sent"}
	}
	return send
}

// beforeAndAfter gives test two clients of one server and one store. The second's guard has these settings for "send".
func beforeAndAfter(t *testing.T, send idemmcp.Tool, test func(t *testing.T, before, after *rig)) {
	bubble(t, func(t *testing.T) {
		core, plain := newGuards(t, idemmcp.Config{})
		configured, err := idemmcp.New(core, idemmcp.Config{Name: "mail", Logger: quiet, Tools: map[string]idemmcp.Tool{"send": send}})
		require.NoError(t, err)
		s := &script{tools: findableTools, answer: numbered}
		client := func(h http.Handler) *rig {
			return &rig{script: s, t: t, core: core, roundTrip: func(message string) string { return post(h, message).Body.String() }}
		}
		test(t, client(plain.Middleware(s)), client(configured.Middleware(s)))
	})
}

func TestAddingAnIntentRunsNoEarlierCallAgain(t *testing.T) {
	first := mail("It has shipped.")
	for answer, verdict := range map[string]string{"": "outcome_unknown", failsWithTimeout: "replayed", `"result":{"content":[]}`: "replayed"} {
		for _, call := range [][]string{{first}, {with(first, `"idempotency_key":"k1"`)}, {first, `"idempotencyKey":"k1"`}} {
			beforeAndAfter(t, sendWithIntent(false), func(t *testing.T, before, after *rig) {
				before.answer = always(answer)
				before.call("send", call[0], call[1:]...)
				assert.Equal(t, verdict, after.call("send", call[0], call[1:]...).verdict, call)
				assert.True(t, after.call("send", mail("It is on its way."), call[1:]...).isError, call)
				assert.Equal(t, 1, after.count(), call)
				after.call("send", `{"to":"b","body":"It has shipped."}`)
				assert.Equal(t, 2, after.count(), call)
			})
		}
	}
}

func TestAddingAnIntentKeepsALostRepeatBlocked(t *testing.T) {
	beforeAndAfter(t, sendWithIntent(true), func(t *testing.T, before, after *rig) {
		first := before.call("send", mail("a b"))
		before.set(func() { before.answer = always("") })
		before.call("send", confirmed(mail("a b"), first))
		time.Sleep(time.Hour)
		assert.Equal(t, "outcome_unknown", after.call("send", mail("a b")).verdict)
		assert.Equal(t, 2, after.count())
	})
}

func TestANewLookUpSettlesACallFromBeforeTheIntent(t *testing.T) {
	for sent, verdict := range map[bool]string{true: "reconciled", false: "ran"} {
		beforeAndAfter(t, sendWithIntent(true), func(t *testing.T, before, after *rig) {
			before.answer = always("")
			before.call("send", mail("a b"))
			time.Sleep(23 * time.Hour)
			after.set(func() {
				after.answer = always(`"result":{"structuredContent":{"sent":` + strconv.FormatBool(sent) + `}}`)
			})
			assert.Equal(t, verdict, after.call("send", mail("a b")).verdict)
			time.Sleep(time.Hour / 2)
			assert.Equal(t, "replayed", after.call("send", mail("a b")).verdict)
			assert.Equal(t, "repeated", after.call("send", mail("c d")).verdict)
		})
	}
}

func TestAnErrorFromBeforeTheIntentCanStillBeAnswered(t *testing.T) {
	beforeAndAfter(t, sendWithIntent(false), func(t *testing.T, before, after *rig) {
		before.answer = always(failsWithTimeout)
		before.call("send", mail("a b"))
		after.set(func() { after.answer = numbered })
		told := after.call("send", mail("a b"))
		assert.Contains(t, told.line(), "repeat_of")
		assert.Equal(t, "ran", after.call("send", confirmed(mail("a b"), told)).verdict)
		assert.Equal(t, "call 2", after.call("send", mail("a b")).texts[0])
	})
}

func TestAModelIsNotPromisedALookUpThatCannotRun(t *testing.T) {
	eachFront(t, idemmcp.Config{Tools: map[string]idemmcp.Tool{"send": sendWithIntent(true)}}, func(t *testing.T, r *rig) {
		r.tools, r.answer = `{"name":"send","inputSchema":{"type":"object"}},{"name":"find","inputSchema":{"type":"object"}}`, always("")
		for range 2 {
			line := r.call("send", mail("a b")).line()
			assert.Contains(t, line, "readOnlyHint")
			assert.NotContains(t, line, "Call again")
		}
		assert.NotContains(t, r.call("send", `{"to":"A"}`).texts[0], "that checks first")
	})
}
