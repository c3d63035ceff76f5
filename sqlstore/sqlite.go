package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"strconv"
	"strings"
	"weak"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/batch"
)

// SQLite is an [idempotency.Store] in a file of SQLite 3.37 or later, which
// several processes on one machine can share. Calls made at the same time share
// a commit. While the file is deleted, moved or replaced, every call fails.
type SQLite struct {
	records
	logger *slog.Logger
	db     *sql.DB
	file   sqliteFile
	turn   chan struct{} // held through each transaction, so that ours queue and do not poll

	readSQL, clockSQL, putSQL, deleteSQL, sweepSQL, entrySQL, fieldSQL string
	// prepared has those statements, by their text. Parsing one costs more than running it.
	prepared map[string]*sql.Stmt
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
		db: db, logger: cfg.logger(), turn: make(chan struct{}, 1),
		readSQL: t.sql(sqliteRead), clockSQL: t.sql(sqliteClock), putSQL: t.sql(sqlitePut), deleteSQL: t.sql(sqliteDelete),
		sweepSQL: t.sql(sqliteSweep), entrySQL: t.sql(sqliteEntry), fieldSQL: t.sql(sqliteField),
	}
	if err := whileLocked(ctx, func() error { return s.setUp(ctx, t, cfg) }); err != nil {
		return nil, explainSQLite(err)
	}
	err = s.query(ctx, func(conn *sql.Conn) error {
		if err := conn.QueryRowContext(ctx, `SELECT file FROM pragma_database_list WHERE name = 'main'`).Scan(&s.file.path); err != nil {
			return err
		}
		return warnOfWALReset(ctx, conn, s.logger)
	})
	if err != nil {
		return nil, explainSQLite(err)
	}
	if s.file.opened, err = os.Stat(s.file.path); err != nil {
		return nil, explainSQLite(err)
	}
	waiting := &lockQueue{path: s.file.path + "-wal"}
	base := database{read: s.query, explain: explainSQLite}
	s.records = records{
		database: base, ops: newGroup(batch.Config{}, waiting, s.apply, sqliteUndone), large: make(chan struct{}, maxLargeWrites),
		journal: &journal{database: base, table: t, entries: newGroup(batch.Config{}, waiting, s.append, sqliteUndone), remove: s.remove},
		list:    t.sql(sqliteList),
	}
	s.prepare(ctx, s.readSQL+"(?)", s.clockSQL, s.putSQL, s.deleteSQL, s.sweepSQL, s.entrySQL, s.fieldSQL)
	sweepWhileOpen(weak.Make(s), idleSweepEvery, (*SQLite).sweepAll)
	return s, nil
}

// prepare leaves out a statement that fails, which will say why when it is used.
func (s *SQLite) prepare(ctx context.Context, queries ...string) {
	s.prepared = make(map[string]*sql.Stmt, len(queries))
	for _, query := range queries {
		if stmt, err := s.db.PrepareContext(ctx, query); err == nil {
			s.prepared[query] = stmt
			runtime.AddCleanup(s, func(stmt *sql.Stmt) { go stmt.Close() }, stmt)
		}
	}
}

// Journal returns a journal in the store's database, for
// [idempotency.Config.Journal]. Its entries stay until they are pruned.
func (s *SQLite) Journal() idempotency.Journal { return s.journal }

func (s *SQLite) setUp(ctx context.Context, t table, cfg Config) error {
	exists := `SELECT count(*) > 0 FROM sqlite_master WHERE name = '` + t.name + `_schema'`
	return s.transact(ctx, func(tx sqliteTx) error {
		if err := t.checkSchema(tx.ctx, tx.conn, exists); cfg.NoMigrate || !errors.Is(err, ErrNoSchema) {
			return err
		}
		if _, err := tx.exec(t.sql(sqliteSchema)); err != nil {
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
	// This comes first, as a new connection would make an empty file at the path.
	if err := s.file.check(); err != nil {
		return err
	}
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
// It is short and never waits, so ctx does not end it.
func (s *SQLite) transact(ctx context.Context, f func(sqliteTx) error) error {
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
		if _, err := conn.ExecContext(ctx, sqliteSettings); err != nil {
			return err
		}
		return sqliteTx{ctx: ctx, conn: conn, prepared: s.prepared}.run(f)
	})
}

// sqliteSettings are set on a connection before it writes.
var sqliteSettings = func() string {
	settings := `PRAGMA main.synchronous = FULL; PRAGMA main.journal_size_limit = ` + walLimit
	if runtime.GOOS == "darwin" { // where a plain fsync leaves a commit in the disk's cache
		settings += `; PRAGMA fullfsync = ON`
	}
	return settings
}()

// A sqliteTx runs the statements of one transaction.
type sqliteTx struct {
	ctx      context.Context
	conn     *sql.Conn
	tx       *sql.Tx // database/sql's only way to a prepared statement on a given connection
	prepared map[string]*sql.Stmt
}

func (t sqliteTx) run(f func(sqliteTx) error) (err error) {
	committed := false
	t.tx, err = t.conn.BeginTx(t.ctx, nil)
	if sqliteSaid(err, sqliteBusy) {
		// The data source name has the driver begin with the write lock, which a replay does not need.
		t.prepared = nil
		_, err = t.exec(`BEGIN`)
	}
	if err != nil {
		return err
	}
	defer func() {
		switch {
		case committed:
		case t.tx == nil:
			restore(t.ctx, t.conn, `ROLLBACK`)
		case t.tx.Rollback() != nil: // as after a failed commit, which may have left it open
			discard(t.conn)
		}
	}()
	switch err = f(t); {
	case err != nil:
	case t.tx == nil:
		_, err = t.exec(`COMMIT`)
	default:
		err = t.tx.Commit()
	}
	committed = err == nil
	return err
}

func (t sqliteTx) exec(query string, args ...any) (sql.Result, error) {
	if stmt := t.prepared[query]; stmt != nil {
		return t.tx.StmtContext(t.ctx, stmt).ExecContext(t.ctx, args...) //nolint:sqlclosecheck // it ends with the transaction
	}
	return t.conn.ExecContext(t.ctx, query, args...)
}

// each is [each] in the transaction.
func (t sqliteTx) each(query string, args []any, f func(*sql.Rows) error) error {
	stmt := t.prepared[query]
	if stmt == nil {
		return each(t.ctx, t.conn, query, args, f)
	}
	rows, err := t.tx.StmtContext(t.ctx, stmt).QueryContext(t.ctx, args...) //nolint:sqlclosecheck // as in exec
	if err != nil {
		return err
	}
	return eachRow(rows, f)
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
