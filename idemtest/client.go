package idemtest

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	// A client's pauses double, so it gives up after about two hours: long past any Timeout and Settle of a test's.
	maxAttempts = 14
	firstPause  = time.Second

	// patience is how long it waits for one answer.
	patience = time.Hour
)

// An answer is what a client got. One with no text is none at all.
type answer struct {
	text       string
	kind       answerKind
	replayed   bool
	retryAfter time.Duration
}

type answerKind uint8

const (
	tryAgain answerKind = iota
	success
	refusal // for good, and the request is to blame
	failure // for good
)

func (a answer) String() string {
	if a.replayed {
		return a.text + " (a replay)"
	}
	return a.text
}

// retryUntilItEnds is one client.
func (w *World) retryUntilItEnds() {
	var last answer
	for try := range maxAttempts {
		var struck int
		w.locked(func() { struck = w.struck })
		p := w.alive()
		got := w.send(p)
		if got.text != "" {
			if s, _ := w.visit(atAnswer, "the answer"); s == drop {
				w.note("the answer is lost: %v", got)
				got = answer{}
			} else if got.text != last.text {
				w.note("the client is told: %v", got)
			}
		}
		if last = got; got.kind != tryAgain {
			break
		}
		time.Sleep(max(got.retryAfter, firstPause<<max(try-1, 0)))
		if w.restartsAfter(struck) {
			w.kill(p)
		}
	}
	w.locked(func() { w.answers = append(w.answers, last) })
}

// restartsAfter reports whether a fault has struck since so many had. A duplicate is none of the service's.
func (w *World) restartsAfter(struck int) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.struck > struck && w.plan.faults[w.struck-1].strike != duplicate
}

func (w *World) send(p *process) answer {
	from := origin{process: p}
	var other bool
	w.locked(func() {
		w.attempts++
		from.attempt, other = w.attempts, w.plan.other
	})
	answered := make(chan answer, 1)
	go func() {
		var got answer
		defer func() { // as net/http does, which closes the connection
			if why := recover(); why != nil {
				w.note("the handler panics: %v", why)
			}
			answered <- got
		}()
		got = w.service.serve(from, other)
	}()
	select {
	case got := <-answered:
		return got
	case <-p.dead:
	case <-time.After(patience):
		w.note("the client gives up waiting")
	}
	return answer{}
}

func (s *Service) serve(from origin, other bool) answer {
	request, call := s.Request, s.Call
	if other {
		request, call = s.OtherRequest, s.OtherCall
	}
	if call != nil {
		ctx, cancel := context.WithCancel(context.WithValue(context.Background(), originKey{}, from))
		defer cancel()
		return answerOfError(call(ctx, from.process.guard))
	}
	r, recorder := request(), httptest.NewRecorder()
	ctx, cancel := context.WithCancel(context.WithValue(r.Context(), originKey{}, from))
	defer cancel()
	if r.Body == nil { // a server's request always has one
		r.Body = http.NoBody
	}
	from.process.handler.ServeHTTP(recorder, r.WithContext(ctx))
	return answerOfResponse(recorder)
}

func answerOfResponse(r *httptest.ResponseRecorder) answer {
	code := r.Header().Get("Idempotency-Error")
	a := answer{text: fmt.Sprint(r.Code, " ", code), replayed: r.Header().Get("Idempotent-Replayed") == "true"}
	if code == "" {
		a.text = strings.TrimSpace(fmt.Sprintf("%d %.40s", r.Code, strings.Join(strings.Fields(r.Body.String()), " ")))
	}
	if seconds, err := strconv.Atoi(r.Header().Get("Retry-After")); err == nil {
		a.retryAfter = time.Duration(seconds) * time.Second
	}
	busy := r.Code == http.StatusRequestTimeout || r.Code == http.StatusTooEarly || r.Code == http.StatusTooManyRequests
	switch {
	case r.Code < 400:
		a.kind = success
	case (r.Code >= 500 || busy) && a.replayed:
		a.kind = failure
	case r.Code < 500 && !busy && a.retryAfter == 0:
		a.kind = refusal
	}
	return a
}

func answerOfError(err error) answer {
	if err == nil {
		return answer{text: "success", kind: success}
	}
	a := answer{text: fmt.Sprintf("%.120q", err.Error())}
	if e, ok := errors.AsType[*idempotency.Error](err); ok {
		if a.text, a.retryAfter = e.Code, e.RetryAfter; e.Status < 500 && e.RetryAfter == 0 {
			a.kind = refusal
		}
	} else if _, a.replayed = errors.AsType[*idempotency.ReplayedError](err); a.replayed {
		a.kind = failure
	}
	return a
}
