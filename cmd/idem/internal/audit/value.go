package audit

import (
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"

	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/rowfile"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// separator is not valid UTF-8, so it is in no value.
const separator = "\xff"

var grouped = regexp.MustCompile(`^-?\d[\d.,'’ \x{a0}\x{202f}]*$`)

// key returns the subject that values stand for, or false if one is empty.
func (a *audit) key(values []string) (key string, whole bool) {
	for i, value := range values {
		if value = canonical(value); value == "" {
			return "", false
		}
		if a.Loose {
			value = loosen(value)
		}
		if i > 0 {
			key += separator
		}
		key += value
	}
	return key, true
}

// canonical removes what never tells two values apart: padding, what the journal
// cuts off, the way in which accents are composed and, as in an intent, an exact
// exponent and the zeros that end a fraction.
func canonical(value string) string {
	value = norm.NFC.String(rowfile.Trim(history.Clip(value)))
	if mayHaveExponent(value) && strings.ContainsAny(value, ".,+-") { // 12E3 may well be an id
		value = withoutExponent(value)
	}
	if strings.HasSuffix(value, "0") && strings.Contains(value, ".") && !strings.ContainsAny(value, "eE") && jsontree.IsNumber(value) {
		return strings.TrimSuffix(strings.TrimRight(value, "0"), ".")
	}
	return value
}

func isDigit(c byte) bool { return c-'0' <= 9 }

// unmarked removes the apostrophe or backtick that makes a spreadsheet keep a value as text.
func unmarked(value string) string {
	if bare := strings.Trim(strings.TrimPrefix(value, "'"), "`"); bare != value {
		return canonical(bare)
	}
	return value
}

// loosen is [unmarked], less letter case and width, a final full stop, and each
// number's leading zeros.
func loosen(value string) string {
	value = strings.ToLower(norm.NFKC.String(strings.TrimSuffix(unmarked(value), ".")))
	out := make([]byte, 0, len(value))
	for i := range len(value) {
		inNumber := len(out) > 0 && (isDigit(out[len(out)-1]) || out[len(out)-1] == '.' || out[len(out)-1] == ',')
		if value[i] != '0' || inNumber || i+1 == len(value) || !isDigit(value[i+1]) {
			out = append(out, value[i])
		}
	}
	return string(out)
}

// spreadsheetForm is [loosen], less the digits that a spreadsheet would turn into zeros.
func spreadsheetForm(value string) string {
	if value = loosen(value); len(value) > rowfile.SpreadsheetDigits && strings.Trim(value, "0123456789") == "" {
		return value[:rowfile.SpreadsheetDigits] + strings.Repeat("0", len(value)-rowfile.SpreadsheetDigits)
	}
	return value
}

// numberReader returns a function that reads a number with this decimal mark, less any
// currency, exponent or marks between its thousands.
func numberReader(mark rune) func(string) string {
	return func(value string) string {
		if value = withoutExponent(withoutCurrency(unmarked(value))); grouped.MatchString(value) {
			value = canonical(strings.Map(func(c rune) rune {
				if c == mark {
					return '.'
				} else if c == '-' || '0' <= c && c <= '9' {
					return c
				}
				return -1
			}, value))
		}
		return loosen(value)
	}
}

// amount is [loosen], less any currency.
func amount(value string) string { return loosen(canonical(withoutCurrency(value))) }

func mapValues(key string, f func(string) string) string {
	if !strings.Contains(key, separator) {
		return f(key)
	}
	values := strings.Split(key, separator)
	for i, value := range values {
		values[i] = f(value)
	}
	return strings.Join(values, separator)
}

// looselyEqual reports whether Loose would make the values of two subjects the same.
func looselyEqual(a, b *subject) bool { return mapValues(a.key, loosen) == mapValues(b.key, loosen) }

// findNearMatches pairs the effects that have no run with the runs whose values
// they resemble. Whether they are the same is for a person to say.
func (a *audit) findNearMatches() {
	unmatched := map[string][]*subject{}
	for _, s := range a.subjects {
		if len(s.runs) > 0 {
			continue
		}
		forms := []string{mapValues(s.key, loosen), mapValues(s.key, numberReader('.')), mapValues(s.key, numberReader(','))}
		slices.Sort(forms)
		for _, form := range slices.Compact(forms) {
			unmatched[form] = append(unmatched[form], s)
		}
	}
	if len(unmatched) == 0 {
		return
	}
	for _, s := range a.subjects {
		if len(s.runs) == 0 {
			continue
		}
		for _, form := range [...]string{mapValues(s.key, loosen), mapValues(s.key, spreadsheetForm), mapValues(s.key, amount)} {
			for _, effect := range unmatched[form] {
				if s.near = true; !effect.near {
					effect.near = true
					a.report.NearMatches = append(a.report.NearMatches, NearMatch{effect.item(), s.values(), looselyEqual(effect, s)})
				}
			}
			if n := len(unmatched[form]); n > 1 {
				unmatched[form] = unmatched[form][:1] // all are reported, and one is enough to mark other subjects
			}
		}
	}
}
