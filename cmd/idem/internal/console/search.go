package console

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

const (
	maxQueryBytes = 4096

	// A journal cannot be asked for a value under any name, so a bare value is tried
	// under the commonest names in samples of it.
	maxNamesTried, sampleEntries = 12, 500
)

// A meaning is one thing that a search may stand for.
type meaning struct{ Kind, Text, Link string }

type searchPage struct {
	Query, Scope string
	Meanings     []meaning
	Names        []string // of the fields that were tried
	Losses       history.Losses
}

// search leads to the page of what was typed. If that can mean two things, such as
// a key and an invoice, it asks which: their answers may differ.
func (c *Console) search(v *visit) error {
	params := v.URL.Query()
	page := searchPage{Query: strings.TrimSpace(params.Get("q")), Scope: params.Get("scope")}
	if len(page.Query) > maxQueryBytes {
		return badRequest("A search may have %d bytes at most.", maxQueryBytes)
	}
	v.Title, v.Query = "Search", page.Query
	if page.Query != "" {
		if err := page.interpret(v.Context(), v.src); err != nil {
			return err
		}
	}
	if page.Query != "" && len(page.Meanings) == 0 {
		var err error
		if page.Losses, err = v.src.Losses(v.Context()); err != nil {
			return err
		}
	}
	switch n := len(page.Meanings); {
	case n == 1:
		link, _ := url.Parse(page.Meanings[0].Link) // it is our own
		if query := link.Query(); v.wantsJSON() {
			query.Set("json", "1")
			link.RawQuery = query.Encode()
		}
		http.Redirect(v.w, v.Request, link.String(), http.StatusSeeOther)
		return nil
	case v.wantsJSON():
		return badRequest("That search has %d meanings. Ask for /find?q=NAME=VALUE or /records/ID.", n)
	}
	return render(v, http.StatusOK, "search", page)
}

func (p *searchPage) interpret(ctx context.Context, src *operator.Sources) error {
	journal, journalErr := src.Journal(ctx)
	if journalErr != nil {
		src.Warn("fields cannot be searched: " + journalErr.Error())
	}
	if err := p.asRecord(ctx, src, journal); err != nil || journal == nil || p.Scope != "" {
		return err
	}
	if fields, err := parseFields(p.Query); err == nil {
		// With nothing else to mean, their own page says whether the journal has them.
		if len(p.Meanings) == 0 {
			p.Meanings = append(p.Meanings, meaning{"The fields", p.Query, findLink(fields)})
			return nil
		}
		return p.asFields(ctx, journal, fields)
	}
	if name, value, ok := strings.Cut(p.Query, " "); ok {
		if err := p.asFields(ctx, journal, map[string]string{name: strings.TrimSpace(value)}); err != nil {
			return err
		}
	}
	var err error
	p.Names, err = commonNames(ctx, journal)
	for _, name := range p.Names {
		if err == nil {
			err = p.asFields(ctx, journal, map[string]string{name: p.Query})
		}
	}
	return err
}

// asRecord tries the search as an id and as a key. journal may be nil.
func (p *searchPage) asRecord(ctx context.Context, src *operator.Sources, journal idempotency.Journal) error {
	type candidate struct {
		kind string
		id   idempotency.ID
	}
	candidates := []candidate{{"The key", idempotency.RecordID(p.Scope, p.Query)}}
	if p.Scope == "" {
		candidates = append(candidates, candidate{"The single caller's key", idempotency.RecordID(idempotency.SingleCaller(nil), p.Query)})
	}
	if id, err := idempotency.ParseID(p.Query); err == nil && !id.IsZero() {
		candidates = append(candidates, candidate{"The record", id})
	}
	for _, c := range candidates {
		_, err := src.Lookup(ctx, c.id)
		found := err == nil || errors.Is(err, idempotency.ErrRecordUnreadable)
		if !found && !errors.Is(err, idempotency.ErrNotFound) && !errors.Is(err, history.ErrNoStore) {
			return err
		}
		if !found && journal != nil {
			if found, err = hasEntry(ctx, journal, idempotency.Query{ID: c.id}); err != nil {
				return err
			}
		}
		if found {
			p.Meanings = append(p.Meanings, meaning{c.kind, p.Query, "/records/" + c.id.String()})
		}
	}
	return nil
}

func (p *searchPage) asFields(ctx context.Context, journal idempotency.Journal, fields map[string]string) error {
	q := idempotency.Query{Fields: map[string]string{}}
	for name, value := range fields {
		q.Fields[history.Clip(name)] = history.Clip(value)
	}
	found, err := hasEntry(ctx, journal, q)
	if found {
		p.Meanings = append(p.Meanings, meaning{"The field", operator.FieldsText(fields), findLink(fields)})
	}
	return err
}

func hasEntry(ctx context.Context, journal idempotency.Journal, q idempotency.Query) (bool, error) {
	for _, err := range journal.Search(ctx, q) {
		return err == nil, err
	}
	return false, nil
}

// commonNames samples the journal's start and its last hour.
func commonNames(ctx context.Context, journal idempotency.Journal) ([]string, error) {
	uses := map[string]int{}
	for _, since := range []time.Time{{}, time.Now().Add(-time.Hour)} {
		read := 0
		for e, err := range journal.Search(ctx, idempotency.Query{Since: since}) {
			if err != nil {
				return nil, err
			}
			for name := range e.Fields {
				uses[name]++
			}
			if read++; read == sampleEntries {
				break
			}
		}
	}
	names := slices.Sorted(maps.Keys(uses))
	slices.SortStableFunc(names, func(a, b string) int { return uses[b] - uses[a] })
	return names[:min(len(names), maxNamesTried)], nil
}
