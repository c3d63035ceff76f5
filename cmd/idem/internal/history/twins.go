package history

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

// twinWindow is how long before a run another may have begun, and still be its twin.
const twinWindow = 24 * time.Hour

// Twins are the other runs of what a record's latest run was to do.
type Twins struct {
	// Done has had the effect: under another key, under none, or as an earlier attempt whose effect
	// was found late. If the record is freed, its retry does the work a second time.
	Done *Run

	// Freed was settled as not having happened, under another key that a retry can still take.
	Freed *Run

	// Elsewhere says that the record's run has been settled as done by another.
	Elsewhere bool
}

// FindTwins returns the twins of each of some records.
func FindTwins(ctx context.Context, j idempotency.Journal, ids []idempotency.ID) (map[idempotency.ID]Twins, error) {
	runs, err := describedRuns(ctx, j, ids, nil)
	if err != nil {
		return nil, err
	}
	latest, twins := map[idempotency.ID]*Run{}, map[idempotency.ID]Twins{}
	for _, r := range runs {
		latest[r.ID], twins[r.ID] = r, Twins{Done: r.earlierFoundLate(), Elsewhere: r.elsewhere}
	}
	maps.DeleteFunc(latest, func(_ idempotency.ID, r *Run) bool { return r.Step > 0 || len(r.write.fields) == 0 })
	if len(latest) == 0 {
		return twins, nil
	}
	others, err := runsLike(ctx, j, slices.Collect(maps.Values(latest)))
	if err != nil {
		return nil, err
	}
	byMark, last := map[string][]*Run{}, map[idempotency.ID]*Run{}
	for _, r := range others {
		for _, mark := range r.write.marks() {
			if len(byMark[mark]) < MaxSharing {
				byMark[mark] = append(byMark[mark], r)
			}
		}
		last[r.ID] = r
	}
	for id, r := range latest {
		found := twins[id]
		for _, mark := range r.write.marks() {
			for _, other := range byMark[mark] {
				switch {
				case other.ID == id || other.Began.Before(r.Began.Add(-twinWindow)):
				case !r.write.mayShareCaller(other.write) || hashesDiffer([]*Run{r, other}):
				case other.Effect == Done || other.Effect == Found || other.Effect == Unknown && other.foundLate:
					found.Done = other
				case other.Effect == None && other.Witness == Operator && !other.elsewhere && last[other.ID] == other:
					found.Freed = other
				}
			}
		}
		twins[id] = found
	}
	return twins, nil
}

// earlierFoundLate returns the run before r under its key whose effect was found late, if no run since has had one.
func (r *Run) earlierFoundLate() *Run {
	earlier := r.previous
	for earlier != nil && earlier.Effect == None {
		earlier = earlier.previous
	}
	if earlier == nil || !earlier.foundLate {
		return nil
	}
	return earlier
}

// marks returns texts of which an equal write has one at least, whoever its caller: by its fields
// and, since the labels may have changed meanwhile, by its request's hash.
func (w write) marks() []string {
	w.scope = ""
	if w.request == "" || w.request == entryjson.RequestIsIntent {
		return []string{w.key()}
	}
	return []string{w.key(), joined(w.operation, w.request)}
}

// runsLike returns the runs of each key that has had a write with a mark of one of runs, and such runs without a key.
func runsLike(ctx context.Context, j idempotency.Journal, runs []*Run) ([]*Run, error) {
	since := slices.MinFunc(runs, func(a, b *Run) int { return a.Began.Compare(b.Began) }).Began.Add(-twinWindow)
	wanted, whole, single := map[string]bool{}, map[string]idempotency.Query{}, map[string]bool{}
	for _, r := range runs {
		q := idempotency.Query{Since: since}
		for _, text := range r.write.fields {
			q.Like = append(q.Like, itemsToAsk(text)...)
		}
		q.Like = q.Like[:min(len(q.Like), maxItemsAsked)]
		for _, mark := range r.write.marks() {
			wanted[mark] = true
		}
		for _, item := range q.Like {
			single[item] = true
		}
		whole[r.write.key()] = q
	}
	ids := map[idempotency.ID]bool{}
	var keyless []idempotency.Entry
	consider := func(e idempotency.Entry) error {
		switch {
		case len(e.Fields) == 0 || !slices.ContainsFunc(writeOf(e).marks(), func(mark string) bool { return wanted[mark] }):
		case len(ids)+len(keyless) >= MaxAttempts:
			return errTooMany
		case e.ID.IsZero():
			keyless = append(keyless, e)
		default:
			ids[e.ID] = true
		}
		return nil
	}
	queries := slices.Collect(maps.Values(whole))
	if isFile(j) {
		queries, single = []idempotency.Query{{Since: since}}, nil
	}
	if err := visitAll(ctx, j, consider, queries...); err != nil {
		return nil, err
	}
	for item := range single { // for a write that has fewer fields
		if err := visitSome(ctx, j, idempotency.Query{Since: since, Like: []string{item}}, MaxSharing, consider); err != nil {
			return nil, err
		}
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
