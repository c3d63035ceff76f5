package operator

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// A Finding is the answer of "idem find".
type Finding struct {
	Conclusion
	Journal  string            `json:"journal"`
	Begins   time.Time         `json:"journal_begins,omitzero"`
	Actions  []Action          `json:"actions"`
	Counts   history.Counts    `json:"counts"`
	Attempts []history.Attempt `json:"attempts"`
	Runs     []Run             `json:"runs"`
	Losses   history.Losses    `json:"losses,omitempty"`

	Unseen []backend.JournalUse `json:"unseen_journals,omitempty"`

	// Sharing counts, by field, the runs of other actions that have the same value as the one that was found.
	Sharing map[string]int `json:"sharing,omitempty"`

	Caveats []string       `json:"-"` // the answer's limits, as sentences
	Traced  []*history.Run `json:"-"` // what Runs shows
}

// Find says whether what a search matches was done twice. A lone value without a name may also be a key or an id.
func (s *Sources) Find(ctx context.Context, search history.Search) (*Finding, error) {
	if text, ok := search.Fields[history.AnyName]; ok && len(search.Fields) == 1 {
		records, err := s.Locate(ctx, text, search.Scope)
		if err != nil {
			return nil, err
		}
		for _, r := range records {
			search.Records = append(search.Records, r.ID)
		}
	}
	v, err := s.FindFields(ctx, search)
	if err != nil {
		return nil, err
	}
	return v, s.noteSharing(ctx, v, search)
}

// noteSharing sees to it that a "no" points to the writes that the search has left out, though they have
// some of the action's fields. A search by e-mail cannot tell that the invoice is what says which action it is.
func (s *Sources) noteSharing(ctx context.Context, v *Finding, search history.Search) error {
	if v.Twice != No || len(v.Actions) != 1 || len(v.Actions[0].Fields) < 2 || v.Actions[0].Runs[0].ID.IsZero() {
		v.Sharing = nil
		return nil
	}
	if len(search.Records) > 0 {
		return nil
	}
	around, err := history.Find(ctx, s.journal, history.Search{Records: []idempotency.ID{v.Actions[0].Runs[0].ID}})
	v.Sharing = around.Sharing
	return err
}

// FindFields is [Sources.Find], but takes no value for a key or an id.
func (s *Sources) FindFields(ctx context.Context, search history.Search) (*Finding, error) {
	if _, err := s.Journal(ctx); err != nil {
		return nil, err
	}
	return s.judge(ctx, search, conclude)
}

// judge searches the journal, which is open. overall makes one answer of what was found.
func (s *Sources) judge(ctx context.Context, search history.Search, overall func(*Finding) Conclusion) (*Finding, error) {
	found, err := history.Find(ctx, s.journal, search)
	if err == nil {
		err = history.Consult(ctx, found.Runs, s.Lookup)
	}
	if err == nil && s.guard != nil {
		err = history.NoteSteps(ctx, s.guard, found.Runs)
	}
	if err == nil {
		err = history.NoteFallbacks(ctx, s.journal, found.Runs, s.Lookup)
	}
	if err != nil {
		return nil, err
	}
	v := &Finding{
		Journal: s.journalPlace.Journal, Counts: found.Counts, Attempts: append([]history.Attempt{}, found.Attempts...),
		Actions: ViewAll(history.Actions(found.Runs), viewAction), Runs: ViewAll(found.Runs, ViewRun), Traced: found.Runs, Sharing: found.Sharing,
	}
	gap, err := s.noteLimits(ctx, v, found)
	if err != nil {
		return nil, err
	}
	v.Conclusion = overall(v).despite(gap)
	if v.Twice != Yes && !v.Begins.IsZero() {
		v.Caveats = append(v.Caveats, "The journal begins at "+v.Begins.Format(time.RFC3339)+", and cannot say what was done before.")
	}
	v.Caveats = append(v.Caveats, "This goes by the journal "+v.Journal+" alone.")
	v.Answer += " " + strings.Join(v.Caveats, " ")
	for i := range v.Actions {
		v.Actions[i].Conclusion = v.Actions[i].despite(gap)
	}
	return v, nil
}

// noteLimits adds what the journal may lack to the caveats, and returns the first gap that rules out a "no".
func (s *Sources) noteLimits(ctx context.Context, v *Finding, found history.Matches) (first gap, err error) {
	note := func(g gap, caveat string) {
		if v.Caveats = append(v.Caveats, caveat); first == (gap{}) {
			first = g
		}
	}
	// This comes after the search, as the journal may be pruned while it is read.
	if v.Begins, err = history.Begins(ctx, s.journal); err != nil {
		return first, err
	}
	losses, err := s.Losses(ctx)
	if err != nil {
		return first, err
	}
	if v.Losses = losses.Affecting(v.Attempts); len(v.Losses) > 0 {
		note(gap{"records_lost", "the store has lost records"}, v.Losses.Caveat())
	}
	var known bool
	switch v.Unseen, known, err = s.unseenJournals(ctx, v.Attempts); {
	case err != nil:
		return first, err
	case len(v.Unseen) > 0:
		note(gap{"unseen_journals", "there are journals that it cannot see"}, unseenCaveat(v.Unseen))
	case !known:
		note(gap{"unseen_journals", "there may be journals that it cannot see"},
			"The journal is a file beside a shared store, which does not say whether other servers have journals of their own. Ask each.")
	}
	if found.CutList != "" {
		note(gap{"cut_list", "a list was too long to keep"}, fmt.Sprintf("A write had more items in %q than the journal keeps, and this may be among the rest.", found.CutList))
	}
	if least, _ := history.Bounds(v.Traced); least == 0 && slices.ContainsFunc(v.Traced, (*history.Run).DoneElsewhere) {
		note(gap{}, "An operator has said that it was done elsewhere, but no run here shows that: check that it was.")
	}
	if i := slices.IndexFunc(v.Traced, func(r *history.Run) bool { return len(r.Fields()) > 0 }); i >= 0 {
		unlabelled, err := history.RanWithoutFields(ctx, s.journal, v.Traced[i])
		if err != nil {
			return first, err
		}
		if unlabelled {
			note(gap{"runs_without_fields", "the operation also ran without fields"},
				"Around that time the operation also ran without fields, as before it had an intent or labels. No search finds those runs.")
		}
	}
	if len(found.Elsewhere) > 0 {
		note(gap{}, fmt.Sprintf("The value is also in %s: search for it without a name to include that.", strings.Join(found.Elsewhere, ", ")))
	}
	return first, nil
}

// conclude answers for all that a search has matched.
func conclude(v *Finding) Conclusion {
	if len(v.Attempts) == 0 {
		return Conclusion{Twice: NotFound, Brief: "The journal cannot say", Answer: "The journal cannot say: no attempt in it matches."}
	}
	var live []Action // those that were asked for, and may have had an effect
	var repeated []Action
	for _, a := range v.Actions {
		if a.AtMost > 0 && !a.Of.Unasked {
			live = append(live, a)
		}
		if a.Twice == Yes && !a.Of.Unasked {
			repeated = append(repeated, a)
		}
	}
	if len(live) == 1 {
		return live[0].Conclusion
	}
	var c Conclusion
	c.AtLeast, _ = history.Bounds(history.Writes(slices.DeleteFunc(slices.Clone(v.Traced), func(r *history.Run) bool { return r.Subject == history.OtherValues })))
	_, c.AtMost = history.Bounds(history.Writes(v.Traced))
	if len(v.Traced) == 0 && slices.ContainsFunc(v.Attempts, func(a history.Attempt) bool { return a.Verdict == "in_progress" }) {
		c.AtMost = 1 // it met a run that the journal does not have
	}
	switch {
	case len(repeated) > 0:
		most := slices.MaxFunc(repeated, func(a, b Action) int { return a.Of.Repeats - b.Of.Repeats })
		c.Twice, c.AtLeast, c.AtMost = Yes, max(c.AtLeast, most.AtLeast), max(c.AtMost, most.AtMost)
		c.Brief = fmt.Sprintf("Yes, for %d of the %d actions that match", len(repeated), len(live))
		c.Answer = fmt.Sprintf("%s. One was done at least %d times.", c.Brief, most.Of.Repeats)
	case len(live) > 1:
		c.Twice, c.Doubt, c.Brief = Maybe, "several_actions", fmt.Sprintf("It depends on which of %d actions you mean", len(live))
		c.Reason = fmt.Sprintf("%d actions match, which differ in %s. Each has its own answer; it was done twice if two of them are the same to you.",
			len(live), differences(live))
		c.Answer = "Maybe. " + c.Reason
	case c.AtMost > 1:
		c = c.doubted(history.SameKey)
	default:
		c = c.atMostOnce(false)
	}
	return c
}
