package rowfile

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/xuri/excelize/v2"
)

// SpreadsheetDigits is how many digits of a number a spreadsheet keeps.
const SpreadsheetDigits = 15

// formatLiterals are the parts of a number format whose letters are not codes.
var formatLiterals = regexp.MustCompile(`"[^"]*"|\[[^\]]*\]|[\\_*].`)

// simplifyFormats makes every date show in one form, keeps the formats that only
// pad with zeros, and drops the rest, which round and decorate.
func simplifyFormats(book *excelize.File) error {
	if book.Styles == nil || book.Styles.CellXfs == nil {
		return nil
	}
	codes := map[int]string{}
	if book.Styles.NumFmts != nil {
		for _, format := range book.Styles.NumFmts.NumFmt {
			codes[format.NumFmtID] = format.FormatCode
		}
	}
	own := len(book.Styles.CellXfs.Xf)
	dateStyle, err := book.NewStyle(&excelize.Style{CustomNumFmt: new("yyyy-mm-dd hh:mm:ss")})
	if err != nil {
		return err
	}
	styles := book.Styles.CellXfs.Xf
	dateFormat := styles[dateStyle].NumFmtID
	for i := range own {
		switch id := styles[i].NumFmtID; {
		case id == nil:
		case isDateFormat(*id, codes[*id]):
			styles[i].NumFmtID = dateFormat
		case codes[*id] == "" || strings.Trim(codes[*id], "0") != "":
			styles[i].NumFmtID = nil
		}
	}
	return nil
}

// isDateFormat goes by the format's code, or by its id if it is built in and has none.
func isDateFormat(id int, code string) bool {
	if code != "" {
		return strings.ContainsAny(formatLiterals.ReplaceAllString(code, ""), "yYdD")
	}
	return 14 <= id && id <= 17 || id == 22 || 27 <= id && id <= 31 || id == 36 || 50 <= id && id <= 58
}

// cellText returns a cell's value, given what is stored and what shows after
// [simplifyFormats]. The two are alike for text.
func cellText(stored, shown string) string {
	if stored == shown {
		return stored
	}
	if _, err := time.Parse(time.DateTime, shown); err == nil {
		return strings.TrimSuffix(strings.Replace(shown, " ", "T", 1), "T00:00:00")
	}
	number, err := strconv.ParseFloat(stored, 64)
	switch {
	case shown == "TRUE" || shown == "FALSE":
		return strings.ToLower(shown)
	case err != nil || math.Abs(number) >= math.Pow10(SpreadsheetDigits):
		return stored // a long id keeps every digit that the file has
	case strings.TrimLeft(shown, "0") == stored:
		return shown
	}
	// 19.99 may be stored as 19.989999999999998.
	number, _ = strconv.ParseFloat(strconv.FormatFloat(number, 'e', SpreadsheetDigits-1, 64), 64)
	return strconv.FormatFloat(number, 'f', -1, 64)
}
