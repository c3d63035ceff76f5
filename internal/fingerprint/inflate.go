package fingerprint

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"sync"
)

// ErrTooLarge reports a body that inflates past the limit.
var ErrTooLarge = errors.New("the body is larger than the limit once inflated")

var errEncoding = errors.New("the body has a Content-Encoding other than gzip")

// Inflate undoes a body's Content-Encoding. Without one it returns body itself,
// whatever its size. It fails with [ErrTooLarge] if gzip yields more than limit
// bytes, and with another error for broken gzip or any other encoding.
func Inflate(header http.Header, body []byte, limit int64) ([]byte, error) {
	gzipped := false
	for _, line := range header["Content-Encoding"] {
		for coding := range strings.SplitSeq(line, ",") {
			switch coding = strings.ToLower(strings.TrimSpace(coding)); {
			case coding == "" || coding == "identity":
			case !gzipped && (coding == "gzip" || coding == "x-gzip"):
				gzipped = true
			default:
				return nil, errEncoding
			}
		}
	}
	if !gzipped {
		return body, nil
	}
	content, err := gunzip(body, min(limit, math.MaxInt64-1)+1)
	if int64(len(content)) > limit {
		return nil, ErrTooLarge
	}
	if err != nil {
		return nil, fmt.Errorf("the body is not valid gzip: %w", err)
	}
	return content, nil
}

// An inflater is pooled because a gzip reader allocates some 40 KiB.
type inflater struct {
	source bytes.Reader
	gzip   gzip.Reader
}

var inflaters = sync.Pool{New: func() any { return new(inflater) }}

// gunzip returns at most the first n bytes of the content.
func gunzip(body []byte, n int64) ([]byte, error) {
	z := inflaters.Get().(*inflater)
	defer func() {
		z.source.Reset(nil)
		inflaters.Put(z)
	}()
	z.source.Reset(body)
	if err := z.gzip.Reset(&z.source); err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(&z.gzip, n))
}
