// Package keyheader reads and writes the value of an Idempotency-Key header.
//
// A key is 1 to 255 printable ASCII characters. It is sent either as an
// RFC 9651 string ("abc") or bare (abc); both spell the same key.
package keyheader

import (
	"errors"
	"regexp"
	"strings"
	"sync"
)

const (
	maxKey  = 255
	maxLine = 4096
)

// These texts go to the caller, so none repeats what the caller sent.
var (
	errEmpty       = errors.New("the key is empty")
	errTooLong     = errors.New("the key is longer than 255 characters")
	errLineTooLong = errors.New("the header is longer than 4096 bytes, and a key has at most 255 characters")
	errCharacter   = errors.New("the key has a character that is not printable ASCII")
	errUnclosed    = errors.New("the key has an opening quote but no closing one")
	errStrayQuote  = errors.New("the key has a quote but does not start with one")
	errEscape      = errors.New("a backslash in a quoted key must be followed by a quote or a backslash")
	errTrailing    = errors.New("the key's closing quote is followed by text that is not a parameter")
	errTwoKeys     = errors.New("the request has two different keys; a key that contains a comma must be quoted")
)

// parameters matches the parameters that RFC 9651, section 3.1.2, allows after
// an item. None has a meaning here, and receivers are to ignore unknown ones.
var parameters = sync.OnceValue(func() *regexp.Regexp {
	item := strings.Join([]string{
		`-?\d{1,12}\.\d{1,3}`,             // decimal
		`@?-?\d{1,15}`,                    // integer or date
		`"(?:[ !#-\[\]-~]|\\["\\])*"`,     // string
		`%"(?:[ !#$&-~]|%[0-9a-f]{2})*"`,  // display string
		"[A-Za-z*][\\w!#$%&'*+.^`|~:/-]*", // token
		`:[A-Za-z0-9+/=]*:`,               // byte sequence
		`\?[01]`,                          // boolean
	}, "|")
	return regexp.MustCompile(`^(?:; *[a-z*][a-z0-9_.*-]*(?:=(?:` + item + `))?)*`)
})

// Parse returns the key in a header's values. The key may be given more than
// once, if it is the same each time.
//
// A comma outside quotes separates values, because a proxy may join two header
// lines with one. Were "k, k" a key of its own, a retry that took another way
// to the server would run again.
func Parse(values []string) (key string, err error) {
	if len(values) == 1 && isPlain(values[0]) {
		return values[0], nil
	}
	for _, line := range values {
		if len(line) > maxLine {
			return "", errLineTooLong
		}
		for more := true; more; {
			var next string
			if next, line, err = cutKey(line); err != nil {
				return "", err
			}
			if err = Valid(next); err != nil {
				return "", err
			}
			if key != "" && next != key {
				return "", errTwoKeys
			}
			key = next
			line, more = strings.CutPrefix(line, ",")
		}
	}
	if key == "" {
		return "", errEmpty
	}
	return key, nil
}

// isPlain reports, in one pass, whether s is a key as it stands, as nearly all are.
func isPlain(s string) bool {
	for i := range len(s) {
		if c := s[i]; c <= ',' || c > '~' {
			return false
		}
	}
	return s != "" && len(s) <= maxKey
}

// cutKey reads the first key of s. The rest is empty or starts with a comma.
func cutKey(s string) (key, rest string, err error) {
	s = trimSpace(s)
	if !strings.HasPrefix(s, `"`) {
		key = s
		if i := strings.IndexByte(s, ','); i >= 0 {
			key, rest = trimSpace(s[:i]), s[i:]
		}
		if strings.Contains(key, `"`) {
			return "", "", errStrayQuote
		}
		return key, rest, nil
	}
	if key, rest, err = unquote(s[1:]); err != nil {
		return "", "", err
	}
	if strings.HasPrefix(rest, ";") {
		rest = rest[len(parameters().FindString(rest)):]
	}
	if rest = trimSpace(rest); rest != "" && rest[0] != ',' {
		return "", "", errTrailing
	}
	return key, rest, nil
}

// unquote reads a string whose opening quote is already gone.
func unquote(s string) (key, rest string, err error) {
	var unescaped []byte
	from := 0
	for i := 0; i < len(s); i++ {
		switch s[i] {
		case '"':
			if from == 0 {
				return s[:i], s[i+1:], nil
			}
			return string(unescaped) + s[from:i], s[i+1:], nil
		case '\\':
			unescaped = append(unescaped, s[from:i]...)
			i++
			from = i
			if i < len(s) && s[i] != '"' && s[i] != '\\' {
				return "", "", errEscape
			}
		}
	}
	return "", "", errUnclosed
}

// trimSpace removes only what HTTP counts as white space.
func trimSpace(s string) string {
	for s != "" && (s[0] == ' ' || s[0] == '\t') {
		s = s[1:]
	}
	for s != "" && (s[len(s)-1] == ' ' || s[len(s)-1] == '\t') {
		s = s[:len(s)-1]
	}
	return s
}

// Valid reports why key cannot be a key, or nil if it can.
func Valid(key string) error {
	if key == "" {
		return errEmpty
	}
	for i := range len(key) {
		if key[i] < ' ' || key[i] > '~' {
			return errCharacter
		}
	}
	if len(key) > maxKey {
		return errTooLong
	}
	return nil
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`)

// Format returns a header value that [Parse] reads as key, which must be
// [Valid]. It is bare where possible, since not every server removes quotes.
func Format(key string) string {
	if trimSpace(key) == key && !strings.ContainsAny(key, `",`) {
		return key
	}
	return `"` + escaper.Replace(key) + `"`
}
