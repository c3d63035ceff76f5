package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/cmd/idem/internal/toollist"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/tool"
)

// maxStarterName keeps a tool's name, quoted, within what YAML allows of a key.
const maxStarterName = 128

type toolsFlags struct {
	file     configFlag
	repeats  repeatsFlag
	upstream string
	headers  []string
	timeout  time.Duration
	asJSON   bool
}

type toolsReport struct {
	Tools    []listedTool `json:"tools"`
	Unlisted []string     `json:"unlisted"`
	Config   string       `json:"config,omitempty"`
}

type listedTool struct {
	toolPlan
	Hints        []string `json:"hints"`
	ConfiguredAs string   `json:"configured_as,omitempty"`
}

func toolsCommand() *cobra.Command {
	var f toolsFlags
	cmd := &cobra.Command{
		Use:   "tools (-- COMMAND [ARG…] | --upstream URL)",
		Short: "List an MCP server's tools, and what idem mcp would do with each",
		Long: `List an MCP server's tools, and what idem mcp would do with each.

No tool is called, and no store is opened. The output is a config to start from.
With --config it shows that file's effect, and exits 1 if the file names a tool
that the server does not list.`,
		Example: `  idem tools -- npx my-mail-server > idem.yaml
  idem tools --config idem.yaml --upstream https://mail.example/mcp`,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false) // what follows the command is the server's
	flags.StringVar(&f.upstream, "upstream", "", "the `URL` of a Streamable HTTP server")
	fromEnvironment(flags, "upstream")
	flags.StringArrayVarP(&f.headers, "header", "H", nil, "a header for the upstream, as `'NAME: VALUE'`")
	flags.DurationVar(&f.timeout, "timeout", time.Minute, "how long the server may take to start and to list its tools")
	flags.BoolVar(&f.asJSON, "json", false, "print JSON")
	f.repeats.register(cmd)
	f.file.register(cmd)
	return cmd
}

func (f *toolsFlags) run(cmd *cobra.Command, args []string) error {
	switch {
	case (len(args) == 0) == (f.upstream == ""):
		return errNoServer
	case len(args) > 0 && len(f.headers) > 0:
		return errors.New("--header needs --upstream: a stdio server takes no headers")
	}
	cfg, err := f.file.load()
	if err != nil {
		return err
	}
	f.repeats.override(&cfg.MCP)
	for _, w := range cfg.Warnings {
		warnf(cmd, "%s:%d: %s", w.File, w.Line, w.Message)
	}
	ctx, cancel := context.WithTimeout(cmd.Context(), f.timeout)
	defer cancel()
	tools, err := f.list(ctx, cmd, args)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("the server did not list its tools within %v; --timeout gives it longer", f.timeout)
	} else if err != nil {
		return fmt.Errorf("listing the server's tools: %w", err)
	}

	report := newToolsReport(&cfg.MCP, tools)
	if f.file.path == "" {
		report.Config = starterConfig(report.Tools)
	}
	for _, name := range report.Unlisted {
		warnf(cmd, "the config names %q, but the server lists no such tool", name)
	}
	if f.asJSON {
		err = printJSON(cmd, report)
	} else {
		err = report.print(newPage(cmd))
	}
	if err == nil && len(report.Unlisted) > 0 {
		return errFinding
	}
	return err
}

func (f *toolsFlags) list(ctx context.Context, cmd *cobra.Command, args []string) ([]toollist.Tool, error) {
	if len(args) > 0 {
		return toollist.OverStdio(ctx, func() *exec.Cmd { return serverCommand(cmd, args) })
	}
	up, err := proxy.ParseUpstream(f.upstream)
	if err != nil {
		return nil, fmt.Errorf("--upstream: %w", err)
	}
	sample, err := sampleRequest(http.MethodPost, "/", f.headers)
	if err != nil {
		return nil, err
	}
	sample.Header.Del("Content-Type")
	return toollist.OverHTTP(ctx, up.String(), up.EndpointTransport(sample.Header))
}

func newToolsReport(cfg *idemmcp.Config, tools []toollist.Tool) toolsReport {
	r := toolsReport{Tools: []listedTool{}, Unlisted: []string{}}
	for _, t := range tools {
		row := listedTool{Hints: t.Hints()}
		var settings idemmcp.Tool
		if name, ok := tool.BestName(maps.Keys(cfg.Tools), t.Name); ok {
			row.ConfiguredAs, settings = name, cfg.Tools[name]
		}
		row.toolPlan = planTool(cfg, settings, t)
		r.Tools = append(r.Tools, row)
	}
	for name, settings := range cfg.Tools {
		if !slices.ContainsFunc(tools, func(t toollist.Tool) bool { return tool.MatchName(name, t.Name) }) {
			r.Unlisted = append(r.Unlisted, name)
		}
		if l := settings.Reconcile; l != nil && !slices.ContainsFunc(tools, func(t toollist.Tool) bool { return t.Name == l.Tool }) {
			r.Unlisted = append(r.Unlisted, l.Tool)
		}
	}
	slices.Sort(r.Unlisted)
	r.Unlisted = slices.Compact(r.Unlisted)
	return r
}

// print writes the table as comments, so that the whole output loads as a config.
func (r toolsReport) print(p *page) error {
	p.row("# TOOL", "HINTS", "WHAT IDEM MCP DOES")
	for _, t := range r.Tools {
		does := t.String()
		if t.ConfiguredAs != "" && t.ConfiguredAs != t.Name {
			does += " (as " + t.ConfiguredAs + ")"
		}
		p.row("# "+t.Name, cmp.Or(strings.Join(t.Hints, ", "), "-"), does)
	}
	for line := range strings.Lines(r.Config) {
		p.linef("%s", strings.TrimSuffix(line, "\n"))
	}
	return p.close()
}

// starterConfig changes nothing until it is edited: only its user knows what is safe to run twice.
func starterConfig(tools []listedTool) string {
	var lines strings.Builder
	seen := map[string]bool{"": true}
	for _, t := range tools {
		if t.Guarded && !seen[t.Name] && len(t.Name) <= maxStarterName && !strings.Contains(t.Name, "*") {
			seen[t.Name] = true
			fmt.Fprintf(&lines, "  %s: {}\n", strconv.QuoteToASCII(t.Name))
		}
	}
	if lines.Len() == 0 {
		return ""
	}
	return `
# Fill in each tool's settings:
#   it sends or pays             {intent: {fields: [the arguments that make it one action]}}
#   a file, a browser, a shell   {repeats: run}
#   it only reads                {guard: never}
tools:
` + lines.String()
}
