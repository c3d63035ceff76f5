package history

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// OtherValues is the Subject of a run that [Find] has only for its key's sake. The
// journal cannot tell a key that was used again for something else from one whose
// maker takes two values for the same.
const OtherValues = "other values"

// Find returns the trail of every key that was used with all these fields, however
// each attempt spelled them.
func Find(ctx context.Context, j idempotency.Journal, fields map[string]string, operations Operations) (Trail, error) {
	q := idempotency.Query{Fields: map[string]string{}}
	for name, value := range fields {
		q.Fields[Clip(name)] = Clip(value)
	}
	accepted := map[idempotency.ID]bool{} // a mismatch shows that the record is another request's
	subject := func(e idempotency.Entry) (string, bool) {
		if sameValues(q.Fields, e.Fields) {
			return "", operations.Match(e.Operation)
		}
		return OtherValues, operations.Match(e.Operation) && accepted[e.ID] && e.Verdict != verdictMismatch
	}
	t := newTracker(subject)
	t.calls = accepted

	var ids []idempotency.ID
	for e, err := range j.Search(ctx, q) {
		switch {
		case err != nil, !operations.Match(e.Operation):
		case len(ids) == MaxAttempts:
			err = errTooMany
		case e.ID.IsZero():
			err = t.add(e, true)
		default:
			was, known := accepted[e.ID]
			if accepted[e.ID] = was || e.Verdict != verdictMismatch; !known {
				ids = append(ids, e.ID)
			}
		}
		if err != nil {
			return Trail{}, err
		}
	}

	ours := map[idempotency.ID]bool{} // for resolutions, which have no fields
	err := searchRecords(ctx, j, ids, time.Time{}, func(e idempotency.Entry) error {
		_, shown := subject(e)
		switch kind := kindOf(e.Verdict); {
		case kind == Resolved:
			shown = ours[e.ID]
		case kind == Ran || e.Verdict == verdictOutcomeUnknown:
			ours[e.ID] = shown
		}
		return t.add(e, shown)
	})
	if err != nil {
		return Trail{}, err
	}
	return t.finish(), nil
}

// A Tally says how often the runs that [Find] returned had their effect.
type Tally struct {
	AtLeast, AtMost int

	// Repeats is how often one operation by one caller surely took effect, and Actions how
	// many such pairs may have. Paying an invoice and mailing it are not a repeat, and two
	// tenants may each have an A-7.
	Repeats, Actions int

	OtherValues bool // runs with other values count towards AtMost
	Partly      bool // a call may be partly done
}

// TallyOf counts a call and its steps as one effect. A step that two calls have done is still a repeat.
func TallyOf(runs []*Run) (t Tally) {
	type action struct {
		operation, scope string
		step             int
	}
	group := func(runs []*Run) map[action][]*Run {
		actions := map[action][]*Run{}
		for _, r := range runs {
			if a := (action{r.Operation, r.Scope, r.Step}); r.Effect != None {
				actions[a] = append(actions[a], r)
			}
		}
		return actions
	}
	sure := slices.DeleteFunc(slices.Clone(runs), func(r *Run) bool { return r.Subject == OtherValues })
	for _, runs := range group(sure) {
		least, _ := Bounds(runs)
		t.Repeats = max(t.Repeats, least)
	}
	sure = Writes(sure)
	least, most := Bounds(sure)
	if t.AtLeast = least; t.Repeats > 1 {
		t.AtLeast = max(least, t.Repeats)
	}
	_, t.AtMost = Bounds(Writes(runs))
	t.Actions, t.OtherValues, t.AtMost = len(group(sure)), t.AtMost > most, max(t.AtMost, t.AtLeast)
	t.Partly = slices.ContainsFunc(sure, (*Run).MayBePartlyDone)
	return t
}

// sameValues reports whether got has each of want, in any spelling.
func sameValues(want, got map[string]string) bool {
	for name, value := range want {
		if got[name] != value && !isRespelling(value, got[name]) {
			return false
		}
	}
	return true
}

// respelled reports whether b has one of a's values in another spelling.
func respelled(a, b map[string]string) bool {
	for name, value := range a {
		if isRespelling(value, b[name]) {
			return true
		}
	}
	return false
}

// isRespelling reports whether two texts that differ give an intent the same key,
// as 1e3 and 1000 do.
func isRespelling(a, b string) bool { return a != b && valueKey(a) != "" && valueKey(a) == valueKey(b) }

// valueKey is empty for text that has only one spelling.
func valueKey(value string) string {
	if !json.Valid([]byte(value)) {
		return ""
	}
	id, err := intent.Spec{Fields: []string{"v"}}.JSON([]byte(`{"v":`+value+`}`), nil)
	if err != nil {
		return ""
	}
	return id.Key
}
