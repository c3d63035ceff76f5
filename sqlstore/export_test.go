package sqlstore

import (
	"time"
	"weak"

	"github.com/idempotency/idempotency"
)

// The statements whose plans are checked.
var (
	PostgresBatch, PostgresList, PostgresSweep, PostgresCommit = postgresBatch, postgresList, postgresSweep, postgresCommit
	SQLiteRead, SQLiteList, SQLiteSweep, SQLiteDelete          = sqliteRead, sqliteList, sqliteSweep, sqliteDelete
	PostgresLoneClaim, PostgresLoneFinish                      = postgresLoneClaim, postgresLoneFinish
	JournalByPrefix                                            = journalByPrefix
	SQLiteClock                                                = sqliteClock
	JournalSpan, JournalPage, JournalByRecord, JournalByField  = journalSpan, journalPage, journalByRecord, journalByField
)

// FinishArgs returns the arguments of PostgresBatch for saving w.
func FinishArgs(w idempotency.Write) []any {
	return postgresBatchArgs([]*op{{kind: kindFinish, Write: w, from: w.Owner}})
}

// HashField returns the key of a field in the journal's index.
func HashField(name, value string) []byte { return hashField(name, value) }

// Handle returns what [TxFromContext] gives to the handler of tx.
func Handle(tx idempotency.Tx) Querier { return querier{tx.(*transaction)} }

// Sweep deletes one round of expired rows.
func Sweep(p *Postgres) (int64, error) { return p.sweep() }

// SweepEvery has a store do at this interval what it does once a minute.
func SweepEvery(store idempotency.Store, every time.Duration) {
	switch s := store.(type) {
	case *SQLite:
		sweepWhileOpen(weak.Make(s), every, (*SQLite).sweepAll)
	case *Postgres:
		sweepWhileOpen(weak.Make(s), every, (*Postgres).sweepAll)
	}
}
