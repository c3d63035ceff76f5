package rowfile

import (
	"errors"
	"fmt"
	"io"
	"strings"
)

var errRowTooLong = fmt.Errorf("the row is longer than %d bytes; is a quote left open?", MaxRowBytes)

// A splitter cuts lines into cells. encoding/csv would read ="007" and padded
// quotes only with LazyQuotes, which also takes a cut-off file for a whole one.
type splitter struct {
	delimiter byte
	nextLine  func() (string, error) // with its LF, if it has one; io.EOF at the end

	cells []string
	open  bool // the file ends in the last cell, with no quote or LF to close it
	ended bool // the row has its LF
}

// split reads the next row into s.cells.
func (s *splitter) split() error {
	rest, err := s.nextLine()
	if err != nil {
		return err
	}
	s.cells = s.cells[:0]
	for size := len(rest); ; rest = rest[1:] {
		var cell string
		body, quoted := strings.CutPrefix(strings.TrimPrefix(s.unpad(rest), "="), `"`)
		if quoted {
			before := size
			if cell, body, err = s.unquote(body, &size); err != nil {
				return err
			}
			if body = s.unpad(body); body == "" || body[0] == s.delimiter || body[0] == '\n' {
				rest = body
			} else if size > before {
				return errors.New("a quote is left open, and takes in the lines that follow")
			} else {
				quoted = false // as in: "Big" Co
			}
		}
		if !quoted {
			end := strings.IndexByte(rest, s.delimiter)
			if end < 0 {
				end = len(strings.TrimSuffix(rest, "\n"))
			}
			cell, rest = rest[:end], rest[end:]
		}
		s.cells = append(s.cells, cell)
		if rest == "" || rest[0] == '\n' {
			s.ended, s.open = rest != "", rest == "" && !quoted
			return nil
		}
	}
}

func (s *splitter) unpad(text string) string {
	return strings.TrimLeftFunc(text, func(c rune) bool { return c != '\n' && c != rune(s.delimiter) && isPadding(c) })
}

// unquote reads up to the closing quote, over as many lines as it takes.
func (s *splitter) unquote(text string, size *int) (cell, rest string, err error) {
	var b strings.Builder
	for {
		part, after, found := strings.Cut(text, `"`)
		switch {
		case !found:
			b.WriteString(part)
			if text, err = s.nextLine(); errors.Is(err, io.EOF) {
				return "", "", errors.New("a quote is never closed; is the file cut off?")
			} else if err != nil {
				return "", "", err
			}
			if *size += len(text); *size > MaxRowBytes {
				return "", "", errRowTooLong
			}
		case strings.HasPrefix(after, `"`):
			b.WriteString(text[:len(part)+1])
			text = after[1:]
		case b.Len() == 0:
			return part, after, nil
		default:
			return b.String() + part, after, nil
		}
	}
}

// cellValue removes padding, and the formula that makes a spreadsheet keep zeros.
func cellValue(cell string) string {
	cell = Trim(cell)
	if len(cell) >= 3 && strings.HasPrefix(cell, `="`) && strings.HasSuffix(cell, `"`) {
		return Trim(strings.ReplaceAll(cell[2:len(cell)-1], `""`, `"`))
	}
	return cell
}
