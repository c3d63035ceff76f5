package console

import (
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

type recordPage struct {
	*operator.Story
	Elsewhere paged[*history.Run]
	Steps     paged[operator.Record]
	StepRuns  paged[*history.Run]
	Timeline  paged[history.Attempt]
	Standing  label
	Settle    settlement
}

func (v *visit) recordID() (idempotency.ID, error) {
	id, err := idempotency.ParseID(v.PathValue("id"))
	if err != nil || id.IsZero() {
		return id, refusal{http.StatusNotFound, "That is not a record's id, which has 32 hexadecimal digits."}
	}
	return id, nil
}

func (c *Console) record(v *visit) error {
	if id := v.PathValue("id"); history.IsIDPrefix(id) && len(id) < len(idempotency.ID{}.String()) {
		http.Redirect(v.w, v.Request, "/search?q="+id, http.StatusSeeOther)
		return nil
	}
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
	page := recordPage{
		Story: story, Standing: stateLabel(story.Record), Settle: newSettlement(v, story, status, f),
		Steps: paginate(v, "steps", story.Steps), StepRuns: paginate(v, "steps", story.TracedSteps), Timeline: paginate(v, "attempts", story.Attempts),
	}
	if failed, _ := story.Failed(); story.State == idempotency.StateDone && story.Status >= http.StatusBadRequest && !failed {
		page.Standing = label{"good", "Done", fmt.Sprintf("It was settled as happened. Retries get status %d.", story.Status)}
	}
	if story.State == operator.StateAbsent && len(story.Losses) > 0 {
		page.Standing = label{"doubt", "Absent", "It may have been lost, and not have expired or been freed. A retry would run."}
	}
	if page.Elsewhere = paginate(v, "others", story.Elsewhere); (page.Settle.CanSettle || page.Settle.CanOverrule) && hasTwin(story) {
		page.Settle.Twin = actionLink(story.Fields, story.Operation)
	}
	if story.Loss != nil {
		story.Losses = history.Losses{*story.Loss}
	}
	v.Title = "Record " + id.String()
	v.offerJSON()
	return render(v, status, "record", page, "settle")
}

// hasTwin reports whether the record's action has also run under another key, or none. The effect
// that a person finds may then be the other's, and a freed key may repeat it.
func hasTwin(story *operator.Story) bool {
	return slices.ContainsFunc(story.Elsewhere, func(r *history.Run) bool {
		return r.Step == 0 || r.StepOf != story.ID && r.StepOf != story.StepOf
	})
}
