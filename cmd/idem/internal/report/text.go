package report

import (
	"regexp"
	"strconv"
	"strings"
)

func counted(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return strconv.Itoa(n) + " " + many
}

var plainName = regexp.MustCompile(`^[\w.-]+$`)

// quoted sets a caller's name apart from the sentence that it is in.
func quoted(name string) string {
	if plainName.MatchString(name) {
		return "`" + name + "`"
	}
	return strconv.Quote(name)
}

// listed returns "`a`, `b` and `c`".
func listed(names []string) string {
	var text strings.Builder
	for i, name := range names {
		switch {
		case i == 0:
		case i == len(names)-1:
			text.WriteString(" and ")
		default:
			text.WriteString(", ")
		}
		text.WriteString(quoted(name))
	}
	return text.String()
}
