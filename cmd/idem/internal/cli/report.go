package cli

import (
	"io"
	"maps"
	"slices"
	"strconv"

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
		Long: `Say what a guard would have done with the writes that --shadow let pass, for each route and tool.

  REPEATS      have the key and parameters of an earlier write, or no key and equal a recent one
  AFTER LOST   are those repeats that followed a lost answer
  CHANGED      are retries that only look new, because some fields or the key changed
  KEY REUSED   have the key of an earlier write, and other parameters
  REFUSED      would have been turned away for another reason`,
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
	p.row("ROUTE OR TOOL", "WRITES", "REPEATS", "AFTER LOST", "CHANGED", "KEY REUSED", "REFUSED")
	row := func(name string, c report.Counts) {
		cells := []string{name}
		for _, n := range []int{c.Writes, c.Repeats, c.RepeatsAfterLost, c.ChangedRetries, c.KeysReused, c.Refused} {
			cells = append(cells, strconv.Itoa(n))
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
		if op.RepeatsWithoutKey+op.ChangedRetries+op.Refused == 0 {
			continue
		}
		p.linef("")
		p.linef("%s", op.Name)
		if op.RepeatsWithoutKey > 0 {
			p.linef("  %s had no key, which a guard stops only under an intent", counted(op.RepeatsWithoutKey, "repeat"))
		}
		for _, change := range op.Changes {
			p.linef("  %s", change)
		}
		for _, code := range slices.Sorted(maps.Keys(op.Refusals)) {
			p.linef("  %s would have got %s", counted(op.Refusals[code], "request"), code)
		}
	}
	return p.close()
}
