package console

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

type findPage struct {
	*operator.Finding
	Query, Scope string
	Operation    string   // the one that was asked for
	Operations   []string // those that the runs have, to choose from
	Actions      paged[actionRow]
	Timeline     paged[history.Attempt]
}

// An actionRow is an action among several, with as many runs as a page has room for.
type actionRow struct {
	operator.Action
	Shown paged[*history.Run]
	Link  string // to this action alone
}

func (c *Console) find(v *visit) error {
	params := v.URL.Query()
	v.Query = params.Get("q")
	fields, err := parseSearch(v.Query)
	if err != nil {
		return err
	}
	finding, err := v.src.Find(v.Context(), history.Search{Fields: fields, Operations: params["operation"], Scope: params.Get("scope")})
	if err != nil || v.wantsJSON() {
		return sendJSON(v, finding, err)
	}
	page := findPage{
		Finding: finding, Query: v.Query, Scope: params.Get("scope"), Operation: params.Get("operation"),
		Timeline: paginate(v, "attempts", finding.Attempts),
		Actions:  paginate(v, "actions", operator.ViewAll(finding.Actions, func(a operator.Action) actionRow { return actionRow{Action: a} })),
	}
	for i := range page.Actions.Items {
		row := &page.Actions.Items[i]
		row.Shown, row.Link = paginate(v, "runs", slices.Concat(row.Of.Runs, row.Of.Steps, row.Of.Others)), actionLink(row.Fields, row.Operation)
	}
	for _, r := range finding.Traced {
		if r.Step == 0 && len(page.Operations) < pageSize && !slices.Contains(page.Operations, r.Operation) {
			page.Operations = append(page.Operations, r.Operation)
		}
	}
	v.Title = v.Query
	v.offerJSON()
	return render(v, http.StatusOK, "find", page)
}

func actionLink(fields map[string]string, operation string) string {
	return findLink(fields) + "&operation=" + url.QueryEscape(operation)
}

// parseSearch reads fields, or else one value that may have any name.
func parseSearch(text string) (map[string]string, error) {
	text = strings.TrimSpace(text)
	if text != "" && len(text) <= maxQueryBytes && (!fieldName.MatchString(text) || strings.Index(text, "=") == len(strings.TrimRight(text, "="))) {
		return map[string]string{history.AnyName: text}, nil
	}
	return parseFields(text)
}

func findLink(fields map[string]string) string {
	return "/find?" + url.Values{"q": {operator.FieldsText(fields)}}.Encode()
}

const quotedText = `"(?:[^"\\]|\\.)*"`

var (
	fieldName   = regexp.MustCompile(`^(` + quotedText + `|[^ ="]+) *= *`)
	quotedValue = regexp.MustCompile(`^` + quotedText)
	nextField   = regexp.MustCompile(` (?:` + quotedText + `|[^ ="]+) *=`)
)

// parseFields reads what [operator.FieldsText] writes, and also a value with spaces and no quotes.
func parseFields(text string) (map[string]string, error) {
	malformed := badRequest("Search for NAME=VALUE, such as invoice=A-7, in %d bytes at most.", maxQueryBytes)
	if text = strings.Trim(text, " "); text == "" || len(text) > maxQueryBytes {
		return nil, malformed
	}
	fields := map[string]string{}
	for text != "" {
		m := fieldName.FindStringSubmatch(text)
		if m == nil {
			return nil, malformed
		}
		text = text[len(m[0]):]
		value := quotedValue.FindString(text)
		if value == "" {
			value = text
			if next := nextField.FindStringIndex(text); next != nil {
				value = strings.TrimRight(text[:next[0]], " ")
			}
		}
		name := unquote(m[1])
		if _, twice := fields[name]; twice {
			return nil, badRequest("The field %q is given twice, but an attempt has one value for it.", name)
		}
		if value == "" {
			return nil, malformed
		}
		fields[name], text = unquote(value), strings.TrimLeft(text[len(value):], " ")
	}
	return fields, nil
}

func unquote(text string) string {
	if plain, err := strconv.Unquote(text); err == nil && text[0] == '"' {
		return plain
	}
	return text
}
