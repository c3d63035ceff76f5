package sqlstore

import (
	"context"
	"database/sql"
	"math"
	"time"
)

const pruneRows = 500

const journalOldest = `SELECT seq, entry FROM "idempotency_journal" WHERE time_us < $1 ORDER BY time_us LIMIT $2`

// Prune deletes the entries whose time is earlier than before, oldest first, and
// their rows in the index of fields. If it fails, what it has deleted stays so.
func (j *journal) Prune(ctx context.Context, before time.Time) error {
	for {
		old, err := j.oldest(ctx, micros(before, math.MinInt64))
		if err == nil && len(old) == 0 {
			return nil
		}
		start := time.Now()
		if err == nil {
			err = whileLocked(ctx, func() error { return j.remove(ctx, old) })
		}
		if err != nil {
			return j.explain(err)
		}
		// Other writers get at least half of the database's time.
		select {
		case <-ctx.Done():
			return j.explain(ctx.Err())
		case <-time.After(time.Since(start)):
		}
	}
}

// oldest returns the numbers and fields of one batch of entries. The index of
// fields cannot be searched by number, so an entry's own text says where its rows are.
func (j *journal) oldest(ctx context.Context, before int64) (old []*entry, err error) {
	err = j.read(ctx, func(conn *sql.Conn) error {
		old = nil
		size := 0
		return each(ctx, conn, j.table.sql(journalOldest), []any{before, pruneRows}, func(rows *sql.Rows) error {
			var stored storedEntry
			if err := rows.Scan(&stored.seq, &stored.json); err != nil {
				return err
			}
			e, _ := decodeEntry(stored.json) // a damaged entry goes too, and searches pass over its fields
			old = append(old, &entry{seq: stored.seq, fields: indexKeys(e)})
			if size += len(stored.json); size >= maxPageBytes {
				return errEnough
			}
			return nil
		})
	})
	return old, err
}
