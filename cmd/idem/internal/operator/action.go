package operator

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// Twice is the short answer to "was it done twice?".
type Twice string

// The answers.
const (
	Yes      Twice = "yes"
	Maybe    Twice = "maybe"
	No       Twice = "no"
	NotFound Twice = "not_found"
)

// A Conclusion says whether something was done twice.
type Conclusion struct {
	Twice   Twice         `json:"twice"`
	Doubt   history.Doubt `json:"doubt,omitempty"` // why it is Maybe
	Answer  string        `json:"answer"`
	AtLeast int           `json:"effects_at_least"`
	AtMost  int           `json:"effects_at_most"`

	Brief  string `json:"-"` // the gist of Answer, with no full stop
	Reason string `json:"-"` // what Answer adds to that, for a Maybe
}

// An Action is what one caller did with one operation and the same fields, with its own answer.
type Action struct {
	Operation string            `json:"operation,omitempty"`
	Scope     string            `json:"scope,omitempty"`
	Fields    map[string]string `json:"fields,omitempty"`
	Conclusion
	Runs      []Run `json:"runs"`
	OtherRuns []Run `json:"other_runs,omitempty"` // those that its doubt is about

	Of *history.Action `json:"-"`
}

func viewAction(a *history.Action) Action {
	c := Conclusion{AtLeast: a.AtLeast, AtMost: a.AtMost}
	switch {
	case a.Repeats > 1:
		c.Twice, c.Brief, c.Answer = Yes, "Yes, it was done more than once", fmt.Sprintf("Yes. It was done at least %d times.", a.Repeats)
	case a.Doubt == history.FailedStep:
		c.AtMost++
		c = c.doubted(a.Doubt)
	case a.Doubt != history.Certain:
		_, more := history.Bounds(a.Others)
		c.AtMost += more
		c = c.doubted(a.Doubt)
	default:
		c = c.atMostOnce(a.Partly)
	}
	return Action{
		Operation: a.Runs[0].Operation, Scope: a.Runs[0].Scope, Fields: a.Fields, Conclusion: c,
		Runs: ViewAll(a.Runs, ViewRun), OtherRuns: ViewAll(a.Others, ViewRun), Of: a,
	}
}

func (a *Action) has(id idempotency.ID) bool {
	return slices.ContainsFunc(a.Runs, func(r Run) bool { return r.ID == id })
}

func (c Conclusion) atMostOnce(partly bool) Conclusion {
	what := "not done at all"
	switch {
	case c.AtLeast == 1:
		what = "done once"
	case partly:
		what = "begun once, and may be partly done"
	case c.AtMost == 1:
		what = "done once or not at all"
	}
	c.Twice, c.Brief, c.Answer = No, "No, it was "+strings.ReplaceAll(what, ",", ""), "No. As far as the journal shows, it was "+what+"."
	return c
}

func (c Conclusion) doubted(why history.Doubt) Conclusion {
	times := fmt.Sprintf("It was done %d to %d times", c.AtLeast, c.AtMost)
	effects := fmt.Sprintf("%d runs with these fields had an effect", c.AtLeast)
	var reason string
	switch why {
	case history.OtherRequest:
		c.Brief = "Maybe, as its runs have these fields but are not the same request"
		reason = effects + ", but their requests differ, in spelling or in something that is no field. They may be separate writes: " +
			"the provider's own record can tell, and so would a label for what sets them apart."
	case history.NotCompared:
		c.Brief = "Maybe, as several runs have these fields"
		reason = effects + ", and the journal cannot compare the rest of their requests. It was done twice if these fields say which action it is."
	case history.SameKey:
		c.Brief, reason = "Maybe, as one of its keys also ran with other values", times+": one of its keys also ran with other values, which may mean the same."
	case history.FewerFields:
		c.Brief, reason = "Maybe, as another write is much like it", times+": another write differs from it only in what one of the two leaves out."
	case history.InAList:
		c.Brief, reason = "Maybe, as it shares an item of a list with another write", times+": it shares an item of a list with another write."
	case history.FailedStep:
		c.Brief = "Maybe, as its call went on after a step that may have had its effect"
		reason = "A step failed and may have had its effect, and the call went on with another, which may have done the same."
	case history.TooMany:
		c.Brief = "Maybe, as too many actions match to compare them"
		reason = fmt.Sprintf("More than %d actions match, so they were not compared. Search for this one's fields.", history.MaxCompared)
	default:
		c.Brief, reason = "Maybe, and only the provider's own record can tell", times+"; the provider's own record can tell."
	}
	if c.Twice, c.Doubt, c.Answer = Maybe, why, "Maybe. "+reason; !strings.HasPrefix(reason, times) {
		c.Reason = reason
	}
	return c
}

// A gap is something that the journal lacks, and in which a second run could be.
type gap struct {
	doubt  history.Doubt
	clause string
}

func (c Conclusion) despite(g gap) Conclusion {
	if c.Twice == No && g != (gap{}) {
		c.Twice, c.Doubt = Maybe, g.doubt
		c.Brief, c.Answer = "Cannot tell, as "+g.clause+". The journal shows", "Cannot tell."+strings.TrimPrefix(c.Answer, "No.")
	}
	return c
}

// differences names what sets actions apart.
func differences(actions []Action) string {
	const maxNames = 10
	first, differing := actions[0], map[string]bool{}
	var names []string
	for _, a := range actions[1:] {
		for _, fields := range []map[string]string{first.Fields, a.Fields} {
			for name := range fields {
				if !slices.Equal(intent.SearchForms(first.Fields[name]), intent.SearchForms(a.Fields[name])) {
					differing[name] = true
				}
			}
		}
	}
	if slices.ContainsFunc(actions, func(a Action) bool { return a.Operation != first.Operation }) {
		names = append(names, "their operation")
	}
	if slices.ContainsFunc(actions, func(a Action) bool { return a.Scope != first.Scope }) {
		names = append(names, "their caller")
	}
	if names = append(names, slices.Sorted(maps.Keys(differing))...); len(names) == 0 {
		return "their key"
	}
	return strings.Join(names[:min(len(names), maxNames)], ", ")
}
