package compat_test

import (
	"database/sql"
	"encoding/hex"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// storeBehindProxy returns a store that reaches the server through a proxy.
func storeBehindProxy(t *testing.T, driver string, server *testenv.Postgres) (*sqlstore.Postgres, *sql.DB, *testenv.FaultProxy) {
	proxy := testenv.NewFaultProxy(t, server.Addr)
	url := strings.Replace(server.URL, server.Addr, proxy.Addr, 1)
	var db *sql.DB
	if driver == "pgxpool" {
		pool, err := pgxpool.New(t.Context(), url+"&pool_max_conns=4")
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		db = stdlib.OpenDBFromPool(pool)
	} else {
		var err error
		db, err = sql.Open(driver, url)
		require.NoError(t, err)
		db.SetMaxIdleConns(32)
	}
	t.Cleanup(func() { db.Close() })
	store, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{})
	require.NoError(t, err)
	return store, db, proxy
}

func TestStoreRefusesAStandbyAndRecovers(t *testing.T) {
	primary := testenv.StartPostgres(t)
	storeBehindProxy(t, "pgx", primary) // so that the standby has the tables
	standby := primary.StartStaleStandby(t)
	ctx := t.Context()
	w := idempotency.Write{ID: idempotency.ID{1}, Owner: idempotency.Owner{1}, Lease: time.Hour, TTL: time.Hour}

	for _, driver := range []string{"pgx", "postgres", "pgxpool"} {
		store, db, name := storeBehindProxy(t, driver, primary)
		_, _, err := store.Claim(ctx, w)
		require.NoError(t, err)
		entry := idempotency.Entry{Time: time.Now(), ID: w.ID, Attempt: "a", Verdict: "ran"}
		require.NoError(t, store.Journal().Append(ctx, entry))

		for kind, call := range map[string]func() error{
			"open":   func() error { _, err := sqlstore.NewPostgres(ctx, db, sqlstore.Config{}); return err },
			"claim":  func() error { _, _, err := store.Claim(ctx, w); return err },
			"get":    func() error { _, err := store.Get(ctx, w.ID); return err },
			"list":   func() error { _, _, err := store.ListUnfinished(ctx, "", 10); return err },
			"append": func() error { return store.Journal().Append(ctx, entry) },
			"search": func() error {
				for _, err := range store.Journal().Search(ctx, idempotency.Query{}) {
					return err
				}
				return idempotency.ErrNotFound
			},
			"transaction": func() error {
				tx, err := store.Begin(ctx)
				if err != nil {
					return err
				}
				return tx.Rollback(ctx)
			},
		} {
			t.Run(driver+"/"+kind, func(t *testing.T) {
				name.Redirect(standby.Addr)
				name.CutAll()
				require.EventuallyWithT(t, func(c *assert.CollectT) {
					err := call()
					assert.Error(t, err)
					assert.NotErrorIs(t, err, idempotency.ErrNotFound)
					assert.Regexp(c, "standby|read-only|recovery", err)
				}, time.Minute, time.Millisecond)

				// The application's own queries leave connections to the standby in the pool.
				held := make([]*sql.Conn, map[string]int{"pgx": 20, "postgres": 2, "pgxpool": 1}[driver])
				for i := range held {
					held[i], err = db.Conn(ctx)
					require.NoError(t, err)
				}
				for _, conn := range held {
					require.NoError(t, conn.Close())
				}
				name.Redirect(primary.Addr)
				require.EventuallyWithT(t, func(c *assert.CollectT) { assert.NoError(c, call()) }, 10*time.Second, time.Millisecond)
			})
		}
	}
}

func TestLibPQStoresAJournalEntryOnce(t *testing.T) {
	server := testenv.StartPostgres(t)
	store, db, network := storeBehindProxy(t, "postgres", server)
	entry := func(attempt string) idempotency.Entry {
		return idempotency.Entry{Time: time.Now(), Attempt: attempt, Verdict: "ran", Fields: map[string]string{"case": attempt}}
	}
	onTheWire := func(s string) string { return hex.EncodeToString([]byte(s)) } // as lib/pq sends bytea
	assertOnce := func(attempt string) {
		t.Helper()
		var n int
		require.NoError(t, db.QueryRow(`SELECT count(*) FROM idempotency_journal WHERE position($1::bytea IN entry) > 0`, []byte(attempt)).Scan(&n))
		assert.Equal(t, 1, n, attempt)
		n = 0
		for _, err := range store.Journal().Search(t.Context(), idempotency.Query{Fields: map[string]string{"case": attempt}}) {
			require.NoError(t, err)
			n++
		}
		assert.Equal(t, 1, n, attempt)
	}

	dropped := network.DropReply(onTheWire("lost-reply"))
	require.NoError(t, store.Journal().Append(t.Context(), entry("lost-reply")))
	<-dropped
	assertOnce("lost-reply")

	held := network.Hold(onTheWire("late-copy"))
	go func() { <-held.Caught; network.CutAll() }()
	require.NoError(t, store.Journal().Append(t.Context(), entry("late-copy")))
	held.Deliver()
	assertOnce("late-copy")

	network.CutAll()
	require.NoError(t, store.Journal().Append(t.Context(), entry("dead-connection")))
	assertOnce("dead-connection")

	_, err := db.Exec(`ALTER SEQUENCE idempotency_journal_seq_seq RESTART`)
	require.NoError(t, err)
	assert.ErrorContains(t, store.Journal().Append(t.Context(), entry("number-in-use")), "sequence is behind")
}
