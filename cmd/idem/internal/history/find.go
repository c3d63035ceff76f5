package history

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// OtherValues is the Subject of a run that [Find] has only for its key's sake. The
// journal cannot tell a key that was used again for something else from one whose
// maker takes two values for the same.
const OtherValues = "other values"

// AnyName stands in [Search.Fields] for whichever field has the value.
const AnyName = ""

const (
	// maxSpellings bounds the exact searches for entries that are not indexed by likeness.
	maxSpellings = 16

	// Such entries cannot be asked for a value under any name, so it is tried under the
	// commonest names in a sample.
	maxNamesTried, sampleEntries = 12, 500

	// maxItemsAsked bounds the items of a list that a journal is asked for.
	maxItemsAsked = 64

	// maxNamesNoted bounds the names that are remembered of entries that do not match.
	maxNamesNoted = 1000
)

// A Search says what [Find] is to find.
type Search struct {
	Fields     map[string]string // all must match, each in any spelling
	Records    []idempotency.ID  // found too, with the writes that resemble theirs
	Operations Operations
	Scope      string // as its caller would give it; empty for any
}

// Matches are what a [Search] finds.
type Matches struct {
	Trail

	Elsewhere []string       // other names, under which a value is that was not looked at
	CutList   string         // the name of a list that may hold a value, in the part that was not kept
	Sharing   map[string]int // by field, the other actions' runs that have the same value as one of the Records
}

// A finder gathers the keys that a search matches, to then read all that was done under them.
type finder struct {
	Search
	journal idempotency.Journal
	wanted  map[string]value
	scopes  map[string]bool // the hashes that Scope stands for

	matches   []match
	known     map[idempotency.ID]int // the index of each key's match
	spellings []map[string]string    // of Fields, as entries have them
	names     map[string]bool        // under which the values were found
	elsewhere map[string]bool
	cutLists  map[cutList]bool
	sharing   map[string]map[string]bool // by field, the attempts
}

// A match is a key, or an entry that has none.
type match struct {
	id       idempotency.ID
	scope    string
	accepted bool // a mismatch shows that the record is another request's
	whole    bool // all under the key is wanted, whatever its values
	keyless  *idempotency.Entry
}

type cutList struct{ name, scope string }

// Find returns the trail of every key that a search matches, and of such writes without a key.
func Find(ctx context.Context, j idempotency.Journal, s Search) (Matches, error) {
	f := &finder{
		Search: s, journal: j, wanted: map[string]value{}, scopes: scopeHashes(s.Scope), known: map[idempotency.ID]int{},
		names: map[string]bool{}, elsewhere: map[string]bool{}, cutLists: map[cutList]bool{}, sharing: map[string]map[string]bool{},
	}
	for name, text := range s.Fields {
		f.wanted[Clip(name)] = valueOf(Clip(text))
	}
	err := f.matchFields(ctx)
	for _, id := range s.Records {
		if err == nil {
			err = f.matchRecord(ctx, id)
		}
	}
	if err != nil {
		return Matches{}, err
	}
	f.matches = slices.DeleteFunc(f.matches, func(m match) bool { return !f.inScope(m) })
	found := Matches{Elsewhere: slices.Sorted(maps.Keys(f.elsewhere)), CutList: f.cutList(), Sharing: map[string]int{}}
	for name, attempts := range f.sharing {
		found.Sharing[name] = len(attempts)
	}
	found.Trail, err = f.follow(ctx)
	return found, err
}

// inScope allows for a write without a key, which need not say who its caller is.
func (f *finder) inScope(m match) bool {
	return f.Scope == "" || m.whole || f.scopes[m.scope] || m.keyless != nil && m.scope == ""
}

func (f *finder) matchFields(ctx context.Context) error {
	if len(f.Fields) == 0 {
		return nil
	}
	var alike idempotency.Query
	exact := map[string]string{}
	for name, text := range f.Fields {
		exact[Clip(name)], alike.Like = Clip(text), append(alike.Like, itemsToAsk(Clip(text))...)
	}
	if err := visitAll(ctx, f.journal, f.consider, alike, idempotency.Query{Like: []string{intent.CutItem}}); err != nil || isFile(f.journal) {
		return err
	}
	queries, err := f.olderEntries(ctx, exact)
	if err != nil {
		return err
	}
	return visitAll(ctx, f.journal, f.consider, queries...)
}

func itemsToAsk(text string) []string {
	items := slices.DeleteFunc(intent.Items(text), func(item string) bool { return item == intent.CutItem })
	return items[:min(len(items), maxItemsAsked)]
}

// olderEntries returns the queries for what is indexed only as it was spelled: as it was
// asked for, and as newer entries have it.
func (f *finder) olderEntries(ctx context.Context, exact map[string]string) (queries []idempotency.Query, err error) {
	bare := exact[AnyName]
	if delete(exact, AnyName); len(exact) > 0 {
		f.noteSpelling(exact)
	}
	for _, fields := range f.spellings {
		queries = append(queries, idempotency.Query{Fields: fields})
	}
	if len(exact) > 0 {
		return queries, nil
	}
	names, err := commonNames(ctx, f.journal)
	for _, name := range names {
		queries = append(queries, idempotency.Query{Fields: map[string]string{name: bare}})
	}
	return queries, err
}

func (f *finder) noteSpelling(fields map[string]string) {
	if !slices.ContainsFunc(f.spellings, func(known map[string]string) bool { return maps.Equal(known, fields) }) {
		f.spellings = append(f.spellings, fields)
	}
}

// commonNames samples the journal's start and its last hour.
func commonNames(ctx context.Context, j idempotency.Journal) ([]string, error) {
	uses := map[string]int{}
	for _, since := range []time.Time{{}, time.Now().Add(-time.Hour)} {
		err := visitSome(ctx, j, idempotency.Query{Since: since}, sampleEntries, func(e idempotency.Entry) error {
			for name := range e.Fields {
				uses[name]++
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
	}
	names := slices.Sorted(maps.Keys(uses))
	slices.SortStableFunc(names, func(a, b string) int { return uses[b] - uses[a] })
	return names[:min(len(names), maxNamesTried)], nil
}

// consider takes an entry that may match, and may have been considered before.
func (f *finder) consider(e idempotency.Entry) error {
	if f.Scope != "" && f.scopes[e.BareScope] {
		f.scopes[e.Scope] = true // older entries have only this
	}
	if len(e.Fields) == 0 || !f.Operations.Match(e.Operation) {
		return nil
	}
	w := writeOf(e)
	spelling, ok := f.fieldsIn(w)
	if !ok {
		f.noteNearMiss(e, w)
		return nil
	}
	for name := range spelling {
		f.names[name] = true
	}
	if len(f.spellings) < maxSpellings {
		f.noteSpelling(spelling)
	}
	return f.add(e, false)
}

// fieldsIn returns the fields of w that have the wanted values, if it has them all.
func (f *finder) fieldsIn(w *write) (spelling map[string]string, ok bool) {
	for wantedName, wanted := range f.wanted {
		ok = false
		for name, v := range w.values {
			if v.holds(wanted) && (v.list || namesAlike(wantedName, name)) {
				if spelling == nil {
					spelling = map[string]string{}
				}
				spelling[name], ok = w.fields[name], true
			}
		}
		if !ok {
			break
		}
	}
	return spelling, ok
}

// noteNearMiss remembers why an entry that does not match might have.
func (f *finder) noteNearMiss(e idempotency.Entry, w *write) {
	for name, v := range w.values {
		if v.cut && kindOf(e.Verdict) == Ran && len(f.cutLists) < maxNamesNoted {
			f.cutLists[cutList{name, e.Scope}] = true
		}
		for _, wanted := range f.wanted {
			if len(f.wanted) == 1 && v.holds(wanted) && len(f.elsewhere) < maxNamesTried {
				f.elsewhere[name] = true
			}
		}
	}
}

// cutList returns the name of a list that was cut, and is like a name that matters here.
func (f *finder) cutList() string {
	names := slices.Collect(maps.Keys(f.names))
	for name := range f.wanted {
		if name != AnyName || len(f.names) == 0 {
			names = append(names, name)
		}
	}
	scopes := map[string]bool{}
	for _, m := range f.matches {
		scopes[m.scope] = true
	}
	var found []string
	for list := range f.cutLists {
		sameCaller := scopes[list.scope] || scopes[""] || list.scope == "" || len(scopes) == 0
		if sameCaller && slices.ContainsFunc(names, func(name string) bool { return namesAlike(name, list.name) }) {
			found = append(found, list.name)
		}
	}
	if len(found) == 0 {
		return ""
	}
	return slices.Min(found)
}

func (f *finder) add(e idempotency.Entry, whole bool) error {
	i, known := f.known[e.ID]
	if !known {
		if i = len(f.matches); i == MaxAttempts {
			return errTooMany
		}
		if f.matches = append(f.matches, match{id: e.ID, scope: e.Scope}); e.ID.IsZero() {
			f.matches[i].keyless = new(e)
		} else {
			f.known[e.ID] = i
		}
	}
	m := &f.matches[i]
	m.accepted, m.whole = m.accepted || e.Verdict != verdictMismatch, m.whole || whole
	return nil
}

func (f *finder) follow(ctx context.Context) (Trail, error) {
	var ids []idempotency.ID
	accepted, whole := map[idempotency.ID]bool{}, map[idempotency.ID]bool{}
	for _, m := range f.matches {
		if m.keyless == nil {
			ids, accepted[m.id], whole[m.id] = append(ids, m.id), m.accepted, m.whole
		}
	}
	subject := func(e idempotency.Entry) (string, bool) {
		if whole[e.ID] || e.ID.IsZero() {
			return "", f.Operations.Match(e.Operation)
		}
		if _, ok := f.fieldsIn(writeOf(e)); ok {
			return "", f.Operations.Match(e.Operation)
		}
		return OtherValues, f.Operations.Match(e.Operation) && accepted[e.ID] && e.Verdict != verdictMismatch
	}
	t := newTracker(subject)
	t.calls, t.ledger.describes = accepted, true
	for _, m := range f.matches {
		if m.keyless == nil {
			continue
		}
		if err := t.add(*m.keyless, true); err != nil {
			return Trail{}, err
		}
	}

	ours := map[idempotency.ID]bool{} // for resolutions, which have no fields
	err := searchRecords(ctx, f.journal, ids, time.Time{}, func(e idempotency.Entry) error {
		_, shown := subject(e)
		switch kind := kindOf(e.Verdict); {
		case kind == Resolved:
			shown = ours[e.ID]
		case kind == Ran || e.Verdict == verdictOutcomeUnknown:
			ours[e.ID] = shown
		}
		return t.add(e, shown)
	})
	if err != nil {
		return Trail{}, err
	}
	return t.finish(), nil
}
