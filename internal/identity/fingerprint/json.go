package fingerprint

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"slices"
	"unicode/utf16"
	"unicode/utf8"
)

// The scanner validates a document and writes its canonical form in one pass.
// Each step takes the source, a position in it and the output, and returns the
// next position (or invalid) and the longer output. They are passed along, not
// kept in a struct, so that they stay in registers.

const (
	invalid = -1

	maxDepth = 1000
	// maxJSON keeps the offsets of members within 32 bits.
	maxJSON = 512 << 20

	// endOfText ends a string. It never occurs in UTF-8.
	endOfText = 0xff

	// For testing eight bytes at once.
	ones  = 0x0101010101010101
	highs = 0x8080808080808080
)

var bom = []byte("\ufeff")

// opensContainer reports whether doc starts like an object or an array.
func opensContainer(doc []byte) bool {
	_, c := peek(bytes.TrimPrefix(doc, bom), 0)
	return c == '{' || c == '['
}

// addJSON adds the canonical form of doc to s.buf, or nothing if it reports false.
func (s *scratch) addJSON(doc []byte) bool {
	if len(doc) > maxJSON {
		return false
	}
	doc = bytes.TrimPrefix(doc, bom)
	before := len(s.buf)
	room := len(doc) + 16
	if room > maxPooledBytes {
		// Only numbers get longer, as 10 and 1.1 do. Growing later would copy it all.
		room += min(len(doc)/2, bytes.Count(doc, []byte("0"))+3*bytes.Count(doc, []byte(".")))
	}
	i, out := s.value(doc, 0, append(slices.Grow(s.buf, room), kindJSON), 0)
	if i != invalid {
		i, _ = peek(doc, i)
	}
	if i != len(doc) {
		s.buf = out[:before]
		return false
	}
	s.buf = out
	return true
}

// peek skips white space and returns the byte after it, or 0 at the end.
func peek(src []byte, i int) (int, byte) {
	for ; uint(i) < uint(len(src)); i++ {
		if c := src[i]; c > ' ' || (c != ' ' && c != '\n' && c != '\t' && c != '\r') {
			return i, c
		}
	}
	return i, 0
}

func (s *scratch) value(src []byte, i int, out []byte, depth int) (int, []byte) {
	i, c := peek(src, i)
	switch c {
	case '"':
		return text(src, i+1, out)
	case '{':
		return s.object(src, i+1, out, depth+1)
	case '[':
		return s.array(src, i+1, out, depth+1)
	case 't':
		return literal(src, i, "true"), append(out, c)
	case 'f':
		return literal(src, i, "false"), append(out, c)
	case 'n':
		return literal(src, i, "null"), append(out, c)
	}
	return number(src, i, out)
}

func literal(src []byte, i int, word string) int {
	if end := i + len(word); end <= len(src) && string(src[i:end]) == word {
		return end
	}
	return invalid
}

func (s *scratch) array(src []byte, i int, out []byte, depth int) (int, []byte) {
	if depth > maxDepth {
		return invalid, out
	}
	out = append(out, '[')
	i, c := peek(src, i)
	if c == ']' {
		return i + 1, append(out, ']')
	}
	for {
		if i, out = s.value(src, i, out, depth); i == invalid {
			return invalid, out
		}
		if i, c = peek(src, i); c == ']' {
			return i + 1, append(out, ']')
		}
		if c != ',' {
			return invalid, out
		}
		i++
	}
}

func (s *scratch) object(src []byte, i int, out []byte, depth int) (int, []byte) {
	if depth > maxDepth {
		return invalid, out
	}
	out = append(out, '{')
	i, c := peek(src, i)
	if c == '}' {
		return i + 1, append(out, '}')
	}
	first := len(s.members)
	for c == '"' {
		start := len(out)
		if i, out = text(src, i+1, out); i == invalid {
			break
		}
		rank := rankOf(out[start+1 : len(out)-1])
		if i, c = peek(src, i); c != ':' {
			break
		}
		if i, out = s.value(src, i+1, out, depth); i == invalid {
			break
		}
		if len(s.members) == cap(s.members) && !s.growMembers(src) {
			break
		}
		s.members = append(s.members, member{rank, uint32(start), uint32(len(out))})
		if i, c = peek(src, i); c == '}' {
			var ok bool
			if out, ok = s.closeObject(out, first); !ok {
				break
			}
			return i + 1, out
		}
		if c != ',' {
			break
		}
		i, c = peek(src, i+1)
	}
	return invalid, out
}

// text reads a string from just after its opening quote.
func text(src []byte, i int, out []byte) (int, []byte) {
	out = append(out, '"')
	for {
		// Copy eight bytes, then take back those from the first that needs a look.
		for i+8 <= len(src) {
			w := binary.LittleEndian.Uint64(src[i:])
			out = binary.LittleEndian.AppendUint64(out, w)
			// A borrow can flag a plain byte, but only after one that is not.
			special := (w | (w - ' '*ones) | ((w ^ '"'*ones) - ones) | ((w ^ '\\'*ones) - ones)) & highs
			if special != 0 {
				plain := bits.TrailingZeros64(special) / 8
				i += plain
				out = out[:len(out)-8+plain]
				break
			}
			i += 8
		}
		if i >= len(src) {
			return invalid, out
		}
		switch c := src[i]; {
		case c == '"':
			return i + 1, append(out, endOfText)
		case c == '\\':
			if i, out = escape(src, i, out); i == invalid {
				return invalid, out
			}
		case c >= utf8.RuneSelf:
			start := i
			for i < len(src) && src[i] >= utf8.RuneSelf {
				i++
			}
			if !utf8.Valid(src[start:i]) {
				return invalid, out
			}
			out = append(out, src[start:i]...)
		case c < ' ':
			return invalid, out
		default:
			out = append(out, c)
			i++
		}
	}
}

var shortEscapes = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

// escape reads an escape from its backslash. It refuses a lone surrogate, which
// some parsers keep and others replace.
func escape(src []byte, i int, out []byte) (int, []byte) {
	if i+1 < len(src) && shortEscapes[src[i+1]] != 0 {
		return i + 2, append(out, shortEscapes[src[i+1]])
	}
	r := codeUnit(src[i:])
	if r == invalid {
		return invalid, out
	}
	if utf16.IsSurrogate(r) {
		i += 6
		if r = utf16.DecodeRune(r, codeUnit(src[i:])); r == utf8.RuneError {
			return invalid, out
		}
	}
	return i + 6, utf8.AppendRune(out, r)
}

// codeUnit reads the \uXXXX at the start of b.
func codeUnit(b []byte) (r rune) {
	if len(b) < 6 || b[0] != '\\' || b[1] != 'u' {
		return invalid
	}
	for _, c := range b[2:6] {
		digit := hexDigit(c)
		if digit == invalid {
			return invalid
		}
		r = r<<4 | rune(digit)
	}
	return r
}

func hexDigit(c byte) int {
	if isDigit(c) {
		return int(c - '0')
	}
	if c |= 0x20; 'a' <= c && c <= 'f' {
		return int(c-'a') + 10
	}
	return invalid
}
