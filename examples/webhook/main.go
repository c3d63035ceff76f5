// Command webhook receives signed events, and handles each one once however often
// it is delivered.
//
//	WEBHOOK_SECRET=whsec_$(openssl rand -base64 32) go run ./examples/webhook
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/idempotency/idempotency"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "the `address` to serve on")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := serve(ctx, *listen, os.Getenv("WEBHOOK_SECRET")); err != nil {
		fmt.Fprintln(os.Stderr, "webhook:", err)
		os.Exit(1)
	}
}

func serve(ctx context.Context, addr, encodedSecret string) error {
	secret, err := parseSecret(encodedSecret)
	if err != nil {
		return fmt.Errorf("WEBHOOK_SECRET: %w", err)
	}
	// Senders retry for days, so a real receiver needs a store that survives a restart.
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	if err != nil {
		return err
	}
	server := &http.Server{Addr: addr, Handler: receiver(guard, secret, http.HandlerFunc(logEvent)), ReadTimeout: 30 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.ListenAndServe() }()
	slog.Info("serving", "url", "http://"+addr+"/webhook")
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	drain, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return errors.Join(server.Shutdown(drain), guard.Shutdown(drain))
}

// receiver runs handle once for each event. handle must answer 2xx if it had any
// effect, and may answer anything else only if it had none.
func receiver(guard *idempotency.Guard, secret []byte, handle http.Handler) http.Handler {
	once := guard.Middleware(idempotency.Route{
		Header:   "Webhook-Id", // the same in every delivery of an event
		Required: true,
		Scope:    idempotency.SingleCaller, // with several senders: the one whose secret matched
		TTL:      7 * 24 * time.Hour,       // longer than the sender goes on retrying
		Effect: func(resp *idempotency.Response) idempotency.Effect {
			if resp.Status/100 != 2 {
				return idempotency.EffectNone // the sender will deliver it again: let that run
			}
			return idempotency.EffectDone
		},
	})
	mux := http.NewServeMux()
	mux.Handle("POST /webhook", verified(secret, once(handle)))
	return mux
}

func logEvent(w http.ResponseWriter, r *http.Request) {
	var event struct {
		Type string `json:"type"`
	}
	if err := json.NewDecoder(r.Body).Decode(&event); err != nil || event.Type == "" {
		http.Error(w, `the event must be a JSON object with a "type"`, http.StatusBadRequest)
		return
	}
	slog.Info("handled", "id", r.Header.Get("Webhook-Id"), "type", event.Type)
	w.WriteHeader(http.StatusNoContent)
}
