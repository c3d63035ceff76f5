package idemclient

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"sync"

	"github.com/idempotency/idempotency/internal/identity/keyheader"
	"github.com/idempotency/idempotency/internal/settings"
)

type givenKey struct{}

// WithKey returns a context whose writes are sent under key, which must be 1 to
// 255 printable ASCII characters. Use the context for one write and its retries:
// a server takes another write under the same key for a repeat.
func WithKey(ctx context.Context, key string) context.Context {
	return context.WithValue(ctx, givenKey{}, key)
}

// prepare gives req, which is our own copy, its key and a body that can be sent
// again. The key is that of the request that was redirected here, if any. It is
// returned also with an error, if it is known by then.
func (t *Transport) prepare(req *http.Request, key string) (string, error) {
	header := cmp.Or(t.Header, settings.KeyHeader)
	var inHeader []string
	for name, values := range req.Header {
		if strings.EqualFold(name, header) { // the map may have been filled in directly
			inHeader = append(inHeader, values...)
		}
	}
	var err error
	if len(inHeader) > 0 {
		if key, err = keyheader.Parse(inHeader); err != nil {
			return "", fmt.Errorf("the header %s is not valid: %w", header, err)
		}
	} else if given, ok := req.Context().Value(givenKey{}).(string); ok && key == "" {
		if err = keyheader.Valid(given); err != nil {
			return "", fmt.Errorf("WithKey: %w", err)
		}
		key = given
	}

	derive := key == "" && t.DeriveKey != nil
	var body []byte
	if hasBody(req) && (req.GetBody == nil || derive) {
		if body, err = buffer(req, cmp.Or(t.MaxBufferBytes, 16<<20)); err != nil {
			return key, err
		}
	}
	if derive {
		if key, err = t.DeriveKey(req, body); err == nil && key != "" {
			err = keyheader.Valid(key)
		}
		if err != nil {
			return "", fmt.Errorf("DeriveKey: %w", err)
		}
	}
	if key == "" {
		key = randomUUID()
	}
	if len(inHeader) == 0 {
		req.Header.Set(header, keyheader.Format(key))
	}
	return key, nil
}

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

// buffer reads and closes req's body, and puts a copy in its place.
func buffer(req *http.Request, limit int64) ([]byte, error) {
	source := req.Body
	req.Body = nil
	closeSource := sync.OnceValue(source.Close)
	// Only closing it can end a read from a stalled pipe.
	stop := context.AfterFunc(req.Context(), func() { _ = closeSource() })
	body, err := io.ReadAll(io.LimitReader(source, min(limit, math.MaxInt64-1)+1))
	stop()
	_ = closeSource()
	if err = cmp.Or(req.Context().Err(), err); err != nil {
		return nil, fmt.Errorf("reading the request's body: %w", err)
	}
	if int64(len(body)) > limit {
		return nil, fmt.Errorf("the request's body is longer than MaxBufferBytes (%d): raise that, or give the request a GetBody and a key", limit)
	}
	req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	req.Body, err = req.GetBody()
	return body, err
}

// rewind gives req a new body in place of the one that an attempt has used up.
func rewind(req *http.Request) (err error) {
	if hasBody(req) {
		if req.Body, err = req.GetBody(); err != nil {
			return fmt.Errorf("GetBody: %w", err)
		}
	}
	return nil
}

// randomUUID returns a UUID of version 4 (RFC 9562, section 5.4).
func randomUUID() string {
	var b [16]byte
	rand.Read(b[:])
	b[6] = b[6]&0x0f | 0x40
	b[8] = b[8]&0x3f | 0x80
	return fmt.Sprintf("%x-%x-%x-%x-%x", b[:4], b[4:6], b[6:8], b[8:10], b[10:])
}
