package config

import (
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/idempotency/idempotency/internal/effect/lookup"
)

// A Reconcile says how to ask the upstream whether a write took effect.
type Reconcile struct {
	Get          Template
	ForwardQuery []string // the parameters of the write's query that the look-up gets too
	Absent       []int    // the statuses that mean "it did not happen"

	Found string // without List: the dotted path of what only a real result has, or "." for any 200

	List  string // the dotted path of a list in the answer, or "." for the answer itself
	Where []lookup.Condition
	More  string // as in [lookup.Search]

	Status int // of the response that is replayed; zero for 200

	Background     bool              // the watcher asks it too, with no retry
	HeadersFromEnv map[string]string // for the watcher: the variable of each header, in canonical form
}

// Fields returns the fields and headers of a request that the look-up needs.
func (r *Reconcile) Fields() []string {
	fields := r.Get.Names()
	for _, c := range r.Where {
		fields = append(fields, c.Field)
	}
	slices.Sort(fields)
	return slices.Compact(fields)
}

// AskedBy returns the fields that the route's look-up asks by, also through
// forward_query, and the intent's headers that it asks by.
func (r *Route) AskedBy() (fields, headers []string) {
	fields = r.Reconcile.Fields()
	if r.Intent != nil {
		fields, headers = lookup.SplitHeaders(fields, slices.Concat(r.Intent.Fields, r.wildcards()), r.Intent.Headers)
	}
	for _, name := range r.Reconcile.ForwardQuery {
		fields = append(fields, FieldPath(name))
	}
	return fields, headers
}

// FieldPath returns the dotted path of a parameter, such as meta.time for meta[time].
func FieldPath(parameter string) string { return brackets.Replace(parameter) }

var brackets = strings.NewReplacer("[", ".", "]", "")

// KeyFields returns the fields that are in the intent's key, as far as the config names them.
func (r *Route) KeyFields() []string {
	fields := slices.Clone(r.Intent.Fields)
	if r.Intent.Name == "" || len(fields) == 0 { // then the path is in the key
		fields = append(fields, lookup.Omitted(r.wildcards(), slices.Concat(fields, r.Intent.Ignore))...)
	}
	return fields
}

// OmittedFields returns what is in the intent's key, and the look-up does not ask by.
func (r *Route) OmittedFields() []string {
	if r.Intent == nil {
		return nil
	}
	fields, headers := r.AskedBy()
	omitted := slices.Concat(lookup.Omitted(r.KeyFields(), fields), lookup.Unasked(headers, nil, r.Intent.Headers))
	if r.Intent.Name == "" && slices.Contains(r.Pattern.Segments, Segment{Kind: Rest}) {
		omitted = append(omitted, "the rest of the path")
	}
	return omitted
}

func (r *Route) wildcards() (names []string) {
	for _, s := range r.Pattern.Segments {
		if s.Kind != Literal && s.Text != "" {
			names = append(names, s.Text)
		}
	}
	return names
}

// A Template is a path and a query with names in braces.
type Template string

var placeholder = regexp.MustCompile(`\{[^{}]+\}`)

// Names returns the fields in braces.
func (t Template) Names() (names []string) {
	for _, p := range placeholder.FindAllString(string(t), -1) {
		names = append(names, p[1:len(p)-1])
	}
	return names
}

// Expand returns the escaped path and query, with a value in place of each name.
func (t Template) Expand(values map[string]string) (path, query string) {
	expand := func(s string) string {
		return placeholder.ReplaceAllStringFunc(s, func(p string) string {
			// Unlike PathEscape this leaves no delimiter, and %20 is a space everywhere.
			return strings.ReplaceAll(url.QueryEscape(values[p[1:len(p)-1]]), "+", "%20")
		})
	}
	path, query, _ = strings.Cut(string(t), "?")
	return expand(path), expand(query)
}

var templateText = regexp.MustCompile(`^/(?:[A-Za-z0-9._~!$&'()*+,;=:@/?\[\]-]|%[0-9A-Fa-f]{2}|\{[^{}?]+\})*$`)

func (d *decoder) template(n node) Template {
	text := d.text(n)
	if text != "" && (!templateText.MatchString(text) || strings.HasPrefix(text, "//")) {
		d.want(n, `an escaped path on the upstream, such as "/v1/payments?invoice={invoice}"`)
		return ""
	}
	return Template(text)
}

func (d *decoder) reconcile(n node, route *Route) *Reconcile {
	r, before := new(Reconcile), d.failures
	checkField := func(n node, name string) {
		if fields, what := lookUpFields(route); route.Match != "" && !slices.Contains(fields, name) {
			d.failf(n, "%.64q is not %s, a header of the intent or a wildcard of match", name, what)
		}
	}
	given := d.mapping(n, readers{
		"get":              into(&r.Get, d.template),
		"forward_query":    into(&r.ForwardQuery, d.texts),
		"absent":           into(&r.Absent, d.absent),
		"list":             into(&r.List, d.dottedPath),
		"more":             into(&r.More, d.more),
		"found":            into(&r.Found, d.dottedPath),
		"status":           into(&r.Status, d.success),
		"background":       into(&r.Background, d.boolean),
		"headers_from_env": into(&r.HeadersFromEnv, d.headersFromEnv),
		"where": func(n node) {
			d.entries(n, maxEntries, func(item string, value node) {
				if !isDottedPath(item) {
					d.failf(value, "want the name or the dotted path of an item's member as the key")
				}
				if field := d.text(value); field != "" {
					checkField(value, field)
					r.Where = append(r.Where, lookup.Condition{Item: item, Field: field})
				}
			})
		},
	})
	if given == nil {
		return r
	}
	for _, name := range r.Get.Names() {
		checkField(given["get"], name)
	}
	_, query := r.Get.Expand(nil)
	own, _ := url.ParseQuery(query) // the pairs that parse
	for _, name := range r.ForwardQuery {
		if own.Has(name) {
			d.failf(given["forward_query"], "%.64q is in get already", name)
		}
	}
	if !given["get"].given() {
		d.failf(n, "needs get, the path of the look-up")
	} else if len(r.Fields()) == 0 && d.failures == before {
		d.failf(given["get"], "names no field, in braces or under where, so it would find the same for every request")
	}
	if route.Intent != nil && d.failures == before {
		asking := *route
		asking.Reconcile = r
		fields, _ := asking.AskedBy()
		if err := lookup.CheckIgnored(fields, route.Intent.Ignore); err != nil {
			d.failf(n, "%v", err)
		}
	}
	d.checkAnswer(n, given)
	return r
}

// checkAnswer makes a look-up, given at n, declare how its answer is read.
func (d *decoder) checkAnswer(n node, given map[string]node) {
	if given["list"].given() {
		if !given["more"].given() {
			d.failf(n, `list needs more, or one page could pass for the whole list: name the member that says there is another page, `+
				`as in "more: has_more", or add "more: none" if there never is one`)
		}
		if found := given["found"]; found.given() {
			d.failf(found, "cannot go with list, in which an item shows the write")
		}
		return
	}
	if !given["absent"].given() {
		d.failf(n, `needs a way to tell that it did not happen: "absent: 404" or "list: PATH". None is assumed, as a mistyped path is a 404 too`)
	}
	if !given["found"].given() {
		d.failf(n, `needs found, or an empty 200 could pass for the write: name a member that only a real result has, `+
			`as in "found: id", or add "found: ." if every 200 is one`)
	}
	for _, name := range []string{"where", "more"} {
		if n := given[name]; n.given() {
			d.failf(n, "needs list")
		}
	}
}

func (d *decoder) more(n node) string {
	text := d.text(n)
	if text != "" && !lookup.IsMore(text) || n.Tag == "!!bool" {
		d.want(n, `a dotted path such as has_more, with "?" after it if the last page leaves it out, or none`)
	}
	return text
}

// warnOfOmitted warns of a look-up, given at n, that does not ask by all of its intent.
func (d *decoder) warnOfOmitted(n node, omitted []string) {
	if len(omitted) > 0 {
		d.warnings = append(d.warnings, Mistake{d.file, n.line, "reconcile: " + lookup.Warning(omitted)})
	}
}

// lookUpFields returns what a look-up may ask by. If an intent names its fields,
// only they count: a look-up that also asked by amount would miss the invoice that
// was paid with another, and have it paid again.
func lookUpFields(r *Route) (fields []string, what string) {
	fields, what = slices.Clone(r.Labels), "one of the labels"
	switch {
	case r.Intent == nil:
	case len(r.Intent.Fields) > 0:
		fields, what = slices.Clone(r.Intent.Fields), "one of the intent's fields"
	case len(r.Intent.Ignore) > 0:
		what = "a label that is not ignored"
		fields = slices.DeleteFunc(fields, func(label string) bool {
			return slices.ContainsFunc(r.Intent.Ignore, func(i string) bool { return strings.HasPrefix(label+".", i+".") })
		})
	}
	if r.Intent != nil {
		fields = append(fields, r.Intent.Headers...)
	}
	return append(fields, r.wildcards()...), what
}

func (d *decoder) absent(n node) (statuses []int) {
	add := func(n node) {
		switch status := statusOf(n.Value); {
		case status == 0:
			d.want(n, "a status, such as 404")
		case status != http.StatusNoContent && status/100 != 4 || slices.Contains([]int{401, 403, 405, 407, 408, 425, 429}, status):
			d.failf(n, "%d does not say that there is no such record, so it cannot mean absent", status)
		default:
			statuses = append(statuses, status)
		}
	}
	if n.Kind == yaml.SequenceNode && len(n.Content) > 0 {
		d.items(n, n.name, maxEntries, add)
	} else {
		add(n)
	}
	return statuses
}

func (d *decoder) success(n node) int {
	status := statusOf(n.Value)
	if status/100 != 2 {
		d.want(n, "a status from 200 to 299")
	}
	return status
}

func isDottedPath(s string) bool { return !slices.Contains(strings.Split(s, "."), "") }

func (d *decoder) dottedPath(n node) string {
	path := d.text(n)
	if path != "" && path != "." && !isDottedPath(path) {
		d.want(n, `a dotted path such as data.items, or "." for the whole answer`)
	}
	return path
}
