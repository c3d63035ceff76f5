package intent

import (
	"regexp"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// This file writes values so that the spellings of one give the same bytes. It guesses, and
// may do so: two requests that it takes for alike cost a question or a refusal, never a replay.

// alikeJSON writes v less what is removed or says nothing.
func (in *input) alikeJSON(v jsontree.Value, removed *jsontree.Edits) {
	switch v.Kind() {
	case jsontree.Array:
		var first jsontree.Value
		items := 0
		for item := range v.Items() {
			if items++; items == 1 {
				first = item
				continue
			}
			if items == 2 {
				in.raw("[")
				in.alikeJSON(first, removed)
			}
			in.alikeJSON(item, removed)
		}
		if items == 1 {
			in.alikeJSON(first, removed)
		} else {
			in.raw("]")
		}
	case jsontree.Object:
		in.raw("{")
		v.Sorted(unicode.ToLower, func(name string, member jsontree.Value) {
			if !removed.Removed(member) && !saysNothing(member) {
				in.text("", strings.ToLower(name))
				in.alikeJSON(member, removed)
			}
		})
		in.raw("}")
	case jsontree.Number:
		in.number(v.Raw())
	case jsontree.String:
		in.alikeText(v.Text())
	default:
		in.alikeText(v.Raw())
	}
}

// saysNothing reports whether a member counts as absent.
func saysNothing(v jsontree.Value) bool {
	if v.Kind() != jsontree.String {
		return v.Kind() == jsontree.Null || v.Empty()
	}
	return isBlank(v.Text())
}

// unspacedScripts are written without spaces between words.
var unspacedScripts = []*unicode.RangeTable{unicode.Han, unicode.Hiragana, unicode.Katakana, unicode.Thai, unicode.Lao, unicode.Khmer, unicode.Myanmar}

// isProse reports whether text may have several words, and is no number such as "€ 1 200" and no time.
func isProse(text string) bool {
	text = withoutNumberSign(strings.TrimSpace(text))
	if !strings.ContainsFunc(text, func(c rune) bool {
		return unicode.IsSpace(c) || c > unicode.MaxLatin1 && unicode.In(c, unspacedScripts...)
	}) {
		return false
	}
	_, isNumber := asNumber(text)
	_, isTime := asTime(text)
	return !isNumber && !isTime
}

var zeroSeconds = regexp.MustCompile(`(\d:\d\d):00(?:\.0+)?([^\d.]|$)`)

// maxSpeltBytes bounds the text in which a number or a time is looked for.
const maxSpeltBytes = 64

func (in *input) alikeText(text string) {
	if text = withoutNumberSign(strings.TrimSpace(text)); len(text) <= maxSpeltBytes {
		if number, ok := asNumber(text); ok {
			in.number(number)
			return
		}
		if instant, ok := asTime(text); ok {
			text = instant
		}
		if strings.Contains(text, ":00") {
			text = zeroSeconds.ReplaceAllString(text, "$1$2")
		}
	}
	in.raw("s")
	afterSpace := false
	for _, c := range text {
		if unicode.IsSpace(c) {
			afterSpace = true
			continue
		}
		if afterSpace {
			in.b, afterSpace = append(in.b, ' '), false
		}
		if in.b = utf8.AppendRune(in.b, unicode.ToLower(c)); len(in.b) >= inputChunk {
			in.flush()
		}
	}
	in.raw("\xff") // which no UTF-8 has
}

// withoutNumberSign returns 881 for #881.
func withoutNumberSign(text string) string {
	for _, sign := range [...]string{"#", "№"} {
		if rest, ok := strings.CutPrefix(text, sign); ok && rest != "" && !strings.HasPrefix(rest, sign) && (rest[0] != ' ' || jsontree.IsNumber(rest[1:])) {
			return strings.TrimSpace(rest)
		}
	}
	return text
}

// asTime returns a date with a time in one spelling, which is in UTC if it names its zone.
func asTime(text string) (string, bool) {
	if len(text) > maxSpeltBytes || !strings.Contains(text, ":") {
		return "", false
	}
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	for _, layout := range [...]string{"2006-01-02T15:04:05", "2006-01-02T15:04"} {
		if instant, err := time.Parse(layout+"Z07:00", text); err == nil {
			return instant.UTC().Format(time.RFC3339Nano), true
		}
		if _, err := time.Parse(layout, text); err == nil {
			return text, true
		}
	}
	return "", false
}

// currencyCode has only the common ones, since other letters beside a number make an id, as in INV 7.
var currencyCode = regexp.MustCompile(`(?i)\b(?:USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|NZD|BRL|MXN|SEK|NOK|DKK|PLN)\b`)

var (
	// Each has a whole part, perhaps in groups, and a fraction. 1,234 is a thousand and 1.234 is not.
	decimalPoint = regexp.MustCompile(`^(-?(?:\d+|\d{1,3}(?:[,' ]\d{2,3})*[,' ]\d{3}))(?:\.(\d+))?$`)
	decimalComma = regexp.MustCompile(`^(-?(?:\d+|\d{1,3}(?:[.' ]\d{3})+))(?:,(\d+))?$`)
	notDigits    = strings.NewReplacer(",", "", ".", "", "'", "", " ", "")
)

// asNumber returns as JSON a number that may have a currency sign and grouping. One with a
// zero in front, as a postcode may have, is text.
func asNumber(text string) (string, bool) {
	if jsontree.IsNumber(text) {
		return text, true
	}
	if len(text) > maxSpeltBytes {
		return "", false
	}
	if strings.ContainsFunc(text, unicode.IsSpace) {
		text = currencyCode.ReplaceAllString(text, "")
	}
	if strings.ContainsFunc(text, unicode.IsLetter) {
		return "", false
	}
	text = strings.TrimSpace(strings.Map(func(c rune) rune {
		switch {
		case unicode.Is(unicode.Sc, c):
			return -1
		case unicode.IsSpace(c):
			return ' '
		}
		return c
	}, text))
	for _, form := range [...]*regexp.Regexp{decimalPoint, decimalComma} {
		if parts := form.FindStringSubmatch(text); parts != nil {
			number := notDigits.Replace(parts[1]) + "." + parts[2] + "0"
			return number, jsontree.IsNumber(number)
		}
	}
	return "", false
}
