// Command ledger moves money between accounts in PostgreSQL, exactly once for
// each Idempotency-Key. A transfer commits in one transaction with its saved
// response, so the process can be killed at any moment and the retry is safe.
//
//	go run ./examples/ledger -db postgres://localhost/ledger
//	curl -i 127.0.0.1:8080/transfers -H 'Idempotency-Key: t-1' -d '{"from":"alice","to":"bob","amount":500}'
//	curl 127.0.0.1:8080/accounts
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/sqlstore"
)

func main() {
	url := flag.String("db", os.Getenv("DATABASE_URL"), "the PostgreSQL `URL` (default $DATABASE_URL)")
	listen := flag.String("listen", "127.0.0.1:8080", "the `address` to serve on")
	lease := flag.Duration("lease", 5*time.Second, "how long after a crash a retry can run")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := serve(ctx, os.Stdout, *url, *listen, *lease); err != nil {
		fmt.Fprintln(os.Stderr, "ledger:", err)
		os.Exit(1)
	}
}

func serve(ctx context.Context, out io.Writer, url, listen string, lease time.Duration) error {
	if url == "" {
		return errors.New("give the database with -db, as in -db postgres://localhost/ledger")
	}
	db, err := sql.Open("pgx", url)
	if err != nil {
		return err
	}
	defer db.Close()
	db.SetMaxOpenConns(20)
	if _, err := db.ExecContext(ctx, schema); err != nil {
		return err
	}
	store, err := sqlstore.NewPostgres(ctx, db, sqlstore.Config{})
	if err != nil {
		return err
	}
	guard, err := idempotency.New(store, idempotency.Config{Lease: lease, Journal: store.Journal()})
	if err != nil {
		return err
	}
	once := guard.Middleware(idempotency.Route{Required: true, Transactional: true, Labels: []string{"from", "to"}})

	mux := http.NewServeMux()
	mux.Handle("POST /transfers", once(http.HandlerFunc(createTransfer)))
	mux.Handle("GET /accounts", listAccounts(db))

	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: mux, ReadTimeout: 30 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	fmt.Fprintf(out, "serving on http://%s\n", listener.Addr())
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	drain, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return errors.Join(server.Shutdown(drain), guard.Shutdown(drain))
}
