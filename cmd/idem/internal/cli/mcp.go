package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/child"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/idemmcp"
)

var errNoServer = errors.New("give either --upstream URL or, after --, the command of a stdio server")

// A repeatsFlag takes the place of the config's mcp.repeats. It is not read from
// the environment, where a stray variable would let calls run twice.
type repeatsFlag idemmcp.Repeats

func (f *repeatsFlag) register(cmd *cobra.Command) {
	cmd.Flags().Var(f, "repeats", "what becomes of the same call again, once the first was answered: auto (the default), replay, ask or run")
}

func (f *repeatsFlag) String() string { return string(*f) }
func (f *repeatsFlag) Type() string   { return "MODE" }

func (f *repeatsFlag) Set(s string) error {
	if !slices.Contains([]string{"auto", "replay", "ask", "run"}, s) {
		return errors.New("want auto, replay, ask or run")
	}
	*f = repeatsFlag(s)
	return nil
}

func (f *repeatsFlag) override(cfg *idemmcp.Config) {
	cfg.Repeats = cmp.Or(idemmcp.Repeats(*f), cfg.Repeats)
}

type mcpFlags struct {
	serverFlags
	file           configFlag
	repeats        repeatsFlag
	name, upstream string
	newConnections bool
}

func mcpCommand() *cobra.Command {
	var f mcpFlags
	cmd := &cobra.Command{
		Use:   "mcp (--name NAME -- COMMAND [ARG…] | --upstream URL)",
		Short: "Make a repeated MCP tool call run once",
		Long: `Make a repeated MCP tool call run once.

With a command, idem starts that stdio server and stands in for it. Its store is
then "mcp" by default: a SQLite file in the user's state directory. With
--upstream, it serves Streamable HTTP in front of a remote server.`,
		Example: `  idem mcp --name mail -- npx my-mail-server
  idem mcp --upstream https://mail.example/mcp --listen 127.0.0.1:8080`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if (len(args) == 0) == (f.upstream == "") {
				return errNoServer
			}
			cfg, err := f.file.load()
			if err != nil {
				return err
			}
			cfg.MCP.Name, cfg.MCP.Logger = f.name, newLogger(cmd)
			f.repeats.override(&cfg.MCP)
			logWarnings(cmd, cfg)
			cfg.MCP.Shadow = f.shadow
			for _, t := range cfg.MCP.Tools {
				f.labels = f.labels || len(t.Labels) > 0
			}
			shadowed := slices.DeleteFunc(slices.Sorted(maps.Keys(cfg.MCP.Tools)), func(name string) bool { return !cfg.MCP.Tools[name].Shadow })
			if err := f.announceShadow(cmd, shadowed); err != nil {
				return err
			}
			if f.upstream != "" {
				return f.serveHTTP(cmd, cfg)
			}
			return f.serveStdio(cmd, cfg.MCP, args)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows the command is the server's
	flags.StringVar(&f.name, "name", "", "the `NAME` that keeps this server's keys apart from others' (default: the upstream's URL)")
	flags.StringVar(&f.upstream, "upstream", "", "the `URL` of a Streamable HTTP server")
	fromEnvironment(flags, "name", "upstream")
	registerNewConnections(cmd, &f.newConnections)
	f.repeats.register(cmd)
	f.file.register(cmd)
	f.register(cmd, "127.0.0.1:8080")
	return cmd
}

func (f *mcpFlags) serveHTTP(cmd *cobra.Command, cfg *config.Config) error {
	up, err := proxy.ParseUpstream(f.upstream)
	if err != nil {
		return fmt.Errorf("--upstream: %w", err)
	}
	if f.name == "" && (up.HasQuery() || strings.Contains(f.upstream, "@")) {
		return errors.New("give --name: the upstream's user or query may choose the account, but as it may be secret it cannot name it")
	}
	up.NewConnections = f.newConnections
	tools := cfg.MCP
	tools.Name = cmp.Or(tools.Name, up.String())
	if !cfg.Scope.IsZero() {
		tools.Scope, tools.BindCredentials = cfg.Scope.Of, cfg.Scope.BindsCredentials()
	}
	if cfg.Scope.BindsCredentials() {
		tools.Credentials = cfg.Credentials
	}
	return f.serve(cmd, service{
		timeout: longestTimeout(tools),
		about:   []slog.Attr{slog.String("upstream", up.String())},
		handler: func(guard *idempotency.Guard, _ prometheus.Registerer) (http.Handler, error) {
			g, err := idemmcp.New(guard, tools)
			if err != nil {
				return nil, err
			}
			return up.MCPDoor(g.Middleware(up.Endpoint(tools.Logger)), &cfg.CORS, tools.Logger), nil
		},
	})
}

func (f *mcpFlags) serveStdio(cmd *cobra.Command, tools idemmcp.Config, args []string) (err error) {
	if f.name == "" {
		return errors.New("give the server a --name, which keeps its keys apart from other servers'")
	}
	server := serverCommand(cmd, args)
	if server.Err != nil {
		return server.Err
	}
	if err := f.watch.check(); err != nil {
		return err
	}
	if err := f.useStateDir(cmd); err != nil {
		return err
	}
	b, guard, err := f.open(cmd, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.Close()) }()
	g, err := idemmcp.New(guard, tools)
	if err != nil {
		return err
	}

	defer surviveBrokenPipes()()

	process, err := child.Start(server)
	if err != nil {
		return err
	}
	doing := "guarding"
	if tools.Shadow {
		doing = "shadowing"
	}
	tools.Logger.LogAttrs(cmd.Context(), slog.LevelInfo, doing,
		slog.String("name", tools.Name), slog.String("store", b.StoreName), slog.String("journal", b.JournalName), slog.String("sealing", b.Sealing()))
	stopWatching := f.startWatching(cmd, b, guard, nil)
	host := struct {
		io.Reader
		io.Writer
	}{cmd.InOrStdin(), cmd.OutOrStdout()}
	if err = g.Relay(cmd.Context(), host, process); err != nil {
		err = errors.Join(err, process.Wait())
	}
	stopWatching()

	ctx, cancel := drainContext(cmd.Context(), max(f.cfg.Timeout, longestTimeout(tools)))
	defer cancel()
	return errors.Join(err, guard.Shutdown(ctx))
}

func serverCommand(cmd *cobra.Command, args []string) *exec.Cmd {
	server := exec.Command(args[0], args[1:]...)
	server.Stderr = cmd.ErrOrStderr()
	server.Env = environWithoutSecrets()
	return server
}

func longestTimeout(cfg idemmcp.Config) (longest time.Duration) {
	for _, t := range cfg.Tools {
		longest = max(longest, t.Timeout)
	}
	return longest
}
