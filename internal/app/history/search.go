package history

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/idempotency/idempotency"
)

const (
	// MaxEntries is how many entries [Entries] and [Find] hold.
	MaxEntries = 1_000_000

	// MaxValueBytes is the length to which the guard cuts a field's name and value.
	MaxValueBytes = 256

	// fewIDs is how many searches by id cost less than one that reads everything.
	fewIDs = 8
)

var errTooMany = fmt.Errorf("more than %d entries of the journal match; ask for less", MaxEntries)

// Clip cuts a value as the guard does before it writes it to the journal.
func Clip(s string) string {
	s = strings.ToValidUTF8(s[:min(len(s), MaxValueBytes+utf8.UTFMax)], "\uFFFD")
	if len(s) <= MaxValueBytes {
		return s
	}
	end := MaxValueBytes
	for !utf8.RuneStart(s[end]) {
		end--
	}
	return s[:end]
}

// Operations selects operations by name, where * stands for any text without a
// slash. An empty list selects all.
type Operations []string

// Match reports whether o selects the operation.
func (o Operations) Match(operation string) bool {
	return len(o) == 0 || slices.ContainsFunc(o, func(pattern string) bool {
		ok, _ := path.Match(pattern, operation) // what is no pattern may still be a name
		return ok || pattern == operation
	})
}

// A Period includes Since and excludes Until. Either may be zero.
type Period struct{ Since, Until time.Time }

// Has reports whether t is in p.
func (p Period) Has(t time.Time) bool {
	return !t.Before(p.Since) && (p.Until.IsZero() || t.Before(p.Until))
}

// Entries returns the entries of some records, from a time on. Those of one
// record are in the journal's order.
func Entries(ctx context.Context, j idempotency.Journal, ids []idempotency.ID, since time.Time) ([]idempotency.Entry, error) {
	var queries []idempotency.Query
	wanted := map[idempotency.ID]bool{}
	for _, id := range ids {
		if !id.IsZero() && !wanted[id] {
			wanted[id], queries = true, append(queries, idempotency.Query{ID: id, Since: since})
		}
	}
	if len(queries) > fewIDs {
		queries = []idempotency.Query{{Since: since}}
	}
	var entries []idempotency.Entry
	for _, q := range queries {
		for e, err := range j.Search(ctx, q) {
			switch {
			case err != nil:
				return nil, err
			case len(entries) == MaxEntries:
				return nil, errTooMany
			case wanted[e.ID]:
				entries = append(entries, e)
			}
		}
	}
	return entries, nil
}

// Runs returns the runs among the entries, oldest first.
func Runs(entries []idempotency.Entry) ([]*Run, error) {
	return runsOf(entries, func(idempotency.Entry) (string, bool) { return "", true })
}

func runsOf(entries []idempotency.Entry, subject func(idempotency.Entry) (string, bool)) ([]*Run, error) {
	l := NewLedger(subject)
	for _, e := range entries {
		if err := l.Add(e); err != nil {
			return nil, err
		}
	}
	runs := l.Finish()
	slices.SortStableFunc(runs, func(a, b *Run) int { return a.Began.Compare(b.Began) })
	return runs, nil
}
