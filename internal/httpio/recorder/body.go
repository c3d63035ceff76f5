package recorder

import (
	"errors"
	"io"
	"net/http"
	"sync"

	"github.com/idempotency/idempotency/internal/httpio/spool"
)

var errBodyConsumed = errors.New("the server had read it before the idempotency guard could")

// ReadBody reads the body of r into body. One past the limit is an [*http.MaxBytesError].
func ReadBody(r *http.Request, body *spool.Body, limit int64) error {
	if r.Body == nil || r.Body == http.NoBody || r.MultipartForm != nil {
		return nil
	}
	if r.ContentLength > limit {
		return &http.MaxBytesError{Limit: limit}
	}
	err := body.Fill(r.Body, r.ContentLength, limit)
	switch {
	case body.Len() > limit:
		return &http.MaxBytesError{Limit: limit}
	case err != nil && errors.Is(err, http.ErrBodyReadAfterClose) && body.Len() == 0 && len(r.PostForm) > 0:
		return nil
	}
	return err
}

// ParsedOutside reports whether outer middleware has turned the body into a
// form. A body that it took in any other way is an error, as all such requests
// would look alike.
func ParsedOutside(r *http.Request, body []byte) (bool, error) {
	switch form := r.MultipartForm; {
	case form != nil && len(form.Value)+len(form.File) > 0:
		return true, nil
	case form == nil && len(body) > 0:
		return false, nil
	case form == nil && len(r.PostForm) > 0:
		return true, nil
	case form != nil || r.ContentLength > 0:
		return false, errBodyConsumed
	}
	return false, nil
}

// A BodyReader lends the handler a body that is in pooled memory. Its lock is for
// readers that outlive the handler, as an http.Transport's can: they must get an
// error, and not the next request's bytes.
type BodyReader struct {
	mu     sync.Mutex
	rest   []byte
	disk   io.Reader // in the place of rest
	left   int64     // of disk
	closed bool
}

// Lend gives the reader its bytes.
func (b *BodyReader) Lend(body *spool.Body) {
	if data, ok := body.InMemory(); ok {
		b.rest = data
	} else {
		b.disk, b.left = body.Reader(), body.Len()
	}
}

func (b *BodyReader) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.closed:
		return 0, http.ErrBodyReadAfterClose
	case b.left > 0:
		n, err := b.disk.Read(p)
		b.left -= int64(n)
		return n, err
	case len(b.rest) == 0:
		return 0, io.EOF
	}
	n := copy(p, b.rest)
	b.rest = b.rest[n:]
	return n, nil
}

// Close takes the bytes back.
func (b *BodyReader) Close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	// One that was read to its end stays at EOF, as a server's body does.
	b.closed = b.closed || len(b.rest) > 0 || b.left > 0
	b.rest, b.disk = nil, nil
	return nil
}
