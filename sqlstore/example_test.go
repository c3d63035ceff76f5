package sqlstore_test

import (
	"context"
	"database/sql"
	"fmt"
	"log"
	"net/http"
	"os"
	"path/filepath"

	_ "github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

// One file has the records, and the journal that answers "was it paid twice?".
func ExampleNewSQLite() {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	db, err := sql.Open("sqlite", filepath.Join(dir, "idem.db"))
	if err != nil {
		log.Fatal(err)
	}
	defer db.Close()
	store, err := sqlstore.NewSQLite(ctx, db, sqlstore.Config{})
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(store, idempotency.Config{Journal: store.Journal()})
	if err != nil {
		log.Fatal(err)
	}

	type Payment struct{ Invoice string }
	task := idempotency.Task[Payment, string]{Name: "pay", Key: "job-1", Params: Payment{"A-7"}, Labels: []string{"Invoice"}}
	for range 2 {
		if _, _, err := idempotency.Do(ctx, guard, task, func(context.Context, Payment) (string, error) { return "paid", nil }); err != nil {
			log.Fatal(err)
		}
	}
	if err := guard.Shutdown(ctx); err != nil {
		log.Fatal(err)
	}

	for entry, err := range store.Journal().Search(ctx, idempotency.Query{Fields: map[string]string{"Invoice": "A-7"}}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(entry.Verdict)
	}
	// Output:
	// started
	// ran
	// replayed
}

// The order and the saved response commit together, so a retry gets the same order,
// whenever the process dies.
func ExampleNewPostgres() {
	db, err := sql.Open("pgx", os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	store, err := sqlstore.NewPostgres(context.Background(), db, sqlstore.Config{})
	if err != nil {
		log.Fatal(err)
	}
	guard, err := idempotency.New(store, idempotency.Config{Journal: store.Journal()})
	if err != nil {
		log.Fatal(err)
	}

	once := guard.Middleware(idempotency.Route{Required: true, Transactional: true})
	http.Handle("POST /orders", once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		tx, _ := sqlstore.TxFromContext(r.Context())
		var id int64
		err := tx.QueryRowContext(r.Context(), `INSERT INTO orders (item) VALUES ($1) RETURNING id`, r.FormValue("item")).Scan(&id)
		if err != nil {
			http.Error(w, "the order was not placed", http.StatusInternalServerError)
			return
		}
		fmt.Fprintln(w, "order", id)
	})))
	log.Fatal(http.ListenAndServe("localhost:8080", nil))
}
