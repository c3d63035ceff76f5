package history

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
)

// twinWindow is how long before a run another may have begun, and still be its twin.
const twinWindow = 24 * time.Hour

// Twins returns, for each of some records, a run that has done what the record's latest run was to
// do, under another key or none. If such a record is freed, its retry does the work a second time.
func Twins(ctx context.Context, j idempotency.Journal, ids []idempotency.ID) (map[idempotency.ID]*Run, error) {
	runs, err := describedRuns(ctx, j, ids, nil)
	if err != nil {
		return nil, err
	}
	latest := map[idempotency.ID]*Run{}
	for _, r := range runs {
		latest[r.ID] = r
	}
	maps.DeleteFunc(latest, func(_ idempotency.ID, r *Run) bool { return r.Step > 0 || len(r.write.fields) == 0 })
	if len(latest) == 0 {
		return nil, nil
	}
	others, err := runsLike(ctx, j, slices.Collect(maps.Values(latest)))
	if err != nil {
		return nil, err
	}
	done := map[string][]*Run{}
	for _, r := range others {
		if key := r.write.keyOfAnyCaller(); (r.Effect == Done || r.Effect == Found) && len(done[key]) < MaxSharing {
			done[key] = append(done[key], r)
		}
	}
	twins := map[idempotency.ID]*Run{}
	for id, r := range latest {
		for _, other := range done[r.write.keyOfAnyCaller()] {
			if other.ID != id && other.Began.After(r.Began.Add(-twinWindow)) && r.write.mayShareCaller(other.write) && !hashesDiffer([]*Run{r, other}) {
				twins[id] = other
			}
		}
	}
	return twins, nil
}

// runsLike returns the runs of each key that has run with the operation and the fields of one of runs, and such runs without a key.
func runsLike(ctx context.Context, j idempotency.Journal, runs []*Run) ([]*Run, error) {
	since := slices.MinFunc(runs, func(a, b *Run) int { return a.Began.Compare(b.Began) }).Began.Add(-twinWindow)
	wanted := map[string]idempotency.Query{}
	for _, r := range runs {
		q := idempotency.Query{Since: since}
		for _, text := range r.write.fields {
			q.Like = append(q.Like, itemsToAsk(text)...)
		}
		q.Like = q.Like[:min(len(q.Like), maxItemsAsked)]
		wanted[r.write.keyOfAnyCaller()] = q
	}
	queries := slices.Collect(maps.Values(wanted))
	if isFile(j) && len(queries) > fewIDsInFile {
		queries = []idempotency.Query{{Since: since}}
	}
	ids := map[idempotency.ID]bool{}
	var keyless []idempotency.Entry
	err := visitAll(ctx, j, func(e idempotency.Entry) error {
		if len(e.Fields) == 0 {
			return nil
		}
		switch _, ok := wanted[writeOf(e).keyOfAnyCaller()]; {
		case !ok:
		case len(ids)+len(keyless) >= MaxAttempts:
			return errTooMany
		case e.ID.IsZero():
			keyless = append(keyless, e)
		default:
			ids[e.ID] = true
		}
		return nil
	}, queries...)
	if err != nil {
		return nil, err
	}
	return describedRuns(ctx, j, slices.Collect(maps.Keys(ids)), keyless)
}

// describedRuns returns the runs of some records and of some entries without a key, each with its write.
func describedRuns(ctx context.Context, j idempotency.Journal, ids []idempotency.ID, keyless []idempotency.Entry) ([]*Run, error) {
	l := NewLedger(func(idempotency.Entry) (string, bool) { return "", true })
	l.describes = true
	for _, e := range keyless {
		if err := l.Add(e); err != nil {
			return nil, err
		}
	}
	if err := searchRecords(ctx, j, ids, time.Time{}, l.Add); err != nil {
		return nil, err
	}
	return l.Finish(), nil
}
