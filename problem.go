package idempotency

import (
	"encoding/json"
	"net/http"
	"strconv"
	"time"
)

// headerError carries the code of a refusal, so that a client or another guard
// can tell it from the handler's own errors without reading the body.
const headerError = "Idempotency-Error"

// A problem is the body of a refusal, after RFC 9457. With no "type" member, the
// title is the status's own phrase (section 4.2.1).
type problem struct {
	Title  string `json:"title"`
	Status int    `json:"status"`
	Code   string `json:"code"`
	Detail string `json:"detail"`
	ID     ID     `json:"id,omitzero"`

	// Without this member, Stripe's Node client takes a 4xx for a success.
	Error struct {
		Type    string `json:"type"`
		Code    string `json:"code"`
		Message string `json:"message"`
	} `json:"error"`
}

// WriteError sends e as application/problem+json, with the headers that tell
// clients whether to retry. It leaves out e.Err.
func WriteError(w http.ResponseWriter, _ *http.Request, e *Error) {
	p := problem{Title: http.StatusText(e.Status), Status: e.Status, Code: e.Code, Detail: e.Detail, ID: e.ID}
	p.Error.Type, p.Error.Code, p.Error.Message = "idempotency_error", e.Code, e.Detail

	h := w.Header()
	setErrorHeaders(h, e)
	h.Del("Content-Length")
	h.Set("Content-Type", "application/problem+json")
	h.Set("X-Content-Type-Options", "nosniff")
	w.WriteHeader(e.Status)
	_ = json.NewEncoder(w).Encode(p) // only a client that has gone can make it fail
}

func setErrorHeaders(h http.Header, e *Error) {
	should := strconv.FormatBool(e.RetryAfter > 0)
	h.Set(headerError, e.Code)
	h.Set("X-Should-Retry", should)
	h.Set("Stripe-Should-Retry", should)
	if e.RetryAfter > 0 {
		h.Set("Retry-After", strconv.FormatInt(int64((e.RetryAfter+time.Second-1)/time.Second), 10))
	}
}

// refusalEffect says what a refusal by a guard further in, or upstream, means
// for the attempt that relays it. It is zero for a code that is not ours.
func refusalEffect(code string) Effect {
	if r := reasons[code]; r != nil {
		return r.effect
	}
	return 0
}
