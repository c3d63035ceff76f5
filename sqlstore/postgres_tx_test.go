package sqlstore_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// A handler has claimed a key and written an effect, in a transaction that is still open.
type handler struct {
	sqlstore.Querier
	db    *sql.DB
	store *sqlstore.Postgres
	tx    idempotency.Tx
	w     idempotency.Write
}

func startHandler(t *testing.T, db *sql.DB) *handler {
	h := &handler{db: db, store: newPostgres(t, db)}
	exec(t, db, `CREATE TABLE effects (n integer)`)
	h.w, h.tx = claim(t, h.store, write(0)), begin(t, h.store)
	h.Querier = sqlstore.Handle(h.tx)
	exec(t, h, `INSERT INTO effects VALUES (1)`)
	return h
}

// settle waits until the transaction has let go of everything, and counts the effects.
func (h *handler) settle(t *testing.T) int {
	require.Eventually(t, func() bool { return h.db.Stats().InUse == 0 }, patience, time.Millisecond)
	return scalar[int](t, h.db, `SELECT count(*) FROM effects`)
}

func TestPostgresTransactions(t *testing.T) {
	t.Parallel()
	server := testenv.StartPostgres(t)
	d := postgresAt(t, server.URL)

	t.Run("the writes commit with the result", func(t *testing.T) {
		h := startHandler(t, d.connect(t, d.newDSN(t)+"&default_transaction_isolation=serializable"))
		require.NoError(t, h.store.Renew(t.Context(), h.w)) // only READ COMMITTED survives this
		h.w.Data = []byte("result")
		require.NoError(t, h.tx.Commit(t.Context(), h.w))
		assert.Equal(t, 1, h.settle(t))
		held, err := h.store.Get(t.Context(), h.w.ID)
		require.NoError(t, err)
		assert.Equal(t, idempotency.Record{ID: h.w.ID, Owner: h.w.Owner, Data: h.w.Data, Done: true}, held)

		_, err = h.ExecContext(t.Context(), `INSERT INTO effects VALUES (2)`)
		require.ErrorIs(t, err, sql.ErrTxDone)
		assert.Error(t, h.QueryRowContext(t.Context(), `SELECT 1`).Err())
	})

	t.Run("a guarded call gets a handle that cannot commit", func(t *testing.T) {
		s, _ := d.open(t)
		g, err := idempotency.New(s, idempotency.Config{})
		require.NoError(t, err)
		for _, transactional := range []bool{true, false} {
			call := idempotency.Call{Front: "test", Key: fmt.Sprint(transactional), Transactional: transactional}
			_, err = g.Run(t.Context(), call, func(ctx context.Context) idempotency.Result {
				q, ok := sqlstore.TxFromContext(ctx)
				if assert.Equal(t, transactional, ok) && ok {
					assert.Equal(t, reflect.TypeFor[sqlstore.Querier]().NumMethod(), reflect.TypeOf(q).NumMethod())
				}
				return idempotency.Result{}
			})
			require.NoError(t, err)
		}
	})

	t.Run("a handler may set its own path and role, which its deferred triggers keep", func(t *testing.T) {
		h := startHandler(t, d.connect(t, d.newDSN(t)))
		exec(t, h, `CREATE ROLE tenant;
			CREATE FUNCTION as_tenant() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN ASSERT current_user = ''tenant''; RETURN NULL; END';
			CREATE CONSTRAINT TRIGGER t AFTER INSERT ON effects INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION as_tenant();
			GRANT INSERT ON effects TO tenant; GRANT USAGE ON SCHEMA `+scalar[string](t, h.db, `SELECT current_schema()`)+` TO tenant;
			SET LOCAL ROLE tenant; INSERT INTO effects VALUES (2); SET LOCAL search_path = public`)
		require.NoError(t, h.tx.Commit(t.Context(), h.w))
		assert.Equal(t, 2, h.settle(t))
	})

	t.Run("a spare connection that has died is replaced unnoticed", func(t *testing.T) {
		dsn := d.newDSN(t)
		db, admin := d.connect(t, dsn+"&application_name=dies"), d.connect(t, dsn)
		s := newPostgres(t, db)
		begin(t, s)
		require.Eventually(t, func() bool {
			return scalar[int](t, admin, `SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE application_name = 'dies'`) == 0
		}, patience, time.Millisecond)
		time.Sleep(1100 * time.Millisecond) // pgx checks a connection after a second's rest
		claim(t, s, write(0))
	})

	t.Run("the spare connection does not outstay its lifetime", func(t *testing.T) {
		dsn := d.newDSN(t)
		db, admin := d.connect(t, dsn+"&application_name=ages"), d.connect(t, dsn)
		db.SetConnMaxLifetime(time.Millisecond)
		s := newPostgres(t, db)
		begin(t, s)
		began := scalar[time.Time](t, admin, `SELECT now()`)
		require.Eventually(t, func() bool {
			_, _, err := s.ListUnfinished(t.Context(), "", 1)
			return err == nil && scalar[int](t, admin, `SELECT count(*) FROM pg_stat_activity
				WHERE application_name = 'ages' AND backend_start < $1`, began) == 1 // the transaction's
		}, patience, 50*time.Millisecond)
	})

	notOwner := idempotency.ErrNotOwner.Error()
	for name, c := range map[string]struct {
		before func(*testing.T, *handler)
		want   string
	}{
		"a release": {func(t *testing.T, h *handler) {
			require.NoError(t, h.store.Release(t.Context(), h.w.ID, h.w.Owner))
		}, notOwner},
		"a take-over": {func(t *testing.T, h *handler) { require.NoError(t, takeOver(t, h.store, h.w)) }, notOwner},
		"a Replace":   {func(t *testing.T, h *handler) { require.NoError(t, replace(t, h.store, h.w)) }, notOwner},
		"a save":      {func(t *testing.T, h *handler) { require.NoError(t, h.store.Finish(t.Context(), h.w)) }, notOwner},
		"expiry":      {func(t *testing.T, h *handler) { exec(t, h.db, `UPDATE idempotency SET expires_at = now()`) }, notOwner},
		"a failed statement": {func(t *testing.T, h *handler) {
			h.ExecContext(t.Context(), `SELECT 1/0`)
		}, "one of its statements had failed"},
		"the handler's own ROLLBACK": {func(t *testing.T, h *handler) { exec(t, h, `ROLLBACK`) }, "of its own"},
		"a deferred violation": {func(t *testing.T, h *handler) {
			exec(t, h, `CREATE TABLE once (n integer UNIQUE INITIALLY DEFERRED); INSERT INTO once VALUES (1), (1)`)
		}, "duplicate key"},
		"rows left open": {func(t *testing.T, h *handler) {
			_, err := h.QueryContext(t.Context(), `SELECT generate_series(1, 10)`) //nolint:rowserrcheck,sqlclosecheck // the mistake under test
			require.NoError(t, err)
		}, "left rows open"},
	} {
		t.Run("nothing commits after "+name, func(t *testing.T) {
			h := startHandler(t, d.connect(t, d.newDSN(t)))
			c.before(t, h)
			h.w.Data = []byte("result")
			require.ErrorContains(t, h.tx.Commit(within(t, patience), h.w), c.want)
			assert.Zero(t, h.settle(t))
			held, _ := h.store.Get(t.Context(), h.w.ID)
			assert.NotEqual(t, h.w.Data, held.Data)
		})
	}

	for name, end := range map[string]func(context.Context, *handler){
		"Commit":   func(ctx context.Context, h *handler) { assert.Error(t, h.tx.Commit(ctx, h.w)) },
		"Rollback": func(ctx context.Context, h *handler) { h.tx.Rollback(ctx) },
	} {
		t.Run("a running statement does not hang "+name, func(t *testing.T) {
			h := startHandler(t, d.connect(t, d.newDSN(t)))
			statement := `SELECT pg_sleep(3600) AS ` + name
			go h.ExecContext(t.Context(), statement)
			require.Eventually(t, func() bool {
				return scalar[int](t, h.db, `SELECT count(*) FROM pg_stat_activity WHERE query = $1`, statement) > 0
			}, patience, time.Millisecond)
			end(within(t, 50*time.Millisecond), h)
			assert.Zero(t, h.settle(t))
		})
	}

	for _, level := range []sql.IsolationLevel{sql.LevelRepeatableRead, sql.LevelSerializable} {
		t.Run(fmt.Sprint("only its owner commits at ", level), func(t *testing.T) {
			db := d.connect(t, d.newDSN(t))
			s, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{Isolation: level})
			require.NoError(t, err)
			exec(t, db, `CREATE TABLE effects (n integer);
				CREATE FUNCTION as_set() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN ASSERT current_setting(''enable_seqscan'')::boolean; RETURN NULL; END';
				CREATE CONSTRAINT TRIGGER t AFTER INSERT ON effects INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION as_set()`)
			for i, meanwhile := range []func(idempotency.Write) error{
				func(idempotency.Write) error { return nil },
				func(w idempotency.Write) error { return takeOver(t, s, w) },
				func(w idempotency.Write) error { return replace(t, s, w) },
				func(w idempotency.Write) error { return s.Release(t.Context(), w.ID, w.Owner) },
			} {
				w, tx := claim(t, s, write(i)), begin(t, s)
				exec(t, sqlstore.Handle(tx), `INSERT INTO effects VALUES ($1)`, i)
				require.NoError(t, meanwhile(w))
				err := tx.Commit(t.Context(), w)
				assert.Equal(t, i == 0, err == nil, err)
			}
			assert.Equal(t, "{0}", scalar[string](t, db, `SELECT array_agg(n)::text FROM effects`))
		})
	}

	t.Run("of a commit and a Replace at once, one wins", func(t *testing.T) {
		db := d.connect(t, d.newDSN(t))
		s := newPostgres(t, db)
		exec(t, db, `CREATE TABLE effects (n integer)`)
		for i := range 40 {
			w := write(i)
			w.Lease = 0
			claim(t, s, w)
			tx, next := begin(t, s), w
			next.Owner = idempotency.Owner{9}
			exec(t, sqlstore.Handle(tx), `INSERT INTO effects VALUES ($1)`, i)
			replaced := make(chan error, 1)
			go func() {
				time.Sleep(time.Duration(i) * 25 * time.Microsecond) // to try different overlaps
				replaced <- s.Replace(t.Context(), idempotency.Record{Owner: w.Owner, Data: w.Data}, next, false)
			}()
			winner, loser, effects := tx.Commit(t.Context(), w), <-replaced, 1
			if winner != nil {
				winner, loser, effects = loser, winner, 0
			}
			require.NoError(t, winner)
			require.ErrorIs(t, loser, idempotency.ErrNotOwner)
			assert.Equal(t, effects, scalar[int](t, db, `SELECT count(*) FROM effects WHERE n = `+strconv.Itoa(i)))
		}
	})

	t.Run("a serialization failure frees the key", func(t *testing.T) {
		db := d.connect(t, d.newDSN(t))
		s, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{Isolation: sql.LevelRepeatableRead})
		require.NoError(t, err)
		g, err := idempotency.New(s, idempotency.Config{StoreTimeout: patience})
		require.NoError(t, err)
		exec(t, db, `CREATE TABLE balance AS SELECT 0 AS n`)
		add := func(meanwhile string) (int, error) {
			n, _, err := idempotency.Do(t.Context(), g, idempotency.Task[int, int]{Name: "add", Key: "k", Transactional: true},
				func(ctx context.Context, _ int) (n int, err error) {
					tx, _ := sqlstore.TxFromContext(ctx)
					exec(t, tx, `SELECT n FROM balance`)
					exec(t, db, meanwhile)
					err = tx.QueryRowContext(ctx, `UPDATE balance SET n = n + 1 RETURNING n`).Scan(&n)
					return n, err
				})
			return n, err
		}
		_, err = add(`UPDATE balance SET n = 10`)
		require.Error(t, err)
		n, err := add(`SELECT 1`)
		require.NoError(t, err)
		assert.Equal(t, 11, n)
	})

	t.Run("a level that PostgreSQL lacks is an error", func(t *testing.T) {
		_, err := sqlstore.NewPostgres(t.Context(), d.connect(t, d.newDSN(t)), sqlstore.Config{Isolation: sql.LevelLinearizable})
		assert.ErrorContains(t, err, "Isolation")
	})

	t.Run("a commit races a take-over", func(t *testing.T) {
		s := newPostgres(t, d.connect(t, d.newDSN(t)))
		for i := range 30 {
			w, tx, committed := claim(t, s, write(i)), begin(t, s), make(chan error)
			go func() {
				time.Sleep(time.Duration(i) * 100 * time.Microsecond)
				committed <- tx.Commit(t.Context(), w)
			}()
			assert.ElementsMatch(t, []error{nil, idempotency.ErrNotOwner}, []error{takeOver(t, s, w), <-committed})
		}
	})

	t.Run("a holder that stops before COMMIT loses its lock", func(t *testing.T) {
		dsn, proxy := d.newDSN(t), testenv.NewFaultProxy(t, server.Addr)
		h := startHandler(t, d.connect(t, strings.Replace(dsn, server.Addr, proxy.Addr, 1)))
		direct := d.connect(t, dsn)
		proxy.Hold("commit\x00")
		go h.tx.Commit(deadlineOnly{t.Context(), 200 * time.Millisecond}, h.w)
		require.Eventually(t, func() bool {
			return scalar[bool](t, direct, `SELECT xmax::text <> '0' FROM idempotency`)
		}, patience, time.Millisecond)

		require.NoError(t, takeOver(t, newPostgres(t, direct), h.w))
		assert.Zero(t, scalar[int](t, direct, `SELECT count(*) FROM effects`))
	})
}

// deadlineOnly is a context whose deadline passes unnoticed, as in a paused process.
type deadlineOnly struct {
	context.Context
	left time.Duration
}

func (c deadlineOnly) Deadline() (time.Time, bool) { return time.Now().Add(c.left), true }

// takeOver lets w's lease lapse, and gives its record to another owner.
func takeOver(t *testing.T, s idempotency.Store, w idempotency.Write) error {
	ctx, next := within(t, patience), w
	w.Lease, next.Owner = 0, idempotency.Owner{2}
	if err := s.Renew(ctx, w); err != nil {
		return err
	}
	return s.TakeOver(ctx, w.Owner, next)
}

// replace lets w's lease lapse, and swaps its record for another owner's.
func replace(t *testing.T, s idempotency.Store, w idempotency.Write) error {
	ctx, next := within(t, patience), w
	w.Lease, next.Owner = 0, idempotency.Owner{2}
	if err := s.Renew(ctx, w); err != nil {
		return err
	}
	return s.Replace(ctx, idempotency.Record{Owner: w.Owner, Data: w.Data}, next, false)
}

func TestPostgresTransactionsLeaveTheStoreAConnection(t *testing.T) {
	t.Parallel()
	d := postgresAt(t, testenv.StartPostgres(t, "-c", "max_connections=20").URL)

	t.Run("a limit of one is an error", func(t *testing.T) {
		db := d.connect(t, d.newDSN(t))
		db.SetMaxOpenConns(1)
		_, err := newPostgres(t, db).Begin(t.Context())
		assert.ErrorContains(t, err, "SetMaxOpenConns")
	})

	t.Run("handlers that query the handle take turns", func(t *testing.T) {
		db := d.connect(t, d.newDSN(t))
		db.SetMaxOpenConns(4)
		s, ctx := newPostgres(t, db), within(t, patience)
		spread(t, 16, 64, func(i int) error {
			w := claim(t, s, write(i))
			tx, err := s.Begin(ctx)
			if err != nil {
				return err
			}
			return errors.Join(db.PingContext(ctx), s.Renew(ctx, w), tx.Commit(ctx, w))
		})
		assert.Eventually(t, func() bool { return db.Stats().InUse == 0 }, patience, time.Millisecond)
	})

	for _, limit := range []int{2, 3, 6, 0} { // with none, the server's limit is reached
		t.Run(fmt.Sprint("MaxOpenConns=", limit), func(t *testing.T) {
			db := d.connect(t, d.newDSN(t))
			db.SetMaxOpenConns(limit)
			s, ctx := newPostgres(t, db), within(t, patience)
			w, first := claim(t, s, write(-1)), begin(t, s)

			// Handlers take transactions and second connections, and keep them.
			takeConn := func() error {
				conn, err := db.Conn(ctx)
				if err == nil {
					context.AfterFunc(ctx, func() { conn.Close() })
				}
				return err
			}
			takeTx := func() error {
				tx, err := s.Begin(ctx)
				if err == nil {
					context.AfterFunc(ctx, func() { tx.Rollback(ctx) })
				}
				return err
			}
			if limit == 0 {
				for takeTx() == nil {
				}
			} else {
				for range 2 * limit {
					go takeTx()
					go takeConn()
				}
				require.Eventually(t, func() bool { return db.Stats().InUse == limit }, patience, time.Millisecond)
			}

			spread(t, 8, 32, func(i int) error {
				_, _, err := s.ListUnfinished(ctx, "", 1)
				return errors.Join(err, s.Renew(ctx, w), firstRun(ctx, s, write(i)), s.Journal().Append(ctx, journaltest.Entry(i)))
			})
			assert.NoError(t, first.Commit(ctx, w))
		})
	}
}
