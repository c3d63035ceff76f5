package history

import (
	"context"
	"math"
	"path"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/idempotency/idempotency"
)

const (
	// MaxValueBytes is the length to which the guard cuts a field's name and value.
	MaxValueBytes = 256

	// These are how many searches by id cost less than one that decodes everything.
	// A file has no index, but is skimmed for an id far faster than it is decoded.
	fewIDsInFile  = 16
	fewIDsIndexed = 10_000
)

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

// Begins returns the time of the journal's first entry, or zero if it has none. It
// says nothing of earlier times, whether it was pruned or did not exist.
func Begins(ctx context.Context, j idempotency.Journal) (time.Time, error) {
	for e, err := range j.Search(ctx, idempotency.Query{}) {
		return e.Time.UTC(), err
	}
	return time.Time{}, nil
}

// isFile reports whether a journal lacks an index, so that one reading of all of it costs less than several searches.
func isFile(j idempotency.Journal) bool {
	_, ok := j.(*idempotency.FileJournal)
	return ok
}

func visitAll(ctx context.Context, j idempotency.Journal, visit func(idempotency.Entry) error, queries ...idempotency.Query) error {
	for _, q := range queries {
		if err := visitSome(ctx, j, q, math.MaxInt, visit); err != nil {
			return err
		}
	}
	return nil
}

func visitSome(ctx context.Context, j idempotency.Journal, q idempotency.Query, limit int, visit func(idempotency.Entry) error) error {
	for e, err := range j.Search(ctx, q) {
		if err == nil {
			err = visit(e)
		}
		if limit--; err != nil || limit == 0 {
			return err
		}
	}
	return nil
}

// searchRecords visits the entries of some records, from a time on. Those of one
// record are in the journal's order.
func searchRecords(ctx context.Context, j idempotency.Journal, ids []idempotency.ID, since time.Time, visit func(idempotency.Entry) error) error {
	wanted, queries := queriesFor(j, ids, func(id idempotency.ID) idempotency.Query { return idempotency.Query{ID: id, Since: since} })
	return visitAll(ctx, j, func(e idempotency.Entry) error {
		if !wanted[e.ID] {
			return nil
		}
		return visit(e)
	}, queries...)
}

// queriesFor returns the set of ids, and a query for each or, if that costs less, the one for the zero id.
func queriesFor(j idempotency.Journal, ids []idempotency.ID, query func(idempotency.ID) idempotency.Query) (wanted map[idempotency.ID]bool, queries []idempotency.Query) {
	wanted = map[idempotency.ID]bool{}
	for _, id := range ids {
		if !id.IsZero() && !wanted[id] {
			wanted[id], queries = true, append(queries, query(id))
		}
	}
	if len(queries) > fewIDsIndexed || isFile(j) && len(queries) > fewIDsInFile {
		queries = []idempotency.Query{query(idempotency.ID{})}
	}
	return wanted, queries
}
