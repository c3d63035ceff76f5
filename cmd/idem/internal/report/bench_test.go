package report_test

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/report"
)

// BenchmarkMillion reads a file of a million writes with six fields, all on one route and
// within ten minutes, so that any could be a retry of any other. A tenth are.
func BenchmarkMillion(b *testing.B) {
	const million = 1_000_000
	path := filepath.Join(b.TempDir(), "journal.jsonl")
	file, err := os.Create(path)
	require.NoError(b, err)
	w, start := bufio.NewWriter(file), time.Date(2026, 1, 31, 0, 0, 0, 0, time.UTC)
	for i := range million {
		invoice := i
		if i%10 == 9 {
			invoice -= 9
		}
		fmt.Fprintf(w, `{"v":2,"time":%q,"attempt":"%032x","front":"http","operation":"POST /v1/payments","verdict":"shadowed","status":201,`+
			`"duration_ns":1500000,"instance":"web-1:42","shadow":{"fingerprint":"%032[2]x","effect":"done","delivered":%[3]t,"fields":`+
			`{"amount":"%016[4]x","body":"%016[2]x","currency":"0000000000000000","invoice":"%016[5]x","sent_at":"%016[2]x","supplier":"%016[6]x"}}}`+"\n",
			start.Add(time.Duration(i)*500*time.Microsecond).Format(time.RFC3339Nano), i, i%10 != 0, invoice%7, invoice, invoice%1000)
	}
	require.NoError(b, w.Flush())
	require.NoError(b, file.Close())
	journal, err := idempotency.OpenFileJournal(path, idempotency.FileJournalConfig{ReadOnly: true})
	require.NoError(b, err)
	defer journal.Close()

	for b.Loop() {
		r, err := report.Build(b.Context(), journal, idempotency.Query{})
		require.NoError(b, err)
		require.Equal(b, report.Counts{Writes: million, ChangedRetries: million / 10}, r.Total)
		require.Equal(b, reworded, r.Operations[0].Rule.Ignore)
	}
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	b.ReportMetric(float64(memory.Sys>>20), "peak-MiB")
}
