// Package fingerprint decides when two requests are the same request.
//
// Its digests are kept in records, so every byte that it hashes is part of the
// stored format, which docs/formats.md specifies.
package fingerprint

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"sync"
)

// The byte that says how to read what follows it in a hash's input.
const (
	kindNone      = '-'
	kindBytes     = 'b'
	kindEncoded   = 'e'
	kindForm      = 'f'
	kindJSON      = 'j'
	kindMultipart = 'm'
	kindParsed    = 'p'
	kindUnsplit   = 'u'
	kindCaller    = 'C'
	kindEndpoint  = 'E'
	kindRaw       = 'R'
)

// Request returns the digest of a request's query and body, by their meaning.
// What it cannot read counts byte for byte. The only error is [ErrTooLarge].
func Request(rawQuery string, header http.Header, body []byte, maxInflated int64) ([32]byte, error) {
	content, err := Inflate(header, body, maxInflated)
	if errors.Is(err, ErrTooLarge) {
		return [32]byte{}, err
	}
	s := newScratch()
	defer s.release()
	s.buf = appendQuery(s.buf, rawQuery)
	if err == nil {
		return s.sumContent(header["Content-Type"], content), nil
	}
	s.buf = appendList(append(s.buf, kindEncoded), header["Content-Encoding"])
	return sum(s.buf, body), nil
}

// Raw returns the digest of a query and a body, byte for byte.
func Raw(rawQuery string, body []byte) [32]byte {
	var head [128]byte
	return sum(appendText(append(head[:0], kindRaw), rawQuery), body)
}

// JSON returns the digest of a document by its meaning, or failing that byte
// for byte. It is the digest of a JSON request with that body and no query.
func JSON(doc []byte) [32]byte {
	s := newScratch()
	defer s.release()
	s.buf = append(s.buf, kindNone)
	if s.addJSON(doc) {
		return sha256.Sum256(s.buf)
	}
	return sum(append(s.buf, kindBytes), doc)
}

func (s *scratch) sumContent(contentType []string, body []byte) [32]byte {
	// Servers disagree on which of two labels counts, so neither does.
	var label string
	if len(contentType) == 1 {
		label, _, _ = strings.Cut(contentType[0], ";")
		label = strings.ToLower(strings.TrimSpace(label))
	}
	isJSON := label == "application/json" || strings.HasSuffix(label, "+json")
	if (isJSON || opensContainer(body)) && s.addJSON(body) {
		return sha256.Sum256(s.buf)
	}
	switch {
	case label == "application/x-www-form-urlencoded":
		if form, err := url.ParseQuery(string(body)); err == nil {
			s.buf = appendForm(s.buf, form)
			return sha256.Sum256(s.buf)
		}
	case strings.HasPrefix(label, "multipart/"):
		if s.addMultipart(contentType[0], body) {
			return sha256.Sum256(s.buf)
		}
		// The same bytes hold other parts under another boundary.
		return sum(appendText(append(s.buf, kindUnsplit), contentType[0]), body)
	}
	return sum(append(s.buf, kindBytes), body)
}

// sum hashes head and then tail, without copying the tail.
func sum(head, tail []byte) (digest [32]byte) {
	h := sha256.New()
	h.Write(head)
	h.Write(tail)
	h.Sum(digest[:0])
	return digest
}

func appendCount(b []byte, n int) []byte { return binary.AppendUvarint(b, uint64(n)) }

func appendText(b []byte, s string) []byte { return append(appendCount(b, len(s)), s...) }

func appendList(b []byte, list []string) []byte {
	b = appendCount(b, len(list))
	for _, s := range list {
		b = appendText(b, s)
	}
	return b
}

// A scratch holds the working memory for one digest.
type scratch struct {
	buf     []byte   // the hash's input so far
	spare   []byte   // an object's members while they are put in order
	members []member // the members of every object that is still open
	cookies []cookie
}

// One large request must not pin its memory in the pool.
const (
	maxPooledBytes = 256 << 10
	maxPooledItems = 4 << 10
)

var scratches = sync.Pool{New: func() any { return &scratch{buf: make([]byte, 0, 1024)} }}

func newScratch() *scratch { return scratches.Get().(*scratch) }

func (s *scratch) release() {
	if max(cap(s.buf), cap(s.spare)) > maxPooledBytes || max(cap(s.members), cap(s.cookies)) > maxPooledItems {
		return
	}
	clear(s.cookies)
	s.buf, s.members, s.cookies = s.buf[:0], s.members[:0], s.cookies[:0]
	scratches.Put(s)
}
