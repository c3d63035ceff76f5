package fingerprint

import (
	"crypto/sha256"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/url"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/identity/parts"
)

// Form returns the digest of a request whose body was already consumed: form is
// its PostForm and multi its MultipartForm, which may be nil. For a urlencoded
// body it equals the digest from [Request]. For a multipart one it does not, as
// parsing drops the headers of parts that are not files. It fails if an
// uploaded file cannot be read.
func Form(rawQuery string, form url.Values, multi *multipart.Form) ([32]byte, error) {
	b := appendQuery(nil, rawQuery)
	if multi == nil {
		return sha256.Sum256(appendForm(b, form)), nil
	}
	b = appendValues(appendValues(append(b, kindParsed), form), multi.Value)
	b = appendCount(b, len(multi.File))
	for _, name := range sortedNames(multi.File) {
		b = appendCount(appendText(b, name), len(multi.File[name]))
		for _, file := range multi.File[name] {
			var err error
			if b, err = appendFile(b, file); err != nil {
				return [32]byte{}, fmt.Errorf("read the file uploaded as %.64q: %w", name, err)
			}
		}
	}
	return sha256.Sum256(b), nil
}

func appendFile(b []byte, file *multipart.FileHeader) ([]byte, error) {
	f, err := file.Open()
	if err != nil {
		return nil, err
	}
	defer f.Close()
	h := sha256.New()
	if _, err := io.Copy(h, f); err != nil {
		return nil, err
	}
	return h.Sum(appendValues(appendText(b, file.Filename), file.Header)), nil
}

func appendQuery(b []byte, rawQuery string) []byte {
	if rawQuery == "" {
		return append(b, kindNone)
	}
	query, err := url.ParseQuery(rawQuery)
	switch {
	case err != nil:
		// Go skips the pairs that it rejects; another server may not.
		return appendText(append(b, kindBytes), rawQuery)
	case len(query) == 0:
		return append(b, kindNone)
	}
	return appendValues(append(b, kindForm), query)
}

// appendForm writes a form without fields as an empty body, since the two
// cannot be told apart once ParseForm has run.
func appendForm(b []byte, form url.Values) []byte {
	if len(form) == 0 {
		return append(b, kindBytes)
	}
	return appendValues(append(b, kindForm), form)
}

func appendValues(b []byte, values map[string][]string) []byte {
	size := 0
	for name, list := range values {
		size += len(name) + 8
		for _, text := range list {
			size += len(text) + 4
		}
	}
	b = appendCount(slices.Grow(b, size), len(values))
	for _, name := range sortedNames(values) {
		b = appendList(appendText(b, name), values[name])
	}
	return b
}

func sortedNames[V any](m map[string]V) []string {
	names := make([]string, 0, len(m))
	for name := range m {
		names = append(names, name)
	}
	slices.Sort(names)
	return names
}

type part struct {
	name   string
	digest [32]byte
}

// addMultipart adds the body's parts to s.buf, or nothing if it reports false.
func (s *scratch) addMultipart(contentType string, body []byte) bool {
	mediaType, params, err := mime.ParseMediaType(contentType)
	if err != nil {
		return false
	}
	read, ok := readParts(body, params["boundary"])
	if !ok {
		return false
	}
	// Only a form's parts are found by name; elsewhere their place matters.
	if mediaType == "multipart/form-data" && !slices.ContainsFunc(read, func(p part) bool { return p.name == "" }) {
		slices.SortStableFunc(read, func(a, b part) int { return strings.Compare(a.name, b.name) })
	}
	delete(params, "boundary")
	s.buf = appendCount(appendText(append(s.buf, kindMultipart), mediaType), len(params))
	for _, name := range sortedNames(params) {
		s.buf = appendText(appendText(s.buf, name), params[name])
	}
	for _, p := range read {
		s.buf = append(s.buf, p.digest[:]...)
	}
	return true
}

func readParts(body []byte, boundary string) (read []part, ok bool) {
	h, chunk := sha256.New(), make([]byte, 4096)
	err := parts.Each(body, boundary, isLineSpace, func(p *multipart.Part) error {
		h.Reset()
		h.Write(appendValues(chunk[:0], p.Header))
		_, err := io.CopyBuffer(h, p, chunk)
		read = append(read, part{p.FormName(), [32]byte(h.Sum(chunk[:0]))})
		return err
	})
	return read, err == nil
}

// isLineSpace is narrower than what an intent allows after the closing boundary.
// Widening it would change stored fingerprints.
func isLineSpace(c rune) bool { return c == ' ' || c == '\t' || c == '\r' || c == '\n' }
