// Command payments is a small charges API whose writes are safe to retry.
//
//	go run ./examples/payments                        # records in memory
//	go run ./examples/payments -redis 127.0.0.1:6379  # records in Redis
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "the `address` to serve on")
	redisAddr := flag.String("redis", "", "keep idempotency records in the Redis at this `address`, not in memory")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	listener, err := net.Listen("tcp", *listen)
	if err == nil {
		err = serve(ctx, listener, *redisAddr)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "payments:", err)
		os.Exit(1)
	}
}

func serve(ctx context.Context, listener net.Listener, redisAddr string) error {
	defer listener.Close()
	var store idempotency.Store = idempotency.NewMemoryStore(idempotency.MemoryConfig{})
	if redisAddr != "" {
		client := redis.NewClient(&redis.Options{Addr: redisAddr})
		defer client.Close()
		if err := client.Ping(ctx).Err(); err != nil {
			return fmt.Errorf("cannot reach Redis at %s: %w", redisAddr, err)
		}
		store = idempotency.NewRedisStore(client, idempotency.RedisConfig{})
	}
	guard, err := idempotency.New(store, idempotency.Config{})
	if err != nil {
		return err
	}
	book := &chargeBook{bank: pretendBank}
	server := &http.Server{Handler: book.routes(guard), ReadTimeout: 30 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	slog.Info("serving", "url", "http://"+listener.Addr().String()+"/charges")
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	// The guard stops after the server and before the store's client, so that
	// every result gets saved.
	drain, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return errors.Join(server.Shutdown(drain), guard.Shutdown(drain))
}
