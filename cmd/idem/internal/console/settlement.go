package console

import (
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// A settlement is the part of a record's page that settles it.
type settlement struct {
	*operator.Story
	LostStep *operator.Record
	Twin     string // the search that shows another key's run with the same fields

	CanSettle, CanFree bool
	Form               form
	User               string // from the sign-in proxy
	ReadOnly           bool
}

func newSettlement(v *visit, story *operator.Story, status int, f form) settlement {
	page := settlement{Story: story, Form: f, User: v.User, ReadOnly: v.ReadOnly}
	if page.CanSettle, page.CanFree = story.Failed(); story.State == idempotency.StateUnknown || story.State == idempotency.StateInterrupted {
		page.CanSettle, page.CanFree = true, true
	}
	page.CanSettle = page.CanSettle || story.State == idempotency.StateFreed
	// What was learned of one attempt says nothing of the next.
	if f.Attempt != story.Attempt {
		page.Form = form{By: f.By, Problem: f.Problem}
	}
	if status == http.StatusConflict && story.Attempt != "" && (f.Attempt != story.Attempt || story.State == idempotency.StateDone && !page.CanSettle) {
		page.Form.Problem = "This request changed nothing: since your page was shown, the record was settled or tried again. Read it anew."
	}
	for i, step := range story.Steps {
		if step.State == idempotency.StateUnknown && story.State != idempotency.StateDone {
			page.LostStep = &story.Steps[i]
			break
		}
	}
	return page
}
