package jsonl_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/storage/batch"
	"github.com/idempotency/idempotency/internal/storage/jsonl"
)

func journalPath(t testing.TB) string { return filepath.Join(t.TempDir(), "journal.jsonl") }

func open(t testing.TB, path string, cfg jsonl.Config) *jsonl.Journal {
	t.Helper()
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	j, err := jsonl.Open(path, cfg)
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

func appendText(t testing.TB, path, text string) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(t, err)
	_, err = f.WriteString(text)
	require.NoError(t, errors.Join(err, f.Close()))
}

// In these tests an entry is a number, which is also its time.
func lineOf(n int) string {
	return fmt.Sprintf(`{"n":%d,"padding":"0123456789abcdefghijklmnopqrstuvwxyz"}`+"\n", n)
}

var numbers = jsonl.Format[int]{
	Cut: func(line []byte) (first, rest []byte) { return line, nil },
	Decode: func(text []byte) (int, error) {
		var e struct{ N int }
		if json.Unmarshal(text, &e) != nil {
			return 0, jsonl.ErrDamaged
		}
		return e.N, nil
	},
	Time: func(n int) time.Time { return time.Unix(int64(n), 0) },
}

func entrySeries(n int) (entries []int) {
	for i := range n {
		entries = append(entries, i)
	}
	return entries
}

func appendEntries(t testing.TB, j *jsonl.Journal, entries ...int) []int {
	t.Helper()
	for _, n := range entries {
		require.NoError(t, j.Append(t.Context(), []byte(lineOf(n))))
	}
	return entries
}

func read(t testing.TB, j *jsonl.Journal, each func(n int)) error {
	return jsonl.Read(t.Context(), j, numbers, func([]byte) bool { return false }, func(n int) bool {
		each(n)
		return true
	})
}

func wholeJournal(t testing.TB, j *jsonl.Journal) (entries []int) {
	t.Helper()
	require.NoError(t, read(t, j, func(n int) { entries = append(entries, n) }))
	return entries
}

func TestBatchSharesOneCommitAndItsFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		defer time.Sleep(batch.Linger)
		j := open(t, journalPath(t), jsonl.Config{})
		var sizes []int
		gate, errDisk := make(chan struct{}), errors.New("no space left")
		j.InterceptCommit(func(data []byte, commit func([]byte) error) error {
			<-gate
			if sizes = append(sizes, bytes.Count(data, []byte("}\n"))); len(sizes) == 2 {
				return errors.Join(commit(data[:20]), errDisk)
			}
			return commit(data)
		})
		var wg sync.WaitGroup
		wg.Go(func() { assert.NoError(t, j.Append(t.Context(), []byte(lineOf(0)))) })
		synctest.Wait()
		for range 20 {
			wg.Go(func() { assert.ErrorIs(t, j.Append(t.Context(), []byte(lineOf(9))), errDisk) })
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		assert.ErrorIs(t, j.Append(ctx, []byte(lineOf(8))), context.DeadlineExceeded, "a hung disk holds no caller")
		close(gate)
		wg.Wait()

		appendEntries(t, j, 1)
		assert.Equal(t, []int{1, 20, 1}, sizes)
		assert.Equal(t, entrySeries(2), wholeJournal(t, j))
	})
}

func TestAppendEndsATornLineFirst(t *testing.T) {
	path := journalPath(t)
	j := open(t, path, jsonl.Config{})
	var want string
	for cut := range len(lineOf(0)) {
		torn := lineOf(0)[:cut]
		appendText(t, path, torn)
		appendEntries(t, j, 1)
		if torn != "" {
			want += torn + "\n"
		}
		want += lineOf(1)
	}
	assert.Equal(t, want, fileText(t, path))
}
