package speed_test

import (
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/redis/go-redis/v9"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// Here we run as the whole middleware, and each floor as its bare commands.

func through(store idempotency.Store) func() sender {
	h := newGuard(store).Middleware(idempotency.Route{})(bare)
	return func() sender { return direct(h, smallBody) }
}

func shared(send sender) func() sender { return func() sender { return send } }

func compare(note func(string, float64), name string, ours, floor float64) {
	note(name+"/s", ours)
	note(name+"-floor/s", floor)
	note(name+"/floor", ours/floor)
}

// BenchmarkRedis has as its floor SET NX GET and a script for a first run, and GET
// for a replay, one call at a time on each goroutine.
func BenchmarkRedis(b *testing.B) {
	addr, ctx := testenv.StartRedis(b).Addr, b.Context()
	plain := redis.NewClient(&redis.Options{Addr: addr, PoolSize: 64})
	defer plain.Close()
	save := redis.NewScript(`if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'PX', 86400000) end return 1`)
	must(save.Load(ctx, plain).Err())
	first := shared(func(key string) {
		if err := plain.SetArgs(ctx, key, "owner", redis.SetArgs{Mode: "NX", Get: true, TTL: time.Hour}).Err(); !errors.Is(err, redis.Nil) {
			must(fmt.Errorf("not claimed: %w", err))
		}
		must(save.EvalSha(ctx, plain, []string{key}, "owner", smallBody).Err())
	})
	replay := shared(func(key string) { must(plain.Get(ctx, key).Err()) })

	for _, c := range []struct {
		goroutines, keys int
		contextTimeouts  bool
	}{{1, 1_000, false}, {1, 1_000, true}, {64, 15_000, false}} {
		b.Run(fmt.Sprint("goroutines=", c.goroutines, "/ContextTimeoutEnabled=", c.contextTimeouts), func(b *testing.B) {
			client := redis.NewClient(&redis.Options{Addr: addr, ContextTimeoutEnabled: c.contextTimeouts})
			defer client.Close()
			ours := through(idempotency.NewRedisStore(client, idempotency.RedisConfig{}))
			rounds(b, func(note func(string, float64)) {
				keys := newKeys(c.keys)
				compare(note, "first", rate(c.goroutines, ours, keys), rate(c.goroutines, first, keys))
				compare(note, "replay", rate(c.goroutines, ours, keys), rate(c.goroutines, replay, keys))
			})
		})
	}
}

// BenchmarkRedisProtection has as its floor our own store, with neither the wait for
// replicas nor the watch for losses.
func BenchmarkRedisProtection(b *testing.B) {
	for _, c := range []struct{ goroutines, replicas, keys int }{{1, 0, 1_000}, {1, 1, 1_000}, {64, 0, 15_000}, {64, 1, 15_000}} {
		b.Run(fmt.Sprint("goroutines=", c.goroutines, "/replicas=", c.replicas), func(b *testing.B) {
			master := testenv.StartRedis(b)
			for range c.replicas {
				master.StartReplica()
			}
			on := through(idempotency.NewRedisStore(master.Client(), idempotency.RedisConfig{Prefix: "on:"}))
			off := through(idempotency.NewRedisStore(master.Client(), idempotency.RedisConfig{Prefix: "off:", Remember: -1, NoReplicaWait: true}))
			rounds(b, func(note func(string, float64)) {
				keys := newKeys(c.keys)
				compare(note, "first", rate(c.goroutines, on, keys), rate(c.goroutines, off, keys))
				compare(note, "replay", rate(c.goroutines, on, keys), rate(c.goroutines, off, keys))
			})
		})
	}
}

// BenchmarkSQL has as its floor a prepared INSERT and UPDATE on a table like ours,
// each with a durable commit of its own.
func BenchmarkSQL(b *testing.B) {
	open := func(b *testing.B, driver, dsn string, connections int) *sql.DB {
		db, err := sql.Open(driver, dsn)
		must(err)
		b.Cleanup(func() { db.Close() })
		db.SetMaxOpenConns(connections)
		db.SetMaxIdleConns(connections)
		return db
	}
	b.Run("sqlite", func(b *testing.B) {
		dsn := func() string { return "file:" + filepath.Join(b.TempDir(), "db") + "?_pragma=synchronous(FULL)" }
		store, err := sqlstore.NewSQLite(b.Context(), open(b, "sqlite", dsn(), 8), sqlstore.Config{})
		must(err)
		db := open(b, "sqlite", dsn(), 1) // its fastest way with many writers
		_, err = sqlstore.NewSQLite(b.Context(), db, sqlstore.Config{Table: "plain"})
		must(err)
		againstCommits(b, store, db, "unixepoch()")
	})
	b.Run("postgres", func(b *testing.B) {
		url := testenv.StartPostgres(b).URL
		store, err := sqlstore.NewPostgres(b.Context(), open(b, "pgx", url, 8), sqlstore.Config{})
		must(err)
		db := open(b, "pgx", url, 64)
		_, err = sqlstore.NewPostgres(b.Context(), db, sqlstore.Config{Table: "plain"})
		must(err)
		againstCommits(b, store, db, "now()")
	})
}

func againstCommits(b *testing.B, store idempotency.Store, db *sql.DB, now string) {
	prepare := func(query string) *sql.Stmt { // closed with db
		stmt, err := db.Prepare(query)
		must(err)
		return stmt
	}
	insert := prepare(`INSERT INTO plain (id, owner, data, done, claimed_at, lease_until, expires_at)
		VALUES ($1, $2, $3, false, ` + now + `, ` + now + `, ` + now + `) ON CONFLICT DO NOTHING`)
	update := prepare(`UPDATE plain SET done = true, data = $3, expires_at = ` + now + ` WHERE id = $1 AND owner = $2`)
	floor := shared(func(key string) {
		sum := sha256.Sum256([]byte(key))
		_, err := insert.Exec(sum[:16], sum[16:], smallBody[:64])
		must(err)
		_, err = update.Exec(sum[:16], sum[16:], smallBody)
		must(err)
	})
	ours := through(store)
	for _, c := range []struct{ goroutines, keys int }{{1, 100}, {64, 1_500}} {
		b.Run(fmt.Sprint("goroutines=", c.goroutines), func(b *testing.B) {
			rounds(b, func(note func(string, float64)) {
				keys := newKeys(c.keys)
				compare(note, "first", rate(c.goroutines, ours, keys), rate(c.goroutines, floor, keys))
			})
		})
	}
}
