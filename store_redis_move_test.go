//go:build unix

package idempotency_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A slotMove is a Cluster in which the slot of one record is on its way to another master.
type slotMove struct {
	store  *idempotency.RedisStore
	record idempotency.Write
	target *testenv.Redis
}

// startSlotMove leaves the record on the target, and the slot still with the source.
func startSlotMove(t *testing.T, restore func(context.Context, idempotency.Loss) error) slotMove {
	ctx, cluster := t.Context(), testenv.StartRedisCluster(t)
	client := redisClosing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs}))
	m := slotMove{store: redisStoreOn(client), target: cluster.Nodes[2]}
	t.Cleanup(m.store.OnLoss(restore))
	writeOn := func(node int) idempotency.Write {
		for {
			w := redisWrite()
			master, err := client.MasterForKey(ctx, redisKey(w))
			require.NoError(t, err)
			ownSlot := client.ClusterKeySlot(ctx, "{3}").Val() // of the first master's state
			if master.Options().Addr == cluster.Addrs[node] && client.ClusterKeySlot(ctx, redisKey(w)).Val() != ownSlot {
				return redisClaimed(t, m.store, w)
			}
		}
	}
	m.record = writeOn(0)
	writeOn(2)

	from, to := cluster.Nodes[0].Client(), m.target.Client()
	slot := from.ClusterKeySlot(ctx, redisKey(m.record)).Val()
	host, port, _ := net.SplitHostPort(m.target.Addr)
	require.NoError(t, to.Save(ctx).Err())
	require.NoError(t, to.Do(ctx, "cluster", "setslot", slot, "importing", from.Do(ctx, "cluster", "myid").Val()).Err())
	require.NoError(t, from.Do(ctx, "cluster", "setslot", slot, "migrating", to.Do(ctx, "cluster", "myid").Val()).Err())
	require.NoError(t, from.Migrate(ctx, host, port, redisKey(m.record), 0, time.Minute).Err())
	return m
}

func TestRedisClusterHoldsAKeyForTheMasterThatItsSlotIsMovingTo(t *testing.T) {
	t.Parallel()
	var stalled atomic.Bool
	m := startSlotMove(t, func(ctx context.Context, _ idempotency.Loss) error {
		for stalled.Load() && ctx.Err() == nil {
			time.Sleep(10 * time.Millisecond)
		}
		return nil
	})
	require.NoError(t, m.store.Release(t.Context(), m.record.ID, m.record.Owner))
	redisClaimed(t, m.store, m.record) // the move alone holds nothing

	stalled.Store(true)
	require.NoError(t, m.target.Client().FlushAll(t.Context()).Err())
	redisGrantsNothing(t, m.store, m.record)

	stalled.Store(false)
	assert.Eventually(t, func() bool {
		_, claimed, _ := m.store.Claim(t.Context(), m.record)
		return claimed
	}, patience, 10*time.Millisecond)
}

func TestRedisClusterThatGoesBackMayHaveLostRecordsOfAnyAge(t *testing.T) {
	t.Parallel()
	var last atomic.Pointer[idempotency.Loss]
	m := startSlotMove(t, func(_ context.Context, loss idempotency.Loss) error {
		last.Store(&loss)
		return nil
	})
	// The store has taken in one check by the time that it sends the next.
	target := m.target.Client()
	for range 2 {
		state := target.Get(t.Context(), "idem:{0}state").Val()
		require.Eventually(t, func() bool { return target.Get(t.Context(), "idem:{0}state").Val() != state }, patience, time.Millisecond)
	}

	m.target.Restart()
	require.Eventually(t, func() bool { return last.Load().Certain }, patience, 10*time.Millisecond)
	assert.Zero(t, last.Load().From, "the record was written before the snapshot, and came here after it")
}
