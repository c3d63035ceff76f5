package idemtest

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

type scenario struct {
	problem
	plan    plan
	effects string
	answer  answer
	events  []string
}

func (r *Report) add(s scenario) {
	r.scenarios = append(r.scenarios, s)
	counts := map[outcome]*int{
		duplicated: &r.Duplicates, extraEffect: &r.Duplicates, falseSuccess: &r.FalseSuccesses,
		falseRefusal: &r.FalseRefusals, leak: &r.Leaks, stuck: &r.Stuck,
	}
	if count := counts[s.outcome]; count != nil {
		*count++
	}
}

// A finding is the shortest scenario of those that have one problem.
type finding struct {
	scenario
	alike int
}

func (r *Report) findings() (found []finding) {
	for _, s := range r.scenarios {
		i := slices.IndexFunc(found, func(f finding) bool { return f.problem == s.problem })
		switch {
		case s.text == "":
		case i < 0:
			found = append(found, finding{s, 1})
		case len(s.events) < len(found[i].events):
			found[i] = finding{s, found[i].alike + 1}
		default:
			found[i].alike++
		}
	}
	return found
}

func (f finding) String() string {
	text := fmt.Sprintf("%s: %s.\nScenario: %v (%d of this kind)\n%s\n%s\n", f.outcome, f.text, f.plan, f.alike, strings.Join(f.events, "\n"), f.advice)
	if f.outcome.fails() {
		text += fmt.Sprintf("If this is intended, add %q to Service.Accept.\n", f.name())
	}
	return text
}

// table is in Markdown, so that it can go into a review.
func (r *Report) table() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 1, ' ', 0)
	cell := strings.NewReplacer("|", `\|`, "\t", " ", "\n", " ")
	fmt.Fprint(w, "| Scenario\t| Effects\t| Last answer\t| Outcome\t|\n| ---\t| ---\t| ---\t| ---\t|\n")
	for _, s := range r.scenarios {
		fmt.Fprintf(w, "| %s\t| %s\t| %s\t| %s\t|\n", cell.Replace(s.plan.String()), cell.Replace(s.effects), cell.Replace(s.answer.String()), s.outcome)
	}
	_ = w.Flush() // a Builder takes everything
	if !r.hasOtherCaller {
		text.WriteString("\nLeaks were not checked, as the Service has no other caller.\n")
	}
	return text.String()
}
