package cli

import (
	"cmp"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/history"
)

const (
	maxListed = 100_000

	// clockSlack allows for the clocks of the hosts that wrote a record and an entry.
	clockSlack = time.Hour
)

func listCommand() *cobra.Command {
	var flags reportFlags
	var states []string
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the records that are not done",
		Long: `List the records that are not done, oldest first, with their fields from the journal.
To see those that are done, use "idem find" or "idem show".`,
		Example: `  idem list --state unknown
  idem list --store redis://127.0.0.1:6379 --journal file:journal.jsonl --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			src := flags.sources(cmd)
			defer src.close()
			records, err := listRecords(src, viewAll(states, func(s string) idempotency.State { return idempotency.State(s) }))
			switch {
			case err != nil:
				return err
			case flags.json:
				return printJSON(cmd, struct {
					Records []recordView `json:"records"`
				}{records})
			}
			return printRecords(newPage(cmd), records)
		},
	}
	flags.register(cmd)
	cmd.Flags().StringSliceVar(&states, "state", nil, "only those in this `STATE`: unknown, running, abandoned or unreadable")
	return cmd
}

func listRecords(src *sources, states []idempotency.State) ([]recordView, error) {
	g, err := src.store()
	if err != nil {
		return nil, err
	}
	records := []recordView{}
	for info, err := range g.List(src.cmd.Context(), states...) {
		if err != nil {
			return nil, err
		}
		if len(records) == maxListed {
			warnf(src.cmd, "there are more records than these %d", maxListed)
			break
		}
		records = append(records, viewRecord(info))
	}
	slices.SortFunc(records, func(a, b recordView) int {
		return cmp.Or(a.Time.Compare(b.Time), slices.Compare(a.ID[:], b.ID[:]))
	})
	if len(records) > 0 && src.flags.Journal != "off" {
		if err := addFields(src, records); err != nil {
			warnf(src.cmd, "the records' fields are missing: %v", err)
		}
	}
	return records, nil
}

func addFields(src *sources, records []recordView) error {
	journal, err := src.journal()
	if err != nil {
		return err
	}
	var since time.Time
	if oldest := records[0].Time; !oldest.IsZero() {
		since = oldest.Add(-clockSlack)
	}
	ids := viewAll(records, func(r recordView) idempotency.ID { return r.ID })
	entries, err := history.Entries(src.cmd.Context(), journal, ids, since)
	attempts := map[idempotency.ID][]history.Attempt{}
	for _, a := range history.Fold(entries) {
		attempts[a.ID] = append(attempts[a.ID], a)
	}
	for i := range records {
		records[i].describe(attempts[records[i].ID])
	}
	return err
}

func printRecords(p *page, records []recordView) error {
	if len(records) == 0 {
		p.linef("No records.")
		return p.close()
	}
	p.row("ID", "STATE", "BEGAN", "MAY STILL LAND", "OPERATION", "FIELDS")
	for _, r := range records {
		lands := "-"
		if r.SettlesIn > 0 {
			lands = "for " + waitText(r.SettlesIn)
		}
		p.row(r.ID.String(), string(r.State), timeText(r.Time), lands, cmp.Or(r.Operation, "-"), fieldsText(r.Fields))
	}
	return p.close()
}
