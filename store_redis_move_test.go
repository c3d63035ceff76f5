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

const firstMastersState, lastMastersState = "idem:{3}state", "idem:{0}state"

// openSlot begins to move a key's slot from the first master to the last.
func openSlot(t *testing.T, cluster *testenv.RedisCluster, key string) (slot int64) {
	ctx, from, to := t.Context(), cluster.Nodes[0].Client(), cluster.Nodes[2].Client()
	slot = from.ClusterKeySlot(ctx, key).Val()
	require.NoError(t, to.Do(ctx, "cluster", "setslot", slot, "importing", from.Do(ctx, "cluster", "myid").Val()).Err())
	require.NoError(t, from.Do(ctx, "cluster", "setslot", slot, "migrating", to.Do(ctx, "cluster", "myid").Val()).Err())
	return slot
}

func moveKey(t *testing.T, cluster *testenv.RedisCluster, key string) {
	host, port, _ := net.SplitHostPort(cluster.Addrs[2])
	require.NoError(t, cluster.Nodes[0].Client().Migrate(t.Context(), host, port, key, 0, time.Minute).Err())
}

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
			ownSlot := client.ClusterKeySlot(ctx, firstMastersState).Val()
			if master.Options().Addr == cluster.Addrs[node] && client.ClusterKeySlot(ctx, redisKey(w)).Val() != ownSlot {
				return redisClaimed(t, m.store, w)
			}
		}
	}
	m.record = writeOn(0)
	writeOn(2)

	require.NoError(t, m.target.Client().Save(ctx).Err())
	openSlot(t, cluster, redisKey(m.record))
	moveKey(t, cluster, redisKey(m.record))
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
		state := target.Get(t.Context(), lastMastersState).Val()
		require.Eventually(t, func() bool { return target.Get(t.Context(), lastMastersState).Val() != state }, patience, time.Millisecond)
	}

	m.target.Restart()
	require.Eventually(t, func() bool { return last.Load().Certain }, patience, 10*time.Millisecond)
	assert.Zero(t, last.Load().From, "the record was written before the snapshot, and came here after it")
}

func TestRedisClusterKeepsOneStateForEachMasterWhenItsOwnKeysMove(t *testing.T) {
	t.Parallel()
	ctx, cluster := t.Context(), testenv.StartRedisCluster(t)
	f := newRedisFleet(t, func() redis.UniversalClient {
		return redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs})
	})
	in := f.start(idempotency.Config{})
	keys := in.writeAll(t, "k")

	from, to := cluster.Nodes[0].Client(), cluster.Nodes[2].Client()
	slot := openSlot(t, cluster, firstMastersState)
	assert.Eventually(t, func() bool {
		return in.write(redisWrite().ID.String()).status == 503 && f.said("--cluster fix") > 0
	}, patience, 10*time.Millisecond, "a move that has stopped is named")

	for _, key := range from.ClusterGetKeysInSlot(ctx, int(slot), 100).Val() {
		moveKey(t, cluster, key)
	}
	for _, node := range []*redis.Client{to, from, cluster.Nodes[1].Client()} {
		require.NoError(t, node.Do(ctx, "cluster", "setslot", slot, "node", to.Do(ctx, "cluster", "myid").Val()).Err())
	}
	require.Eventually(t, func() bool {
		before := to.Get(ctx, firstMastersState).Val()
		time.Sleep(3 * time.Second)
		return to.Get(ctx, firstMastersState).Val() == before
	}, patience, time.Millisecond, "the state that has moved is no longer checked")

	require.NoError(t, to.FlushAll(ctx).Err())
	in.retryAll(t, keys)
	f.assertNoRepeat()
	assert.Equal(t, 1, f.said(toldOfLoss), f.log.String())
}
