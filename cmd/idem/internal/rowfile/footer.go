package rowfile

import (
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// maxLabels is how many of a table's texts are remembered, to tell a payee from a total's label.
const maxLabels = 100_000

// rowsAbove tells totals and remarks from effects by how they differ from the rows
// above them. It knows no words, since any word may be an invoice's. A row that it
// takes for an effect by mistake becomes a finding, so it errs that way.
type rowsAbove struct {
	columns  []column
	labels   map[string]bool // the cells without digits
	count    int
	lastLine int
	keyWords int  // the most words that a key has had
	lone     bool // an effect had a single cell

	sinceTotal int // rows
	lastTotal  string
	mayBePayee bool // a total had its label in a column of names
}

// A column sums its numbers, once with a decimal point and once with a decimal comma.
type column struct {
	all, sinceTotal [2]float64
	text            bool // a cell was no number
	digitless       bool // a cell had no digit
	first           string
	varies          bool
}

// footer returns the text of a total or a remark, or else counts the row as an effect.
func (a *rowsAbove) footer(row tableRow, keys [][]int, width int) string {
	cells, count, last := row.cells, 0, ""
	for len(a.columns) < len(cells) {
		a.columns = append(a.columns, column{})
	}
	for _, cell := range cells {
		if cell != "" {
			count, last = count+1, cell
		}
	}
	if a.isTotal(cells, keys) {
		// Twice in a row, the same line is more likely a double payment.
		if text := strings.Join(headings(cells), " "); a.sinceTotal > 0 || text != a.lastTotal {
			for i := range a.columns {
				a.columns[i].sinceTotal = [2]float64{}
			}
			a.sinceTotal, a.lastTotal = 0, text
			return text
		}
	}
	if count == 1 && width > 1 && !a.lone && a.isRemark(last, row.line) {
		return last
	}
	a.count, a.sinceTotal, a.lastLine, a.lone = a.count+1, a.sinceTotal+1, row.line, a.lone || count == 1
	a.keyWords = max(a.keyWords, words(cellAt(cells, keys[0][0])))
	for i, cell := range cells {
		a.remember(&a.columns[i], cell)
	}
	return ""
}

// isRemark reports whether a cell that is alone in its row is unlike any key: it is
// a longer phrase, or a rule of dashes, or it has no digit and stands after a gap.
func (a *rowsAbove) isRemark(cell string, line int) bool {
	n, gap := words(cell), a.count > 0 && line > a.lastLine+1
	return n > max(a.keyWords, 2) || gap && n > max(a.keyWords, 1) || !hasDigit(cell) && (gap || !strings.ContainsFunc(cell, unicode.IsLetter))
}

// isTotal asks for more than a sum, since a payment of 10 may follow two of 5. The
// row must also lack a key like the others', and a date, an id or a known payee.
func (a *rowsAbove) isTotal(cells []string, keys [][]int) bool {
	if !slices.ContainsFunc(keys, func(places []int) bool {
		key := cellAt(cells, places[0])
		return key == "" || !hasDigit(key) && !a.columns[places[0]].digitless
	}) {
		return false
	}
	sums, labels, empty, labelAt := 0, 0, 0, 0
	for i, cell := range cells {
		switch c := &a.columns[i]; {
		case cell == "":
			if c.first != "" {
				empty++
			}
		case c.addsUpTo(cell) && cell != strconv.Itoa(a.count+1): // row numbers add up too: 1, 2, 3
			sums++
		case hasDigit(cell) || a.labels[cell] && c.varies:
			return false
		case cell != c.first: // a total may repeat the one currency
			labels, labelAt = labels+1, i
		}
	}
	switch {
	case sums == 0 || labels > 1:
		return false
	case labels == 0:
		return a.count > 1
	case !a.columns[labelAt].digitless: // it stands among dates or ids
		return true
	}
	// Among names the label may be a new payee's, and a sum of few rows may be chance.
	total := empty > 1 && a.count > 1 || labelAt == 0 && a.count > 2
	a.mayBePayee = a.mayBePayee || total
	return total
}

func (a *rowsAbove) remember(c *column, cell string) {
	if cell == "" {
		return
	}
	if c.first == "" {
		c.first = cell
	}
	c.varies = c.varies || cell != c.first
	if !hasDigit(cell) {
		if c.digitless = true; a.labels == nil {
			a.labels = map[string]bool{}
		}
		if len(a.labels) < maxLabels && len(cell) <= 256 && !a.labels[cell] {
			a.labels[strings.Clone(cell)] = true
		}
	} else if !c.text {
		readings, ok := number(cell)
		c.text = !ok
		for i, n := range readings {
			c.all[i] += n
			c.sinceTotal[i] += n
		}
	}
}

func (c *column) addsUpTo(cell string) bool {
	readings, ok := number(cell)
	for i, n := range readings {
		near := func(sum float64) bool { return math.Abs(n-sum) <= 1e-11*math.Abs(n) } // floats round as they are added
		if ok && !c.text && n != 0 && (near(c.all[i]) || near(c.sinceTotal[i])) {
			return true
		}
	}
	return false
}

// number reads an amount with a decimal point, and with a decimal comma. A reading
// that is impossible is NaN, which spoils that reading's sum.
func number(cell string) (readings [2]float64, ok bool) {
	for i, marks := range [2][2]rune{{'.', ','}, {',', '.'}} {
		plain := strings.Map(func(c rune) rune {
			switch {
			case c == marks[0]:
				return '.'
			case c == '(' || c == '−':
				return '-'
			case c == marks[1] || c == ')' || c == '\'' || c == '’' || unicode.IsSpace(c) || unicode.Is(unicode.Sc, c):
				return -1
			}
			return c
		}, cell)
		if code := strings.TrimFunc(plain, unicode.IsUpper); len(plain)-len(code) == len("EUR") {
			plain = code
		}
		n, err := strconv.ParseFloat(plain, 64)
		if err != nil {
			n = math.NaN()
		}
		readings[i], ok = n, ok || err == nil
	}
	return readings, ok
}

func hasDigit(cell string) bool { return strings.ContainsFunc(cell, unicode.IsDigit) }

func words(cell string) (n int) {
	for range strings.FieldsSeq(cell) {
		n++
	}
	return n
}
