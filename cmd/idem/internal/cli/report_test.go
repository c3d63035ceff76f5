package cli_test

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/cli"
)

func TestReportReadsAPeriodAndSaysHowToStart(t *testing.T) {
	path := filepath.Join(t.TempDir(), "journal.jsonl")
	report := func(want int, args ...string) string {
		var out strings.Builder
		status := cli.Run(t.Context(), append([]string{"report", "--journal", "file:" + path}, args...), nil, &out, &out)
		assert.Equal(t, want, status, out.String())
		return out.String()
	}
	assert.Contains(t, report(2), "idem proxy --shadow")

	journal, err := idempotency.OpenFileJournal(path, idempotency.FileJournalConfig{})
	require.NoError(t, err)
	require.NoError(t, journal.Append(t.Context(), idempotency.Entry{
		Time: time.Now().Add(-2 * time.Hour), Attempt: "1", Front: "mcp", Operation: "pay\x1b[2J\u202e", Verdict: idempotency.VerdictShadowed,
		Shadow: &idempotency.Shadow{Refusal: "key_invalid"},
	}))
	require.NoError(t, journal.Close())

	assert.Contains(t, report(0), "1 request would have got key_invalid")
	assert.Regexp(t, `NEW KEY +KEY REUSED(?s:.*)\nNEW KEY +Equal a write`, report(0))
	for _, form := range []string{"--since=3h", "--json", "--suggest"} {
		out := report(0, form)
		assert.Contains(t, out, `[2J\u202e`)
		assert.NotContains(t, out, "\x1b")
	}
	assert.Contains(t, report(0, "--since", "1h"), "idem proxy --shadow")
	assert.Contains(t, report(0, "--since", "1h", "--json"), `"operations": []`)
	assert.Contains(t, report(2, "--json", "--suggest"), "suggest")
}
