package history

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"github.com/idempotency/idempotency"
)

// SavedFailures yields the records whose retries get a failure. A store cannot
// list them, so the journal names the candidates and the store has the last word.
// An error ends the sequence.
func SavedFailures(ctx context.Context, j idempotency.Journal, lookup Lookup) iter.Seq2[idempotency.RecordInfo, error] {
	return func(yield func(idempotency.RecordInfo, error) bool) {
		l := NewLedger(func(idempotency.Entry) (string, bool) { return "", true })
		for e, err := range j.Search(ctx, idempotency.Query{}) {
			if err == nil {
				err = l.Add(e)
			}
			if err != nil {
				yield(idempotency.RecordInfo{}, err)
				return
			}
		}
		seen := map[idempotency.ID]bool{}
		for _, r := range l.Finish() {
			if seen[r.ID] || r.Effect == None || r.Effect != Unknown && effectOf(r.Status) != Failed {
				continue
			}
			seen[r.ID] = true
			switch info, err := lookup(ctx, r.ID); {
			case errors.Is(err, idempotency.ErrNotFound), errors.Is(err, idempotency.ErrRecordUnreadable):
			case err != nil:
				yield(info, fmt.Errorf("look up record %s: %w", r.ID, err))
				return
			case info.State == idempotency.StateDone && effectOf(info.Response.Status) == Failed && !yield(info, nil):
				return
			}
		}
	}
}
