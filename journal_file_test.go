package idempotency_test

import (
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/journaltest"
)

func journalPath(t testing.TB) string { return filepath.Join(t.TempDir(), "journal.jsonl") }

func openFileJournal(t testing.TB, path string, cfg idempotency.FileJournalConfig) *idempotency.FileJournal {
	t.Helper()
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	j, err := idempotency.OpenFileJournal(path, cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, j.Close()) })
	return j
}

func fileText(t testing.TB, path string) string {
	t.Helper()
	b, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(b)
}

func TestFileJournalKeepsTheContract(t *testing.T) {
	for name, cfg := range map[string]idempotency.FileJournalConfig{"one file": {}, "rotating": {MaxBytes: 500}} {
		t.Run(name, func(t *testing.T) {
			journaltest.Run(t, func(t *testing.T) idempotency.Journal { return openFileJournal(t, journalPath(t), cfg) })
		})
	}
}
