package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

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
			defer src.Close()
			v, err := src.Find(cmd.Context(), fields, operations)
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

func printFinding(p *page, v *operator.Finding) error {
	attempts, runs := v.Attempts, v.Traced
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
