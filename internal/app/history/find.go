package history

import (
	"context"
	"encoding/json"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/intent"
)

// OtherValues is the Subject of a run that [Find] has only for its key's sake. The
// journal cannot tell a key that was used again for something else from one whose
// maker takes two values for the same.
const OtherValues = "other values"

// Find returns the attempts under every key that was used with all these fields,
// however each spelled them; and the runs among them.
func Find(ctx context.Context, j idempotency.Journal, fields map[string]string, operations Operations) ([]Attempt, []*Run, error) {
	q := idempotency.Query{Fields: map[string]string{}}
	for name, value := range fields {
		q.Fields[Clip(name)] = Clip(value)
	}

	var ids []idempotency.ID
	var shown []idempotency.Entry
	accepted := map[idempotency.ID]bool{} // a mismatch shows that the record is another request's
	for e, err := range j.Search(ctx, q) {
		switch {
		case err != nil:
			return nil, nil, err
		case len(ids)+len(shown) == MaxEntries:
			return nil, nil, errTooMany
		case !operations.Match(e.Operation):
		case e.ID.IsZero():
			shown = append(shown, e)
		default:
			ids = append(ids, e.ID)
			accepted[e.ID] = accepted[e.ID] || e.Verdict != verdictMismatch
		}
	}
	subject := func(e idempotency.Entry) (string, bool) {
		if sameValues(q.Fields, e.Fields) {
			return "", operations.Match(e.Operation)
		}
		return OtherValues, operations.Match(e.Operation) && accepted[e.ID] && e.Verdict != verdictMismatch
	}

	entries, err := Entries(ctx, j, ids, time.Time{})
	if err != nil {
		return nil, nil, err
	}
	ours := map[idempotency.ID]bool{} // for resolutions, which have no fields
	for _, e := range entries {
		_, ok := subject(e)
		switch kind := kindOf(e.Verdict); {
		case kind == Resolved:
			ok = ours[e.ID]
		case kind == Ran || e.Verdict == verdictOutcomeUnknown:
			ours[e.ID] = ok
		}
		if ok {
			shown = append(shown, e)
		}
	}
	runs, err := runsOf(entries, subject)
	return Fold(shown), runs, err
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
