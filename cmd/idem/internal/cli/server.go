package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/idemotel"
)

const (
	readHeaderTimeout = 10 * time.Second
	clientIdleTimeout = 2 * time.Minute
	adminTimeout      = 30 * time.Second
	readyTimeout      = 2 * time.Second
)

// serverFlags set up a command that serves HTTP.
type serverFlags struct {
	guardFlags
	watch         watchFlags
	listen, admin string
	grace         time.Duration
	shadow        bool
}

func (f *serverFlags) register(cmd *cobra.Command, defaultListen string) {
	f.guardFlags.register(cmd)
	f.watch.register(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.listen, "listen", defaultListen, "the `ADDRESS` to serve on")
	flags.StringVar(&f.admin, "admin", "", "the `ADDRESS` of /healthz, /readyz and /metrics (default: none)")
	flags.DurationVar(&f.grace, "grace", 10*time.Second, "how long uploads, unguarded requests and streams may go on after SIGTERM")
	fromEnvironment(flags, "listen", "admin", "grace")
	// Not from the environment, where a stray variable would turn the guard off.
	flags.BoolVar(&f.shadow, "shadow", false, "guard nothing: let every write pass, and note it in the journal for idem report")
}

// startWatching starts no watcher under --shadow, which leaves the store alone.
func (f *serverFlags) startWatching(cmd *cobra.Command, b *backend.Backend, guard *idempotency.Guard, lookUps proxy.LookUps) (stop func()) {
	if f.shadow {
		return func() {}
	}
	return f.watch.start(cmd, b, guard, lookUps)
}

// announceShadow warns of what is not guarded: everything, or these routes or tools.
// It comes before the backend is opened, which depends on that.
func (f *serverFlags) announceShadow(cmd *cobra.Command, shadowed []string) error {
	f.OnlyShadow, f.shadows = f.shadow, f.shadow || len(shadowed) > 0
	switch log := newLogger(cmd); {
	case !f.shadows:
	case f.Journal == "off":
		return errors.New("shadow mode only writes the journal, but --journal is off")
	case f.shadow:
		log.LogAttrs(cmd.Context(), slog.LevelWarn, "SHADOW MODE: NOTHING IS GUARDED. Every write passes, retries too, and is only noted in the journal")
	default:
		log.LogAttrs(cmd.Context(), slog.LevelWarn, "SHADOW MODE: THESE ARE NOT GUARDED. Their writes pass, retries too, and are only noted in the journal",
			slog.Any("shadowed", shadowed))
	}
	return nil
}

// A service is what a command serves.
type service struct {
	// handler is called once the guard is open. The server bounds only a request's
	// header and idle connections, so that streams can last. A request's context
	// ends when a drain has taken --grace.
	handler func(*idempotency.Guard, prometheus.Registerer) (http.Handler, error)

	// lookUps, if set, returns those of the watcher, once there is a handler.
	lookUps func() proxy.LookUps

	timeout time.Duration // the longest that overrides --timeout, if any does
	about   []slog.Attr   // for the line that says where it listens
}

// serve serves until the command's context ends, and then drains.
func (f *serverFlags) serve(cmd *cobra.Command, svc service) (err error) {
	if f.grace < 0 {
		return fmt.Errorf("--grace is %v: want zero or more", f.grace)
	}
	if err := f.watch.check(); err != nil {
		return err
	}
	// Listening comes first, so that a port in use leaves no new database behind.
	listener, err := net.Listen("tcp", f.listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	defer listener.Close()
	about := []slog.Attr{slog.String("url", "http://"+listener.Addr().String())}

	var (
		adminListener net.Listener
		observer      idempotency.Observer
		metrics       = prometheus.NewRegistry()
	)
	if f.admin != "" {
		if adminListener, err = net.Listen("tcp", f.admin); err != nil {
			return fmt.Errorf("--admin: %w", err)
		}
		defer adminListener.Close()
		about = append(about, slog.String("admin", "http://"+adminListener.Addr().String()))
		if observer, err = newObserver(metrics); err != nil {
			return err
		}
	}

	b, guard, err := f.open(cmd, observer)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.Close()) }()
	handler, err := svc.handler(guard, metrics)
	if err != nil {
		return err
	}

	ctx, log := cmd.Context(), newLogger(cmd)
	var lookUps proxy.LookUps
	if svc.lookUps != nil && !f.shadow {
		lookUps = svc.lookUps()
	}
	defer surviveBrokenPipes()()
	requests, endRequests := context.WithCancelCause(context.WithoutCancel(ctx))
	defer endRequests(http.ErrServerClosed)
	server, failed := newServer(handler, log), make(chan error, 2)
	server.BaseContext = func(net.Listener) context.Context { return requests }
	cutUploadsAfter(requests, server)
	defer server.Close()
	go func() { failed <- server.Serve(listener) }()

	var draining atomic.Bool
	if adminListener != nil {
		admin := newServer(adminHandler(b, metrics, &draining, log), log)
		admin.ReadTimeout, admin.WriteTimeout = adminTimeout, adminTimeout
		defer admin.Close()
		go func() { failed <- admin.Serve(adminListener) }()
	}
	if b.SplitsJournal() {
		log.LogAttrs(ctx, slog.LevelInfo, "the journal is a file, and lacks the attempts of other proxies on this store: "+
			"if there are several, give them all one --journal postgres://…")
	}
	about = append(append(about, svc.about...), slog.String("store", b.StoreName), slog.String("journal", b.JournalName), slog.String("sealing", b.Sealing()))
	log.LogAttrs(ctx, slog.LevelInfo, "listening", about...)
	stopWatching := f.startWatching(cmd, b, guard, lookUps)

	select {
	case <-ctx.Done():
	case err = <-failed:
	}
	draining.Store(true)
	log.LogAttrs(ctx, slog.LevelInfo, "draining")
	stopWatching()
	// This ends streams and uploads. A guarded attempt does not heed its request's context.
	defer time.AfterFunc(f.grace, func() { endRequests(http.ErrServerClosed) }).Stop()
	return errors.Join(err, drain(ctx, server, guard, max(f.cfg.Timeout, svc.timeout, f.grace)))
}

// cutUploadsAfter stops reading from clients when ctx ends, as the read of a body heeds
// no context. Responses still go out.
func cutUploadsAfter(ctx context.Context, server *http.Server) {
	var stops sync.Map
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		switch state { //nolint:exhaustive // the others lie between these
		case http.StateNew:
			stops.Store(conn, context.AfterFunc(ctx, func() { _ = conn.(*net.TCPConn).CloseRead() }))
		case http.StateClosed, http.StateHijacked:
			if stop, ok := stops.LoadAndDelete(conn); ok {
				stop.(func() bool)()
			}
		}
	}
}

// surviveBrokenPipes keeps a write to standard output or error, whose reader has
// gone, from ending the process in the middle of an attempt.
func surviveBrokenPipes() (stop func()) {
	brokenPipe := make(chan os.Signal, 1)
	signal.Notify(brokenPipe, syscall.SIGPIPE)
	return func() { signal.Stop(brokenPipe) }
}

func drain(ctx context.Context, server *http.Server, guard *idempotency.Guard, timeout time.Duration) error {
	serverCtx, cancel := drainContext(ctx, timeout)
	defer cancel()
	err := server.Shutdown(serverCtx)
	if err != nil {
		err = errors.Join(errors.New("some connections were still busy at the end of the drain"), server.Close())
	}
	// A client that used up the server's time must not cost the guard its pending saves.
	guardCtx, cancel := drainContext(ctx, timeout)
	defer cancel()
	return errors.Join(err, guard.Shutdown(guardCtx))
}

func newServer(handler http.Handler, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: readHeaderTimeout,
		IdleTimeout:       clientIdleTimeout,
		ErrorLog:          slog.NewLogLogger(log.Handler(), slog.LevelWarn),
	}
}

func newObserver(metrics *prometheus.Registry) (idempotency.Observer, error) {
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(metrics),
		otelprometheus.WithoutScopeInfo(), otelprometheus.WithoutTargetInfo())
	if err != nil {
		return nil, err
	}
	return idemotel.New(idemotel.Config{MeterProvider: metric.NewMeterProvider(metric.WithReader(exporter))})
}

func adminHandler(b *backend.Backend, metrics *prometheus.Registry, draining *atomic.Bool, log *slog.Logger) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), readyTimeout)
		defer cancel()
		if draining.Load() {
			http.Error(w, "draining", http.StatusServiceUnavailable)
			return
		}
		if err := b.Ready(ctx); err != nil {
			log.Warn("not ready", "error", err)
			http.Error(w, "the store or the journal takes no writes", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return mux
}
