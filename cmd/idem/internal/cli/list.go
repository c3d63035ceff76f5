package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

func listCommand() *cobra.Command {
	var flags reportFlags
	var states []string
	var operation string
	var period periodFlags
	var exitCode, ids bool
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List the records that are not done, or saved failures",
		Long: `List the records that are not done, oldest first, with their fields from the journal.
A call with steps has one row, which names the step that it waits for.
--state failed lists the saved failures, which retries get until they expire or are resolved.
To see others that are done, use "idem find" or "idem show".

With --exit-code the status is 1 if a record needs someone: it is unknown or unreadable, or is
interrupted and no retry has come for it. With --state too, any record that is listed counts.`,
		Example: `  idem list --state unknown
  idem list --state failed
  idem list --operation 'POST /payments' --since 2h --ids
  idem list --exit-code
  idem list --store redis://127.0.0.1:6379 --journal file:journal.jsonl --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			filter := operator.Filter{Operation: operation, States: operator.ViewAll(states, func(s string) idempotency.State { return idempotency.State(s) })}
			var err error
			if filter.Period, err = period.parse(); err != nil {
				return err
			}
			if ids && flags.json {
				return errors.New("give either --ids or --json")
			}
			src := flags.sources(cmd)
			defer src.Close()
			list, err := src.List(cmd.Context(), filter)
			switch {
			case err != nil:
				return err
			case flags.json:
				err = printJSON(cmd, list)
			case ids:
				err = printTargets(newPage(cmd), list.Records)
			default:
				err = printRecords(newPage(cmd), list.Records, backend.Redact(flags.Store))
			}
			if err == nil && exitCode && slices.ContainsFunc(list.Records, func(r operator.Record) bool { return len(states) > 0 || r.NeedsSomeone() }) {
				return errFinding
			}
			return err
		},
	}
	flags.register(cmd)
	cmd.Flags().StringSliceVar(&states, "state", nil, "only those in this `STATE`: unknown, interrupted, running, abandoned, unreadable or failed")
	cmd.Flags().StringVar(&operation, "operation", "", "only those of this `OPERATION`; a * at its end stands for any text")
	period.register(cmd, "only those")
	cmd.Flags().BoolVar(&ids, "ids", false, `print only what needs a decision, as lines of ID:ATTEMPT for "idem resolve -"`)
	cmd.Flags().BoolVar(&exitCode, "exit-code", false, "exit with status 1 if a record needs someone, or is in a --state")
	return cmd
}

func printTargets(p *page, records []operator.Record) error {
	for _, r := range operator.Targets(records) {
		p.linef("%s", r.Target())
	}
	return p.close()
}

// briefLength has room for a UUID.
const briefLength = 40

func brief(text string) string {
	if runes := []rune(text); len(runes) > briefLength {
		return string(runes[:briefLength-1]) + "…"
	}
	return cmp.Or(text, "-")
}

func waitText(r operator.Record) string {
	switch r.WaitsFor {
	case operator.WaitsForStep:
		return fmt.Sprintf("a decision on step %d, %s (%s)", r.LostStep.Step, r.LostStep.Operation, r.LostStep.ID)
	case operator.WaitsForAttempt:
		return "its end"
	default:
		return "a " + string(r.WaitsFor)
	}
}

// fieldsText has the record's fields, or else a tool's arguments.
func fieldsText(r operator.Record) string {
	if i := slices.IndexFunc(r.Identity(), func(d operator.Detail) bool { return d.Name == "Arguments" }); i >= 0 {
		return r.Identity()[i].Text
	}
	return operator.FieldsText(r.Fields)
}

func printRecords(p *page, records []operator.Record, store string) error {
	if len(records) == 0 {
		// The wrong store looks just as healthy.
		p.linef("No records in the store %s.", store)
		return p.close()
	}
	p.row("ID", "STATE", "SINCE", "MAY STILL LAND", "WAITS FOR", "KEY", "SCOPE", "API", "OPERATION", "FIELDS")
	for _, r := range records {
		lands := "-"
		if r.SettlesIn > 0 {
			lands = "for " + printable.Wait(r.SettlesIn)
		}
		state := string(r.State)
		switch {
		case r.State == operator.StateFailed:
			state += " " + statusText(r.Status)
		case r.Loss != nil:
			state = "loss"
		case r.Mark:
			state += " (record lost)"
		}
		p.row(r.ID.String(), state, timeText(r.Time), lands, waitText(r), brief(r.Work.Key), brief(r.Work.Scope), brief(r.Work.API),
			operationText(cmp.Or(r.Operation, "-"), r.Step, r.StepOf), fieldsText(r))
	}
	if slices.ContainsFunc(records, func(r operator.Record) bool { return r.Loss != nil }) {
		p.linef("")
		p.linef(`A loss is no write. Audit its period, then take it off the list with "idem resolve ID --acknowledge --reason TEXT".`)
	}
	return p.close()
}
