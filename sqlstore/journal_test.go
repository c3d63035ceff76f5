package sqlstore_test

import (
	"context"
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
)

type fields = map[string]string

func journalBytes(t *testing.T, d dialect) {
	s, _ := d.open(t)
	j, e := s.Journal(), journaltest.Entry(0)
	long := strings.Repeat("long", 5000)
	e.Fields = fields{"a\xff": "\x00\xfe\xfd", "a\xfe": "\x00\xfe\xfd", long: long}
	journaltest.Append(t, j, e)
	e.Fields = fields{"a\uFFFD": "\x00\uFFFD\uFFFD", long: long}
	for name, value := range e.Fields {
		assert.Equal(t, []idempotency.Entry{e}, journaltest.Search(t, j, idempotency.Query{Fields: fields{name: value}}))
	}
	assert.Empty(t, journaltest.Search(t, j, idempotency.Query{Fields: fields{"\xff\x00": "\xff"}}))
	assert.Len(t, journaltest.Search(t, j, idempotency.Query{Until: time.Unix(1<<55, 0)}), 1)

	e.Reason = strings.Repeat("x", 1<<20)
	assert.ErrorContains(t, j.Append(t.Context(), e), "the limit is 1048576")
}

func journalVerdicts(t *testing.T, d dialect) {
	for verdict, earlier := range map[idempotency.Verdict]string{
		"commit_unknown":               `"verdict":"store_unavailable","commit_unknown":true`,
		idempotency.VerdictInterrupted: `"verdict":"unknown","interrupted":true`,
		idempotency.VerdictShadowed:    `"verdict":"ran"`,
	} {
		s, db := d.open(t)
		e := journaltest.Entry(0)
		if e.Verdict = verdict; verdict == idempotency.VerdictShadowed {
			e.Shadow = &idempotency.Shadow{KeyFrom: "caller"}
		}
		journaltest.Append(t, s.Journal(), e)

		text := scalar[[]byte](t, db, `SELECT entry FROM idempotency_journal`)
		var stored idempotency.Entry
		require.NoError(t, json.Unmarshal(text, &stored))
		assert.Equal(t, e, stored)

		old := strings.Replace(string(text), `"verdict":"`+string(verdict)+`"`, earlier, 1)
		require.Contains(t, old, earlier)
		_, err := db.ExecContext(t.Context(), `UPDATE idempotency_journal SET entry = $1`, []byte(old))
		require.NoError(t, err)
		assert.Equal(t, []idempotency.Entry{e}, journaltest.Search(t, s.Journal(), idempotency.Query{}))
	}
}

func journalPages(t *testing.T, d dialect) {
	const entries, large = 2100, 6
	s, _ := d.open(t)
	j, id := s.Journal(), write(0).ID
	spread(t, 128, entries, func(i int) error {
		e := journaltest.Entry(i)
		e.ID, e.Fields = id, fields{"tenant": "acme", "half": strconv.Itoa(i % 2)}
		if i < large { // these fill a page by their size
			e.Reason = strings.Repeat("x", 900<<10)
		}
		return j.Append(t.Context(), e)
	})
	for name, c := range map[string]struct {
		query idempotency.Query
		want  int
	}{
		"all":    {idempotency.Query{}, entries},
		"id":     {idempotency.Query{ID: id}, entries},
		"fields": {idempotency.Query{Fields: fields{"tenant": "acme", "half": "1"}}, entries / 2},
		"time":   {idempotency.Query{Since: journaltest.Entry(500).Time, Until: journaltest.Entry(2000).Time}, 1500},
	} {
		found, attempts := journaltest.Search(t, j, c.query), map[string]bool{}
		for _, e := range found {
			attempts[e.Attempt] = true
		}
		assert.Equal(t, []int{c.want, c.want}, []int{len(found), len(attempts)}, name)
	}
}

// A search that reads the whole journal stops at the damaged row.
func journalLosses(t *testing.T, d dialect) {
	s, db := d.open(t)
	j, loss, lookalike := s.Journal(), journaltest.Entry(0), journaltest.Entry(1)
	loss.Front, loss.Verdict, loss.Fields = "store", idempotency.VerdictRecordsLost, nil
	lookalike.Fields = fields{"front": "store"}
	exec(t, db, `INSERT INTO idempotency_journal (time_us, record_id, entry) VALUES (1, $1, $1)`, []byte("damaged"))
	journaltest.Append(t, j, loss, lookalike)

	assert.Equal(t, []idempotency.Entry{loss}, journaltest.Search(t, j, idempotency.Query{Front: "store"}))
	assert.Equal(t, []idempotency.Entry{lookalike}, journaltest.Search(t, j, idempotency.Query{Fields: lookalike.Fields}))
}

func journalPruning(t *testing.T, d dialect) {
	const old = 1100
	s, db := d.open(t)
	j, recent := s.Journal(), journaltest.Entry(old)
	recent.Fields = fields{"tenant": "acme"}
	journaltest.Append(t, j, recent) // time decides, not the order of appending
	spread(t, 128, old, func(i int) error {
		e := journaltest.Entry(i)
		if e.Fields = nil; i > 700 {
			e.Fields = fields{"tenant": "acme", "n\xff": strconv.Itoa(i)}
		}
		return j.Append(t.Context(), e)
	})
	exec(t, db, `INSERT INTO idempotency_journal (time_us, record_id, entry) VALUES (1, $1, $1)`, []byte("damaged"))
	prune := j.(interface {
		Prune(context.Context, time.Time) error
	}).Prune

	require.NoError(t, prune(t.Context(), time.Time{}))
	require.Equal(t, old+2, scalar[int](t, db, `SELECT count(*) FROM idempotency_journal`))
	require.NoError(t, prune(t.Context(), recent.Time))
	assert.Equal(t, []idempotency.Entry{recent}, journaltest.Search(t, j, idempotency.Query{}))
	assert.Equal(t, 2, scalar[int](t, db, `SELECT count(*) FROM idempotency_journal_fields`), "one field, as it is spelled and by its likeness")
	assert.Len(t, journaltest.Search(t, j, idempotency.Query{Fields: recent.Fields}), 1)

	exec(t, db, `DELETE FROM idempotency_journal`)
	assert.Empty(t, journaltest.Search(t, j, idempotency.Query{Fields: recent.Fields}), "a field may outlive its entry")
}
