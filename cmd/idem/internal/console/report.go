package console

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/report"
)

// A period is one that the shadow report can cover. Its name is as for --since.
type period struct {
	Name, Label string
	age         time.Duration
}

var periods = []period{{"", "All time", 0}, {"7d", "7 days", 7 * 24 * time.Hour}, {"1d", "24 hours", 24 * time.Hour}}

func (p period) read(ctx context.Context, src *operator.Sources) (report.Report, error) {
	if p.age == 0 {
		return src.Report(ctx, history.Period{})
	}
	return src.Report(ctx, history.Period{Since: time.Now().Add(-p.age)})
}

type reportPage struct {
	scanned[report.Report]
	Periods    []period
	Since      string
	Operations paged[report.Operation]
}

func (c *Console) report(v *visit) error {
	since := v.URL.Query().Get("since")
	i := slices.IndexFunc(periods, func(p period) bool { return p.Name == since })
	if i < 0 {
		return badRequest("The report cannot cover since=%.64q: want 7d, 1d or nothing.", since)
	}
	if v.wantsJSON() {
		r, err := periods[i].read(v.Context(), v.src)
		return sendJSON(v, r, err)
	}
	v.Title, v.Section = "Shadow report", "report"
	r := c.reports[since].get(c, periods[i].read)
	if r.err != nil {
		return r.err
	}
	v.Refresh = r.At.IsZero()
	v.offerJSON()
	return render(v, http.StatusOK, "report", reportPage{r, periods, since, paginate(v, "page", r.Value.Operations)})
}
