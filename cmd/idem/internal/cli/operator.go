package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// reportFlags are those of every operator's command.
type reportFlags struct {
	storeFlags
	json bool
}

func (f *reportFlags) register(cmd *cobra.Command) {
	f.storeFlags.register(cmd)
	cmd.Flags().BoolVar(&f.json, "json", false, "print JSON")
}

func (f *reportFlags) sources(cmd *cobra.Command) *operator.Sources {
	opts := f.Options
	opts.Logger = newLogger(cmd)
	return &operator.Sources{Options: opts, Warn: func(text string) { warnf(cmd, "%s", text) }}
}

// oneID accepts a record's id as a command's only argument.
func oneID(id *idempotency.ID) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) (err error) {
		if len(args) != 1 {
			return fmt.Errorf("give one record's id; see %s --help", cmd.CommandPath())
		}
		if *id, err = idempotency.ParseID(strings.TrimSpace(args[0])); err == nil && id.IsZero() {
			err = errors.New("no record has an id of all zeros")
		}
		return err
	}
}

// periodFlags are --since and --until.
type periodFlags struct{ since, until string }

func (f *periodFlags) register(cmd *cobra.Command, what string) {
	cmd.Flags().StringVar(&f.since, "since", "", what+" from this `TIME` on: 2026-01-31 (UTC), 2026-01-31T12:00:00+01:00, or an age such as 12h or 7d")
	cmd.Flags().StringVar(&f.until, "until", "", what+" before this `TIME`")
}

func (f *periodFlags) parse() (p history.Period, err error) {
	if p.Since, err = parseMoment("--since", f.since); err != nil {
		return p, err
	}
	if p.Until, err = parseMoment("--until", f.until); err == nil && !p.Until.IsZero() && !p.Since.Before(p.Until) {
		err = errors.New("--since must be before --until, which is not part of the period")
	}
	return p, err
}

func parseMoment(flag, text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	for _, layout := range []string{time.RFC3339, time.DateOnly, "2006-01-02T15:04:05", "2006-01-02T15:04"} {
		if t, err := time.Parse(layout, strings.Replace(text, " ", "T", 1)); err == nil {
			return t.UTC(), nil
		}
	}
	if age, ok := parseAge(text); ok {
		return time.Now().UTC().Add(-age), nil
	}
	return time.Time{}, fmt.Errorf("%s %q: want a date such as 2026-01-31, a time such as 2026-01-31T12:00:00Z, or an age such as 12h or 7d", flag, text)
}

// parseAge reads a number of days, such as 7d, or a positive duration.
func parseAge(text string) (time.Duration, bool) {
	if number, ok := strings.CutSuffix(text, "d"); ok {
		days, err := strconv.ParseUint(number, 10, 16)
		return time.Duration(days) * 24 * time.Hour, err == nil
	}
	age, err := time.ParseDuration(text)
	return age, err == nil && age > 0
}
