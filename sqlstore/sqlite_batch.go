package sqlstore

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"maps"
	"math"
	"strings"

	"github.com/idempotency/idempotency"
)

const (
	// sqliteNow is in Unix milliseconds, and the same throughout one step of a statement.
	sqliteNow = `CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)`

	sqliteClock = `SELECT ` + sqliteNow + `, coalesce((SELECT min(expires_at) FROM "idempotency"), 9223372036854775807)`

	// sqliteRead lacks its list of ids. It leaves out data that is longer than its first argument.
	sqliteRead = `
SELECT id, owner, CASE WHEN length(data) <= ? THEN data END, length(data), done, claimed_at, lease_until, expires_at
FROM "idempotency" WHERE id IN `

	sqlitePut = `
INSERT INTO "idempotency" (id, owner, data, done, claimed_at, lease_until, expires_at) VALUES (?, ?, coalesce(?, x''), ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, data = excluded.data, done = excluded.done,
	claimed_at = excluded.claimed_at, lease_until = excluded.lease_until, expires_at = excluded.expires_at`

	sqliteDelete = `DELETE FROM "idempotency" WHERE id = ?`

	sqliteSweep = `DELETE FROM "idempotency" WHERE rowid IN (SELECT rowid FROM "idempotency" WHERE expires_at <= ? ORDER BY expires_at LIMIT ?)`

	sqliteList = `
SELECT id, owner, data, done, (lease_until - ` + sqliteNow + `) * 1000, (` + sqliteNow + ` - claimed_at) * 1000
FROM "idempotency" WHERE NOT done AND id >= $1 AND expires_at > ` + sqliteNow + ` ORDER BY id LIMIT $2`

	sqliteEntry = `INSERT INTO "idempotency_journal" (time_us, record_id, entry) VALUES (?, ?, ?)`
	sqliteField = `INSERT INTO "idempotency_journal_fields" (seq, field) VALUES (?, ?)`

	sqliteDropEntry = `DELETE FROM "idempotency_journal" WHERE seq = ?`
	sqliteDropField = `DELETE FROM "idempotency_journal_fields" WHERE seq = ? AND field = ?`

	// sweepPerWrite is how many expired rows a commit may delete for each row that
	// it writes. It is more than one, so that a backlog shrinks.
	sweepPerWrite = 4
)

// A sqliteRow is a record as it is stored.
type sqliteRow struct {
	row
	claimedAt, leaseUntil, expiresAt int64
	size                             int // of its data, which a read may have left out
}

// apply reads a batch's rows, judges the ops in turn, and writes what changed.
func (s *SQLite) apply(ctx context.Context, ops []*op) error {
	var (
		now, firstExpiry int64
		stored           map[idempotency.ID]*sqliteRow
		changed          map[idempotency.ID]*sqliteRow // nil for a row to delete
	)
	err := s.transact(ctx, func(tx sqliteTx) (err error) {
		if stored, err = s.load(tx, ops); err != nil {
			return err
		}
		// The clock is read after the rows, so that none is from its future.
		if now, firstExpiry, err = s.clock(tx); err != nil {
			return err
		}
		maps.DeleteFunc(stored, func(_ idempotency.ID, r *sqliteRow) bool { return r.expiresAt <= now })
		changed = make(map[idempotency.ID]*sqliteRow, len(ops))
		var entries []*entry
		for _, o := range ops {
			old, ok := changed[o.ID]
			if !ok {
				old = stored[o.ID]
			}
			if next, writes := judge(o, old, now); writes {
				changed[o.ID] = next
				if o.entry != nil {
					entries = append(entries, o.entry)
				}
			}
		}
		if len(changed) == 0 {
			return nil
		}
		// Sweeping first lets the new rows have the room, also on a full disk.
		if firstExpiry <= now {
			if _, err := tx.exec(s.sweepSQL, now, sweepPerWrite*len(changed)); err != nil {
				return err
			}
		}
		if err := s.save(tx, changed); err != nil {
			return err
		}
		if err := s.insert(tx, entries); err != nil {
			return err
		}
		for _, o := range ops {
			o.sent = true
		}
		return nil
	})
	if err != errLocked || changed == nil { //nolint:errorlint // transact does not wrap it
		return err
	}
	// Replays need not wait for another process's write.
	for _, o := range ops {
		if _, writes := judge(o, stored[o.ID], now); writes {
			o.wrote, o.err = false, errLocked
		}
	}
	return nil
}

func (s *SQLite) clock(tx sqliteTx) (now, firstExpiry int64, err error) {
	err = tx.each(s.clockSQL, nil, func(rows *sql.Rows) error { return rows.Scan(&now, &firstExpiry) })
	return now, firstExpiry, err
}

// load reads large data only for an op that is alone, which bounds what a batch holds.
func (s *SQLite) load(tx sqliteTx, ops []*op) (stored map[idempotency.ID]*sqliteRow, err error) {
	args := append(make([]any, 0, 1+len(ops)), maxSharedBytes)
	if len(ops) == 1 && ops[0].wantsData() {
		args[0] = math.MaxInt32
	}
	for _, o := range ops {
		args = append(args, o.ID[:])
	}
	stored = make(map[idempotency.ID]*sqliteRow, len(ops))
	err = tx.each(s.readSQL+"(?"+strings.Repeat(",?", len(ops)-1)+")", args, func(rows *sql.Rows) error {
		r := new(sqliteRow)
		if err := rows.Scan(&r.id, &r.owner, &r.data, &r.size, &r.done, &r.claimedAt, &r.leaseUntil, &r.expiresAt); err != nil {
			return err
		}
		stored[idempotency.ID(r.id)] = r
		return nil
	})
	return stored, err
}

// judge gives o its outcome, and returns the row that is to replace old.
func judge(o *op, old *sqliteRow, now int64) (next *sqliteRow, writes bool) {
	switch expected := old != nil && old.isOwnedBy(o.from) && old.done == (o.kind == kindForget); o.kind {
	case kindGet:
	case kindClaim:
		writes = old == nil
	case kindFinish:
		writes = old == nil || expected
	case kindTakeOver:
		writes = expected && old.leaseUntil <= now && o.from != o.Owner
	case kindRenew, kindRelease, kindForget:
		writes = expected
	case kindReplace:
		writes = old != nil && old.isReplacedBy(o, now)
	}

	if !writes {
		if old == nil {
			o.leave(nil)
			return nil, false
		}
		found := row{id: old.id, owner: old.owner, done: old.done, lease: (old.leaseUntil - now) * 1000, age: (now - old.claimedAt) * 1000}
		if o.wantsData() {
			if len(old.data) < old.size {
				o.wrote, o.held, o.err = false, nil, errAlone
				return nil, false
			}
			// Ops may share a row, unless it was read for one alone.
			if found.data = old.data; old.size <= maxSharedBytes {
				found.data = bytes.Clone(old.data)
			}
		}
		o.leave(&found)
		return nil, false
	}
	o.wrote, o.err = true, nil
	if o.kind == kindRelease || o.kind == kindForget {
		return nil, true
	}
	next = &sqliteRow{
		row:       row{id: o.ID[:], owner: o.Owner[:], data: o.Data, done: o.kind == kindFinish},
		claimedAt: now, leaseUntil: now + millis(o.Lease), expiresAt: now + millis(o.TTL),
	}
	if o.kind == kindRenew || o.kind == kindReplace && !old.done {
		next.claimedAt = old.claimedAt
	}
	if o.kind == kindReplace {
		if next.done = o.swap.done; old.done || !next.done {
			next.expiresAt = max(next.expiresAt, old.expiresAt)
		}
	}
	return next, true
}

// isReplacedBy reports whether a Replace writes over r. It does not if the read has left
// out r's data: judge then has the op sent again alone.
func (r *sqliteRow) isReplacedBy(o *op, now int64) bool {
	if len(r.data) < r.size || r.isOwnedBy(o.Owner) && r.done == o.swap.done && bytes.Equal(r.data, o.Data) {
		return false
	}
	return r.isOwnedBy(o.from) && r.done == o.swap.oldDone && (r.done || r.leaseUntil <= now) && sha256.Sum256(r.data) == o.swap.oldSum
}

func (s *SQLite) save(tx sqliteTx, changed map[idempotency.ID]*sqliteRow) (err error) {
	for id, r := range changed {
		if r == nil {
			_, err = tx.exec(s.deleteSQL, id[:])
		} else {
			_, err = tx.exec(s.putSQL, r.id, r.owner, r.data, r.done, r.claimedAt, r.leaseUntil, r.expiresAt)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *SQLite) append(ctx context.Context, entries []*entry) error {
	return s.transact(ctx, func(tx sqliteTx) error { return s.insert(tx, entries) })
}

func (s *SQLite) insert(tx sqliteTx, entries []*entry) error {
	for _, e := range entries {
		res, err := tx.exec(s.entrySQL, e.micros, e.id[:], e.json)
		if err != nil {
			return err
		}
		seq, err := res.LastInsertId()
		if err != nil {
			return err
		}
		for _, field := range e.fields {
			if _, err := tx.exec(s.fieldSQL, seq, field); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *SQLite) remove(ctx context.Context, entries []*entry) error {
	dropEntry, dropField := s.journal.table.sql(sqliteDropEntry), s.journal.table.sql(sqliteDropField)
	return s.transact(ctx, func(tx sqliteTx) error {
		for _, e := range entries {
			if _, err := tx.exec(dropEntry, e.seq); err != nil {
				return err
			}
			for _, field := range e.fields {
				if _, err := tx.exec(dropField, e.seq, field); err != nil {
					return err
				}
			}
		}
		return nil
	})
}
