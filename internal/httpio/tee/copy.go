// Package tee copies a request and its response as they pass, without changing or
// delaying either. Shadow mode works from the copies.
package tee

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

const (
	// maxCopiedBytes bounds all the copies in a process together.
	maxCopiedBytes = 64 << 20

	// maxUnreadBytes is how much net/http itself reads of a body that a handler has left.
	maxUnreadBytes = 256 << 10
)

var copiedBytes atomic.Int64

// A Copy keeps what is written to it, or nothing if that is too much. It must be freed.
type Copy struct {
	Limit int64

	mu   sync.Mutex
	data []byte
	size int64 // of all that was written
	lost bool
}

func (c *Copy) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	n := int64(len(p))
	switch c.size += n; {
	case c.lost:
	case copiedBytes.Add(n) > maxCopiedBytes || c.size > c.Limit:
		copiedBytes.Add(-n)
		c.free()
	default:
		c.data = append(c.data, p...)
	}
	return len(p), nil
}

// Bytes returns the copy if it was kept, and how much was written.
func (c *Copy) Bytes() (data []byte, size int64, kept bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.data, c.size, !c.lost
}

// Free gives the memory up. Later writes are not kept.
func (c *Copy) Free() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.free()
}

func (c *Copy) free() {
	copiedBytes.Add(-int64(len(c.data)))
	c.data, c.lost = nil, true
}

// A Body is a request's body that is copied as the handler reads it.
type Body struct {
	Copy

	// AtEnd, if set, is called once, before the handler gets the last bytes.
	AtEnd func()

	from     io.ReadCloser
	left     int64 // negative if it is not known
	drainsIt bool  // the server reads what the handler leaves, before it answers
	reading  sync.Mutex
	whole    atomic.Bool
}

// Request replaces the body of r, which must be a copy of the server's request.
func Request(r *http.Request, limit int64) *Body {
	b := &Body{from: r.Body, left: r.ContentLength, drainsIt: r.ProtoMajor == 1 && !r.Close && len(r.Header["Expect"]) == 0}
	if b.Limit = limit; r.Body == nil || r.Body == http.NoBody {
		b.whole.Store(true)
	} else {
		r.Body = b
	}
	return b
}

func (b *Body) Read(p []byte) (int, error) {
	b.reading.Lock()
	defer b.reading.Unlock()
	return b.read(p)
}

func (b *Body) read(p []byte) (int, error) {
	n, err := b.from.Read(p)
	_, _ = b.Write(p[:n])
	b.left -= int64(n)
	if (errors.Is(err, io.EOF) || n > 0 && b.left == 0 && err == nil) && !b.whole.Swap(true) && b.AtEnd != nil {
		b.AtEnd()
	}
	return n, err
}

// Close implements [io.Closer].
func (b *Body) Close() error {
	b.ReadRest()
	return b.from.Close()
}

// ReadRest reads what the handler has left, but only where the server would wait for that too.
func (b *Body) ReadRest() {
	if b.Whole() || !b.drainsIt || !b.reading.TryLock() {
		return
	}
	defer b.reading.Unlock()
	if b.left >= maxUnreadBytes {
		return
	}
	buf := make([]byte, 4<<10)
	for total := 0; total < maxUnreadBytes && !b.Whole(); {
		n, err := b.read(buf)
		if total += n; err != nil {
			return
		}
	}
}

// Whole reports whether the body has been read to its end.
func (b *Body) Whole() bool { return b.whole.Load() }
