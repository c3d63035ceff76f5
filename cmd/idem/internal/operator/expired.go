package operator

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// correctJournal settles an attempt whose record has expired, so that "find" stops going by what
// the attempt said of itself. It returns refusal if the journal has no such attempt to correct.
func (r *resolver) correctJournal(ctx context.Context, d Decision, refusal error) (Resolution, error) {
	v := Resolution{ID: d.ID, Attempt: d.attempt(), Verdict: idempotency.VerdictResolvedDidNotHappen, Next: history.NextNotChecked, Expired: true, Elsewhere: d.Elsewhere}
	if r.backend.Journal == nil || v.Attempt == "" || r.many {
		return v, refusal
	}
	trail, err := history.Follow(ctx, r.backend.Journal, []idempotency.ID{d.ID}, time.Time{})
	if err != nil {
		return v, err
	}
	i := slices.IndexFunc(trail.Runs, func(run *history.Run) bool { return run.Attempt == v.Attempt })
	if i < 0 {
		return v, refusal
	}
	run, status := trail.Runs[i], 0
	switch hadEffect := d.Happened && !d.Elsewhere; {
	case !hadEffect && run.Effect == history.None, hadEffect && (run.Effect == history.Done || run.Effect == history.Found):
		return v, refusal
	case hadEffect:
		v.Verdict = idempotency.VerdictResolvedHappenedLate
	default:
		status = http.StatusOK // as for an overruled result, so that it outweighs the run's own verdict
	}
	if len(d.Reason) > maxReasonBytes || len(d.By) > maxOperatorBytes {
		return v, invalid(fmt.Sprintf("a reason may have %d bytes, and a name %d", maxReasonBytes, maxOperatorBytes))
	}
	var operator idempotency.Owner
	rand.Read(operator[:])
	return v, r.backend.Journal.Append(ctx, idempotency.Entry{
		Time: time.Now().UTC(), ID: d.ID, Attempt: hex.EncodeToString(operator[:]), Replaces: v.Attempt, Operation: run.Operation, StepOf: run.StepOf, Step: run.Step,
		Front: entryjson.FrontJournal, Verdict: v.Verdict, Elsewhere: d.Elsewhere, Status: status, Reason: d.Reason, By: d.By,
	})
}

// The bounds that a guard sets for its own resolutions.
const (
	maxReasonBytes   = 4096
	maxOperatorBytes = 256
)

func (d Decision) attempt() string { return strings.ToLower(strings.TrimSpace(d.Attempt)) }
