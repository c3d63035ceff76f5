package operator

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// A Located is a record that a key or an id stands for.
type Located struct {
	ID        idempotency.ID
	ByKey     bool
	Operation string // if the journal has it
	Fields    map[string]string
}

// Locate returns the records that a text names: as an id, as the start of one, or as a caller's key.
func (s *Sources) Locate(ctx context.Context, text, scope string) ([]Located, error) {
	byID, err := s.LocateID(ctx, text)
	if err != nil {
		return nil, err
	}
	byKey, err := s.LocateKey(ctx, text, scope)
	return append(byKey, byID...), err
}

// LocateID returns the records whose id starts with a text of 8 digits or more.
func (s *Sources) LocateID(ctx context.Context, text string) ([]Located, error) {
	if !history.IsIDPrefix(text) {
		return nil, nil
	}
	if id, err := idempotency.ParseID(text); err == nil {
		return s.locateExactly(ctx, id)
	}
	prefix := strings.ToLower(text)
	return s.locate(ctx, idempotency.Query{IDPrefix: prefix}, "", func(info idempotency.RecordInfo) bool { return strings.HasPrefix(info.ID.String(), prefix) })
}

// LocateKey returns the records of a caller's key, in a scope or, if that is empty, in any.
func (s *Sources) LocateKey(ctx context.Context, key, scope string) ([]Located, error) {
	keys := []string{key}
	if len(key) > 2 && key[0] == '"' && key[len(key)-1] == '"' { // as its header has it
		keys = append(keys, key[1:len(key)-1])
	}
	var found []Located
	for _, key := range keys {
		more, err := s.locate(ctx, idempotency.Query{KeyHash: idempotency.KeyHash(key)}, scope, func(info idempotency.RecordInfo) bool {
			bare, _, _ := strings.Cut(info.Work.Scope, "\n")
			return info.Work.Key == key && (scope == "" || slices.Contains(history.ScopesOf(scope), bare))
		})
		if err != nil {
			return nil, err
		}
		found = append(found, more...)
		for _, scope := range history.ScopesOf(scope) {
			if id := idempotency.RecordID(scope, key); !slices.ContainsFunc(found, func(l Located) bool { return l.ID == id }) {
				if more, err = s.locateExactly(ctx, id); err != nil {
					return nil, err
				}
				found = append(found, more...)
			}
		}
	}
	for i := range found {
		found[i].ByKey = true
	}
	return found, nil
}

func (s *Sources) locateExactly(ctx context.Context, id idempotency.ID) ([]Located, error) {
	if id.IsZero() {
		return nil, nil
	}
	if found, err := s.inJournal(ctx, idempotency.Query{ID: id}, ""); err != nil || len(found) > 0 {
		return found, err
	}
	switch info, err := s.Lookup(ctx, id); {
	case err == nil, errors.Is(err, idempotency.ErrRecordUnreadable), info.State == idempotency.StateFreed:
		return []Located{{ID: id, Operation: info.Operation}}, nil
	case errors.Is(err, idempotency.ErrNotFound), errors.Is(err, history.ErrNoStore):
		return nil, nil
	default:
		return nil, err
	}
}

// locate asks the journal and then, if that has nothing, the unfinished records, which may be another journal's.
func (s *Sources) locate(ctx context.Context, q idempotency.Query, scope string, fits func(idempotency.RecordInfo) bool) ([]Located, error) {
	found, err := s.inJournal(ctx, q, scope)
	if err != nil || len(found) > 0 {
		return found, err
	}
	g, err := s.Store(ctx)
	if err != nil {
		return nil, nil //nolint:nilerr // a look-up warns of a store that is missing
	}
	for info, err := range g.List(ctx) {
		if err != nil {
			s.Warn("the unfinished records cannot be searched: " + err.Error())
			break
		}
		if fits(info) && len(found) < history.MaxRecordsOfKey {
			found = append(found, Located{ID: info.ID, Operation: info.Operation})
		}
	}
	return found, nil
}

func (s *Sources) inJournal(ctx context.Context, q idempotency.Query, scope string) ([]Located, error) {
	journal, err := s.Journal(ctx)
	if err != nil {
		return nil, nil //nolint:nilerr // the store alone may do, and what shows a record warns of that
	}
	entries, err := history.FirstEntries(ctx, journal, q, scope)
	return ViewAll(entries, func(e idempotency.Entry) Located { return Located{ID: e.ID, Operation: e.Operation, Fields: e.Fields} }), err
}
