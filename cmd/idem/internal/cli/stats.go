package cli

import (
	"maps"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

func statsCommand() *cobra.Command {
	var flags reportFlags
	var period periodFlags
	cmd := &cobra.Command{
		Use:   "stats",
		Short: "Count attempts, and unknown outcomes per thousand writes",
		Long: `Count the journal's attempts by verdict. A write is a run of the work, with its steps and
the attempts that resumed it. A run that was lost or ended unknown counts once, however often
it was retried and even if it is settled now.`,
		Example: `  idem stats --since 7d
  idem stats --since 2026-01-01 --until 2026-02-01 --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			p, err := period.parse()
			if err != nil {
				return err
			}
			src := flags.sources(cmd)
			defer src.Close()
			stats, err := src.Stats(cmd.Context(), p)
			switch {
			case err != nil:
				return err
			case flags.json:
				return printJSON(cmd, stats)
			}
			return printStats(newPage(cmd), stats.Stats)
		},
	}
	flags.register(cmd)
	period.register(cmd, "count attempts")
	return cmd
}

func printStats(p *page, s history.Stats) error {
	p.linef("%s", countsText(s.Counts))
	if len(s.Verdicts) > 0 {
		p.linef("")
		p.row("VERDICT", "COUNT")
	}
	for _, verdict := range slices.Sorted(maps.Keys(s.Verdicts)) {
		p.row(string(verdict), strconv.Itoa(s.Verdicts[verdict]))
	}
	if s.Runs > 0 {
		p.linef("")
		p.linef("%s in %s: %.3f per thousand, %d unresolved",
			counted(s.Unknown, "unknown outcome"), counted(s.Runs, "write"), s.UnknownPerThousand, s.Unresolved)
	}
	return p.close()
}
