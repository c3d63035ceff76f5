// Package parts reads a multipart body for the fingerprint and for intents. It is
// stricter than mime/multipart, so that no server finds a part that we did not.
package parts

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
)

// limit bounds the work on a body of tiny parts, each of which costs a header
// map. It is ten times what ParseMultipartForm accepts.
const limit = 10_000

// Each calls visit with each part, undecoded, and stops at visit's first error.
// After the closing boundary it allows only what isSpace accepts.
//
// Its errors continue the words "the multipart body". They leave out those of
// mime/multipart, which quote the body.
func Each(body []byte, boundary string, isSpace func(rune) bool, visit func(*multipart.Part) error) error {
	// The reader takes a body that is cut off inside a part's header for a whole
	// one, and skips what follows the last boundary, which not every server does.
	_, epilogue, closed := bytes.Cut(body, []byte("--"+boundary+"--"))
	if !closed || len(bytes.TrimFunc(epilogue, isSpace)) > 0 {
		return errors.New("does not end with its closing boundary")
	}
	reader := multipart.NewReader(bytes.NewReader(body), boundary)
	for n := 1; n <= limit+1; n++ {
		part, err := reader.NextRawPart()
		if err == io.EOF { // not errors.Is: a wrapped EOF means that the body is cut off
			return nil
		}
		if err != nil {
			return Unparsable(n)
		}
		if err := visit(part); err != nil {
			return err
		}
	}
	return fmt.Errorf("has more than %d parts", limit)
}

// Unparsable is the error for a body whose nth part, counted from 1, cannot be read.
func Unparsable(n int) error { return fmt.Errorf("does not parse at part %d", n) }
