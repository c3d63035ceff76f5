package backend

import (
	"regexp"
	"strconv"
	"strings"
)

const (
	hidden     = "(hidden)"
	secretName = `(?i:password|passwd|pwd|secret|token|key)=`
)

// In each of these, the first group leads up to a secret. In an input the second is
// the secret, which may have any character; in a message it ends at a space.
var (
	secretsInInput = []*regexp.Regexp{
		regexp.MustCompile(`(?s)(\w*:/+[^:/]*:)(.+)@`),
		regexp.MustCompile(`(` + secretName + `)([^&]+)`),
	}
	keyInInput         = regexp.MustCompile(`[[:xdigit:]]{64}|[\w+/-]{43}=`) // a sealing key, given in the wrong place
	userInMessage      = regexp.MustCompile(`(:/*)\S+@`)
	parameterInMessage = regexp.MustCompile(`(` + secretName + `)[^&\s"` + "`]+")
)

// Scrub hides the passwords in a message: those of the inputs, such as arguments,
// even if quoted or cut short, and whatever else looks like one in a URL.
func Scrub(message string, inputs []string) string {
	for _, input := range inputs {
		for _, key := range keyInInput.FindAllString(input, -1) {
			message = strings.ReplaceAll(message, key, hidden)
		}
		for _, pattern := range secretsInInput {
			for _, m := range pattern.FindAllStringSubmatch(input, -1) {
				lead, secret := m[1], m[2]
				message = strings.NewReplacer(lead+secret, lead+hidden, quoted(lead+secret), lead+hidden).Replace(message)
				message = hideStart(message, lead, secret)
			}
		}
	}
	message = userInMessage.ReplaceAllString(message, "${1}"+hidden+"@")
	return parameterInMessage.ReplaceAllString(message, "${1}"+hidden)
}

func quoted(s string) string {
	q := strconv.Quote(s)
	return q[1 : len(q)-1]
}

// hideStart hides as much of a secret, plain or quoted, as follows each occurrence of lead.
func hideStart(message, lead, secret string) string {
	parts := strings.Split(message, lead)
	for i, part := range parts[1:] {
		n := max(commonPrefix(part, secret), commonPrefix(part, quoted(secret)))
		if n > 0 && !strings.HasPrefix(part, hidden) {
			parts[i+1] = hidden + part[n:]
		}
	}
	return strings.Join(parts, lead)
}

func commonPrefix(a, b string) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}
