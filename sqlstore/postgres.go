package sqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/batch"
)

// Postgres is an [idempotency.TxStore] on PostgreSQL 12 or later. Calls made at
// the same time share a statement and its commit. It keeps no state in a
// session, so it can work through a pooler in transaction mode.
type Postgres struct {
	records
	pool   *pool
	logger *slog.Logger

	isolation sql.IsolationLevel
	conflicts sync.Map // from attemptKey to error: see noteConflict

	table                 table
	reserveSQL, appendSQL string
	sized                 atomic.Pointer[sizedSQL]

	sweeping  atomic.Bool
	lastSweep atomic.Pointer[time.Time]
}

var _ idempotency.TxStore = (*Postgres)(nil)

// NewPostgres returns a store on db, and creates its tables if they are missing.
// Any number of instances may do that at once. ctx bounds only this call.
//
// Unless [Config.Table] names a schema, the search_path decides it here, once.
func NewPostgres(ctx context.Context, db *sql.DB, cfg Config) (*Postgres, error) {
	t, err := parseTable(cfg.Table)
	if err != nil {
		return nil, err
	}
	isolation, err := parseIsolation(cfg.Isolation)
	if err != nil {
		return nil, err
	}
	if db == nil {
		return nil, errNilDB
	}
	p := &Postgres{pool: newPool(db), logger: cfg.logger(), isolation: isolation}
	err = p.pool.with(ctx, func(conn *sql.Conn) (err error) {
		if t.schema == "" {
			if t.schema, err = findSchema(ctx, conn, t); err != nil {
				return err
			}
		}
		return setUpPostgres(ctx, conn, t, cfg)
	})
	if err != nil {
		return nil, explainPostgres(err)
	}
	p.table, p.reserveSQL, p.appendSQL = t, t.sql(postgresReserve), t.sql(postgresAppend)
	p.resize(0)
	base := database{read: p.pool.readPrimary, explain: explainPostgres}
	workers := batch.Config{Workers: 2, MaxWorkers: 4}
	p.records = records{
		database: base, ops: newGroup(workers, nil, p.apply, postgresUndone), large: make(chan struct{}, maxLargeWrites),
		journal: &journal{database: base, table: t, entries: newGroup(workers, nil, p.append, postgresUndone), remove: p.remove},
		list:    t.sql(postgresList), confirm: p.confirm,
	}
	sweepWhileOpen(weak.Make(p), idleSweepEvery, (*Postgres).sweepAll)
	return p, nil
}

// Journal returns a journal in the store's database, for
// [idempotency.Config.Journal]. Its entries stay until they are pruned.
func (p *Postgres) Journal() idempotency.Journal { return p.journal }

// findSchema returns the schema in which the search_path finds the tables, or
// would create them. Were that left to each statement, a retry on a connection
// with another path could claim its key again, in other tables.
func findSchema(ctx context.Context, conn *sql.Conn, t table) (string, error) {
	var schema string
	err := conn.QueryRowContext(ctx, t.sql(`SELECT coalesce((
		SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass('"idempotency_schema"')
	), current_schema(), '')`)).Scan(&schema)
	switch {
	case err != nil:
		return "", err
	case schema == "":
		return "", fmt.Errorf("%w: the search_path has no schema that exists and that this role may use", ErrNoSchema)
	case strings.ContainsAny(schema, `"'\$`): // the name goes into identifiers, strings and a DO block
		return "", fmt.Errorf("the search_path leads to the schema %q, whose name has a quote, a backslash or a "+
			"dollar sign: name another in Config.Table", schema)
	}
	return schema, nil
}

func setUpPostgres(ctx context.Context, conn *sql.Conn, t table, cfg Config) error {
	var standby, fsync bool
	err := conn.QueryRowContext(ctx, `SELECT pg_is_in_recovery(), current_setting('fsync')::boolean`).Scan(&standby, &fsync)
	switch {
	case err != nil:
		return err
	case standby:
		return errStandby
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

// postgresRefused reports whether the server rolled a statement back, and the
// connection can serve the next. When it ends a connection, a commit may have come first.
func postgresRefused(err error) bool {
	state := sqlState(err)
	return state != "" && !strings.HasPrefix(state, "08") && !strings.HasPrefix(state, "57P") && !isReadOnly(err)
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
