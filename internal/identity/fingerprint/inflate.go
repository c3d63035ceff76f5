package fingerprint

import (
	"bufio"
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
	if gzipped, err := isGzipped(header); err != nil {
		return nil, err
	} else if !gzipped {
		return body, nil
	}
	// Inflating twice costs less than a buffer that grows.
	size, err := gunzip(io.Discard, bytes.NewReader(body), limit)
	if size > limit {
		return nil, ErrTooLarge
	}
	if err != nil {
		return nil, fmt.Errorf("the body is not valid gzip: %w", err)
	}
	content := bytes.NewBuffer(make([]byte, 0, size+bytes.MinRead))
	_, err = gunzip(content, bytes.NewReader(body), limit)
	return content.Bytes(), err
}

// InflatedSize returns how many bytes [Inflate] would allocate, without doing so.
func InflatedSize(header http.Header, body io.Reader, limit int64) int64 {
	if gzipped, _ := isGzipped(header); gzipped {
		if size, err := gunzip(io.Discard, body, limit); err == nil && size <= limit {
			return size
		}
	}
	return 0
}

func isGzipped(header http.Header) (gzipped bool, err error) {
	for _, line := range header["Content-Encoding"] {
		for coding := range strings.SplitSeq(line, ",") {
			switch coding = strings.ToLower(strings.TrimSpace(coding)); {
			case coding == "" || coding == "identity":
			case !gzipped && (coding == "gzip" || coding == "x-gzip"):
				gzipped = true
			default:
				return false, errEncoding
			}
		}
	}
	return gzipped, nil
}

// An inflater is pooled because a gzip reader allocates some 40 KiB.
type inflater struct {
	source bufio.Reader
	gzip   gzip.Reader
}

var inflaters = sync.Pool{New: func() any { return new(inflater) }}

// gunzip copies the content, up to one byte past limit.
func gunzip(to io.Writer, body io.Reader, limit int64) (int64, error) {
	z := inflaters.Get().(*inflater)
	defer func() {
		z.source.Reset(nil)
		inflaters.Put(z)
	}()
	z.source.Reset(body)
	if err := z.gzip.Reset(&z.source); err != nil {
		return 0, err
	}
	return io.Copy(to, io.LimitReader(&z.gzip, min(limit, math.MaxInt64-1)+1))
}
