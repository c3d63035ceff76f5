package cli

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/internal/settings"
)

// configFlag names the config file.
type configFlag struct{ path string }

func (f *configFlag) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.path, "config", "", "the YAML `FILE` that says what to guard, and how")
	fromEnvironment(cmd.Flags(), "config")
}

// load returns the zero Config if no file is named.
func (f *configFlag) load() (*config.Config, error) {
	if f.path == "" {
		return new(config.Config), nil
	}
	return config.Load(f.path)
}

func logWarnings(cmd *cobra.Command, cfg *config.Config) {
	log := newLogger(cmd)
	for _, w := range cfg.Warnings {
		log.LogAttrs(cmd.Context(), slog.LevelWarn, "the config may not do what was meant",
			slog.String("file", w.File), slog.Int("line", w.Line), slog.String("warning", w.Message))
	}
}

// noArguments does not quote a stray argument, which may be a URL with a password.
func noArguments(cmd *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%s takes only flags; see %[1]s --help", cmd.CommandPath())
	}
	return nil
}

func proxyCommand() *cobra.Command {
	var (
		server         serverFlags
		file           configFlag
		upstream, name string
		newConnections bool
	)
	cmd := &cobra.Command{
		Use:   "proxy --upstream URL",
		Short: "Guard the writes to an HTTP backend",
		Long: `Guard the writes to an HTTP backend.

A POST or PATCH with an Idempotency-Key goes upstream once, and its retries get
the same response. With --config, so do writes whose callers send no key. All
else passes through.`,
		Example: `  idem proxy --upstream http://127.0.0.1:9000
  idem proxy --upstream http://127.0.0.1:9000 --config idem.yaml --store redis://127.0.0.1:6379 --admin 127.0.0.1:9090`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if upstream == "" {
				return errors.New("name the backend, as in --upstream http://127.0.0.1:9000")
			}
			up, err := proxy.ParseUpstream(upstream)
			if err != nil {
				return fmt.Errorf("--upstream: %w", err)
			}
			if name == "" && cmd.Flags().Changed("name") {
				// As from a variable that is not set. Going on would change every key.
				return errors.New("--name is empty: give a name, or leave the flag out")
			}
			cfg, err := file.load()
			if err != nil {
				return err
			}
			cfg.ProxyName, up.NewConnections = name, newConnections
			if server.shadow {
				cfg.ShadowAll()
			}
			var shadowed []string
			for _, r := range cfg.Routes {
				server.labels = server.labels || len(r.Labels) > 0
				if r.Shadow {
					shadowed = append(shadowed, r.Match)
				}
			}
			if err := server.announceShadow(cmd, shadowed); err != nil {
				return err
			}
			opts := proxy.Options{Upstream: up, Config: cfg, Logger: newLogger(cmd), Getenv: os.Getenv}
			if err := server.checkRoutes(file.path, cfg.Routes); err != nil {
				return err
			}
			logWarnings(cmd, cfg)
			return server.serve(cmd, proxyService(opts))
		},
	}
	cmd.Flags().StringVar(&upstream, "upstream", "", "the backend's `URL`")
	fromEnvironment(cmd.Flags(), "upstream")
	// Not from the environment, where a stray variable would change every key.
	cmd.Flags().StringVar(&name, "name", "", "the `NAME` that keeps this API's keys apart from others' in one store; a new name runs old keys again")
	registerNewConnections(cmd, &newConnections)
	file.register(cmd)
	server.register(cmd, "127.0.0.1:8080")
	return cmd
}

// checkRoutes reports what a config needs, and the flags or the environment lack.
func (f *serverFlags) checkRoutes(file string, routes []config.Route) error {
	var errs []error
	for _, r := range routes {
		if err := r.CheckResume(cmp.Or(f.cfg.Timeout, settings.Timeout), cmp.Or(f.cfg.Lease, settings.Lease)); err != nil {
			errs = append(errs, fmt.Errorf("%s:%d: resume %w", file, r.Line, err))
		}
		if !r.LooksUpInBackground() {
			continue
		}
		_, err := r.Reconcile.Headers(os.Getenv)
		if f.Journal == "off" {
			err = errors.New("background takes its fields from the journal, but --journal is off")
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s:%d: reconcile: %w", file, r.Line, err))
		}
	}
	return errors.Join(errs...)
}

func registerNewConnections(cmd *cobra.Command, to *bool) {
	cmd.Flags().BoolVar(to, "new-connections", false, "give each guarded write a new connection to the upstream, so that none meets one that is closing")
	fromEnvironment(cmd.Flags(), "new-connections")
}

func proxyService(opts proxy.Options) service {
	svc := service{about: []slog.Attr{slog.String("upstream", opts.Upstream.String()), slog.Int("routes", len(opts.Config.Routes))}}
	for _, r := range opts.Config.Routes {
		svc.timeout = max(svc.timeout, r.Timeout)
	}
	name := opts.Config.ProxyName
	if name != "" {
		svc.about = append(svc.about, slog.String("name", name))
	}
	var p *proxy.Proxy
	svc.lookUps = func() proxy.LookUps { return p.BackgroundLookUps() }
	svc.handler = func(g *idempotency.Guard, metrics prometheus.Registerer) (http.Handler, error) {
		p = proxy.New(g, opts)
		return p, metrics.Register(prometheus.NewCounterFunc(prometheus.CounterOpts{
			Name: "idempotency_unguarded_writes_total",
			Help: "Writes that went upstream with neither a key nor an intent.",
		}, func() float64 { return float64(p.UnguardedWrites()) }))
	}
	return svc
}
