package idempotency_test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testenv"
	"github.com/idempotency/idempotency/storetest"
)

// redisConforms runs the conformance suite, with a prefix for each store.
func redisConforms(t *testing.T, client redis.UniversalClient) {
	storetest.Run(t, func(*testing.T) storetest.Subject {
		return storetest.Subject{Store: idempotency.NewRedisStore(client, idempotency.RedisConfig{Prefix: redisWrite().ID.String()})}
	})
}

func TestRedisStoreConforms(t *testing.T) {
	t.Parallel()
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		t.Parallel()
		redisConforms(t, redisClientAt(t, addr))
	})
}

func TestRedisStoreConformsWithoutSetNXGet(t *testing.T) {
	t.Parallel()
	client := redisClosing(t, redis.NewClient(&redis.Options{Addr: testenv.StartRedis(t).Addr, Protocol: 2}))
	// Before 7.0, SET takes NX or GET but not both. An unknown word draws the same error.
	client.AddHook(redisHook(func(cmds []redis.Cmder) {
		for _, cmd := range cmds {
			if args := cmd.Args(); cmd.Name() == "set" && args[len(args)-1] == "get" {
				args[len(args)-1] = "unknown"
			}
		}
	}))
	redisConforms(t, client)
}

func TestRedisCluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	newClient := func(t *testing.T) *redis.ClusterClient {
		return redisClosing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs, RouteRandomly: true}))
	}
	client := newClient(t)
	writeOn := func(t *testing.T, node int) idempotency.Write {
		for {
			w := redisWrite()
			master, err := client.MasterForKey(t.Context(), redisKey(w))
			require.NoError(t, err)
			if master.Options().Addr == cluster.Addrs[node] {
				return w
			}
		}
	}

	t.Run("conforms", func(t *testing.T) { redisConforms(t, client) })

	t.Run("a stuck master holds up only its own keys", func(t *testing.T) {
		proxy := testenv.NewFaultProxy(t, cluster.Addrs[0])
		s := redisStoreOn(redisClosing(t, redis.NewClusterClient(&redis.ClusterOptions{
			Addrs: cluster.Addrs, ReadTimeout: -1,
			NewClient: func(opt *redis.Options) *redis.Client {
				if opt.Addr == cluster.Addrs[0] {
					opt.Addr = proxy.Addr
				}
				return redis.NewClient(opt)
			},
		})))
		redisClaimed(t, s, writeOn(t, 0))
		proxy.BlackHole()

		ctx, giveUp := context.WithCancel(t.Context())
		var stuck, healthy sync.WaitGroup
		for i := range 300 {
			w := writeOn(t, i%3)
			if i%3 == 0 {
				stuck.Go(func() { assert.ErrorIs(t, s.Finish(ctx, w), context.Canceled) })
			} else {
				healthy.Go(func() { assert.NoError(t, s.Finish(ctx, w)) })
			}
		}
		healthy.Wait()
		giveUp()
		stuck.Wait()
	})

	t.Run("a record is followed while its slot moves", func(t *testing.T) {
		ctx, s := t.Context(), redisStoreOn(newClient(t))
		from, to := cluster.Nodes[1].Client(), cluster.Nodes[2].Client()
		fromID, toID := from.Do(ctx, "cluster", "myid").Val(), to.Do(ctx, "cluster", "myid").Val()
		w := redisClaimed(t, s, writeOn(t, 1))
		slot := from.ClusterKeySlot(ctx, redisKey(w)).Val()
		host, port, _ := strings.Cut(cluster.Addrs[2], ":")
		require.NoError(t, to.Do(ctx, "cluster", "setslot", slot, "importing", fromID).Err())
		require.NoError(t, from.Do(ctx, "cluster", "setslot", slot, "migrating", toID).Err())
		require.NoError(t, from.Migrate(ctx, host, port, redisKey(w), 0, time.Minute).Err())

		held, claimed, err := s.Claim(ctx, redisRival(w))
		require.NoError(t, err)
		assert.False(t, claimed)
		assert.InDelta(t, w.Lease, held.Lease, float64(time.Minute))
		require.NoError(t, s.Finish(ctx, w))
		redisReplays(t, s, w)
	})

	t.Run("Check asks every master", func(t *testing.T) {
		s := redisStoreOn(client)
		require.NoError(t, s.Check(t.Context()))
		for _, node := range cluster.Nodes {
			admin := node.Client()
			require.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
			require.NoError(t, admin.ConfigSet(t.Context(), "maxmemory-policy", "allkeys-lru").Err())
			err := s.Check(t.Context())
			assert.ErrorIs(t, err, idempotency.ErrRedisMayEvict)
			assert.ErrorContains(t, err, node.Addr)
		}
	})
}

func TestRedisSentinel(t *testing.T) {
	t.Parallel()
	sentinel := testenv.StartSentinel(t)
	options := func() *redis.FailoverOptions {
		return &redis.FailoverOptions{MasterName: sentinel.MasterName, SentinelAddrs: sentinel.Addrs}
	}
	client, replica := redisClosing(t, redis.NewFailoverClient(options())), sentinel.Replica.Client()
	s := redisStoreOn(client)
	replicated := func(t *testing.T, w idempotency.Write) {
		require.Eventually(t, func() bool { return replica.Exists(t.Context(), redisKey(w)).Val() == 1 },
			time.Minute, 5*time.Millisecond)
	}

	t.Run("conforms", func(t *testing.T) { redisConforms(t, client) })

	t.Run("a client for replicas gets errors, not stale answers", func(t *testing.T) {
		opt := options()
		opt.ReplicaOnly, opt.MaxRetries = true, -1
		stale := redisStoreOn(redisClosing(t, redis.NewFailoverClient(opt)))
		_, _, err := stale.ListUnfinished(t.Context(), "", 1)
		assert.ErrorContains(t, err, "needs the master")

		done := redisWrite()
		require.NoError(t, s.Finish(t.Context(), done))
		running := redisClaimed(t, s, redisWrite())
		replicated(t, running)
		for _, w := range []idempotency.Write{redisWrite(), done, running, redisRival(running)} {
			for method, call := range redisCalls(stale, w) {
				assert.ErrorContains(t, call(t.Context()), "needs the master", method)
			}
		}
	})

	t.Run("a client that spreads reads gets them from the master", func(t *testing.T) {
		opt := options()
		opt.RouteRandomly = true
		spread := redisStoreOn(redisClosing(t, redis.NewFailoverClusterClient(opt)))
		for range 30 {
			w := redisClaimed(t, spread, redisWrite())
			_, err := spread.Get(t.Context(), w.ID)
			require.NoError(t, err)
			require.NoError(t, spread.Release(t.Context(), w.ID, w.Owner))
		}
	})

	t.Run("replicated records outlive the master", func(t *testing.T) {
		done := redisWrite()
		require.NoError(t, s.Finish(t.Context(), done))
		running := redisClaimed(t, s, redisWrite())
		replicated(t, running)

		sentinel.FailOver()
		require.Eventually(t, func() bool { return s.Finish(t.Context(), running) == nil }, time.Minute, 50*time.Millisecond)
		redisReplays(t, s, done)
		redisReplays(t, s, running)
	})
}
