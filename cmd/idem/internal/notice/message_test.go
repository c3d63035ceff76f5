package notice

import (
	"encoding/json"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestCallersTextIsNoMarkup(t *testing.T) {
	parts := []string{"`", "<!channel>", "@here", "\n", "\u202e", "\xff", "[a](b://c)", "&lt;", `\`, "é", " ", "a.example", "。", ".", "1", "{{DATE()}}"}
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var b strings.Builder
		for range 1 + random.IntN(400) {
			b.WriteString(parts[random.IntN(len(parts))])
		}
		s := b.String()
		u := idempotency.Unsettled{
			RecordInfo: idempotency.RecordInfo{Operation: s, Work: idempotency.Work{Key: s, Scope: s, API: s}, Step: random.IntN(2)},
			Fields:     map[string]string{s: s},
		}
		for _, text := range []string{describe(u, false).Text, describeBurst(many(u, 20), false).Text} {
			spans := strings.Split(text, "`")
			require.Equal(t, 1, len(spans)%2, text)
			for i := 1; i < len(spans); i += 2 {
				require.NotRegexp(t, `[<>@&\[\\\n\x{202e}:{。]|\.\D|\.\d+\.`, spans[i])
			}
			require.LessOrEqual(t, len(text), 2000)
		}
	}
	assert.Equal(t, " `amount=12.50, to=10%2E0%2E0.1`", quote("amount=12.50, to=10.0.0.1", 100))
}

func many(u idempotency.Unsettled, n int) (burst []idempotency.Unsettled) {
	for i := range n {
		u.ID = idempotency.ID{1, byte(i), byte(i >> 8)}
		burst = append(burst, u)
	}
	return burst
}

func jsonOf(t *testing.T, m message) string {
	text, err := json.Marshal(m)
	require.NoError(t, err)
	return string(text)
}

func TestANoticeSaysWhoseWriteItIsAndKeepsSecretsOut(t *testing.T) {
	u := idempotency.Unsettled{RecordInfo: idempotency.RecordInfo{
		ID: idempotency.ID{1}, State: idempotency.StateUnknown, Front: "http", Operation: "POST /pay",
		Work:    idempotency.Work{Key: "order-42", Scope: "acme\n\nbilling", API: "billing", Arguments: "hunter2"},
		Failure: &idempotency.Response{Body: []byte("hunter2")},
	}}
	assert.JSONEq(t, `{"finding": "unknown", "text": "idem: A write's outcome is unknown, and its key is blocked until someone settles it. `+
		"`POST /pay` `key=order-42, scope=acme, api=billing` See `idem show "+u.ID.String()+"`"+`",
		"record": {"id": "`+u.ID.String()+`", "state": "unknown", "operation": "POST /pay", "key": "order-42", "scope": "acme", "api": "billing"}}`,
		jsonOf(t, describe(u, false)))
	assert.NotRegexp(t, "order-42|acme|billing", jsonOf(t, describe(u, true))+jsonOf(t, describeBurst(many(u, 4), true)))
	u.Front = "mcp"
	assert.NotContains(t, jsonOf(t, describe(u, false)), "acme")
}

func TestABurstCountsAllAndLeadsWithWhatNeedsAPerson(t *testing.T) {
	owed := idempotency.Unsettled{RecordInfo: idempotency.RecordInfo{ID: idempotency.ID{2}}, Finding: idempotency.EffectNone}
	m := describeBurst(append(many(idempotency.Unsettled{Finding: idempotency.EffectDone}, 4999), owed), false)
	assert.Contains(t, m.Text, "5000 records: 1 still owed, 4999 found to have happened")
	assert.Contains(t, m.Text, "and 4990 more")
	assert.Equal(t, noticeOf(owed, false), m.notice)
	assert.Equal(t, 5000, m.Count)
	assert.Greater(t, len(m.Notices), 100)
	assert.Less(t, len(jsonOf(t, m)), 70<<10)
}

func TestAStepsNoticeNamesItsCallAndLeavesThatOpen(t *testing.T) {
	call := idempotency.RecordID("", "order")
	for _, finding := range []idempotency.Effect{idempotency.EffectDone, idempotency.EffectNone, idempotency.EffectUnknown} {
		text := describe(idempotency.Unsettled{RecordInfo: idempotency.RecordInfo{StepOf: call, Step: 2}, Finding: finding}, false).Text
		assert.Contains(t, text, "step 2 of `"+call.String()+"`")
		assert.NotContains(t, text, "nothing to do")
	}
	assert.NotContains(t, describe(idempotency.Unsettled{Finding: idempotency.EffectDone}, false).Text, "step")
}

func TestALossIsNotToldAsALostWrite(t *testing.T) {
	m := describe(idempotency.Unsettled{RecordInfo: idempotency.RecordInfo{
		State: idempotency.StateUnknown, Front: "store", Operation: "the store lost records written before 2026-01-31T12:00:00Z",
	}}, false)
	assert.Equal(t, "records_lost", m.Finding)
	assert.Contains(t, m.Text, "The store lost records written before 2026-01-31T12:00:00Z")
	assert.NotContains(t, m.Text, "blocked")
}
