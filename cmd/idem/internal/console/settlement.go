package console

import (
	"net/http"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// A settlement is the part of a record's page that settles it.
type settlement struct {
	*operator.Story
	LostStep *operator.Record
	Twin     string // the search that shows another key's run with the same fields

	CanSettle, CanOverrule, CanFree bool

	Saved     string           // names the final result that is shown
	Answer    *operator.Answer // what retries would get, by the form as it stands
	Freed     string           // an earlier attempt that was settled as not happened
	Expired   string           // the last attempt, if its record is gone and it may have had an effect
	FoundLate bool             // someone has since found an earlier attempt's effect

	Form     form
	User     string // from the sign-in proxy
	ReadOnly bool
}

func newSettlement(v *visit, story *operator.Story, status int, f form) settlement {
	s := settlement{Story: story, Form: f, User: v.User, ReadOnly: v.ReadOnly}
	switch story.State {
	case idempotency.StateUnknown, idempotency.StateInterrupted:
		s.CanSettle, s.CanFree = true, true
	case idempotency.StateFreed:
		s.CanSettle = true
	case idempotency.StateDone:
		s.CanSettle, s.CanOverrule = !story.Final, story.Final && (!story.Mark || story.Resolved) && story.Loss == nil
		resumed := len(story.Traced) > 0 && story.Traced[len(story.Traced)-1].Resumes > 0
		s.CanFree = story.Step == 0 && len(story.Steps) == 0 && !resumed
	case operator.StateAbsent:
		if n := len(story.Traced); n > 0 && story.Traced[n-1].Effect != history.None {
			s.Expired = story.Traced[n-1].Attempt
		}
	default:
	}
	if story.Final {
		s.Saved = strconv.FormatInt(story.Time.UnixMilli(), 10)
	}
	// What was learned of one attempt, or of one result, says nothing of the next.
	if f.Attempt != story.Attempt || f.Saved != s.Saved {
		s.Form = form{By: f.By, Problem: f.Problem}
		if status == http.StatusConflict && story.Attempt != "" {
			s.Form.Problem = "This request changed nothing: since your page was shown, the record was settled or tried again. Read it anew."
		}
	}
	s.Answer = s.Form.answer(story.Record)
	for i, step := range story.Steps {
		if step.State == idempotency.StateUnknown && story.State != idempotency.StateDone {
			s.LostStep = &story.Steps[i]
			break
		}
	}
	for _, a := range story.Attempts {
		switch {
		case a.Verdict == idempotency.VerdictResolvedHappenedLate:
			s.Freed, s.FoundLate = "", true
		case a.Verdict == idempotency.VerdictResolvedDidNotHappen && a.Replaces != story.Attempt && a.Attempt != story.Attempt:
			s.Freed = a.Replaces
		case a.Verdict == idempotency.VerdictResolvedHappened && a.Replaces == s.Freed:
			s.Freed = ""
		}
	}
	return s
}

// unsentSettlement is the form alone, as it was filled in, for when the record cannot be read.
func unsentSettlement(v *visit, id idempotency.ID, f form) settlement {
	record := operator.Record{ID: id, Attempt: f.Attempt, Front: f.Front}
	return settlement{
		Story: &operator.Story{Record: record}, CanFree: true, CanOverrule: f.Saved != "", Saved: f.Saved,
		Answer: f.answer(record), Form: f, User: v.User,
	}
}

// Acknowledges reports whether the form is that of a loss.
func (s settlement) Acknowledges() bool { return s.Loss != nil || s.Form.Outcome == "acknowledge" }
