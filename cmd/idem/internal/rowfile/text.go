package rowfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/htmlindex"
	"golang.org/x/text/encoding/ianaindex"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/transform"
)

const nameTheEncoding = "name the file's encoding, as in --encoding windows-1252, gbk or utf-16le"

// decoder follows a byte order mark, or else the encoding that is named, or else UTF-8.
func decoder(name string) (transform.Transformer, error) {
	switch strings.ToLower(name) {
	case "":
		name = "utf-8"
	case "utf-32": // it is in neither index, and its mark starts as UTF-16's does
		return utf32.UTF32(utf32.LittleEndian, utf32.UseBOM).NewDecoder(), nil
	}
	enc, err := htmlindex.Get(name)
	if err != nil {
		enc, err = ianaindex.IANA.Encoding(name) // it adds the DOS code pages
	}
	if err != nil || enc == nil || enc == encoding.Replacement {
		return nil, fmt.Errorf("--encoding %q is not known; use a name such as gbk, shift_jis, windows-1250 or cp850", name)
	}
	return unicode.BOMOverride(enc.NewDecoder()), nil
}

// undecoded reports whether text has invalid bytes, or the U+FFFD that a decoder puts for them.
func undecoded(text string) bool { return strings.ContainsRune(text, '\uFFFD') }

// A lineReader gives a parser no more than a line at a time, each ending in LF. The
// parser then never reads ahead, so a row's line, text and size are known here.
type lineReader struct {
	in      *bufio.Reader
	line    int    // of the last byte given
	midLine bool   // that byte was no line break
	unended bool   // the file's last line had no line break
	row     []byte // what was given since startRow
}

func (l *lineReader) startRow() { l.row = l.row[:0] }

func (l *lineReader) Read(p []byte) (int, error) {
	if len(l.row) > MaxRowBytes {
		return 0, errorAt(l.line, "the row is longer than %d bytes; is a quote left open?", MaxRowBytes)
	}
	_, err := l.in.Peek(1)
	if errors.Is(err, io.EOF) && l.midLine {
		l.midLine, l.unended, l.row = false, true, append(l.row, '\n')
		return copy(p, "\n"), nil
	} else if err != nil {
		return 0, err
	}
	part, _ := l.in.Peek(min(len(p), l.in.Buffered())) // it is in the buffer
	if !l.midLine {
		l.line++
	}
	end := bytes.IndexAny(part, "\r\n\x00")
	if l.midLine = end < 0; !l.midLine {
		part = part[:end+1]
	}
	n := copy(p, part)
	_, _ = l.in.Discard(n)
	switch p[n-1] {
	case 0:
		return 0, errorAt(l.line, "a zero byte: the file is damaged, is not text, or needs --encoding")
	case '\r':
		p[n-1] = '\n'
		next, err := l.in.Peek(1)
		if string(next) == "\n" {
			_, _ = l.in.Discard(1)
		} else if err != nil && !errors.Is(err, io.EOF) {
			return 0, err
		}
	}
	l.row = append(l.row, p[:n]...)
	return n, nil
}
