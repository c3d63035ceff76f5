package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

func showCommand() *cobra.Command {
	var flags reportFlags
	var id idempotency.ID
	var key, scope string
	cmd := &cobra.Command{
		Use:   "show ID | --key KEY [--scope SCOPE]",
		Short: "Show a record, and every attempt at it",
		Long: `Show a record's state from the store, and every attempt at it from the journal.
Either is enough: the journal outlasts the record. A resumable call's steps are listed too.

--key finds the record of a caller's key. Give the --scope that the route gave that caller, if
any: '(single caller)' for "scope: single". A key that an intent derived is found by "idem find".`,
		Example: `  idem show 3f2a9c0d5e7b41a68c1d2e3f4a5b6c7d
  idem show --key order-881 --scope acme`,
		Args: func(cmd *cobra.Command, args []string) error {
			switch given := cmd.Flags().Changed; {
			case !given("key") && !given("scope"):
				return oneID(&id)(cmd, args)
			case len(args) > 0:
				return errors.New("give either a record's id, or --key and its --scope")
			case key == "":
				return errors.New("give the caller's key, as in: --key order-881")
			}
			id = idempotency.RecordID(scope, key)
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			src := flags.sources(cmd)
			defer src.Close()
			v, err := src.Show(cmd.Context(), id)
			switch {
			case errors.Is(err, operator.ErrNothingKnown) && key != "":
				return fmt.Errorf(`%w of that key; check --key and --scope, and give the --store and --journal that the server uses; `+
					`under an intent, use "idem find"`, operator.ErrNothingKnown)
			case err != nil:
				return err
			case flags.json:
				return printJSON(cmd, v)
			}
			return printStory(newPage(cmd), v)
		},
	}
	flags.register(cmd)
	cmd.Flags().StringVar(&key, "key", "", "find the record by the caller's `KEY`, without a header's quotes")
	cmd.Flags().StringVar(&scope, "scope", "", "the `SCOPE` that the key is in")
	return cmd
}

func printSteps(p *page, v *operator.Story) {
	if len(v.Steps)+len(v.TracedSteps) == 0 {
		return
	}
	p.row("STEP", "NAME", "RECORD", "STATE")
	for _, s := range v.Steps {
		state := string(s.State)
		if s.Status >= http.StatusBadRequest {
			state = string(operator.StateFailed)
		}
		p.row(strconv.Itoa(s.Step), cmp.Or(s.Operation, "-"), s.ID.String(), state)
	}
	for _, r := range v.TracedSteps {
		p.row(strconv.Itoa(r.Step), r.Operation, r.ID.String(), runText(r))
	}
	p.linef("")
	for _, s := range v.Steps {
		if s.State == idempotency.StateUnknown && v.State != idempotency.StateDone {
			p.linef("%s", lostStepText(s))
			p.linef("")
		}
	}
}

func lostStepText(s operator.Record) string {
	return fmt.Sprintf(`Step %d (%s) may have had its effect. The call cannot pass it until a look-up or "idem resolve %s" settles it.`,
		s.Step, s.Operation, s.ID)
}

func printStory(p *page, v *operator.Story) error {
	p.row("Record", v.ID.String())
	p.row("State", stateText(v))
	if v.Attempt != "" {
		p.row("Attempt", v.Attempt)
	}
	if v.Operation != "" {
		p.row("Operation", operationText(v.Operation, v.Step, v.StepOf))
	}
	if len(v.Fields) > 0 {
		p.row("Fields", operator.FieldsText(v.Fields))
	}
	for _, d := range v.Details() {
		p.row(d.Name, d.Text)
	}
	p.linef("")
	if len(v.Losses) > 0 {
		p.linef("%s", v.Losses.Caveat())
		p.linef("")
	}
	if v.Loss != nil && len(v.Attempts) == 0 {
		p.linef("%s", history.Losses{*v.Loss}.Caveat())
		return p.close()
	}
	printSteps(p, v)
	if v.Counts == nil {
		p.linef("Without a journal, its attempts are not known.")
		return p.close()
	}
	p.linef("%s", countsText(*v.Counts))
	if len(v.Attempts) > 0 {
		p.linef("")
		p.attempts(v.Attempts, "INSTANCE", func(a history.Attempt) string { return a.Instance })
	}
	for i, r := range v.Traced {
		if i == 0 {
			p.linef("")
		}
		p.linef("The attempt of %s %s.", timeText(r.Began), runText(r))
	}
	return p.close()
}

func stateText(v *operator.Story) string {
	switch {
	case v.Loss != nil && v.State == idempotency.StateUnknown:
		return fmt.Sprintf(`loss: audit its period, then take it off the list with "idem resolve %s --acknowledge --reason TEXT"`, v.ID)
	case v.Loss != nil:
		return "loss: an operator has acknowledged it"
	case v.Mark && v.State == idempotency.StateDone:
		return "done: it ran, but the store has lost its result, so retries get response_not_kept"
	case v.Mark && v.State == idempotency.StateRunning:
		return "running, or about to turn unknown: the store lost its record, and this mark stands for it"
	case v.State == operator.StateAbsent && len(v.Losses) > 0:
		return "absent, but it may have been lost, and not have expired or been freed; a retry would run"
	}
	switch v.State {
	case idempotency.StateDone:
		text := fmt.Sprintf("done: a result with status %d was saved at %s", v.Status, timeText(v.Time))
		if replace, free := v.Failed(); replace {
			text += `; check the target, then "idem resolve" can replace this failure (--happened)`
			if free {
				text += " or free its key (--did-not-happen)"
			}
		}
		return text
	case idempotency.StateRunning:
		return "running since " + timeText(v.Time)
	case idempotency.StateUnknown:
		text := "unknown: the attempt of " + timeText(v.Time) + " may have had its effect"
		if v.SettlesIn > 0 {
			text += ", or may have it within " + printable.Wait(v.SettlesIn) + ", so check the target only after that"
		}
		if v.Mark {
			text += "; the store lost its record, and this mark stands for it"
		}
		return text + `; see "idem resolve --help"`
	case idempotency.StateInterrupted:
		return "interrupted: it may be partly done, and a retry goes on with it"
	case idempotency.StateAbandoned:
		return "abandoned: its transaction left nothing, and a retry will run"
	case idempotency.StateUnreadable:
		return "unreadable: it is damaged, or a newer version wrote it"
	case idempotency.StateFreed:
		return `freed: an operator said that it did not happen, so a retry will run; until one comes, "idem resolve --happened" can correct that`
	case operator.StateAbsent:
		return "absent: it has expired or was freed, and a retry would run"
	default:
		return "not checked, as the store cannot be read"
	}
}
