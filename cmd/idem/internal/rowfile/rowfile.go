// Package rowfile reads the rows of a provider's export, as dashboards and
// spreadsheets save it. It tells the format by the content.
package rowfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// MaxRowBytes is the size of the largest row or JSON record.
const MaxRowBytes = 1 << 20

const maxListedNames = 30

// Columns name what to read from each row, regardless of letter case, spaces,
// hyphens and underscores. In JSON, a.b is the member b of a.
type Columns struct {
	Keys   []string // these identify an effect; there is at least one
	Others []string
	Format Format
}

// A Format says what the content of an export cannot tell.
type Format struct {
	Encoding string // of a text file, such as gbk
	Sheet    string // of a workbook
	NoHeader bool   // the columns are given by number, from 1
}

// A Row is one effect.
type Row struct {
	Line int

	// Values has the keys and then the others, without padding. A value that the
	// row lacks is empty. The slice is valid only during the call that gets it.
	Values []string

	// Aside has the text of a row that looks like a total or a remark.
	Aside string
}

// A Summary tells of an export as a whole.
type Summary struct {
	Notes   []string // on what had to be assumed
	Partial string   // why effects may be left out, if the export hints at that
}

// Read calls each for every row. An error can come after any number of rows, and
// means that none is to be trusted.
func Read(src io.Reader, columns Columns, each func(Row) error) (Summary, error) {
	r := &reader{format: columns.Format, keys: len(columns.Keys), each: each}
	r.names = append(append(r.names, columns.Keys...), columns.Others...)
	for i, name := range r.names {
		r.names[i] = norm.NFC.String(name)
	}
	r.values = make([]string, len(r.names))

	raw := bufio.NewReaderSize(src, 64<<10)
	head, err := raw.Peek(sniffBytes)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
	case bytes.HasPrefix(head, []byte(zipMagic)):
		err = r.readWorkbook(raw)
	case r.format.Sheet != "":
		err = errors.New("--sheet is for an .xlsx workbook, and the file is not one")
	default:
		err = r.readText(raw, head)
	}
	return r.summary, err
}

func (r *reader) readText(raw *bufio.Reader, head []byte) error {
	text, err := decode(raw, head, r.format.Encoding)
	if err != nil {
		return err
	}
	r.start(text)
	each := r.each
	r.each = func(row Row) error {
		if r.legacy && row.Aside == "" && slices.ContainsFunc(row.Values, hasUndecoded) {
			return errorAt(row.Line, "a value is not Windows-1252 either")
		}
		return each(row)
	}

	head, err = r.peek(MaxRowBytes)
	isUTF8 := utf8.Valid(head[:bytes.LastIndexFunc(head, func(c rune) bool { return c < utf8.RuneSelf })+1])
	switch head = bytes.TrimLeftFunc(head, isPadding); {
	case err != nil:
	case len(head) == 0:
		err = errors.New("the file is empty; an export with no effects has a header, or is []")
	case looksLikeJSON(head) && r.format.NoHeader:
		err = errors.New("--no-header is for a table, and the file is JSON")
	case looksLikeJSON(head):
		err = (&jsonReader{reader: r, seen: make([]bool, len(r.names))}).read()
	default:
		err = (&tableReader{reader: r}).read()
	}
	if err != nil && (r.legacy || !isUTF8) {
		return fmt.Errorf("%w (the file is not UTF-8; %s)", err, nameTheEncoding)
	}
	return err
}

// start begins to read text, with LF at the end of every line.
func (r *reader) start(text io.Reader) {
	r.in, r.line = bufio.NewReaderSize(&lineEnds{Reader: text, line: 1, encoding: r.format.Encoding}, 2*MaxRowBytes), 1
}

type reader struct {
	in     *bufio.Reader // UTF-8, or else Windows-1252, with LF at the ends of lines
	line   int           // of the next byte
	names  []string
	keys   int
	values []string
	each   func(Row) error

	format   Format
	summary  Summary
	legacy   bool // some text was read as Windows-1252
	workbook bool
}

// peek returns up to n bytes, and fewer only at the end of the file.
func (r *reader) peek(n int) ([]byte, error) {
	b, err := r.in.Peek(n)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return b, err
}

// skip passes over bytes that have been peeked at.
func (r *reader) skip(b []byte) {
	r.line += bytes.Count(b, []byte("\n"))
	_, _ = r.in.Discard(len(b)) // they are in the buffer
}

func (r *reader) readLine() (string, error) {
	b, err := r.in.ReadSlice('\n')
	switch {
	case len(b) > MaxRowBytes || errors.Is(err, bufio.ErrBufferFull):
		return "", errRowTooLong
	case err != nil && (len(b) == 0 || !errors.Is(err, io.EOF)):
		return "", err
	}
	r.line++
	return string(b), nil
}

func (r *reader) notef(format string, args ...any) {
	r.summary.Notes = append(r.summary.Notes, fmt.Sprintf(format, args...))
}

// text returns s in UTF-8.
func (r *reader) text(s string) string {
	if utf8.ValidString(s) {
		return s
	}
	if !r.legacy {
		r.legacy = true
		r.notef("the export is not UTF-8, and was read as Windows-1252; if that is wrong, %s", nameTheEncoding)
	}
	return fromWindows1252(s)
}

type lineError struct {
	line  int
	cause string
}

func (e *lineError) Error() string { return fmt.Sprintf("line %d: %s", e.line, e.cause) }

func errorAt(line int, format string, args ...any) error {
	return &lineError{line, fmt.Sprintf(format, args...)}
}

func noColumn(name string, has []string) error {
	more := ""
	if len(has) > maxListedNames {
		has, more = has[:maxListedNames], " and more"
	}
	return fmt.Errorf("there is no column %q; it has %.40q%s", name, has, more)
}

func isPadding(c rune) bool {
	return unicode.IsSpace(c) || c == '\uFEFF' || c == '\u200B' || c == '\x1A' // the last ends a DOS file
}

// isRemark reports whether a line is a comment, or the fence around pasted code.
func isRemark(line string) bool {
	return strings.HasPrefix(line, "# ") || strings.HasPrefix(line, "//") || strings.HasPrefix(line, "```")
}

// Trim removes the spaces, visible or not, around a value.
func Trim(s string) string { return strings.TrimFunc(s, isPadding) }

// sameName reports whether two spellings name one column.
func sameName(a, b string) bool {
	for {
		var x, y rune
		x, a = nextLetter(a)
		y, b = nextLetter(b)
		if x != y || x < 0 {
			return x == y
		}
	}
}

// nextLetter returns the first character of a name that counts, or -1.
func nextLetter(s string) (rune, string) {
	for s != "" {
		c, size := utf8.DecodeRuneInString(s)
		if s = s[size:]; c != '_' && c != '-' && c != '`' && !isPadding(c) {
			return unicode.ToLower(c), s
		}
	}
	return -1, ""
}
