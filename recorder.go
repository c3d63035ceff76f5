package idempotency

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/bufpool"
)

var errHandlerReturned = errors.New("idempotency: write after the handler returned")

// A recorder is the handler's ResponseWriter. It holds the response back until
// the result is saved, unless the handler flushes or writes past the limit. It
// has no Unwrap and no ReadFrom, since those would let bytes go around it.
type recorder struct {
	w      http.ResponseWriter
	header http.Header // w's own, so that the handler sees what outer middleware set
	limit  int64
	held   bool // nothing may be sent before a transaction commits

	*recording

	status   int
	room     int64 // what Content-Length still allows; negative once it was exceeded
	live     bool  // the header has been sent, and writes go through
	flushed  bool
	hijacked bool
	notKept  bool
	finished bool

	spill    *os.File // the rest of a held response that is past the limit
	spillErr error
}

// A recording is the pooled part of a recorder.
type recording struct {
	body, meta []byte

	// The header at three moments:
	outer    fields // before the handler
	fixed    fields // at WriteHeader
	trailers fields // of those set by its return
}

var recordings = sync.Pool{New: func() any { return new(recording) }}

func (r *recorder) start(w http.ResponseWriter, limit int64, held bool) {
	r.w, r.header, r.limit, r.held = w, w.Header(), limit, held
	r.recording = recordings.Get().(*recording)
	r.outer.capture(r.header)
}

func (r *recorder) Header() http.Header { return r.header }

func (r *recorder) WriteHeader(status int) {
	switch {
	case r.status != 0 || r.finished:
	case status < 100 || status > 999:
		panic(fmt.Sprintf("invalid WriteHeader code %v", status)) // as net/http does
	case status < 200 && status != http.StatusSwitchingProtocols:
		r.w.WriteHeader(status) // not final
	default:
		r.status = status
		r.fixed.capture(r.header)
		r.room = math.MaxInt64
		if length := r.fixedValue("Content-Length"); length != "" {
			if n, err := strconv.ParseInt(length, 10, 64); err == nil && n >= 0 {
				r.room = n
			}
		}
	}
}

// Write never reports that the client has gone: the handler is to finish, and
// its result is for the retry.
func (r *recorder) Write(p []byte) (int, error) {
	switch {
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
		r.body = append(r.body, p...)
	case r.held:
		return r.writeSpill(p)
	}
	if r.live {
		_, _ = r.w.Write(p)
	}
	return len(p), nil
}

func (r *recorder) writeSpill(p []byte) (n int, err error) {
	if r.spill == nil && r.spillErr == nil {
		r.spill, r.spillErr = os.CreateTemp("", "idempotency-response-")
	}
	if r.spillErr == nil {
		n, r.spillErr = r.spill.Write(p)
	}
	return n, r.spillErr
}

// goLive sends what has been held back so far, if it may.
func (r *recorder) goLive() {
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
	r.w.WriteHeader(r.status)
	if len(r.body) > 0 {
		_, _ = r.w.Write(r.body)
	}
	now.addTo(r.header)
}

func (r *recorder) Flush() {
	if r.finished || r.hijacked {
		return
	}
	r.WriteHeader(http.StatusOK)
	if r.goLive(); r.live {
		r.flushed = true
		_ = http.NewResponseController(r.w).Flush()
	}
}

func (r *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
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

func (r *recorder) SetReadDeadline(t time.Time) error {
	return http.NewResponseController(r.w).SetReadDeadline(t)
}

func (r *recorder) SetWriteDeadline(t time.Time) error {
	return http.NewResponseController(r.w).SetWriteDeadline(t)
}

// EnableFullDuplex has nothing to do: the request has been read in full.
func (r *recorder) EnableFullDuplex() error { return nil }

// CloseNotify never fires. Some routers assume that the method exists.
func (r *recorder) CloseNotify() <-chan bool { return nil }

// finish ends the recording. The result refers to the recorder's buffers.
func (r *recorder) finish() Result {
	r.WriteHeader(http.StatusOK)
	r.finished = true
	h := r.recording
	h.trailers.captureTrailers(r.header, h.fixed.get("Trailer"))
	r.meta = appendTrailers(appendHeaders(r.meta, h.fixed, h.outer), h.trailers)
	if r.notKept || len(r.meta) > maxMetaBytes {
		return Result{Status: r.status, NotKept: true}
	}
	return Result{Status: r.status, Meta: r.meta, Body: r.body}
}

func (r *recorder) fixedValue(name string) string {
	if values := r.fixed.get(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

// response returns a copy of the finished response.
func (r *recorder) response() *Response {
	resp := &Response{Status: r.status, Header: http.Header{}, Trailer: r.trailers.asTrailer()}
	r.fixed.addTo(resp.Header)
	resp.Header = resp.Header.Clone()
	if !r.notKept {
		resp.Body = bytes.Clone(r.body)
	}
	return resp
}

// send gives the first caller what has been held back.
func (r *recorder) send() {
	if r.live {
		return
	}
	r.held = false
	r.fixed.addUndeclared(r.trailers)
	r.goLive()
	if r.spill != nil {
		if _, err := io.Copy(r.w, io.NewSectionReader(r.spill, 0, 1<<62)); err != nil {
			panic(http.ErrAbortHandler) // a body cut short must not look whole
		}
	}
}

// discard drops a held response, so that an error can go in its place.
func (r *recorder) discard() { r.outer.restore(r.header) }

func (r *recorder) close() {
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
		_ = r.spill.Close()
		_ = os.Remove(r.spill.Name())
	}
}
