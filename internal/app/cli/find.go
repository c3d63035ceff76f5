package cli

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/app/history"
)

type findView struct {
	Twice    string            `json:"twice"` // yes, maybe, no or not_found
	Answer   string            `json:"answer"`
	Journal  string            `json:"journal"`
	Begins   time.Time         `json:"journal_begins,omitzero"`
	AtLeast  int               `json:"effects_at_least"`
	AtMost   int               `json:"effects_at_most"`
	Counts   history.Counts    `json:"counts"`
	Attempts []history.Attempt `json:"attempts"`
	Runs     []runView         `json:"runs"`
}

func findCommand() *cobra.Command {
	var flags reportFlags
	var operations []string
	cmd := &cobra.Command{
		Use:   "find NAME=VALUE...",
		Short: `Find attempts by their fields, and answer "was it done twice?"`,
		Long: `Find the attempts that have all these fields, under any key, and say whether the
action was done twice. Fields are an intent's and the labels. They match exactly,
but every run under a key that matches is counted. The answer holds for one journal.`,
		Example: `  idem find invoice=A-7
  idem find supplier=acme invoice=A-7 --operation 'POST /v1/payments' --json`,
		RunE: func(cmd *cobra.Command, args []string) error {
			fields, err := parseFieldArgs(args)
			if err != nil {
				return err
			}
			src := flags.sources(cmd)
			defer src.close()
			journal, err := src.journal()
			if err != nil {
				return err
			}
			trail, err := history.Find(cmd.Context(), journal, fields, operations)
			if err == nil {
				err = history.Consult(cmd.Context(), trail.Runs, src.lookup)
			}
			if err == nil && src.guard != nil {
				err = history.NoteSteps(cmd.Context(), src.guard, trail.Runs)
			}
			if err != nil {
				return err
			}
			v := findView{Counts: trail.Counts, Attempts: append([]history.Attempt{}, trail.Attempts...), Runs: viewAll(trail.Runs, viewRun)}
			// This comes last, as the journal may be pruned while it is read.
			if v.Begins, err = history.Begins(cmd.Context(), journal); err != nil {
				return err
			}
			v.answer(trail.Runs)
			if v.nameJournal(src.journalName, flags.Store); flags.json {
				return printJSON(cmd, v)
			}
			return v.print(newPage(cmd), trail.Attempts, trail.Runs)
		},
	}
	flags.register(cmd)
	registerOperations(cmd, &operations)
	return cmd
}

func registerOperations(cmd *cobra.Command, operations *[]string) {
	cmd.Flags().StringArrayVar(operations, "operation", nil,
		"only attempts at this `OPERATION`, such as pay_invoice or 'POST /v1/invoices/*/pay' (repeatable)")
}

func parseFieldArgs(args []string) (map[string]string, error) {
	if len(args) == 0 {
		return nil, errors.New("give a field, as in: idem find invoice=A-7")
	}
	fields := map[string]string{}
	for _, arg := range args {
		name, value, _ := strings.Cut(arg, "=")
		if name == "" || value == "" {
			return nil, fmt.Errorf("%q: want NAME=VALUE, such as invoice=A-7", arg)
		}
		if _, twice := fields[name]; twice {
			return nil, fmt.Errorf("the field %q is given twice, but an attempt has one value for it", name)
		}
		fields[name] = value
	}
	return fields, nil
}

func (v *findView) answer(runs []*history.Run) {
	t := history.TallyOf(runs)
	v.AtLeast, v.AtMost = t.AtLeast, t.AtMost
	if len(runs) == 0 && slices.ContainsFunc(v.Attempts, func(a history.Attempt) bool { return a.Verdict == "in_progress" }) {
		v.AtMost = 1 // it met a run that the journal does not have
	}

	switch {
	case len(v.Attempts) == 0:
		v.Twice, v.Answer = "not_found", "The journal cannot say: no attempt in it has these fields, spelled exactly so."
	case t.Repeats > 1:
		v.Twice, v.Answer = "yes", fmt.Sprintf("Yes. It was done at least %d times.", t.Repeats)
	case t.Actions > 1:
		v.Twice, v.Answer = "maybe", fmt.Sprintf("Maybe. Up to %d attempts had an effect, but in different operations or "+
			"for different callers. Add --operation or more fields to tell them apart.", v.AtMost)
	case v.AtMost > 1 && t.OtherValues:
		v.Twice, v.Answer = "maybe", fmt.Sprintf("Maybe. It was done %d to %d times: one of its keys also ran with other values, "+
			"which may mean the same.", v.AtLeast, v.AtMost)
	case v.AtMost > 1:
		v.Twice, v.Answer = "maybe", fmt.Sprintf("Maybe. It was done %d to %d times; the provider's own record can tell.", v.AtLeast, v.AtMost)
	case v.AtLeast == 1:
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was done once."
	case t.Partly:
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was begun once, and may be partly done."
	case v.AtMost == 1:
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was done once or not at all."
	default:
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was not done at all."
	}
	if v.Twice != "yes" && !v.Begins.IsZero() {
		v.Answer += " The journal begins at " + timeText(v.Begins) + ", and cannot say what was done before."
	}
}

// nameJournal says what the answer rests on. Servers that share a store need not
// share a journal, and a run in another's is not seen here.
func (v *findView) nameJournal(name, store string) {
	kind, path, _ := strings.Cut(name, ":")
	local := kind == "file" || kind == "sqlite"
	if abs, err := filepath.Abs(strings.TrimPrefix(path, "//")); local && err == nil {
		name = kind + ":" + abs
	}
	v.Journal = name
	v.Answer += " This goes by the journal " + name + " alone."
	if local && (strings.HasPrefix(store, "redis") || strings.HasPrefix(store, "postgres")) {
		v.Answer += " That is a file beside a shared store: other servers may have runs in journals of their own, so ask each."
	}
}

func (v *findView) print(p *page, attempts []history.Attempt, runs []*history.Run) error {
	if len(attempts) > 0 {
		keys := map[idempotency.ID]bool{}
		for _, a := range attempts {
			keys[cmp.Or(a.StepOf, a.ID)] = true
		}
		delete(keys, idempotency.ID{})
		p.linef("%s under %s", countsText(v.Counts), counted(len(keys), "key"))
		p.linef("")
		p.attempts(attempts, "RECORD", func(a history.Attempt) string {
			if a.ID.IsZero() {
				return ""
			}
			return a.ID.String()
		})
		p.linef("")
	}
	for _, r := range runs {
		p.run("", r)
	}
	if len(runs) > 0 {
		p.linef("")
	}
	p.linef("Was it done twice? %s", v.Answer)
	return p.close()
}
