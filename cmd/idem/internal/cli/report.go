package cli

import (
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/report"
)

func reportCommand() *cobra.Command {
	var (
		flags   reportFlags
		period  periodFlags
		suggest bool
	)
	cmd := &cobra.Command{
		Use:   "report",
		Short: "Count the duplicates that shadow mode saw, and suggest a config",
		Long:  "Say what a guard would have done with the writes that --shadow let pass, for each route and tool.\n\n" + strings.Join(reportLegend(), "\n"),
		Example: `  idem report --since 7d
  idem report --suggest > idem.yaml`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			p, err := period.parse()
			if err != nil {
				return err
			}
			src := flags.sources(cmd)
			defer src.Close()
			r, err := src.Report(cmd.Context(), p)
			if err != nil {
				return err
			}
			if r.Truncated {
				warnf(cmd, "the period has too many writes, so those after %s were not read; use --since", timeText(r.Last))
			}
			if caveat := r.Caveat(); caveat != "" {
				warnf(cmd, "%s", caveat)
			}
			switch {
			case flags.json:
				return printJSON(cmd, r)
			case suggest:
				_, err := io.WriteString(cmd.OutOrStdout(), r.Config())
				return err
			}
			return printShadowReport(newPage(cmd), r)
		},
	}
	flags.register(cmd)
	period.register(cmd, "read writes")
	cmd.Flags().BoolVar(&suggest, "suggest", false, "print a config, with its evidence in comments")
	cmd.MarkFlagsMutuallyExclusive("json", "suggest")
	return cmd
}

func printShadowReport(p *page, r report.Report) error {
	if r.Total.Writes == 0 {
		p.linef("The journal has no shadowed writes in this period.")
		p.linef("%s", report.HowToStart)
		return p.close()
	}
	p.linef("%s, %s to %s", counted(r.Total.Writes, "write"), timeText(r.First), timeText(r.Last))
	p.linef("")
	head := []string{"ROUTE OR TOOL"}
	for _, column := range report.Columns {
		head = append(head, strings.ToUpper(column.Name))
	}
	p.row(head...)
	row := func(name string, c report.Counts) {
		cells := []string{name}
		for _, cell := range c.Cells() {
			cells = append(cells, strconv.Itoa(cell.N))
		}
		p.row(cells...)
	}
	for _, op := range r.Operations {
		row(op.Name, op.Counts)
	}
	if len(r.Operations) > 1 {
		row("total", r.Total)
	}
	for _, op := range r.Operations {
		for i, note := range op.Notes() {
			if i == 0 {
				p.linef("")
				p.linef("%s", op.Name)
			}
			p.linef("  %s", note)
		}
	}
	p.linef("")
	for _, line := range reportLegend() {
		p.linef("%s", line)
	}
	p.linef("")
	p.linef("For a config, add --suggest.")
	return p.close()
}

func reportLegend() (lines []string) {
	for _, column := range report.Columns {
		lines = append(lines, fmt.Sprintf("%-12s%s", strings.ToUpper(column.Name), column.Meaning))
	}
	return lines
}
