// Package rowfile reads the rows of a provider's export, as dashboards and
// spreadsheets save it. It tells the format by the content.
package rowfile

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/norm"
)

// MaxRowBytes is the size of the largest row or JSON record.
const MaxRowBytes = 1 << 20

const maxListedNames = 30

// jsonStart tells JSON from a table whose title is in brackets.
var jsonStart = regexp.MustCompile(`^\s*[\[{]\s*([\[\]{}"]|$)`)

// Columns name what to read from each row, regardless of letter case, spaces,
// hyphens and underscores. In JSON, a.b is the member b of a.
type Columns struct {
	Keys   []string // these identify an effect; there is at least one
	Others []string
	Format Format

	// Skipped, if set, gets the text that is in no row's values and yet could be a row.
	Skipped func(Skipped)
}

// Skipped is a title, a row's spare cells, one line of a cell that has several, a row of
// another sheet, or a record of another list.
type Skipped struct {
	Line int
	Text string

	// NoteOn has the keys of the row that the text is a note on, and so may repeat.
	NoteOn []string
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

	// Footer has the text of a row that has the shape of a total or a remark. Such a
	// row is given too, as it is an effect after all if it matches a run.
	Footer string

	// SpareCells says that the row is wider than the header, so that its values may
	// be in the wrong columns.
	SpareCells bool

	// Cells has all of a table's row, and is valid as long as Values. Short says that
	// a line of text has fewer than the header.
	Cells []string
	Short bool
}

// A Summary tells of an export as a whole.
type Summary struct {
	Notes []string // on what had to be assumed
	Doubt string   // why some of the file's effects may not have been read, if so
}

// Read calls each for every row. An error can come after any number of rows, and
// means that none is to be trusted.
func Read(src io.Reader, columns Columns, each func(Row) error) (Summary, error) {
	r := &reader{format: columns.Format, keys: len(columns.Keys), each: each, skip: columns.Skipped}
	if r.skip == nil {
		r.skip = func(Skipped) {}
	}
	r.names = append(append(r.names, columns.Keys...), columns.Others...)
	for i, name := range r.names {
		r.names[i] = norm.NFC.String(name)
	}
	r.values = make([]string, len(r.names))

	raw := bufio.NewReaderSize(src, 64<<10)
	head, err := raw.Peek(len(zipMagic))
	switch {
	case err != nil && !errors.Is(err, io.EOF):
	case string(head) == zipMagic:
		err = r.readWorkbook(raw)
	case r.format.Sheet != "":
		err = errors.New("--sheet is for an .xlsx workbook, and the file is not one")
	default:
		err = r.readText(raw)
	}
	return r.summary, err
}

// A reader holds what the formats share.
type reader struct {
	names  []string // the keys, and then the other columns
	keys   int
	values []string // of the current row
	each   func(Row) error
	skip   func(Skipped)

	format  Format
	summary Summary
}

func (r *reader) readText(raw io.Reader) error {
	decode, err := decoder(r.format.Encoding)
	if err != nil {
		return err
	}
	text := &lineReader{in: bufio.NewReaderSize(transform.NewReader(raw, decode), MaxRowBytes)}
	head, err := text.in.Peek(MaxRowBytes)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case len(bytes.TrimFunc(head, isPadding)) == 0:
		return errors.New("the file is empty; an export with no effects has a header, or is []")
	case !jsonStart.Match(head):
		return r.readCSV(text, string(head))
	case r.format.NoHeader:
		return errors.New("--no-header is for a table, and the file is JSON")
	}
	return r.readJSON(text, head)
}

func (r *reader) give(row Row) error {
	if i := slices.IndexFunc(r.values, undecoded); i >= 0 && row.Footer == "" {
		return errorAt(row.Line, "the value of %q does not decode; %s", r.names[i], nameTheEncoding)
	}
	row.Values = r.values
	return r.each(row)
}

func (r *reader) notef(format string, args ...any) {
	r.summary.Notes = append(r.summary.Notes, fmt.Sprintf(format, args...))
}

func errorAt(line int, format string, args ...any) error {
	return fmt.Errorf("line %d: %w", line, fmt.Errorf(format, args...))
}

func noColumn(name string, has []string) error {
	more := ""
	if len(has) > maxListedNames {
		has, more = has[:maxListedNames], " and more"
	}
	if slices.ContainsFunc(has, func(s string) bool { return undecoded(s) || strings.Contains(s, "\x00") }) {
		more += "; if that is garbled, " + nameTheEncoding
	}
	return fmt.Errorf("there is no column %q; it has %.40q%s", name, has, more)
}

func isPadding(c rune) bool {
	return unicode.IsSpace(c) || c == '\uFEFF' || c == '\u200B' || c == '\x1A' // the last ends a DOS file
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
