package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

func isMany(args []string) bool { return len(args) > 1 || slices.Contains(args, "-") }

func (f *resolveFlags) resolveMany(cmd *cobra.Command, d operator.Decision, args []string) error {
	targets, err := readTargets(args, cmd.InOrStdin())
	if err != nil {
		return fmt.Errorf("nothing was changed: %w", err)
	}
	batch, err := f.sources(cmd).ResolveAll(cmd.Context(), d, targets)
	if err != nil {
		return err
	}
	if n := batch.Early(); n > 0 {
		warnf(cmd, "%s may still take effect; a retry before then could repeat it", counted(n, "attempt"))
	}
	f.warnOfNoJournal(cmd)
	if f.json {
		err = printJSON(cmd, batch)
	} else {
		err = printBatch(newPage(cmd), batch)
	}
	switch n := len(batch.Unsettled); {
	case err != nil:
		return err
	case n > 0:
		return fmt.Errorf("%d of %s could not be settled", n, counted(n+len(batch.Resolutions), "record"))
	case slices.ContainsFunc(batch.Resolutions, operator.Resolution.Late):
		return errFinding
	}
	return nil
}

func printBatch(p *page, batch operator.Batch) error {
	for _, v := range batch.Resolutions {
		p.linef("%s", resolutionText(v))
	}
	for _, u := range batch.Unsettled {
		p.linef("%s is not settled: %s.", u.ID, u.Error)
	}
	p.linef("%d settled, %d not.", len(batch.Resolutions), len(batch.Unsettled))
	return p.close()
}

// readTargets reads all before any is settled, so that a mistake in a list leaves no part of it done.
func readTargets(args []string, stdin io.Reader) (targets []operator.Target, err error) {
	add := func(place, text string) error {
		target, err := operator.ParseTarget(text)
		if err != nil {
			return fmt.Errorf("%s: %s", place, strings.TrimPrefix(err.Error(), "idempotency: "))
		}
		if targets = append(targets, target); len(targets) > operator.MaxTargets {
			return fmt.Errorf("there are more than %d ids", operator.MaxTargets)
		}
		return nil
	}
	if !slices.Contains(args, "-") {
		for i, arg := range args {
			if err := add(fmt.Sprint("argument ", i+1), arg); err != nil {
				return nil, err
			}
		}
		return targets, nil
	}
	if len(args) > 1 {
		return nil, errors.New("give either ids or -")
	}
	lines := bufio.NewScanner(stdin)
	for n := 1; lines.Scan(); n++ {
		line := strings.TrimSpace(strings.TrimPrefix(lines.Text(), "\uFEFF"))
		if strings.Contains(line, "\x00") {
			return nil, errors.New("standard input seems to be UTF-16; save it as UTF-8")
		}
		if line == "" {
			continue
		}
		if err := add(fmt.Sprint("line ", n), line); err != nil {
			return nil, err
		}
	}
	return targets, lines.Err()
}
