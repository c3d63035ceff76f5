package pgxstore_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/pgxstore"
)

// The order and the saved result commit together, so a retry with the same key gets
// the same order, whenever the process dies.
func Example() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	store, err := pgxstore.New(ctx, pool, pgxstore.Config{})
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(store, idempotency.Config{})
	if err != nil {
		log.Fatal(err)
	}

	task := idempotency.Task[string, int64]{Name: "order", Key: "cart-17", Params: "a teapot", Transactional: true}
	order, _, err := idempotency.Do(ctx, guard, task, func(ctx context.Context, item string) (id int64, err error) {
		tx, _ := pgxstore.TxFromContext(ctx) // also for sqlc's New and River's InsertTx
		err = tx.QueryRow(ctx, `INSERT INTO orders (item) VALUES ($1) RETURNING id`, item).Scan(&id)
		return id, err
	})
	fmt.Println(order, err)
}
