package operator

import (
	"context"
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/report"
)

// Stats are the answer of "idem stats".
type Stats struct {
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
	history.Stats
}

// Stats counts the attempts that began in a period.
func (s *Sources) Stats(ctx context.Context, p history.Period) (Stats, error) {
	journal, err := s.Journal(ctx)
	if err != nil {
		return Stats{}, err
	}
	stats, err := history.Summarize(ctx, journal, p, s.Lookup)
	return Stats{p.Since, p.Until, stats}, err
}

// Report says what a guard would have done with a period's shadowed writes.
func (s *Sources) Report(ctx context.Context, p history.Period) (report.Report, error) {
	journal, err := s.Journal(ctx)
	if err != nil {
		return report.Report{}, fmt.Errorf("%w\nThe report is of shadowed writes. %s", err, report.HowToStart)
	}
	return report.Build(ctx, journal, idempotency.Query{Since: p.Since, Until: p.Until})
}
