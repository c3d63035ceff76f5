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
