package proxy

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"sync"

	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

// readAhead reads a request's body for the proxy's own use, and leaves all of it in
// r.Body for the guard or the upstream. It reads nothing twice.
func readAhead(r *http.Request, limit int64) *requestBody {
	b, ok := r.Body.(*requestBody)
	if !ok {
		b = &requestBody{ahead: spool.New(), rest: r.Body, header: r.Header}
		b.err = b.ahead.Fill(r.Body, r.ContentLength, limit)
		if b.err == nil && b.ahead.Len() > limit {
			b.err = fingerprint.ErrTooLarge
		}
		b.unsent, r.Body = b.ahead.Reader(), b
	}
	return b
}

// A requestBody is the body of a request that has been read ahead.
type requestBody struct {
	header http.Header
	err    error // why ahead is not the whole body
	rest   io.ReadCloser

	mu     sync.Mutex  // the Transport may still read when the handler has returned
	ahead  *spool.Body // nil once freed
	unsent io.Reader
}

func (b *requestBody) Read(p []byte) (int, error) {
	if n, err := b.readSpooled(p); !errors.Is(err, io.EOF) || b.err == nil {
		return n, err
	}
	if errors.Is(b.err, fingerprint.ErrTooLarge) {
		return b.rest.Read(p)
	}
	return 0, b.err
}

func (b *requestBody) readSpooled(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ahead == nil {
		return 0, http.ErrBodyReadAfterClose
	}
	n, err := b.unsent.Read(p)
	if n > 0 {
		err = nil // the next read has it
	}
	return n, err
}

func (b *requestBody) Close() error { return b.rest.Close() }

// freeBody gives back what readAhead took for r, if anything.
func freeBody(r *http.Request) {
	if b, ok := r.Body.(*requestBody); ok {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.ahead.Free()
		b.ahead = nil
	}
}

// inspect calls see with the whole body, inflated.
func (b *requestBody) inspect(ctx context.Context, limit int64, see func(text []byte)) error {
	if b.err != nil {
		return b.err
	}
	return inspect(ctx, b.header, b.ahead, limit, see)
}

// inspect calls see with a body, inflated and without a BOM, once there is memory to parse it.
func inspect(ctx context.Context, header http.Header, body *spool.Body, limit int64, see func(text []byte)) error {
	if body.Len() == 0 {
		see(nil)
		return nil
	} else if body.Len() > limit {
		return fingerprint.ErrTooLarge
	}
	leave, err := spool.Parsing.Enter(ctx, max(body.Len(), fingerprint.InflatedSize(header, body.Reader(), limit)))
	defer leave()
	if err != nil {
		return err
	}
	text, err := body.Bytes()
	if err == nil {
		text, err = fingerprint.Inflate(header, text, limit)
	}
	if err == nil {
		see(bytes.TrimPrefix(text, []byte("\ufeff")))
	}
	return err
}
