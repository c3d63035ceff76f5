package history

import (
	"maps"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// MaxCompared is how many actions are compared, each with every other.
const MaxCompared = 1000

// A Doubt says why an action may have been done twice, or not. Its text is a released format.
type Doubt string

// The doubts.
const (
	Certain      Doubt = ""
	UnknownRuns  Doubt = "unknown_runs"       // some runs may have had no effect
	OtherRequest Doubt = "other_request"      // the requests differ, in spelling or in what is no field
	NotCompared  Doubt = "not_compared"       // the journal cannot compare the requests
	SameKey      Doubt = "other_values"       // one of its keys also ran with other values
	FewerFields  Doubt = "similar_write"      // another write differs only in what one of them lacks
	InAList      Doubt = "in_a_list"          // another write shares an item of a list with it
	FailedStep   Doubt = "step_with_fallback" // a step may have had its effect, and its call went on
	TooMany      Doubt = "too_many"           // there are more than MaxCompared actions
)

// An Action is the runs of one operation by one caller with the same fields. Paying an invoice
// and mailing it are two actions, and two tenants may each have an A-7.
type Action struct {
	Fields map[string]string // as its first run has them
	Runs   []*Run            // oldest first

	AtLeast, AtMost int    // how often its own runs had their effect
	Repeats         int    // how often one and the same request surely did
	Doubt           Doubt  // why it may have been done twice, unless Repeats says that it was
	Others          []*Run // the runs that Doubt is about, if those are not its own
	Partly          bool   // a call may be partly done

	Steps   []*Run // of its runs, as far as the search has found them
	Unasked bool   // it was found only for its key's sake

	write *write
	part  bool // its runs are steps of other actions' runs
}

// maxOthers bounds [Action.Others].
const maxOthers = 20

// Actions groups what [Find] has found, once the store and the steps have been consulted.
func Actions(runs []*Run) []*Action {
	calls := map[idempotency.ID]*Run{}
	for _, r := range runs {
		calls[r.ID] = r
	}
	delete(calls, idempotency.ID{})

	var actions []*Action
	byKey, byID := map[string]*Action{}, map[idempotency.ID]*Action{}
	for _, r := range runs {
		key := joined(r.write.key(), r.Subject)
		a := byKey[key]
		if same := byID[r.ID]; same != nil && r.write.request == entryjson.RequestIsIntent {
			a = same // labels may differ where the intent does not
		}
		if a == nil {
			a = &Action{Fields: r.write.fields, write: r.write, Unasked: true, part: true}
			actions, byKey[key] = append(actions, a), a
		}
		a.Runs, byID[r.ID] = append(a.Runs, r), a
		a.Unasked, a.part = a.Unasked && r.Subject == OtherValues, a.part && calls[r.StepOf] != nil
	}
	for _, a := range actions {
		a.count(calls)
	}
	compare(slices.DeleteFunc(slices.Clone(actions), func(a *Action) bool { return a.part }))
	// A step is an action of its own only if it may have been repeated.
	return slices.DeleteFunc(actions, func(a *Action) bool {
		if !a.part || a.AtMost > 1 {
			return false
		}
		for _, step := range a.Runs {
			if call := byID[step.StepOf]; !slices.ContainsFunc(call.Others, step.isSame) {
				call.Steps = append(call.Steps, step)
			}
		}
		return true
	})
}

func (a *Action) count(calls map[idempotency.ID]*Run) {
	a.AtLeast, a.AtMost = Bounds(a.Runs)
	a.Partly = slices.ContainsFunc(a.Runs, (*Run).MayBePartlyDone)
	if a.Repeats = min(a.AtLeast, 1); a.AtLeast > 1 {
		a.Repeats = sureRepeats(a.Runs, calls)
	}
	switch {
	case a.AtLeast > 1 && requestsDiffer(a.Runs, calls):
		a.Doubt = OtherRequest
	case a.AtLeast > 1:
		a.Doubt = NotCompared
	case a.AtMost > 1:
		a.Doubt = UnknownRuns
	}
	for _, r := range a.Runs {
		if len(r.fallback) > 0 {
			a.suspect(FailedStep, r.fallback)
		}
	}
}

// sureRepeats returns how often runs had their effect that are the same request: by its hash,
// or because they have one key and the same values, and no hash says otherwise.
func sureRepeats(runs []*Run, calls map[idempotency.ID]*Run) (most int) {
	byRequest, byKey := map[string][]*Run{}, map[string][]*Run{}
	for _, r := range runs {
		request, key := r.identity()
		if call := calls[r.StepOf]; call != nil { // calls for different things may have equal steps
			callRequest, _ := call.identity()
			if request = joined(request, callRequest); r.write.request == "" || callRequest == "" {
				request = ""
			}
		}
		byRequest[request], byKey[key] = append(byRequest[request], r), append(byKey[key], r)
	}
	delete(byRequest, "")
	delete(byKey, "")
	maps.DeleteFunc(byKey, func(_ string, runs []*Run) bool { return hashesDiffer(runs) })
	for _, same := range slices.Concat(slices.Collect(maps.Values(byRequest)), slices.Collect(maps.Values(byKey))) {
		least, _ := Bounds(same)
		most = max(most, least)
	}
	return max(most, 1)
}

// identity returns two texts, each of which another run has only if it is the same action. Either may be empty.
func (r *Run) identity() (request, key string) {
	if request = r.write.request; request == entryjson.RequestIsIntent {
		request = r.ID.String()
	}
	if r.ID.IsZero() {
		return request, ""
	}
	parts := []string{r.ID.String()}
	for _, name := range slices.Sorted(maps.Keys(r.write.fields)) {
		parts = append(parts, name, keyText(r.write.fields[name]))
	}
	return request, joined(parts...)
}

// hashesDiffer reports whether two runs have different hashes that were made with one key.
func hashesDiffer(runs []*Run) bool {
	hashes := map[string]string{}
	for _, r := range runs {
		key, hash, ok := strings.Cut(r.write.request, ":")
		if first, known := hashes[key]; ok && known && first != hash {
			return true
		}
		hashes[key] = hash
	}
	return false
}

func requestsDiffer(runs []*Run, calls map[idempotency.ID]*Run) bool {
	var callers []*Run
	for _, r := range runs {
		if call := calls[r.StepOf]; call != nil {
			callers = append(callers, call)
		}
	}
	first := runs[0]
	return hashesDiffer(runs) || hashesDiffer(callers) || slices.ContainsFunc(runs, func(r *Run) bool {
		return !maps.Equal(r.write.fields, first.write.fields) || r.write.request == entryjson.RequestIsIntent && r.ID != first.ID
	})
}

// compare finds for each action those that may be the same.
func compare(actions []*Action) {
	byID := map[idempotency.ID][]*Action{}
	for _, a := range actions {
		for _, r := range a.Runs {
			if same := byID[r.ID]; !r.ID.IsZero() && len(same) < maxOthers && !slices.Contains(same, a) {
				byID[r.ID] = append(same, a)
			}
		}
	}
	for _, a := range actions {
		for _, r := range a.Runs {
			for _, other := range byID[r.ID] {
				a.compareWith(other, SameKey)
			}
		}
		if len(actions) > MaxCompared {
			a.suspect(TooMany, nil)
			continue
		}
		for _, other := range actions {
			a.compareWith(other, a.write.resemblance(other.write))
		}
	}
}

func (a *Action) compareWith(other *Action, why Doubt) {
	if why != Certain && other != a && a.AtMost > 0 && other.AtMost > 0 {
		a.suspect(why, other.Runs)
	}
}

// suspect keeps the first doubt, and the runs of all.
func (a *Action) suspect(why Doubt, others []*Run) {
	if a.Doubt == Certain {
		a.Doubt = why
	}
	for _, r := range others {
		if len(a.Others) == maxOthers {
			break
		}
		if r.Effect != None && !slices.Contains(a.Others, r) && !slices.ContainsFunc(a.Runs, r.isSame) {
			a.Others = append(a.Others, r)
		}
	}
}

func (r *Run) isSame(other *Run) bool { return r.ID == other.ID && r.Attempt == other.Attempt }

// Fields returns those of a run that [Find] has returned.
func (r *Run) Fields() map[string]string {
	if r.write == nil {
		return nil
	}
	return r.write.fields
}
