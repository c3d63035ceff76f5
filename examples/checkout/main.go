// Command checkout takes an order in three steps: it reserves stock in
// PostgreSQL, charges a card and sends a mail. Kill it at any moment, and a retry
// under the same Idempotency-Key goes on from there, with each effect once.
//
//	go run ./examples/checkout -db postgres://localhost/shop -payments URL -mail URL
//	curl -i 127.0.0.1:8080/checkout -H 'Idempotency-Key: o-1' -d '{"item":"book","card":"tok_1","email":"a@example.com"}'
//
// providers.go says what it expects at the two URLs.
package main

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"fmt"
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

type options struct {
	shop
	db, listen            string
	lease, timeout, watch time.Duration
}

func main() {
	var o options
	flag.StringVar(&o.db, "db", os.Getenv("DATABASE_URL"), "the PostgreSQL `URL` (default $DATABASE_URL)")
	flag.StringVar(&o.payments, "payments", "", "the payment provider's `URL`")
	flag.StringVar(&o.mail, "mail", "", "the mail provider's `URL`")
	flag.StringVar(&o.listen, "listen", "127.0.0.1:8080", "the `address` to serve on")
	flag.DurationVar(&o.lease, "lease", 5*time.Second, "how long after a crash a retry can go on")
	flag.DurationVar(&o.timeout, "timeout", 15*time.Second, "the longest an attempt may take, and a provider after that")
	flag.DurationVar(&o.watch, "watch", time.Minute, "how often to look for orders that no retry came for")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := serve(ctx, o); err != nil {
		fmt.Fprintln(os.Stderr, "checkout:", err)
		os.Exit(1)
	}
}

func serve(ctx context.Context, o options) error {
	if o.db == "" || o.payments == "" || o.mail == "" {
		return errors.New("give the URLs of the database and the providers, with -db, -payments and -mail")
	}
	db, err := sql.Open("pgx", o.db)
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
	// A lost mail that the provider does not show is sent after Timeout + Settle.
	// The journal gives the watcher the labels of a lost step.
	guard, err := idempotency.New(store, idempotency.Config{Lease: o.lease, Timeout: o.timeout, Settle: o.timeout, Journal: store.Journal()})
	if err != nil {
		return err
	}
	// With real customers, set Scope too, so that each has keys of their own.
	once := guard.Middleware(idempotency.Route{Required: true, Resume: resumeFor})
	mux := http.NewServeMux()
	mux.Handle("POST /checkout", once(http.HandlerFunc(o.checkout)))

	listener, err := net.Listen("tcp", o.listen)
	if err != nil {
		return err
	}
	fmt.Printf("serving on http://%s\n", listener.Addr())
	server := &http.Server{Handler: mux, ReadTimeout: 30 * time.Second}
	ended := make(chan error, 2)
	go func() { ended <- server.Serve(listener) }()
	go func() {
		ended <- guard.Watch(ctx, idempotency.WatchConfig{
			Every:     o.watch,
			Reconcile: map[string]func(context.Context, idempotency.Unsettled) (*idempotency.Response, error){"mail": o.findLostMail},
			Notify:    notify,
		})
	}()
	err = <-ended // Watch returns nil at a signal

	drain, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return errors.Join(err, server.Shutdown(drain), guard.Shutdown(drain))
}

// notify stands for your pager. The watcher runs no handler, so an order that
// its customer gave up on stays half done until someone acts.
func notify(_ context.Context, u idempotency.Unsettled) error {
	news := "needs attention"
	if u.Finding == idempotency.EffectDone {
		news = "turned out to be done"
	}
	_, err := fmt.Printf("%q %s: record %s\n", u.Operation, news, u.ID)
	return err
}
