// Package audit holds a provider's export of what it did against the journal.
package audit

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/rowfile"
)

const (
	// MaxRows is how many rows an export may have.
	MaxRows = 20_000_000

	maxNoted      = 10 // rows that are named one by one in the notes
	maxFieldNames = 30
	progressEvery = 1 << 14
)

// A Match pairs a field of the journal with a column of the export.
type Match struct{ Field, Column string }

// A Filter keeps the rows that have one of the values in a column, compared loosely.
type Filter struct {
	Column string
	Values []string
}

func (f Filter) has(value string) bool {
	if slices.Contains(f.Values, value) {
		return true
	}
	got := loosen(canonical(value))
	return slices.ContainsFunc(f.Values, func(want string) bool { return loosen(canonical(want)) == got })
}

// Options say what to compare.
type Options struct {
	Matches    []Match // at least one
	Where      []Filter
	Operations history.Operations
	Format     rowfile.Format

	// Period is when the runs began that the export should show. Others can
	// still explain an effect.
	Period history.Period

	// Loose compares values regardless of letter case and leading zeros.
	Loose bool

	// Made is a time by which the export was made, such as when its file was
	// written. Margin is how long after it began a run may take effect, unless its
	// record says longer.
	Made   time.Time
	Margin time.Duration

	// WholeUntil is the user's word that the export has every effect until then. No
	// file can show that, so without it nothing follows from a row's absence.
	WholeUntil time.Time

	Lookup history.Lookup
	Losses history.Losses

	// Progress, if set, is called now and then with the counts read so far.
	Progress func(entries, rows int)
}

// A subject is what one set of values stands for, such as an invoice.
type subject struct {
	key      string // the values, with separator between them
	runs     []*history.Run
	lines    []int // of its effects
	filtered int   // the line of a row that Where left out
	near     bool  // it resembles a subject on the other side

	phrases []*phrase // of its values, once any text was skipped
}

type audit struct {
	Options
	report   Report
	subjects []*subject // in the order in which they were met
	byKey    map[string]*subject
	phrases  map[nextWord]*phrase
	scratch  []string
	begins   time.Time // of the journal's first entry

	footers int      // rows skipped as totals or remarks
	clipped int      // values longer than the journal keeps
	leftOut []string // some of the values for which Where left a row out

	leftOutUnmatched int    // the line of a row that Where left out, and that matches no run
	doubt            string // why the export may not be whole
}

// Run reads the journal and then the export, and changes nothing.
func Run(ctx context.Context, journal idempotency.Journal, effects io.Reader, opts Options) (*Report, error) {
	a := &audit{Options: opts, scratch: make([]string, len(opts.Matches))}
	if a.Progress == nil {
		a.Progress = func(int, int) {}
	}
	entries, err := a.readJournal(ctx, journal)
	if err != nil {
		return nil, err
	}
	if err := a.readExport(ctx, effects, entries); err != nil {
		return nil, fmt.Errorf("the export: %w", err)
	}
	a.findNearMatches()
	a.judge()
	return &a.report, nil
}

func (a *audit) notef(format string, args ...any) {
	a.report.Notes = append(a.report.Notes, fmt.Sprintf(format, args...))
}

func (a *audit) subjectOf(key string) *subject {
	s := a.byKey[key]
	if s == nil {
		s = &subject{key: key}
		a.subjects, a.byKey[key] = append(a.subjects, s), s
	}
	return s
}

func (a *audit) readJournal(ctx context.Context, journal idempotency.Journal) (entries int, err error) {
	without, fieldNames := 0, map[string]bool{}
	ledger := history.NewLedger(func(e idempotency.Entry) (string, bool) {
		if !a.Operations.Match(e.Operation) {
			return "", false
		}
		for i, m := range a.Matches {
			a.scratch[i] = e.Fields[history.Clip(m.Field)]
		}
		key, ok := a.key(a.scratch)
		if !ok && (e.Verdict == idempotency.VerdictStarted || e.Verdict == idempotency.VerdictShadowed) && e.Resumes == "" && (e.Step == 0 || len(a.Operations) > 0) {
			without++
			for name := range e.Fields {
				if len(fieldNames) < maxFieldNames {
					fieldNames[name] = true
				}
			}
		}
		return key, ok
	})
	for e, err := range journal.Search(ctx, idempotency.Query{}) {
		if err == nil {
			err = ledger.Add(e)
		}
		if err != nil {
			return 0, err
		}
		if entries == 0 {
			a.begins = e.Time
		}
		if entries++; entries%progressEvery == 0 {
			a.Progress(entries, 0)
		}
	}

	runs := history.Writes(ledger.Finish())
	switch {
	case len(runs) == 0 && without > 0:
		return 0, fmt.Errorf("no run in the journal has the fields of --match; its runs have %q", slices.Sorted(maps.Keys(fieldNames)))
	case len(runs) == 0 && entries > 0 && len(a.Operations) > 0:
		return 0, fmt.Errorf("no run in the journal has the operation %q", []string(a.Operations))
	case without > 0:
		a.notef("runs that lack the fields of --match were left out: %d", without)
	}
	a.byKey = make(map[string]*subject, len(runs))
	for _, r := range runs {
		s := a.subjectOf(r.Subject)
		s.runs = append(s.runs, r)
	}
	return entries, history.Consult(ctx, runs, a.Lookup)
}

func (a *audit) readExport(ctx context.Context, effects io.Reader, entries int) error {
	columns := rowfile.Columns{Format: a.Format, Skipped: a.searchSkipped}
	for _, m := range a.Matches {
		columns.Keys = append(columns.Keys, m.Column)
	}
	for _, f := range a.Where {
		columns.Others = append(columns.Others, f.Column)
	}
	rows := 0
	summary, err := rowfile.Read(effects, columns, func(row rowfile.Row) error {
		if rows++; rows > MaxRows {
			return fmt.Errorf("it has more than %d rows; audit a shorter period", MaxRows)
		}
		if rows%progressEvery == 0 {
			a.Progress(entries, rows)
			if err := ctx.Err(); err != nil {
				return err
			}
		}
		return a.addRow(row)
	})
	a.report.Notes = append(a.report.Notes, summary.Notes...)
	if a.doubt = summary.Doubt; a.doubt != "" {
		a.notef("the export may not be whole: %s", a.doubt)
	}
	if a.footers > maxNoted {
		a.notef("more totals and remarks were skipped: %d", a.footers-maxNoted)
	}
	if a.clipped > 0 {
		a.notef("values were compared by their first %d bytes, as the journal has no more: %d", history.MaxValueBytes, a.clipped)
	}
	if len(a.leftOut) > 0 {
		a.notef("--where left out rows with %.60q", a.leftOut)
	}
	return err
}

func (a *audit) addRow(row rowfile.Row) error {
	values, others := row.Values[:len(a.Matches)], row.Values[len(a.Matches):]
	key, whole := a.key(values)
	s := a.byKey[key]
	known := s != nil && len(s.runs) > 0

	if row.Footer != "" && !known {
		if a.footers++; a.footers <= maxNoted {
			a.notef("line %d was skipped as a total or a remark: %.60s", row.Line, row.Footer)
		}
		a.skipRow(row)
		return nil
	}
	kept := a.keeps(others)
	for _, value := range values {
		if len(value) > history.MaxValueBytes {
			a.clipped++
		}
		if !known && isRounded(value) {
			return fmt.Errorf("line %d: %.40s looks like a long number that a spreadsheet has rounded; "+
				"use the provider's own file, or import that column as text", row.Line, value)
		}
	}
	switch {
	case row.SpareCells && (!known || !kept): // the value that --where saw may be another column's
		a.report.SpareCells = append(a.report.SpareCells, row.Line)
	case !kept:
		if a.mayHaveShifted(row, known) {
			a.skipRow(row)
		}
		if a.report.Filtered++; known {
			s.filtered = row.Line
		} else if a.leftOutUnmatched == 0 {
			a.leftOutUnmatched = row.Line
		}
		return nil
	case !whole:
		a.report.NoValue = append(a.report.NoValue, row.Line)
	case s == nil:
		s = a.subjectOf(strings.Clone(key))
		fallthrough
	default:
		s.lines = append(s.lines, row.Line)
	}
	a.report.Effects++
	return nil
}

func (a *audit) skipRow(row rowfile.Row) {
	a.searchSkipped(rowfile.Skipped{Line: row.Line, Text: strings.Join(row.Cells, ", ")})
}

func (a *audit) keeps(values []string) bool {
	for i, f := range a.Where {
		if f.has(values[i]) {
			continue
		}
		if len(a.leftOut) < maxNoted && !slices.Contains(a.leftOut, f.Column+"="+values[i]) {
			a.leftOut = append(a.leftOut, f.Column+"="+values[i])
		}
		return false
	}
	return true
}
