package rowfile

import (
	"bytes"
	"io"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

const (
	delimiters = ",;\t|"

	// maxTitleLines is how many lines may come before the header.
	maxTitleLines = 100
)

// A candidate is a row that may be the header.
type candidate struct {
	delimiter byte
	offset    int
	names     []string // those that are not empty
	matched   int      // how many of the wanted columns it has
}

// findColumns picks the delimiter, and skips what is above the header.
func (t *tableReader) findColumns() error {
	head, err := t.peek(MaxRowBytes)
	if err != nil {
		return err
	}
	choices := delimiters
	first, _, _ := bytes.Cut(head, []byte("\n"))
	if t.workbook {
		choices = ","
	} else if hint := strings.ToLower(strings.TrimPrefix(string(first), `"`)); len(hint) > 4 && hint[:4] == "sep=" && hint[4] < utf8.RuneSelf {
		choices = hint[4:5]
		if t.format.NoHeader {
			t.skip(first)
		}
	}
	if t.format.NoHeader {
		return t.numberColumns(string(head), choices)
	}

	var best candidate
	for _, delimiter := range []byte(choices) {
		c := t.bestRow(string(head), delimiter)
		if c.matched > best.matched || c.matched == best.matched && len(c.names) > len(best.names) {
			best = c
		}
	}
	for _, name := range t.names {
		if !hasName(best.names, name) {
			return missingColumn(name, best)
		}
	}
	t.delimiter = best.delimiter
	t.skip(head[:best.offset])
	return nil
}

// firstRows yields the offset and the cells of each line that may be the header.
// Each is tried afresh, so that a stray quote in a title does no harm.
func firstRows(head string, delimiter byte) iter.Seq2[int, []string] {
	return func(yield func(int, []string) bool) {
		var rest string
		s := splitter{delimiter: delimiter, nextLine: func() (string, error) {
			for line := range strings.Lines(rest) {
				rest = rest[len(line):]
				return line, nil
			}
			return "", io.EOF
		}}
		offset, tried := 0, 0
		for line := range strings.Lines(head) {
			rest = head[offset:]
			if tried++; tried > maxTitleLines+1 || s.split() == nil && !yield(offset, s.cells) {
				return
			}
			offset += len(line)
		}
	}
}

// bestRow returns the first row that has the most of the wanted columns.
func (t *tableReader) bestRow(head string, delimiter byte) (best candidate) {
	for offset, cells := range firstRows(head, delimiter) {
		c := candidate{delimiter: delimiter, offset: offset}
		c.names = slices.DeleteFunc(headings(cells), func(name string) bool { return name == "" })
		c.matched = t.countWanted(c.names)
		// A title such as "Invoice" gives way to a wider row, unless that is data.
		wider := len(c.names) > len(best.names) && !slices.ContainsFunc(c.names, startsWithDigit)
		if c.matched > best.matched || len(best.names) == 0 || c.matched == best.matched && wider && (len(best.names) <= 2 || c.matched == 0) {
			best = c
		}
	}
	return best
}

func (t *tableReader) countWanted(names []string) (n int) {
	for _, name := range t.names {
		if hasName(names, name) {
			n++
		}
	}
	return n
}

func headings(cells []string) []string {
	names := make([]string, len(cells))
	for i, cell := range cells {
		if !utf8.ValidString(cell) {
			cell = fromWindows1252(cell)
		}
		names[i] = norm.NFC.String(cellValue(cell))
	}
	return names
}

func hasName(names []string, name string) bool {
	return slices.ContainsFunc(names, func(n string) bool { return sameName(n, name) })
}

func startsWithDigit(s string) bool { return s[0]-'0' <= 9 }
