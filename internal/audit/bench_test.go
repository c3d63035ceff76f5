package audit_test

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/audit"
)

// BenchmarkMillion holds a million rows against a file journal of a million runs.
func BenchmarkMillion(b *testing.B) {
	const million = 1_000_000
	const start = `{"v":1,"time":"2026-01-31T12:00:07.123456Z","id":"%032[1]x","attempt":"%032[1]x","front":"http",` +
		`"operation":"POST /v1/payments","fields":{"invoice":"A-%[1]d","supplier":"acme"},"verdict":`
	path := filepath.Join(b.TempDir(), "journal.jsonl")
	file, err := os.Create(path)
	require.NoError(b, err)
	w := bufio.NewWriter(file)
	table, lines := []byte("id,created,invoice,amount,currency,status\n"), []byte{}
	for i := 1; i <= million; i++ {
		fmt.Fprintf(w, start+`"started","instance":"web-1:42"}`+"\n"+start+`"ran","status":201,"duration_ns":1500000,"instance":"web-1:42"}`+"\n", i)
		table = fmt.Appendf(table, "py_%d,2026-01-31 12:00:07,A-%[1]d,12.50,EUR,Paid\n", i)
		lines = fmt.Appendf(lines, `{"id":"py_%d","created":1769860807,"invoice":"A-%[1]d","amount":1250,"currency":"EUR","status":"Paid"}`+"\n", i)
	}
	require.NoError(b, w.Flush())
	require.NoError(b, file.Close())
	journal, err := idempotency.OpenFileJournal(path, idempotency.FileJournalConfig{ReadOnly: true})
	require.NoError(b, err)
	defer journal.Close()

	for name, effects := range map[string][]byte{"CSV": table, "JSONLines": lines} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				r, err := audit.Run(b.Context(), journal, bytes.NewReader(effects), options())
				require.NoError(b, err)
				require.Equal(b, []int{million, million, 0}, []int{r.Runs, r.Effects, r.Findings()})
			}
		})
	}
}
