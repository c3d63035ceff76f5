package intent

import (
	"crypto/sha256"
	"hash"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// A value is a field's, as the key and as people see it. The zero value stands
// for a field that is not there.
type value struct {
	text string

	// canonical writes it for the key. That form is never held whole, as it can be
	// several times as long as the request.
	canonical func(*input)
}

func textValue(s string) value { return value{s, func(in *input) { in.loose(s) }} }

func (v value) present() bool { return v.canonical != nil }

func (v value) digest() [32]byte {
	in := newInput()
	v.canonical(in)
	return in.sum()
}

// An input is that of a hash. What is appended to b is hashed from time to time.
type input struct {
	b    []byte
	hash hash.Hash
}

const inputChunk = 4 << 10

func newInput() *input { return &input{make([]byte, 0, 256), sha256.New()} }

func (in *input) flush() {
	in.hash.Write(in.b)
	in.b = in.b[:0]
}

func (in *input) sum() [32]byte {
	in.flush()
	return [32]byte(in.hash.Sum(in.b))
}

func (in *input) raw(s string) {
	for len(in.b)+len(s) > inputChunk {
		n := min(len(s), inputChunk)
		in.b, s = append(in.b, s[:n]...), s[n:]
		in.flush()
	}
	in.b = append(in.b, s...)
}

// text writes a mark, which may be empty, and s with its length.
func (in *input) text(mark, s string) {
	in.b = append(strconv.AppendInt(append(in.b, mark...), int64(len(s)), 10), ':')
	in.raw(s)
}

// A comparison says which differences between values the key overlooks.
type comparison bool

const strictly, loosely comparison = false, true

// json writes v, less the members that are removed in edits.
func (in *input) json(v jsontree.Value, how comparison, edits *jsontree.Edits) {
	switch v.Kind() {
	case jsontree.Number:
		in.number(v.Raw())
	case jsontree.String:
		if how == loosely {
			in.loose(v.Text())
		} else {
			in.text("s", v.Text())
		}
	case jsontree.Array:
		in.raw("[")
		for item := range v.Items() {
			in.json(item, how, edits)
		}
		in.raw("]")
	case jsontree.Object:
		in.object(v, how, edits)
	default:
		in.raw(v.Raw()[:1]) // t, f or n
	}
}

func (in *input) object(v jsontree.Value, how comparison, edits *jsontree.Edits) {
	normal := func(c rune) rune { return c }
	if how == loosely {
		normal = lowerASCII
	}
	in.raw("{")
	v.Sorted(normal, func(name string, member jsontree.Value) {
		if !edits.Removed(member) {
			in.text("", strings.Map(normal, name))
			in.json(member, how, edits)
		}
	})
	in.raw("}")
}

// lowerASCII leaves other scripts alone, whose tables differ between languages
// and between releases.
func lowerASCII(c rune) rune {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}

// loose writes a string as the number or truth value that it spells, if it
// does: a form has only strings, and a model quotes a number one time and not the next.
func (in *input) loose(s string) {
	switch {
	case s == "true" || s == "false":
		in.raw(s[:1])
	case jsontree.IsNumber(s):
		in.number(s)
	default:
		in.text("s", s)
	}
}

// maxPower bounds a power of ten, so that no language needs big integers for it.
// Numbers beyond it may share a key, and the fingerprint tells them apart.
const maxPower = 1_000_000_000_000_000

// number writes a JSON number as its digits, without zeros at either end,
// and a power of ten.
func (in *input) number(number string) {
	var power int64
	if i := strings.IndexAny(number, "eE"); i >= 0 {
		// Out of range, ParseInt returns the nearest int64.
		power, _ = strconv.ParseInt(number[i+1:], 10, 64)
		number, power = number[:i], min(max(power, -2*maxPower), 2*maxPower)
	}
	number, negative := strings.CutPrefix(number, "-")
	whole, fraction, _ := strings.Cut(number, ".")
	padded := strings.TrimLeft(whole+fraction, "0")
	digits := strings.TrimRight(padded, "0")
	if digits == "" {
		in.raw("d0e0;")
		return
	}
	power += int64(len(padded) - len(digits) - len(fraction))
	if in.raw("d"); negative {
		in.raw("-")
	}
	in.raw(digits)
	in.b = append(strconv.AppendInt(append(in.b, 'e'), min(max(power, -maxPower), maxPower), 10), ';')
}
