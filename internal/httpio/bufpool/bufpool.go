// Package bufpool lends byte buffers.
package bufpool

import "sync"

// MaxKept stops one large message from pinning its memory in the pool.
const MaxKept = 256 << 10

// A Buffer is a reusable slice. Whoever grows B stores it back.
type Buffer struct{ B []byte }

var pool = sync.Pool{New: func() any { return &Buffer{B: make([]byte, 0, 1024)} }}

// Get returns an empty Buffer.
func Get() *Buffer { return pool.Get().(*Buffer) }

// Free gives b back. Nothing may refer to its bytes afterwards.
func (b *Buffer) Free() {
	if cap(b.B) <= MaxKept {
		b.B = b.B[:0]
		pool.Put(b)
	}
}
