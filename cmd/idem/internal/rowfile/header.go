package rowfile

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"
)

// maxTitleLines is how many lines may come before the header.
const maxTitleLines = 100

// newTable finds the header among a file's first rows: the first that has the wanted
// columns, under the separator that gives it the most cells.
func (r *reader) newTable(rows []tableRow) (*table, error) {
	if r.format.NoHeader {
		return r.numberedTable(rows)
	}
	var best tableRow
	var names []string
	most := 0
	for _, row := range rows {
		// A name alone may be a title, such as "Invoice", so the search goes on.
		if most == len(r.names) && row.line > best.line && len(names) > 1 {
			break
		}
		has := headings(row.cells)
		wanted := len(r.names) - len(r.lacking(has))
		if wanted > most || wanted == most && len(has) > len(names) && (len(names) <= 1 || row.line == best.line) {
			best, names, most = row, has, wanted
		}
	}
	switch lacking := r.lacking(names); {
	case most == 0:
		return nil, fmt.Errorf("%w; if that is no header, add --no-header and give columns by number, as in --match invoice=2", noColumn(lacking[0], names))
	case len(lacking) > 0:
		return nil, noColumn(lacking[0], names)
	}
	return &table{reader: r, start: best, headings: names}, nil
}

func (r *reader) lacking(headings []string) []string {
	return slices.DeleteFunc(slices.Clone(r.names), func(name string) bool {
		return slices.ContainsFunc(headings, func(heading string) bool { return sameName(heading, name) })
	})
}

// headings returns the cells that are not empty, as names.
func headings(cells []string) (names []string) {
	for _, cell := range cells {
		if filled(cell) {
			names = append(names, heading(cell))
		}
	}
	return names
}

func heading(cell string) string { return norm.NFC.String(cellValue(cell)) }

// columnNumber reads 2 or #2. It returns 0 for anything else.
func columnNumber(name string) int {
	n, err := strconv.Atoi(strings.TrimPrefix(Trim(name), "#"))
	if err != nil || n < 1 || n > maxColumns {
		return 0
	}
	return n
}

// numberedTable prepares for a table with no header. Its separator is the one that
// gives the most lines the wanted columns. A comma loses a tie, as amounts hold commas.
func (r *reader) numberedTable(rows []tableRow) (*table, error) {
	t := &table{reader: r, start: tableRow{line: 1, separator: ','}, width: 1}
	need := 0
	for _, name := range r.names {
		n := columnNumber(name)
		if n == 0 {
			return nil, fmt.Errorf("with --no-header a column is a number from 1, as in --match invoice=2, and not %q", name)
		}
		t.places, need = append(t.places, []int{n - 1}), max(need, n)
	}
	fitting, widest, most := map[rune]int{}, map[rune]int{}, 0
	for _, row := range rows {
		if len(row.cells) >= max(need, 2) {
			fitting[row.separator]++
			widest[row.separator] = max(widest[row.separator], len(row.cells))
		}
	}
	for _, separator := range separators + "\x00" { // a workbook's rows have none
		if n := fitting[separator]; n > 0 && n >= most {
			t.start.separator, t.width, most = separator, widest[separator], n
		}
	}
	if t.width < need {
		return nil, fmt.Errorf("there is no column %d in its first %d lines", need, maxTitleLines)
	}
	return t, nil
}
