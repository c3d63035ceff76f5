package cli

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// operationText names a step with its place and its call.
func operationText(operation string, step int, call idempotency.ID) string {
	if step == 0 {
		return operation
	}
	return fmt.Sprintf("%s (step %d of %s)", operation, step, call)
}

func runText(r *history.Run) string {
	if r.Resumes > 0 {
		return "was resumed " + counted(r.Resumes, "time") + ", and " + r.Outcome()
	}
	return r.Outcome()
}

func (p *page) run(indent string, r *history.Run) {
	text := runText(r)
	if r.Step > 0 {
		text = operationText(r.Operation, r.Step, r.StepOf) + " " + text
	}
	record := r.ID.String()
	if r.ID.IsZero() {
		record = "without a key"
	}
	p.linef("%s%s  %-32s  %s", indent, timeText(r.Began), record, text)
}

func countsText(c history.Counts) string {
	text := counted(c.Attempts, "attempt") + ", " + counted(c.Runs, "run") + ", " + counted(c.Replays, "replay")
	if c.Resumes > 0 {
		text += ", " + strconv.Itoa(c.Resumes) + " resumed"
	}
	if c.Reconciled > 0 {
		text += ", " + strconv.Itoa(c.Reconciled) + " reconciled"
	}
	if c.Refusals > 0 {
		text += ", " + counted(c.Refusals, "refusal")
	}
	if c.Steps > 0 {
		text += "; " + counted(c.Steps, "step attempt")
	}
	if c.Resolutions > 0 {
		text += "; " + counted(c.Resolutions, "resolution")
	}
	return text
}

// attempts prints a table, with a column of the caller's choice before the details.
func (p *page) attempts(attempts []history.Attempt, heading string, cell func(history.Attempt) string) {
	p.row("TIME", "VERDICT", "STATUS", heading, "DETAILS")
	for _, a := range attempts {
		details := "reason: " + a.Reason
		if a.By != "" {
			details = "by " + a.By + ", " + details
		}
		if a.Elsewhere {
			details = "done elsewhere, " + details
		}
		if a.Kind() != history.Resolved {
			details = operationText(a.Operation, a.Step, a.StepOf)
			if len(a.Fields) > 0 {
				details += " " + operator.FieldsText(a.Fields)
			}
			if a.Resumes != "" && a.Kind() == history.Ran {
				details += " (resumed)"
			}
		}
		p.row(timeText(a.Time), string(a.Verdict), statusText(a.Status), cmp.Or(cell(a), "-"), details)
		if a.Repeats > 0 {
			p.row(timeText(a.LastTime), string(a.Verdict), statusText(a.Status), "-", "the last of "+strconv.Itoa(a.Repeats)+" more")
		}
	}
}
