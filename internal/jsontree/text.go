package jsontree

import (
	"cmp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// unquote decodes a string that the parser has accepted.
func unquote(raw string) string {
	s := raw[1 : len(raw)-1]
	i := strings.IndexByte(s, '\\')
	if i < 0 {
		return s
	}
	var out strings.Builder
	out.Grow(len(s))
	for ; i >= 0; i = strings.IndexByte(s, '\\') {
		r, n := unescape(s[i:])
		out.WriteString(s[:i])
		out.WriteRune(r)
		s = s[i+n:]
	}
	out.WriteString(s)
	return out.String()
}

// unescape reads the escape that s starts with, and returns its length, or 0 if
// it is invalid. The grammar allows a lone surrogate, and JavaScript writes one
// when it cuts a string short; as in encoding/json, it reads as U+FFFD.
func unescape(s string) (rune, int) {
	if len(s) >= 2 {
		if i := strings.IndexByte(`"\/bfnrt`, s[1]); i >= 0 {
			return rune("\"\\/\b\f\n\r\t"[i]), 2
		}
	}
	r, ok := codeUnit(s)
	switch {
	case !ok:
		return 0, 0
	case !utf16.IsSurrogate(r):
		return r, 6
	}
	low, _ := codeUnit(s[6:])
	if r = utf16.DecodeRune(r, low); r == utf8.RuneError {
		return r, 6
	}
	return r, 12
}

func codeUnit(s string) (rune, bool) {
	if len(s) < 6 || s[:2] != `\u` {
		return 0, false
	}
	n, err := strconv.ParseUint(s[2:6], 16, 16)
	return rune(n), err == nil
}

// fold gives one spelling to all the names that [strings.EqualFold] takes for
// the same, which are those that encoding/json gives to one field.
func fold(name string) string { return strings.Map(foldRune, name) }

func foldRune(r rune) rune {
	if r < utf8.RuneSelf {
		return unicode.ToUpper(r)
	}
	lowest := r
	for other := unicode.SimpleFold(r); other != r; other = unicode.SimpleFold(other) {
		lowest = min(lowest, other)
	}
	return lowest
}

// compareText compares the accepted strings that a and b start with. It stops at
// the first difference, so one long name is not read many times.
func compareText(a, b string, normal func(rune) rune) int {
	for a, b = a[1:], b[1:]; ; {
		x, m := nextRune(a, normal)
		y, n := nextRune(b, normal)
		if x != y || m == 0 {
			return cmp.Compare(x, y)
		}
		a, b = a[m:], b[n:]
	}
}

// nextRune returns -1 and 0 at a string's closing quote.
func nextRune(s string, normal func(rune) rune) (r rune, size int) {
	switch s[0] {
	case '"':
		return -1, 0
	case '\\':
		r, size = unescape(s)
	default:
		r, size = utf8.DecodeRuneInString(s)
	}
	return normal(r), size
}
