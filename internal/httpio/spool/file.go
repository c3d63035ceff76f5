package spool

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync/atomic"
)

// DiskAllowance is the space that all the files of a process share.
const DiskAllowance = 1 << 30

// ErrDisk marks a failure of a body's file.
var ErrDisk = errors.New("a temporary file failed")

var onDisk atomic.Int64

// A File is a temporary file that only this process can read: it is encrypted under a
// random key of its own, which is never stored. Counter mode lets a read start anywhere.
// It detects no tampering, but whoever can write to the file can write to our memory too.
type File struct {
	file   *os.File
	cipher cipher.Block
	size   int64
	err    error // of a write; another at its offset would use the same key stream
}

// NewFile returns an empty File, which must be closed.
func NewFile() (*File, error) {
	var key [32]byte
	_, _ = rand.Read(key[:]) // it never fails
	block, err := aes.NewCipher(key[:])
	if err != nil {
		return nil, err
	}
	file, err := os.CreateTemp("", "idempotency-body-")
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrDisk, err)
	}
	_ = os.Remove(file.Name()) // so that a crash leaves nothing behind
	return &File{file: file, cipher: block}, nil
}

// Write appends all of p or nothing. Once it has failed, with [ErrDisk], it always does.
func (f *File) Write(p []byte) (int, error) {
	if f.err != nil {
		return 0, f.err
	}
	n := int64(len(p))
	var err error
	if onDisk.Add(n) > DiskAllowance {
		err = fmt.Errorf("the bodies on disk would be more than %d MiB together", DiskAllowance>>20)
	} else {
		err = f.append(p)
	}
	if err != nil {
		onDisk.Add(-n)
		f.err = fmt.Errorf("%w: %w", ErrDisk, err)
		return 0, f.err
	}
	f.size += n
	return len(p), nil
}

func (f *File) append(p []byte) error {
	to := cipher.StreamWriter{S: f.keyStream(f.size), W: f.file}
	for chunk := range slices.Chunk(p, Small) { // as the writer copies what it is given
		if _, err := to.Write(chunk); err != nil {
			_ = f.file.Truncate(f.size) // the space is no longer counted
			return err
		}
	}
	return nil
}

// keyStream returns the key stream from an offset on.
func (f *File) keyStream(offset int64) cipher.Stream {
	var counter, skipped [aes.BlockSize]byte
	binary.BigEndian.PutUint64(counter[8:], uint64(offset/aes.BlockSize))
	stream := cipher.NewCTR(f.cipher, counter[:])
	stream.XORKeyStream(skipped[:], skipped[:offset%aes.BlockSize])
	return stream
}

// ReadAt implements [io.ReaderAt].
func (f *File) ReadAt(p []byte, offset int64) (int, error) {
	n, err := f.file.ReadAt(p, offset)
	if n > 0 {
		f.keyStream(offset).XORKeyStream(p[:n], p[:n])
	}
	return n, err
}

// Reader returns a new reader of what has been written, which is good until Close.
func (f *File) Reader() io.Reader { return io.NewSectionReader(f, 0, f.size) }

// Close gives the space back.
func (f *File) Close() {
	_ = f.file.Close()
	_ = os.Remove(f.file.Name()) // Windows cannot while it is open
	onDisk.Add(-f.size)
	f.size = 0
}
