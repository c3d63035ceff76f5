package tee

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
)

// A Response is a ResponseWriter that passes everything on at once, and takes notes.
type Response struct {
	http.ResponseWriter
	Copy io.Writer // if set, gets the body after the client

	Status   int // zero until it is written
	Failed   bool
	Flushed  bool
	Hijacked bool
}

// WriteHeader implements [http.ResponseWriter].
func (t *Response) WriteHeader(status int) {
	t.ResponseWriter.WriteHeader(status)
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		t.start(status)
	}
}

func (t *Response) start(status int) {
	if t.Status == 0 {
		t.Status = status
	}
}

func (t *Response) Write(p []byte) (int, error) {
	t.start(http.StatusOK)
	n, err := t.ResponseWriter.Write(p)
	t.Failed = t.Failed || err != nil && !errors.Is(err, http.ErrBodyNotAllowed)
	if t.Copy != nil {
		_, _ = t.Copy.Write(p)
	}
	return n, err
}

// Flush implements [http.Flusher].
func (t *Response) Flush() { _ = t.FlushError() }

// FlushError is for [http.ResponseController].
func (t *Response) FlushError() error {
	err := http.NewResponseController(t.ResponseWriter).Flush()
	if !errors.Is(err, http.ErrNotSupported) {
		t.start(http.StatusOK)
		t.Flushed, t.Failed = true, t.Failed || err != nil
	}
	return err
}

// Hijack implements [http.Hijacker].
func (t *Response) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(t.ResponseWriter).Hijack()
	t.Hijacked = t.Hijacked || err == nil
	return conn, rw, err
}

// Delivered reports whether all that was written went out while the client was still
// there. ctx is the request's.
func (t *Response) Delivered(ctx context.Context) bool { return !t.Failed && ctx.Err() == nil }

// Unwrap is for [http.ResponseController].
func (t *Response) Unwrap() http.ResponseWriter { return t.ResponseWriter }
