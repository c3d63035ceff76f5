package sqlstore_test

import (
	"context"
	"database/sql"
	"log/slog"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// patience is how long a test waits for what must happen.
const patience = time.Minute

var quiet = slog.New(slog.DiscardHandler)

type store interface {
	idempotency.Store
	Journal() idempotency.Journal
}

// A dialect makes empty databases of one kind.
type dialect struct {
	driver string
	newDSN func(testing.TB) string
}

var sqlite = dialect{"sqlite", func(t testing.TB) string { return "file:" + filepath.Join(t.TempDir(), "store.db") }}

// postgres starts a server. Its cases get a schema each, which is far quicker than a database.
func postgres(t testing.TB) dialect { return postgresAt(t, testenv.StartPostgres(t).URL) }

func postgresAt(t testing.TB, url string) dialect {
	d, n := dialect{driver: "pgx"}, 0
	admin := d.connect(t, url)
	d.newDSN = func(t testing.TB) string {
		n++
		schema := "case_" + strconv.Itoa(n)
		exec(t, admin, `CREATE SCHEMA `+schema)
		return url + "&search_path=" + schema
	}
	return d
}

func (d dialect) isSQLite() bool { return d.driver == "sqlite" }

// pick returns the text for this dialect.
func (d dialect) pick(forPostgres, forSQLite string) string {
	if d.isSQLite() {
		return forSQLite
	}
	return forPostgres
}

func (d dialect) connect(t testing.TB, dsn string) *sql.DB {
	db, err := sql.Open(d.driver, dsn)
	require.NoError(t, err)
	db.SetMaxIdleConns(16)
	t.Cleanup(func() { db.Close() })
	return db
}

func (d dialect) newStore(ctx context.Context, db *sql.DB, cfg sqlstore.Config) (store, error) {
	cfg.Logger = quiet
	if d.isSQLite() {
		return sqlstore.NewSQLite(ctx, db, cfg)
	}
	return sqlstore.NewPostgres(ctx, db, cfg)
}

func (d dialect) on(t testing.TB, db *sql.DB) store {
	s, err := d.newStore(t.Context(), db, sqlstore.Config{})
	require.NoError(t, err)
	return s
}

// open returns an empty store, and its handle.
func (d dialect) open(t testing.TB) (store, *sql.DB) {
	db := d.connect(t, d.newDSN(t))
	return d.on(t, db), db
}

func exec(t testing.TB, db interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
}, statement string, args ...any) {
	t.Helper()
	_, err := db.ExecContext(t.Context(), statement, args...)
	require.NoError(t, err)
}

func scalar[T any](t testing.TB, db *sql.DB, query string, args ...any) (v T) {
	t.Helper()
	require.NoError(t, db.QueryRowContext(t.Context(), query, args...).Scan(&v))
	return v
}

// write returns the nth of a series of writes, with ids as scattered as real ones.
func write(n int) idempotency.Write {
	return idempotency.Write{
		ID: idempotency.RecordID("", strconv.Itoa(n)), Owner: idempotency.Owner{1},
		Data: []byte("data " + strconv.Itoa(n)), Lease: time.Hour, TTL: 2 * time.Hour,
	}
}

func claim(t testing.TB, s idempotency.Store, w idempotency.Write) idempotency.Write {
	t.Helper()
	_, claimed, err := s.Claim(within(t, patience), w)
	require.NoError(t, err)
	require.True(t, claimed)
	return w
}

func within(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// fill inserts done records, far faster than a store would.
func fill(t testing.TB, d dialect, db *sql.DB, rows int, ttl time.Duration) {
	exec(t, db, `WITH RECURSIVE series(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM series WHERE n < $1)
		INSERT INTO idempotency (id, owner, data, done, claimed_at, lease_until, expires_at) `+d.pick(
		`SELECT decode(md5(random()::text), 'hex'), decode(md5(''), 'hex'), repeat('x', 350)::bytea, true,
			now(), now(), now() + $2::bigint * interval '1 millisecond' FROM series`,
		`SELECT randomblob(16), zeroblob(16), zeroblob(350), true, 0, 0, unixepoch() * 1000 + $2 FROM series`),
		rows, ttl.Milliseconds())
}
