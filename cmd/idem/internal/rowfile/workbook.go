package rowfile

import (
	"archive/zip"
	"bytes"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/xuri/excelize/v2"
)

const (
	// MaxWorkbookBytes bounds a workbook as a file, unzipped, and as the text of its cells.
	MaxWorkbookBytes = 256 << 20

	maxSheets = 100
	zipMagic  = "PK\x03\x04"

	// cellBytes is the memory that a cell takes besides its text.
	cellBytes = 16
)

var errWorkbookTooLarge = fmt.Errorf("the workbook holds more than %d MiB when unzipped; save the sheet as CSV", MaxWorkbookBytes>>20)

// A sheet is a worksheet that has cells.
type sheet struct {
	name        string
	rows        [][]string
	size        int
	formulaLine int // of a row that has only formulas with no saved value
}

func (s *sheet) firstRows() (rows []tableRow) {
	for i, cells := range s.rows[:min(len(s.rows), maxTitleLines+1)] {
		rows = append(rows, tableRow{line: i + 1, cells: cells})
	}
	return rows
}

// readWorkbook reads the sheet that was named, or else the only one with the columns.
func (r *reader) readWorkbook(src io.Reader) error {
	sheets, err := loadSheets(src)
	if err != nil {
		return err
	}
	var chosen *sheet
	var all, fitting []string
	for _, s := range sheets {
		_, err := r.newTable(s.firstRows())
		fits := err == nil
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
		r.summary.Doubt = fmt.Sprintf("the sheets %.40q all have the columns, and only %q was read", fitting, chosen.name)
	case r.format.Sheet == "" && len(sheets) > 1:
		r.summary.Doubt = fmt.Sprintf("of the sheets %.40q only %q was read; if it has every effect, name it with --sheet", all, chosen.name)
	case chosen.formulaLine > 0:
		r.summary.Doubt = fmt.Sprintf("row %d has only formulas with no saved value", chosen.formulaLine)
	}
	for _, s := range sheets {
		for i := 0; r.format.Sheet == "" && s.name != chosen.name && i < len(s.rows); i++ {
			if slices.ContainsFunc(s.rows[i], filled) {
				r.skip(Skipped{Line: i + 1, Text: fmt.Sprintf("in sheet %s, %s", s.name, strings.Join(s.rows[i], ", "))})
			}
		}
	}
	t, err := r.newTable(chosen.firstRows())
	for i := 0; err == nil && i < len(chosen.rows); i++ {
		err = t.add(tableRow{line: i + 1, cells: chosen.rows[i]})
	}
	if err != nil {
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
		if room -= s.size; slices.ContainsFunc(s.rows, func(cells []string) bool { return slices.ContainsFunc(cells, filled) }) {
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
			if i < len(shown) {
				cell = cellText(cell, shown[i])
			}
			blank = blank && cell == ""
			if stored[i], s.size = cell, s.size+cellBytes+len(cell); s.size > room {
				return s, errWorkbookTooLarge
			}
		}
		if s.rows, s.size = append(s.rows, stored), s.size+2*cellBytes; blank {
			s.formulaLine = row
		}
	}
	return s, errors.Join(storedRows.Close(), shownRows.Close())
}
