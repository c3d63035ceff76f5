package report_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/report"
)

func TestKeysAreFollowedAsAGuardWould(t *testing.T) {
	var j tape
	a, b := fields{"bill": "a"}, fields{"bill": "b"}
	j.write(pay, a, key("1"), lost)
	j.write(pay, a, key("1")) // a repeat after a lost answer
	j.write(pay, a, key("1")) // one after an answer
	j.write(pay, b, key("1"))
	j.write("POST /refunds", a, key("1"))
	j.write(pay, a, key("1"), caller("other"))
	j.write(pay, fields{"bill": "c"}, func(e *idempotency.Entry) { e.Shadow.Refusal = "key_invalid" })
	j.write(pay, fields{"bill": "d"}, key("2"), func(e *idempotency.Entry) { e.Shadow.Effect = "none" })
	j.write(pay, fields{"bill": "d"}, key("2")) // the key was free
	j.now += 25 * time.Hour
	j.write(pay, a, key("1")) // and so is this one
	j.entries = append(j.entries, j.entries[1], idempotency.Entry{Verdict: idempotency.VerdictRan, Operation: pay})
	slices.Reverse(j.entries)

	r, c := j.read(t)
	assert.Equal(t, report.Counts{Writes: 10, Repeats: 2, RepeatsAfterLost: 1, KeysReused: 2, Refused: 2}, r.Total)
	assert.Equal(t, map[string]int{"caller_mismatch": 1, "key_invalid": 1}, r.Operations[0].Refusals)
	assert.Empty(t, ignored(c))
}

func TestChangedRetriesAreNamedAndIgnored(t *testing.T) {
	var j tape
	j.agent(pay, reworded)
	j.agent("send", reworded, tool)
	j.agent("POST /same", nil)
	r, c := j.read(t)
	assert.Equal(t, report.Counts{Writes: 144, Repeats: 8, RepeatsAfterLost: 8, RepeatsWithoutKey: 8, ChangedRetries: 16}, r.Total)
	assert.Equal(t, "[8 retries differed only in `body` and `sent_at`]", fmt.Sprint(r.Operations[0].Changes))
	assert.Equal(t, map[string][]string{pay: reworded, "send": reworded, "POST /same": nil}, ignored(c))
	assert.True(t, c.Routes[0].Scope.BindsCredentials())
}

func TestARetryUnderANewKey(t *testing.T) {
	var j tape
	j.agent(pay, nil, func(e *idempotency.Entry) { key(e.Attempt)(e) })
	r, c := j.read(t)
	assert.Equal(t, "[8 retries differed only in the key]", fmt.Sprint(r.Operations[0].Changes))
	assert.Empty(t, ignored(c), "two keys may be two writes")
	assert.Contains(t, r.Config(), "keep it for its retries")
}

func TestEqualWritesUnderNewKeysAreCounted(t *testing.T) {
	var j tape
	a, b := fields{"bill": "a"}, fields{"bill": "b"}
	j.write(pay, a, key("1"))
	j.write(pay, a, key("2")) // counted
	j.write(pay, a, key("2")) // a repeat
	j.write(pay, a, key("3"), caller("other"))
	j.now += 5 * time.Hour
	j.write(pay, a, key("4")) // counted
	j.now += 25 * time.Hour
	j.write(pay, a, key("5"))
	j.write(pay, b, key("6"), status(422)) // it had no effect
	j.write(pay, b, key("7"), lost)
	j.write(pay, b, key("8")) // a changed retry
	r, c := j.read(t)
	assert.Equal(t, report.Counts{Writes: 9, Repeats: 1, ChangedRetries: 1, EqualUnderNewKey: 2}, r.Total)
	assert.Contains(t, r.Operations[0].Notes(), "2 writes equalled an earlier one under a new key, which a guard stops only under an intent")
	assert.Empty(t, ignored(c), "they may have been meant")
	assert.Contains(t, r.Config(), "#   intent: {}")
	assert.NotContains(t, r.Config(), "Have callers send a key")
}

func TestEachColumnNamesItsMemberInJSON(t *testing.T) {
	counts := report.Counts{Writes: 1, Repeats: 2, RepeatsAfterLost: 3, KeysReused: 4, Refused: 5, ChangedRetries: 6, EqualUnderNewKey: 7}
	text, err := json.Marshal(counts)
	require.NoError(t, err)
	require.Len(t, counts.Cells(), len(report.Columns))
	for _, cell := range counts.Cells() {
		assert.Contains(t, string(text), fmt.Sprintf("%q:%d", cell.Member, cell.N))
	}
}

func TestKeysThatWorkAreNoEvidenceForAnIntent(t *testing.T) {
	for name, more := range map[string]func(*tape){
		"one write without a key": func(j *tape) { j.write(pay, fields{"bill": "x"}) },
		"one under a new key": func(j *tape) {
			j.write(pay, fields{"bill": "x"}, key("1"), lost)
			j.write(pay, fields{"bill": "x"}, key("2"))
		},
	} {
		var j tape
		j.agent(pay, nil, func(e *idempotency.Entry) { key(e.Shadow.Fingerprint)(e) })
		more(&j)
		r, c := j.read(t)
		assert.Equal(t, 8, r.Total.RepeatsAfterLost, name)
		assert.Empty(t, ignored(c), name)
	}
}

func TestOnePieceOfCounterEvidenceStopsARule(t *testing.T) {
	first, second := fields{"bill": "x", "body": "1", "sent_at": "1"}, fields{"bill": "x", "body": "2", "sent_at": "2"}
	pair := func(gap time.Duration, then fields, a, b []option) func(*tape) {
		return func(j *tape) {
			j.write(pay, first, a...)
			j.now += gap
			j.write(pay, then, b...)
		}
	}
	one := func(values fields, options ...option) func(*tape) {
		return func(j *tape) { j.write(pay, values, options...) }
	}
	for name, tt := range map[string]struct {
		more func(*tape)
		says string
	}{
		"both were answered":        {pair(0, second, nil, nil), "`body` is not ignored: it helps to tell 1 write"},
		"again a month later":       {pair(720*time.Hour, second, nil, nil), "`sent_at` is not ignored"},
		"long after a lost answer":  {pair(2*time.Hour, second, []option{lost}, nil), "`sent_at` is not ignored"},
		"the same on purpose":       {pair(0, first, nil, nil), "would be swallowed"},
		"the same just past a ttl":  {pair(11*time.Minute, first, nil, nil), "would be swallowed"},
		"the same hours later":      {pair(2*time.Hour, first, nil, nil), "does not name one action"},
		"the same under a new key":  {pair(0, first, []option{key("1")}, []option{key("2")}), "would be swallowed"},
		"a late retry with its key": {pair(2*time.Hour, first, []option{key("1")}, []option{key("1")}), "came with a key"},
		"two callers":               {pair(0, second, []option{lost}, []option{caller("b")}), "another caller"},
		"another hash key":          {one(first, hashKey("2")), "different keys"},
		"a key since a restart":     {pair(time.Hour, second, []option{hashKey("2")}, []option{hashKey("3")}), "for the last 1 write, or give every instance"},
		"partial fields":            {one(first, partial), "lacks some fields"},
		"an unread body":            {one(nil, func(e *idempotency.Entry) { e.Shadow.Fingerprint = "" }), "could not be read"},
		"a scope":                   {one(first, func(e *idempotency.Entry) { e.Scope = "ab" }), "keep that scope"},
		"an intent":                 {one(first, key("1"), func(e *idempotency.Entry) { e.Shadow.KeyFrom = "intent" }), "an intent already"},
		"a field inside":            {one(fields{"body.bill": "1"}), "`body` is not ignored: an intent cannot name it alone"},
		"another letter case":       {one(fields{"Body": "1"}), "`body` is not ignored: an intent cannot name it alone"},
	} {
		t.Run(name, func(t *testing.T) {
			var j tape
			j.agent(pay, reworded)
			tt.more(&j)
			r, c := j.read(t)
			assert.Empty(t, ignored(c))
			assert.Contains(t, r.Config(), tt.says)
			assert.GreaterOrEqual(t, r.Total.ChangedRetries, 8, "the retries are still counted")
		})
	}
}

func TestWhatIsNoCounterEvidence(t *testing.T) {
	var j tape
	j.agent(pay, reworded)
	j.write(pay, fields{"bill": "rejected", "body": "1"}, status(422))
	j.write(pay, fields{"bill": "rejected", "body": "2"})
	j.write(pay, fields{"bill": "failed", "body": "1"}, status(500))
	j.write(pay, fields{"bill": "failed", "body": "2"}, status(500))
	r, c := j.read(t)
	require.Equal(t, map[string][]string{pay: reworded}, ignored(c))
	assert.Contains(t, r.Config(), "1 write got through after a 4xx, and would not have run")
	assert.Contains(t, r.Config(), "1 write came soon after a 5xx")
}

func TestNoRuleStopsAWriteThatGotThroughAfterAFailure(t *testing.T) {
	for name, options := range map[string][]option{pay: nil, "pay": {tool}} {
		var j tape
		j.agent(name, reworded, options...)
		j.write(name, fields{"bill": "busy", "body": "1"}, append(options, status(503))...)
		j.write(name, fields{"bill": "busy", "body": "2"}, options...)
		r, c := j.read(t)
		assert.Empty(t, ignored(c), name)
		assert.Contains(t, r.Config(), "1 write got through after a", name)
	}
}

func TestARuleWarnsOfTheRetriesThatItWouldBlock(t *testing.T) {
	var j tape
	j.agent(pay, nil)
	r, _ := j.read(t)
	assert.NotContains(t, r.Config(), "unknown outcome", "a guard outwaits a caller who leaves")
	j.write(pay, fields{"bill": "cut"}, status(502), func(e *idempotency.Entry) { e.Shadow.Effect = "unknown" })
	j.write(pay, fields{"bill": "cut"})
	r, _ = j.read(t)
	assert.Contains(t, r.Config(), "1 write followed an unknown outcome")
}

func TestARefusedWriteIsNoRepeatToo(t *testing.T) {
	var j tape
	for range 3 {
		j.write(pay, fields{"bill": "1"}, lost, func(e *idempotency.Entry) { e.Shadow.Refusal = "key_invalid" })
	}
	r, _ := j.read(t)
	assert.Equal(t, report.Counts{Writes: 3, Refused: 3}, r.Total)
}

func TestANewWriteAfterALostAnswerIsNoRetry(t *testing.T) {
	t.Run("among equal amounts", func(t *testing.T) {
		var j tape
		for i := range 100 {
			j.write(pay, fields{"bill": fmt.Sprint(i), "sum": "500"}, func(e *idempotency.Entry) { e.Shadow.Delivered = i%4 != 0 })
		}
		r, c := j.read(t)
		assert.Equal(t, report.Counts{Writes: 100}, r.Total)
		assert.Empty(t, ignored(c))
	})
	t.Run("in an outage", func(t *testing.T) {
		var j tape
		j.agent(pay, nil, func(e *idempotency.Entry) { e.Shadow.Fields["sum"] = e.Shadow.Fields["bill"] })
		for i := range 21 {
			j.write(pay, fields{"bill": fmt.Sprint("x", i), "sum": "7"}, func(e *idempotency.Entry) { e.Shadow.Delivered = i == 20 })
		}
		r, c := j.read(t)
		assert.Empty(t, ignored(c)[pay])
		assert.Contains(t, r.Config(), "`bill` is not ignored: the evidence is thin")
		assert.True(t, r.Operations[0].Changes[0].Thin)
	})
	t.Run("by its name alone", func(t *testing.T) {
		for _, name := range []string{"invoice", "to", "payment.customerId", "order_no", "amount_cents", "amount.value", "recipient.name", "invoiceNum"} {
			var j tape
			j.agent(pay, []string{name})
			_, c := j.read(t)
			assert.Empty(t, ignored(c), name)
		}
		for _, name := range []string{"customer_note", "order.sentAt", "email.subject", "request_id"} {
			var j tape
			j.agent(pay, []string{name})
			_, c := j.read(t)
			assert.Equal(t, []string{name}, ignored(c)[pay])
		}
	})
	t.Run("at another path", func(t *testing.T) {
		var j tape
		for i := range 40 {
			j.write(fmt.Sprintf("POST /accounts/%d/close", i), fields{"at": j.now.String()}, func(e *idempotency.Entry) { e.Shadow.Delivered = i%4 != 0 })
		}
		r, _ := j.read(t)
		assert.Equal(t, report.Counts{Writes: 40}, r.Total)
	})
}

func TestThinEvidenceLeavesARuleCommentedOut(t *testing.T) {
	var j tape
	j.write(pay, fields{"bill": "1"}, lost)
	j.write(pay, fields{"bill": "1"})
	r, c := j.read(t)
	assert.Empty(t, ignored(c))
	assert.Contains(t, r.Config(), "the evidence is thin")
	assert.Contains(t, r.Config(), "\n  #   intent: {fields: [\"bill\"]}\n")
}

func TestAToolThatIsRepeatedOnPurposeAsks(t *testing.T) {
	var j tape
	j.agent("click", reworded, tool)
	j.write("click", fields{"on": "next"}, tool)
	j.write("click", fields{"on": "next"}, tool)
	r, c := j.read(t)
	assert.Equal(t, 1, r.Total.Repeats)
	assert.EqualValues(t, "ask", c.MCP.Tools["click"].Repeats)
	assert.Empty(t, ignored(c))
}

func TestPathsThatDifferInAnIDAreOneRoute(t *testing.T) {
	var j tape
	for i := range 12 {
		j.write(fmt.Sprintf("POST /v1/accounts/%d/cards/card_%[1]dx", i), nil)
		j.write(fmt.Sprintf("POST /v2/users/%c/mail", 'a'+i), nil)
		j.write(fmt.Sprintf("POST /v1/%c", 'a'+i%2), nil)
		j.write(fmt.Sprintf("POST /tags/%c", 'a'+i%2), nil, func(e *idempotency.Entry) { e.Shadow.Route = "/tags/{tag}" })
	}
	j.write("POST /", nil)
	j.write("POST /V1/A/", nil)
	r, _ := j.read(t)
	writes := map[string]int{}
	for _, op := range r.Operations {
		writes[op.Name] = op.Writes
	}
	assert.Equal(t, map[string]int{
		"POST /v1/accounts/{id}/cards/{id2}": 12, "POST /v2/users/{id}/mail": 12, "POST /v1/a": 7, "POST /v1/b": 6, "POST /tags/{tag}": 12, "POST /{$}": 1,
	}, writes)
}

func TestARuleGovernsOnlyWhatItHasEvidenceFor(t *testing.T) {
	var j tape
	j.agent("POST /orders/7", reworded)
	j.agent("POST /carts/7", reworded)
	j.write("POST /orders/search", nil)
	_, c := j.read(t)
	assert.Equal(t, map[string][]string{"POST /carts/{id}": reworded}, ignored(c))
}

func TestCallersTextStaysText(t *testing.T) {
	for text, nameable := range map[string]bool{
		"a\nscope: single": true, "a\r\u2028\u0085b": true, "\x1b[2J": false, "\x1b\u202ex": true, `"}, x: #\`: true, "null": true, "é😀\x00": true,
		"a..b": false, " a": false, "a\xff": false, strings.Repeat("é", 200): false,
	} {
		var j tape
		j.agent(pay, []string{text})
		j.agent(text, reworded, tool)
		j.agent("POST /"+text, reworded)
		j.agent("*", reworded, tool)
		_, c := j.read(t)
		assert.True(t, c.Scope.IsZero())
		assert.NotContains(t, c.MCP.Tools, "*")
		assert.Equal(t, nameable, slices.Contains(ignored(c)[pay], text), "%q", text)
		assert.True(t, !nameable || ignored(c)[text] != nil, "%q", text)
	}
}

func TestTooManyOperationsAreStillCounted(t *testing.T) {
	var j tape
	for i := range 20_100 {
		j.write(fmt.Sprint("tool", i), nil, tool)
	}
	r, _ := j.read(t)
	assert.Equal(t, 20_100, r.Total.Writes)
	assert.Equal(t, "(other)", r.Operations[0].Name)
	assert.Contains(t, r.Config(), "do not fit")
}

func TestAnEmptyJournalSaysHowToStart(t *testing.T) {
	r, _ := new(tape).read(t)
	assert.Contains(t, r.Config(), "idem proxy --shadow")
}

func TestAReportThatCannotHoldEveryWriteSuggestsNothing(t *testing.T) {
	var j tape
	j.agent(pay, reworded)
	wide := fields{}
	for i := range 64 {
		wide[fmt.Sprint(i)] = ""
	}
	j.write("POST /wide", wide, status(400))
	j.entries = append(j.entries, slices.Repeat(j.entries[len(j.entries)-1:], 250_000)...)
	r, c := j.read(t)
	assert.True(t, r.Truncated)
	assert.Empty(t, ignored(c))
}

func TestAPathThatCarriesReadsTooGetsNoActiveRule(t *testing.T) {
	var j tape
	with := func(name string, value func() string) option {
		return func(e *idempotency.Entry) { e.Shadow.Fields[name] = short(value()) }
	}
	constant := func() string { return "the same" }
	j.agent("POST /graphql", nil)
	j.agent("POST /api", nil, with("query", constant))
	j.agent("POST /node", nil, with("jsonrpc", constant))
	j.agent("POST /ajax", nil, with("action", constant))
	j.write("POST /ajax", fields{"action": "balance"})
	j.agent("POST /cards", nil, with("method", constant))
	r, c := j.read(t)
	assert.Equal(t, map[string][]string{"POST /cards": nil}, ignored(c))
	assert.Equal(t, 4, strings.Count(r.Config(), "carries reads too"))
}
