// Package spool bounds the memory that large bodies take in one process. A body
// that waits for the network goes to a [File] once its share of memory is taken, and
// one that is to be worked on waits at a [Gate].
package spool

import (
	"bytes"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"github.com/idempotency/idempotency/internal/httpio/bufpool"
)

const (
	// Small is the size up to which a body neither waits nor goes to disk.
	Small = 64 << 10

	// Allowance is the memory that all larger bodies share.
	Allowance = 64 << 20
)

var reserved atomic.Int64

// A Body is bytes in memory or in a temporary file.
type Body struct {
	mem      []byte // with a file, what comes after it
	reserved int64
	file     *File
	size     int64 // of the file
	parked   bool  // mem is not ours to pool
}

var bodies = sync.Pool{New: func() any { return &Body{mem: make([]byte, 0, 1024)} }}

// New returns an empty Body.
func New() *Body { return bodies.Get().(*Body) }

// Free gives b back. Nothing may refer to its bytes afterwards.
func (b *Body) Free() {
	if b.file != nil {
		b.file.Close()
		b.file, b.size = nil, 0
	}
	if b.reserved > 0 {
		b.reserve(0)
	}
	if !b.parked && cap(b.mem) <= bufpool.MaxKept {
		b.mem = b.mem[:0]
		bodies.Put(b)
	}
}

// reserve makes n bytes b's share of the allowance, if there is room.
func (b *Body) reserve(n int64) bool {
	more := n - b.reserved
	if reserved.Add(more) > Allowance && more > 0 {
		reserved.Add(-more)
		return false
	}
	b.reserved = n
	return true
}

// openFile reports false where no file can be made, as on a read-only file
// system. The body then stays in memory.
func (b *Body) openFile() bool {
	var err error
	b.file, err = NewFile()
	return err == nil
}

// Fill reads r to its end, or to one byte past limit. length is what r is said
// to have, or negative. After an error, b has all that was read.
func (b *Body) Fill(r io.Reader, length, limit int64) error {
	// A length is only a claim, until the first bytes have come.
	if first := int(min(max(length, 0), Small)) + 1; first > cap(b.mem) {
		b.mem = make([]byte, 0, first)
	}
	for b.Len() <= limit {
		if len(b.mem) == cap(b.mem) {
			if err := b.makeRoom(length, limit); err != nil {
				return err
			}
		}
		m := b.mem
		n, err := r.Read(m[len(m):min(int64(cap(m)), limit+1-b.size)])
		b.mem = m[:len(m)+n]
		if err == io.EOF {
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (b *Body) makeRoom(length, limit int64) error {
	if b.file == nil {
		have := int64(len(b.mem))
		want := min(2*have, limit+1)
		if have <= Small {
			want = min(want, Small+1)
		} else if have <= length {
			want = min(length, limit) + 1
		}
		if want <= Small+1 || b.reserve(want) || !b.openFile() {
			if b.reserved < want {
				want = min(want, 2*have) // outside the allowance, only bytes that came count
			}
			b.mem = append(make([]byte, 0, want), b.mem...)
			return nil
		}
	}
	if _, err := b.file.Write(b.mem); err != nil {
		return err
	}
	b.size += int64(len(b.mem))
	if b.mem = b.mem[:0]; cap(b.mem) > Small+1 {
		b.mem = make([]byte, 0, Small)
		b.reserve(0)
	}
	return nil
}

// Park takes over data, which is about to wait for a slow reader. The caller must
// drop its own reference, or moving it to disk frees nothing. If the disk has no room,
// data stays in memory.
func Park(data []byte) *Body {
	b := &Body{parked: true}
	if !b.reserve(int64(cap(data))) && b.openFile() {
		if _, err := b.file.Write(data); err == nil {
			b.size = int64(len(data))
			return b
		}
	}
	b.mem = data
	return b
}

// Len returns the number of bytes.
func (b *Body) Len() int64 { return b.size + int64(len(b.mem)) }

// Spare returns empty memory that is the caller's until Free.
func (b *Body) Spare() []byte { return b.mem[len(b.mem):] }

// InMemory returns the bytes, unless some are on disk.
func (b *Body) InMemory() ([]byte, bool) { return b.mem, b.size == 0 }

// Bytes returns the bytes. Those on disk are read into new memory.
func (b *Body) Bytes() ([]byte, error) {
	if b.size == 0 {
		return b.mem, nil
	}
	all := make([]byte, b.Len())
	if _, err := io.ReadFull(b.Reader(), all); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDisk, err)
	}
	return all, nil
}

// Reader returns a new reader of the bytes, which is good until Free.
func (b *Body) Reader() io.Reader {
	if b.size == 0 {
		return bytes.NewReader(b.mem)
	}
	return io.MultiReader(b.file.Reader(), bytes.NewReader(b.mem))
}
