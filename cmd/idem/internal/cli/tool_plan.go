package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/toollist"
	"github.com/idempotency/idempotency/idemmcp"
)

// A toolPlan says what idem mcp does with the calls of a tool that carry no key.
type toolPlan struct {
	Name    string          `json:"name"`
	Guarded bool            `json:"guarded"`
	Repeats idemmcp.Repeats `json:"repeats,omitempty"` // none under an intent
	Does    []string        `json:"does"`
}

var effectMeanings = map[idempotency.Effect]string{
	idempotency.EffectDone: "done", idempotency.EffectNone: "no effect", idempotency.EffectUnknown: "an unknown outcome",
}

func (p toolPlan) String() string { return strings.Join(p.Does, "; ") }

func planTool(cfg *idemmcp.Config, t idemmcp.Tool, listed toollist.Tool) toolPlan {
	p := toolPlan{Name: listed.Name}
	say := func(when bool, text string) {
		if when {
			p.Does = append(p.Does, text)
		}
	}
	byHint := t.Mode == idemmcp.ModeAuto && t.Intent == nil && t.Reconcile == nil && !cfg.DistrustHints
	if t.Mode == idemmcp.ModeExempt || byHint && listed.ReadOnly {
		p.Does = []string{"passes every call through"}
		return p
	}
	if t.Shadow {
		p.Does = []string{"passes every call through, and notes it in the journal (shadow mode)"}
		return p
	}
	p.Guarded = true
	if t.Intent != nil {
		say(true, "runs once for each "+cmp.Or(strings.Join(slices.Concat(t.Intent.Fields, t.Intent.Headers), " + "), "set of arguments"))
		say(len(t.Intent.Ignore) > 0, "ignores "+strings.Join(t.Intent.Ignore, ", "))
	} else {
		p.Repeats = cmp.Or(t.Repeats, cfg.Repeats, "auto")
		say(p.Repeats == "auto" || p.Repeats == "replay", "replays a repeat")
		say(p.Repeats == "auto" && (listed.Idempotent || listed.ClosedWorld), "asks if another write came between")
		say(p.Repeats == "ask", "asks about a repeat of an answered call")
		say(p.Repeats == "run", "runs a repeat of an answered call")
	}
	say(t.PassCancel, "passes a cancellation on, which leaves the outcome unknown")
	say(len(t.Answers) > 0, "reads its answers by their content")
	say(t.ErrorsAreDone, "saves isError")
	say(t.ErrorsHaveNoEffect, "lets a retry run after isError")
	say(t.ErrorsAreUnknown, "takes isError for an unknown outcome")
	for _, code := range slices.Sorted(maps.Keys(t.Effects)) {
		say(true, fmt.Sprintf("takes error %d for %s", code, effectMeanings[t.Effects[code]]))
	}
	if t.Reconcile != nil {
		say(true, "asks "+t.Reconcile.Tool+" about an unknown outcome")
		say(t.ReadBeforeWrite, "asks it before each run too")
	}
	return p
}
