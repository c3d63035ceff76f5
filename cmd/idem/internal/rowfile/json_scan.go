package rowfile

import (
	"bytes"
	"errors"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// The file as a whole may be of any size, so it is cut into values here, and
// only those are parsed.

var errTooLarge = errors.New("the value is too large")

func looksLikeJSON(head []byte) bool {
	for isRemark(string(head[:min(len(head), 3)])) {
		_, head, _ = bytes.Cut(head, []byte("\n"))
		if head = bytes.TrimLeftFunc(head, isPadding); len(head) == 0 {
			return false
		}
	}
	rest := bytes.TrimLeftFunc(head[1:], isPadding)
	return (head[0] == '[' || head[0] == '{') && (len(rest) == 0 || bytes.IndexByte([]byte(`{}[]"'/`), rest[0]) >= 0)
}

// next skips padding and returns the byte after it, or 0 at the end of the file.
func (j *jsonReader) next() (byte, error) {
	for {
		b, err := j.peek(utf8.UTFMax)
		if len(b) == 0 || err != nil {
			return 0, err
		}
		c, size := utf8.DecodeRune(b)
		if !isPadding(c) {
			return b[0], nil
		}
		j.skip(b[:size])
	}
}

// skipRemark passes over a line between the values at the top.
func (j *jsonReader) skipRemark() error {
	if b, _ := j.peek(3); !isRemark(string(b)) { // unexpected meets any error again
		return j.unexpected("an object or an array")
	}
	_, err := j.readLine()
	return err
}

// accept consumes c if it comes next.
func (j *jsonReader) accept(c byte) (bool, error) {
	got, err := j.next()
	if got != c || err != nil {
		return false, err
	}
	_, err = j.in.Discard(1)
	return true, err
}

func (j *jsonReader) unexpected(want string) error {
	c, err := j.next()
	switch {
	case err != nil:
		return err
	case c == 0:
		return errorAt(j.line, "the JSON ends too soon; is the file cut off?")
	}
	return errorAt(j.line, "invalid JSON: expected %s, not %q", want, c)
}

// items calls each at every item or member of the array or object that comes next.
func (j *jsonReader) items(closer byte, each func(first byte) error) error {
	_, _ = j.in.Discard(1) // the caller has seen the opener
	if done, err := j.accept(closer); done || err != nil {
		return err
	}
	for {
		c, err := j.next()
		if err != nil {
			return err
		}
		if c == 0 || c == closer || c == ',' {
			return j.unexpected("a value")
		}
		if err := each(c); err != nil {
			return err
		}
		if done, err := j.accept(closer); done || err != nil {
			return err
		}
		if more, _ := j.accept(','); !more { // unexpected meets any error again
			return j.unexpected("a comma or " + string(closer))
		}
	}
}

// peekValue parses the value that comes next, and returns its text for skip.
func (j *jsonReader) peekValue() (jsontree.Value, []byte, error) {
	text, _ := j.in.Peek(j.in.Buffered())
	size := valueSize(text)
	if size < 0 {
		var err error
		if text, err = j.peek(MaxRowBytes + 1); err != nil {
			return jsontree.Value{}, nil, err
		}
		if size = valueSize(text); size < 0 {
			size = len(text)
		}
	}
	if size > MaxRowBytes {
		return jsontree.Value{}, nil, errTooLarge
	}
	text = text[:size]
	clean := text
	if !utf8.Valid(text) {
		clean = []byte(j.text(string(text)))
	}
	v, err := jsontree.Parse(clean)
	if bad, ok := errors.AsType[*jsontree.SyntaxError](err); ok {
		line := j.line + bytes.Count(clean[:bad.Offset], []byte("\n"))
		if bad.Offset == len(clean) && valueSize(text) < 0 {
			return v, nil, errorAt(line, "the JSON ends too soon; is the file cut off?")
		}
		return v, nil, errorAt(line, "invalid JSON: %s", bad.Reason)
	}
	return v, text, err
}

func (j *jsonReader) readValue() (jsontree.Value, error) {
	v, text, err := j.peekValue()
	j.skip(text)
	return v, j.explain(err)
}

func (j *jsonReader) explain(err error) error {
	if errors.Is(err, errTooLarge) {
		return errorAt(j.line, "the record is longer than %d bytes, or is never closed", MaxRowBytes)
	}
	return err
}

// valueSize returns the length of the value that b starts with, or -1 if it goes on.
func valueSize(b []byte) int {
	depth := 0
	for i := 0; i < len(b); i++ {
		switch b[i] {
		case '"':
			for i++; i < len(b) && b[i] != '"'; i++ {
				if b[i] == '\\' {
					i++
				}
			}
			if depth == 0 && i < len(b) {
				return i + 1
			}
		case '{', '[':
			depth++
		case '}', ']':
			if depth--; depth <= 0 {
				return i + 1 + depth
			}
		case ',':
			if depth == 0 {
				return i
			}
		}
	}
	return -1
}
