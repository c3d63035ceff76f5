package recorder

import (
	"net/http"
	"reflect"
	"runtime"
	"strings"
)

// The handlers of Gin and Echo do not write to the ResponseWriter that middleware hands on, but
// to their router's context, and the router answers their errors after the middleware has
// returned. This file notices that. It cannot import a router, so it knows their writers by
// their methods, and their adapters by the call stack. bench/compat tests it with the real ones.

const (
	maxWrappers = 16 // writers that are searched, outwards from the recorder's
	maxFrames   = 64 // callers that are searched, outwards from the guard
)

// An outside is what the writers around the recorder say of themselves.
type outside struct {
	status    int
	written   bool
	gin, echo bool
}

func outsideOf(w http.ResponseWriter) (o outside) {
	for range maxWrappers {
		switch w := w.(type) {
		case interface {
			Status() int
			Written() bool
		}:
			_, isGin := w.(interface{ WriteHeaderNow() })
			o.status, o.written, o.gin = w.Status(), o.written || w.Written(), o.gin || isGin
		case interface{ Before(func()) }:
			o.addEcho(reflect.Indirect(reflect.ValueOf(w)))
		}
		switch wrapper := w.(type) {
		case *Recorder:
			w = wrapper.w
		case interface{ Unwrap() http.ResponseWriter }:
			w = wrapper.Unwrap()
		default:
			return o
		}
	}
	return o
}

// addEcho reads an echo.Response, which has fields where others have methods.
func (o *outside) addEcho(response reflect.Value) {
	if response.Type().Name() != "Response" || response.Kind() != reflect.Struct {
		return
	}
	status, committed := response.FieldByName("Status"), response.FieldByName("Committed")
	if status.CanInt() && committed.Kind() == reflect.Bool {
		o.status, o.written, o.echo = int(status.Int()), o.written || committed.Bool(), true
	}
}

// Missed reports whether the response of a handler that has returned went around the recorder,
// or may yet be written by its router. sent is its status if the caller has been sent it, and else zero.
// It must be called on the goroutine that the router called the guard on.
func (r *Recorder) Missed() (sent int, missed bool) {
	if r.live {
		return 0, false
	}
	switch now := outsideOf(r.w); {
	case now.written && !r.before.written:
		return now.status, true
	case now.status != r.before.status:
		return 0, true
	}
	return 0, r.status == 0 && r.routerMayAnswer()
}

// routerMayAnswer reports whether the guard is mounted so that a handler's error is answered outside it.
func (r *Recorder) routerMayAnswer() bool {
	if !r.before.gin && !r.before.echo {
		return false
	}
	var callers [maxFrames]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	for {
		// A closure that was inlined has the name of its caller's package, but its own file.
		frame, more := frames.Next()
		switch {
		case strings.Contains(frame.File, "labstack/echo"):
			// WrapMiddleware has two closures. The one that is an http.Handler has left the
			// middleware that it wraps, so the guard is mounted further in, by other means.
			caller, _ := frames.Next()
			return strings.Contains(frame.Function, ".WrapMiddleware.") && caller.Function != "net/http.HandlerFunc.ServeHTTP"
		case strings.Contains(frame.File, "gin-gonic/gin"):
			// These two mount a plain handler, which has no way to Gin's context.
			return !strings.Contains(frame.Function, ".WrapH.") && !strings.Contains(frame.Function, ".WrapF.")
		case !more:
			return r.before.gin
		}
	}
}

// StepAside leaves a missed response to the router. It sends what little it has
// recorded, and passes on every later write, also after Close.
func (r *Recorder) StepAside() {
	if r.status != 0 && r.status != http.StatusOK { // a 200 may be only the default, in place of the router's status
		r.w.WriteHeader(r.status)
	}
	if len(r.body) > 0 {
		_, _ = r.w.Write(r.body)
	}
	r.aside = true
}

// StepAsideAfterPanic lets Echo's recovery answer, as WrapMiddleware leaves it writing to the recorder.
func (r *Recorder) StepAsideAfterPanic() {
	if r.live || !r.before.echo {
		return
	}
	r.Discard()
	if r.status != 0 {
		r.w.WriteHeader(http.StatusInternalServerError) // Echo may believe that it has answered
	}
	r.aside = true
}
