package rowfile

import (
	"archive/zip"
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/xuri/excelize/v2"
)

const (
	// MaxWorkbookBytes bounds a workbook as a file, unzipped, and as the text of its cells.
	MaxWorkbookBytes = 256 << 20

	maxSheets = 100
	zipMagic  = "PK\x03\x04"

	// cellBreak stands for a line break in a cell, so that lines are numbered as rows are.
	cellBreak = "\v"
)

var (
	errWorkbookTooLarge = fmt.Errorf("the workbook holds more than %d MiB when unzipped; save the sheet as CSV", MaxWorkbookBytes>>20)

	cellEscaper = strings.NewReplacer(`"`, `""`, "\r\n", cellBreak, "\n", cellBreak, "\r", cellBreak)
)

// A sheet is a worksheet that has cells, written as CSV.
type sheet struct {
	name     string
	text     []byte
	valueGap int // a row that has only formulas with no saved value
}

// readWorkbook reads the sheet that was named, or else the only one with the columns.
func (r *reader) readWorkbook(src io.Reader) error {
	sheets, err := loadSheets(src)
	if err != nil {
		return err
	}
	r.workbook = true
	var chosen *sheet
	var all, fitting []string
	for _, s := range sheets {
		r.start(bytes.NewReader(s.text))
		fits := (&tableReader{reader: r}).findColumns() == nil
		if all = append(all, s.name); fits {
			fitting = append(fitting, s.name)
		}
		if strings.EqualFold(s.name, r.format.Sheet) || r.format.Sheet == "" && (fits || len(sheets) == 1) {
			chosen = &s
		}
	}
	switch {
	case len(sheets) == 0:
		return errors.New("the workbook is empty; an export with no effects has a header")
	case chosen == nil && r.format.Sheet != "":
		return fmt.Errorf("--sheet %q: the sheets with cells are %.40q", r.format.Sheet, all)
	case chosen == nil:
		return fmt.Errorf("none of the sheets %.40q has the columns %q; name one with --sheet to see why", all, r.names)
	case r.format.Sheet == "" && len(fitting) > 1:
		return fmt.Errorf("the sheets %.40q all have the columns; name one with --sheet", fitting)
	case len(fitting) > 1:
		r.summary.Partial = fmt.Sprintf("the sheets %.40q all have the columns, and only %q was read", fitting, chosen.name)
	case r.format.Sheet == "" && len(sheets) > 1:
		r.summary.Partial = fmt.Sprintf("of the sheets %.40q only %q was read; if it has every effect, name it with --sheet", all, chosen.name)
	case chosen.valueGap > 0:
		r.summary.Partial = fmt.Sprintf("row %d has only formulas with no saved value", chosen.valueGap)
	}
	r.start(bytes.NewReader(chosen.text))
	if err := (&tableReader{reader: r}).read(); err != nil {
		return fmt.Errorf("sheet %q: %w", chosen.name, err)
	}
	return nil
}

func loadSheets(src io.Reader) (sheets []sheet, err error) {
	data, err := io.ReadAll(io.LimitReader(src, MaxWorkbookBytes+1))
	if err != nil {
		return nil, err
	}
	if err := checkArchive(data); err != nil {
		return nil, err
	}
	// With both limits alike, nothing is unzipped into a temporary file.
	book, err := excelize.OpenReader(bytes.NewReader(data), excelize.Options{UnzipSizeLimit: MaxWorkbookBytes, UnzipXMLSizeLimit: MaxWorkbookBytes})
	if err != nil {
		return nil, damagedWorkbook(err)
	}
	defer book.Close()
	names := book.GetSheetList()
	if len(names) > maxSheets {
		return nil, fmt.Errorf("the workbook has more than %d sheets; save one as CSV", maxSheets)
	}
	if err := simplifyFormats(book); err != nil {
		return nil, damagedWorkbook(err)
	}
	room := MaxWorkbookBytes
	for _, name := range names {
		s, err := loadSheet(book, name, room)
		if err != nil {
			return nil, fmt.Errorf("sheet %q: %w", name, err)
		}
		if room -= len(s.text); len(bytes.Trim(s.text, "\n\", ")) > 0 {
			sheets = append(sheets, s)
		}
	}
	return sheets, nil
}

func damagedWorkbook(cause error) error {
	return fmt.Errorf("the .xlsx workbook is damaged or cut off: %w", cause)
}

// checkArchive reads every sheet to its end, because excelize takes a wrong
// checksum or broken XML for the end of the rows.
func checkArchive(data []byte) error {
	if len(data) > MaxWorkbookBytes {
		return errWorkbookTooLarge
	}
	archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	if err != nil {
		return damagedWorkbook(err)
	}
	room, hasXML := uint64(MaxWorkbookBytes), false
	for _, part := range archive.File {
		if part.UncompressedSize64 > room { // zip fails a part that is larger than it says
			return errWorkbookTooLarge
		}
		room -= part.UncompressedSize64
		if name := strings.ToLower(part.Name); strings.HasPrefix(name, "xl") && strings.HasSuffix(name, ".xml") {
			hasXML = true
			if err := checkXML(part); err != nil {
				return damagedWorkbook(fmt.Errorf("%.60q: %w", part.Name, err))
			}
		}
	}
	if !hasXML {
		return errors.New("the file is a zip archive or a workbook other than .xlsx; unpack it, or save the sheet as CSV")
	}
	return nil
}

func checkXML(part *zip.File) error {
	content, err := part.Open()
	if err != nil {
		return err
	}
	defer content.Close()
	for decoder := xml.NewDecoder(content); ; {
		if _, err := decoder.Token(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// loadSheet walks the rows twice in step, as [cellText] needs both forms of a cell.
func loadSheet(book *excelize.File, name string, room int) (sheet, error) {
	s := sheet{name: name}
	storedRows, err := book.Rows(name)
	if err != nil {
		return s, err
	}
	shownRows, err := book.Rows(name)
	if err != nil {
		return s, err
	}
	for row := 1; storedRows.Next() && shownRows.Next(); row++ {
		if row > excelize.TotalRows { // excelize would count up to any row number that the file gives
			return s, damagedWorkbook(excelize.ErrMaxRows)
		}
		stored, storedErr := storedRows.Columns(excelize.Options{RawCellValue: true})
		shown, shownErr := shownRows.Columns()
		if err := errors.Join(storedErr, shownErr); err != nil {
			return s, damagedWorkbook(err)
		}
		blank := len(stored) > 0
		for i, cell := range stored {
			if i > 0 {
				s.text = append(s.text, ',')
			}
			if i < len(shown) {
				cell = cellText(cell, shown[i])
			}
			blank = blank && cell == ""
			if s.text = append(s.text, `"`+cellEscaper.Replace(cell)+`"`...); len(s.text) > room {
				return s, errWorkbookTooLarge
			}
		}
		if s.text = append(s.text, '\n'); blank {
			s.valueGap = row
		}
	}
	return s, errors.Join(storedRows.Close(), shownRows.Close())
}
