package idemtest_test

import (
	"context"
	"database/sql"
	"strings"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// ordersIn returns a service that runs place in a transaction, on an empty database.
func ordersIn(t *testing.T, url string, place func(context.Context, *idemtest.World, *sql.DB) error) func(*idemtest.World) idemtest.Service {
	return func(w *idemtest.World) idemtest.Service {
		db, err := sql.Open("pgx", url)
		require.NoError(t, err)
		w.Cleanup(func() { db.Close() })
		_, err = db.Exec(`DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE orders (id int)`)
		require.NoError(t, err)
		store, err := sqlstore.NewPostgres(w.Context(), db, sqlstore.Config{})
		require.NoError(t, err)
		return idemtest.Service{Store: store, Call: func(ctx context.Context, g *idempotency.Guard) error {
			task := idempotency.Task[int, bool]{Name: "order", Key: "k", Transactional: true}
			_, _, err := idempotency.Do(ctx, g, task, func(ctx context.Context, _ int) (bool, error) { return true, place(ctx, w, db) })
			return err
		}}
	}
}

const insertOrder = `INSERT INTO orders VALUES (1)`

func TestOnlyAnEffectOutsideTheTransactionIsRepeated(t *testing.T) {
	url := testenv.StartPostgres(t).URL
	for _, mails := range []bool{false, true} {
		report := idemtest.Explore(t, ordersIn(t, url, func(ctx context.Context, w *idemtest.World, _ *sql.DB) error {
			tx, _ := sqlstore.TxFromContext(ctx)
			err := w.TxEffect(ctx, "order", func() error {
				_, err := tx.ExecContext(ctx, insertOrder)
				return err
			})
			if err == nil && mails {
				err = w.Effect(ctx, "mail", func() {})
			}
			return err
		}))
		assert.Equal(t, mails, report.Duplicates > 0, report)
		assert.Zero(t, report.FalseSuccesses, report)
		assert.NotContains(t, report.String(), "order ×2")
		assert.NotContains(t, findingsOf(report), "The key was freed")
		assert.Equal(t, mails, strings.Contains(findingsOf(report), "not in the transaction"))
		if !mails {
			assert.NotContains(t, findingsOf(report), "look-up")
		}
		assert.Contains(t, report.String(), "crash after the commit")
	}
}

func TestAWriteOnThePoolIsNotTakenForOneInTheTransaction(t *testing.T) {
	report := idemtest.Explore(t, ordersIn(t, testenv.StartPostgres(t).URL, func(ctx context.Context, w *idemtest.World, db *sql.DB) error {
		return w.TxEffect(ctx, "order", func() error {
			_, err := db.ExecContext(ctx, insertOrder)
			return err
		})
	}))
	assert.Positive(t, report.Duplicates)
	assert.Contains(t, findingsOf(report), "not with the pool")
}
