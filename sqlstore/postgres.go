package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/batch"
)

// Postgres is an [idempotency.TxStore] on PostgreSQL 12 or later. Calls made at
// the same time share a statement and its commit. It keeps no state in a
// session, so it can work through a pooler in transaction mode.
type Postgres struct {
	records
	journal *journal
	pool    *pool
	logger  *slog.Logger

	table     table
	appendSQL string
	sized     atomic.Pointer[sizedSQL]

	sweeping  atomic.Bool
	lastSweep atomic.Pointer[time.Time]
}

var _ idempotency.TxStore = (*Postgres)(nil)

// NewPostgres returns a store on db, and creates its tables if they are missing.
// Any number of instances may do that at once. ctx bounds only this call.
func NewPostgres(ctx context.Context, db *sql.DB, cfg Config) (*Postgres, error) {
	t, err := parseTable(cfg.Table)
	if err != nil {
		return nil, err
	}
	if db == nil {
		return nil, errNilDB
	}
	p := &Postgres{pool: newPool(db), logger: cfg.logger(), table: t, appendSQL: t.sql(postgresAppend)}
	p.resize(0)
	if err := p.pool.with(ctx, func(conn *sql.Conn) error { return setUpPostgres(ctx, conn, t, cfg) }); err != nil {
		return nil, explainPostgres(err)
	}
	base := database{read: p.pool.with, explain: explainPostgres}
	workers := batch.Config{Workers: 2, MaxWorkers: 4}
	p.records = records{database: base, ops: newGroup(workers, p.apply, postgresUndone), list: t.sql(postgresList)}
	p.journal = newJournal(base, t, newGroup(workers, p.append, postgresUndone))
	return p, nil
}

// Journal returns a journal in the store's database, for
// [idempotency.Config.Journal]. Its entries stay until they are deleted by hand.
func (p *Postgres) Journal() idempotency.Journal { return p.journal }

func setUpPostgres(ctx context.Context, conn *sql.Conn, t table, cfg Config) error {
	var standby, fsync bool
	err := conn.QueryRowContext(ctx, `SELECT pg_is_in_recovery(), current_setting('fsync')::boolean`).Scan(&standby, &fsync)
	switch {
	case err != nil:
		return err
	case standby:
		return errors.New("the server is a standby, whose records may be stale: connect to the primary")
	case !fsync:
		cfg.logger().WarnContext(ctx, "sqlstore: PostgreSQL runs with fsync off, so a crash of its machine can lose claims")
	}

	exists := t.sql(`SELECT to_regclass('"idempotency_schema"') IS NOT NULL`)
	if err := t.checkSchema(ctx, conn, exists); cfg.NoMigrate || !errors.Is(err, ErrNoSchema) {
		return err
	}
	// It is one statement, so that an instance that is paused holds no lock. Of
	// several, all but the first fail, and then find the tables there.
	_, failure := conn.ExecContext(ctx,
		"DO $$ BEGIN PERFORM pg_advisory_xact_lock(hashtext('sqlstore "+t.name+"'));\n"+t.sql(postgresSchema)+"END $$")
	err = t.checkSchema(ctx, conn, exists)
	if failure != nil && err != nil && !errors.Is(err, ErrNewerSchema) {
		return fmt.Errorf("creating the tables: %w", failure)
	}
	return err
}

// sqlState returns the code of an error that the server sent, else "".
func sqlState(err error) string {
	type serverError interface {
		error
		SQLState() string
	}
	if e, ok := errors.AsType[serverError](err); ok {
		return e.SQLState()
	}
	return ""
}

// postgresRefused reports whether the server rolled a statement back and kept
// the connection. When it ends a connection, a commit may have come first.
func postgresRefused(err error) bool {
	state := sqlState(err)
	return state != "" && !strings.HasPrefix(state, "08") && !strings.HasPrefix(state, "57P")
}

func postgresUndone(err error) bool { return postgresRefused(err) || errors.Is(err, errLocked) }

// postgresLocked turns the errors that trying again will cure into errLocked.
func postgresLocked(err error) error {
	switch sqlState(err) {
	case "55P03", "40001", "40P01": // lock_timeout, serialization failure, deadlock
		return errLocked
	}
	return err
}

func explainPostgres(err error) error {
	return explain("PostgreSQL", err, sqlState(err) == "53100") // disk_full
}
