package sqlstore_test

import (
	"database/sql"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/sqlstore"
)

func plans(t *testing.T, d dialect) {
	s, db := d.open(t)
	w := claim(t, s, write(0))
	fill(t, d, db, 10_000, time.Hour)
	exec(t, db, `INSERT INTO idempotency_journal (time_us, record_id, entry) SELECT row_number() OVER (), id, data FROM idempotency`)
	exec(t, db, `INSERT INTO idempotency_journal_fields (seq, field) SELECT seq, record_id FROM idempotency_journal`)

	type check struct {
		query, index string
		args         []any
	}
	checks := []check{
		{d.pick(sqlstore.PostgresList, sqlstore.SQLiteList), "idempotency_unfinished", []any{make([]byte, 16), 100}},
		{sqlstore.JournalSpan, "idempotency_journal_by_time", []any{10, 20}},
		{sqlstore.JournalPage, d.pick("idempotency_journal_pkey", "INTEGER PRIMARY KEY"), []any{1, 1000}},
		{sqlstore.JournalByRecord, "idempotency_journal_by_record", []any{w.ID[:], 1, 1000}},
		{sqlstore.JournalByPrefix, "idempotency_journal_by_record", []any{w.ID[:], w.ID[:], 1, 1000}},
		{sqlstore.JournalByField, d.pick("idempotency_journal_fields_pkey", "PRIMARY KEY (field=? AND seq>?)"), []any{sqlstore.HashField("a", "b"), 1, 1000}},
	}
	if d.isSQLite() {
		checks = append(checks,
			check{sqlstore.SQLiteRead + "(?, ?)", "sqlite_autoindex_idempotency_1", []any{1, w.ID[:], w.ID[:]}},
			check{sqlstore.SQLiteClock, "idempotency_by_expiry", nil},
			check{sqlstore.SQLiteDelete, "sqlite_autoindex_idempotency_1", []any{w.ID[:]}},
			check{sqlstore.SQLiteSweep, "idempotency_by_expiry", []any{1, 4}})
	} else {
		checks = append(checks,
			check{sqlstore.PostgresBatch, "idempotency_pkey", sqlstore.FinishArgs(w)},
			check{sqlstore.PostgresLoneClaim, "idempotency_pkey", []any{w.ID[:], w.Owner[:], w.Data, 1, 1}},
			check{sqlstore.PostgresLoneFinish, "idempotency_pkey", []any{w.ID[:], w.Owner[:], w.Data, 1, 1}},
			check{sqlstore.PostgresCommit, "idempotency_pkey", []any{w.ID[:], w.Owner[:], w.Data, 1, "1"}},
			check{sqlstore.PostgresSweep, "idempotency_by_expiry", nil})
	}
	for _, statistics := range []bool{false, true} {
		if statistics {
			exec(t, db, `ANALYZE idempotency; ANALYZE idempotency_journal; ANALYZE idempotency_journal_fields`)
		}
		for _, c := range checks {
			plan := explain(t, db, d.pick("EXPLAIN ", "EXPLAIN QUERY PLAN ")+c.query, c.args)
			assert.Contains(t, plan, c.index, "statistics: %v", statistics)
			assert.NotContains(t, plan, d.pick("Seq Scan", "SCAN idempotency"), "statistics: %v", statistics)
		}
	}
}

func explain(t *testing.T, db *sql.DB, query string, args []any) string {
	rows, err := db.QueryContext(t.Context(), query, args...)
	require.NoError(t, err)
	defer rows.Close()
	names, err := rows.Columns()
	require.NoError(t, err)
	var plan strings.Builder
	for rows.Next() {
		var text string
		columns := make([]any, len(names))
		for i := range columns {
			columns[i] = &text // the last column has the words
		}
		require.NoError(t, rows.Scan(columns...))
		fmt.Fprintln(&plan, text)
	}
	require.NoError(t, rows.Err())
	return plan.String()
}
