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

// maxHeaderBytes bounds the header of one part, whose parameters take some
// 60 times their size to parse.
const maxHeaderBytes = 16 << 10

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
	if err := CheckHeaders(body, boundary); err != nil {
		return err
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

// CheckHeaders fails if a part's header is too large to give to mime/multipart, which
// has no setting for that. Its error continues the words "the multipart body".
func CheckHeaders(body []byte, boundary string) error {
	delimiter := []byte("--" + boundary)
	inHeader, size := false, 0
	for line := range bytes.Lines(body) {
		switch {
		case !inHeader:
			rest, ok := bytes.CutPrefix(line, delimiter)
			inHeader, size = ok && len(bytes.TrimSpace(rest)) == 0, 0
		case string(line) == "\r\n" || string(line) == "\n":
			inHeader = false
		default:
			if size += len(line); size > maxHeaderBytes {
				return fmt.Errorf("has a part whose header is larger than %d KiB", maxHeaderBytes>>10)
			}
		}
	}
	return nil
}

// Unparsable is the error for a body whose nth part, counted from 1, cannot be read.
func Unparsable(n int) error { return fmt.Errorf("does not parse at part %d", n) }
