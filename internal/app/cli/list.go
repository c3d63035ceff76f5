package cli

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/app/history"
)

const (
	maxListed = 100_000

	// stateFailed is what list calls a done record whose result is a failure.
	stateFailed idempotency.State = "failed"

	// clockSlack allows for the clocks of the hosts that wrote a record and an entry.
	clockSlack = time.Hour
)

func listCommand() *cobra.Command {
	var flags reportFlags
	var states []string
	var exitCode bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the records that are not done, or saved failures",
		Long: `List the records that are not done, oldest first, with their fields from the journal.
--state failed lists the saved failures, which retries get until they expire or are resolved.
To see others that are done, use "idem find" or "idem show".

With --exit-code the status is 1 if a record needs someone: it is unknown or unreadable, or is
interrupted and no retry has come for it. With --state too, any record that is listed counts.`,
		Example: `  idem list --state unknown
  idem list --state failed
  idem list --exit-code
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
				err = printJSON(cmd, struct {
					Records []recordView `json:"records"`
				}{records})
			default:
				err = printRecords(newPage(cmd), records)
			}
			if err == nil && exitCode && slices.ContainsFunc(records, func(r recordView) bool { return len(states) > 0 || r.needsSomeone() }) {
				return errFinding
			}
			return err
		},
	}
	flags.register(cmd)
	cmd.Flags().StringSliceVar(&states, "state", nil, "only those in this `STATE`: unknown, interrupted, running, abandoned, unreadable or failed")
	cmd.Flags().BoolVar(&exitCode, "exit-code", false, "exit with status 1 if a record needs someone, or is in a --state")
	return cmd
}

// needsSomeone is true of what the watcher calls [idempotency.Unsettled].
func (v *recordView) needsSomeone() bool {
	return v.State == idempotency.StateUnknown || v.State == idempotency.StateUnreadable ||
		v.State == idempotency.StateInterrupted && v.SettlesIn == 0
}

// listings returns the records in these states: from the store those that are not
// done, and by way of the journal the saved failures.
func listings(src *sources, states []idempotency.State) (lists []iter.Seq2[idempotency.RecordInfo, error], err error) {
	var unfinished []idempotency.State
	for _, state := range states {
		switch state {
		case idempotency.StateUnknown, idempotency.StateInterrupted, idempotency.StateRunning, idempotency.StateAbandoned, idempotency.StateUnreadable:
			unfinished = append(unfinished, state)
		case stateFailed:
		default:
			return nil, fmt.Errorf("cannot list state %q: want unknown, interrupted, running, abandoned, unreadable or failed", state)
		}
	}
	g, err := src.store()
	if err != nil {
		return nil, err
	}
	if len(states) == 0 || len(unfinished) > 0 {
		lists = append(lists, g.List(src.cmd.Context(), unfinished...))
	}
	if slices.Contains(states, stateFailed) {
		journal, err := src.journal()
		if err != nil {
			return nil, fmt.Errorf("--state failed: %w", err)
		}
		lists = append(lists, history.SavedFailures(src.cmd.Context(), journal, g.Lookup))
	}
	return lists, nil
}

func listRecords(src *sources, states []idempotency.State) ([]recordView, error) {
	lists, err := listings(src, states)
	if err != nil {
		return nil, err
	}
	records := []recordView{}
collect:
	for _, list := range lists {
		for info, err := range list {
			if err != nil {
				return nil, err
			}
			if len(records) == maxListed {
				warnf(src.cmd, "there are more records than these %d", maxListed)
				break collect
			}
			if info.State == idempotency.StateDone {
				info.State = stateFailed
			}
			records = append(records, viewRecord(info))
		}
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
	// A record that an operator has reopened is newer than any of its runs.
	var since time.Time
	reopened := slices.ContainsFunc(records, func(r recordView) bool { return r.State == idempotency.StateInterrupted })
	if oldest := records[0].Time; !oldest.IsZero() && !reopened {
		since = oldest.Add(-clockSlack)
	}
	ids := viewAll(records, func(r recordView) idempotency.ID { return r.ID })
	trail, err := history.Follow(src.cmd.Context(), journal, ids, since)
	attempts := map[idempotency.ID][]history.Attempt{}
	for _, a := range trail.Attempts {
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
	p.row("ID", "STATE", "SINCE", "MAY STILL LAND", "OPERATION", "FIELDS")
	for _, r := range records {
		lands := "-"
		if r.SettlesIn > 0 {
			lands = "for " + waitText(r.SettlesIn)
		}
		state := string(r.State)
		if r.State == stateFailed {
			state += " " + statusText(r.Status)
		}
		p.row(r.ID.String(), state, timeText(r.Time), lands, operationText(cmp.Or(r.Operation, "-"), r.Step, r.StepOf), fieldsText(r.Fields))
	}
	return p.close()
}
