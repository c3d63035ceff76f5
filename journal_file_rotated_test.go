package idempotency_test

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/journaltest"
)

func journalLineOf(n int) string {
	b, _ := json.Marshal(journaltest.Entry(n))
	return `{"v":1,` + string(b[1:]) + "\n"
}

func gzippedLines(text string) string {
	var buf bytes.Buffer
	z := gzip.NewWriter(&buf)
	z.Write([]byte(text))
	z.Close()
	return buf.String()
}

func skipIfOpenFilesStayPut(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows renames no file that is open")
	}
}

func TestFileJournalRotates(t *testing.T) {
	path, line := journalPath(t), len(journalLineOf(0))
	appendText(t, path+".29990101T000000.000000000Z", journalLineOf(0)) // the clock has since gone back
	j := openFileJournal(t, path, idempotency.FileJournalConfig{MaxBytes: int64(2 * line)})
	journaltest.Append(t, j, entrySeries(6)[1:]...)
	require.NoError(t, j.Rotate())
	require.NoError(t, j.Rotate())

	names, _ := filepath.Glob(path + "*")
	var lines []int
	for _, name := range names {
		lines = append(lines, len(fileText(t, name))/line)
	}
	assert.Equal(t, []int{0, 1, 2, 2, 1}, lines)
	assert.Equal(t, entrySeries(6), wholeJournal(t, j))
}

func TestFileJournalRotatesTheTargetOfALink(t *testing.T) {
	link, target := journalPath(t), journalPath(t)
	if err := os.Symlink(target, link); err != nil {
		t.Skip(err)
	}
	j := openFileJournal(t, link, idempotency.FileJournalConfig{MaxBytes: 1})
	want := journaltest.Append(t, j, entrySeries(2)...)
	assert.Equal(t, want, wholeJournal(t, openFileJournal(t, target, idempotency.FileJournalConfig{ReadOnly: true})))
}

func TestFileJournalSearchesRotatedFilesInOrder(t *testing.T) {
	for name, suffixes := range map[string][]string{
		"numbered":       {".10.gz", ".9.gz", ".2.gz", ".1", ""},
		"dated":          {"-20251231.gz", "-2026010109", "-20260102-1767312000", ""},
		"dated, dashes":  {".2025-12-31.gz", ".2026-01-01", ""},
		"mixed":          {"-20250101.gz", ".20260101T000000.000000000Z.gz", ".2", ".20260102T000000.000000000Z", ".1", ""},
		"a leftover .gz": {".1.gz", ".1", ""},
	} {
		t.Run(name, func(t *testing.T) {
			path := journalPath(t)
			for i, suffix := range suffixes {
				text := journalLineOf(i)
				if strings.HasSuffix(suffix, ".gz") {
					text = gzippedLines(text)
				}
				appendText(t, path+suffix, text)
			}
			for _, unrelated := range []string{".bak", "-2", "2", ".1.tmp"} {
				appendText(t, path+unrelated, journalLineOf(99))
			}
			assert.Equal(t, entrySeries(len(suffixes)), wholeJournal(t, openFileJournal(t, path, idempotency.FileJournalConfig{})))
		})
	}
}

func TestFileJournalReadsAFileOnceWhileItIsCompressed(t *testing.T) {
	copied := gzippedLines(journalLineOf(0))
	for _, size := range []int{0, 5, len(copied) / 2, len(copied)} {
		path := journalPath(t)
		appendText(t, path+".1", journalLineOf(0))
		appendText(t, path+".1.gz", copied[:size])
		assert.Equal(t, entrySeries(1), wholeJournal(t, openFileJournal(t, path, idempotency.FileJournalConfig{})))
	}
}

func TestFileJournalNamesARotatedFileItCannotRead(t *testing.T) {
	for suffix, c := range map[string]struct{ text, want string }{
		".1.xz": {"x", "only gzip"},
		".2.gz": {journalLineOf(0), "not a gzip file"},
		".3.gz": {gzippedLines(journalLineOf(0))[:50], "unexpected EOF"},
	} {
		path := journalPath(t)
		appendText(t, path+suffix, c.text)
		err := searchError(t.Context(), openFileJournal(t, path, idempotency.FileJournalConfig{}), idempotency.Query{})
		assert.ErrorContains(t, err, suffix)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestFileJournalFollowsAnOutsideRotationDuringASearch(t *testing.T) {
	skipIfOpenFilesStayPut(t)
	path := journalPath(t)
	for i, suffix := range []string{"-20260101", "-20260102", ".2", ".1", ""} {
		appendText(t, path+suffix, journalLineOf(i))
	}
	j := openFileJournal(t, path, idempotency.FileJournalConfig{})
	var got []idempotency.Entry
	for e, err := range j.Search(t.Context(), idempotency.Query{}) {
		require.NoError(t, err)
		if got = append(got, e); len(got) > 1 {
			continue
		}
		for _, move := range [][2]string{{".2", ".3"}, {".1", ".2"}, {"", ".1"}} {
			require.NoError(t, os.Rename(path+move[0], path+move[1]))
		}
		appendText(t, path+"-20260102.gz", gzippedLines(journalLineOf(1)))
		require.NoError(t, os.Remove(path+"-20260102"))
		journaltest.Append(t, j, journaltest.Entry(5))
	}
	assert.Equal(t, entrySeries(5), got)
	assert.Equal(t, entrySeries(6), wholeJournal(t, j))
	assert.Equal(t, journalLineOf(5), fileText(t, path))
}

func TestFileJournalSearchMissesNothingAmidRotations(t *testing.T) {
	skipIfOpenFilesStayPut(t)
	for name, rotate := range map[string]func(j *idempotency.FileJournal, path string, n int){
		"ours": func(j *idempotency.FileJournal, _ string, _ int) { j.Rotate() },
		"dated": func(_ *idempotency.FileJournal, path string, n int) {
			os.Rename(path, fmt.Sprintf("%s-2026%04d", path, n))
		},
		"numbered": func(_ *idempotency.FileJournal, path string, n int) {
			for i := n; i > 0; i-- {
				os.Rename(path+"."+strconv.Itoa(i), path+"."+strconv.Itoa(i+1))
			}
			os.Rename(path, path+".1")
		},
	} {
		t.Run(name, func(t *testing.T) {
			path, want := journalPath(t), entrySeries(40)
			j := openFileJournal(t, path, idempotency.FileJournalConfig{})
			for n, e := range want {
				journaltest.Append(t, j, e)
				var wg sync.WaitGroup
				wg.Go(func() { rotate(j, path, n) })
				got := wholeJournal(t, j)
				wg.Wait()
				require.Equal(t, want[:n+1], got)
			}
		})
	}
}

func TestFileJournalIsSharedByProcesses(t *testing.T) {
	const processes, each, variable = 3, 150, "IDEMPOTENCY_TEST_JOURNAL"
	cfg := idempotency.FileJournalConfig{MaxBytes: 2000}
	if path := os.Getenv(variable); path != "" {
		j := openFileJournal(t, path, cfg)
		for _, e := range entrySeries(each) {
			e.Instance = strconv.Itoa(os.Getpid())
			journaltest.Append(t, j, e)
		}
		return
	}
	skipIfOpenFilesStayPut(t)
	path := journalPath(t)
	j := openFileJournal(t, path, cfg)
	// count checks that each process's entries have no gap, repeat or swap.
	count := func() (total int) {
		next := map[string]int{}
		for _, e := range wholeJournal(t, j) {
			require.Equal(t, journaltest.Entry(next[e.Instance]).Attempt, e.Attempt)
			next[e.Instance]++
			total++
		}
		return total
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	done := make(chan struct{}, processes)
	for range processes {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"="+path)
		wg.Go(func() {
			out, err := cmd.CombinedOutput()
			assert.NoError(t, err, "%s", out)
			done <- struct{}{}
		})
	}
	for len(done) < processes {
		count()
	}
	assert.Equal(t, processes*each, count())
}

func BenchmarkFileJournalAppend(b *testing.B) {
	for _, writers := range []int{1, 64} {
		b.Run(fmt.Sprintf("writers=%d", writers), func(b *testing.B) {
			j, e := openFileJournal(b, journalPath(b), idempotency.FileJournalConfig{}), journaltest.Entry(0)
			var wg sync.WaitGroup
			for w := range writers {
				wg.Go(func() {
					for i := w; i < b.N; i += writers {
						assert.NoError(b, j.Append(b.Context(), e))
					}
				})
			}
			wg.Wait()
		})
	}
}

func BenchmarkFileJournalSearchMillion(b *testing.B) {
	const million = 1_000_000
	path := journalPath(b)
	for n := 0; n < million; {
		var chunk strings.Builder
		for end := n + 10_000; n < end; n++ {
			chunk.WriteString(journalLineOf(n))
		}
		appendText(b, path, chunk.String())
	}
	j, last := openFileJournal(b, path, idempotency.FileJournalConfig{ReadOnly: true}), journaltest.Entry(million-1)
	for name, q := range map[string]idempotency.Query{"all": {}, "id": {ID: last.ID}, "field": {Fields: last.Fields}, "since": {Since: last.Time}} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				require.NoError(b, searchError(b.Context(), j, q))
			}
		})
	}
}
