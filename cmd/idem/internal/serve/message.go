package serve

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/tool"
)

// This file has the messages of docs/serve.md.

// protocol changes when a client of the last one would misread a message.
const protocol = 1

// A request is a line from the client.
type request struct {
	ID   int64  `json:"id"`
	Type string `json:"type"`

	// Of a call, and Scope also of a cancel.
	Function function        `json:"function"`
	Args     json.RawMessage `json:"args"`
	Scope    *string         `json:"scope"`
	At       int64           `json:"at"`

	// Of a result, and of a call that hands one in.
	Result  *result        `json:"result"`
	Record  idempotency.ID `json:"record"`
	Attempt string         `json:"attempt"`

	// Of a cancel.
	Running bool `json:"running"`
}

func parseRequest(line []byte) (request, error) {
	var r request
	d := json.NewDecoder(bytes.NewReader(line))
	d.DisallowUnknownFields() // a misspelt option must not guard less than was meant
	switch err := d.Decode(&r); {
	case err != nil:
		return r, err
	case len(bytes.TrimSpace(line[d.InputOffset():])) > 0:
		return r, errors.New("the line has more than one message")
	case r.ID <= 0:
		return r, errors.New("id must be a positive integer")
	case r.Type != "call" && r.Type != "result" && r.Type != "cancel":
		return r, fmt.Errorf("type is %.32q: want call, result or cancel", r.Type)
	case r.Result == nil && (r.Type == "result" || r.Attempt != ""):
		return r, errors.New("result is missing")
	case r.Result != nil && !slices.Contains([]outcome{done, notDone, failed, notKept}, r.Result.Outcome):
		return r, fmt.Errorf("outcome is %.32q: want done, not_done, failed or not_kept", r.Result.Outcome)
	case r.Result != nil && r.Type == "call" && (r.Record.IsZero() || r.Attempt == ""):
		return r, errors.New("a call with a result needs its record and its attempt")
	}
	return r, nil
}

func (r *request) scope() string {
	if r.Scope == nil {
		return idempotency.SingleCaller(nil)
	}
	return *r.Scope
}

// A function is what the user has said about the one that is called.
type function struct {
	Name     string       `json:"name"`
	Tool     bool         `json:"tool"`
	Lookup   bool         `json:"lookup"`
	Fields   []string     `json:"fields"`
	Ignore   []string     `json:"ignore"`
	Labels   []string     `json:"labels"`
	Exact    bool         `json:"exact"`
	Repeats  tool.Repeats `json:"repeats"`
	RepeatOf bool         `json:"repeat_of"`
	TTL      *float64     `json:"ttl"`
	Timeout  *float64     `json:"timeout"`
	Settle   *float64     `json:"settle"`
	Wait     *float64     `json:"wait"`
}

func (f *function) settings() (tool.Settings, error) {
	var check settings.Check
	// seconds returns 0 for the default, so where zero seconds make sense they need another value.
	seconds := func(name string, s *float64, forZero time.Duration) time.Duration {
		switch {
		case s == nil:
			return 0
		case *s == 0 && forZero != 0:
			return forZero
		}
		check.That(0.001 <= *s && *s <= settings.DurationLimit.Seconds(), "%s is %v: want seconds, from 0.001 to 50 years", name, *s)
		return time.Duration(*s * float64(time.Second))
	}
	s := tool.Settings{
		Labels: f.Labels, Repeats: f.Repeats, Repeatable: true, TakesRepeatOf: true, ForProgram: !f.Tool,
		TTL: seconds("ttl", f.TTL, 0), Timeout: seconds("timeout", f.Timeout, 0),
		Settle: seconds("settle", f.Settle, time.Millisecond), Wait: seconds("wait", f.Wait, -1),
	}
	if len(f.Fields)+len(f.Ignore) > 0 {
		s.Intent, s.Repeatable = &idempotency.Intent{Fields: f.Fields, Ignore: f.Ignore, Exact: f.Exact}, f.RepeatOf
	}
	switch {
	case f.Repeats != "":
	case f.Tool:
		s.Repeats = tool.Auto
	default:
		s.Repeats = tool.Replay // a program cannot be asked
	}
	check.That(f.Name != "", "name is empty")
	check.That(s.Intent != nil || !f.Exact, "exact needs fields")
	check.That(s.Repeats == tool.Replay || s.Repeats == tool.Run || f.Tool && (s.Repeats == tool.Auto || s.Repeats == tool.Ask),
		"repeats is %.32q: want replay or run, or for a tool also auto or ask", s.Repeats)
	check.Add(s.Spec(f.Name).Validate(""))
	return s, check.Err()
}

// An outcome is how a function or a look-up ended.
type outcome string

const (
	done    outcome = "done"     // it returned Value
	notDone outcome = "not_done" // it says that nothing happened
	failed  outcome = "failed"   // it threw, which proves nothing
	notKept outcome = "not_kept" // it returned what JSON would change
)

type result struct {
	Outcome outcome         `json:"outcome"`
	Value   json.RawMessage `json:"value"`
	Message string          `json:"message"`
}

func (r *result) forGuard() idempotency.Result {
	switch {
	case r.Outcome == notDone:
		return idempotency.Result{Status: http.StatusBadRequest, Effect: idempotency.EffectNone}
	case r.Outcome == failed:
		return idempotency.Result{Status: http.StatusInternalServerError, Text: r.Message, Effect: idempotency.EffectUnknown}
	case r.Outcome == notKept || len(r.Value) > settings.MaxResponseBytes:
		return idempotency.Result{Status: http.StatusOK, NotKept: true, Effect: idempotency.EffectDone}
	}
	return idempotency.Result{Status: http.StatusOK, Body: r.Value, Effect: idempotency.EffectDone}
}

// A message is a line to the client.
type message struct {
	ID   int64  `json:"id,omitzero"`
	Type string `json:"type"`

	Protocol int `json:"protocol,omitzero"`

	// Of a run or a lookup, and Record also of an answer.
	Record  idempotency.ID             `json:"record,omitzero"`
	Attempt string                     `json:"attempt,omitzero"`
	Key     string                     `json:"key,omitzero"`
	First   map[string]json.RawMessage `json:"first,omitempty"`

	// Of an answer.
	Verdict idempotency.Verdict `json:"verdict,omitzero"`
	Value   json.RawMessage     `json:"value,omitempty"`
	Text    string              `json:"text,omitzero"`

	// Of an error, or of a failure to start.
	Code       string  `json:"code,omitzero"`
	Message    string  `json:"message,omitzero"`
	RetryAfter float64 `json:"retry_after,omitzero"`
}

const codeBadMessage = "bad_message"

// badMessage ends the call with this id, unless that is zero.
func badMessage(id int64, why error) message {
	return message{ID: id, Type: "error", Code: codeBadMessage, Message: why.Error()}
}

func refusal(id int64, e *idempotency.Error) message {
	m := message{ID: id, Type: "error", Record: e.ID, Code: e.Code, Message: e.Detail, RetryAfter: e.RetryAfter.Seconds()}
	if e.Err != nil { // the client is the program itself, which may know the cause
		m.Message += " Cause: " + e.Err.Error()
	}
	return m
}
