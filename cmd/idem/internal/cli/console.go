package cli

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/console"
)

const (
	consoleTokenVariable = "IDEM_CONSOLE_TOKEN"
	minConsoleTokenBytes = 20
	consoleWriteTimeout  = 3 * time.Minute
)

type consoleFlags struct {
	storeFlags
	cfg    console.Config
	listen string
}

func consoleCommand() *cobra.Command {
	var f consoleFlags
	cmd := &cobra.Command{
		Use:   "console",
		Short: `Serve a web page that answers "was it done twice?" and settles unknown outcomes`,
		Long: `Serve the answers of list, find, show, resolve and report as a web page.

On loopback it prints a link with a random token. On any other address it needs a token
in $` + consoleTokenVariable + `, or --user-header behind a sign-in proxy. It has no TLS of its own.`,
		Example: `  idem console
  idem console --store redis://127.0.0.1:6379 --journal file:journal.jsonl --read-only
  idem console --user-header X-Forwarded-Email --host idem.example.com`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.serve(cmd) },
	}
	f.register(cmd)
	f.registerSeal(cmd)
	flags := cmd.Flags()
	// Not from the environment, where IDEM_LISTEN is the proxy's.
	flags.StringVar(&f.listen, "listen", "127.0.0.1:8070", "the `ADDRESS` to serve on")
	flags.StringSliceVar(&f.cfg.Hosts, "host", nil, "a `NAME` by which browsers reach it, besides localhost and its address (repeatable)")
	flags.StringVar(&f.cfg.UserHeader, "user-header", "", "trust this `HEADER` to name the user; only a sign-in proxy that sets it may reach the console")
	flags.BoolVar(&f.cfg.ReadOnly, "read-only", false, "settle nothing")
	return cmd
}

// config also reports whether it made the token up.
func (f *consoleFlags) config(cmd *cobra.Command, address *net.TCPAddr) (cfg console.Config, random bool, err error) {
	cfg = f.cfg
	cfg.Backend, cfg.Token = f.Options, strings.TrimSpace(os.Getenv(consoleTokenVariable))
	cfg.Backend.Logger = newLogger(cmd)
	for _, host := range cfg.Hosts {
		if host == "" || strings.ContainsAny(host, ":/* ") && net.ParseIP(host) == nil {
			return cfg, false, fmt.Errorf("--host %q: want a name alone, such as idem.example.com", host)
		}
	}
	if host, _, _ := net.SplitHostPort(f.listen); host != "" {
		cfg.Hosts = append(cfg.Hosts, host)
	}
	switch {
	case cmd.Flags().Changed("user-header") && (strings.Contains(cfg.UserHeader, ":") || !headerFlag.MatchString(cfg.UserHeader+":")):
		err = fmt.Errorf("--user-header %q: want a header's name, such as X-Forwarded-Email", cfg.UserHeader)
	case cfg.Token != "" && len(cfg.Token) < minConsoleTokenBytes:
		err = fmt.Errorf("%s is too short: want %d characters or more, as from openssl rand -hex 16", consoleTokenVariable, minConsoleTokenBytes)
	case cfg.Token != "" || cfg.UserHeader != "":
	case !address.IP.IsLoopback():
		err = fmt.Errorf("--listen %s is not loopback: set %s, or give --user-header behind a sign-in proxy", f.listen, consoleTokenVariable)
	default:
		cfg.Token, cfg.User, random = rand.Text(), systemUser(), true
	}
	return cfg, random, err
}

func (f *consoleFlags) serve(cmd *cobra.Command) error {
	address, err := net.ResolveTCPAddr("tcp", f.listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	cfg, random, err := f.config(cmd, address)
	if err != nil {
		return err
	}
	ctx, log := cmd.Context(), cfg.Backend.Logger
	pages, err := console.New(ctx, cfg)
	if err != nil {
		return err
	}
	defer pages.Close()
	listener, err := net.ListenTCP("tcp", address)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	defer surviveBrokenPipes()()
	server, failed := newServer(pages, log), make(chan error, 1)
	server.ReadTimeout, server.WriteTimeout = adminTimeout, consoleWriteTimeout
	server.BaseContext = func(net.Listener) context.Context { return ctx }
	defer server.Close()
	go func() { failed <- server.Serve(listener) }()

	link := url.URL{Scheme: "http", Host: listener.Addr().String()}
	if random {
		fmt.Fprintf(cmd.OutOrStdout(), "Open %s/?token=%s\n", &link, cfg.Token)
	}
	if cfg.Token == "" {
		log.LogAttrs(ctx, slog.LevelWarn, "whoever can reach this address can pass for any user: let only the sign-in proxy reach it")
	}
	log.LogAttrs(ctx, slog.LevelInfo, "listening", slog.String("url", link.String()), slog.Bool("read_only", cfg.ReadOnly))
	select {
	case <-ctx.Done():
	case err = <-failed:
	}
	drainCtx, cancel := drainContext(ctx, consoleWriteTimeout)
	defer cancel()
	return errors.Join(err, server.Shutdown(drainCtx))
}
