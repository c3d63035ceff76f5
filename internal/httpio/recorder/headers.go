package recorder

import (
	"errors"
	"net/http"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/storage/counted"
)

// This file keeps the headers and trailers of a response as its meta: a
// sequence of an operation, a counted name and a counted value. It is a stored
// format.

const (
	opSet     = iota + 1 // the header's first value
	opAdd                // a further value, also after those of outer middleware
	opBlank              // present without a value, which stops net/http from adding its own
	opTrailer            // the name has http.TrailerPrefix unless it was declared
	opDelete             // the handler removed a header of outer middleware
)

// maxMetaBytes bounds the headers and trailers of a response that is kept.
const maxMetaBytes = 1 << 20

var errBadMeta = errors.New("the saved headers are damaged")

type field struct {
	name   string
	values []string
}

// fields is a shallow copy of a header, which costs no allocation once warm.
type fields []field

func (f *fields) capture(h http.Header) {
	for name, values := range h {
		*f = append(*f, field{name, values})
	}
}

// captureTrailers takes the trailers from a header whose handler has returned.
func (f *fields) captureTrailers(h http.Header, declared []string) {
	names := listedNames(declared)
	for name, values := range h {
		if names[name] || strings.HasPrefix(name, http.TrailerPrefix) {
			*f = append(*f, field{name, values})
		}
	}
}

// addUndeclared adds the trailers that net/http must see before the header is
// sent, or it would pick a framing that has no room for them.
func (f *fields) addUndeclared(trailers fields) {
	for _, t := range trailers {
		if strings.HasPrefix(t.name, http.TrailerPrefix) {
			*f = append(*f, t)
		}
	}
}

func (f *fields) reset() {
	clear(*f)
	*f = (*f)[:0]
}

func (f fields) get(name string) []string {
	for i := range f {
		if f[i].name == name {
			return f[i].values
		}
	}
	return nil
}

func (f fields) equal(h http.Header) bool {
	return len(f) == len(h) && !slices.ContainsFunc(f, func(x field) bool {
		values, ok := h[x.name]
		return !ok || !slices.Equal(values, x.values)
	})
}

func (f fields) addTo(h http.Header) {
	for _, x := range f {
		h[x.name] = x.values
	}
}

func (f fields) restore(h http.Header) {
	clear(h)
	f.addTo(h)
}

func (f fields) asTrailer() http.Header {
	if len(f) == 0 {
		return nil
	}
	h := make(http.Header, len(f))
	for _, x := range f {
		name := http.CanonicalHeaderKey(strings.TrimPrefix(x.name, http.TrailerPrefix))
		h[name] = append(h[name], x.values...)
	}
	return h
}

// listedNames returns the set of names in a header such as Connection or Trailer.
func listedNames(values []string) map[string]bool {
	if len(values) == 0 {
		return nil
	}
	names := map[string]bool{}
	for _, value := range values {
		for name := range strings.SplitSeq(value, ",") {
			names[http.CanonicalHeaderKey(strings.TrimSpace(name))] = true
		}
	}
	return names
}

// isReplayable leaves out what belongs to one connection, moment or session.
func isReplayable(canonical string) bool {
	switch canonical {
	case "Set-Cookie", "Set-Cookie2", "Date", "Connection", "Keep-Alive", "Proxy-Authenticate",
		"Proxy-Authorization", "Proxy-Connection", "Te", "Transfer-Encoding", "Upgrade":
		return false
	}
	return true
}

// appendHeaders encodes what the handler changed in outer middleware's headers.
func appendHeaders(b []byte, headers, outer fields) []byte {
	hopByHop := listedNames(headers.get("Connection"))
	for _, h := range headers {
		canonical := http.CanonicalHeaderKey(h.name)
		if !isReplayable(canonical) || hopByHop[canonical] || strings.HasPrefix(h.name, http.TrailerPrefix) {
			continue
		}
		op, values := byte(opSet), h.values
		if before := outer.get(h.name); len(before) > 0 && slices.Equal(before, values[:min(len(before), len(values))]) {
			op, values = opAdd, values[len(before):]
		} else if len(values) == 0 {
			b = appendField(b, opBlank, h.name, "")
		}
		for _, value := range values {
			b, op = appendField(b, op, h.name, value), opAdd
		}
	}
	for _, h := range outer {
		if !slices.ContainsFunc(headers, func(kept field) bool { return kept.name == h.name }) {
			b = appendField(b, opDelete, h.name, "")
		}
	}
	return b
}

func appendTrailers(b []byte, trailers fields) []byte {
	for _, t := range trailers {
		if isReplayable(http.CanonicalHeaderKey(strings.TrimPrefix(t.name, http.TrailerPrefix))) {
			for _, value := range t.values {
				b = appendField(b, opTrailer, t.name, value)
			}
		}
	}
	return b
}

func appendField(b []byte, op byte, name, value string) []byte {
	return counted.Append(counted.Append(append(b, op), name), value)
}

// EncodeMeta returns the meta of a response that no handler wrote. ok is false if
// it is too large to keep.
func EncodeMeta(header, trailer http.Header) (meta []byte, ok bool) {
	var headers, trailers fields
	for name, values := range header {
		// A length copied from some other response would cut this one off.
		if name = http.CanonicalHeaderKey(name); name != "Content-Length" {
			headers = append(headers, field{name, values})
		}
	}
	for name, values := range trailer {
		trailers = append(trailers, field{http.TrailerPrefix + name, values})
	}
	meta = appendTrailers(appendHeaders(nil, headers, nil), trailers)
	return meta, len(meta) <= maxMetaBytes
}

// DecodeMeta returns the headers and trailers that meta holds.
func DecodeMeta(meta []byte) (header, trailer http.Header, err error) {
	header = http.Header{}
	saved, _, err := applyMeta(header, meta)
	var trailers fields
	trailers.capture(saved)
	return header, trailers.asTrailer(), err
}

// applyMeta sets the saved headers on h, and returns the saved trailers. It
// changes nothing if meta is damaged. spare is room for one more header's value.
func applyMeta(h http.Header, meta []byte) (trailers http.Header, spare []string, err error) {
	n := 0
	for d := (counted.Reader{Rest: meta}); len(d.Rest) > 0; n++ {
		op := d.Byte()
		d.Counted()
		d.Counted()
		if d.Short || op < opSet || op > opDelete {
			return nil, nil, errBadMeta
		}
	}

	// All names and values share one string, and all lists one array.
	text, lists := string(meta), make([]string, n+1)
	d := counted.Reader{Rest: meta}
	next := func() string {
		size := len(d.Counted())
		end := len(text) - len(d.Rest)
		return text[end-size : end]
	}
	for i := range n {
		op, name, value := d.Byte(), next(), next()
		switch op {
		case opSet:
			lists[i] = value
			h[name] = lists[i : i+1 : i+1]
		case opAdd:
			h[name] = append(h[name], value)
		case opBlank:
			h[name] = nil
		case opDelete:
			delete(h, name)
		case opTrailer:
			if trailers == nil {
				trailers = http.Header{}
			}
			trailers[name] = append(trailers[name], value)
		}
	}
	return trailers, lists[n:], nil
}
