package idempotency_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// A shop is a database with a table of orders, reached through a faulty network.
type shop struct {
	t      *testing.T
	direct *sql.DB
	proxy  *testenv.FaultProxy
	pool   *sql.DB
	store  *sqlstore.Postgres
}

func newShop(t *testing.T, pg *testenv.Postgres) *shop {
	open := func(url string) *sql.DB {
		db, err := sql.Open("pgx", url)
		require.NoError(t, err)
		t.Cleanup(func() { db.Close() })
		return db
	}
	url := pg.NewDatabase(t)
	s := &shop{t: t, direct: open(url), proxy: testenv.NewFaultProxy(t, pg.Addr)}
	s.pool = open(strings.Replace(url, pg.Addr, s.proxy.Addr, 1))
	s.pool.SetMaxOpenConns(6)
	_, err := s.direct.Exec(`CREATE TABLE orders (n int, late int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	require.NoError(t, err)
	s.store, err = sqlstore.NewPostgres(t.Context(), s.pool, sqlstore.Config{})
	require.NoError(t, err)
	return s
}

func (s *shop) guard(cfg idempotency.Config) *idempotency.Guard {
	cfg.StoreTimeout, cfg.Wait = patience, patience
	g := newGuard(s.t, s.store, cfg)
	s.t.Cleanup(func() { assert.NoError(s.t, g.Shutdown(context.Background())) })
	return g
}

// handler books an order and then does the rest.
func (s *shop) handler(route idempotency.Route, rest http.HandlerFunc) (http.Handler, *backend) {
	route.Transactional = true
	b := &backend{then: func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(s.t, inTx(r.Context(), `INSERT INTO orders (n) VALUES (1)`))
		w.Header().Set("Location", "/orders/1")
		rest(w, r)
	}}
	return s.guard(idempotency.Config{}).Middleware(route)(b), b
}

func inTx(ctx context.Context, query string) error {
	tx, ok := sqlstore.TxFromContext(ctx)
	if !ok {
		return errors.New("no transaction")
	}
	_, err := tx.ExecContext(ctx, query)
	return err
}

func (s *shop) orders() (n int) {
	require.NoError(s.t, s.direct.QueryRow(`SELECT count(*) FROM orders`).Scan(&n))
	return n
}

func created(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) }

func TestACommitThatNoStandbyHasIsNoSuccess(t *testing.T) {
	// The claim does not wait for the standby. The commit and its read-back do.
	s := newShop(t, testenv.StartPostgres(t, "-c", "synchronous_standby_names=absent", "-c", "synchronous_commit=local"))
	g := newGuard(t, awayStandby{s.store, s}, idempotency.Config{StoreTimeout: patience})
	h := g.Middleware(idempotency.Route{Transactional: true})(&backend{then: func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, inTx(r.Context(), `INSERT INTO orders (n) VALUES (1); SET LOCAL synchronous_commit = on`))
		created(w, r)
	}})
	answered := make(chan struct{})
	var operator sync.WaitGroup
	operator.Go(func() {
		for {
			select {
			case <-answered:
				return
			case <-time.After(10 * time.Millisecond):
				s.direct.Exec(`SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'`)
			}
		}
	})
	first := serve(h, pay())
	close(answered)
	operator.Wait()
	refused(t, first, 503, "commit_unknown")
	assert.Equal(t, 1, s.orders(), "the commit is visible on the primary")
}

// awayStandby is a store whose saves wait for the standby.
type awayStandby struct {
	*sqlstore.Postgres
	shop *shop
}

func (a awayStandby) Finish(ctx context.Context, w idempotency.Write) error {
	a.shop.pool.SetMaxOpenConns(1)
	if _, err := a.shop.pool.ExecContext(ctx, `SET synchronous_commit = on`); err != nil {
		return err
	}
	return a.Postgres.Finish(ctx, w)
}

func TestTransactionalRoutes(t *testing.T) {
	pg := testenv.StartPostgres(t)

	for name, tc := range map[string]struct {
		rest                       http.HandlerFunc
		first, retry, runs, orders int
	}{
		"a success commits": {created, 201, 201, 1, 1},
		"an error status rolls back and is saved": {func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusPaymentRequired)
		}, 402, 402, 1, 0},
		"so does one after a failed statement": {func(w http.ResponseWriter, r *http.Request) {
			assert.Error(t, inTx(r.Context(), `SELECT 1/0`))
			w.WriteHeader(http.StatusConflict)
		}, 409, 409, 1, 0},
		"a success after a failed statement is none": {func(w http.ResponseWriter, r *http.Request) {
			assert.Error(t, inTx(r.Context(), `SELECT 1/0`))
			created(w, r)
		}, 503, 503, 2, 0},
		"a commit that fails is no success, flushed or not": {func(w http.ResponseWriter, r *http.Request) {
			assert.NoError(t, inTx(r.Context(), `INSERT INTO orders (late) VALUES (1), (1)`))
			created(w, r)
			w.(http.Flusher).Flush()
		}, 503, 503, 2, 0},
		"no effect rolls back and frees the key": {func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
		}, 200, 200, 2, 0},
		"an unknown effect rolls back and blocks the key": {func(w http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
			w.WriteHeader(http.StatusBadGateway)
		}, 502, 500, 1, 0},
		"and its success is not sent": {func(w http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
			created(w, r)
		}, 500, 500, 1, 0},
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, pg)
			h, b := s.handler(idempotency.Route{}, tc.rest)
			first := serve(h, pay())
			assert.Equal(t, tc.first, first.status, first.body)
			assert.Equal(t, tc.first != 503 && tc.first != 500, first.header.Get("Location") != "")
			assert.Equal(t, tc.retry, serve(h, pay()).status)
			assert.Equal(t, []int{tc.runs, tc.orders}, []int{b.count(), s.orders()})
		})
	}

	failed := func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusConflict) }
	for name, tc := range map[string]struct {
		statements []string
		rest       http.HandlerFunc
	}{
		"a success":       {[]string{`COMMIT`}, created},
		"an error status": {[]string{`COMMIT`}, failed},
		"no effect": {[]string{`COMMIT AND CHAIN`}, func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
		}},
		"a panic":            {[]string{`COMMIT`}, nil},
		"a failed statement": {[]string{`COMMIT`, `BEGIN`, `SELECT 1/0`}, failed},
		"a lost connection":  {[]string{`COMMIT`, `SELECT pg_terminate_backend(pg_backend_pid())`}, created},
		"a later write":      {[]string{`ROLLBACK`, `INSERT INTO orders (n) VALUES (2)`}, failed},
	} {
		t.Run("a handler that ends the transaction is unknown after "+name, func(t *testing.T) {
			s := newShop(t, pg)
			h, b := s.handler(idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
				for _, statement := range tc.statements {
					inTx(r.Context(), statement)
				}
				if tc.rest == nil {
					panic("crash")
				}
				tc.rest(w, r)
			})
			if tc.rest == nil {
				assert.Panics(t, func() { serve(h, pay()) })
			} else {
				refused(t, serve(h, pay()), 500, "outcome_unknown")
			}
			refused(t, serve(h, pay()), 500, "outcome_unknown")
			assert.Equal(t, []int{1, 1}, []int{b.count(), s.orders()})
		})
	}

	t.Run("a withheld result has the verdict of work that ran", func(t *testing.T) {
		task := idempotency.Task[int, int]{Name: "order", Key: "k", Transactional: true}
		value, out, err := idempotency.Do(t.Context(), newShop(t, pg).guard(idempotency.Config{}), task,
			func(ctx context.Context, _ int) (int, error) { return 1, inTx(ctx, `COMMIT`) })
		require.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)
		assert.Equal(t, idempotency.VerdictUnknown, out.Verdict)
		assert.Zero(t, value)
	})

	t.Run("Timeout stops a statement that has another context", func(t *testing.T) {
		s := newShop(t, pg)
		g, stopped := s.guard(idempotency.Config{}), false
		// On a slow machine the time may be up before the work starts.
		for timeout := 100 * time.Millisecond; !stopped && timeout < patience; timeout *= 2 {
			task := idempotency.Task[int, int]{Name: "order", Key: "k", Transactional: true, Timeout: timeout}
			_, out, err := idempotency.Do(t.Context(), g, task, func(ctx context.Context, _ int) (int, error) {
				return 0, inTx(context.WithoutCancel(ctx), `INSERT INTO orders (n) SELECT 1 FROM pg_sleep(60)`)
			})
			require.Error(t, err)
			stopped = out.Verdict == idempotency.VerdictNoEffect
		}
		assert.True(t, stopped)
		assert.Zero(t, s.orders())
	})

	t.Run("a transactional route inside another is refused", func(t *testing.T) {
		s := newShop(t, pg)
		inner, b := s.handler(idempotency.Route{}, created)
		outer, _ := s.handler(idempotency.Route{}, inner.ServeHTTP)
		refused(t, serve(outer, pay()), 500, "nested_transaction")
		assert.Equal(t, []int{0, 0}, []int{b.count(), s.orders()})
		assert.Equal(t, 201, serve(inner, pay()).status)
	})

	t.Run("so is a task at any depth, until the outer one has ended", func(t *testing.T) {
		g := newShop(t, pg).guard(idempotency.Config{})
		do := func(ctx context.Context, key string, transactional bool, fn func(context.Context) error) error {
			_, _, err := idempotency.Do(ctx, g, idempotency.Task[int, int]{Name: "order", Key: key, Transactional: transactional},
				func(ctx context.Context, _ int) (int, error) { return 0, fn(ctx) })
			return err
		}
		inner := func(ctx context.Context) error {
			return do(ctx, "inner", true, func(context.Context) error { return nil })
		}
		require.ErrorContains(t, do(t.Context(), "outer", true, inner), "nested_transaction")

		var later func() error
		require.NoError(t, do(t.Context(), "outer", true, func(ctx context.Context) error {
			assert.ErrorContains(t, do(ctx, "middle", false, inner), "nested_transaction")
			later = func() error { return inner(context.WithoutCancel(ctx)) }
			return nil
		}), "the refusal was saved")
		require.NotNil(t, later)
		assert.NoError(t, later())
	})

	t.Run("after a panic the retry runs by itself", func(t *testing.T) {
		s := newShop(t, pg)
		crashing, _ := s.handler(idempotency.Route{}, func(http.ResponseWriter, *http.Request) { panic("crash") })
		assert.Panics(t, func() { serve(crashing, pay()) })
		h, _ := s.handler(idempotency.Route{}, created)
		assert.Equal(t, 201, serve(h, pay()).status)
		assert.Equal(t, 1, s.orders())
	})

	t.Run("a commit whose reply is lost is read back", func(t *testing.T) {
		s := newShop(t, pg)
		var dropped <-chan struct{}
		h, _ := s.handler(idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
			dropped = s.proxy.DropReply("commit\x00")
			created(w, r)
		})
		first := serve(h, pay())
		<-dropped
		assert.Equal(t, 201, first.status)
		replays(t, first, serve(h, pay()))
		assert.Equal(t, 1, s.orders())
	})

	t.Run("a database that goes away gives 503, and later one order", func(t *testing.T) {
		s := newShop(t, pg)
		cut, _ := s.handler(idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
			s.proxy.Down()
			created(w, r)
		})
		refused(t, serve(cut, pay()), 503, "commit_unknown")
		s.proxy.Heal()
		h, _ := s.handler(idempotency.Route{}, created)
		require.Eventually(t, func() bool { return serve(h, pay()).status == 201 }, patience, 10*time.Millisecond)
		assert.Equal(t, 1, s.orders())
	})

	t.Run("a stale holder cannot commit", func(t *testing.T) {
		s := newShop(t, pg)
		fresh, _ := s.handler(idempotency.Route{}, created)
		stale, _ := s.handler(idempotency.Route{}, func(w http.ResponseWriter, _ *http.Request) {
			held, err := s.store.Get(t.Context(), payID)
			require.NoError(t, err)
			require.NoError(t, s.store.Renew(t.Context(), idempotency.Write{ID: payID, Owner: held.Owner, Data: held.Data, TTL: time.Hour}))
			info, err := s.guard(idempotency.Config{}).Lookup(t.Context(), payID)
			require.NoError(t, err)
			assert.Equal(t, idempotency.StateAbandoned, info.State)
			assert.Equal(t, 201, serve(fresh, pay()).status)
			w.WriteHeader(http.StatusAccepted)
		})
		refused(t, serve(stale, pay()), 409, "in_progress")
		assert.Equal(t, 201, serve(stale, pay()).status)
		assert.Equal(t, 1, s.orders())
	})

	t.Run("a response past the limit waits for the commit, whole", func(t *testing.T) {
		s, dir := newShop(t, pg), t.TempDir()
		t.Setenv("TMPDIR", dir)
		h, _ := s.handler(idempotency.Route{MaxResponseBytes: 10}, func(w http.ResponseWriter, _ *http.Request) {
			for range 100 {
				io.WriteString(w, "abc")
			}
		})
		assert.Equal(t, strings.Repeat("abc", 100), serve(h, pay()).body)
		refused(t, serve(h, pay()), 500, "response_not_kept")
		assert.Equal(t, 1, s.orders())
		left, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Empty(t, left)
	})

	t.Run("more transactions than connections all finish", func(t *testing.T) {
		s := newShop(t, pg)
		g := s.guard(idempotency.Config{Journal: s.store.Journal()})
		var wg sync.WaitGroup
		for i := range 40 {
			wg.Go(func() {
				task := idempotency.Task[int, int]{Name: "order", Key: fmt.Sprint(i / 2), Transactional: true}
				_, _, err := idempotency.Do(t.Context(), g, task, func(ctx context.Context, _ int) (int, error) {
					return 0, inTx(ctx, `INSERT INTO orders (n) SELECT 1 FROM pg_sleep(0.02)`)
				})
				assert.NoError(t, err)
			})
		}
		wg.Wait()
		assert.Equal(t, 20, s.orders())
	})

	t.Run("Do rolls back on an error, and runs again after a timeout", func(t *testing.T) {
		s := newShop(t, pg)
		g := s.guard(idempotency.Config{})
		do := func(result error) error {
			_, _, err := idempotency.Do(t.Context(), g, idempotency.Task[int, int]{Name: "order", Key: "k", Transactional: true},
				func(ctx context.Context, _ int) (int, error) {
					return 0, errors.Join(inTx(ctx, `INSERT INTO orders (n) VALUES (1)`), result)
				})
			return err
		}
		assert.NotErrorIs(t, do(context.DeadlineExceeded), idempotency.ErrOutcomeUnknown)
		assert.ErrorIs(t, do(io.EOF), io.EOF)
		assert.EqualError(t, do(nil), "EOF")
		assert.Zero(t, s.orders())
	})

	t.Run("a guarded call inside does not see the transaction", func(t *testing.T) {
		s := newShop(t, pg)
		h, _ := s.handler(idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
			_, _, err := idempotency.Do(r.Context(), s.guard(idempotency.Config{}), idempotency.Task[int, int]{Name: "step", Key: "step"},
				func(ctx context.Context, _ int) (int, error) { return 0, inTx(ctx, `SELECT 1`) })
			assert.EqualError(t, err, "no transaction")
		})
		assert.Equal(t, 200, serve(h, pay()).status)
	})
}
