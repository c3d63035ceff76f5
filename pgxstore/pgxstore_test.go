package pgxstore_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/pgxstore"
	"github.com/idempotency/idempotency/sqlstore"
	"github.com/idempotency/idempotency/storetest"
)

const patience = time.Minute

var (
	quiet   = slog.New(slog.DiscardHandler)
	schemas atomic.Int64
)

// A service has a schema of its own, with a table of effects.
type service struct {
	pool  *pgxpool.Pool
	store *pgxstore.Store
	guard *idempotency.Guard
}

func newService(t *testing.T, url string, conns int, level pgx.TxIsoLevel, cfg idempotency.Config) *service {
	schema := fmt.Sprint("case_", schemas.Add(1))
	pool, err := pgxpool.New(context.WithoutCancel(t.Context()), fmt.Sprint(url, "&search_path=", schema, "&pool_max_conns=", conns))
	require.NoError(t, err)
	t.Cleanup(pool.Close) // it waits for every connection, so a leak fails the test
	s := &service{pool: pool}
	s.exec(t, `CREATE SCHEMA `+schema+`; CREATE TABLE effects (n integer UNIQUE); CREATE TABLE balance AS SELECT 0 AS n`)
	s.store, err = pgxstore.New(t.Context(), pool, pgxstore.Config{Isolation: level, Logger: quiet})
	require.NoError(t, err)
	cfg.Logger, cfg.StoreTimeout, cfg.Journal = quiet, patience, s.store.Journal()
	s.guard, err = idempotency.New(s.store, cfg)
	require.NoError(t, err)
	return s
}

func (s *service) exec(t *testing.T, statement string) {
	_, err := s.pool.Exec(t.Context(), statement)
	require.NoError(t, err)
}

func (s *service) effects(t *testing.T) []int {
	rows, _ := s.pool.Query(t.Context(), `SELECT n FROM effects ORDER BY n`)
	found, err := pgx.CollectRows(rows, pgx.RowTo[int])
	require.NoError(t, err)
	return found
}

type work = func(context.Context, pgx.Tx) error

// post sends a request to a transactional route that answers 201, or 500 with f's error.
func (s *service) post(key string, f work) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/", nil)
	r.Header.Set("Idempotency-Key", key)
	s.guard.Middleware(idempotency.Route{Transactional: true})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tx, _ := pgxstore.TxFromContext(r.Context())
		defer tx.Rollback(r.Context())
		if err := f(r.Context(), tx); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.WriteHeader(http.StatusCreated)
	})).ServeHTTP(w, r)
	return w
}

func assertStatus(t *testing.T, want int, w *httptest.ResponseRecorder) {
	t.Helper()
	assert.Equal(t, want, w.Code, w.Body.String())
}

func insert(n int) work {
	return func(ctx context.Context, tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `INSERT INTO effects VALUES ($1)`, n)
		return err
	}
}

func TestStore(t *testing.T) {
	t.Parallel()
	url := testenv.StartPostgres(t).URL
	open := func(t *testing.T, conns int) *service { return newService(t, url, conns, "", idempotency.Config{}) }

	t.Run("store contract", func(t *testing.T) {
		storetest.Run(t, func(t *testing.T) storetest.Subject { return storetest.Subject{Store: open(t, 4).store} })
	})
	t.Run("journal contract", func(t *testing.T) {
		journaltest.Run(t, func(t *testing.T) idempotency.Journal { return open(t, 4).store.Journal() })
	})

	t.Run("sqlstore reads its records and prunes its journal", func(t *testing.T) {
		s := open(t, 4)
		assertStatus(t, 201, s.post("k", insert(1)))
		db := stdlib.OpenDB(*s.pool.Config().ConnConfig)
		defer db.Close()
		other, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{NoMigrate: true})
		require.NoError(t, err)
		ids := func() (ids []idempotency.ID) {
			for e, err := range other.Journal().Search(t.Context(), idempotency.Query{}) {
				require.NoError(t, err)
				ids = append(ids, e.ID)
			}
			return ids
		}
		require.NotEmpty(t, ids())
		held, err := other.Get(t.Context(), ids()[0])
		require.NoError(t, err)
		assert.True(t, held.Done)

		require.NoError(t, s.guard.Shutdown(t.Context()))
		require.NoError(t, s.store.Journal().(interface {
			Prune(context.Context, time.Time) error
		}).Prune(t.Context(), time.Now().Add(time.Hour)))
		assert.Empty(t, ids())
	})

	t.Run("more handlers than connections, each of which also queries the pool", func(t *testing.T) {
		s := open(t, 4)
		var wg sync.WaitGroup
		for n := range 32 {
			wg.Go(func() {
				assertStatus(t, 201, s.post(fmt.Sprint(n), func(ctx context.Context, tx pgx.Tx) error {
					assert.NoError(t, s.pool.Ping(ctx))
					return insert(n)(ctx, tx)
				}))
			})
		}
		wg.Wait()
		assert.Len(t, s.effects(t), 32)
	})

	t.Run("bad settings are named", func(t *testing.T) {
		s := open(t, 1)
		_, err := s.store.Begin(t.Context())
		assert.ErrorContains(t, err, "MaxConns")
		_, err = pgxstore.New(t.Context(), nil, pgxstore.Config{})
		assert.ErrorContains(t, err, "pool is nil")
		_, err = pgxstore.New(t.Context(), s.pool, pgxstore.Config{Isolation: pgx.ReadUncommitted})
		assert.ErrorContains(t, err, "Isolation")
		_, err = pgxstore.New(t.Context(), s.pool, pgxstore.Config{Table: "other", NoMigrate: true})
		assert.ErrorIs(t, err, sqlstore.ErrNoSchema)
	})
}
