package history

import (
	"context"
	"strings"
	"time"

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

// Summarize counts the attempts that began in p.
func Summarize(ctx context.Context, j idempotency.Journal, p Period, lookup Lookup) (Stats, error) {
	s := Stats{Verdicts: map[idempotency.Verdict]int{}}
	unknown, err := visitAttempts(ctx, j, p, lookup, func(a Attempt) {
		if a.Step > 0 {
			s.addStep(a)
		} else {
			s.Add(a)
			s.Verdicts[idempotency.Verdict(strings.Clone(string(a.Verdict)))]++
		}
	})
	if err != nil {
		return Stats{}, err
	}
	for _, blocks := range unknown {
		if s.Unknown++; blocks {
			s.Unresolved++
		}
	}
	if s.Runs > 0 {
		s.UnknownPerThousand = 1000 * float64(s.Unknown) / float64(s.Runs)
	}
	return s, nil
}

// A Day counts what began on it. Writes and Unknown are as in [Stats].
type Day struct {
	Date    time.Time
	Writes  int
	Stopped int // repeats that did not run, since an earlier attempt had or might have
	Unknown int
}

// Daily counts n days, of 24 hours each.
func Daily(ctx context.Context, j idempotency.Journal, first time.Time, n int, lookup Lookup) ([]Day, error) {
	const day = 24 * time.Hour
	days := make([]Day, n)
	for i := range days {
		days[i].Date = first.Add(time.Duration(i) * day)
	}
	dayOf := func(t time.Time) *Day { return &days[min(max(int(t.Sub(first)/day), 0), n-1)] }
	unknown, err := visitAttempts(ctx, j, Period{first, days[n-1].Date.Add(day)}, lookup, func(a Attempt) {
		switch kind := a.Kind(); {
		case a.Step > 0:
		case kind == Ran && a.Resumes == "":
			dayOf(a.Time).Writes++
		case kind == Replayed, kind == Reconciled, a.Verdict == "in_progress", a.Verdict == verdictOutcomeUnknown, a.Verdict == verdictNotKept:
			dayOf(a.Time).Stopped++
		}
	})
	for write := range unknown {
		dayOf(write.Began).Unknown++
	}
	return days, err
}

// visitAttempts visits the attempts that began in p, and returns the writes whose outcome was
// unknown, with whether each still blocks a key. It reads the journal from the start of p
// to its end, since what began in p may have ended or been settled later.
func visitAttempts(ctx context.Context, j idempotency.Journal, p Period, lookup Lookup, visit func(Attempt)) (map[*Run]bool, error) {
	count := func(a Attempt) {
		if p.Has(a.Time) {
			visit(a)
		}
	}
	f := openAttempts{}
	l := NewLedger(func(e idempotency.Entry) (string, bool) { return "", p.Has(arrival(e)) })
	forgetAt := 2 * recentRuns
	for e, err := range j.Search(ctx, idempotency.Query{Since: p.Since}) {
		if err != nil {
			return nil, err
		}
		if len(l.runs) >= forgetAt {
			l.forgetKnownRuns()
			forgetAt = 2 * len(l.runs)
		}
		if isNew, err := l.take(e); err != nil {
			return nil, err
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
		return nil, err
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
	return blocks, nil
}
