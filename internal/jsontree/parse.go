// Package jsontree reads and edits JSON without losing any of it: member order,
// repeated names and the spelling of every value are kept.
//
// A tree is read-only and safe for concurrent use. Beside the text, it takes 4 bytes
// for each value and name.
package jsontree

import (
	"fmt"
	"math"
	"strings"
	"unicode/utf8"
	"unsafe"
)

// MaxDepth is how deeply arrays and objects may nest.
const MaxDepth = 1000

// A SyntaxError says why a document was refused. It never quotes the document.
type SyntaxError struct {
	Offset int // in bytes, from 0
	Reason string
}

func (e *SyntaxError) Error() string { return fmt.Sprintf("%s at byte %d", e.Reason, e.Offset) }

// A document lists its values in the order in which they start. A member's name
// is listed as a string, just before its value.
type document struct {
	src  string
	ends []int32 // in src
}

// Parse reads one RFC 8259 document of less than 2 GiB, in UTF-8 and without a
// BOM, in linear time. Its error is a [*SyntaxError].
func Parse(src []byte) (Value, error) { return parse(string(src)) }

// ParseInPlace is [Parse] without a copy. src must not change while the tree, or a
// string from it, is in use.
func ParseInPlace(src []byte) (Value, error) {
	return parse(unsafe.String(unsafe.SliceData(src), len(src))) //nolint:gosec // as the comment says
}

func parse(src string) (Value, error) {
	if len(src) >= math.MaxInt32 {
		return Value{}, &SyntaxError{math.MaxInt32, "the text is too long"}
	}
	most := 1 // every other value and name comes after one of these
	for _, before := range [...]string{",", ":", "[", "{"} {
		most += strings.Count(src, before)
	}
	p := parser{document: &document{src: src, ends: make([]int32, 0, min(most, len(src)/2+1))}}
	if err := p.value(0); err != nil {
		return Value{}, err
	}
	if p.peek(); p.at < len(src) {
		return Value{}, p.fail("more data after the value")
	}
	return Value{doc: p.document, start: p.startAfter(0)}, nil
}

// startAfter returns where the next value or name starts.
func (d *document) startAfter(at int32) int32 {
	for c := d.src[at]; c <= ' ' || c == ',' || c == ':'; c = d.src[at] {
		at++
	}
	return at
}

type parser struct {
	*document
	at int
}

func (p *parser) fail(reason string) error {
	if p.at >= len(p.src) {
		return &SyntaxError{len(p.src), "the text ends too soon"}
	}
	return &SyntaxError{p.at, reason}
}

// peek skips white space and returns the byte after it, or 0 at the end.
func (p *parser) peek() byte {
	for ; p.at < len(p.src); p.at++ {
		if c := p.src[p.at]; c != ' ' && c != '\n' && c != '\t' && c != '\r' {
			return c
		}
	}
	return 0
}

func (p *parser) skip(c byte) bool {
	if p.peek() != c {
		return false
	}
	p.at++
	return true
}

func (p *parser) value(depth int) (err error) {
	c, index := p.peek(), len(p.ends)
	p.ends = append(p.ends, 0)
	switch c {
	case '{':
		err = p.container('}', depth+1)
	case '[':
		err = p.container(']', depth+1)
	case '"':
		err = p.text()
	default:
		n := scalarLen(p.src[p.at:])
		if n == 0 {
			return p.fail("expected a value")
		}
		p.at += n
	}
	p.ends[index] = int32(p.at)
	return err
}

func (p *parser) container(closer byte, depth int) error {
	if depth > MaxDepth {
		return p.fail(fmt.Sprintf("nesting deeper than %d", MaxDepth))
	}
	if p.at++; p.skip(closer) {
		return nil
	}
	for {
		if closer == '}' {
			if p.peek() != '"' {
				return p.fail("expected a member's name")
			}
			if err := p.value(depth); err != nil {
				return err
			}
			if !p.skip(':') {
				return p.fail("expected a colon")
			}
		}
		if err := p.value(depth); err != nil {
			return err
		}
		if p.skip(closer) {
			return nil
		}
		if !p.skip(',') {
			return p.fail("expected a comma or " + string(closer))
		}
	}
}

func (p *parser) text() error {
	for p.at++; p.at < len(p.src); {
		switch c := p.src[p.at]; {
		case c == '"':
			p.at++
			return nil
		case c == '\\':
			_, n := unescape(p.src[p.at:])
			if n == 0 {
				return p.fail("an invalid escape")
			}
			p.at += n
		case c < ' ':
			return p.fail("a control character in a string")
		case c < utf8.RuneSelf:
			p.at++
		default:
			_, n := utf8.DecodeRuneInString(p.src[p.at:])
			if n == 1 {
				return p.fail("invalid UTF-8")
			}
			p.at += n
		}
	}
	return p.fail("")
}

func scalarLen(s string) int {
	for _, word := range [...]string{"true", "false", "null"} {
		if strings.HasPrefix(s, word) {
			return len(word)
		}
	}
	return numberLen(s)
}

// IsNumber reports whether all of s is a JSON number.
func IsNumber(s string) bool { return s != "" && numberLen(s) == len(s) }

// numberLen returns the length of the number that s starts with, or 0.
func numberLen(s string) (i int) {
	take := func(a, b byte) bool {
		ok := i < len(s) && (s[i] == a || s[i] == b)
		if ok {
			i++
		}
		return ok
	}
	digits := func() bool {
		start := i
		for i < len(s) && s[i]-'0' <= 9 {
			i++
		}
		return i > start
	}
	take('-', '-')
	if !take('0', '0') && !digits() || take('.', '.') && !digits() {
		return 0
	}
	if take('e', 'E') {
		if take('+', '-'); !digits() {
			return 0
		}
	}
	return i
}
