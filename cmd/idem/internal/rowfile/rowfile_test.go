package rowfile_test

import (
	"encoding/csv"
	"errors"
	"io"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"

	"github.com/idempotency/idempotency/cmd/idem/internal/rowfile"
)

const (
	cleanCSV = "Payee,Invoice No,Amount\nAcme,007,1\n\"Bolt, Inc\",Müller-€,2\nCog,90071992547409931,3\n"
	records  = `{"invoice_no":"007"},{"invoice_no":"Müller-€"},{"invoice_no":90071992547409931}`
)

func read(src io.Reader, column string) (values []string, lines []int, err error) {
	_, err = rowfile.Read(src, rowfile.Columns{Keys: []string{column}}, func(row rowfile.Row) error {
		if row.Footer == "" {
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
	padding := strings.Repeat(`"n":0,`, rowfile.MaxRowBytes/4)
	for name, text := range map[string]string{
		"clean":                   cleanCSV,
		"BOM":                     "\uFEFF" + cleanCSV,
		"UTF-16LE":                encode(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM), cleanCSV),
		"UTF-16BE":                encode(unicode.UTF16(unicode.BigEndian, unicode.UseBOM), cleanCSV),
		"semicolons":              edit(",", ";"),
		"tabs":                    edit(",", "\t"),
		"CR":                      edit("\n", "\r"),
		"CRLF":                    edit("\n", "\r\n"),
		"no last line break":      strings.TrimSpace(cleanCSV),
		"titles":                  "\"Payments; January\nInvoice No,,\n\n" + cleanCSV,
		"title in brackets":       "[Report]\n" + cleanCSV,
		"blank rows":              edit("\n", "\n\n , ,\n"),
		"repeated header":         edit("Cog", "\uFEFFPayee,Invoice No,Amount\nCog"),
		"header in another order": edit("Cog,90071992547409931", "Invoice No,Payee,Amount\n90071992547409931,Cog"),
		"totals":                  cleanCSV + "Total,,6\nMade by the dashboard\n",
		"a payee named Total":     edit("Cog", "Total"),
		"a payee like a comment":  edit("Cog", "# 1 Supplies"),
		"data like the header":    edit("Acme", "Invoice No"),
		"padding":                 edit(",0", " ,\u00a00", `"Bolt, Inc"`, ` "Bolt, Inc"`),
		"letter case":             edit("Invoice No", "INVOICE_NO"),
		"formula":                 edit("007,1", `="007",1`),
		"quoted formula":          edit("007,1", `"=""007""",1`),
		"line break in a cell":    edit("Bolt, ", "Bolt \"\"B\"\"\n"),
		"fence":                   "```csv\n" + cleanCSV + "```",
		"array":                   "[" + records + "]",
		"JSON Lines":              strings.ReplaceAll(records, ",", "\r\n\r\n"),
		"wrapped":                 `{"links":[{"rel":"self"}],"tags":[1,"]"],"result":{"data":[` + records + `]},"has_more":false}`,
		"wrapper with the column": `{"invoice_no":"all","data":[` + records + `]}`,
		"large wrapper":           `{` + padding + `"data":[` + records + `]}`,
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

func TestOnlyASumWithTheShapeOfATotalIsOne(t *testing.T) {
	const two, dated = "id,amount\nA-1,5\nA-2,5.50\n", "day,id,amount\n1/5,A-1,5\n1/6,A-2,5.50\n"
	for text, effects := range map[string]int{
		two + "Total,10.50\n": 2, two + "合计,$10.5\n": 2, dated + "Total,,10.50": 2, dated + ",,10.50\n": 2,
		two + "Part,10.50\nA-3,1\nA-4,2\nPart,3\nAll,13.50\n":  4,
		"id;amount\nA-1;1.000,50\nA-2;-0,25\nSumme;1.000,25\n": 2,
		two + "Total,11\n": 3, two + "SUM 9,10.50\n": 3, two + "SUM 9\n": 3, dated + "1/7,,10.50\n": 3,
		two + "X,10.50\nX,10.50\n": 3, "id,amount\nann,5\nbob,5\ncy,10\n": 3, "id,amount\n1,5\n2,5\n3,10\n": 3,
		"to,id,amount\nAcme,A-1,5\nBolt,A-2,5\nAcme,,10\n": 3, "to,id,amount\nAcme,A-1,5\nBolt,A-2,5\nCog,,10\n": 3,
		"n,id\n1,A\n2,B\n3,\n": 3,
	} {
		values, _, err := read(strings.NewReader(text), "id")
		require.NoError(t, err, text)
		assert.Len(t, values, effects, text)
	}
}

func TestWhatIsWrittenAsCSVIsReadBack(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(of ...string) string { return of[random.IntN(len(of))] }
	for range 300 {
		var file strings.Builder
		file.WriteString(pick("", "\uFEFF", "Report; \"May\n\n"))
		w := csv.NewWriter(&file)
		w.Comma, w.UseCRLF = rune(pick(",", ";", "\t", "|")[0]), random.IntN(2) == 0
		rows, want := [][]string{{"note", "id", "amount"}}, []string{}
		for range 1 + random.IntN(8) {
			id := pick("Total ", "SUM", "# ", "é\"", "a,;|\t", "a\n") + strconv.Itoa(random.IntN(4))
			rows = append(rows, []string{pick("", "Total", "\"", "x\n\"y\",z"), id, pick("1", "2", "3"), ""}[:3+random.IntN(2)])
			want = append(want, id)
		}
		require.NoError(t, w.WriteAll(rows))
		values, _, err := read(strings.NewReader(file.String()+pick("", "\nMade on 31 May")), "id")
		require.NoError(t, err, file.String())
		require.Equal(t, want, values, file.String())
	}
}

func TestWhatIsAmbiguousIsRefusedWithItsCause(t *testing.T) {
	long := strings.Repeat("x", rowfile.MaxRowBytes)
	for _, tt := range [][2]string{
		{" \n", "the file is empty"},
		{"PK\x03\x04\x14\x00", ".xlsx"},
		{"<!DOCTYPE html>", "no column"},
		{"a;b\n1;2\n", `there is no column "id"; it has ["a" "b"]`},
		{"id,ID\n1,1\n2,3\n", `line 3: columns 1 and 2 both match "id"`},
		{"a,b,id\n1,2,3\n4,5", "line 3: the last row has 2 of 3 cells"},
		{"id,a\n1,\"x\n2,y\n", "line 2: a quote is left open"},
		{"id,a\n1,\"x\n2,\"y\"\n", "line 2: a quote is left open"},
		{"id\n1\n" + long + long + long + "\n", "line 3: the row is longer"},
		{"id\n1\n\x00\x00", "line 3: a zero byte"},
		{"[{\"id\":1},\n{\"id\":", "line 2: the JSON ends too soon"},
		{"{\"id\":1}\n{\"id\":\"2", "line 2: the JSON ends too soon"},
		{`[{"id":1}`, "line 1: the JSON ends too soon"},
		{"[{\"id\":1},\n{\"id\":NaN}]", "line 2: invalid JSON"},
		{"// May\n[{\"id\":1}]", "line 1: JSON allows no comment"},
		{`[{"id":1},7]`, "7 is not an object"},
		{`[{"id":1,"ID":2}]`, `"id" has two values`},
		{`[{"id":{"n":1}}]`, `"id" is an object`},
		{`[{"id":"` + long + long + long + `"}]`, "the row is longer"},
		{`[{"ref":1,"meta":{"n":2}}]`, `it has ["ref" "meta.n"]`},
		{`{"ref":1,"tags":[]} {"ref":2,"tags":[]}`, `there is no column "id"`},
		{`{"paid":[{"id":1}],"refunded":[{"id":1}]}`, `both ".paid" and ".refunded"`},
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
