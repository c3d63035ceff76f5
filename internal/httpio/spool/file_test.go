package spool

import (
	"bytes"
	"io"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func newFile(t *testing.T) *File {
	f, err := NewFile()
	require.NoError(t, err)
	t.Cleanup(f.Close)
	return f
}

func TestAFileReadsBackFromAnyOffset(t *testing.T) {
	rng := rand.New(rand.NewPCG(22, 4))
	data := make([]byte, 8*Small)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	f := newFile(t)
	for rest := data; len(rest) > 0; {
		n, err := f.Write(rest[:min(len(rest), rng.IntN(1<<rng.IntN(19)))])
		require.NoError(t, err)
		rest = rest[n:]
	}
	for range 300 {
		from := rng.IntN(len(data))
		got := make([]byte, rng.IntN(len(data)-from))
		_, err := f.ReadAt(got, int64(from))
		require.NoError(t, err)
		require.True(t, bytes.Equal(data[from:from+len(got)], got))
	}
}

func TestNoBodyIsOnDiskInTheClear(t *testing.T) {
	others, filled := new(Body), New()
	defer others.Free()
	defer filled.Free()
	others.reserve(Allowance)
	data := bytes.Repeat([]byte("4242424242424242"), Small)
	require.NoError(t, filled.Fill(bytes.NewReader(data), -1, 1<<30))
	parked := Park(data)
	defer parked.Free()

	seen := map[[16]byte]bool{[16]byte(data): true}
	for _, b := range []*Body{filled, parked} {
		raw, err := io.ReadAll(io.NewSectionReader(b.file.file, 0, b.size))
		require.NoError(t, err)
		require.Greater(t, len(raw), len(data)/2)
		for ; len(raw) >= 16; raw = raw[16:] {
			require.False(t, seen[[16]byte(raw)], "a block is in the clear, or a key stream was used twice")
			seen[[16]byte(raw)] = true
		}
	}
}

func TestPastTheDiskAllowanceNothingIsLost(t *testing.T) {
	others, filled := new(Body), New()
	defer others.Free()
	others.reserve(Allowance)
	const taken = DiskAllowance - 3*Small
	onDisk.Add(taken)
	defer onDisk.Add(-taken)
	data := make([]byte, 8*Small)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)

	rest := bytes.NewReader(data)
	require.ErrorIs(t, filled.Fill(rest, -1, 1<<30), ErrDisk)
	parked := Park(data)
	require.LessOrEqual(t, onDisk.Load(), int64(DiskAllowance))
	for _, r := range []io.Reader{io.MultiReader(filled.Reader(), rest), parked.Reader()} {
		got, err := io.ReadAll(r)
		require.NoError(t, err)
		require.True(t, bytes.Equal(data, got))
	}
	filled.Free()
	parked.Free()
	require.EqualValues(t, taken, onDisk.Load())
}
