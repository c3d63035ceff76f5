package spool

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"path/filepath"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

func TestABodyIsTheSameWhereverItIsKept(t *testing.T) {
	rng := rand.New(rand.NewPCG(13, 3))
	data := make([]byte, 8*Small)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for range 300 {
		others := new(Body)
		require.True(t, others.reserve(Allowance-rng.Int64N(8*Small)))
		size := max(rng.IntN(8)*Small+rng.IntN(5)-2, 0)
		limit := max(int64(size+rng.IntN(4)-2), 1)
		length := []int64{-1, int64(size), int64(size / 2), 1 << 40}[rng.IntN(4)]
		want := data[:min(int64(size), limit+1)]

		b := New()
		require.NoError(t, b.Fill(iotest.DataErrReader(bytes.NewReader(data[:size])), length, limit))
		for _, b := range []*Body{b, Park(bytes.Clone(want))} {
			whole, err := b.Bytes()
			require.NoError(t, err)
			read, err := io.ReadAll(b.Reader())
			require.NoError(t, err)
			require.True(t, bytes.Equal(want, whole) && bytes.Equal(want, read))
			require.LessOrEqual(t, reserved.Load(), int64(Allowance))
			b.Free()
		}
		others.Free()
		require.Zero(t, reserved.Load())
	}
}

func TestWithNoDirectoryABodyStaysInMemory(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))
	others, b := new(Body), New()
	defer others.Free()
	defer b.Free()
	others.reserve(Allowance)
	require.NoError(t, b.Fill(bytes.NewReader(make([]byte, 1<<20)), 1<<20, 1<<20))
	require.EqualValues(t, 1<<20, b.Len())
}

func TestAGateHoldsBackOnlyLargeBodiesAndLosesNoRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := NewGate(8 << 20)
		leave, err := g.Enter(t.Context(), 6<<20)
		require.NoError(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		waited := make(chan error, 1)
		go func() {
			_, err := g.Enter(ctx, 3<<20)
			waited <- err
		}()
		synctest.Wait()
		require.Empty(t, waited)
		for _, size := range []int64{Small, medium} {
			_, err = g.Enter(t.Context(), size)
			require.NoError(t, err)
		}
		cancel()
		require.ErrorIs(t, <-waited, context.Canceled)
		leave()
		_, err = g.Enter(ctx, 1<<30)
		require.NoError(t, err)
	})
}
