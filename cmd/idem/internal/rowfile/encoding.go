package rowfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/htmlindex"
	"golang.org/x/text/encoding/ianaindex"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/transform"
)

const (
	sniffBytes = 1024

	nameTheEncoding = "name its encoding, as in --encoding gbk or --encoding windows-1250"

	// undecoded is the UTF-8 of U+FFFD, which a decoder writes for bytes that mean nothing.
	undecoded = 0xEFBFBD
)

var foreignFormats = []struct{ magic, what string }{
	{"\xD0\xCF\x11\xE0", "an .xls workbook, or one with a password; save it as plain .xlsx or as CSV"},
	{"\x1F\x8B", "compressed with gzip; unpack it, or pipe it through gunzip"},
	{"%PDF-", "a PDF; export CSV or JSON instead"},
	{"PAR1\x15", "a Parquet file; export CSV or JSON instead"},
	{"<?xml", "XML; export CSV or JSON instead"},
	{"<!doctype", "a web page, perhaps a login page; export CSV or JSON instead"},
	{"<html", "a web page, perhaps a login page; export CSV or JSON instead"},
}

// decode undoes the encoding that is named, or else UTF-16 and UTF-32. Whether other
// text is UTF-8 is decided value by value: its first accent may come at any line.
func decode(raw *bufio.Reader, head []byte, name string) (io.Reader, error) {
	for _, f := range foreignFormats {
		if len(head) >= len(f.magic) && bytes.EqualFold(head[:len(f.magic)], []byte(f.magic)) && head[0]|0x20 == f.magic[0]|0x20 {
			return nil, fmt.Errorf("the file is %s", f.what)
		}
	}

	if name != "" {
		enc, err := encodingNamed(name)
		if err != nil {
			return nil, err
		}
		return transform.NewReader(raw, unicode.BOMOverride(enc.NewDecoder())), nil
	}

	var zeros [2]int // at even and odd offsets
	for i, c := range head {
		if c == 0 {
			zeros[i%2]++
		}
	}
	starts := func(mark string) bool { return bytes.HasPrefix(head, []byte(mark)) }
	var text io.Reader = raw
	switch {
	case starts("\xFF\xFE\x00\x00"), starts("\x00\x00\xFE\xFF"):
		text = transform.NewReader(&wholeUnits{Reader: raw, size: 4}, utf32.UTF32(utf32.BigEndian, utf32.UseBOM).NewDecoder())
	case starts("\xFE\xFF"), !starts("\xFF\xFE") && zeros[0] > 4*zeros[1] && zeros[0] > len(head)/32:
		text = transform.NewReader(&wholeUnits{Reader: raw, size: 2}, unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewDecoder())
	case starts("\xFF\xFE"), zeros[1] > 4*zeros[0] && zeros[1] > len(head)/32:
		text = transform.NewReader(&wholeUnits{Reader: raw, size: 2}, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewDecoder())
	case starts("\uFEFF"):
		_, _ = raw.Discard(len("\uFEFF")) // it is in the buffer
	}
	return text, nil
}

// encodingNamed knows the names that browsers use, and IANA's, which add the DOS code pages.
func encodingNamed(name string) (encoding.Encoding, error) {
	enc, err := htmlindex.Get(name)
	if err != nil {
		enc, err = ianaindex.IANA.Encoding(name)
	}
	if err != nil || enc == nil || enc == encoding.Replacement {
		return nil, fmt.Errorf("--encoding %q is not known; use a name such as gbk, shift_jis, windows-1250 or cp850", name)
	}
	return enc, nil
}

func hasUndecoded(value string) bool { return strings.Contains(value, "\uFFFD") }

// wholeUnits fails a file that ends inside a code unit, which a decoder would patch up.
type wholeUnits struct {
	io.Reader
	size, over int
}

func (w *wholeUnits) Read(p []byte) (int, error) {
	n, err := w.Reader.Read(p)
	if w.over = (w.over + n) % w.size; w.over != 0 && errors.Is(err, io.EOF) {
		err = errors.New("the file is cut off in the middle of a character")
	}
	return n, err
}

// lineEnds turns CR and CRLF into LF, and fails at what no text holds. Its error
// stays, since bufio forgets one that Peek has returned.
type lineEnds struct {
	io.Reader
	encoding string // if one was named
	recent   uint32 // the last three bytes
	line     int
	afterCR  bool
	err      error
}

func (l *lineEnds) Read(p []byte) (kept int, err error) {
	if l.err != nil {
		return 0, l.err
	}
	var n int
	n, l.err = l.Reader.Read(p)
	for _, c := range p[:n] {
		afterCR := l.afterCR
		l.afterCR = c == '\r'
		l.recent = l.recent&0xFFFF<<8 | uint32(c)
		switch {
		case l.recent == undecoded && l.encoding != "":
			l.err = errorAt(l.line, "the text does not decode as --encoding %s; name another", l.encoding)
			return kept, l.err
		case c > '\r':
		case c == '\n' && afterCR:
			continue
		case c == '\n' || c == '\r':
			c = '\n'
			l.line++
		case c == 0:
			l.err = errorAt(l.line, "a zero byte: the file is damaged, is not text, mixes encodings, or needs --encoding")
			return kept, l.err
		}
		p[kept] = c
		kept++
	}
	return kept, l.err
}

func fromWindows1252(s string) string {
	text, _ := charmap.Windows1252.NewDecoder().String(s) // a byte with no meaning becomes U+FFFD
	return text
}
