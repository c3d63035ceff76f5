package rowfile_test

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/idempotency/idempotency/cmd/idem/internal/rowfile"
)

const (
	cleanCSV = "Payee,Invoice No,Amount\nAcme,007,1\n\"Bolt, Inc\",Müller-€,2\nCog,90071992547409931,3\n"
	records  = `{"invoice_no":"007"},{"invoice_no":"Müller-€"},{"invoice_no":90071992547409931}`
)

func read(src io.Reader, column string) (values []string, lines []int, err error) {
	_, err = rowfile.Read(src, rowfile.Columns{Keys: []string{column}}, func(row rowfile.Row) error {
		if row.Aside == "" {
			values, lines = append(values, row.Values[0]), append(lines, row.Line)
		}
		return nil
	})
	return values, lines, err
}

func encode(enc encoding.Encoding, text string) string {
	out, err := enc.NewEncoder().String(text)
	if err != nil {
		panic(err)
	}
	return out
}

func edit(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(cleanCSV) }

func TestEverySpellingReadsLikeTheCleanFile(t *testing.T) {
	padding := strings.Repeat(" ", rowfile.MaxRowBytes)
	for name, text := range map[string]string{
		"clean":                   cleanCSV,
		"BOM":                     "\uFEFF" + cleanCSV,
		"UTF-16LE":                encode(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), cleanCSV),
		"UTF-16BE":                encode(unicode.UTF16(unicode.BigEndian, unicode.UseBOM), cleanCSV),
		"UTF-16LE without a BOM":  encode(unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM), cleanCSV),
		"UTF-16BE without a BOM":  encode(unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM), cleanCSV),
		"UTF-32":                  encode(utf32.UTF32(utf32.LittleEndian, utf32.UseBOM), cleanCSV),
		"Windows-1252":            encode(charmap.Windows1252, cleanCSV),
		"semicolons":              edit(",", ";"),
		"tabs":                    edit(",", "\t"),
		"sep":                     "sep=^\n" + edit(",", "^"),
		"CR":                      edit("\n", "\r"),
		"CRLF":                    edit("\n", "\r\n"),
		"no last line break":      strings.TrimSpace(cleanCSV),
		"titles":                  "\"Payments; January\nInvoice No,,\nInvoice No,all\n\n" + cleanCSV,
		"title in brackets":       "[Report]\n" + cleanCSV,
		"blank rows":              edit("\n", "\n\n , ,\n"),
		"repeated header":         edit("Cog", "\uFEFFPayee,Invoice No,Amount\nCog"),
		"header in another order": edit("Cog,90071992547409931", "Invoice No,Payee,Amount\n90071992547409931,Cog"),
		"totals":                  cleanCSV + "Total,,6\nMade by the dashboard\n",
		"a payee named Total":     edit("Cog", "Total"),
		"a payee like a comment":  edit("Cog", "# 1 Supplies"),
		"data like the header":    edit("Acme", "Invoice No"),
		"padding":                 edit(",0", " ,\u00a00", `"Bolt, Inc"`, ` "Bolt, Inc" `),
		"letter case":             edit("Invoice No", "INVOICE_NO"),
		"formula":                 edit("007,1", `="007",1`),
		"quoted formula":          edit("007,1", `"=""007""",1`),
		"line break in a cell":    edit("Bolt, ", "Bolt \"\"B\"\"\n"),
		"loose quotes":            edit("Acme", `"Big" 5" Co`),
		"fence":                   "```csv\n" + cleanCSV + "```",
		"array":                   "[" + records + "]",
		"JSON Lines":              strings.ReplaceAll(records, ",", "\r\n\r\n"),
		"JSON in Windows-1252":    encode(charmap.Windows1252, "["+records+"]"),
		"JSON in a fence":         "```json\n[" + records + "]\n```\n",
		"wrapped":                 `{"links":[{"rel":"self"}],"tags":[1,"]"],"result":{"data":[` + records + `]},"has_more":false}`,
		"wrapper with the column": `{"invoice_no":"all","data":[` + records + `]}`,
		"large wrapper":           `{"data":[` + padding + records + padding + `]}`,
		"pages":                   `{"has_more":true,"data":[` + strings.Replace(records, ",", `]} {"has_more":false,"data":[`, 1) + `]}`,
		"records with lists":      strings.NewReplacer(",", "\n", "}", `,"lines":[{"invoice_no":"x"}]}`).Replace(records),
	} {
		t.Run(name, func(t *testing.T) {
			sources := []io.Reader{strings.NewReader(text)}
			if len(text) < 1000 {
				sources = append(sources, iotest.OneByteReader(strings.NewReader(text)))
			}
			for _, src := range sources {
				values, _, err := read(src, "Invoice No")
				require.NoError(t, err)
				assert.Equal(t, []string{"007", "Müller-€", "90071992547409931"}, values)
			}
		})
	}
}

func TestRowsKeepTheirLinesAndTheirGaps(t *testing.T) {
	for text, want := range map[string][]int{
		"Title\r\n\r\nx,a.b\r\n\"1\r\n\",\r\n2,v\r\n":           {4, 6},
		"[\n{\"x\":1},\n\n{\"a\":{\n\"b\":\"v\"}}]":             {2, 4},
		"{\"fees\":[{\"x\":1}]}\n{\"a.b\":\"v\"}":               {1, 2},
		"{\"a\":{\"b\":null}}\n{\"a\":[{\"b\":[\"v\",\"v\"]}]}": {1, 2},
	} {
		values, lines, err := read(strings.NewReader(text), "a.b")
		require.NoError(t, err, text)
		assert.Equal(t, []string{"", "v"}, values, text)
		assert.Equal(t, want, lines, text)
	}
}

func TestAnExportMayHaveNoEffects(t *testing.T) {
	for _, text := range []string{"id\n", "[]", `{"data":[]}`} {
		values, _, err := read(strings.NewReader(text), "id")
		require.NoError(t, err, text)
		assert.Empty(t, values, text)
	}
}

func TestAnExportThatMayNotBeWholeSaysWhy(t *testing.T) {
	const page = `{"data":[{"id":1,"total":99,"next":"x"}]`
	for text, want := range map[string]string{
		page + `,"total":1,"next":null,"errors":[],"ok":true,"total_pages":1}`: "",
		page + `,"total":2,"next_cursor":"a"}` + page + `,"total":2}`:          "",
		page + `,"nextCursor":"a"}`:                                            `"nextCursor" on line 1 points to another page`,
		page + `,"_links":{"next":{"href":"/2"}}}`:                             "another page",
		page + `,"@odata.nextLink":"/2"}`:                                      "another page",
		page + `,"meta":{"total_count":"2"}}`:                                  "count of its records, 1",
		page + `,"total_pages":2}`:                                             "count of its pages, 1",
		page + `,"errors":["timeout"]}` + page + `}`:                           "a failure",
		page + `,"success":false}`:                                             "a failure",
		page + "}\n" + `{"message":"slow down"}`:                               "line 2 is not a page",
	} {
		summary, err := rowfile.Read(strings.NewReader(text), rowfile.Columns{Keys: []string{"id"}}, func(rowfile.Row) error { return nil })
		require.NoError(t, err, text)
		assert.Contains(t, summary.Partial, want, text)
		assert.Equal(t, want == "", summary.Partial == "", text)
	}
}

func TestWhatIsAmbiguousIsRefusedWithItsCause(t *testing.T) {
	long := strings.Repeat("x", rowfile.MaxRowBytes)
	for _, tt := range [][2]string{
		{" \n", "the file is empty"},
		{"PK\x03\x04\x14\x00", ".xlsx"},
		{"<!DOCTYPE html>", "a web page"},
		{"a;b\n1;2\n", `there is no column "id"; it has ["a" "b"]`},
		{"id,ID\n1,1\n2,3\n", `line 3: columns 1 and 2 both match "id"`},
		{"a,id\nx, y,1\n", "line 2: the row has 3 cells and the header 2"},
		{"id,a,b\n1,2,3\n4,5", "line 3: the last row has 2 of 3 cells"},
		{"id,a\n1,\"x\n2,y\n", "line 2: a quote is never closed"},
		{"id,a\n1,\"x\n2,\"y\"\n", "line 2: a quote is left open"},
		{"id\n1\n" + long + "\n", "line 3: the row is longer"},
		{"id\n1\n\x00\x00", "line 3: a zero byte"},
		{"\xFF\xFEi\x00d\x00\n\x001", "cut off in the middle of a character"},
		{"[{\"id\":1},\n{\"id\":", "line 2: the JSON ends too soon"},
		{"{\"id\":1}\n{\"id\":\"2", "line 2: the JSON ends too soon"},
		{`[{"id":1}`, "line 1: the JSON ends too soon"},
		{"[{\"id\":1},\n{\"id\":NaN}]", "line 2: invalid JSON"},
		{`[{"id":1},7]`, "7 is not an object"},
		{`[{"id":1,"ID":2}]`, `"id" has two values`},
		{`[{"id":{"n":1}}]`, `"id" is an object`},
		{`[{"id":"` + long + `"}]`, "the record is longer"},
		{`[{"ref":1,"meta":{"n":2}}]`, `it has ["ref" "meta.n"]`},
		{`{"ref":1,"tags":[]} {"ref":2,"tags":[]}`, `there is no column "id"`},
		{`{"paid":[{"id":1}],"refunded":[{"id":1}]}`, `both ".paid" and ".refunded"`},
		{`{"data":[{"id":1}],"has_more":true}`, "more pages"},
	} {
		_, _, err := read(strings.NewReader(tt[0]), "id")
		assert.ErrorContains(t, err, tt[1], "%.60q", tt[0])
	}
}

func TestAFailedReadIsNotTheEndOfTheFile(t *testing.T) {
	broken := errors.New("the disk is gone")
	for _, text := range []string{"id\n" + strings.Repeat("1234567\n", 300_000), strings.Repeat("{\"id\":1}\n", 300_000), "id\n1\n"} {
		_, _, err := read(io.MultiReader(strings.NewReader(text), iotest.ErrReader(broken)), "id")
		assert.ErrorContains(t, err, broken.Error())
	}
}

func FuzzReadGivesValidText(f *testing.F) {
	for _, seed := range []string{"t\nx;id\n\"a\"\"\";=\"1\"\nTotal;\n", `{"d":{"e":[{"id":[1]}]},"has_more":false}`, "// c\n{\"id\":\"\xe9\"}"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		values, _, _ := read(strings.NewReader(text), "id")
		for _, value := range values {
			require.Equal(t, strings.ToValidUTF8(rowfile.Trim(value), ""), value)
		}
	})
}
