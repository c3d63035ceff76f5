package rowfile

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// columnNumber reads 2 or #2. It returns 0 for anything else.
func columnNumber(name string) int {
	n, err := strconv.Atoi(strings.TrimPrefix(Trim(name), "#"))
	if err != nil || n < 1 || n > maxColumns {
		return 0
	}
	return n
}

// numberColumns prepares for a table with no header. Its delimiter is the one that
// gives the most lines the wanted columns. A comma loses a tie, as amounts hold commas.
func (t *tableReader) numberColumns(head, choices string) error {
	need := 0
	for _, name := range t.names {
		n := columnNumber(name)
		if n == 0 {
			return fmt.Errorf("with --no-header a column is a number from 1, as in --match invoice=2, and not %q", name)
		}
		t.places, need = append(t.places, []int{n - 1}), max(need, n)
	}
	t.delimiter = choices[0]
	most, width := 0, 1
	for _, delimiter := range []byte(choices) {
		fitting, widest := 0, 0
		for _, cells := range firstRows(head, delimiter) {
			if widest = max(widest, len(cells)); len(cells) >= max(need, 2) {
				fitting++
			}
		}
		if fitting > 0 && fitting >= most {
			t.delimiter, most, width = delimiter, fitting, widest
		}
	}
	if width < need {
		return fmt.Errorf("there is no column %d in its first %d lines", need, maxTitleLines)
	}
	t.header = make([]string, width)
	return nil
}

// missingColumn explains why the likeliest header will not do.
func missingColumn(name string, best candidate) error {
	const cure = "add --no-header and give columns by number, as in --match invoice=2"
	switch {
	case len(best.names) == 0:
		return fmt.Errorf("there is no header in its first %d lines", maxTitleLines)
	case best.matched == 0 && slices.ContainsFunc(best.names, looksLikeData):
		return fmt.Errorf("there is no column %q, and the file seems to have no header, as it starts with %.40q; %s",
			name, best.names[:min(len(best.names), maxListedNames)], cure)
	case best.matched == 0:
		return fmt.Errorf("%w; if that is no header, %s", noColumn(name, best.names), cure)
	}
	return noColumn(name, best.names)
}

// looksLikeData reports whether a cell starts as a date or an amount does.
func looksLikeData(cell string) bool {
	cell = strings.TrimLeft(cell, "+-`'$€£¥")
	return cell != "" && startsWithDigit(cell)
}
