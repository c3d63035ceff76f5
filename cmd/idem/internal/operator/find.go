package operator

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// A Finding is the answer of "idem find".
type Finding struct {
	Twice    string            `json:"twice"` // yes, maybe, no or not_found
	Answer   string            `json:"answer"`
	Journal  string            `json:"journal"`
	Begins   time.Time         `json:"journal_begins,omitzero"`
	AtLeast  int               `json:"effects_at_least"`
	AtMost   int               `json:"effects_at_most"`
	Counts   history.Counts    `json:"counts"`
	Attempts []history.Attempt `json:"attempts"`
	Runs     []Run             `json:"runs"`
	Losses   history.Losses    `json:"losses,omitempty"`

	// Brief is the gist of Answer, with no full stop, and Caveats are its limits, as sentences.
	Brief   string         `json:"-"`
	Caveats []string       `json:"-"`
	Traced  []*history.Run `json:"-"` // what Runs shows
}

// Find says whether what has all these fields was done twice.
func (s *Sources) Find(ctx context.Context, fields map[string]string, operations history.Operations) (*Finding, error) {
	journal, err := s.Journal(ctx)
	if err != nil {
		return nil, err
	}
	trail, err := history.Find(ctx, journal, fields, operations)
	if err == nil {
		err = history.Consult(ctx, trail.Runs, s.Lookup)
	}
	if err == nil && s.guard != nil {
		err = history.NoteSteps(ctx, s.guard, trail.Runs)
	}
	if err != nil {
		return nil, err
	}
	return s.Judge(ctx, trail)
}

// Judge says whether a trail shows that something was done twice.
func (s *Sources) Judge(ctx context.Context, trail history.Trail) (*Finding, error) {
	journal, err := s.Journal(ctx)
	if err != nil {
		return nil, err
	}
	v := &Finding{Counts: trail.Counts, Attempts: append([]history.Attempt{}, trail.Attempts...), Runs: ViewAll(trail.Runs, ViewRun), Traced: trail.Runs}
	// This comes last, as the journal may be pruned while it is read.
	if v.Begins, err = history.Begins(ctx, journal); err != nil {
		return nil, err
	}
	losses, err := s.Losses(ctx)
	if err != nil {
		return nil, err
	}
	v.Losses = losses.Affecting(trail.Attempts)
	v.answer(trail.Runs)
	v.nameJournal(s.journalName, s.Options.Store)
	v.Answer += " " + strings.Join(v.Caveats, " ")
	return v, nil
}

func (v *Finding) answer(runs []*history.Run) {
	t := history.TallyOf(runs)
	v.AtLeast, v.AtMost = t.AtLeast, t.AtMost
	if len(runs) == 0 && slices.ContainsFunc(v.Attempts, func(a history.Attempt) bool { return a.Verdict == "in_progress" }) {
		v.AtMost = 1 // it met a run that the journal does not have
	}

	switch {
	case len(v.Attempts) == 0:
		v.Brief = "The journal cannot say"
		v.Twice, v.Answer = "not_found", "The journal cannot say: no attempt in it has these fields, spelled exactly so."
	case t.Repeats > 1:
		v.Brief = "Yes, it was done more than once"
		v.Twice, v.Answer = "yes", fmt.Sprintf("Yes. It was done at least %d times.", t.Repeats)
	case t.Actions > 1:
		v.Brief = "Maybe, but in different operations or for different callers"
		v.Twice, v.Answer = "maybe", fmt.Sprintf("Maybe. Up to %d attempts had an effect, but in different operations or "+
			"for different callers. Add --operation or more fields to tell them apart.", v.AtMost)
	case v.AtMost > 1 && t.OtherValues:
		v.Brief = "Maybe, as one of its keys also ran with other values"
		v.Twice, v.Answer = "maybe", fmt.Sprintf("Maybe. It was done %d to %d times: one of its keys also ran with other values, "+
			"which may mean the same.", v.AtLeast, v.AtMost)
	case v.AtMost > 1:
		v.Brief = "Maybe, and only the provider's own record can tell"
		v.Twice, v.Answer = "maybe", fmt.Sprintf("Maybe. It was done %d to %d times; the provider's own record can tell.", v.AtLeast, v.AtMost)
	case v.AtLeast == 1:
		v.Brief = "No, it was done once"
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was done once."
	case t.Partly:
		v.Brief = "No, it was begun once and may be partly done"
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was begun once, and may be partly done."
	case v.AtMost == 1:
		v.Brief = "No, it was done once or not at all"
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was done once or not at all."
	default:
		v.Brief = "No, it was not done at all"
		v.Twice, v.Answer = "no", "No. As far as the journal shows, it was not done at all."
	}
	if len(v.Losses) > 0 {
		v.Caveats = append(v.Caveats, v.Losses.Caveat())
		if v.Twice == "no" {
			v.Brief = "Cannot tell, as the store has lost records. The journal shows"
			v.Twice, v.Answer = "maybe", "Cannot tell."+strings.TrimPrefix(v.Answer, "No.")
		}
	}
	if v.Twice != "yes" && !v.Begins.IsZero() {
		v.Caveats = append(v.Caveats, "The journal begins at "+v.Begins.Format(time.RFC3339)+", and cannot say what was done before.")
	}
}

// nameJournal says what the answer rests on. Servers that share a store need not
// share a journal, and a run in another's is not seen here.
func (v *Finding) nameJournal(name, store string) {
	kind, path, _ := strings.Cut(name, ":")
	local := kind == "file" || kind == "sqlite"
	if abs, err := filepath.Abs(strings.TrimPrefix(path, "//")); local && err == nil {
		name = kind + ":" + abs
	}
	v.Journal = name
	v.Caveats = append(v.Caveats, "This goes by the journal "+name+" alone.")
	if local && (strings.HasPrefix(store, "redis") || strings.HasPrefix(store, "postgres")) {
		v.Caveats = append(v.Caveats, "That is a file beside a shared store: other servers may have runs in journals of their own, so ask each.")
	}
}
