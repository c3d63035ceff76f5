package shadow

import (
	"bufio"
	"errors"
	"io"
	"net"
	"net/http"
)

// A Tap is a ResponseWriter that passes everything on at once, and takes notes.
type Tap struct {
	http.ResponseWriter
	Copy io.Writer // if set, gets the body after the client

	Status   int // zero until it is written
	Failed   bool
	Flushed  bool
	Hijacked bool
}

// WriteHeader implements [http.ResponseWriter].
func (t *Tap) WriteHeader(status int) {
	t.ResponseWriter.WriteHeader(status)
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		t.start(status)
	}
}

func (t *Tap) start(status int) {
	if t.Status == 0 {
		t.Status = status
	}
}

func (t *Tap) Write(p []byte) (int, error) {
	t.start(http.StatusOK)
	n, err := t.ResponseWriter.Write(p)
	t.Failed = t.Failed || err != nil && !errors.Is(err, http.ErrBodyNotAllowed)
	if t.Copy != nil {
		_, _ = t.Copy.Write(p)
	}
	return n, err
}

// Flush implements [http.Flusher].
func (t *Tap) Flush() { _ = t.FlushError() }

// FlushError is for [http.ResponseController].
func (t *Tap) FlushError() error {
	err := http.NewResponseController(t.ResponseWriter).Flush()
	if !errors.Is(err, http.ErrNotSupported) {
		t.start(http.StatusOK)
		t.Flushed, t.Failed = true, t.Failed || err != nil
	}
	return err
}

// Hijack implements [http.Hijacker].
func (t *Tap) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(t.ResponseWriter).Hijack()
	t.Hijacked = t.Hijacked || err == nil
	return conn, rw, err
}

// Unwrap is for [http.ResponseController].
func (t *Tap) Unwrap() http.ResponseWriter { return t.ResponseWriter }
