package history

import (
	"context"
	"net/http"
	"slices"

	"github.com/idempotency/idempotency"
)

// unlabelledSample is how many entries are read to see whether an operation ran without fields.
const unlabelledSample = 1000

// RanWithoutFields reports whether the operation of r, which [Find] has returned, may have had an effect for
// its caller that no search can find, as before its route had labels. It samples from a day before r.
func RanWithoutFields(ctx context.Context, j idempotency.Journal, r *Run) (bool, error) {
	l := NewLedger(func(e idempotency.Entry) (string, bool) {
		return "", len(e.Fields) == 0 && e.Request == "" && e.Step == 0 && e.ID != r.ID && e.Operation == r.Operation && r.write.mayShareCaller(&write{scope: e.Scope})
	})
	if err := visitSome(ctx, j, idempotency.Query{Since: r.Began.Add(-twinWindow)}, unlabelledSample, l.Add); err != nil {
		return false, err
	}
	return slices.ContainsFunc(l.Finish(), func(other *Run) bool {
		refused := other.Effect == Failed && other.Status < http.StatusInternalServerError
		return other.Effect != None && !refused
	}), nil
}
