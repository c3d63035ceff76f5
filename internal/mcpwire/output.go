package mcpwire

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// This file reads what a server sends. It is lenient, as a result is not to be
// lost over a stray byte, nor a call left waiting for one that has come.

// These say why an [Output] has no message.
var (
	ErrGarbled  = errors.New("the server's response is not JSON")
	ErrTooLarge = errors.New("the server's response is too large, or cannot be read")
)

// An Output is a line, an event or a body from the server.
type Output struct {
	Message jsontree.Value // missing if none could be read
	ID      string         // as JSON, if the output is a response and shows it
	Err     error          // why there is no message
	Amid    bool           // it stood among other text, so it may be a line of a log
}

var (
	messageStart = regexp.MustCompile(`\{\s*"(?:jsonrpc|id|result|error|method)"\s*:`)
	methodMember = regexp.MustCompile(`"method"\s*:`)
)

// ReadOutput finds the message in what a server has sent.
func ReadOutput(b *Buffer) Output {
	if b.Over {
		if b.LooksLikeRequest() {
			return Output{Err: ErrTooLarge}
		} else if b.IsWhole() {
			return Output{ID: b.ID(), Err: ErrTooLarge}
		}
		return Output{ID: b.ID(), Err: ErrGarbled}
	}
	data := bytes.TrimSpace(bytes.TrimPrefix(bytes.ToValidUTF8(b.Data, []byte("\uFFFD")), []byte("\uFEFF")))
	if v, err := jsontree.Parse(data); err == nil {
		return outputOf(v, false)
	}
	for rest := data; ; {
		at := messageStart.FindIndex(rest)
		if at == nil {
			break
		}
		object, n := mendObject(rest[at[0]:])
		rest = rest[at[0]+n:]
		// Among other text, a request is most likely the server's log of one of ours.
		if v, err := jsontree.Parse(object); err == nil && (n == len(data) || HasOutcome(v) && v.Get("jsonrpc").Kind() == jsontree.String) {
			return outputOf(v, n < len(data))
		}
	}
	switch {
	case b.LooksLikeRequest():
		return Output{Err: ErrTooLarge}
	case b.IsWhole():
		return Output{ID: b.ID(), Err: ErrTooLarge} // nested too deep
	case methodMember.Match(firstEdge(data)), !bytes.Contains(data, []byte(`"jsonrpc"`)):
		return Output{Err: ErrGarbled}
	}
	return Output{ID: SniffID(data, data), Err: ErrGarbled}
}

func outputOf(v jsontree.Value, amid bool) Output {
	if IsResponse(v) {
		return Output{Message: v, ID: v.Get("id").Raw(), Amid: amid}
	}
	return Output{Message: v}
}

// IsResponse reports whether v answers a request, even if it repeats the method.
func IsResponse(v jsontree.Value) bool {
	return v.Kind() == jsontree.Object && (v.Get("method").Kind() == jsontree.Missing || HasOutcome(v))
}

// HasOutcome reports whether v has a result or an error.
func HasOutcome(v jsontree.Value) bool {
	return v.Get("result").Kind() == jsontree.Object || v.Get("error").Get("code").Kind() == jsontree.Number
}

// mendObject returns the object at the start of data, and how many bytes it took.
// Numbers that JSON lacks become null, and control characters in strings are escaped.
func mendObject(data []byte) (object []byte, n int) {
	depth, inString := 0, false
	for ; n < len(data); n++ {
		c := data[n]
		switch {
		case inString && c == '\\' && n+1 < len(data):
			object = append(object, c)
			n++
			c = data[n]
		case inString && c < ' ':
			object = fmt.Appendf(object, `\u%04x`, c)
			continue
		case c == '"':
			inString = !inString
		case inString:
		case c == '{':
			depth++
		case c == '}':
			if depth--; depth == 0 {
				return append(object, c), n + 1
			}
		default:
			if length := nonFinite(data[n:]); length > 0 {
				object = append(object, "null"...)
				n += length - 1
				continue
			}
		}
		object = append(object, c)
	}
	return object, n
}

// nonFinite returns the length of the NaN or infinity at the start of data, or zero.
func nonFinite(data []byte) int {
	for _, word := range [...]string{"NaN", "Infinity", "-Infinity"} {
		if bytes.HasPrefix(data, []byte(word)) {
			return len(word)
		}
	}
	return 0
}
