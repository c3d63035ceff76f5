package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/batch"
)

// SQLite is an [idempotency.Store] in a file of SQLite 3.37 or later, which
// several processes on one machine can share. Calls made at the same time share
// a commit.
type SQLite struct {
	records
	journal *journal
	db      *sql.DB
	turn    chan struct{} // held through each transaction, so that ours queue and do not poll

	readSQL, clockSQL, putSQL, deleteSQL, sweepSQL, entrySQL, fieldSQL string
}

var _ idempotency.Store = (*SQLite)(nil)

// NewSQLite returns a store on db, and creates its tables if they are missing.
// Any number of processes may do that at once. ctx bounds only this call.
//
// Whatever the data source name says, the store puts the file in WAL mode, and
// turns on full sync for each connection that it writes with. A database that
// cannot work so, such as one in memory, is an error.
func NewSQLite(ctx context.Context, db *sql.DB, cfg Config) (*SQLite, error) {
	t, err := parseSQLiteTable(cfg.Table)
	if err != nil {
		return nil, err
	}
	if db == nil {
		return nil, errNilDB
	}
	s := &SQLite{
		db: db, turn: make(chan struct{}, 1),
		readSQL: t.sql(sqliteRead), clockSQL: t.sql(sqliteClock), putSQL: t.sql(sqlitePut), deleteSQL: t.sql(sqliteDelete),
		sweepSQL: t.sql(sqliteSweep), entrySQL: t.sql(sqliteEntry), fieldSQL: t.sql(sqliteField),
	}
	if err := whileLocked(ctx, func() error { return s.setUp(ctx, t, cfg) }); err != nil {
		return nil, explainSQLite(err)
	}
	if err := s.query(ctx, func(conn *sql.Conn) error { return warnOfWALReset(ctx, conn, cfg.logger()) }); err != nil {
		return nil, explainSQLite(err)
	}
	base := database{read: s.query, explain: explainSQLite}
	s.records = records{database: base, ops: newGroup(batch.Config{}, s.apply, sqliteUndone), list: t.sql(sqliteList)}
	s.journal = &journal{database: base, table: t, entries: newGroup(batch.Config{}, s.append, sqliteUndone), remove: s.remove}
	return s, nil
}

// Journal returns a journal in the store's database, for
// [idempotency.Config.Journal]. Its entries stay until they are pruned.
func (s *SQLite) Journal() idempotency.Journal { return s.journal }

func (s *SQLite) setUp(ctx context.Context, t table, cfg Config) error {
	exists := `SELECT count(*) > 0 FROM sqlite_master WHERE name = '` + t.name + `_schema'`
	return s.transact(ctx, func(ctx context.Context, conn *sql.Conn) error {
		if err := t.checkSchema(ctx, conn, exists); cfg.NoMigrate || !errors.Is(err, ErrNoSchema) {
			return err
		}
		if _, err := conn.ExecContext(ctx, t.sql(sqliteSchema)); err != nil {
			return fmt.Errorf("creating the tables: %w", err)
		}
		return nil
	})
}

// with lends f a connection that never waits for a lock, as SQLite's own waiting
// obeys no context. If one is in the way, the error is errLocked.
func (s *SQLite) with(ctx context.Context, f func(*sql.Conn) error) (err error) {
	defer func() {
		if sqliteSaid(err, sqliteBusy) || sqliteSaid(err, sqliteTableLocked) {
			err = errLocked
		}
	}()
	conn, err := s.db.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()

	ctx = context.WithoutCancel(ctx)
	var timeout int
	if err := conn.QueryRowContext(ctx, `PRAGMA busy_timeout`).Scan(&timeout); err != nil {
		return err
	}
	if timeout != 0 {
		if _, err := conn.ExecContext(ctx, `PRAGMA busy_timeout = 0`); err != nil {
			return err
		}
		defer restore(ctx, conn, `PRAGMA busy_timeout = `+strconv.Itoa(timeout))
	}
	return f(conn)
}

// restore runs a statement that makes conn fit for its next user, or else closes it.
func restore(ctx context.Context, conn *sql.Conn, statement string) {
	if _, err := conn.ExecContext(ctx, statement); err != nil {
		discard(conn)
	}
}

// discard closes a connection, where Close would give it back to the handle.
func discard(conn *sql.Conn) { _ = conn.Raw(func(any) error { return driver.ErrBadConn }) }

func (s *SQLite) query(ctx context.Context, f func(*sql.Conn) error) error {
	return whileLocked(ctx, func() error { return s.with(ctx, f) })
}

// transact runs f in a durable transaction. That takes the file's write lock only
// at its first write, which fails if another has committed since its first read.
// It is short and never waits, so f's context does not end.
func (s *SQLite) transact(ctx context.Context, f func(context.Context, *sql.Conn) error) error {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	return s.with(ctx, func(conn *sql.Conn) error {
		ctx := context.WithoutCancel(ctx)
		var mode string
		if err := conn.QueryRowContext(ctx, `PRAGMA main.journal_mode = WAL`).Scan(&mode); err != nil {
			return err
		}
		if mode != "wal" {
			return fmt.Errorf("the database stays in journal mode %q, and a claim is durable only in a file in WAL mode: "+
				`open one on a local disk, with a data source name such as "file:idempotency.db"`, mode)
		}
		committed := false
		defer func() {
			if !committed {
				restore(ctx, conn, `ROLLBACK`)
			}
		}()
		begin := `PRAGMA main.synchronous = FULL; BEGIN`
		if runtime.GOOS == "darwin" { // where a plain fsync leaves a commit in the disk's cache
			begin = `PRAGMA fullfsync = ON; ` + begin
		}
		if _, err := conn.ExecContext(ctx, begin); err != nil {
			return err
		}
		if err := f(ctx, conn); err != nil {
			return err
		}
		_, err := conn.ExecContext(ctx, `COMMIT`)
		committed = err == nil
		return err
	})
}

// SQLite's own words for its errors, which every driver passes on.
const (
	sqliteBusy        = "database is locked"
	sqliteTableLocked = "table is locked"
	sqliteFull        = "database or disk is full"
	sqliteIO          = "disk I/O error"
)

func sqliteSaid(err error, text string) bool {
	return err != nil && strings.Contains(err.Error(), text)
}

// sqliteUndone leaves out a failed sync, after which a commit may yet be found on disk.
func sqliteUndone(err error) bool { return !errors.Is(err, errLocked) && !sqliteSaid(err, sqliteIO) }

func explainSQLite(err error) error { return explain("SQLite", err, sqliteSaid(err, sqliteFull)) }
