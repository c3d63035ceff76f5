package operator

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/serve"
)

const (
	frontCommand = "run"

	maxShownBodyBytes = 1 << 10
)

// ErrInvalid means that a decision is wrong in itself, whatever the record's state.
var ErrInvalid = invalid("the decision is invalid")

type invalid string

func (e invalid) Error() string        { return string(e) }
func (e invalid) Is(target error) bool { return target == ErrInvalid }

// An Answer is what retries get of a record that is settled as having happened.
type Answer struct {
	idempotency.Response
	Warning string // why its body may not be what was meant
	front   string
}

// TakesValue reports whether the record's result is a function's, which is JSON of its caller's type.
func (v Record) TakesValue() bool { return takesValue(v.Front) }

func takesValue(front string) bool { return front == "do" || front == "step" || front == serve.Front }

// IsCommand reports whether the record is one of "idem run".
func (v Record) IsCommand() bool { return v.Front == frontCommand }

// HasStatus reports whether the record's caller sees an HTTP status.
func (v Record) HasStatus() bool { return history.HasStatus(v.Front) }

// Answer completes what an operator gave. A nil Body and a zero Status stand for the defaults.
func (v Record) Answer(given idempotency.Response) (Answer, error) {
	a := Answer{Response: given, front: v.Front}
	a.Status = cmp.Or(a.Status, v.DefaultStatus())
	switch {
	case a.Status < 200 || a.Status > 599:
		return a, invalid(fmt.Sprintf("status %d: want 200 to 599", a.Status))
	case len(a.Body) > 0 && !allowsBody(a.Status):
		return a, invalid(fmt.Sprintf("a response with status %d has no body", a.Status))
	case a.Body == nil && !v.TakesValue() && allowsBody(a.Status): // only an empty body is sure to fit any type
		a.Body = fmt.Appendf(nil, `{"outcome":"happened","id":"%s"}`, v.ID)
	}
	if len(a.Body) == 0 {
		return a, nil
	}
	// Some editors begin a file with a byte order mark, which no JSON parser need accept.
	text, contentType := bytes.TrimPrefix(a.Body, []byte("\uFEFF")), "text/plain; charset=utf-8"
	switch err := json.Unmarshal(text, new(json.RawMessage)); {
	case err == nil:
		a.Body, contentType = text, "application/json"
	case v.TakesValue() && a.Status < http.StatusBadRequest:
		return a, invalid("a function's or a step's result must be JSON, with quotes around a text: " + err.Error())
	case v.expectsJSON(text, given.Header.Get("Content-Type")):
		a.Warning = "the body is not valid JSON (" + err.Error() + "), and retries get it as it is"
	}
	if a.Header.Get("Content-Type") == "" {
		if a.Header = given.Header.Clone(); a.Header == nil {
			a.Header = http.Header{}
		}
		a.Header.Set("Content-Type", contentType)
	}
	return a, nil
}

// DefaultStatus is that of an answer for which none is given. To mend a final result's body
// does not change its status, except that a 202 is replaced in order to end it.
func (v Record) DefaultStatus() int {
	if v.Final && v.Status >= http.StatusOK && v.Status != http.StatusAccepted {
		return v.Status
	}
	return http.StatusOK
}

// losesBody reports whether a default answer would take the place of a body that says more.
func losesBody(saved *idempotency.Response, a Answer) bool {
	return saved.Status != http.StatusAccepted && len(saved.Body) > 0 && len(a.Body) > 0 && !bytes.Equal(saved.Body, a.Body)
}

// expectsJSON decides only whether to warn. A command's output and a tool's text are often not JSON.
func (v Record) expectsJSON(body []byte, contentType string) bool {
	if contentType != "" {
		return strings.Contains(strings.ToLower(contentType), "json")
	}
	body = bytes.TrimSpace(body)
	return v.HasStatus() || bytes.HasPrefix(body, []byte("{")) || bytes.HasPrefix(body, []byte("["))
}

func allowsBody(status int) bool {
	return status != http.StatusNoContent && status != http.StatusResetContent && status != http.StatusNotModified
}

// Text says what retries get, in their caller's terms.
func (a Answer) Text() string {
	switch failed := a.Status >= http.StatusBadRequest; {
	case a.front == frontCommand && failed:
		return "A repeat exits with status 1."
	case a.front == frontCommand:
		return "A repeat exits with status 0."
	case (Record{Front: a.front}).HasStatus():
		return fmt.Sprintf("Retries get status %d.", a.Status)
	case failed:
		return "Retries get an error."
	}
	return "Retries are told that it is done."
}

// BodyText is the start of the body, or else what stands for it.
func (a Answer) BodyText() string {
	if len(a.Body) > maxShownBodyBytes {
		return strings.ToValidUTF8(string(a.Body[:maxShownBodyBytes]), "") + "…"
	}
	none := "(nothing)"
	if takesValue(a.front) {
		none = "(the zero value, or null)"
	}
	return cmp.Or(strings.ToValidUTF8(string(a.Body), "\uFFFD"), none)
}
