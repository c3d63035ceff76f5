package operator

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// The states that the store does not have.
const (
	StateFailed     idempotency.State = "failed" // in a list, a done record whose result is a failure
	StateAbsent     idempotency.State = "absent"
	StateNotChecked idempotency.State = "not_checked"
)

// A Record is what may be shown of a record. It has no header or body of a saved result.
type Record struct {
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
	Work      Work              `json:"work,omitzero"`
	Failure   Failure           `json:"failure,omitzero"`
	Resolved  bool              `json:"resolved,omitzero"` // an operator supplied its result
	Final     bool              `json:"final,omitzero"`    // its result changes only by an overrule

	// Only in a list:
	WaitsFor Wait    `json:"waits_for,omitempty"`
	LostStep *Record `json:"lost_step,omitempty"`

	Loss *history.Loss `json:"loss,omitempty"` // it is no write's record, and tells of this loss
	Mark bool          `json:"mark,omitzero"`  // it stands for a record that the store has lost
}

// Work is the JSON of an [idempotency.Work].
type Work struct {
	Scope     string `json:"scope,omitempty"`
	Key       string `json:"key,omitempty"`
	API       string `json:"api,omitempty"`
	Arguments string `json:"arguments,omitempty"` // text, as they may be cut short
}

// A Failure is the start of the answer that left a record unfinished.
type Failure struct {
	Status int    `json:"status"`
	Body   string `json:"body,omitempty"`
}

// A Detail is a named part of a record. Its text is a caller's or a target's.
type Detail struct{ Name, Text string }

// Details returns what the record has of its work and its failure.
func (v *Record) Details() []Detail {
	failure := ""
	if v.Failure.Status != 0 {
		failure = strings.TrimSpace("status " + strconv.Itoa(v.Failure.Status) + " " + v.Failure.Body)
	}
	all := []Detail{{"Scope", v.Work.Scope}, {"Key", v.Work.Key}, {"API", v.Work.API}, {"Arguments", v.Work.Arguments}, {"Failure", failure}}
	return slices.DeleteFunc(all, func(d Detail) bool { return d.Text == "" })
}

// Identity returns the details that tell the record from others of its operation, each cut short for a list.
// Arguments may hold secrets, so they are left out where fields tell that.
func (v Record) Identity() []Detail {
	details := slices.DeleteFunc(v.Details(), func(d Detail) bool { return d.Name == "Failure" || d.Name == "Arguments" && len(v.Fields) > 0 })
	for i, d := range details {
		if runes := []rune(d.Text); len(runes) > maxListedRunes {
			details[i].Text = string(runes[:maxListedRunes-1]) + "…"
		}
	}
	return details
}

const maxListedRunes = 120

func viewRecord(info idempotency.RecordInfo) Record {
	v := Record{
		ID: info.ID, State: info.State, Attempt: info.Attempt, Time: info.Time.UTC(),
		Front: info.Front, Operation: info.Operation, SettlesIn: info.SettlesIn, StepOf: info.StepOf, Step: info.Step,
		Work: Work(info.Work), Mark: history.IsMark(info), Resolved: info.Resolved, Final: info.Final,
	}
	if info.Front == "http" {
		v.Work.Scope, _, _ = strings.Cut(v.Work.Scope, "\n") // the proxy adds a route's host and its own name
	}
	v.noteLoss(info.Front, info.Operation)
	if f := info.Failure; f != nil {
		v.Failure = Failure{f.Status, strings.ToValidUTF8(string(f.Body), "\uFFFD")}
	}
	if info.Response != nil && !v.Mark {
		v.Status = info.Response.Status
	}
	return v
}

func (v *Record) noteLoss(front, operation string) {
	if l, ok := history.LossOf(front, operation); ok {
		v.Loss, v.Front, v.Operation, v.SettlesIn = &l, front, operation, 0
	}
}

// describe takes what the store lacks from the record's latest run. Later
// attempts may be other requests, which were refused.
func (v *Record) describe(attempts []history.Attempt) {
	for _, a := range attempts {
		v.noteLoss(a.Front, a.Operation)
		if kind := a.Kind(); kind == history.Ran || kind == history.Reconciled {
			v.Front, v.Operation, v.Fields = a.Front, a.Operation, a.Fields
			v.StepOf, v.Step = a.StepOf, a.Step
		}
	}
}

// NeedsSomeone is true of what the watcher calls [idempotency.Unsettled].
func (v *Record) NeedsSomeone() bool {
	return v.State == idempotency.StateUnknown || v.State == idempotency.StateUnreadable || v.LostStep != nil ||
		v.State == idempotency.StateInterrupted && v.SettlesIn == 0
}

// A Run is the JSON of a [history.Run].
type Run struct {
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

// ViewRun returns r as it is shown.
func ViewRun(r *history.Run) Run {
	return Run{
		r.ID, r.Attempt, r.Began.UTC(), r.Operation, r.Scope, r.Effect.String(), r.Witness.String(), r.Status, r.Inferred,
		r.Interrupted && r.Effect == history.Unknown, r.Resumes, r.StepOf, r.Step,
	}
}

// ViewAll never returns nil, so that an empty list is [] in JSON.
func ViewAll[T, V any](items []T, view func(T) V) []V {
	views := make([]V, len(items))
	for i, item := range items {
		views[i] = view(item)
	}
	return views
}

// FieldsText quotes where it must, so that one value cannot pass for two fields.
func FieldsText(fields map[string]string) string {
	quote := func(s string) string {
		if s == "" || strings.ContainsAny(s, ` ="\`) {
			return strconv.Quote(s)
		}
		return s
	}
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		pairs = append(pairs, quote(name)+"="+quote(fields[name]))
	}
	return strings.Join(pairs, " ")
}
