// Package counted reads and writes the fields that the stored formats are made
// of: bytes, varints, and strings that follow their length.
package counted

import "encoding/binary"

// Append appends the length of s as a varint, and then s.
func Append[T string | []byte](b []byte, s T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// A Reader reads fields in turn. Once it has run short, they are all zero.
type Reader struct {
	Rest  []byte
	Short bool
}

// Take returns the next n bytes, without copying them.
func (r *Reader) Take(n int) []byte {
	if n < 0 || n > len(r.Rest) {
		r.Rest, r.Short = nil, true
		return nil
	}
	b := r.Rest[:n:n]
	r.Rest = r.Rest[n:]
	return b
}

// Byte returns the next byte.
func (r *Reader) Byte() byte {
	if b := r.Take(1); b != nil {
		return b[0]
	}
	return 0
}

// Uvarint returns the next varint.
func (r *Reader) Uvarint() uint64 {
	v, n := binary.Uvarint(r.Rest)
	if n <= 0 {
		r.Rest, r.Short = nil, true
		return 0
	}
	r.Rest = r.Rest[n:]
	return v
}

// Counted returns the next field that [Append] wrote, without copying it.
func (r *Reader) Counted() []byte {
	return r.Take(int(min(r.Uvarint(), uint64(len(r.Rest))+1)))
}
