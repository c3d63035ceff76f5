package idemtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	// A client's pauses double, and it gives up two hours after the last fault: long past any Timeout and Settle of a test's.
	firstPause   = time.Second
	longestPause = 15 * time.Minute
	persistence  = 2 * time.Hour

	// patience is how long it waits for one answer.
	patience = time.Hour
)

// An answer is what a client got. One with no text is none at all.
type answer struct {
	text       string
	kind       answerKind
	replayed   bool
	retryAfter time.Duration
	attempt    int
}

type answerKind uint8

const (
	tryAgain answerKind = iota
	success
	refusal // for good, and the request is to blame
	failure // for good
	busy    // for good, though its status says that nothing was done and to come again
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
	for pause, goOn := firstPause/2, true; goOn; pause = min(2*pause, longestPause) {
		var struck int
		w.locked(func() { struck = w.struck })
		p := w.alive()
		got := w.send(p)
		if got.text != "" {
			if s, _ := w.visit(atAnswer, "the answer"); s.mishap == drop || s.mishap == lateRetry {
				w.note("the answer is lost: %v", got)
				if got = (answer{}); s.mishap == lateRetry {
					got.retryAfter = longestPause
				}
			} else if got.text != last.text {
				w.note("the client is told: %v", got)
			}
		}
		if last = got; got.kind != tryAgain {
			break
		}
		time.Sleep(max(got.retryAfter, firstPause, pause))
		if w.restartsAfter(struck) {
			w.kill(p)
		}
		w.locked(func() { goOn = time.Since(w.lastStruck) < persistence })
	}
	w.locked(func() { w.answers = append(w.answers, last) })
}

// restartsAfter reports whether a fault that calls for a restart has struck since so many had.
func (w *World) restartsAfter(struck int) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.plan.faults[struck:w.struck], func(f fault) bool { return f.restart })
}

func (w *World) send(p *process) answer {
	if p.isDead() { // while it started
		return answer{}
	}
	from := origin{process: p}
	var other bool
	w.locked(func() {
		w.attempts++
		from.attempt, other = w.attempts, w.plan.other
	})
	answered := make(chan answer, 1)
	go func() {
		w.adopt(p)
		var got answer
		defer func() { // as net/http does, which closes the connection
			if why := recover(); why != nil {
				w.note("the handler panics: %v", why)
			}
			answered <- got
		}()
		got = w.serve(from, other)
		got.attempt = from.attempt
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

func (w *World) serve(from origin, other bool) answer {
	s := &w.service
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
	// Only the values of its context are kept. One from outside the bubble, such as the test's, must never cancel one inside.
	ctx, cancel := context.WithCancel(context.WithValue(context.WithoutCancel(r.Context()), originKey{}, from))
	defer cancel()
	r = r.Clone(ctx)
	w.noteRequest(r, from.attempt)
	from.process.handler.ServeHTTP(recorder, r)
	return answerOfResponse(recorder)
}

// A sentRequest is the parts of a request that the other caller's must share.
type sentRequest struct{ method, url, key, body string }

func (r sentRequest) differsFrom(first sentRequest) string {
	switch {
	case r.method != first.method || r.url != first.url:
		return "method or URL"
	case r.key != first.key:
		return "key"
	default:
		return "" // a body may name its caller, and one that matters gets request_mismatch
	}
}

// noteRequest gives r a body as a server would, and checks that a retry still has one.
func (w *World) noteRequest(r *http.Request, attempt int) {
	var body []byte
	if r.Body != nil {
		body, _ = io.ReadAll(r.Body) // one that was closed reads as empty
	}
	r.Body = io.NopCloser(bytes.NewReader(body))
	w.locked(func() {
		if attempt == 1 {
			w.request = sentRequest{r.Method, r.URL.RequestURI(), r.Header.Get("Idempotency-Key"), string(body)}
		} else if len(body) == 0 && w.request.body != "" {
			w.mistake = errors.New("the retry has an empty body, as the first attempt has read it. Make the request and its body in Request")
		}
	})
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
	later := r.Code == http.StatusRequestTimeout || r.Code == http.StatusTooEarly || r.Code == http.StatusTooManyRequests
	switch {
	case r.Code == http.StatusAccepted && !a.replayed: // it promises nothing until it is saved
	case r.Code < 400:
		a.kind = success
	case later && a.replayed:
		a.kind = busy
	case r.Code >= 500 && a.replayed:
		a.kind = failure
	case r.Code < 500 && !later && (a.retryAfter == 0 || a.replayed):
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
