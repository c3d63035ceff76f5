package recorder

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/http"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/httpio/bufpool"
	"github.com/idempotency/idempotency/internal/httpio/spool"
)

const headerReplayed = "Idempotent-Replayed"

// A Saved is a response from a record.
type Saved struct {
	Status     int
	Meta, Body []byte
}

// Replay sends a saved response. It sends nothing if it returns an error. It
// empties saved, so that a large body can go to disk while the client reads.
func Replay(w http.ResponseWriter, r *http.Request, saved *Saved) error {
	status, meta, body := saved.Status, saved.Meta, saved.Body
	*saved = Saved{}
	if status < 100 || status > 999 {
		return fmt.Errorf("the saved status is %d", status)
	}
	h := w.Header()
	outerEncoding := h["Content-Encoding"]
	trailers, spare, err := applyMeta(h, meta)
	if err != nil {
		return err
	}
	spare[0] = "true"
	h[headerReplayed] = spare
	for name, values := range trailers {
		if strings.HasPrefix(name, http.TrailerPrefix) {
			h[name] = values // net/http needs to see these early, to pick a framing that can carry them
		}
	}

	var parked *spool.Body
	if len(body) > bufpool.MaxKept {
		parked, body = spool.Park(body), nil
		defer parked.Free()
	}
	plain := inflateFor(r, h, outerEncoding, body, parked)
	w.WriteHeader(status)
	switch {
	case plain != nil:
		send(w, plain)
	case parked != nil:
		send(w, parked.Reader())
	case len(body) > 0:
		_, _ = w.Write(body)
	}
	maps.Copy(h, trailers)
	return nil
}

// send copies a body to a client, which may have gone.
func send(w io.Writer, body io.Reader) {
	_, err := io.Copy(w, body)
	if _, disk := errors.AsType[*fs.PathError](err); disk {
		panic(http.ErrAbortHandler) // a body cut short must not look whole
	}
}

// inflateFor returns a reader of the plain body, and amends h, if the body was
// saved gzipped and cannot go out so. Otherwise it returns nil. The body is in
// parked, if that is not nil.
func inflateFor(r *http.Request, h http.Header, outerEncoding []string, body []byte, parked *spool.Body) io.Reader {
	saved := h["Content-Encoding"]
	if len(saved) != 1 || !isGzip(saved[0]) || len(outerEncoding) == 0 && acceptsGzip(r.Header["Accept-Encoding"]) {
		return nil
	}
	if len(outerEncoding) > 0 && &saved[0] == &outerEncoding[0] {
		return nil // the header is outer middleware's, and the body is plain
	}
	var packed io.Reader = bytes.NewReader(body)
	if parked != nil {
		packed = parked.Reader()
	}
	plain, err := gzip.NewReader(packed)
	if err != nil {
		return nil
	}
	delete(h, "Content-Length")
	delete(h, "Content-Encoding")
	if len(outerEncoding) > 0 {
		h["Content-Encoding"] = outerEncoding
	}
	return plain
}

// HeaderForHandler returns a request's header, or a copy without what would make the
// result good for this caller alone.
func HeaderForHandler(h http.Header) http.Header {
	narrowed, narrow := narrowEncodings(h["Accept-Encoding"])
	if !narrow && h["Grpc-Timeout"] == nil && h["Connect-Timeout-Ms"] == nil {
		return h
	}
	h = maps.Clone(h)
	if narrow {
		h["Accept-Encoding"] = []string{narrowed}
	}
	// An RPC server would end the work when this caller gives up, and that failure would be saved.
	delete(h, "Grpc-Timeout")
	delete(h, "Connect-Timeout-Ms")
	return h
}

// narrowEncodings returns what the handler should see as Accept-Encoding, if not
// the original. A retry may accept less than the first request did, and gzip is
// the one coding that a replay can undo.
func narrowEncodings(accept []string) (string, bool) {
	for _, value := range accept {
		for item := range strings.SplitSeq(value, ",") {
			if coding, _ := parseCoding(item); coding != "" && !isGzip(coding) && !strings.EqualFold(coding, "identity") {
				if acceptsGzip(accept) {
					return "gzip", true
				}
				return "identity", true
			}
		}
	}
	return "", false
}

func acceptsGzip(accept []string) bool {
	anything := false
	for _, value := range accept {
		for item := range strings.SplitSeq(value, ",") {
			switch coding, wanted := parseCoding(item); {
			case isGzip(coding):
				return wanted
			case coding == "*":
				anything = wanted
			}
		}
	}
	return anything
}

// parseCoding reads one item of Accept-Encoding, such as "gzip;q=0.5".
func parseCoding(item string) (coding string, wanted bool) {
	coding, param, _ := strings.Cut(item, ";")
	wanted = true
	if _, weight, ok := strings.Cut(param, "="); ok {
		q, err := strconv.ParseFloat(strings.TrimSpace(weight), 64)
		wanted = err == nil && q > 0
	}
	return strings.TrimSpace(coding), wanted
}

func isGzip(coding string) bool {
	return strings.EqualFold(coding, "gzip") || strings.EqualFold(coding, "x-gzip")
}
