package rowfile

import (
	"fmt"
	"slices"
	"strings"
)

// maxColumns is how many cells a row may have, as in a spreadsheet.
const maxColumns = 16_384

// A tableRow is a row of a CSV file or of a sheet.
type tableRow struct {
	line      int
	cells     []string
	separator rune // 0 in a sheet
	unended   bool // the file ends in it, with no line break
}

// A table picks the wanted columns from rows.
type table struct {
	*reader
	start    tableRow // the header, or where the rows begin if there is none
	headings []string
	width    int
	places   [][]int // of each wanted column, which the header may have twice
	above    rowsAbove
}

func (t *table) add(row tableRow) error {
	cells := row.cells
	if len(cells) > maxColumns {
		return errorAt(row.line, "the row has more than %d cells", maxColumns)
	}
	if row.line > t.start.line || t.format.NoHeader {
		t.skipLinesInCells(row)
	}
	for i, cell := range cells {
		cells[i] = cellValue(cell)
	}
	switch {
	case !slices.ContainsFunc(cells, filled):
		return nil
	case row.line < t.start.line:
		t.skip(Skipped{Line: row.line, Text: strings.Join(cells, ", ")})
		return nil
	case !t.format.NoHeader && (row.line == t.start.line || t.repeatsHeader(cells)):
		t.setHeader(cells)
		return nil
	}
	for i, places := range t.places {
		t.values[i] = cellAt(cells, places[0])
		for _, other := range places[1:] {
			if cellAt(cells, other) != t.values[i] {
				return errorAt(row.line, "columns %d and %d both match %q, and hold %.64q and %.64q; rename one",
					places[0]+1, other+1, t.names[i], t.values[i], cellAt(cells, other))
			}
		}
	}
	footer := t.above.footer(row, t.places[:t.keys], t.width)
	if footer != "" && t.above.mayBePayee && t.summary.Doubt == "" {
		t.summary.Doubt = fmt.Sprintf("line %d was skipped as a total, but may be an effect without a value; if it is a total, delete it", row.line)
	}
	switch {
	case footer != "" || !row.unended:
	case len(cells) < t.width && slices.Contains(t.values[:t.keys], ""):
		return errorAt(row.line, "the last row has %d of %d cells and no line break; is the file cut off?", len(cells), t.width)
	case len(cells) < t.width:
		t.summary.Doubt = fmt.Sprintf("line %d ends it with %d of %d cells and no line break", row.line, len(cells), t.width)
	case slices.ContainsFunc(t.places, func(p []int) bool { return p[0] == len(cells)-1 }):
		t.notef("line %d ends the file without a line break; if the file is cut off, so is its last value", row.line)
	}
	// A sheet's cells cannot slip into the next column, as text with a separator in it does.
	spare := row.separator != 0 && !t.format.NoHeader && len(cells) > t.width && slices.ContainsFunc(cells[t.width:], filled)
	if spare {
		t.skip(Skipped{Line: row.line, Text: strings.Join(cells[t.width:], ", ")})
	}
	return t.give(Row{Line: row.line, Footer: footer, SpareCells: spare, Cells: cells, Short: row.separator != 0 && len(cells) < t.width})
}

// skipLinesInCells gives each line of the cells that have several, since two stray quotes,
// such as ditto marks, make one cell of the rows between them.
func (t *table) skipLinesInCells(row tableRow) {
	line, marks := row.line, separators
	if row.separator != 0 {
		marks = string(row.separator)
	}
	for _, cell := range row.cells {
		if !strings.Contains(cell, "\n") {
			continue
		}
		var keys []string
		if !strings.ContainsAny(cell, marks) { // a row that it took in would have left a separator
			for _, places := range t.places[:t.keys] {
				keys = append(keys, cellValue(cellAt(row.cells, places[0])))
			}
		}
		for text := range strings.Lines(cell) {
			t.skip(Skipped{Line: line, Text: text, NoteOn: keys})
			if row.separator != 0 && strings.HasSuffix(text, "\n") {
				line++
			}
		}
	}
}

// repeatsHeader reports whether a row is the header of a further page or file, whose
// columns may be in another order.
func (t *table) repeatsHeader(cells []string) bool {
	if !slices.ContainsFunc(cells, func(cell string) bool { return sameName(cell, t.headings[0]) }) {
		return false
	}
	return slices.Equal(slices.Sorted(slices.Values(headings(cells))), slices.Sorted(slices.Values(t.headings)))
}

func (t *table) setHeader(cells []string) {
	t.width, t.places = len(cells), make([][]int, len(t.names))
	for place, cell := range cells {
		for i, name := range t.names {
			if cell != "" && sameName(heading(cell), name) {
				t.places[i] = append(t.places[i], place)
			}
		}
	}
	for i, places := range t.places {
		if places == nil { // a name of nothing but hyphens
			t.places[i] = []int{maxColumns}
		}
	}
	if !slices.ContainsFunc(t.names, func(name string) bool { return columnNumber(name) == 0 }) {
		t.summary.Doubt = "its header may be a row that holds the columns' numbers; if so, add --no-header"
	}
}

func cellAt(cells []string, place int) string {
	if place >= len(cells) {
		return ""
	}
	return cells[place]
}

func filled(cell string) bool { return cellValue(cell) != "" }

// cellValue removes padding, and the formula that makes a spreadsheet keep zeros.
func cellValue(cell string) string {
	cell = Trim(cell)
	if len(cell) >= 3 && strings.HasPrefix(cell, `="`) && strings.HasSuffix(cell, `"`) {
		return Trim(strings.ReplaceAll(cell[2:len(cell)-1], `""`, `"`))
	}
	return cell
}
