package console

import (
	"context"
	"net/http"
	"net/url"
	"strings"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

const maxQueryBytes = 4096

// A meaning is one thing that a search may stand for.
type meaning struct{ Kind, Text, Link, Detail string }

type searchPage struct {
	Query, Scope string
	Meanings     []meaning
	Caveats      []string // of a search that found nothing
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
	records, err := src.Locate(ctx, p.Query, p.Scope)
	if err != nil {
		return err
	}
	for _, r := range records {
		m := meaning{"The record", r.ID.String(), "/records/" + r.ID.String(), strings.TrimSpace(r.Operation + " " + operator.FieldsText(r.Fields))}
		if r.ByKey {
			m.Kind, m.Text = "The key", p.Query
		}
		p.Meanings = append(p.Meanings, m)
	}
	if _, err := src.Journal(ctx); err != nil {
		src.Warn("fields cannot be searched: " + err.Error())
		losses, err := src.Losses(ctx)
		p.Caveats = []string{losses.Caveat()}
		return err
	}
	fields, err := parseSearch(p.Query)
	if err != nil {
		return err
	}
	if _, bare := fields[history.AnyName]; !bare && len(records) == 0 {
		// With nothing else to mean, their own page says whether the journal has them.
		p.Meanings = append(p.Meanings, p.meaningOf(fields))
		return nil
	}
	if err := p.asFields(ctx, src, fields); err != nil || len(p.Meanings) > 0 {
		return err
	}
	if name, value, ok := strings.Cut(p.Query, " "); ok {
		return p.asFields(ctx, src, map[string]string{name: strings.TrimSpace(value)})
	}
	return nil
}

func (p *searchPage) asFields(ctx context.Context, src *operator.Sources, fields map[string]string) error {
	finding, err := src.FindFields(ctx, history.Search{Fields: fields, Scope: p.Scope})
	if err != nil {
		return err
	}
	if p.Caveats = finding.Caveats; finding.Twice != operator.NotFound {
		p.Meanings = append(p.Meanings, p.meaningOf(fields))
	}
	return nil
}

func (p *searchPage) meaningOf(fields map[string]string) meaning {
	m := meaning{Kind: "The field", Text: operator.FieldsText(fields)}
	if value, bare := fields[history.AnyName]; bare {
		m.Kind, m.Text = "A field with the value", value
	}
	query := url.Values{"q": {m.Text}}
	if p.Scope != "" {
		query.Set("scope", p.Scope)
	}
	m.Link = "/find?" + query.Encode()
	return m
}
