package entryjson_test

import (
	"bytes"
	"encoding/json"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
)

func TestAStepsEntryIsReadAsEncodingJSONReadsIt(t *testing.T) {
	e := journaltest.Entry(1)
	e.Resumes, e.StepOf, e.Step, e.Transactional = journaltest.Entry(0).Attempt, journaltest.Entry(2).ID, 12, true
	e.KeyHash, e.BareScope, e.Request = idempotency.KeyHash("k"), e.Scope, "0a:0b"
	text, err := json.Marshal(e)
	require.NoError(t, err)
	got, ok := entryjson.Decode[idempotency.ID, idempotency.Verdict, idempotency.Shadow](text, `{"time":"`)
	require.True(t, ok)
	require.Equal(t, e, idempotency.Entry(got))

	random := rand.New(rand.NewPCG(1, 2))
	for range 20_000 {
		damaged := bytes.Clone(text)
		damaged[random.IntN(len(text))] = `"{},:0a9-g `[random.IntN(11)]
		if got, ok := entryjson.Decode[idempotency.ID, idempotency.Verdict, idempotency.Shadow](damaged, `{"time":"`); ok {
			var want idempotency.Entry
			require.NoError(t, json.Unmarshal(damaged, &want), "%s", damaged)
			require.Equal(t, want, idempotency.Entry(got), "%s", damaged)
		}
	}
}
