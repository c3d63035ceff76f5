package audit_test

import (
	"bufio"
	"bytes"
	"database/sql"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/audit"
	"github.com/idempotency/idempotency/sqlstore"
)

const (
	million = 1_000_000

	// An entry's members up to its verdict, and the rest of a run's two entries.
	entryStart = `"time":"2026-01-31T12:00:07.123456Z","id":"%032x","attempt":"%032x","front":"http",` +
		`"operation":"POST /v1/payments","fields":{"invoice":"A-%d","supplier":"acme"},"verdict":%s`
	started = `"started","instance":"web-1:42"}`
	ran     = `"ran","status":201,"duration_ns":1500000,"instance":"web-1:42"}`
)

// BenchmarkMillion holds a million rows against a journal of a million runs.
func BenchmarkMillion(b *testing.B) {
	table, lines := []byte("id,created,invoice,amount,currency,status\n"), []byte{}
	for i := 1; i <= million; i++ {
		table = fmt.Appendf(table, "py_%d,2026-01-31 12:00:07,A-%[1]d,12.50,EUR,Paid\n", i)
		lines = fmt.Appendf(lines, `{"id":"py_%d","created":1769860807,"invoice":"A-%[1]d","amount":1250,"currency":"EUR","status":"Paid"}`+"\n", i)
	}
	for _, bb := range []struct {
		name    string
		open    func(*testing.B) idempotency.Journal
		effects []byte
	}{{"File/CSV", fileJournal, table}, {"File/JSONLines", fileJournal, lines}, {"SQLite/CSV", sqliteJournal, table}} {
		b.Run(bb.name, func(b *testing.B) {
			journal := bb.open(b)
			for b.Loop() {
				r, err := audit.Run(b.Context(), journal, bytes.NewReader(bb.effects), options())
				require.NoError(b, err)
				require.Equal(b, []int{million, million, 0}, []int{r.Runs, r.Effects, r.Findings()})
			}
		})
	}
}

func fileJournal(b *testing.B) idempotency.Journal {
	b.Helper()
	path := filepath.Join(b.TempDir(), "journal.jsonl")
	file, err := os.Create(path)
	require.NoError(b, err)
	w := bufio.NewWriter(file)
	for i := 1; i <= million; i++ {
		for _, end := range []string{started, ran} {
			fmt.Fprintf(w, `{"v":1,`+entryStart+"\n", i, i, i, end)
		}
	}
	require.NoError(b, w.Flush())
	require.NoError(b, file.Close())
	journal, err := idempotency.OpenFileJournal(path, idempotency.FileJournalConfig{ReadOnly: true})
	require.NoError(b, err)
	b.Cleanup(func() { journal.Close() })
	return journal
}

// sqliteJournal fills the table in one statement, as appending would take minutes.
func sqliteJournal(b *testing.B) idempotency.Journal {
	b.Helper()
	db, err := sql.Open("sqlite", "file:"+filepath.Join(b.TempDir(), "idem.db")+"?_pragma=busy_timeout(5000)&_pragma=synchronous(FULL)")
	require.NoError(b, err)
	b.Cleanup(func() { db.Close() })
	store, err := sqlstore.NewSQLite(b.Context(), db, sqlstore.Config{})
	require.NoError(b, err)
	_, err = db.ExecContext(b.Context(), `
WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i <= 2 * $1)
INSERT INTO idempotency_journal (time_us, record_id, entry)
SELECT 1769860807123456, unhex(format('%032x', i / 2)), CAST(format($2, i / 2, i / 2, i / 2, iif(i % 2, $3, $4)) AS BLOB) FROM n`,
		million, "{"+entryStart, ran, started)
	require.NoError(b, err)
	return store.Journal()
}
