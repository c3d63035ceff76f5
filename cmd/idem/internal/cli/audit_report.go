package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency/cmd/idem/internal/audit"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

// maxDetails is how many lines and runs of one finding are printed as text.
const maxDetails = 10

type auditView struct {
	Findings    int              `json:"findings"`
	Runs        int              `json:"runs"`
	Effects     int              `json:"effects"`
	Filtered    int              `json:"filtered"`
	Twice       []findingView    `json:"twice"`
	Missing     []findingView    `json:"missing"`
	Unexplained []findingView    `json:"unexplained"`
	Failed      []findingView    `json:"failed_with_effect"`
	Unknown     []settlementView `json:"unknown"`
	NearMatches []nearMatchView  `json:"near_matches"`
	NoValue     []int            `json:"no_value_lines"`
	SpareCells  []int            `json:"spare_cell_lines"`
	Uncounted   []uncountedView  `json:"uncounted"`
	Notes       []string         `json:"notes"`
}

type findingView struct {
	Fields map[string]string `json:"fields"`
	Lines  []int             `json:"lines"`
	Runs   []operator.Run    `json:"runs"`
}

type settlementView struct {
	Fields     map[string]string `json:"fields"`
	Run        operator.Run      `json:"run"`
	Conclusion audit.Conclusion  `json:"conclusion"`
	Why        string            `json:"why"`
	Command    string            `json:"command,omitempty"`
}

type nearMatchView struct {
	Fields    map[string]string `json:"fields"`
	Lines     []int             `json:"lines"`
	Resembles map[string]string `json:"resembles"`
}

type uncountedView struct {
	Line  int    `json:"line"`
	Value string `json:"value"`
	Text  string `json:"text"`
}

type auditPrinter struct {
	*auditFlags
	place string // the flags that lead another command to the same store
}

func (a auditPrinter) fields(values []string) map[string]string {
	fields := map[string]string{}
	for i, m := range a.opts.Matches {
		fields[m.Field] = values[i]
	}
	return fields
}

func (a auditPrinter) view(r *audit.Report) auditView {
	finding := func(item audit.Item) findingView {
		return findingView{a.fields(item.Values), append([]int{}, item.Lines...), operator.ViewAll(item.Runs, operator.ViewRun)}
	}
	return auditView{
		Findings: r.Findings(), Runs: r.Runs, Effects: r.Effects, Filtered: r.Filtered,
		Twice: operator.ViewAll(r.Twice, finding), Missing: operator.ViewAll(r.Missing, finding),
		Unexplained: operator.ViewAll(r.Unexplained, finding), Failed: operator.ViewAll(r.Failed, finding),
		Unknown: operator.ViewAll(r.Unknown, func(s audit.Settlement) settlementView {
			return settlementView{a.fields(s.Values), operator.ViewRun(s.Run), s.Conclusion, s.Why, a.command(s)}
		}),
		NearMatches: operator.ViewAll(r.NearMatches, func(n audit.NearMatch) nearMatchView {
			return nearMatchView{a.fields(n.Values), n.Lines, a.fields(n.Resembles)}
		}),
		Uncounted: operator.ViewAll(r.Uncounted, func(u audit.Uncounted) uncountedView { return uncountedView(u) }),
		NoValue:   append([]int{}, r.NoValue...), SpareCells: append([]int{}, r.SpareCells...), Notes: append([]string{}, r.Notes...),
	}
}

func (a auditPrinter) print(p *page, r *audit.Report) error {
	left := ""
	if r.Filtered > 0 {
		left = fmt.Sprintf(" (--where left out %d more)", r.Filtered)
	}
	p.linef("%s in the journal, %s in the export%s", counted(r.Runs, "run"), counted(r.Effects, "effect"), left)
	for _, note := range r.Notes {
		p.linef("Note: %s", note)
	}

	finding := func(item audit.Item) {
		p.linef("  %s: %s%s", operator.FieldsText(a.fields(item.Values)), counted(len(item.Lines), "effect"), linesText(item.Lines))
		for _, run := range item.Runs[:min(len(item.Runs), maxDetails)] {
			p.run("    ", run)
		}
		if more := len(item.Runs) - maxDetails; more > 0 {
			p.linef("    and %d more", more)
		}
	}
	section(p, a.limit, "Effects that happened twice", r.Twice, finding)
	section(p, a.limit, "Runs with no effect in the export", r.Missing, finding)
	section(p, a.limit, "Effects that no attempt explains", r.Unexplained, finding)
	section(p, a.limit, "Failures that had an effect", r.Failed, finding)
	section(p, a.limit, "Unknown outcomes", r.Unknown, func(s audit.Settlement) {
		p.linef("  %s: %s of %s", operator.FieldsText(a.fields(s.Values)), s.Run.ID, timeText(s.Run.Began))
		if s.Run.Step > 0 {
			p.linef("    %s", operationText(s.Run.Operation, s.Run.Step, s.Run.StepOf))
		}
		p.linef("    %s: %s", strings.ReplaceAll(string(s.Conclusion), "_", " "), s.Why)
		if command := a.command(s); command != "" {
			p.linef("    %s", command)
		}
	})
	section(p, a.limit, "Values that nearly match", r.NearMatches, func(n audit.NearMatch) {
		p.linef("  %s%s is like the journal's %s", operator.FieldsText(a.fields(n.Values)), linesText(n.Lines), operator.FieldsText(a.fields(n.Resembles)))
	})
	if slices.ContainsFunc(r.NearMatches, func(n audit.NearMatch) bool { return n.Loosely }) {
		p.linef("  If letter case and leading zeros mean nothing here, add --loose.")
	}
	section(p, a.limit, "Rows without a value to match", r.NoValue, func(line int) { p.linef("  line %d", line) })
	section(p, a.limit, "Rows with more cells than the header, whose columns are unclear", r.SpareCells, func(line int) { p.linef("  line %d", line) })
	section(p, a.limit, "Lines that were not counted, but hold a run's value", r.Uncounted, func(u audit.Uncounted) {
		p.linef("  line %d holds %s: %s", u.Line, u.Value, u.Text)
	})
	if len(r.Uncounted) > 0 {
		p.linef("  If such a line is an effect, make it a whole row below the header. If not, delete it.")
	}

	if p.linef(""); r.Findings() == 0 {
		p.linef("The export and the journal agree.")
		if a.opts.WholeUntil.IsZero() {
			p.linef("That speaks only for the rows in the file, which cannot show that no page or row is left out.")
		}
	} else {
		p.linef("%s. Nothing was changed.", counted(r.Findings(), "finding"))
	}
	return p.close()
}

func section[T any](p *page, limit int, title string, items []T, show func(T)) {
	if len(items) > 0 {
		p.linef("")
		p.linef("%s: %d", title, len(items))
	}
	for i, item := range items {
		if i == limit && limit > 0 {
			p.linef("  and %d more; --limit 0 prints all", len(items)-limit)
			return
		}
		show(item)
	}
}

func linesText(lines []int) string {
	text := strings.Join(operator.ViewAll(lines[:min(len(lines), maxDetails)], strconv.Itoa), ", ")
	switch {
	case len(lines) == 0:
		return ""
	case len(lines) == 1:
		return " (line " + text + ")"
	case len(lines) > maxDetails:
		text += " and more"
	}
	return " (lines " + text + ")"
}

// command returns the shell command that acts on a settlement, if one should. It
// names the attempt, since by the time it is run the record may be a later one's.
func (a auditPrinter) command(s audit.Settlement) string {
	name := "the export"
	if a.effects != "-" {
		name = filepath.Base(a.effects)
	}
	start := fmt.Sprintf("idem resolve %s --attempt %s", s.Run.ID, shellWord(s.Run.Attempt))
	switch {
	case s.Run.Attempt == "":
		return ""
	case s.Conclusion == audit.Happened:
		reason := fmt.Sprintf("line %d of %s", s.Lines[len(s.Lines)-1], name)
		return start + " --happened --reason " + shellWord(reason) + a.place
	case s.Conclusion == audit.DidNotHappen:
		return start + " --did-not-happen --reason " + shellWord("not in "+name) + a.place
	default:
		return ""
	}
}

// placeFlags repeats --store and --journal as they were typed. One that may hold
// a password is left to a variable, and the shell stops if that is not set.
func placeFlags(cmd *cobra.Command) (text string, notes []string) {
	for _, name := range []string{"store", "journal"} {
		f, variable := cmd.Flags().Lookup(name), "IDEM_"+strings.ToUpper(name)
		switch value := f.Value.String(); {
		case !f.Changed || value == os.Getenv(variable):
		case backend.Redact(value) == value:
			text += " --" + name + " " + shellWord(value)
		default:
			text += " --" + name + ` "${` + variable + `:?}"`
			notes = append(notes, fmt.Sprintf("before you run a suggested command, set %s to this audit's --%s, which may hold a password", variable, name))
		}
	}
	return text, notes
}

var plainWord = regexp.MustCompile(`^[\w./:+-]+$`)

func shellWord(s string) string {
	if plainWord.MatchString(s) {
		return s
	}
	return "'" + strings.ReplaceAll(printable.String(s), "'", `'\''`) + "'"
}
