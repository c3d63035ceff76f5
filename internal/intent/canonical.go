package intent

import (
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// A value is a field's, as the key and as people see it. The zero value stands
// for a field that is not there.
type value struct{ canonical, text string }

func textValue(s string) value { return value{string(appendLoose(nil, s)), s} }

// A comparison says which differences between values the key overlooks.
type comparison bool

const strictly, loosely comparison = false, true

func appendText(b []byte, s string) []byte {
	return append(append(strconv.AppendInt(b, int64(len(s)), 10), ':'), s...)
}

func appendJSON(b []byte, v jsontree.Value, how comparison) []byte {
	switch v.Kind() {
	case jsontree.Number:
		return appendNumber(b, v.Raw())
	case jsontree.String:
		if how == loosely {
			return appendLoose(b, v.Text())
		}
		return appendText(append(b, 's'), v.Text())
	case jsontree.Array:
		b = append(b, '[')
		for item := range v.Items() {
			b = appendJSON(b, item, how)
		}
		return append(b, ']')
	case jsontree.Object:
		return appendObject(b, v, how)
	default:
		return append(b, v.Raw()[0]) // t, f or n
	}
}

func appendObject(b []byte, v jsontree.Value, how comparison) []byte {
	type member struct {
		name  string
		place int
		value jsontree.Value
	}
	var members []member
	for name, value := range v.Members() {
		if how == loosely {
			name = lowerASCII(name)
		}
		members = append(members, member{name, len(members), value})
	}
	slices.SortFunc(members, func(a, b member) int {
		if order := strings.Compare(a.name, b.name); order != 0 {
			return order
		}
		return a.place - b.place
	})
	b = append(b, '{')
	for _, m := range members {
		b = appendJSON(appendText(b, m.name), m.value, how)
	}
	return append(b, '}')
}

// lowerASCII leaves other scripts alone, whose tables differ between languages
// and between releases.
func lowerASCII(s string) string {
	return strings.Map(func(c rune) rune {
		if 'A' <= c && c <= 'Z' {
			return c + 'a' - 'A'
		}
		return c
	}, s)
}

// appendLoose writes a string as the number or truth value that it spells, if it
// does: a form has only strings, and a model quotes a number one time and not the next.
func appendLoose(b []byte, s string) []byte {
	switch {
	case s == "true" || s == "false":
		return append(b, s[0])
	case jsontree.IsNumber(s):
		return appendNumber(b, s)
	}
	return appendText(append(b, 's'), s)
}

// maxPower bounds a power of ten, so that no language needs big integers for it.
// Numbers beyond it may share a key, and the fingerprint tells them apart.
const maxPower = 1_000_000_000_000_000

// appendNumber writes a JSON number as its digits, without zeros at either end,
// and a power of ten.
func appendNumber(b []byte, number string) []byte {
	var power int64
	if i := strings.IndexAny(number, "eE"); i >= 0 {
		// Out of range, ParseInt returns the nearest int64.
		power, _ = strconv.ParseInt(number[i+1:], 10, 64)
		number, power = number[:i], min(max(power, -2*maxPower), 2*maxPower)
	}
	number, negative := strings.CutPrefix(number, "-")
	whole, fraction, _ := strings.Cut(number, ".")
	padded := strings.TrimLeft(whole+fraction, "0")
	digits := strings.TrimRight(padded, "0")
	if digits == "" {
		return append(b, "d0e0;"...)
	}
	power += int64(len(padded) - len(digits) - len(fraction))
	if b = append(b, 'd'); negative {
		b = append(b, '-')
	}
	b = append(append(b, digits...), 'e')
	return append(strconv.AppendInt(b, min(max(power, -maxPower), maxPower), 10), ';')
}
