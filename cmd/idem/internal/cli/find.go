package cli

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

func findCommand() *cobra.Command {
	var flags reportFlags
	var operations []string
	var scope string
	cmd := &cobra.Command{
		Use:   "find VALUE | NAME=VALUE...",
		Short: `Find attempts by their fields, and answer "was it done twice?"`,
		Long: `Find the attempts that have all these fields, under any key or none, and say for each
action whether it was done twice. Fields are an intent's and the labels. A value matches
in another letter case or spelling of a number, and inside a list. Without a name it
matches any field, and may also be a caller's key or a record's id.`,
		Example: `  idem find A-7
  idem find supplier=acme invoice=A-7 --operation 'POST /v1/payments' --scope tenant-4 --json`,
		RunE: func(cmd *cobra.Command, args []string) error {
			fields, err := parseFieldArgs(args)
			if err != nil {
				return err
			}
			src := flags.sources(cmd)
			defer src.Close()
			v, err := src.Find(cmd.Context(), history.Search{Fields: fields, Operations: operations, Scope: scope})
			switch {
			case err != nil:
				return err
			case flags.json:
				return printJSON(cmd, v)
			}
			return printFinding(newPage(cmd), v)
		},
	}
	flags.register(cmd)
	registerOperations(cmd, &operations)
	cmd.Flags().StringVar(&scope, "scope", "", "only attempts of the caller with this `SCOPE`, or of the command that idem run has under this name")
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
		name, value, named := strings.Cut(arg, "=")
		if !named {
			name, value = history.AnyName, arg
		}
		if named && name == "" || strings.TrimSpace(value) == "" {
			return nil, fmt.Errorf("%q: want a value or NAME=VALUE, such as invoice=A-7", arg)
		}
		if _, twice := fields[name]; twice && !named {
			return nil, errors.New("only one value may lack a name; put one with spaces in quotes")
		} else if twice {
			return nil, fmt.Errorf("the field %q is given twice, but an attempt has one value for it", name)
		}
		fields[name] = value
	}
	return fields, nil
}

func printFinding(p *page, v *operator.Finding) error {
	attempts := v.Attempts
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
	severalCallers := slices.ContainsFunc(v.Actions, func(a operator.Action) bool { return a.Scope != v.Actions[0].Scope })
	for _, a := range v.Actions {
		heading := strings.TrimSpace(a.Operation + " " + operator.FieldsText(a.Fields))
		if a.Scope != "" && severalCallers {
			heading += fmt.Sprintf(", for caller %.8s", a.Scope)
		}
		p.linef("%s", heading)
		for _, r := range slices.Concat(a.Of.Runs, a.Of.Steps) {
			p.run("  ", r)
		}
		for _, r := range a.Of.Others {
			p.run("  see also ", r)
		}
		if len(v.Actions) > 1 {
			p.linef("  Twice? %s", a.Answer)
		}
		p.linef("")
	}
	if severalCallers {
		p.linef("The journal has only a hash of each caller. To ask for one, give its name with --scope.")
	}
	if len(v.Sharing) > 0 {
		p.sharing(v.Sharing, v.Actions[0].Fields)
	}
	p.linef("Was it done twice? %s", v.Answer)
	return p.close()
}
