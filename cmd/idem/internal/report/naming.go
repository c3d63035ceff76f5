package report

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// That no write was repeated on purpose does not show that none will be: a device is switched on,
// off and on again, and a second transfer of 5 goes to the same person. So an intent is put in
// force only if the request itself names its action, as a payment does by its invoice.

var (
	actionWord = regexp.MustCompile(`(?i)^(invoice|bill|order|reference|ref|payment|refund|charge|transfer|payout|transaction|shipment)$`)
	numberWord = regexp.MustCompile(`(?i)^(id|uuid|number|num|no)$`)
)

// namesAction reports whether a field is called as invoice and order_id are, and order.total is not.
// The value of an intent's field reaches the journal, so it must also be fit for a label.
func namesAction(name string) bool {
	words := word.FindAllString(name, -1)
	if n := len(words); n > 1 && numberWord.MatchString(words[n-1]) {
		words = words[:n-1]
	}
	return rankOfLabel(name) >= 0 && actionWord.MatchString(words[len(words)-1])
}

// actionFields finds the field that names the action of an operation's writes.
type actionFields struct {
	writes []*write // of all operations
	groups *groups
	names  *names

	sequels map[nameID]map[*group]*group // what sequelsBy has returned
}

// of returns a field that each write of g has, and whose value only its retries share.
// If there is none, it returns the reason.
func (a *actionFields) of(g *group, t *trial) (name, whyNot string) {
	if g.pattern != nil && g.pattern[0] != "POST" {
		return "", "this method sets a state, and a caller may mean to set the same one again"
	}
	uses, all := map[nameID]int{}, 0
	for _, w := range g.writes {
		if !w.comparable() {
			continue
		}
		all++
		for _, f := range w.fields {
			uses[f.name()]++
		}
	}
	var candidates []string
	for id, n := range uses {
		if n == all && !slices.Contains(t.ignored, id) && namesAction(a.names.text[id]) {
			candidates = append(candidates, a.names.text[id])
		}
	}
	slices.SortFunc(candidates, func(a, b string) int { return cmp.Or(rankOfLabel(a)-rankOfLabel(b), strings.Compare(a, b)) })
	for _, name := range candidates[:min(len(candidates), maxCandidates)] {
		id := a.names.ids[name]
		if t.recurring > 0 || isShared(g.writes, id, t.ignored) {
			whyNot = cmp.Or(whyNot, fmt.Sprintf("writes that were no retries had the same %s, so it does not name one action", quoted(name)))
		} else if sequel := a.sequelsBy(id)[g]; sequel != nil {
			whyNot = cmp.Or(whyNot, fmt.Sprintf("%s came later with the same %s, and if that undoes this write, a caller may mean to make it again", quoted(sequel.name), quoted(name)))
		} else {
			return name, ""
		}
	}
	return "", cmp.Or(whyNot, "these writes have no field in common that names one action, as an invoice's number does")
}

// isShared reports whether writes have one value of a field, and differ in more than the ignored ones.
func isShared(writes []*write, name nameID, ignored []nameID) bool {
	for same := range alike(writes, valueOf(name)) {
		if slices.ContainsFunc(same, func(w *write) bool { return w.without(ignored) != same[0].without(ignored) }) {
			return true
		}
	}
	return false
}

// sequelsBy returns, for each operation, another one that followed it with the same value of a field.
func (a *actionFields) sequelsBy(name nameID) map[*group]*group {
	if a.sequels[name] == nil {
		a.sequels[name] = map[*group]*group{}
		for same := range alike(a.writes, valueOf(name)) {
			for i, w := range same[1:] {
				if before, after := a.groups.holding(same[i]), a.groups.holding(w); before != after {
					a.sequels[name][before] = after
				}
			}
		}
	}
	return a.sequels[name]
}

// valueOf returns a key for [alike], which leaves out the writes that lack the field or had no effect.
func valueOf(name nameID) func(*write) uint64 {
	return func(w *write) uint64 {
		if !w.comparable() {
			return 0
		}
		return w.value(name)
	}
}

// afterRejection counts the writes that got through after a 4xx to one with the same value of a field.
func afterRejection(writes []*write, name nameID) (n int) {
	for same := range alike(writes, func(w *write) uint64 { return w.value(name) }) {
		for i, w := range same[1:] {
			if same[i].has(turnedDown) && !same[i].has(noEffect) && w.comparable() {
				n++
			}
		}
	}
	return n
}
