package console

import (
	"net/http"
	"slices"

	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// maxBatch is how many records one form settles.
const maxBatch = 1000

type batchPage struct {
	Filter  filterForm
	Rows    []batchRow
	Omitted int
	Form    form
	User    string
}

type batchRow struct {
	operator.Record
	Ticked, HasTwin bool
}

// offerBatch shows what a decision on several records would apply to.
func (c *Console) offerBatch(v *visit) error {
	filter, shown, err := readFilter(v)
	if err != nil {
		return err
	}
	records, err := v.src.Records(v.Context(), filter)
	if err != nil {
		return err
	}
	records = operator.Targets(records)
	page := batchPage{Filter: shown, Omitted: max(len(records)-maxBatch, 0), Form: form{By: c.cfg.User}, User: v.User}
	records = records[:len(records)-page.Omitted]
	v.src.AddFields(v.Context(), records)
	twins, err := v.src.Twins(v.Context(), records)
	if err != nil {
		return err
	}
	for _, r := range records {
		hasTwin := twins[r.ID].Done != nil
		page.Rows = append(page.Rows, batchRow{r, r.SettlesIn == 0 && !hasTwin, hasTwin})
	}
	v.Title, v.Section = "Settle several", "home"
	return render(v, http.StatusOK, "batch", page, "settle", "list")
}

type batchResult struct {
	operator.Batch
	Happened bool
	Late     []operator.Resolution
}

func (c *Console) settleBatch(v *visit) error {
	f, err := c.readForm(v)
	if err != nil {
		return err
	}
	targets, err := readTargets(v.PostForm["target"])
	if err != nil {
		return err
	}
	var batch operator.Batch
	d, err := f.decision()
	switch {
	case err != nil:
	case d.Acknowledge || d.Elsewhere || f.Status+f.Body != "":
		return badRequest("Only “happened” and “did not happen”, with no answer of your own, go with several records.")
	default:
		batch, err = c.resolveAll(v, d, targets)
	}
	switch {
	case v.wantsJSON():
		return sendJSON(v, batch, err)
	case err != nil:
		f.Problem, v.Title = c.sentence(err.Error()), "Your decision is not confirmed"
		rows := operator.ViewAll(targets, func(t operator.Target) batchRow {
			return batchRow{Record: operator.Record{ID: t.ID, Attempt: t.Attempt}, Ticked: true}
		})
		return render(v, statusOf(err), "batch", batchPage{Rows: rows, Form: f, User: v.User}, "settle", "list")
	}
	v.warnOfNoJournal()
	v.Title = "Settled"
	late := slices.DeleteFunc(slices.Clone(batch.Resolutions), func(r operator.Resolution) bool { return !r.Late() })
	return render(v, http.StatusOK, "batch-settled", batchResult{batch, d.Happened, late})
}

func readTargets(texts []string) (targets []operator.Target, _ error) {
	if len(texts) == 0 || len(texts) > maxBatch {
		return nil, badRequest("Nothing was changed. Go back, and tick from 1 to %d records.", maxBatch)
	}
	for _, text := range texts {
		t, err := operator.ParseTarget(text)
		if err != nil || t.Attempt == "" {
			return nil, badRequest("Nothing was changed, as the form does not name each record with the attempt that was shown.")
		}
		targets = append(targets, t)
	}
	return targets, nil
}

// resolveAll counts as settled what this very form has settled before, so that it can be sent again for the rest.
func (c *Console) resolveAll(v *visit, d operator.Decision, targets []operator.Target) (operator.Batch, error) {
	ctx, cancel := v.settling()
	defer cancel()
	c.sent.Lock()
	defer c.sent.Unlock()
	batch, err := v.src.ResolveAll(ctx, d, targets)
	for _, r := range batch.Resolutions {
		c.noteSettled(v, r, d.By)
	}
	batch.Unsettled = slices.DeleteFunc(batch.Unsettled, func(u operator.Unsettled) bool {
		before, ok := c.sent.find(v, operator.Target{ID: u.ID, Attempt: u.Attempt})
		if ok {
			batch.Resolutions = append(batch.Resolutions, before)
		}
		return ok
	})
	return batch, err
}
