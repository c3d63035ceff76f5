package idemtest_test

import (
	"context"
	"database/sql"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

func TestOnlyAnEffectOutsideTheTransactionIsRepeated(t *testing.T) {
	url := testenv.StartPostgres(t).URL
	for _, mails := range []bool{false, true} {
		report := idemtest.Explore(t, func(w *idemtest.World) idemtest.Service {
			db, err := sql.Open("pgx", url)
			require.NoError(t, err)
			w.Cleanup(func() { db.Close() })
			_, err = db.Exec(`DROP SCHEMA public CASCADE; CREATE SCHEMA public; CREATE TABLE orders (id int)`)
			require.NoError(t, err)
			store, err := sqlstore.NewPostgres(w.Context(), db, sqlstore.Config{})
			require.NoError(t, err)

			place := func(ctx context.Context, id int) (bool, error) {
				tx, _ := sqlstore.TxFromContext(ctx)
				err := w.TxEffect(ctx, "order", func() error {
					_, err := tx.ExecContext(ctx, `INSERT INTO orders VALUES ($1)`, id)
					return err
				})
				if err == nil && mails {
					err = w.Effect(ctx, "mail", func() {})
				}
				return true, err
			}
			return idemtest.Service{Store: store, Call: func(ctx context.Context, g *idempotency.Guard) error {
				_, _, err := idempotency.Do(ctx, g, idempotency.Task[int, bool]{Name: "order", Key: "k", Transactional: true}, place)
				return err
			}}
		})
		assert.Equal(t, mails, report.Duplicates > 0, report)
		assert.Zero(t, report.FalseSuccesses, report)
		assert.NotContains(t, report.String(), "order ×2")
		assert.Contains(t, report.String(), "crash after the commit")
	}
}
