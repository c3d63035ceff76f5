package rowfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/transform"
)

const sniffBytes = 1024

var foreignFormats = []struct{ magic, what string }{
	{"PK\x03\x04", "an .xlsx or .ods workbook, or a zip archive; save the sheet as CSV, or unpack it"},
	{"\xD0\xCF\x11\xE0", "an .xls workbook; save the sheet as CSV"},
	{"\x1F\x8B", "compressed with gzip; unpack it, or pipe it through gunzip"},
	{"%PDF-", "a PDF; export CSV or JSON instead"},
	{"PAR1\x15", "a Parquet file; export CSV or JSON instead"},
	{"<?xml", "XML; export CSV or JSON instead"},
	{"<!doctype", "a web page, perhaps a login page; export CSV or JSON instead"},
	{"<html", "a web page, perhaps a login page; export CSV or JSON instead"},
}

// decode undoes UTF-16 and UTF-32, and ends every line with LF. Whether other
// text is UTF-8 is decided value by value: its first accent may come at any line.
func decode(src io.Reader) (*bufio.Reader, error) {
	raw := bufio.NewReaderSize(src, 64<<10)
	head, err := raw.Peek(sniffBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	for _, f := range foreignFormats {
		if len(head) >= len(f.magic) && bytes.EqualFold(head[:len(f.magic)], []byte(f.magic)) && head[0]|0x20 == f.magic[0]|0x20 {
			return nil, fmt.Errorf("the file is %s", f.what)
		}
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
	return bufio.NewReaderSize(&lineEnds{Reader: text, line: 1}, 2*MaxRowBytes), nil
}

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
	line    int
	afterCR bool
	err     error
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
		switch {
		case c > '\r':
		case c == '\n' && afterCR:
			continue
		case c == '\n' || c == '\r':
			c = '\n'
			l.line++
		case c == 0:
			l.err = errorAt(l.line, "a zero byte: the file is damaged, is not text, or mixes encodings")
			return kept, l.err
		}
		p[kept] = c
		kept++
	}
	return kept, l.err
}

func fromWindows1252(s string) string {
	text, _ := charmap.Windows1252.NewDecoder().String(s) // every byte has a meaning
	return text
}
