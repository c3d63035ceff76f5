package backend

import (
	"bytes"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/seal"
)

func TestWithoutMarksARecordVouchesForItsKey(t *testing.T) {
	theirs, other := bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)
	id, store := idempotency.ID{1}, idempotency.NewMemoryStore(idempotency.MemoryConfig{})
	data := seal.NewKey(theirs).Seal("\x02\x01", id[:], []byte("record"))
	require.NoError(t, store.Finish(t.Context(), idempotency.Write{ID: id, Owner: idempotency.Owner{1}, Data: data, TTL: time.Hour}))
	check := func(key []byte, seal *bool) error {
		ring, err := idempotency.NewKeyring(key)
		require.NoError(t, err)
		return (&Backend{Store: store, Keyring: ring, sealingKey: key, opts: Options{Seal: seal}}).CheckSealing(t.Context(), id)
	}
	assert.NoError(t, check(theirs, nil))
	assert.ErrorContains(t, check(other, nil), "no server is known")
	assert.NoError(t, check(other, new(true)))
}
