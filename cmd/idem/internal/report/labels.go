package report

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

// maxLabels bounds a rule's labels, and also the fields that it offers besides.
const maxLabels = 8

// A label's value reaches the journal and notices in the clear, and the report has only names
// to go by. No list of secrets is complete, so a label is put in force only if each word of its
// name is known to be harmless.
var (
	// These say what a person would search for. The earlier one in the list is preferred.
	subjectWords = []string{
		"invoice", "bill", "order", "reference", "ref", "payment", "refund", "charge", "transfer", "payout", "transaction", "subscription",
		"shipment", "customer", "supplier", "vendor", "merchant", "payee", "recipient", "user", "email", "to", "sku", "product", "amount", "total",
	}
	// These say nothing alone: a bare "number" may be a card's.
	neutralWords = []string{"id", "uuid", "number", "num", "no", "value", "cents", "external", "data", "metadata", "params", "variables", "input", "item", "line"}

	// secretName keeps the plainest secrets from being offered even in a comment.
	secretName = regexp.MustCompile(`(?i)pass(word|wd|code|phrase)|secret|token|credential|signature|authorization|cookie|api_?key|private|cv[cv]|(^|[^a-z])(pin|otp|pwd|ssn)($|[^a-z])`)

	wildcard = regexp.MustCompile(`\{(\w+)\}`)
)

// suggestLabels returns the fields to search an operation's writes by: those that are harmless,
// and those that a person must judge. Each is in half of the writes or more.
func suggestLabels(g *group, ignored []string, names *names) (harmless, toJudge []string) {
	harmless, toJudge = []string{}, []string{}
	uses, described, labeled := map[nameID]int{}, 0, 0
	for _, w := range g.writes {
		if w.has(searchable) {
			labeled++
		}
		if len(w.fields) > 0 {
			described++
		}
		for _, f := range w.fields {
			uses[f.name()]++
		}
	}
	if g.name == otherName || 2*labeled > len(g.writes) {
		return harmless, toJudge
	}
	for id, n := range uses {
		switch name := names.text[id]; {
		case 2*n < described || slices.Contains(ignored, name) || secretName.MatchString(name):
		case strings.ContainsRune(name, utf8.RuneError) || (intent.Spec{Labels: []string{name}}).Validate("") != nil:
		case rankOfLabel(name) >= 0:
			harmless = append(harmless, name)
		default:
			toJudge = append(toJudge, name)
		}
	}
	slices.SortFunc(harmless, func(a, b string) int { return cmp.Or(rankOfLabel(a)-rankOfLabel(b), cmp.Compare(a, b)) })
	slices.SortFunc(toJudge, func(a, b string) int {
		switch x, y := namesIdentity(a), namesIdentity(b); {
		case x == y:
			return cmp.Compare(a, b)
		case x:
			return -1
		}
		return 1
	})
	if g.parent != nil { // the ids in its path, which the journal has in the clear already
		for _, m := range wildcard.FindAllStringSubmatch(g.name, -1) {
			if id, known := names.ids[m[1]]; !known || uses[id] == 0 { // else the label would name a field too
				harmless = append(harmless, m[1])
			}
		}
	}
	return harmless[:min(len(harmless), maxLabels)], toJudge[:min(len(toJudge), maxLabels)]
}

// rankOfLabel returns the place in subjectWords of a name's last subject, or -1 unless the whole name is harmless.
func rankOfLabel(name string) int {
	rank := -1
	if !plainName.MatchString(name) {
		return -1
	}
	for _, w := range word.FindAllString(name, -1) {
		w = strings.ToLower(w)
		is := func(known string) bool { return w == known || w == known+"s" }
		if i := slices.IndexFunc(subjectWords, is); i >= 0 {
			rank = i
		} else if !slices.ContainsFunc(neutralWords, is) {
			return -1
		}
	}
	return rank
}

// addLabels puts the harmless labels in force, unless that takes a new route or tool in the
// config which might do more than label these writes.
func (r *Rule) addLabels(g *group, c census, all []*group, names *names) {
	r.Labels, r.LabelsToJudge = suggestLabels(g, r.Ignore, names)
	if len(r.Labels) == 0 || r.Advice == UseIntent || r.Advice == Ask {
		return
	}
	hasOwnRule := c.underIntent > 0 || c.scoped && g.kind == Route
	if hasOwnRule || slices.ContainsFunc(all, g.covers) || !loads(Operation{Kind: g.kind, Name: g.name, Rule: Rule{Advice: Leave, Labels: r.Labels}}) {
		r.Labels, r.LabelsToJudge = []string{}, slices.Concat(r.Labels, r.LabelsToJudge)
	}
}
