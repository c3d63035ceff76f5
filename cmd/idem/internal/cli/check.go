package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
	"github.com/idempotency/idempotency/cmd/idem/internal/toollist"
)

type checkReport struct {
	File     string           `json:"file"`
	Valid    bool             `json:"valid"`
	Routes   int              `json:"routes"`
	Tools    []toolPlan       `json:"tools,omitempty"`
	Mistakes []config.Mistake `json:"mistakes"`
	Warnings []config.Mistake `json:"warnings"`
}

func checkCommand() *cobra.Command {
	var (
		file   configFlag
		asJSON bool
	)
	cmd := &cobra.Command{
		Use:   "check [FILE]",
		Short: "List every mistake in a config file",
		Long: `List every mistake in a config file, each with its line.

It exits 1 if there are mistakes, and 2 if the file cannot be read. A warning
does not change that. It also says what idem mcp would do with each tool in the
file, if the server gave no hints; idem tools asks the server.`,
		Example: `  idem check idem.yaml
  idem check --config idem.yaml --json`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				file.path = args[0]
			}
			if file.path == "" {
				return errors.New("name the file, as in: idem check idem.yaml")
			}
			report := checkReport{File: file.path, Mistakes: []config.Mistake{}, Warnings: []config.Mistake{}}
			cfg, err := file.load()
			if mistakes, ok := errors.AsType[config.MistakesError](err); ok {
				report.Mistakes = mistakes
			} else if err != nil {
				return err
			} else {
				report.Valid, report.Routes = true, len(cfg.Routes)
				report.Warnings = append(report.Warnings, cfg.Warnings...)
				for _, name := range slices.Sorted(maps.Keys(cfg.MCP.Tools)) {
					report.Tools = append(report.Tools, planTool(&cfg.MCP, cfg.MCP.Tools[name], toollist.Tool{Name: name}))
				}
			}
			if err := report.print(cmd.OutOrStdout(), asJSON); err != nil || report.Valid {
				return err
			}
			return errFinding
		},
	}
	file.register(cmd)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func (r checkReport) print(w io.Writer, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(r)
	}
	var text strings.Builder
	for _, m := range r.Mistakes {
		fmt.Fprintf(&text, "%s:%d: %s\n", printable.String(m.File), m.Line, printable.String(m.Message))
	}
	for _, m := range r.Warnings {
		fmt.Fprintf(&text, "%s:%d: warning: %s\n", printable.String(m.File), m.Line, printable.String(m.Message))
	}
	for _, t := range r.Tools {
		fmt.Fprintf(&text, "tool %s: %s\n", printable.String(t.Name), printable.String(t.String()))
	}
	if r.Valid {
		fmt.Fprintf(&text, "%s is valid; routes: %d\n", printable.String(r.File), r.Routes)
	}
	_, err := io.WriteString(w, text.String())
	return err
}
