package pgxstore_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/pgxstore"
	"github.com/idempotency/idempotency/sqlstore"
)

// dbtx is what sqlc's output for pgx asks for, with copies and batches.
type dbtx interface {
	Exec(context.Context, string, ...any) (pgconn.CommandTag, error)
	Query(context.Context, string, ...any) (pgx.Rows, error)
	QueryRow(context.Context, string, ...any) pgx.Row
	CopyFrom(context.Context, pgx.Identifier, []string, pgx.CopyFromSource) (int64, error)
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
}

// ways are the ways in which a handler can run a statement.
var ways = map[string]func(context.Context, pgx.Tx, string) error{
	"Exec": func(ctx context.Context, tx pgx.Tx, q string) error { _, err := tx.Exec(ctx, q); return err },
	"Query": func(ctx context.Context, tx pgx.Tx, q string) error {
		rows, _ := tx.Query(ctx, q)
		_, err := pgx.CollectRows(rows, pgx.RowToMap)
		return err
	},
	"QueryRow": func(ctx context.Context, tx pgx.Tx, q string) error { return tx.QueryRow(ctx, q).Scan(nil) },
	"SendBatch": func(ctx context.Context, tx pgx.Tx, q string) error {
		var b pgx.Batch
		b.Queue(q)
		results := tx.SendBatch(ctx, &b)
		rows, _ := results.Query()
		_, err := pgx.CollectRows(rows, pgx.RowToMap)
		return errors.Join(err, results.Close())
	},
	"a savepoint": func(ctx context.Context, tx pgx.Tx, q string) error {
		return pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { _, err := tx.Exec(ctx, q); return err })
	},
	"sqlstore": func(ctx context.Context, _ pgx.Tx, q string) error {
		tx, _ := sqlstore.TxFromContext(ctx)
		return tx.QueryRowContext(ctx, q).Scan(new(any))
	},
}

func TestTransactions(t *testing.T) {
	t.Parallel()
	url := testenv.StartPostgres(t).URL
	open := func(t *testing.T) *service { return newService(t, url, 4, "", idempotency.Config{}) }

	t.Run("only the guard ends it", func(t *testing.T) {
		s := open(t)
		assertStatus(t, 500, s.post("commits", func(ctx context.Context, tx pgx.Tx) error {
			require.NoError(t, insert(1)(ctx, tx))
			return tx.Commit(ctx)
		}))
		for range 2 {
			assertStatus(t, 201, s.post("rolls back", func(ctx context.Context, tx pgx.Tx) error {
				return errors.Join(insert(2)(ctx, tx), tx.Rollback(ctx), insert(3)(ctx, tx))
			}))
		}
		assert.Equal(t, []int{2, 3}, s.effects(t))
		_, ok := pgxstore.TxFromContext(t.Context())
		assert.False(t, ok)
	})

	t.Run("savepoints, copies, prepared statements and large objects", func(t *testing.T) {
		s := open(t)
		assertStatus(t, 201, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
			require.NoError(t, pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return insert(1)(ctx, tx) }))
			require.Error(t, pgx.BeginFunc(ctx, tx, func(tx pgx.Tx) error { return errors.Join(insert(9)(ctx, tx), insert(1)(ctx, tx)) }))
			_, err := tx.CopyFrom(ctx, pgx.Identifier{"effects"}, []string{"n"}, pgx.CopyFromRows([][]any{{2}}))
			require.NoError(t, err)
			_, err = tx.Prepare(ctx, "three", `INSERT INTO effects VALUES (3)`)
			require.NoError(t, err)
			objects := tx.LargeObjects()
			_, err = objects.Create(ctx, 0)
			return errors.Join(err, ways["Exec"](ctx, tx, "three"))
		}))
		assert.Equal(t, []int{1, 2, 3}, s.effects(t))
	})

	t.Run("a batch gives no transaction that could end it", func(t *testing.T) {
		s := open(t)
		assertStatus(t, 201, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
			var plain, begins pgx.Batch
			plain.Queue(`INSERT INTO effects VALUES (1)`)
			results := tx.SendBatch(ctx, &plain)
			assert.Nil(t, results.Tx())
			assert.NoError(t, results.Close())

			begins.BeginTx(pgx.TxOptions{})
			begins.Queue(`INSERT INTO effects VALUES (2)`)
			results = tx.SendBatch(ctx, &begins)
			assert.ErrorContains(t, results.Close(), "Batch.BeginTx")
			assert.ErrorIs(t, results.Tx().Commit(ctx), pgx.ErrTxClosed)
			assert.Empty(t, s.effects(t))
			return nil
		}))
		assert.Equal(t, []int{1}, s.effects(t))
	})

	t.Run("it is sqlc's DBTX, and reads its own writes", func(t *testing.T) {
		s := open(t)
		generated := func(ctx context.Context, db dbtx) (sum int, err error) {
			var b pgx.Batch
			b.Queue(`INSERT INTO effects VALUES ($1)`, 1)
			b.Queue(`INSERT INTO effects VALUES ($1)`, 2)
			b.Queue(`SELECT sum(n) FROM effects`)
			results := db.SendBatch(ctx, &b)
			_, first := results.Exec()
			_, second := results.Exec()
			err = errors.Join(first, second, results.QueryRow().Scan(&sum), results.Close())
			assert.ErrorIs(t, db.QueryRow(ctx, `SELECT n FROM effects WHERE n = $1`, 3).Scan(new(int)), pgx.ErrNoRows)
			return sum, err
		}
		assertStatus(t, 201, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
			sum, err := generated(ctx, tx)
			assert.Equal(t, 3, sum)
			assert.Empty(t, s.effects(t))
			return err
		}))
		assert.Equal(t, []int{1, 2}, s.effects(t))
	})

	t.Run("rows left open commit nothing, and stay off the connection", func(t *testing.T) {
		s := open(t)
		var rows pgx.Rows
		assertStatus(t, 503, s.post("k", func(ctx context.Context, tx pgx.Tx) (err error) {
			require.NoError(t, insert(1)(ctx, tx))
			rows, err = tx.Query(ctx, `SELECT generate_series(1, 10)`) //nolint:sqlclosecheck // the mistake under test
			return err
		}))
		assert.False(t, rows.Next())
		assert.ErrorIs(t, rows.Err(), pgx.ErrTxClosed)
		assertStatus(t, 201, s.post("k", insert(2)))
		assert.Equal(t, []int{2}, s.effects(t))
	})

	t.Run("a statement inside another fails, as in pgx", func(t *testing.T) {
		s := open(t)
		assertStatus(t, 500, s.post("batch", func(ctx context.Context, tx pgx.Tx) error {
			var b pgx.Batch
			b.Queue(`SELECT 1`).QueryRow(func(pgx.Row) error { return insert(1)(ctx, tx) })
			err := tx.SendBatch(ctx, &b).Close()
			assert.ErrorContains(t, err, "busy")
			return err
		}))
		assertStatus(t, 500, s.post("copy", func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.CopyFrom(ctx, pgx.Identifier{"effects"}, []string{"n"},
				pgx.CopyFromSlice(1, func(int) ([]any, error) { return []any{2}, insert(1)(ctx, tx) }))
			assert.ErrorContains(t, err, "busy")
			return err
		}))
		assert.Empty(t, s.effects(t))
	})

	t.Run("a savepoint rolls back though its context has ended", func(t *testing.T) {
		s := open(t)
		assertStatus(t, 201, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
			short, cancel := context.WithCancel(ctx)
			defer cancel()
			assert.ErrorIs(t, pgx.BeginFunc(short, tx, func(tx pgx.Tx) error {
				require.NoError(t, insert(1)(short, tx))
				cancel()
				return short.Err()
			}), context.Canceled)
			return insert(2)(ctx, tx)
		}))
		assert.Equal(t, []int{2}, s.effects(t))
	})

	for name, run := range ways {
		for fault, fail := range map[string]work{
			"a deadlock": func(ctx context.Context, tx pgx.Tx) error {
				return run(ctx, tx, `DO 'BEGIN RAISE deadlock_detected; END'`)
			},
			"a shutdown": func(ctx context.Context, tx pgx.Tx) error {
				return run(ctx, tx, `SELECT 1 FROM pg_terminate_backend(pg_backend_pid()), pg_sleep(3600)`)
			},
			"a pooler's error before it hangs up": func(ctx context.Context, tx pgx.Tx) error {
				defer tx.Conn().PgConn().Conn().Close()
				return run(ctx, tx, `DO $$ BEGIN RAISE SQLSTATE '08P01'; END $$`)
			},
			"a connection that the driver has closed": func(ctx context.Context, tx pgx.Tx) error {
				_ = tx.Conn().Close(ctx)
				return run(ctx, tx, `SELECT 1`)
			},
			"a broken connection": func(ctx context.Context, tx pgx.Tx) error {
				tx.Conn().PgConn().Conn().Close()
				return run(ctx, tx, `SELECT 1`)
			},
		} {
			t.Run(fault+" frees the key in "+name, func(t *testing.T) {
				s := open(t)
				assertStatus(t, 503, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
					require.NoError(t, insert(1)(ctx, tx))
					return fail(ctx, tx)
				}))
				assertStatus(t, 201, s.post("k", insert(2)))
				assert.Equal(t, []int{2}, s.effects(t))
			})
		}
		t.Run(name+" ends with the attempt", func(t *testing.T) {
			s := newService(t, url, 4, "", idempotency.Config{Timeout: 300 * time.Millisecond})
			s.post("k", func(ctx context.Context, tx pgx.Tx) error {
				_ = insert(1)(ctx, tx)
				return run(context.WithoutCancel(ctx), tx, `SELECT pg_sleep(3600)`)
			})
			assert.Empty(t, s.effects(t))
		})
		t.Run(name+" is refused after the handler", func(t *testing.T) {
			s := open(t)
			var late func() error
			assertStatus(t, 201, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
				late = func() error { return run(context.WithoutCancel(ctx), tx, `INSERT INTO effects VALUES (2) RETURNING n`) }
				return run(ctx, tx, `INSERT INTO effects VALUES (1) RETURNING n`)
			}))
			assert.Error(t, late())
			assert.Equal(t, []int{1}, s.effects(t))
		})
	}
}

func TestIsolation(t *testing.T) {
	t.Parallel()
	url := testenv.StartPostgres(t).URL
	const update = `UPDATE balance SET n = n + 1 RETURNING n`

	for _, level := range []pgx.TxIsoLevel{pgx.RepeatableRead, pgx.Serializable} {
		t.Run(fmt.Sprint("a handler outlasts its Lease at ", level), func(t *testing.T) {
			const lease = 150 * time.Millisecond
			s := newService(t, url, 4, level, idempotency.Config{Lease: lease, Wait: time.Millisecond})
			assertStatus(t, 201, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
				var got string
				require.NoError(t, tx.QueryRow(ctx, `SHOW transaction_isolation`).Scan(&got))
				assert.EqualValues(t, level, got)
				time.Sleep(2 * lease)
				assertStatus(t, 409, s.post("k", insert(2)))
				return insert(1)(ctx, tx)
			}))
			assert.Equal(t, []int{1}, s.effects(t))
		})
	}

	freesTheKey := func(run func(context.Context, pgx.Tx, string) error) func(*testing.T) {
		return func(t *testing.T) {
			s := newService(t, url, 4, pgx.RepeatableRead, idempotency.Config{})
			w := s.post("k", func(ctx context.Context, tx pgx.Tx) error {
				require.NoError(t, insert(1)(ctx, tx))
				s.exec(t, update)
				return run(ctx, tx, update)
			})
			assertStatus(t, 503, w)
			assert.Contains(t, w.Body.String(), "store_unavailable")
			assertStatus(t, 201, s.post("k", insert(2)))
			assert.Equal(t, []int{2}, s.effects(t))
		}
	}
	for name, run := range ways {
		t.Run("a serialization failure frees the key in "+name, freesTheKey(run))
		t.Run("another failure is saved in "+name, func(t *testing.T) {
			s := newService(t, url, 4, pgx.Serializable, idempotency.Config{})
			assertStatus(t, 500, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
				return run(ctx, tx, `INSERT INTO effects VALUES (1), (1) RETURNING n`)
			}))
			assertStatus(t, 500, s.post("k", insert(2)))
		})
	}
	t.Run("a serialization failure that the store does not see frees the key", freesTheKey(func(ctx context.Context, tx pgx.Tx, q string) error {
		_, err := tx.Conn().Exec(ctx, q)
		return err
	}))
	t.Run("a serialization failure that is ignored frees the key", freesTheKey(func(ctx context.Context, tx pgx.Tx, q string) error {
		tx.Exec(ctx, q)
		return nil
	}))

	t.Run("a serialization failure at the commit frees the key", func(t *testing.T) {
		s := newService(t, url, 4, pgx.Serializable, idempotency.Config{})
		const next = `INSERT INTO effects SELECT count(*) + $1 FROM effects`
		assertStatus(t, 503, s.post("k", func(ctx context.Context, tx pgx.Tx) error {
			_, err := tx.Exec(ctx, next, 10)
			require.NoError(t, err)
			assertStatus(t, 201, s.post("other", func(ctx context.Context, tx pgx.Tx) error { _, err := tx.Exec(ctx, next, 20); return err }))
			return nil
		}))
		assertStatus(t, 201, s.post("k", insert(1)))
		assert.Equal(t, []int{1, 20}, s.effects(t))
	})

	t.Run("saving makes no conflict between handlers that share nothing", func(t *testing.T) {
		s := newService(t, url, 10, pgx.Serializable, idempotency.Config{})
		var (
			wg     sync.WaitGroup
			failed atomic.Int64
		)
		for worker := range 8 {
			wg.Go(func() {
				for n := worker; n < 200; n += 8 {
					if s.post(fmt.Sprint(n), insert(n)).Code != 201 {
						failed.Add(1)
					}
				}
			})
		}
		wg.Wait()
		assert.Zero(t, failed.Load())
	})

	t.Run("a step that meets a serialization failure runs again, and no other", func(t *testing.T) {
		s := newService(t, url, 4, pgx.Serializable, idempotency.Config{})
		conflict := true
		step := func(ctx context.Context, n int) (int, error) {
			return idempotency.Step(ctx, idempotency.Task[int, int]{Name: "insert", Params: n, Transactional: true},
				func(ctx context.Context, n int) (int, error) {
					tx, _ := pgxstore.TxFromContext(ctx)
					if n == 2 && conflict {
						conflict = false
						s.exec(t, update)
					}
					return n, errors.Join(insert(n)(ctx, tx), ways["Exec"](ctx, tx, update))
				})
		}
		call := func() (int, idempotency.Outcome, error) {
			return idempotency.Do(t.Context(), s.guard, idempotency.Task[int, int]{Name: "order", Key: "k", Resume: time.Hour},
				func(ctx context.Context, _ int) (int, error) {
					if _, err := step(ctx, 1); err != nil {
						return 0, err
					}
					return step(ctx, 2)
				})
		}
		_, _, err := call()
		require.Error(t, err)
		assert.Equal(t, []int{1}, s.effects(t))
		n, _, err := call()
		require.NoError(t, err)
		assert.Equal(t, 2, n)
		assert.Equal(t, []int{1, 2}, s.effects(t))
	})
}
