package jsonl_test

import (
	"bytes"
	"compress/gzip"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/storage/jsonl"
)

// seconds is a format whose lines are Unix times.
var seconds = jsonl.Format[int]{
	Cut:    func(line []byte) (first, rest []byte) { return line, nil },
	Decode: func(text []byte) (int, error) { return strconv.Atoi(string(text)) },
	Time:   func(n int) time.Time { return time.Unix(int64(n), 0) },
}

func readSeconds(t *testing.T, j *jsonl.Journal) (all []int) {
	require.NoError(t, jsonl.Read(t.Context(), j, seconds, func([]byte) bool { return false }, func(n int) bool {
		all = append(all, n)
		return true
	}))
	return all
}

func TestAWriteThatAPruningOvertakesIsNotLost(t *testing.T) {
	for before, want := range map[int64][]int{1: {1, 2, 9}, 2: {2, 9}, 3: {9}} {
		path := journalPath(t)
		writer, pruner := open(t, path, jsonl.Config{}), open(t, path, jsonl.Config{})
		require.NoError(t, writer.Append(t.Context(), []byte("1\n2\n")))
		overtaken := false
		writer.InterceptCommit(func(data []byte, commit func([]byte) error) error {
			if !overtaken {
				overtaken = true
				assert.NoError(t, jsonl.Prune(t.Context(), pruner, seconds, time.Unix(before, 0)))
			}
			return commit(data)
		})
		require.NoError(t, writer.Append(t.Context(), []byte("9\n")))
		assert.Equal(t, want, readSeconds(t, pruner))
	}
}

func TestPruningLogrotatesFiles(t *testing.T) {
	path := journalPath(t)
	j := open(t, path, jsonl.Config{})
	var packed bytes.Buffer
	z := gzip.NewWriter(&packed)
	_, _ = z.Write([]byte("2\n3\n"))
	require.NoError(t, z.Close())
	for suffix, text := range map[string]string{"-20260101": "1\n", "-20260102.gz": packed.String(), "-20260103": "4\nunreadable\n6\n"} {
		require.NoError(t, os.WriteFile(path+suffix, []byte(text), 0o600))
	}
	require.NoError(t, jsonl.Prune(t.Context(), j, seconds, time.Unix(3, 0)))
	assert.NoFileExists(t, path+"-20260101")
	require.NoError(t, os.Rename(path+"-20260103", path+".aside"))
	assert.Equal(t, []int{3}, readSeconds(t, j))

	require.NoError(t, os.Rename(path+".aside", path+"-20260103"))
	require.ErrorContains(t, jsonl.Prune(t.Context(), j, seconds, time.Unix(9, 0)), "unreadable")
	assert.Equal(t, "4\nunreadable\n6\n", fileText(t, path+"-20260103"))

	require.NoError(t, os.WriteFile(path+".1", []byte("1\n"), 0o600))
	assert.ErrorContains(t, jsonl.Prune(t.Context(), j, seconds, time.Unix(9, 0)), "dateext")
}
