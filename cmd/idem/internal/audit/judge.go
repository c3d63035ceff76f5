package audit

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// fileClockSlack allows for file systems that keep coarse times.
const fileClockSlack = 2 * time.Second

// A Report is what an audit found.
type Report struct {
	Runs     int // in the period
	Effects  int // rows, less those that Where left out
	Filtered int

	Twice       []Item // more than one effect
	Missing     []Item // fewer effects than runs that succeeded
	Unexplained []Item // more effects than the runs allow
	Failed      []Item // an effect that only a saved failure explains
	Unknown     []Settlement
	NearMatches []NearMatch
	NoValue     []int // the lines of rows that lack a value
	SpareCells  []int // the lines of rows wider than the header that could not be counted for a run
	Uncounted   []Uncounted

	Notes []string
}

// Findings returns how many things need a person's attention.
func (r *Report) Findings() int {
	return len(r.Twice) + len(r.Missing) + len(r.Unexplained) + len(r.Failed) + len(r.Unknown) +
		len(r.NearMatches) + len(r.NoValue) + len(r.SpareCells) + len(r.Uncounted)
}

// An Item is what the two sides have for one set of values.
type Item struct {
	Values []string // in the order of the matches
	Lines  []int
	Runs   []*history.Run
}

// A NearMatch is an effect with no run, whose values resemble those of a run.
type NearMatch struct {
	Item
	Resembles []string
	Loosely   bool // with Loose the two would match
}

// A Conclusion is what an export says of an unknown outcome.
type Conclusion string

// The conclusions.
const (
	Happened     Conclusion = "happened"
	DidNotHappen Conclusion = "did_not_happen"
	Undecided    Conclusion = "undecided"
)

// A Settlement is what the export says of one run whose outcome is unknown.
type Settlement struct {
	Item
	Run        *history.Run
	Conclusion Conclusion
	Why        string
}

// A tally counts a subject's runs by what they say of its effects.
type tally struct {
	due      int // must be in the export
	done     int // certainly had an effect, in the period
	doubtful int // may have had one, in the period
	failed   int // those of the doubtful that are saved failures
	outside  int // may have had one, at another time
	most     int // how many effects all its runs can explain
}

func (a *audit) tally(s *subject) (t tally) {
	found := false
	for _, r := range s.runs {
		late := r.LastBegan().After(a.Made.Add(fileClockSlack))
		switch {
		case r.Effect == history.None:
		case !a.Period.Has(r.Began) || !a.Period.Has(r.LastBegan()) || r.Inferred && r.Effect == history.Found:
			t.outside++
		case r.Effect == history.Done:
			if t.done++; !late {
				t.due++
			}
		default:
			t.doubtful++
			found = found || r.Effect == history.Found && !late
			if r.Effect == history.Failed {
				t.failed++
			}
		}
	}
	if found && t.outside == 0 {
		t.due = max(t.due, 1)
	}
	_, t.most = history.Bounds(s.runs)
	return t
}

func (a *audit) judge() {
	r, doubt := &a.report, sync.OnceValue(a.doubtAboutAbsence)
	late, shared, operations := 0, 0, map[string]bool{}
	for _, s := range a.subjects {
		t, effects := a.tally(s), len(s.lines)
		late += max(t.done-t.due, 0)
		if effects > 1 {
			r.Twice = append(r.Twice, s.item())
		}
		switch {
		case s.near:
		case effects < t.due:
			r.Missing = append(r.Missing, s.item())
		case effects > t.most:
			r.Unexplained = append(r.Unexplained, s.item())
		case t.failed > 0 && effects > t.most-t.failed:
			r.Failed = append(r.Failed, s.item())
		}
		if slices.ContainsFunc(s.runs, func(run *history.Run) bool { return run.Scope != s.runs[0].Scope }) {
			shared++
		}
		for _, run := range s.runs {
			if !a.Period.Has(run.Began) {
				continue
			}
			if !run.Inferred {
				r.Runs++
			}
			if len(operations) < maxNoted {
				operations[run.Operation] = true
			}
			if run.Open() {
				conclusion, why := a.settle(s, t, run, doubt())
				r.Unknown = append(r.Unknown, Settlement{s.item(), run, conclusion, why})
			}
		}
	}
	if len(r.Unexplained)+len(r.Unknown) > 0 && a.Period.Since.Before(a.begins) {
		a.notef("the journal begins at %s: a row from before then may be the effect of a run that it does not have", a.begins.UTC().Format(time.RFC3339))
	}
	if caveat := a.Losses.During(a.Period).Caveat(); caveat != "" {
		a.notef("%s", caveat)
	}
	if late > 0 {
		a.notef("runs that are newer than the export's file were not expected in it: %d", late)
	}
	if shared > 0 {
		a.notef("values that callers in different scopes have used were counted together: %d", shared)
	}
	if len(operations) > 1 && len(a.Operations) == 0 {
		a.notef("runs of several operations were counted together, such as %q; --operation selects", slices.Sorted(maps.Keys(operations)))
	}
}

// settle is wary of "did not happen", since that frees the key for another run.
func (a *audit) settle(s *subject, t tally, run *history.Run, doubt string) (Conclusion, string) {
	effects, settled := len(s.lines), run.LastBegan().Add(a.Margin)
	if own := run.Began.Add(run.SettlesAfter); own.After(settled) {
		settled = own
	}
	named, seen := s.skippedAt()
	switch {
	case named > 0:
		return Undecided, fmt.Sprintf("line %d was not counted, but holds its value", named)
	case run.HasSteps:
		return Undecided, `it may be partly done, and a row cannot speak for all its steps; "idem show" lists them`
	case run.Interrupted && effects == 0:
		return Undecided, "it is not in the export, but it was interrupted, and a retry goes on with it"
	case effects >= t.most && run.Began.After(a.Made.Add(fileClockSlack)):
		return Undecided, "the export's file is older than the attempt"
	case effects >= t.most:
		return Happened, fmt.Sprintf("line %d of the export shows it", s.lines[effects-1])
	case effects > 0:
		return Undecided, "the effect in the export may be another run's; freeing this key would let a retry repeat it"
	case seen > 0:
		return Undecided, fmt.Sprintf("line %d was not counted, and may speak of it", seen)
	case s.near:
		return Undecided, "a row has nearly the same value"
	case s.filtered > 0:
		return Undecided, fmt.Sprintf("--where left out its row, line %d", s.filtered)
	case slices.ContainsFunc(s.runs, func(r *history.Run) bool { return r.Effect == history.Done || r.Effect == history.Found }):
		return Undecided, "it is not in the export, but nor is a run that succeeded; freeing this key may repeat that effect"
	case doubt != "":
		return Undecided, "it is not in the export, but " + doubt
	case len(a.Losses.During(history.Period{Since: run.Began, Until: settled})) > 0:
		return Undecided, "it is not in the export, but the store lost records of that time, so idem cannot tell how long it could take effect"
	case run.Inferred:
		return Undecided, "it is not in the export, but the journal lacks its start, which may be earlier than the export's"
	case run.SettlesAfter == 0:
		return Undecided, "it is not in the export, but its record cannot be read to tell how long it could take effect"
	case run.Settling:
		return Undecided, "it is not in the export, but may still take effect"
	case a.Made.Before(settled):
		return Undecided, "it is not in the export, but could take effect until " + stamp(settled) + "; take a newer export"
	case !a.Period.Has(settled):
		return Undecided, "it is not in the export, but could have taken effect after --until"
	case a.WholeUntil.IsZero():
		return Undecided, fmt.Sprintf("it is not in the export; if that has every effect from %s to %s, with no page or row left out, add --whole-until %[2]s",
			run.Began.UTC().Format(time.RFC3339), stamp(settled))
	case a.WholeUntil.Before(settled):
		return Undecided, "it is not in the export, but could take effect until " + stamp(settled) + ", which is after --whole-until"
	}
	return DidNotHappen, fmt.Sprintf("it is not in the export, which by --whole-until has every effect from %s to %s",
		run.Began.UTC().Format(time.RFC3339), stamp(settled))
}

// stamp rounds up, so that "after" errs on the safe side.
func stamp(t time.Time) string { return t.Add(time.Second - 1).UTC().Format(time.RFC3339) }

func (s *subject) item() Item { return Item{s.values(), s.lines, s.runs} }

func (s *subject) values() []string { return strings.Split(s.key, separator) }
