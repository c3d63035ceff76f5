package recorder

import (
	"errors"
	"io"
	"net/http"
	"slices"
	"sync"

	"github.com/idempotency/idempotency/internal/bufpool"
)

// maxTrustedLength is the most memory that a Content-Length reserves before the
// bytes have come.
const maxTrustedLength = 64 << 10

var errBodyConsumed = errors.New("the server had read it before the idempotency guard could")

// ReadBody reads the body of r into buf. One past the limit is an [*http.MaxBytesError].
func ReadBody(r *http.Request, buf *bufpool.Buffer, limit int64) error {
	if r.Body == nil || r.Body == http.NoBody || r.MultipartForm != nil {
		return nil
	}
	if r.ContentLength > limit {
		return &http.MaxBytesError{Limit: limit}
	}
	buf.B = slices.Grow(buf.B, int(min(max(r.ContentLength, 0), maxTrustedLength))+1)
	for {
		b := buf.B
		n, err := r.Body.Read(b[len(b):min(cap(b), int(limit)+1)])
		buf.B = b[:len(b)+n]
		switch {
		case int64(len(buf.B)) > limit:
			return &http.MaxBytesError{Limit: limit}
		case err == io.EOF:
			return nil
		case errors.Is(err, http.ErrBodyReadAfterClose) && len(buf.B) == 0 && len(r.PostForm) > 0:
			return nil
		case err != nil:
			return err
		case len(buf.B) == cap(buf.B):
			buf.B = slices.Grow(buf.B, min(len(buf.B), int(limit)+1-len(buf.B)))
		}
	}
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
	closed bool
}

// Lend gives the reader its bytes.
func (b *BodyReader) Lend(body []byte) { b.rest = body }

func (b *BodyReader) Read(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case b.closed:
		return 0, http.ErrBodyReadAfterClose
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
	b.closed = b.closed || len(b.rest) > 0
	b.rest = nil
	return nil
}
