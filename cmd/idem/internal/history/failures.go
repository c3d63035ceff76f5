package history

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency"
)

// SavedFailures yields the records whose retries get a failure that no operator supplied, with
// their operations. A store cannot list them, so the journal names the candidates and the store
// has the last word. An error ends the sequence.
func SavedFailures(ctx context.Context, j idempotency.Journal, lookup Lookup) iter.Seq2[idempotency.RecordInfo, error] {
	return func(yield func(idempotency.RecordInfo, error) bool) {
		candidates, err := mayHaveFailed(ctx, j)
		if err != nil {
			yield(idempotency.RecordInfo{}, err)
			return
		}
		for id, operation := range candidates {
			switch info, err := lookup(ctx, id); {
			case errors.Is(err, idempotency.ErrNotFound), errors.Is(err, idempotency.ErrRecordUnreadable):
			case err != nil:
				yield(info, fmt.Errorf("look up record %s: %w", id, err))
				return
			case info.State == idempotency.StateDone && !info.Final:
				if info.Operation = operation; !yield(info, nil) {
					return
				}
			}
		}
	}
}

// mayHaveFailed returns the operation of each record that had a failure, or a run with no known
// end. Its memory does not grow with the runs that succeeded.
func mayHaveFailed(ctx context.Context, j idempotency.Journal) (map[idempotency.ID]string, error) {
	type run struct {
		id        idempotency.ID
		operation string
	}
	candidates, unended := map[idempotency.ID]string{}, map[string]run{}
	for e, err := range j.Search(ctx, idempotency.Query{}) {
		if err != nil {
			return nil, err
		}
		if len(candidates)+len(unended) >= MaxRuns {
			return nil, fmt.Errorf("the journal has more than %d runs that may have failed; prune it", MaxRuns)
		}
		delete(unended, e.Attempt)
		saved := e.Verdict == idempotency.VerdictRan || e.Verdict == idempotency.VerdictReplayed || e.Verdict == idempotency.VerdictReconciled
		switch {
		case e.Verdict == idempotency.VerdictStarted:
			unended[strings.Clone(e.Attempt)] = run{e.ID, strings.Clone(e.Operation)}
		case saved && e.Status >= http.StatusBadRequest, e.Verdict == idempotency.VerdictUnknown:
			candidates[e.ID] = strings.Clone(e.Operation)
		}
	}
	for _, r := range unended {
		candidates[r.id] = r.operation
	}
	return candidates, nil
}
