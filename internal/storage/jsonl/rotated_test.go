package jsonl_test

import (
	"bytes"
	"compress/gzip"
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

	"github.com/idempotency/idempotency/internal/storage/jsonl"
)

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

func TestRotates(t *testing.T) {
	path, line := journalPath(t), len(lineOf(0))
	appendText(t, path+".29990101T000000.000000000Z", lineOf(0)) // the clock has since gone back
	j := open(t, path, jsonl.Config{MaxBytes: int64(2 * line)})
	appendEntries(t, j, entrySeries(6)[1:]...)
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

func TestRotatesTheTargetOfALink(t *testing.T) {
	link, target := journalPath(t), journalPath(t)
	if err := os.Symlink(target, link); err != nil {
		t.Skip(err)
	}
	j := open(t, link, jsonl.Config{MaxBytes: 1})
	want := appendEntries(t, j, entrySeries(2)...)
	assert.Equal(t, want, wholeJournal(t, open(t, target, jsonl.Config{ReadOnly: true})))
}

func TestReadsRotatedFilesInOrder(t *testing.T) {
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
				text := lineOf(i)
				if strings.HasSuffix(suffix, ".gz") {
					text = gzippedLines(text)
				}
				appendText(t, path+suffix, text)
			}
			for _, unrelated := range []string{".bak", "-2", "2", ".1.tmp"} {
				appendText(t, path+unrelated, lineOf(99))
			}
			assert.Equal(t, entrySeries(len(suffixes)), wholeJournal(t, open(t, path, jsonl.Config{})))
		})
	}
}

func TestReadsAFileOnceWhileItIsCompressed(t *testing.T) {
	copied := gzippedLines(lineOf(0))
	for _, size := range []int{0, 5, len(copied) / 2, len(copied)} {
		path := journalPath(t)
		appendText(t, path+".1", lineOf(0))
		appendText(t, path+".1.gz", copied[:size])
		assert.Equal(t, entrySeries(1), wholeJournal(t, open(t, path, jsonl.Config{})))
	}
}

func TestNamesARotatedFileItCannotRead(t *testing.T) {
	for suffix, c := range map[string]struct{ text, want string }{
		".1.xz": {"x", "only gzip"},
		".2.gz": {lineOf(0), "not a gzip file"},
		".3.gz": {gzippedLines(lineOf(0))[:50], "unexpected EOF"},
	} {
		path := journalPath(t)
		appendText(t, path+suffix, c.text)
		err := read(t, open(t, path, jsonl.Config{}), func(int) {})
		assert.ErrorContains(t, err, suffix)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestFollowsAnOutsideRotationDuringAReading(t *testing.T) {
	skipIfOpenFilesStayPut(t)
	path := journalPath(t)
	for i, suffix := range []string{"-20260101", "-20260102", ".2", ".1", ""} {
		appendText(t, path+suffix, lineOf(i))
	}
	j := open(t, path, jsonl.Config{})
	var got []int
	require.NoError(t, read(t, j, func(e int) {
		if got = append(got, e); len(got) > 1 {
			return
		}
		for _, move := range [][2]string{{".2", ".3"}, {".1", ".2"}, {"", ".1"}} {
			require.NoError(t, os.Rename(path+move[0], path+move[1]))
		}
		appendText(t, path+"-20260102.gz", gzippedLines(lineOf(1)))
		require.NoError(t, os.Remove(path+"-20260102"))
		appendEntries(t, j, 5)
	}))
	assert.Equal(t, entrySeries(5), got)
	assert.Equal(t, entrySeries(6), wholeJournal(t, j))
	assert.Equal(t, lineOf(5), fileText(t, path))
}

func TestReadingMissesNothingAmidRotations(t *testing.T) {
	skipIfOpenFilesStayPut(t)
	for name, rotate := range map[string]func(j *jsonl.Journal, path string, n int){
		"ours": func(j *jsonl.Journal, _ string, _ int) { j.Rotate() },
		"dated": func(_ *jsonl.Journal, path string, n int) {
			os.Rename(path, fmt.Sprintf("%s-2026%04d", path, n))
		},
		"numbered": func(_ *jsonl.Journal, path string, n int) {
			for i := n; i > 0; i-- {
				os.Rename(path+"."+strconv.Itoa(i), path+"."+strconv.Itoa(i+1))
			}
			os.Rename(path, path+".1")
		},
	} {
		t.Run(name, func(t *testing.T) {
			path, want := journalPath(t), entrySeries(40)
			j := open(t, path, jsonl.Config{})
			for n, e := range want {
				appendEntries(t, j, e)
				var wg sync.WaitGroup
				wg.Go(func() { rotate(j, path, n) })
				got := wholeJournal(t, j)
				wg.Wait()
				require.Equal(t, want[:n+1], got)
			}
		})
	}
}

func TestIsSharedByProcesses(t *testing.T) {
	const processes, each, variable = 3, 150, "IDEMPOTENCY_TEST_JOURNAL"
	cfg := jsonl.Config{MaxBytes: 400}
	if path := os.Getenv(variable); path != "" {
		j := open(t, path, cfg)
		for _, e := range entrySeries(each) {
			appendEntries(t, j, os.Getpid()*each+e)
		}
		return
	}
	skipIfOpenFilesStayPut(t)
	path := journalPath(t)
	j := open(t, path, cfg)
	// count checks that each process's entries have no gap, repeat or swap.
	count := func() (total int) {
		next := map[int]int{}
		for _, e := range wholeJournal(t, j) {
			require.Equal(t, next[e/each], e%each)
			next[e/each]++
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
