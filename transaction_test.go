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
	"github.com/idempotency/idempotency/internal/testenv"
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
	tx, ok := sqlstore.Tx(ctx)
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
	} {
		t.Run(name, func(t *testing.T) {
			s := newShop(t, pg)
			h, b := s.handler(idempotency.Route{}, tc.rest)
			first := serve(h, pay())
			assert.Equal(t, tc.first, first.status, first.body)
			assert.Equal(t, tc.first != 503, first.header.Get("Location") != "")
			assert.Equal(t, tc.retry, serve(h, pay()).status)
			assert.Equal(t, []int{tc.runs, tc.orders}, []int{b.count(), s.orders()})
		})
	}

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
		refused(t, serve(cut, pay()), 503, "store_unavailable")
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
