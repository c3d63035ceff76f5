package history

import (
	"context"
	"strings"

	"github.com/idempotency/idempotency"
)

// Stats sum up the attempts that began in a period.
type Stats struct {
	Counts

	// Verdicts counts attempts by their last verdict, less those at steps.
	Verdicts map[idempotency.Verdict]int `json:"verdicts"`

	// Unknown counts the runs that were lost or ended unknown, however often they
	// were retried. Unresolved counts those of them that still block a key. A step's counts
	// as its call's.
	Unknown            int     `json:"unknown_outcomes"`
	Unresolved         int     `json:"unresolved"`
	UnknownPerThousand float64 `json:"unknown_per_thousand"`
}

// Summarize reads the journal from the start of p to its end, since what began
// in p may have ended or been settled later.
func Summarize(ctx context.Context, j idempotency.Journal, p Period, lookup Lookup) (Stats, error) {
	s := Stats{Verdicts: map[idempotency.Verdict]int{}}
	count := func(a Attempt) {
		switch {
		case !p.Has(a.Time):
		case a.Step > 0:
			s.addStep(a)
		default:
			s.Add(a)
			s.Verdicts[idempotency.Verdict(strings.Clone(string(a.Verdict)))]++
		}
	}
	f := folder{}
	l := NewLedger(func(e idempotency.Entry) (string, bool) { return "", p.Has(arrival(e)) })
	for e, err := range j.Search(ctx, idempotency.Query{Since: p.Since}) {
		if err != nil {
			return Stats{}, err
		}
		if isNew, err := l.take(e); err != nil {
			return Stats{}, err
		} else if !isNew {
			continue
		}
		if a, ok := f.add(e); ok {
			count(a)
		}
	}
	for _, a := range f {
		count(a)
	}

	runs := l.Finish()
	if err := Consult(ctx, runs, lookup); err != nil {
		return Stats{}, err
	}
	blocks := map[*Run]bool{}
	for _, r := range runs {
		write := r
		if r.Step > 0 {
			write = r.call
		}
		if write != nil && r.WasUnknown() {
			blocks[write] = blocks[write] || r.Open() && !r.Interrupted && write.Open()
		}
	}
	for _, still := range blocks {
		if s.Unknown++; still {
			s.Unresolved++
		}
	}
	if s.Runs > 0 {
		s.UnknownPerThousand = 1000 * float64(s.Unknown) / float64(s.Runs)
	}
	return s, nil
}
