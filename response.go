package idempotency

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strconv"
	"strings"
)

const headerReplayed = "Idempotent-Replayed"

// A Response is an HTTP response, whole.
type Response struct {
	Status          int // zero means 200
	Header, Trailer http.Header
	Body            []byte
}

// result turns a response that a reconcile hook or an operator gave into a result.
func (r *Response) result() (Result, error) {
	if r == nil {
		return Result{}, errors.New("idempotency: the response is nil")
	}
	res := Result{Status: r.Status, Body: r.Body}
	if res.Status == 0 {
		res.Status = http.StatusOK
	}
	if res.Status < 200 || res.Status > 999 {
		return Result{}, fmt.Errorf("idempotency: the response has status %d: want 200 to 999", r.Status)
	}
	var headers, trailers fields
	for name, values := range r.Header {
		// A length copied from some other response would cut this one off.
		if name = http.CanonicalHeaderKey(name); name != "Content-Length" {
			headers = append(headers, field{name, values})
		}
	}
	for name, values := range r.Trailer {
		trailers = append(trailers, field{http.TrailerPrefix + name, values})
	}
	res.Meta = appendTrailers(appendHeaders(nil, headers, nil), trailers)
	res.NotKept = len(res.Meta) > maxMetaBytes
	return res, nil
}

// responseOf is the reverse of [Response.result].
func responseOf(res Result) (*Response, error) {
	resp := &Response{Status: res.Status, Header: http.Header{}, Body: res.Body}
	saved, _, err := applyMeta(resp.Header, res.Meta)
	var trailers fields
	trailers.capture(saved)
	resp.Trailer = trailers.asTrailer()
	return resp, err
}

// replay sends a saved result. It sends nothing if it returns an error.
func replay(w http.ResponseWriter, r *http.Request, res Result) error {
	if res.Status < 100 || res.Status > 999 {
		return fmt.Errorf("the saved status is %d", res.Status)
	}
	h := w.Header()
	outerEncoding := h["Content-Encoding"]
	trailers, spare, err := applyMeta(h, res.Meta)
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

	plain := inflateFor(r, h, outerEncoding, res.Body)
	w.WriteHeader(res.Status)
	if plain != nil {
		_, _ = io.Copy(w, plain)
	} else if len(res.Body) > 0 {
		_, _ = w.Write(res.Body)
	}
	maps.Copy(h, trailers)
	return nil
}

// inflateFor returns a reader of the plain body, and amends h, if the body was
// saved gzipped and cannot go out so. Otherwise it returns nil.
func inflateFor(r *http.Request, h http.Header, outerEncoding []string, body []byte) io.Reader {
	saved := h["Content-Encoding"]
	if len(saved) != 1 || !isGzip(saved[0]) || len(outerEncoding) == 0 && acceptsGzip(r.Header["Accept-Encoding"]) {
		return nil
	}
	if len(outerEncoding) > 0 && &saved[0] == &outerEncoding[0] {
		return nil // the header is outer middleware's, and the body is plain
	}
	plain, err := gzip.NewReader(bytes.NewReader(body))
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
