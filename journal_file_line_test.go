package idempotency_test

import (
	"encoding/json"
	"log/slog"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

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
