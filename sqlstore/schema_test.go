package sqlstore_test

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/sqlstore"
)

var schemas = map[string]func(sqlstore.Config) (string, error){
	"postgres.sql": sqlstore.PostgresSchema, "sqlite.sql": sqlstore.SQLiteSchema,
}

func TestSchemaFilesAreTheDefaultSchemas(t *testing.T) {
	for file, schema := range schemas {
		want, err := os.ReadFile(file)
		require.NoError(t, err)
		got, err := schema(sqlstore.Config{})
		require.NoError(t, err)
		assert.Equal(t, string(want), got)
	}
}

func TestBadTableNamesAreRefused(t *testing.T) {
	for _, name := range []string{"Keys", "1st", "a b", `a"b`, "a;b", "a'", "a.b.c", ".a", "a.", "é", "a\n", "a\x00", strings.Repeat("a", 41)} {
		for _, schema := range schemas {
			_, err := schema(sqlstore.Config{Table: name})
			assert.ErrorContains(t, err, "is not valid", "%q", name)
		}
	}
	for _, name := range []string{"main.keys", "sqlite", "sqlite_keys"} {
		_, err := sqlstore.SQLiteSchema(sqlstore.Config{Table: name})
		assert.ErrorContains(t, err, "on SQLite", name)
	}
}

func TestANilHandleIsRefused(t *testing.T) {
	for _, d := range []dialect{sqlite, {driver: "pgx"}} {
		_, err := d.newStore(t.Context(), nil, sqlstore.Config{})
		assert.ErrorContains(t, err, "handle is nil")
	}
}

func concurrentCreation(t *testing.T, d dialect) {
	for range 3 {
		dsn := d.newDSN(t)
		spread(t, 8, 8, func(i int) error {
			db := d.connect(t, dsn)
			defer db.Close()
			s, err := d.newStore(t.Context(), db, sqlstore.Config{})
			if err != nil {
				return err
			}
			return firstRun(t.Context(), s, write(i))
		})
		assert.Equal(t, 8, scalar[int](t, d.connect(t, dsn), `SELECT count(*) FROM idempotency`))
	}
}

func plainSchema(t *testing.T, d dialect) {
	db, cfg := d.connect(t, d.newDSN(t)), sqlstore.Config{Table: "keys", NoMigrate: true}
	_, err := d.newStore(t.Context(), db, cfg)
	require.ErrorIs(t, err, sqlstore.ErrNoSchema)
	assert.ErrorContains(t, err, "apply the SQL")

	text, err := schemas[d.pick("postgres.sql", "sqlite.sql")](cfg)
	require.NoError(t, err)
	exec(t, db, text)
	s, err := d.newStore(t.Context(), db, cfg)
	require.NoError(t, err)
	claim(t, s, write(0))
}

func newerSchema(t *testing.T, d dialect) {
	_, db := d.open(t)
	exec(t, db, `INSERT INTO idempotency_schema VALUES (2)`)
	_, err := d.newStore(t.Context(), db, sqlstore.Config{})
	require.ErrorIs(t, err, sqlstore.ErrNewerSchema)
	assert.ErrorContains(t, err, "has version 2, and this program knows version 1: upgrade it")
}

func foreignTable(t *testing.T, d dialect) {
	db := d.connect(t, d.newDSN(t))
	exec(t, db, `CREATE TABLE idempotency (mine integer)`)
	for range 2 {
		_, err := d.newStore(t.Context(), db, sqlstore.Config{})
		assert.ErrorContains(t, err, "already exists")
	}
}

func tableNames(t *testing.T, d dialect) {
	db := d.connect(t, d.newDSN(t))
	names := []string{"", "order", strings.Repeat("n", 40)}
	if !d.isSQLite() {
		exec(t, db, `CREATE SCHEMA "user"`)
		names = append(names, "user.order")
	}
	for _, name := range names {
		s, err := d.newStore(t.Context(), db, sqlstore.Config{Table: name})
		require.NoError(t, err, name)
		require.NoError(t, firstRun(t.Context(), s, write(0)), name)
		want := journaltest.Append(t, s.Journal(), journaltest.Entry(0))
		assert.Equal(t, want, journaltest.Search(t, s.Journal(), idempotency.Query{Fields: want[0].Fields}), name)
	}
	if !d.isSQLite() {
		assert.Less(t, scalar[int](t, db, `SELECT max(length(relname)) FROM pg_class WHERE relname LIKE 'nnn%'`), 63)
	}
}
