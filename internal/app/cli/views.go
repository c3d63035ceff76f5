package cli

import (
	"cmp"
	"fmt"
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/app/history"
)

// The JSON names of these types, and of each command's own, are a released format.

type recordView struct {
	ID        idempotency.ID    `json:"id"`
	State     idempotency.State `json:"state"`
	Attempt   string            `json:"attempt,omitempty"`
	Time      time.Time         `json:"time,omitzero"`
	Front     string            `json:"front,omitempty"`
	Operation string            `json:"operation,omitempty"`
	Fields    map[string]string `json:"fields,omitempty"`
	Status    int               `json:"status,omitzero"`
	SettlesIn time.Duration     `json:"settles_in_ns,omitzero"`
	StepOf    idempotency.ID    `json:"step_of,omitzero"`
	Step      int               `json:"step,omitzero"`
}

func viewRecord(info idempotency.RecordInfo) recordView {
	v := recordView{
		ID: info.ID, State: info.State, Attempt: info.Attempt, Time: info.Time.UTC(),
		Front: info.Front, Operation: info.Operation, SettlesIn: info.SettlesIn, StepOf: info.StepOf, Step: info.Step,
	}
	if info.Response != nil {
		v.Status = info.Response.Status
	}
	return v
}

// describe takes what the store lacks from the record's latest run. Later
// attempts may be other requests, which were refused.
func (v *recordView) describe(attempts []history.Attempt) {
	for _, a := range attempts {
		if kind := a.Kind(); kind == history.Ran || kind == history.Reconciled {
			v.Front, v.Operation, v.Fields = a.Front, a.Operation, a.Fields
			v.StepOf, v.Step = a.StepOf, a.Step
		}
	}
}

type runView struct {
	ID        idempotency.ID `json:"id"`
	Attempt   string         `json:"attempt,omitempty"`
	Time      time.Time      `json:"time"`
	Operation string         `json:"operation,omitempty"`
	Scope     string         `json:"scope,omitempty"`
	Effect    string         `json:"effect"`
	Witness   string         `json:"witness"`
	Status    int            `json:"status,omitzero"`
	Inferred  bool           `json:"inferred,omitzero"`

	Interrupted bool           `json:"interrupted,omitzero"`
	Resumes     int            `json:"resumes,omitzero"`
	StepOf      idempotency.ID `json:"step_of,omitzero"`
	Step        int            `json:"step,omitzero"`
}

func viewRun(r *history.Run) runView {
	return runView{
		r.ID, r.Attempt, r.Began.UTC(), r.Operation, r.Scope, r.Effect.String(), r.Witness.String(), r.Status, r.Inferred,
		r.Interrupted && r.Effect == history.Unknown, r.Resumes, r.StepOf, r.Step,
	}
}

// viewAll never returns nil, so that an empty list is [] in JSON.
func viewAll[T, V any](items []T, view func(T) V) []V {
	views := make([]V, len(items))
	for i, item := range items {
		views[i] = view(item)
	}
	return views
}

// operationText names a step with its place and its call.
func operationText(operation string, step int, call idempotency.ID) string {
	if step == 0 {
		return operation
	}
	return fmt.Sprintf("%s (step %d of %s)", operation, step, call)
}

func runText(r *history.Run) string {
	if r.Resumes > 0 {
		return "was resumed " + counted(r.Resumes, "time") + ", and " + effectText(r)
	}
	return effectText(r)
}

func effectText(r *history.Run) string {
	switch partly := r.MayBePartlyDone(); {
	case partly && r.Gone:
		return "may be partly done; its record is gone"
	case partly && r.Interrupted:
		return "stopped before its end, so it may be partly done"
	case partly:
		return "may be partly done"
	case r.Effect == history.Running:
		return "is still running"
	case r.Effect == history.Unknown && r.Gone:
		return "may have had its effect; its record is gone"
	case r.Effect == history.Unknown:
		return "may have had its effect"
	case r.Effect == history.Failed:
		return fmt.Sprintf("failed with status %d, and may have had an effect", r.Status)
	case r.Effect == history.Found && r.Witness == history.Replay:
		return "replayed a result whose run is not in the journal"
	case r.Effect == history.Found && r.Inferred:
		return "found an effect, which may have been made by hand"
	case r.Effect == history.Found:
		return "was lost, and a look-up then found an effect"
	case r.Effect == history.Done && r.Witness == history.Operator:
		return "happened, an operator said"
	case r.Effect == history.Done:
		return fmt.Sprintf("succeeded with status %d", r.Status)
	case r.Witness == history.Operator:
		return "did not happen, an operator said"
	case r.Witness == history.Hook:
		return "was lost, and a look-up then found no effect"
	}
	return "had no effect"
}

func (p *page) run(indent string, r *history.Run) {
	text := runText(r)
	if r.Step > 0 {
		text = operationText(r.Operation, r.Step, r.StepOf) + " " + text
	}
	p.linef("%s%s  %s  %s", indent, timeText(r.Began), r.ID, text)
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
		if a.Kind() != history.Resolved {
			details = operationText(a.Operation, a.Step, a.StepOf)
			if len(a.Fields) > 0 {
				details += " " + fieldsText(a.Fields)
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
