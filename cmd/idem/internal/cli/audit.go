package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/idempotency/idempotency/cmd/idem/internal/audit"
	"github.com/idempotency/idempotency/internal/settings"
)

const progressPause = 200 * time.Millisecond

type auditFlags struct {
	reportFlags
	periodFlags
	effects        string
	wholeUntil     string
	matches, where []string
	limit          int
	opts           audit.Options
}

func auditCommand() *cobra.Command {
	var f auditFlags
	cmd := &cobra.Command{
		Use:   "audit --effects FILE --match FIELD[=COLUMN]",
		Short: "Hold a provider's export of what it did against the journal",
		Long: `Hold a provider's own export (CSV, TSV, .xlsx, JSON or JSON Lines) against the journal. It
lists effects that happened twice, runs with no effect, effects that no attempt explains, and
which unknown outcomes the export settles. It changes nothing.

The exit status is 0 if the two agree, 1 on a finding, and 2 on an error.`,
		Example: `  idem audit --effects payments.csv --match invoice
  idem audit --effects january.csv --match invoice="Invoice No" --where Status=paid \
    --since 2026-01-01 --until 2026-02-01
  gunzip -c charges.json.gz | idem audit --effects - --match invoice=metadata.invoice --json`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd) },
	}
	f.reportFlags.register(cmd)
	f.periodFlags.register(cmd, "the export covers runs")
	registerOperations(cmd, (*[]string)(&f.opts.Operations))
	flags := cmd.Flags()
	flags.StringVar(&f.effects, "effects", "", "the export's `FILE`, with one row for each effect, or - for standard input")
	flags.StringArrayVar(&f.matches, "match", nil, "a field that identifies an effect, and its column if that differs: `FIELD[=COLUMN]` (repeatable)")
	flags.StringArrayVar(&f.where, "where", nil, "count only the rows with `COLUMN=VALUE` (repeatable; one column's values are alternatives)")
	flags.StringVar(&f.wholeUntil, "whole-until", "", "your word that the export has every effect until this `TIME`, with no page or row left out; without it no outcome is \"did not happen\"")
	flags.StringVar(&f.opts.Format.Encoding, "encoding", "", "the `NAME` of the export's encoding, such as windows-1252 or gbk, if it is not UTF-8 and has no byte order mark")
	flags.StringVar(&f.opts.Format.Sheet, "sheet", "", "the `NAME` of the sheet to read from an .xlsx workbook")
	flags.BoolVar(&f.opts.Format.NoHeader, "no-header", false, "the table has no header; give its columns by number, as in --match invoice=2")
	flags.BoolVar(&f.opts.Loose, "loose", false, "compare values regardless of letter case and leading zeros")
	flags.DurationVar(&f.opts.Margin, "margin", settings.Timeout+settings.Settle, "how long after it began a lost attempt may take to reach the export; its record's own timeout plus settle, if that is longer")
	flags.IntVar(&f.limit, "limit", 50, "how many findings of each kind to print as text; 0 for all")
	return cmd
}

func (f *auditFlags) complete() (err error) {
	switch {
	case f.effects == "":
		return errors.New("give the export, as in: --effects payments.csv")
	case len(f.matches) == 0:
		return errors.New("give the field that identifies an effect, as in: --match invoice")
	case f.limit < 0 || f.opts.Margin < 0:
		return errors.New("--limit and --margin cannot be negative")
	}
	for _, text := range f.matches {
		field, column, mapped := strings.Cut(text, "=")
		if !mapped {
			column = field
		}
		if field == "" || strings.TrimSpace(column) == "" {
			return fmt.Errorf("--match %q: want FIELD or FIELD=COLUMN", text)
		}
		if slices.ContainsFunc(f.opts.Matches, func(m audit.Match) bool { return m.Field == field }) {
			return fmt.Errorf("--match names the field %q twice", field)
		}
		f.opts.Matches = append(f.opts.Matches, audit.Match{Field: field, Column: column})
	}
	for _, text := range f.where {
		column, value, ok := strings.Cut(text, "=")
		if column = strings.TrimSpace(column); !ok || column == "" {
			return fmt.Errorf("--where %q: want COLUMN=VALUE", text)
		}
		i := slices.IndexFunc(f.opts.Where, func(w audit.Filter) bool { return strings.EqualFold(w.Column, column) })
		if i < 0 {
			i, f.opts.Where = len(f.opts.Where), append(f.opts.Where, audit.Filter{Column: column})
		}
		f.opts.Where[i].Values = append(f.opts.Where[i].Values, strings.TrimSpace(value))
	}
	if f.opts.WholeUntil, err = parseMoment("--whole-until", f.wholeUntil); err != nil {
		return err
	}
	f.opts.Period, err = f.parse()
	return err
}

func (f *auditFlags) run(cmd *cobra.Command) error {
	if err := f.complete(); err != nil {
		return err
	}
	effects := cmd.InOrStdin()
	if f.effects != "-" {
		file, err := os.Open(f.effects)
		if err != nil {
			return err
		}
		defer file.Close()
		effects = file
	}
	src := f.sources(cmd)
	defer src.Close()
	journal, err := src.Journal(cmd.Context())
	if err != nil {
		return err
	}

	progress := progressLine{out: cmd.ErrOrStderr(), last: time.Now()}
	if file, ok := progress.out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		f.opts.Progress = progress.show
	}
	f.opts.Made, f.opts.Lookup = writtenAt(effects), src.Lookup
	if f.opts.Losses, err = src.Losses(cmd.Context()); err != nil {
		return err
	}
	report, err := audit.Run(cmd.Context(), journal, effects, f.opts)
	if progress.clear(); err != nil {
		return err
	}

	place, notes := placeFlags(cmd)
	v := auditPrinter{auditFlags: f, place: place}
	if slices.ContainsFunc(report.Unknown, func(s audit.Settlement) bool { return v.command(s) != "" }) {
		report.Notes = append(report.Notes, notes...)
	}
	if f.json {
		err = printJSON(cmd, v.view(report))
	} else {
		err = v.print(newPage(cmd), report)
	}
	if err == nil && report.Findings() > 0 {
		return errFinding
	}
	return err
}

// writtenAt returns the latest time at which an export can have been made.
func writtenAt(effects io.Reader) time.Time {
	now := time.Now()
	if file, ok := effects.(*os.File); ok {
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() && info.ModTime().Before(now) {
			return info.ModTime()
		}
	}
	return now
}

// A progressLine rewrites one line of a terminal.
type progressLine struct {
	out   io.Writer
	last  time.Time
	width int
}

func (p *progressLine) show(entries, rows int) {
	if time.Since(p.last) >= progressPause {
		p.last = time.Now()
		p.width, _ = fmt.Fprintf(p.out, "Read %d journal entries and %d rows\r", entries, rows)
	}
}

func (p *progressLine) clear() {
	if p.width > 0 {
		fmt.Fprint(p.out, strings.Repeat(" ", p.width), "\r")
	}
}
