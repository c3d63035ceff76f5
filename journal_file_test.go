package idempotency_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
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

func appendText(t testing.TB, path, text string) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(t, err)
	_, err = f.WriteString(text)
	require.NoError(t, errors.Join(err, f.Close()))
}

func entrySeries(n int) (entries []idempotency.Entry) {
	for i := range n {
		entries = append(entries, journaltest.Entry(i))
	}
	return entries
}

func wholeJournal(t testing.TB, j idempotency.Journal) []idempotency.Entry {
	t.Helper()
	return journaltest.Search(t, j, idempotency.Query{})
}

func searchError(ctx context.Context, j idempotency.Journal, q idempotency.Query) (err error) {
	for _, err = range j.Search(ctx, q) {
	}
	return err
}

const goldenJournalLine = `{"v":1,"time":"2026-01-31T12:00:07.123456Z","id":"000102030405060708090a0b0c0d0e0f",` +
	`"attempt":"00000000000000000000000000000007","scope":"5f1d0c6e8a3b4c7d9e2f1a0b3c4d5e6f","front":"http",` +
	`"operation":"POST /payments","fields":{"invoice":"A-7"},"verdict":"ran","status":201,"duration_ns":1500000,` +
	`"instance":"web-1:42","reason":"A&B\n","transactional":true}` + "\n"

func TestFileJournalFormatIsFixed(t *testing.T) {
	e := journaltest.Entry(7)
	e.ID, e.Reason, e.Transactional = idempotency.ID{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, "A&B\n", true
	path := journalPath(t)
	j := openFileJournal(t, path, idempotency.FileJournalConfig{})
	assert.Equal(t, journaltest.Append(t, j, e, e), wholeJournal(t, j))
	assert.Equal(t, goldenJournalLine+goldenJournalLine, fileText(t, path))
	if info, err := os.Stat(path); assert.NoError(t, err) && runtime.GOOS != "windows" {
		assert.Equal(t, fs.FileMode(0o600), info.Mode())
	}
}

func TestFileJournalNamesWhyItCannotOpen(t *testing.T) {
	dir := t.TempDir()
	for _, c := range []struct {
		path string
		cfg  idempotency.FileJournalConfig
		want string
	}{
		{"", idempotency.FileJournalConfig{}, "path is empty"},
		{filepath.Join(dir, "j"), idempotency.FileJournalConfig{MaxBytes: -1}, "MaxBytes is -1"},
		{dir, idempotency.FileJournalConfig{}, "not a regular file"},
		{dir, idempotency.FileJournalConfig{ReadOnly: true}, "not a regular file"},
		{filepath.Join(dir, "absent", "j"), idempotency.FileJournalConfig{}, "absent"},
	} {
		_, err := idempotency.OpenFileJournal(c.path, c.cfg)
		assert.ErrorContains(t, err, c.want)
	}
}

func TestFileJournalReadOnlyChangesNothing(t *testing.T) {
	path, cfg := journalPath(t), idempotency.FileJournalConfig{ReadOnly: true}
	_, err := idempotency.OpenFileJournal(path, cfg)
	require.ErrorIs(t, err, fs.ErrNotExist)

	appendText(t, path+".1", goldenJournalLine)
	j := openFileJournal(t, path, cfg)
	assert.Len(t, wholeJournal(t, j), 1)
	assert.NoFileExists(t, path)

	appendText(t, path, goldenJournalLine+"{")
	assert.Len(t, wholeJournal(t, j), 2)
	assert.ErrorContains(t, j.Append(t.Context(), journaltest.Entry(0)), "ReadOnly")
	assert.ErrorContains(t, j.Rotate(), "ReadOnly")
	assert.Equal(t, goldenJournalLine+"{", fileText(t, path))
}

func journalLineOf(n int) string {
	b, _ := json.Marshal(journaltest.Entry(n))
	return `{"v":1,` + string(b[1:]) + "\n"
}

func TestFileJournalSurvivesALineTornAnywhere(t *testing.T) {
	for name, end := range map[string]string{"ended by the next append": "\n", "joined to the next entry": ""} {
		t.Run(name, func(t *testing.T) {
			path, want := journalPath(t), entrySeries(len(goldenJournalLine)-1)
			for cut := range want {
				appendText(t, path, goldenJournalLine[:cut]+end+journalLineOf(cut))
			}
			j := openFileJournal(t, path, idempotency.FileJournalConfig{})
			assert.Equal(t, want, wholeJournal(t, j))
			assert.Equal(t, want[1:], journaltest.Search(t, j, idempotency.Query{Since: want[1].Time}))
		})
	}
}

func TestFileJournalOrdersRotatedFilesByTheirFirstEntries(t *testing.T) {
	path := journalPath(t)
	j := openFileJournal(t, path, idempotency.FileJournalConfig{})
	journaltest.Append(t, j, journaltest.Entry(0))
	require.NoError(t, j.Rotate())
	appendText(t, path+".1", journalLineOf(1))
	journaltest.Append(t, j, journaltest.Entry(2))
	assert.Equal(t, entrySeries(3), wholeJournal(t, j))
}

func TestFileJournalLogsWhatItSkips(t *testing.T) {
	for name, c := range map[string]struct{ text, logged string }{
		"torn":       {goldenJournalLine[:150], "line=2"},
		"no version": {"{}", "line=2"},
		"zeros":      {strings.Repeat("\x00", 4096), "line=2"},
		"too long":   {strings.Repeat("x", 5<<20), "line=2"},
		"many":       {strings.Repeat("x\n", 25), "count=15"},
	} {
		t.Run(name, func(t *testing.T) {
			var log logBook
			path := journalPath(t)
			appendText(t, path, goldenJournalLine+c.text)
			j := openFileJournal(t, path, idempotency.FileJournalConfig{Logger: log.logger()})
			assert.Empty(t, journaltest.Search(t, j, idempotency.Query{ID: journaltest.Entry(0).ID}))
			assert.Contains(t, log.String(), c.logged)
			journaltest.Append(t, j, journaltest.Entry(0))
			assert.Len(t, wholeJournal(t, j), 2)
		})
	}
}

func TestFileJournalReadsLinesThatAToolRewrote(t *testing.T) {
	var log logBook
	path := journalPath(t)
	appendText(t, path, "\uFEFF"+strings.NewReplacer("\n", "\r\n\r\n", "A-7", `A\u002d7`).Replace(goldenJournalLine)+
		`{"fields": {"invoice": "A-7"}, "extra": 1, "v": 1}`)
	j := openFileJournal(t, path, idempotency.FileJournalConfig{Logger: log.logger()})
	assert.Len(t, journaltest.Search(t, j, idempotency.Query{Fields: map[string]string{"invoice": "A-7"}}), 2)
	assert.Empty(t, log.String())
}

func TestFileJournalRefusesANewerFormat(t *testing.T) {
	path := journalPath(t)
	appendText(t, path, goldenJournalLine+`{"v":12,"time":5,"inner":{"v":1}}`+"\n")
	j := openFileJournal(t, path, idempotency.FileJournalConfig{})
	for _, q := range []idempotency.Query{{}, {ID: journaltest.Entry(0).ID}} {
		assert.ErrorContains(t, searchError(t.Context(), j, q), "line 2: its format is version 12")
	}
}

func TestFileJournalGivesOnlyACommitInDoubtVersion2(t *testing.T) {
	path := journalPath(t)
	j := openFileJournal(t, path, idempotency.FileJournalConfig{})
	inDoubt := journaltest.Entry(1)
	inDoubt.Verdict, inDoubt.Transactional = "commit_unknown", true
	assert.Equal(t, journaltest.Append(t, j, journaltest.Entry(0), inDoubt), wholeJournal(t, j))
	assert.Regexp(t, `^\{"v":1,.*\n\{"v":2,.*\n$`, fileText(t, path))
}

func TestFileJournalAppendsOnlyWhatItCanRead(t *testing.T) {
	path := journalPath(t)
	j := openFileJournal(t, path, idempotency.FileJournalConfig{})
	small := journaltest.Entry(0)
	small.Reason = "x"
	journaltest.Append(t, j, small)
	large := small
	large.Reason += strings.Repeat("x", 1<<20-len(fileText(t, path)))
	journaltest.Append(t, j, large)
	tooLarge := large
	tooLarge.Reason += "x"
	assert.ErrorContains(t, j.Append(t.Context(), tooLarge), "the limit is 1048576")
	assert.Equal(t, []idempotency.Entry{small, large}, wholeJournal(t, j))
}

func TestFileJournalSearchEnds(t *testing.T) {
	j := openFileJournal(t, journalPath(t), idempotency.FileJournalConfig{})
	journaltest.Append(t, j, entrySeries(3)...)
	n := 0
	for e, err := range j.Search(t.Context(), idempotency.Query{}) {
		require.NoError(t, err)
		n++
		require.LessOrEqual(t, n, 3, "it follows the growing file")
		journaltest.Append(t, j, e)
	}

	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var errs []error
	for _, err := range j.Search(ctx, idempotency.Query{}) {
		errs = append(errs, err)
		cancel()
	}
	require.Len(t, errs, 2)
	assert.ErrorIs(t, errs[1], context.Canceled)
}

func TestFileJournalBehindAGuard(t *testing.T) {
	j := openFileJournal(t, journalPath(t), idempotency.FileJournalConfig{})
	verdicts := func() (got []idempotency.Verdict) {
		for _, e := range journaltest.Search(t, j, idempotency.Query{ID: idempotency.RecordID("", "k")}) {
			got = append(got, e.Verdict)
		}
		return got
	}
	runs := 0
	h := newGuard(t, memory(), idempotency.Config{Journal: j, StoreTimeout: time.Minute}).Middleware(idempotency.Route{})(
		http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			runs++
			assert.Equal(t, []idempotency.Verdict{"started"}, verdicts())
		}))
	replays(t, serve(h, pay()), serve(h, pay()))
	assert.Equal(t, []idempotency.Verdict{"started", "ran", "replayed"}, verdicts())

	require.NoError(t, j.Close())
	assert.ErrorIs(t, j.Rotate(), fs.ErrClosed)
	refused(t, serve(h, post("/charges", "other", "{}")), http.StatusServiceUnavailable, "journal_unavailable")
	assert.Equal(t, 1, runs)
}

func FuzzFileJournalReadsALineAsEncodingJSONDoes(f *testing.F) {
	const line = `{"v":1,"time":"2026-01-31T12:00:07.5Z","id":"000102030405060708090a0b0c0d0e0f","attempt":"a","scope":"s",` +
		`"front":"http","operation":"POST /é","fields":{"a":"1","b":""},"verdict":"ran","status":201,"duration_ns":15,` +
		`"instance":"i","reason":"r","replaces":"b","transactional":true}`
	f.Add(line)
	for _, edit := range [][2]string{
		{"201", "0201"}, {"201", "-1"}, {"201", ""}, {"201", "2e1"}, {":15", ":99999999999999999999"}, {`"b"`, `"a"`},
		{"é", "\xff"}, {"é", `\u00e9`}, {"é", "\t"}, {`"a":"1","b":""`, ""}, {`""}`, `""`}, {"true", "false"},
		{"true}", "true}}"}, {"0e0f", "0e"}, {"0e0f", "0e0f10"}, {"0e0f", "0E0F"}, {"07.5Z", "07+01:00"}, {"-01-", "-13-"}, {`,"scope"`, `,"other"`},
	} {
		f.Add(strings.Replace(line, edit[0], edit[1], 1))
	}
	f.Fuzz(func(t *testing.T, text string) {
		if !strings.HasPrefix(text, `{"v":1,`) || strings.Count(strings.ToLower(text), `"v"`) > 1 ||
			strings.Contains(text, "\n") || strings.TrimSpace(text) != text {
			t.Skip("not a single line of this format")
		}
		var want, got []idempotency.Entry
		var e idempotency.Entry
		if json.Unmarshal([]byte(text), &e) == nil {
			want = append(want, e)
		}
		path := journalPath(t)
		appendText(t, path, text+"\n")
		j := openFileJournal(t, path, idempotency.FileJournalConfig{ReadOnly: true, Logger: slog.New(slog.DiscardHandler)})
		for e, err := range j.Search(t.Context(), idempotency.Query{}) {
			require.NoError(t, err)
			got = append(got, e)
		}
		require.Equal(t, want, got)
	})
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
