package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	_ "embed" // for the schemas
	"fmt"
	"regexp"
	"strings"
)

const (
	schemaVersion = 1
	defaultTable  = "idempotency"
)

var (
	//go:embed postgres.sql
	postgresSchema string
	//go:embed sqlite.sql
	sqliteSchema string

	// Forty bytes and the longest suffix fit PostgreSQL's 63, past which it cuts
	// a name short without an error.
	tableName = regexp.MustCompile(`^(?:([a-z_][a-z0-9_]{0,62})\.)?([a-z_][a-z0-9_]{0,39})$`)
)

// PostgresSchema returns the SQL that creates the tables of a [Postgres] store
// with this config.
func PostgresSchema(cfg Config) (string, error) {
	t, err := parseTable(cfg.Table)
	if err != nil {
		return "", err
	}
	return t.sql(postgresSchema), nil
}

// SQLiteSchema returns the SQL that creates the tables of an [SQLite] store with
// this config.
func SQLiteSchema(cfg Config) (string, error) {
	t, err := parseSQLiteTable(cfg.Table)
	if err != nil {
		return "", err
	}
	return t.sql(sqliteSchema), nil
}

// A table is a valid [Config.Table].
type table struct{ schema, name string }

func parseTable(name string) (table, error) {
	parts := tableName.FindStringSubmatch(cmp.Or(name, defaultTable))
	if parts == nil {
		return table{}, fmt.Errorf("sqlstore: Table %.120q is not valid: want up to 40 lower-case letters, digits and "+
			"underscores, with no digit first, and on PostgreSQL an optional \"schema.\" before them", name)
	}
	return table{schema: parts[1], name: parts[2]}, nil
}

func parseSQLiteTable(name string) (table, error) {
	t, err := parseTable(name)
	if t.schema != "" || strings.HasPrefix(t.name+"_", "sqlite_") {
		return table{}, fmt.Errorf(`sqlstore: Table %q is not valid: on SQLite it has no dot and does not start with "sqlite"`, name)
	}
	return t, err
}

// sql adapts a statement that was written for the default table, whose names are
// all in double quotes.
func (t table) sql(statement string) string {
	const old = `"` + defaultTable
	bare, qualified := `"`+t.name, `"`+t.name
	if t.schema != "" {
		qualified = `"` + t.schema + `".` + bare
	}
	// An index is always in its table's schema, and may not name it.
	return strings.NewReplacer("INDEX "+old, "INDEX "+bare, old, qualified).Replace(statement)
}

// checkSchema returns nil if the tables are of our version. exists is a query
// for whether there is a table of versions.
func (t table) checkSchema(ctx context.Context, conn *sql.Conn, exists string) error {
	var found bool
	if err := conn.QueryRowContext(ctx, exists).Scan(&found); err != nil {
		return err
	}
	name := t.sql(`"idempotency_schema"`)
	if !found {
		return fmt.Errorf("%w: there is no table %s: apply the SQL from PostgresSchema or SQLiteSchema, "+
			"or unset Config.NoMigrate", ErrNoSchema, name)
	}
	var version int
	if err := conn.QueryRowContext(ctx, `SELECT coalesce(max(version), 0) FROM `+name).Scan(&version); err != nil {
		return err
	}
	switch {
	case version > schemaVersion:
		return fmt.Errorf("%w: %s has version %d, and this program knows version %d: upgrade it",
			ErrNewerSchema, name, version, schemaVersion)
	case version < schemaVersion:
		return fmt.Errorf("%w: %s holds no version: apply the whole of the SQL from PostgresSchema or SQLiteSchema, "+
			"with its final INSERT", ErrNoSchema, name)
	}
	return nil
}
