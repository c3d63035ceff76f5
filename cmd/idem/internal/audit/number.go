package audit

import (
	"regexp"
	"strconv"
	"strings"

	"golang.org/x/text/currency"

	"github.com/idempotency/idempotency/cmd/idem/internal/rowfile"
)

// plainDigits is how many digits a spreadsheet shows before it turns to an exponent.
const plainDigits = 11

const currencyMark = `(?:[A-Z]{0,3}\p{Sc}|([A-Z]{3})|kr\.?|zł|Kč|Ft|Rs\.?|Rp|元|円)`

var (
	scientific = regexp.MustCompile(`^(-?)(\d+)(?:([.,])(\d+))?[eE]([+-]?\d{1,3})$`)
	rounded    = regexp.MustCompile(`^-?\d([.,]\d+)?[eE]\+\d+$|^-?\d\.\d+[eE]\d\d$`)
	priced     = regexp.MustCompile(`^([+-]?)(?:` + currencyMark + `\p{Zs}?)?(-?\d(?:[\d.,'’\p{Zs}]*\d)?)(?:\p{Zs}?` + currencyMark + `)?$`)
)

func mayHaveExponent(value string) bool {
	return len(value) > 2 && (isDigit(value[0]) || value[0] == '-') && strings.ContainsAny(value, "eE")
}

// withoutExponent writes 1.2505E+03 as 1250.5. It leaves alone any other text, and
// a number so long that a spreadsheet may have dropped its last digits.
func withoutExponent(value string) string {
	m := scientific.FindStringSubmatch(value)
	if m == nil {
		return value
	}
	sign, digits, mark := m[1], m[2]+m[4], m[3]
	exponent, _ := strconv.Atoi(m[5]) // it has at most three digits
	point := len(m[2]) + exponent
	if point > rowfile.SpreadsheetDigits || point > max(plainDigits, len(digits)) || point < -2*rowfile.SpreadsheetDigits {
		return value
	}
	if point < 1 {
		digits, point = strings.Repeat("0", 1-point)+digits, 1
	}
	digits += strings.Repeat("0", max(point-len(digits), 0))
	whole := strings.TrimLeft(digits[:point-1], "0") + digits[point-1:point]
	fraction := strings.TrimRight(digits[point:], "0")
	if fraction == "" {
		return sign + whole
	}
	if mark == "" {
		mark = "."
	}
	return sign + whole + mark + fraction
}

// isRounded reports whether a value is a number whose last digits may be lost.
func isRounded(value string) bool {
	return mayHaveExponent(value) && rounded.MatchString(value) && withoutExponent(value) == value
}

// withoutCurrency removes a currency's sign or code from either end of an amount.
func withoutCurrency(value string) string {
	m := priced.FindStringSubmatch(value)
	if m == nil {
		return value
	}
	for _, code := range [...]string{m[2], m[4]} {
		if code == "" {
			continue
		}
		if _, err := currency.ParseISO(code); err != nil {
			return value
		}
	}
	return strings.TrimPrefix(m[1], "+") + m[3]
}
