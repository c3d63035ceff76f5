package sqlstore_test

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/journaltest"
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

func journalCommitUnknown(t *testing.T, d dialect) {
	s, db := d.open(t)
	e := journaltest.Entry(0)
	e.Verdict, e.Transactional = "commit_unknown", true
	journaltest.Append(t, s.Journal(), e)

	var older idempotency.Entry
	require.NoError(t, json.Unmarshal(scalar[[]byte](t, db, `SELECT entry FROM idempotency_journal`), &older))
	e.Verdict = "store_unavailable"
	assert.Equal(t, e, older)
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

func journalPruning(t *testing.T, d dialect) {
	s, db := d.open(t)
	j, old, recent := s.Journal(), journaltest.Entry(0), journaltest.Entry(1)
	recent.Fields = old.Fields
	journaltest.Append(t, j, old, recent)
	exec(t, db, `DELETE FROM idempotency`)
	require.Len(t, journaltest.Search(t, j, idempotency.Query{}), 2)

	for _, step := range []string{ // as in docs/sql.md
		`DELETE FROM idempotency_journal WHERE time_us < ` + strconv.FormatInt(recent.Time.UnixMicro(), 10),
		`DELETE FROM idempotency_journal_fields WHERE seq < (SELECT min(seq) FROM idempotency_journal)`,
	} {
		exec(t, db, step)
		assert.Equal(t, []idempotency.Entry{recent}, journaltest.Search(t, j, idempotency.Query{Fields: old.Fields}))
	}
	assert.Equal(t, 1, scalar[int](t, db, `SELECT count(*) FROM idempotency_journal_fields`))
}
