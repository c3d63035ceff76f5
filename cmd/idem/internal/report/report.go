// Package report says what a guard would have done with the writes that shadow
// mode let pass, and which config they call for. docs/shadow.md has the method.
package report

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
)

// HowToStart is for whoever has no writes to report on.
const HowToStart = "To record some, send your traffic through `idem proxy --shadow --upstream URL` or `idem mcp --shadow`, " +
	"and give this command the same --store and --journal (--store mcp for the default of a stdio server)."

// A Report covers the shadowed writes of a period. Its names are callers' text.
type Report struct {
	// First and Last are when the first write began and the last one ended.
	First time.Time `json:"first,omitzero"`
	Last  time.Time `json:"last,omitzero"`

	// Truncated says that the period has more writes than can be held, and that the later ones were not read.
	Truncated bool `json:"truncated"`

	// HashKeys is how many keys the hashes were made with. Writes compare fully only under one.
	HashKeys int `json:"hash_keys"`

	Total      Counts      `json:"total"`
	Operations []Operation `json:"operations"` // the busiest first
	Columns    []Column    `json:"columns"`    // what the counts mean
}

// Counts are numbers of writes.
type Counts struct {
	Writes int `json:"writes"`

	// Repeats have the key and the parameters of an earlier write, or have no key
	// and equal a recent one. A guard stops those without a key only under an intent.
	Repeats           int `json:"repeats"`
	RepeatsAfterLost  int `json:"repeats_after_lost_answer"`
	RepeatsWithoutKey int `json:"repeats_without_key"`

	// KeysReused have the key of an earlier write, and other parameters.
	KeysReused int `json:"keys_reused"`

	// Refused would have been turned away for any other reason.
	Refused int `json:"refused"`

	// ChangedRetries followed a lost answer, and differ from that write only in their
	// key, or in fields that change mostly then.
	ChangedRetries int `json:"changed_retries"`

	// EqualUnderNewKey equal an earlier write, came with a key of their own, and are no changed
	// retries. Only their caller knows whether they were meant.
	EqualUnderNewKey int `json:"equal_under_new_key"`
}

func (c *Counts) add(o Counts) {
	c.Writes += o.Writes
	c.Repeats += o.Repeats
	c.RepeatsAfterLost += o.RepeatsAfterLost
	c.RepeatsWithoutKey += o.RepeatsWithoutKey
	c.KeysReused += o.KeysReused
	c.Refused += o.Refused
	c.ChangedRetries += o.ChangedRetries
	c.EqualUnderNewKey += o.EqualUnderNewKey
}

// A Kind says what an operation is.
type Kind string

// The kinds.
const (
	Route Kind = "route"
	Tool  Kind = "tool"
)

// An Operation is a route or a tool.
type Operation struct {
	Kind Kind   `json:"kind"`
	Name string `json:"name"`
	Counts
	Refusals map[string]int `json:"refusals"` // Refused, by error code
	Causes   []string       `json:"causes"`   // of KeysReused and Refused, with their remedies, in whole sentences
	Changes  []Change       `json:"changes"`  // ChangedRetries, the commonest first
	Rule     Rule           `json:"rule"`
}

// A Change counts the retries that differed in just these fields, or, with none, in their key.
type Change struct {
	Fields  []string `json:"fields"`
	Retries int      `json:"retries"`

	// Thin says that the evidence does not rule out that they were new writes.
	Thin bool `json:"thin"`
}

func (c Change) String() string {
	text := counted(c.Retries, "retry", "retries") + " differed only in " + cmp.Or(listed(c.Fields), "the key")
	if c.Thin {
		text += " (thin evidence: may be new writes)"
	}
	return text
}

// Build reads the entries that match q, and passes over those that shadow mode did not write.
func Build(ctx context.Context, j idempotency.Journal, q idempotency.Query) (Report, error) {
	t := newTraffic()
	r := Report{Operations: []Operation{}, Columns: Columns}
	for e, err := range j.Search(ctx, q) {
		if err != nil {
			return Report{}, err
		}
		if e.Verdict != idempotency.VerdictShadowed || e.Shadow == nil {
			continue
		}
		if r.Truncated = t.full(); r.Truncated {
			break
		}
		t.add(e)
	}
	writes := t.inOrder()
	if len(writes) == 0 {
		return r, nil
	}
	r.First, r.Last = time.UnixMicro(writes[0].start).UTC(), time.UnixMicro(writes[len(writes)-1].end).UTC()
	r.HashKeys = countHashKeys(writes)
	keyFrom := followKeys(writes, t.groups)
	actions := &actionFields{writes: writes, groups: t.groups, names: &t.names, sequels: map[nameID]map[*group]*group{}}

	groups := t.groups.sorted(writes)
	for _, g := range groups {
		if err := ctx.Err(); err != nil {
			return Report{}, err
		}
		f := study(g.writes, &t.names)
		op := summarize(g, f)
		c := takeCensus(g.writes)
		op.Causes = explainRefusals(g, keyFrom)
		op.Rule = advise(g, f, c, groups, actions, r.Truncated)
		op.Rule.addLabels(g, c, groups, &t.names)
		r.Total.add(op.Counts)
		r.Operations = append(r.Operations, op)
	}
	return r, nil
}

func summarize(g *group, f findings) Operation {
	op := Operation{Kind: g.kind, Name: g.name, Refusals: map[string]int{}, Changes: []Change{}}
	op.Writes = len(g.writes)
	for _, w := range g.writes {
		switch {
		case w.refusal != noRefusal:
			op.Refused++
			op.Refusals[w.refusal.Value()]++
		case w.has(reusesKey):
			op.KeysReused++
		case w.has(repeatsKey | afterLost):
			op.RepeatsAfterLost++
			fallthrough
		case w.has(repeatsKey):
			op.Repeats++
		}
	}
	op.RepeatsWithoutKey, op.EqualUnderNewKey = f.likely.keyless, f.likely.underNewKey
	op.Repeats += f.likely.keyless
	op.RepeatsAfterLost += f.likely.keylessAfterLost
	for changed, n := range f.likely.changes {
		c := Change{Fields: f.likely.named(changed), Retries: n}
		c.Thin = slices.ContainsFunc(c.Fields, func(name string) bool { return f.doubts[name] != "" })
		op.Changes = append(op.Changes, c)
		op.ChangedRetries += c.Retries
	}
	slices.SortFunc(op.Changes, func(a, b Change) int { return cmp.Or(b.Retries-a.Retries, slices.Compare(a.Fields, b.Fields)) })
	return op
}
