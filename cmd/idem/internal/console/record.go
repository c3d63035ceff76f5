package console

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

type recordPage struct {
	*operator.Story
	Finding  *operator.Finding // nil without a journal
	Steps    paged[operator.Record]
	StepRuns paged[*history.Run]
	Timeline paged[history.Attempt]
	Standing label
	Settle   settlement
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
	if page.Settle.CanSettle && story.Counts != nil {
		if page.Settle.Twin, err = findTwin(v.Context(), v.src, story); err != nil {
			return err
		}
	}
	if story.Loss != nil {
		story.Losses = history.Losses{*story.Loss}
	} else if story.Counts != nil {
		trail := history.Trail{Attempts: story.Attempts, Counts: *story.Counts, Runs: story.Traced}
		if page.Finding, err = v.src.Judge(v.Context(), trail); err != nil {
			return err
		}
	}
	v.Title = "Record " + id.String()
	v.offerJSON()
	return render(v, status, "record", page, "settle")
}

// findTwin returns a link to the record's fields if its caller has run them under another key
// too. The effect that a person finds may then be the other's, and a freed key may repeat it.
func findTwin(ctx context.Context, src *operator.Sources, story *operator.Story) (string, error) {
	if len(story.Fields) == 0 || len(story.Traced) == 0 {
		return "", nil
	}
	journal, err := src.Journal(ctx)
	if err != nil {
		return "", err
	}
	scope := story.Traced[len(story.Traced)-1].Scope
	for e, err := range journal.Search(ctx, idempotency.Query{Fields: story.Fields}) {
		if err != nil {
			return "", err
		}
		sameCall := e.ID == story.ID || story.Step > 0 && e.StepOf == story.StepOf
		if !sameCall && e.Operation == story.Operation && e.Step == story.Step && e.Scope == scope && (history.Attempt{Entry: e}).Kind() == history.Ran {
			return findLink(story.Fields) + "&operation=" + url.QueryEscape(story.Operation), nil
		}
	}
	return "", nil
}
