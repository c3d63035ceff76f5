package notice

import (
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestCallersTextIsNoMarkup(t *testing.T) {
	parts := []string{"`", "<!channel>", "@here", "\n", "\u202e", "\xff", "[a](b://c)", "&lt;", `\`, "é", " "}
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var s strings.Builder
		for range 1 + random.IntN(400) {
			s.WriteString(parts[random.IntN(len(parts))])
		}
		text := describe(idempotency.Unsettled{
			RecordInfo: idempotency.RecordInfo{Operation: s.String()}, Fields: map[string]string{s.String(): s.String()},
		}).Text
		require.Equal(t, 6, strings.Count(text, "`"))
		require.False(t, strings.ContainsAny(text, "<>@&[\\\n\u202e"), text)
		require.Less(t, len(text), 1300)
	}
}

func TestAFailedNoticeIsAnErrorWithoutTheURL(t *testing.T) {
	server := httptest.NewServer(http.RedirectHandler("/elsewhere", http.StatusFound))
	hook, err := NewWebhook(server.URL + "/hunter2")
	require.NoError(t, err)
	require.EqualError(t, hook.Post(t.Context(), idempotency.Unsettled{}), "the webhook answered 302")
	server.Close()
	err = hook.Post(t.Context(), idempotency.Unsettled{})
	require.Error(t, err)
	assert.NotRegexp(t, `hunter2|127\.0`, err.Error())
}

func TestAStepsNoticeNamesItsCallAndLeavesThatOpen(t *testing.T) {
	call := idempotency.RecordID("", "order")
	for _, finding := range []idempotency.Effect{idempotency.EffectDone, idempotency.EffectNone, idempotency.EffectUnknown} {
		text := describe(idempotency.Unsettled{RecordInfo: idempotency.RecordInfo{StepOf: call, Step: 2}, Finding: finding}).Text
		assert.Contains(t, text, "step 2 of `"+call.String()+"`")
		assert.NotContains(t, text, "nothing to do")
	}
	assert.NotContains(t, describe(idempotency.Unsettled{Finding: idempotency.EffectDone}).Text, "step")
}

func TestALossIsNotToldAsALostWrite(t *testing.T) {
	m := describe(idempotency.Unsettled{RecordInfo: idempotency.RecordInfo{
		State: idempotency.StateUnknown, Front: "store", Operation: "the store lost records written before 2026-01-31T12:00:00Z",
	}})
	assert.Equal(t, "records_lost", m.Finding)
	assert.Contains(t, m.Text, "The store lost records written before 2026-01-31T12:00:00Z")
	assert.NotContains(t, m.Text, "blocked")
}
