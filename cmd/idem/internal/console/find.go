package console

import (
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

type findPage struct {
	*operator.Finding
	Query      string
	Operation  string   // the one that was asked for
	Operations []string // those that the runs have, to choose from
	Differing  []string // fields that tell the runs apart
	Runs       paged[*history.Run]
	Timeline   paged[history.Attempt]
}

func (c *Console) find(v *visit) error {
	params := v.URL.Query()
	v.Query = params.Get("q")
	fields, err := parseFields(v.Query)
	if err != nil {
		return err
	}
	finding, err := v.src.Find(v.Context(), fields, params["operation"])
	if err != nil || v.wantsJSON() {
		return sendJSON(v, finding, err)
	}
	page := findPage{
		Finding: finding, Query: v.Query, Operation: params.Get("operation"),
		Runs: paginate(v, "runs", finding.Traced), Timeline: paginate(v, "attempts", finding.Attempts),
	}
	for _, r := range finding.Traced {
		if r.Step == 0 && len(page.Operations) < pageSize && !slices.Contains(page.Operations, r.Operation) {
			page.Operations = append(page.Operations, r.Operation)
		}
	}
	if finding.AtMost > 1 {
		page.Differing = differingFields(finding.Attempts, fields)
	}
	v.Title = v.Query
	v.offerJSON()
	return render(v, http.StatusOK, "find", page)
}

// differingFields names the fields, besides those asked for, in which two runs of one operation
// differ. A search for an amount or a supplier finds many writes, and none need be a repeat.
func differingFields(attempts []history.Attempt, asked map[string]string) []string {
	type field struct{ operation, name string }
	first, differing := map[field]string{}, map[string]bool{}
	for _, a := range attempts {
		if a.Kind() != history.Ran || a.Verdict == idempotency.VerdictNoEffect {
			continue
		}
		for name, value := range a.Fields {
			if was, seen := first[field{a.Operation, name}]; !seen {
				first[field{a.Operation, name}] = value
			} else if _, isAsked := asked[name]; was != value && !isAsked {
				differing[name] = true
			}
		}
	}
	names := slices.Sorted(maps.Keys(differing))
	return names[:min(len(names), pageSize)]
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
