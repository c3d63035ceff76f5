package intent

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"slices"
	"strings"
	"unicode/utf8"
)

// This file says which values a search of the journal takes for the same. SQL journals
// index what it returns, so that is a stored format.

// CutItem is the last item of a list whose end was cut off.
const CutItem = "…"

// SearchForm returns the same text for the spellings of one value: those that near repeats
// have in common, and those with quotes around them or a # in front, as people paste them.
func SearchForm(value string) string {
	text := strings.TrimSpace(value)
	if bare := strings.TrimLeft(strings.Trim(text, "\"'`“”‘’«» "), "# "); bare != "" {
		text = bare
	}
	if len(text) > inputChunk/4 { // it might not fit one chunk once it is in lower case
		text = text[:inputChunk/4]
	}
	in := input{b: make([]byte, 0, len(text)+8)}
	in.alikeText(text)
	return string(in.b)
}

// SearchForms returns, sorted, the forms by which a value is found: its own, or those of its items.
func SearchForms(value string) []string {
	forms := Items(value)
	for i, item := range forms {
		forms[i] = SearchForm(item)
	}
	slices.Sort(forms)
	return slices.Compact(forms)
}

// FieldForms returns the forms by which a journal entry is found. lists has more of some of its fields.
func FieldForms(fields, lists map[string]string) (forms []string) {
	for name, value := range fields {
		forms = append(forms, SearchForms(cmp.Or(lists[name], value))...)
	}
	return forms
}

// A Sieve rules out, at a fraction of the cost of decoding it, JSON that has no spelling of a value.
type Sieve struct {
	letters []byte // the letters and digits that every spelling has, in a row but for other characters
	cut     bool
	buf     []byte
}

// NewSieve returns the sieve of a value. It serves one goroutine.
func NewSieve(value string) *Sieve {
	form := SearchForm(value)
	s, text := &Sieve{cut: form == SearchForm(CutItem)}, form[1:]
	if form[0] == 'd' {
		text, _, _ = strings.Cut(text, "e")
	} else if strings.Contains(text, ":") {
		return s // a time may be in another zone
	}
	s.letters, _ = appendLetters(nil, []byte(text))
	return s
}

// RulesOut reports whether the members of a JSON object surely lack the value.
func (s *Sieve) RulesOut(members []byte) bool {
	var plain bool
	if s.buf, plain = appendLetters(s.buf[:0], members); s.cut {
		return plain && !bytes.ContainsAny(members, "[{")
	}
	return plain && !bytes.Contains(s.buf, s.letters)
}

// appendLetters keeps ASCII letters, in lower case, and digits. plain is false if text may spell more of them.
func appendLetters(to, text []byte) (_ []byte, plain bool) {
	plain = true
	for i, c := range text {
		switch {
		case c-'0' <= 9:
			to = append(to, c)
		case (c|' ')-'a' < 26:
			to = append(to, c|' ')
		case c >= utf8.RuneSelf, c == '\\' && !bytes.HasPrefix(text[i+1:], []byte(`"`)):
			plain = false
		}
	}
	return to, plain
}

// IsList reports whether a value starts as a JSON array or object does.
func IsList(value string) bool { return startsAsJSON(value) }

// Items returns the texts and numbers in a JSON array or object, at any depth, and for any
// other value that value. If the JSON breaks off, what is whole is followed by [CutItem].
func Items(value string) []string {
	if !IsList(value) {
		return []string{value}
	}
	var items []string
	var open []json.Delim
	decoder := json.NewDecoder(strings.NewReader(value))
	decoder.UseNumber()
	for isName := false; ; {
		token, err := decoder.Token()
		switch ended := err == io.EOF || err == io.ErrUnexpectedEOF; { //nolint:errorlint // the decoder wraps neither
		case ended && len(open) > 0:
			return append(items, CutItem)
		case err != nil && (!ended || len(items) == 0):
			return []string{value} // such as "[draft] A-7", or an empty list
		case err != nil:
			return items
		}
		switch token := token.(type) {
		case json.Delim:
			if token == '[' || token == '{' {
				open = append(open, token)
			} else {
				open = open[:len(open)-1]
			}
		case string:
			if isName {
				isName = false
				continue
			}
			items = append(items, token)
		case json.Number:
			if decoder.InputOffset() < int64(len(value)) { // else it may have lost digits
				items = append(items, token.String())
			}
		}
		isName = len(open) > 0 && open[len(open)-1] == '{'
	}
}
