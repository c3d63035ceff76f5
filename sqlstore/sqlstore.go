// Package sqlstore keeps an [idempotency.Guard]'s records, and its journal, in
// PostgreSQL or SQLite. On PostgreSQL a handler can also commit its own writes
// together with its result: see [TxFromContext].
//
// The package imports no driver, and is tested with pgx's and with
// modernc.org/sqlite. A store has nothing to close: the [database/sql.DB] stays
// the caller's. docs/sql.md is the manual.
package sqlstore

import (
	"database/sql"
	"errors"
	"log/slog"
)

// Config holds a store's settings. The zero value is ready to use.
type Config struct {
	// Table names the table of records, and starts the names of the store's
	// other tables and indexes: "idempotency" if empty. It has up to 40
	// lower-case letters, digits and underscores. On PostgreSQL the name of an
	// existing schema and a dot may come first.
	Table string

	// NoMigrate stops the store from creating its tables, for teams that apply
	// [PostgresSchema] or [SQLiteSchema] with a tool of their own.
	NoMigrate bool

	// Isolation is the level of the handlers' transactions on PostgreSQL: READ COMMITTED
	// if zero. A serialization failure or a deadlock frees the key. At
	// [sql.LevelRepeatableRead] and [sql.LevelSerializable] the key of a process that has
	// died stays held until the attempt's Timeout and one Lease have passed.
	Isolation sql.IsolationLevel

	// Logger is told of a PostgreSQL server that runs without fsync, of an SQLite
	// that can lose a commit, and of failures to delete expired rows: [slog.Default] if nil.
	Logger *slog.Logger
}

func (c Config) logger() *slog.Logger {
	if c.Logger == nil {
		return slog.Default()
	}
	return c.Logger
}

var errNilDB = errors.New("sqlstore: the database handle is nil")

// Errors that [NewPostgres] and [NewSQLite] wrap.
var (
	// ErrNoSchema means that the tables are missing, and [Config.NoMigrate] is set
	// or there is no schema to create them in.
	ErrNoSchema = errors.New("sqlstore: the store's tables do not exist")
	// ErrNewerSchema means that a later release has changed the tables.
	ErrNewerSchema = errors.New("sqlstore: the schema is newer than this program")
)
