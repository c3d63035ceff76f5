package console

import (
	"context"
	"io"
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
	Columns    []report.Column
	Download   string // the address of the config
}

func (c *Console) report(v *visit) error {
	since := v.URL.Query().Get("since")
	i := slices.IndexFunc(periods, func(p period) bool { return p.Name == since })
	if i < 0 {
		return badRequest("The report cannot cover since=%.64q: want 7d, 1d or nothing.", since)
	}
	if v.wantsJSON() {
		r, err := readAlone(v.Context(), v.src, periods[i].read)
		return sendJSON(v, r, err)
	}
	if v.URL.Query().Has("suggest") {
		return sendConfig(v, periods[i])
	}
	v.Title, v.Section = "Shadow report", "report"
	r := c.reports[since].get(c, periods[i].read)
	if r.err != nil {
		return r.err
	}
	v.Refresh = r.Counting
	v.offerJSON()
	return render(v, http.StatusOK, "report", reportPage{r, periods, since, paginate(v, "page", r.Value.Operations), report.Columns, v.linkWith("suggest", "1")})
}

// sendConfig sends what --suggest prints, as a file to save.
func sendConfig(v *visit, p period) error {
	r, err := readAlone(v.Context(), v.src, p.read)
	if err != nil {
		return err
	}
	v.w.Header().Set("Content-Type", "application/yaml")
	v.w.Header().Set("Content-Disposition", `attachment; filename="idem.yaml"`)
	_, _ = io.WriteString(v.w, r.Config()) // the reader has gone
	return nil
}
