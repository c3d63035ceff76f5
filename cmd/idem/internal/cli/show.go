package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

func showCommand() *cobra.Command {
	var flags reportFlags
	var key, scope string
	cmd := &cobra.Command{
		Use:   "show ID | --key KEY [--scope SCOPE]",
		Short: "Show a record, and every attempt at it",
		Long: `Show a record's state from the store, and every attempt at it from the journal.
Either is enough: the journal outlasts the record. A resumable call's steps are listed too,
and so are other keys' runs of the same action. The first 8 digits of an id will do.

--key finds the record of a caller's key. If several callers have used it, add the --scope:
"single" for "scope: single", or the name given to "idem run". A key that an intent derived
is found by "idem find".`,
		Example: `  idem show 3f2a9c0d
  idem show --key order-881 --scope acme`,
		Args: func(cmd *cobra.Command, args []string) error {
			switch given := cmd.Flags().Changed; {
			case !given("key") && !given("scope") && len(args) == 1 && isShortID(args[0]):
			case !given("key") && !given("scope"):
				return oneID(new(idempotency.ID))(cmd, args)
			case len(args) > 0:
				return errors.New("give either a record's id, or --key and its --scope")
			case key == "":
				return errors.New("give the caller's key, as in: --key order-881")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			src := flags.sources(cmd)
			defer src.Close()
			id, err := recordToShow(cmd.Context(), src, args, key, scope)
			if err != nil {
				return err
			}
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

func isShortID(text string) bool {
	text = strings.TrimSpace(text)
	return history.IsIDPrefix(text) && len(text) < len(idempotency.ID{}.String())
}

// recordToShow returns the one record that an id, its start or a key stands for.
func recordToShow(ctx context.Context, src *operator.Sources, args []string, key, scope string) (id idempotency.ID, err error) {
	var found []operator.Located
	switch {
	case key != "":
		id = idempotency.RecordID(scope, key) // if nothing is found, showing this says why
		found, err = src.LocateKey(ctx, key, scope)
	case !isShortID(args[0]):
		return idempotency.ParseID(strings.TrimSpace(args[0]))
	default:
		if found, err = src.LocateID(ctx, strings.TrimSpace(args[0])); err == nil && len(found) == 0 {
			err = fmt.Errorf("%w of an id that starts with %s; check it, and give the --store and --journal that the server uses", operator.ErrNothingKnown, args[0])
		}
	}
	switch {
	case err != nil || len(found) == 0:
		return id, err
	case len(found) == 1:
		return found[0].ID, nil
	}
	choices := operator.ViewAll(found, func(l operator.Located) string {
		return printable.String(strings.TrimSpace(l.ID.String() + " " + l.Operation + " " + operator.FieldsText(l.Fields)))
	})
	return id, fmt.Errorf("that fits %d records, so give one's whole id, or a key's --scope: %s", len(found), strings.Join(choices, "; "))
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
	printAction(p, v)
	return p.close()
}

// printAction tells of the runs under other keys, which the rest of a story leaves out.
func printAction(p *page, v *operator.Story) {
	if v.Action == nil {
		return
	}
	p.linef("")
	for _, r := range v.Elsewhere {
		p.run("See also ", r)
	}
	p.sharing(v.Sharing, v.Fields)
	p.linef("Was it done twice? %s", v.Finding.Answer)
}

func (p *page) sharing(runs map[string]int, fields map[string]string) {
	for _, name := range slices.Sorted(maps.Keys(runs)) {
		p.linef("Runs of other actions have the same %s: see idem find %s", name, operator.FieldsText(map[string]string{name: fields[name]}))
	}
}

func stateText(v *operator.Story) string {
	switch {
	case v.Loss != nil && v.State == idempotency.StateUnknown:
		return fmt.Sprintf(`loss: audit its period, then take it off the list with "idem resolve %s --acknowledge --reason TEXT"`, v.ID)
	case v.Loss != nil:
		return "loss: an operator has acknowledged it"
	case v.Mark && v.Resolved:
		return "done: an operator found that it ran, but no record says who its caller was, so retries get response_not_kept"
	case v.Mark && v.State == idempotency.StateDone:
		return "done: it ran, but the store has lost its result, so retries get response_not_kept"
	case v.Mark && v.State == idempotency.StateRunning:
		return "running, or about to turn unknown: the store lost its record, and this mark stands for it"
	case v.State == operator.StateAbsent && len(v.Losses) > 0:
		return "absent, but it may have been lost, and not have expired or been freed; a retry would run"
	}
	switch v.State {
	case idempotency.StateDone:
		text := fmt.Sprintf("done: a result%s was saved at %s", history.WithStatus(v.Front, v.Status), timeText(v.Time))
		if replace, free := v.Failed(); replace {
			text += `; check the target, then "idem resolve" can replace this failure (--happened)`
			if free {
				text += " or free its key (--did-not-happen)"
			}
			if v.SettlesIn > 0 {
				text += "; its effect may still come within " + printable.Wait(v.SettlesIn) + ", so check only after that"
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
