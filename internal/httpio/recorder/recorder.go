// Package recorder is the HTTP machinery of the middleware. It reads a request's
// body, records the handler's response, and replays a saved one.
package recorder

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/httpio/bufpool"
	"github.com/idempotency/idempotency/internal/httpio/spool"
)

var errHandlerReturned = errors.New("idempotency: write after the handler returned")

// A Recorder is the handler's ResponseWriter. It holds the response back until
// the result is saved, unless the handler flushes or writes past the limit. It
// has no Unwrap and no ReadFrom, since those would let bytes go around it.
type Recorder struct {
	w      http.ResponseWriter
	header http.Header // w's own, so that the handler sees what outer middleware set
	limit  int64
	held   bool    // nothing may be sent before a transaction commits
	before outside // as it was before the handler

	*recording

	status   int
	room     int64 // what Content-Length still allows; negative once it was exceeded
	live     bool  // the header has been sent, and writes go through
	flushed  bool
	hijacked bool
	notKept  bool
	finished bool
	aside    bool // see StepAside

	spill    *spool.File // the rest of a held response that is past the limit
	spillErr error
}

// A recording is the pooled part of a Recorder.
type recording struct {
	body, meta []byte

	// The header at three moments:
	outer    fields // before the handler
	fixed    fields // at WriteHeader
	trailers fields // of those set by its return
}

var recordings = sync.Pool{New: func() any { return new(recording) }}

// Start begins to record for w. A body is kept up to limit. If held, nothing is
// sent before Send, whatever the handler does.
func (r *Recorder) Start(w http.ResponseWriter, limit int64, held bool) {
	r.w, r.header, r.limit, r.held = w, w.Header(), limit, held
	r.recording = recordings.Get().(*recording)
	r.outer.capture(r.header)
	r.before = outsideOf(w)
}

// Header implements [http.ResponseWriter].
func (r *Recorder) Header() http.Header { return r.header }

// WriteHeader implements [http.ResponseWriter].
func (r *Recorder) WriteHeader(status int) {
	switch {
	case r.aside:
		r.w.WriteHeader(status)
	case r.status != 0 || r.finished:
	case status < 100 || status > 999:
		panic(fmt.Sprintf("invalid WriteHeader code %v", status)) // as net/http does
	case status < 200 && status != http.StatusSwitchingProtocols:
		r.w.WriteHeader(status) // not final
		r.before = outsideOf(r.w)
	default:
		r.status = status
		r.fixed.capture(r.header)
		r.room = math.MaxInt64
		if length := r.HeaderValue("Content-Length"); length != "" {
			if n, err := strconv.ParseInt(length, 10, 64); err == nil && n >= 0 {
				r.room = n
			}
		}
	}
}

// Write never reports that the client has gone: the handler is to finish, and
// its result is for the retry.
func (r *Recorder) Write(p []byte) (int, error) {
	switch {
	case r.aside:
		return r.w.Write(p)
	case r.finished:
		return 0, errHandlerReturned
	case r.hijacked:
		return 0, http.ErrHijacked
	}
	r.WriteHeader(http.StatusOK)
	if r.room -= int64(len(p)); r.room < 0 {
		return 0, http.ErrContentLength // as net/http does, which would else refuse the body whole
	}
	if !r.notKept && int64(len(r.body)+len(p)) > r.limit {
		r.notKept = true
		r.goLive()
	}
	switch {
	case !r.notKept:
		r.grow(len(p))
		r.body = append(r.body, p...)
	case r.held:
		return r.writeSpill(p)
	}
	if r.live {
		_, _ = r.w.Write(p)
	}
	return len(p), nil
}

// grow makes room for n more bytes of a large body, which append would copy five times over.
func (r *Recorder) grow(n int) {
	need := int64(len(r.body) + n)
	if need <= int64(cap(r.body)) || need <= spool.Small {
		return
	}
	size := min(max(need, 2*int64(len(r.body))), r.limit)
	if r.room <= r.limit-need {
		size = need + r.room // all of the Content-Length
	}
	r.body = append(make([]byte, 0, size), r.body...)
}

func (r *Recorder) writeSpill(p []byte) (n int, err error) {
	if r.spill == nil && r.spillErr == nil {
		r.spill, r.spillErr = spool.NewFile()
	}
	if r.spillErr == nil {
		n, r.spillErr = r.spill.Write(p)
	}
	return n, r.spillErr
}

// goLive sends what has been held back so far, if it may.
func (r *Recorder) goLive() {
	if r.live || r.held {
		return
	}
	r.live = true
	// Changes since WriteHeader must not be sent as headers, but may be trailers.
	var now fields
	if !r.fixed.equal(r.header) {
		now.capture(r.header)
		r.fixed.restore(r.header)
	}
	if (r.finished || r.notKept) && len(r.body) > bufpool.MaxKept {
		parked := spool.Park(r.body)
		defer parked.Free()
		r.body = nil
		r.w.WriteHeader(r.status)
		send(r.w, parked.Reader())
	} else if r.w.WriteHeader(r.status); len(r.body) > 0 {
		_, _ = r.w.Write(r.body)
	}
	now.addTo(r.header)
}

// Flush implements [http.Flusher].
func (r *Recorder) Flush() {
	if r.finished || r.hijacked {
		return
	}
	r.WriteHeader(http.StatusOK)
	if r.goLive(); r.live {
		r.flushed = true
		_ = http.NewResponseController(r.w).Flush()
	}
}

// Hijack implements [http.Hijacker].
func (r *Recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	if r.held || r.finished {
		return nil, nil, fmt.Errorf("idempotency: cannot hijack in a transaction or after the handler: %w", http.ErrNotSupported)
	}
	if r.status != 0 {
		r.goLive()
	}
	conn, rw, err := http.NewResponseController(r.w).Hijack()
	if err == nil {
		r.hijacked, r.notKept = true, true
		r.WriteHeader(http.StatusSwitchingProtocols)
		r.live = true
	}
	return conn, rw, err
}

// SetReadDeadline is for [http.ResponseController].
func (r *Recorder) SetReadDeadline(t time.Time) error {
	return http.NewResponseController(r.w).SetReadDeadline(t)
}

// SetWriteDeadline is for [http.ResponseController].
func (r *Recorder) SetWriteDeadline(t time.Time) error {
	return http.NewResponseController(r.w).SetWriteDeadline(t)
}

// EnableFullDuplex has nothing to do: the request has been read in full.
func (r *Recorder) EnableFullDuplex() error { return nil }

// CloseNotify never fires. Some routers assume that the method exists.
func (r *Recorder) CloseNotify() <-chan bool { return nil }

// Status is the status that the handler has written, or zero.
func (r *Recorder) Status() int { return r.status }

// Live reports whether the caller has been sent the header.
func (r *Recorder) Live() bool { return r.live }

// Flushed reports whether the handler has sent a part of the response early.
func (r *Recorder) Flushed() bool { return r.flushed }

// Lost reports whether a held response could not be set aside, and cannot be sent.
func (r *Recorder) Lost() bool { return r.spillErr != nil }

// Finish ends the recording, and returns what is to be saved. The slices are the
// recorder's, until Send or Close. kept is false for a response that cannot be replayed.
func (r *Recorder) Finish() (meta, body []byte, kept bool) {
	r.WriteHeader(http.StatusOK)
	r.finished = true
	h := r.recording
	h.trailers.captureTrailers(r.header, h.fixed.get("Trailer"))
	r.meta = appendTrailers(appendHeaders(r.meta, h.fixed, h.outer), h.trailers)
	if r.notKept || len(r.meta) > maxMetaBytes {
		return nil, nil, false
	}
	return r.meta, r.body, true
}

// HeaderValue returns the first value that a header had when the status was written.
func (r *Recorder) HeaderValue(name string) string {
	if values := r.fixed.get(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

// Copy returns a copy of the finished response.
func (r *Recorder) Copy() (header, trailer http.Header, body []byte) {
	header = http.Header{}
	r.fixed.addTo(header)
	if !r.notKept {
		body = bytes.Clone(r.body)
	}
	return header.Clone(), r.trailers.asTrailer(), body
}

// Send gives the first caller what has been held back.
func (r *Recorder) Send() {
	if r.live {
		return
	}
	r.held = false
	r.fixed.addUndeclared(r.trailers)
	r.goLive()
	if r.spill != nil {
		if _, err := io.Copy(r.w, r.spill.Reader()); err != nil {
			panic(http.ErrAbortHandler) // a body cut short must not look whole
		}
	}
}

// Discard drops a held response, so that an error can go in its place.
func (r *Recorder) Discard() { r.outer.restore(r.header) }

// Close gives the memory back. Later writes fail, unless the recorder has stepped aside.
func (r *Recorder) Close() {
	r.finished = true
	r.body, r.meta = r.body[:0], r.meta[:0]
	r.outer.reset()
	r.fixed.reset()
	r.trailers.reset()
	if cap(r.body)+cap(r.meta) <= bufpool.MaxKept {
		recordings.Put(r.recording)
	}
	r.recording = nil
	if r.spill != nil {
		r.spill.Close()
	}
}
