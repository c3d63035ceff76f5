package command

import "strings"

// hasPipeline reports whether a line for the shell has a pipe outside of quotes, or in a
// command that it substitutes.
//
// No shell can give a check's pipeline a status to trust. Without pipefail, "curl | head"
// is found when curl fails. With it, "curl | grep x || exit 3" is absent when curl fails.
func hasPipeline(line string) bool {
	closers := []byte{0} // of what is open, the innermost last
	skipTo := func(from int, end string) int {
		skipped, _, _ := strings.Cut(line[from+1:], end)
		return from + 1 + len(skipped)
	}
	for i := 0; i < len(line); i++ {
		closer := closers[len(closers)-1]
		quoted := closer == '"'
		switch c := line[i]; {
		case c == '\\':
			i++
		case c == closer && len(closers) > 1:
			closers = closers[:len(closers)-1]
		case c == '"' || c == '`':
			closers = append(closers, c)
		case c == '(' && (!quoted || line[i-1] == '$'):
			closers = append(closers, ')')
		case quoted:
		case c == '\'':
			i = skipTo(i, "'")
		case c == '#' && (i == 0 || strings.ContainsRune(" \t\n;", rune(line[i-1]))):
			i = skipTo(i, "\n")
		case strings.HasPrefix(line[i:], "||"):
			i++
		case c == '|':
			return true
		}
	}
	return false
}
