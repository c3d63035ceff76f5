package history

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

const (
	// ShortID is how many digits of an id pages show, and the fewest that find a record.
	ShortID = 8

	// MaxRecordsOfKey bounds the records that one key or short id finds.
	MaxRecordsOfKey = 100

	// MaxSharing is how many entries are read for each of a record's values. A value
	// that has more, as a currency would, does not say which action it is.
	MaxSharing = 1000

	// runScope is what "idem run" puts before a command's name.
	runScope = "(run) "
)

// ScopesOf returns the scopes that a name may stand for, besides those behind a proxy's name.
func ScopesOf(name string) []string {
	switch name {
	case "":
		return []string{"", idempotency.SingleCaller(nil)}
	case "single":
		return []string{name, runScope + name, idempotency.SingleCaller(nil)}
	}
	return []string{name, runScope + name}
}

func scopeHashes(name string) map[string]bool {
	hashes := map[string]bool{}
	for _, scope := range ScopesOf(name) {
		if scope != "" {
			hashes[idempotency.ScopeHash(scope)] = true
		}
	}
	return hashes
}

// IsIDPrefix reports whether text may be an id, or enough of its start.
func IsIDPrefix(text string) bool {
	return len(text) >= ShortID && len(text) <= len(idempotency.ID{}.String()) && strings.Trim(text, "0123456789abcdefABCDEF") == ""
}

// FirstEntries returns the first entry of each record that a query selects, in a scope or,
// if that is empty, in any.
func FirstEntries(ctx context.Context, j idempotency.Journal, q idempotency.Query, scope string) (first []idempotency.Entry, _ error) {
	scopes := scopeHashes(scope)
	for e, err := range j.Search(ctx, q) {
		if err != nil {
			return nil, err
		}
		if scope != "" && !scopes[e.Scope] && !scopes[e.BareScope] || slices.ContainsFunc(first, func(f idempotency.Entry) bool { return f.ID == e.ID }) {
			continue
		}
		if first = append(first, e); len(first) == MaxRecordsOfKey || !q.ID.IsZero() {
			break
		}
	}
	return first, nil
}

// matchRecord takes a record, and the writes that may be the same action as its latest run.
func (f *finder) matchRecord(ctx context.Context, id idempotency.ID) error {
	var latest idempotency.Entry
	err := visitAll(ctx, f.journal, func(e idempotency.Entry) error {
		if len(e.Fields) > 0 && (kindOf(e.Verdict) == Ran || latest.ID.IsZero() && e.Verdict != verdictMismatch) {
			latest = e
		}
		return f.add(e, true)
	}, idempotency.Query{ID: id})
	if err != nil || latest.ID.IsZero() {
		return err
	}

	own, limit := writeOf(latest), len(f.matches)+MaxSharing
	compare := func(e idempotency.Entry) error {
		if e.ID == id || len(e.Fields) == 0 || kindOf(e.Verdict) != Ran {
			return nil
		}
		other := writeOf(e)
		if own.resemblance(other) != Certain && len(f.matches) < limit {
			return f.add(e, true)
		}
		for name, v := range other.values {
			if v.cut && own.mayShareCaller(other) && len(f.cutLists) < maxNamesNoted {
				f.cutLists[cutList{name, e.Scope}] = true
			}
			if own.operation == other.operation && own.mayShareCaller(other) && v.overlaps(own.values[name]) {
				f.noteSharing(name, e.Attempt)
			}
		}
		return nil
	}
	for name := range own.values {
		f.names[name] = true
	}

	// Each value alone may be too common to reach the write that has them all.
	var items []string
	for _, name := range slices.Sorted(maps.Keys(latest.Fields)) {
		items = append(items, itemsToAsk(cmp.Or(latest.Lists[name], latest.Fields[name]))...)
	}
	queries := []idempotency.Query{{Fields: latest.Fields}, {Like: items[:min(len(items), maxItemsAsked)]}, {Like: []string{intent.CutItem}}}
	for name, text := range latest.Fields {
		for _, item := range intent.Items(cmp.Or(latest.Lists[name], text)) {
			queries = append(queries, idempotency.Query{Like: []string{item}})
		}
	}
	if isFile(f.journal) && len(queries) > fewIDsInFile {
		return visitAll(ctx, f.journal, compare, idempotency.Query{})
	}
	for _, q := range queries {
		if err := visitSome(ctx, f.journal, q, MaxSharing, compare); err != nil {
			return err
		}
	}
	return nil
}

func (f *finder) noteSharing(name, attempt string) {
	if f.sharing[name] == nil {
		f.sharing[name] = map[string]bool{}
	}
	if len(f.sharing[name]) < MaxSharing {
		f.sharing[name][strings.Clone(attempt)] = true
	}
}
