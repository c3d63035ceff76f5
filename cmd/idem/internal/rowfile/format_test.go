package rowfile_test

import (
	"archive/zip"
	"bytes"
	"io"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/xuri/excelize/v2"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/simplifiedchinese"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/idempotency/idempotency/cmd/idem/internal/rowfile"
)

// outcome returns the error, or else each line and value, and whether the export is in doubt.
func outcome(file, column string, format rowfile.Format) string {
	var rows []string
	summary, err := rowfile.Read(strings.NewReader(file), rowfile.Columns{Keys: []string{column}, Format: format}, func(row rowfile.Row) error {
		rows = append(rows, strconv.Itoa(row.Line)+":"+row.Values[0])
		return nil
	})
	switch {
	case err != nil:
		return err.Error()
	case summary.Doubt != "":
		return strings.Join(rows, " ") + " in doubt"
	}
	return strings.Join(rows, " ") + " whole"
}

func TestEncodingsShortRowsAndNumberedColumns(t *testing.T) {
	type format = rowfile.Format
	gbk, numbered := encode(simplifiedchinese.GBK, "时间,订单号\n1,甲\n"), format{NoHeader: true}
	for _, tt := range []struct {
		file, column string
		format       format
		want         string
	}{
		{gbk, "订单号", format{Encoding: "GBK"}, "2:甲 whole"},
		{gbk, "订单号", format{}, "--encoding"},
		{gbk, "订单号", format{Encoding: "utf-8"}, "--encoding"},
		{gbk, "订单号", format{Encoding: "nope"}, `--encoding "nope" is not known`},
		{encode(charmap.Windows1250, `[{"id":"Černý"}]`), "id", format{Encoding: "cp1250"}, "1:Černý whole"},
		{encode(charmap.CodePage850, "id\nü\n"), "id", format{Encoding: "cp850"}, "2:ü whole"},
		{encode(charmap.Windows1250, "id\nť\n"), "id", format{}, "--encoding"},
		{encode(charmap.Windows1252, "id,für\nA,Müller\n"), "id", format{}, "2:A whole"},
		{encode(charmap.Windows1252, `[{"id":"A","to":"Müller"}]`), "id", format{}, "1:A whole"},
		{encode(utf32.UTF32(utf32.BigEndian, utf32.UseBOM), "id\nü\n"), "id", format{Encoding: "UTF-32"}, "2:ü whole"},
		{"i\x00d\x00\n\x00", "id", format{}, "--encoding"},
		{"id,a,b\nA,1\nB,2", "id", format{}, "2:A 3:B in doubt"},
		{"id,a,b\nA,1\nB,2,3\nC,4", "id", format{}, "4:C in doubt"},
		{"a,id,b\n1,A\n2", "id", format{}, "cut off"},
		{"1/5/26,A,19.50\n", "id", format{}, "--no-header"},
		{"1/5/26,A,19.50\n1/6/26,B,2", "2", numbered, "1:A 2:B whole"},
		{"5.1.26;A;19,50\n6.1.26;B;2,00\n", "2", numbered, "1:A 2:B whole"},
		{"1/5/26,A,19.50\n1/6/26,B,2\n1/7/26,C,3\n", "2", format{}, "in doubt"},
		{"1,A\n", "3", numbered, "no column 3"},
		{"1,A\n", "id", numbered, "a column is a number"},
	} {
		assert.Contains(t, outcome(tt.file, tt.column, tt.format), tt.want, "%q", tt.file)
	}
}

func workbook(t *testing.T, fill func(*excelize.File)) string {
	t.Helper()
	book := excelize.NewFile()
	require.NoError(t, book.SetCellStr("Sheet1", "A2", "id"))
	fill(book)
	file, err := book.WriteToBuffer()
	require.NoError(t, err)
	return file.String()
}

func TestACellIsReadForItsValueAndNotItsLook(t *testing.T) {
	day := time.Date(2026, 1, 5, 0, 0, 0, 0, time.UTC)
	for _, tt := range []struct {
		value        any
		format, want string
	}{
		{"007", "0.00", "007"}, {"1E5", "d/m/yy", "1E5"}, {"a\n\"b\"", "@", "a\n\"b\""},
		{1250.555, `#,##0.00 "USD"`, "1250.555"}, {0.30000000000000004, "General", "0.3"},
		{123456789012345, "0.00E+00", "123456789012345"}, {int64(9007199254740993), "General", "9007199254740993"},
		{42, "000000", "000042"}, {42.5, "000", "42.5"}, {true, "General", "true"},
		{day, "d-mmm", "2026-01-05"}, {day.Add(870 * time.Minute), "m/d/yy", "2026-01-05T14:30:00"},
	} {
		file := workbook(t, func(book *excelize.File) {
			style, err := book.NewStyle(&excelize.Style{CustomNumFmt: &tt.format})
			require.NoError(t, err)
			require.NoError(t, book.SetSheetCol("Sheet1", "A4", &[]any{tt.value, "last"}))
			require.NoError(t, book.SetCellStyle("Sheet1", "A4", "A4", style))
		})
		assert.Equal(t, "4:"+tt.want+" 5:last whole", outcome(file, "id", rowfile.Format{}))
	}
}

func TestASheetThatIsNotReadLeavesDoubt(t *testing.T) {
	for _, tt := range [][3]string{
		{"", "", "3:A whole"}, {"Summary", "", "3:A in doubt"}, {"Summary", "sheet1", "3:A whole"},
		{"id", "", "name one with --sheet"}, {"id", "Sheet1", "3:A in doubt"}, {"id", "Third", `are ["Sheet1" "Other"]`},
	} {
		file := workbook(t, func(book *excelize.File) {
			_, err := book.NewSheet("Other")
			require.NoError(t, err)
			require.NoError(t, book.SetCellStr("Other", "A1", tt[0]))
			require.NoError(t, book.SetCellStr("Sheet1", "A3", "A"))
		})
		assert.Contains(t, outcome(file, "id", rowfile.Format{Sheet: tt[1]}), tt[2], tt)
	}
}

func TestABrokenOrHugeWorkbookIsRefused(t *testing.T) {
	const sheet = "xl/worksheets/sheet1.xml"
	var broken, huge, other bytes.Buffer
	w := zip.NewWriter(&broken)
	part, err := w.Create(sheet)
	require.NoError(t, err)
	_, err = io.WriteString(part, "<worksheet><sheetData><row>")
	require.NoError(t, err)
	require.NoError(t, w.Close())
	assert.Contains(t, outcome(broken.String(), "id", rowfile.Format{}), "damaged or cut off")

	w = zip.NewWriter(&huge)
	_, err = w.CreateRaw(&zip.FileHeader{Name: sheet, UncompressedSize64: rowfile.MaxWorkbookBytes + 1})
	require.NoError(t, err)
	require.NoError(t, w.Close())
	assert.Contains(t, outcome(huge.String(), "id", rowfile.Format{}), "more than 256 MiB")

	w = zip.NewWriter(&other)
	_, err = w.Create("payments.csv")
	require.NoError(t, err)
	require.NoError(t, w.Close())
	assert.Contains(t, outcome(other.String(), "id", rowfile.Format{}), "a zip archive")
}

func TestARowNumberPastTheLastIsRefused(t *testing.T) {
	file := workbook(t, func(book *excelize.File) {
		book.Sheet.Delete("xl/worksheets/sheet1.xml")
		book.Pkg.Store("xl/worksheets/sheet1.xml", []byte(`<worksheet><sheetData><row r="1"><c><v>1</v></c></row><row r="2000000000"/></sheetData></worksheet>`))
	})
	assert.Contains(t, outcome(file, "id", rowfile.Format{}), "row number exceeds")
}
