package compat_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// inTx gives GORM the guard's transaction.
func inTx(ctx context.Context, orm *gorm.DB) *gorm.DB {
	tx, _ := sqlstore.TxFromContext(ctx)
	session := orm.Session(&gorm.Session{SkipDefaultTransaction: true}).WithContext(ctx)
	session.Statement.ConnPool = tx
	return session
}

func TestGORMWritesInTheGuardsTransaction(t *testing.T) {
	type Order struct {
		ID   uint
		Name string
	}
	db, err := sql.Open("pgx", testenv.StartPostgres(t).URL)
	require.NoError(t, err)
	defer db.Close()
	orm, err := gorm.Open(postgres.New(postgres.Config{Conn: db}), &gorm.Config{Logger: logger.Discard})
	require.NoError(t, err)
	require.NoError(t, orm.AutoMigrate(&Order{}))
	store, err := sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{})
	require.NoError(t, err)
	guard, err := idempotency.New(store, idempotency.Config{})
	require.NoError(t, err)

	declined := errors.New("declined")
	create := func(tx *gorm.DB, name string) error { return tx.Create(&Order{Name: name}).Error }
	for name, tc := range map[string]struct {
		work   func(*gorm.DB, string) error
		err    error
		orders int64
	}{
		"Create commits once": {create, nil, 1},
		"so does CreateInBatches": {func(tx *gorm.DB, name string) error {
			return tx.CreateInBatches([]Order{{Name: name}, {Name: name}, {Name: name}}, 2).Error
		}, nil, 3},
		"an error rolls back": {func(tx *gorm.DB, name string) error { return errors.Join(create(tx, name), declined) }, declined, 0},
		"a savepoint undoes a part": {func(tx *gorm.DB, name string) error {
			return errors.Join(create(tx, name), tx.SavePoint("part").Error, create(tx, name), tx.RollbackTo("part").Error)
		}, nil, 1},
		"Transaction is refused": {func(tx *gorm.DB, name string) error {
			return tx.Transaction(func(tx *gorm.DB) error { return create(tx, name) })
		}, gorm.ErrInvalidTransaction, 0},
	} {
		t.Run(name, func(t *testing.T) {
			task := idempotency.Task[string, int]{
				Name: "order", Key: name, Params: name, Transactional: true, Errors: []error{declined, gorm.ErrInvalidTransaction},
			}
			for range 2 {
				_, _, err := idempotency.Do(t.Context(), guard, task, func(ctx context.Context, name string) (int, error) {
					return 0, tc.work(inTx(ctx, orm), name)
				})
				require.ErrorIs(t, err, tc.err)
			}
			var orders int64
			require.NoError(t, orm.Model(&Order{}).Where("name = ?", name).Count(&orders).Error)
			assert.Equal(t, tc.orders, orders)
		})
	}
}
