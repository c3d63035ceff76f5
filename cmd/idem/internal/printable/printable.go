// Package printable makes callers' text safe to show on a terminal.
package printable

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// String escapes whatever a terminal would act on or hide: control characters,
// changes of direction, and bytes that are not UTF-8.
func String(s string) string {
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		switch {
		case r == utf8.RuneError && size == 1:
			fmt.Fprintf(&b, `\x%02x`, s[0])
		case strconv.IsPrint(r):
			b.WriteString(s[:size])
		default:
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
		s = s[size:]
	}
	return b.String()
}

// Wait rounds up, so that no wait reads as 0s.
func Wait(d time.Duration) string { return (d + time.Second - 1).Truncate(time.Second).String() }
