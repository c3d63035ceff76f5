package seal_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/storage/seal"
)

func TestAKeyKnowsWhatItSealed(t *testing.T) {
	key, id := seal.NewKey([]byte("one")), []byte("id")
	data := key.Seal("\x02\x01", id, []byte("data"))
	assert.True(t, key.Sealed(id, data))
	assert.False(t, key.Sealed([]byte("other"), data))
	assert.False(t, seal.NewKey([]byte("two")).Sealed(id, data))
	for n := range data {
		assert.False(t, key.Sealed(id, data[:n]))
	}
}

// A first call seals twice, and a replay seals once and opens once.
func BenchmarkSealing(b *testing.B) {
	keys, id := []seal.Key{seal.NewKey(make([]byte, seal.KeyBytes))}, make([]byte, 16)
	for _, size := range []int{256, 4 << 10, 1 << 20} {
		data := make([]byte, size)
		sealed := keys[0].Seal("\x02\x01", id, data)
		b.Run(fmt.Sprint("seal/", size), func(b *testing.B) {
			for b.Loop() {
				keys[0].Seal("\x02\x01", id, data)
			}
		})
		b.Run(fmt.Sprint("open/", size), func(b *testing.B) {
			for b.Loop() {
				seal.Open(keys, "\x02\x01", id, sealed)
			}
		})
	}
}
