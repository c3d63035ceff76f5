package backend_test

import (
	"context"
	"os"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestAFullMemoryStoreIsNotReadyUntilItHasRoom(t *testing.T) {
	b, err := open(t, backend.Options{Store: "memory?max_bytes=64KiB", Journal: "off"})
	require.NoError(t, err)
	for range 100 {
		require.NoError(t, b.Ready(t.Context()), "probes take no room")
	}
	w := idempotency.Write{ID: idempotency.ID{1}, Data: make([]byte, 64<<10), TTL: time.Hour}
	require.NoError(t, b.Store.Finish(t.Context(), w))
	require.ErrorIs(t, b.Ready(t.Context()), idempotency.ErrStoreFull)
	require.NoError(t, b.Store.Forget(t.Context(), w.ID, w.Owner))
	assert.NoError(t, b.Ready(t.Context()))

	for _, query := range []string{"max_bytes=", "max_bytes=0", "max_bytes=-1", "max_bytes=1MB", "max_bytes=9999999999999GiB", "size=1"} {
		_, err := open(t, backend.Options{Store: "memory?" + query, Journal: "off"})
		assert.ErrorContains(t, err, "max_bytes", query)
	}
}

func TestAFullRedisIsNotReady(t *testing.T) {
	r := testenv.StartRedis(t)
	b, err := open(t, backend.Options{Store: "redis://" + r.Addr, Journal: "off"})
	require.NoError(t, err)
	client := redis.NewClient(&redis.Options{Addr: r.Addr})
	defer client.Close()
	require.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "1").Err())
	require.Error(t, b.Ready(t.Context()))
	require.NoError(t, client.ConfigSet(t.Context(), "maxmemory", "0").Err())
	assert.NoError(t, b.Ready(t.Context()))
}

func TestAJournalThatFailedIsNotReadyUntilItTakesAnEntry(t *testing.T) {
	t.Chdir(t.TempDir())
	b, err := open(t, backend.Options{Store: "memory", Journal: "file:j"})
	require.NoError(t, err)
	require.NoError(t, os.Remove("j"))
	require.NoError(t, os.Mkdir("j", 0o700))
	refusal := journaltest.Entry(0)
	refusal.Verdict = "journal_unavailable"
	b.Watch(deaf{}).Attempt(t.Context(), refusal)
	require.ErrorContains(t, b.Ready(t.Context()), "the journal takes no entry")

	require.NoError(t, os.Remove("j"))
	for range 3 {
		require.NoError(t, b.Ready(t.Context()))
	}
	assert.Equal(t, []idempotency.Entry{refusal}, journaltest.Search(t, b.Journal, idempotency.Query{}))
	files, err := os.ReadDir(".")
	require.NoError(t, err)
	assert.Len(t, files, 1)
}

type deaf struct{ idempotency.Observer }

func (deaf) Attempt(context.Context, idempotency.Entry) {}
