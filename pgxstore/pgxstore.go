// Package pgxstore keeps an [idempotency.Guard]'s records, and its journal, in
// PostgreSQL through a [pgxpool.Pool]. A handler can commit its own writes together
// with its result: see [TxFromContext].
//
// It is [sqlstore.Postgres] with pgx's types, so the two can share their tables, and
// idem works on either. docs/sql.md is the manual.
package pgxstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"runtime"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// Config holds a store's settings. The zero value is ready to use.
type Config struct {
	// Table names the table of records, as [sqlstore.Config.Table] does: "idempotency" if empty.
	Table string

	// NoMigrate stops the store from creating its tables, for teams that apply
	// [sqlstore.PostgresSchema] with a tool of their own.
	NoMigrate bool

	// Isolation is the level of the handlers' transactions: [pgx.ReadCommitted] if empty.
	// A serialization failure or a deadlock frees the key. At [pgx.RepeatableRead] and
	// [pgx.Serializable] the key of a process that has died stays held until the
	// attempt's Timeout and one Lease have passed.
	Isolation pgx.TxIsoLevel

	// Logger is told of a server that runs without fsync, and of failures to delete
	// expired rows: [slog.Default] if nil.
	Logger *slog.Logger
}

var isolationLevels = map[pgx.TxIsoLevel]sql.IsolationLevel{
	"":                 sql.LevelDefault,
	pgx.ReadCommitted:  sql.LevelReadCommitted,
	pgx.RepeatableRead: sql.LevelRepeatableRead,
	pgx.Serializable:   sql.LevelSerializable,
}

var errPoolOfOne = errors.New("pgxstore: a transaction needs a second connection to renew its lease: set the pool's MaxConns to 3 or more")

// postgres lets Store have the methods without an exported field.
type postgres = sqlstore.Postgres

// A Store is an [idempotency.TxStore] with the methods of [sqlstore.Postgres]. It has
// nothing to close: the pool stays the caller's. Use one store for each pool.
type Store struct {
	*postgres
	maxConns int
}

var _ idempotency.TxStore = (*Store)(nil)

// New returns a store on pool, and creates its tables if they are missing. Any number
// of instances may do that at once. ctx bounds only this call. The error may wrap
// [sqlstore.ErrNoSchema] or [sqlstore.ErrNewerSchema].
func New(ctx context.Context, pool *pgxpool.Pool, cfg Config) (*Store, error) {
	isolation, ok := isolationLevels[cfg.Isolation]
	if !ok {
		return nil, fmt.Errorf("pgxstore: Isolation %q is not valid: want pgx.ReadCommitted, pgx.RepeatableRead or pgx.Serializable", cfg.Isolation)
	}
	if pool == nil {
		return nil, errors.New("pgxstore: the pool is nil")
	}
	db, maxConns := stdlib.OpenDBFromPool(pool), int(pool.Stat().MaxConns())
	db.SetMaxOpenConns(maxConns) // the store counts its transactions against this
	store, err := sqlstore.NewPostgres(ctx, db, sqlstore.Config{
		Table: cfg.Table, NoMigrate: cfg.NoMigrate, Isolation: isolation, Logger: cfg.Logger,
	})
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	runtime.AddCleanup(store, func(db *sql.DB) { go db.Close() }, db) // that leaves the pool open
	return &Store{store, maxConns}, nil
}

// Journal returns a journal in the store's database, for
// [idempotency.Config.Journal]. Its entries stay until they are pruned.
func (s *Store) Journal() idempotency.Journal { return s.postgres.Journal() }

// Begin implements [idempotency.TxStore]. It is for the guard: handlers use [TxFromContext].
//
// On a pool of n connections, n-2 transactions are open at a time (one if n is 2),
// and the others wait. On a pool of one, Begin fails.
func (s *Store) Begin(ctx context.Context) (idempotency.Tx, error) {
	if s.maxConns == 1 {
		return nil, errPoolOfOne
	}
	return s.postgres.Begin(ctx)
}
