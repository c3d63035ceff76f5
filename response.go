package idempotency

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/idempotency/idempotency/internal/httpio/recorder"
)

// frontFunction is that of "idem serve", whose results are JSON values, as are those of [Do].
const frontFunction = "function"

// A Response is a whole result, as a reconcile hook or an operator sees it.
type Response struct {
	Status          int         // zero means 200
	Header, Trailer http.Header // of the middleware's results only
	Body            []byte

	// Meta is the [Result.Meta] of any other front.
	Meta []byte
}

// result turns a response that a reconcile hook or an operator gave into a result
// for a front.
func (r *Response) result(front string) (Result, error) {
	if r == nil {
		return Result{}, errors.New("idempotency: the response is nil")
	}
	res := Result{Status: cmp.Or(r.Status, http.StatusOK), Body: r.Body, Meta: r.Meta}
	if res.Status < 200 || res.Status > 999 {
		return Result{}, fmt.Errorf("idempotency: the response has status %d: want 200 to 999", r.Status)
	}
	isValue := front == frontDo || front == frontStep || front == frontFunction
	if isValue && !res.failed() && len(res.Body) > 0 && !json.Valid(res.Body) {
		return Result{}, errors.New("idempotency: this record is a function's or a step's, so the response's body must be JSON")
	}
	if front == frontHTTP {
		meta, kept := recorder.EncodeMeta(r.Header, r.Trailer)
		res.Meta, res.NotKept = meta, !kept
	}
	return res, nil
}

// response returns the result of a record that is done.
func (r *record) response() *Response {
	if r.front == frontHTTP {
		if header, trailer, err := recorder.DecodeMeta(r.meta); err == nil {
			return &Response{Status: r.status, Header: header, Trailer: trailer, Body: r.body}
		}
	}
	return &Response{Status: r.status, Header: http.Header{}, Body: r.body, Meta: r.meta}
}

// failed reports whether the result of a record that is done is a failure.
func (r *record) failed() bool {
	if r.status >= 400 || r.front != frontHTTP {
		return r.status >= 400
	}
	code, err := recorder.RPCCode(r.meta, r.body)
	return code != 0 && err == nil
}
