package rowfile

import (
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
)

// maxColumns bounds the work of telling a repeated header from a row.
const maxColumns = 16_384

var totalsLabel = regexp.MustCompile(`(?i)^((grand|sub)[ -]?)?(totals?|totale|totaal|totaux|sum|summe|gesamt|gesamtsumme|suma|somme)($|[ :(])`)

// A tableReader reads CSV and its kin.
type tableReader struct {
	*reader
	splitter

	header []string
	known  map[string]bool // the header's names, in lower case
	places [][]int         // of each wanted column, which the header may have twice

	narrowest, widest int // the counts of cells in the rows so far
}

func (t *tableReader) read() error {
	if err := t.findColumns(); err != nil {
		return err
	}
	if !t.format.NoHeader && !slices.ContainsFunc(t.names, func(name string) bool { return columnNumber(name) == 0 }) {
		t.summary.Partial = "its header may be a row that holds the columns' numbers; if so, add --no-header"
	}
	t.nextLine = t.readLine
	for {
		line := t.line
		switch err := t.split(); {
		case err == nil && len(t.cells) > maxColumns:
			return errorAt(line, "the row has more than %d cells", maxColumns)
		case err == nil:
		case errors.Is(err, io.EOF):
			return nil
		case errors.As(err, new(*lineError)):
			return err
		default:
			return errorAt(line, "%v", err)
		}
		if err := t.take(line); err != nil {
			return err
		}
	}
}

func (t *tableReader) take(line int) error {
	first := slices.IndexFunc(t.cells, filled)
	switch {
	case first < 0:
		return nil
	case t.header == nil || t.repeatsHeader(first):
		t.setHeader()
		return nil
	}
	row := Row{Line: line, Values: t.values}
	for i, places := range t.places {
		t.values[i] = t.value(places[0])
		for _, other := range places[1:] {
			if t.value(other) != t.values[i] {
				return errorAt(line, "columns %d and %d both match %q, and hold %.64q and %.64q; rename one",
					places[0]+1, other+1, t.names[i], t.values[i], t.value(other))
			}
		}
	}

	label := cellValue(t.cells[first])
	keys := t.values[:t.keys]
	endsShort := !t.ended && len(t.cells) < len(t.header)
	switch {
	case (slices.Contains(keys, "") || slices.Contains(keys, label)) && mayBeTotal(label) && totalsLabel.MatchString(label):
		row.Aside = label
	case strings.HasPrefix(label, "```"):
		row.Aside = label
	case endsShort && !t.mayOmitCells():
		return errorAt(line, "the last row has %d of %d cells and no line break; is the file cut off?", len(t.cells), len(t.header))
	case len(t.header) > 1 && (isRemark(label) && !slices.ContainsFunc(t.cells[first+1:], filled) || len(t.cells) == 1 && strings.Contains(label, " ")):
		row.Aside = label
	case !t.format.NoHeader && !t.workbook && len(t.cells) > len(t.header) && slices.ContainsFunc(t.cells[len(t.header):], filled):
		return errorAt(line, "the row has %d cells and the header %d, so its columns are unclear; quote any value that holds %q",
			len(t.cells), len(t.header), t.delimiter)
	case t.open && slices.ContainsFunc(t.places, func(p []int) bool { return p[0] == len(t.cells)-1 }):
		t.notef("line %d ends the file without a line break; if the file is cut off, so is its last value", line)
	}
	if row.Aside == "" {
		if endsShort && (t.narrowest != len(t.cells) || t.widest != len(t.cells)) {
			t.summary.Partial = fmt.Sprintf("line %d ends it with %d of %d cells and no line break", line, len(t.cells), len(t.header))
		}
		if t.widest == 0 || len(t.cells) < t.narrowest {
			t.narrowest = len(t.cells)
		}
		t.widest = max(t.widest, len(t.cells))
	}
	return t.each(row)
}

// mayOmitCells reports whether a short last row can be whole: it has its keys, and
// the rows before it, if any, do not all have every cell.
func (t *tableReader) mayOmitCells() bool {
	return t.narrowest < len(t.header) && !slices.Contains(t.values[:t.keys], "")
}

func filled(cell string) bool { return cellValue(cell) != "" }

// mayBeTotal spares most rows the regular expression.
func mayBeTotal(label string) bool { return strings.IndexByte("tsg", label[0]|0x20) >= 0 }

func (t *tableReader) value(place int) string {
	if place >= len(t.cells) {
		return ""
	}
	if t.workbook {
		return cellValue(strings.ReplaceAll(t.cells[place], cellBreak, "\n"))
	}
	return cellValue(t.text(t.cells[place]))
}

// repeatsHeader reports whether the row is the header of a further page or file,
// whose columns may be in another order.
func (t *tableReader) repeatsHeader(first int) bool {
	if !t.known[strings.ToLower(cellValue(t.cells[first]))] {
		return false
	}
	names, known := headings(t.cells), 0
	for _, name := range names {
		if t.known[strings.ToLower(name)] {
			known++
		}
	}
	return 2*known > len(names) && t.countWanted(names) == len(t.names)
}

func (t *tableReader) setHeader() {
	t.header, t.known, t.places = headings(t.cells), map[string]bool{}, make([][]int, len(t.names))
	for place, heading := range t.header {
		t.known[strings.ToLower(heading)] = true
		t.known[strings.ToLower(cellValue(t.cells[place]))] = true // before it was decoded
		for i, name := range t.names {
			if heading != "" && sameName(heading, name) {
				t.places[i] = append(t.places[i], place)
			}
		}
	}
}
