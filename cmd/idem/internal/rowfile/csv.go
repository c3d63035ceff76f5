package rowfile

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"strings"
)

// separators has the comma first, as it is the one to use for a single column.
const separators = ",;\t|"

var lineBreaks = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func newCSV(text io.Reader, separator rune) *csv.Reader {
	r := csv.NewReader(text)
	r.Comma, r.FieldsPerRecord = separator, -1
	r.LazyQuotes = true                    // for ="007" and 5" nails; see quotesClose
	r.TrimLeadingSpace = separator != '\t' // it would take an empty cell's tab too
	return r
}

func (r *reader) readCSV(text *lineReader, head string) error {
	t, err := r.newTable(firstRows(head))
	if err != nil {
		if _, rest, _ := strings.Cut(head, "\n"); strings.TrimSpace(rest) != "" && jsonStart.MatchString(rest) {
			return errorAt(1, "JSON allows no comment or fence around it; delete those lines")
		}
		if undecoded(head) || strings.Contains(head, "\x00") {
			return fmt.Errorf("%w (the file is not all text: it needs --encoding, or it is an .xls, a PDF or an archive, and must be saved as CSV)", err)
		}
		return err
	}
	// The titles are not parsed, so that a stray quote in one does no harm.
	for i, title := range strings.SplitN(lineBreaks.Replace(head), "\n", t.start.line)[:t.start.line-1] {
		r.skip(Skipped{Line: i + 1, Text: title})
	}
	for scrap := make([]byte, 4096); text.line < t.start.line-1 || text.midLine; {
		if _, err := text.Read(scrap); err != nil {
			return err
		}
	}
	rows, titles := newCSV(text, t.start.separator), text.line
	rows.ReuseRecord = true
	for {
		text.startRow()
		cells, err := rows.Read()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		line, _ := rows.FieldPos(0)
		if line += titles; !quotesClose(text.row, cells, rows.Comma) {
			return errorAt(line, "a quote is left open, or text follows a closing quote; is the file cut off?")
		}
		if err := t.add(tableRow{line: line, cells: cells, separator: rows.Comma, unended: text.unended}); err != nil {
			return err
		}
	}
}

// firstRows reads each line that may be the header under each separator.
func firstRows(head string) (rows []tableRow) {
	rest := lineBreaks.Replace(head)
	for line := 1; line <= maxTitleLines+1 && rest != ""; line++ {
		for _, separator := range separators {
			if cells, err := newCSV(strings.NewReader(rest), separator).Read(); err == nil && rest[0] != '\n' {
				rows = append(rows, tableRow{line: line, cells: cells[:min(len(cells), maxColumns)], separator: separator})
			}
		}
		_, rest, _ = strings.Cut(rest, "\n")
	}
	return rows
}

// quotesClose reports whether each cell that spans a separator or a line was quoted
// properly. With LazyQuotes, a stray quote would silently take in the rows after it.
func quotesClose(row []byte, cells []string, separator rune) bool {
	for _, cell := range cells {
		if strings.ContainsRune(cell, separator) || strings.Contains(cell, "\n") {
			var found bool
			if _, row, found = bytes.Cut(row, []byte(`"`+strings.ReplaceAll(cell, `"`, `""`)+`"`)); !found {
				return false
			}
		}
	}
	return true
}
