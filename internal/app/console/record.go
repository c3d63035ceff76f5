package console

import (
	"errors"
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/app/history"
	"github.com/idempotency/idempotency/internal/app/operator"
)

type recordPage struct {
	*operator.Story
	Finding  *operator.Finding // nil without a journal
	Steps    paged[operator.Record]
	StepRuns paged[*history.Run]
	Timeline paged[history.Attempt]
	LostStep *operator.Record

	CanSettle, CanFree bool
	Form               form
	User               string // from the sign-in proxy
	ReadOnly           bool
}

func (v *visit) recordID() (idempotency.ID, error) {
	id, err := idempotency.ParseID(v.PathValue("id"))
	if err != nil || id.IsZero() {
		return id, refusal{http.StatusNotFound, "That is not a record's id, which has 32 hexadecimal digits."}
	}
	return id, nil
}

func (c *Console) record(v *visit) error {
	return c.showRecord(v, http.StatusOK, form{By: c.cfg.User})
}

func (c *Console) showRecord(v *visit, status int, f form) error {
	id, err := v.recordID()
	if err != nil {
		return err
	}
	story, err := v.src.Show(v.Context(), id)
	if errors.Is(err, operator.ErrNothingKnown) {
		return refusal{http.StatusNotFound, "Neither the store nor the journal knows of the record " + id.String() + "."}
	}
	if err != nil || v.wantsJSON() {
		return sendJSON(v, story, err)
	}
	// What was learned of one attempt says nothing of the next.
	if f.Attempt != story.Attempt {
		f.Outcome = ""
	}
	page := recordPage{
		Story: story, Form: f, User: v.User, ReadOnly: v.ReadOnly,
		Steps: paginate(v, "steps", story.Steps), StepRuns: paginate(v, "steps", story.TracedSteps), Timeline: paginate(v, "attempts", story.Attempts),
	}
	if page.CanSettle, page.CanFree = story.Failed(); story.State == idempotency.StateUnknown || story.State == idempotency.StateInterrupted {
		page.CanSettle, page.CanFree = true, true
	}
	for i, step := range story.Steps {
		if step.State == idempotency.StateUnknown && story.State != idempotency.StateDone {
			page.LostStep = &story.Steps[i]
			break
		}
	}
	if story.Counts != nil {
		trail := history.Trail{Attempts: story.Attempts, Counts: *story.Counts, Runs: story.Traced}
		if page.Finding, err = v.src.Judge(v.Context(), trail); err != nil {
			return err
		}
	}
	v.Title = "Record " + id.String()
	v.offerJSON()
	return render(v, status, "record", page)
}
