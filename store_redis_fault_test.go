package idempotency_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testenv"
)

func TestRedisIsRightWhenRepliesAreLost(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		ctx, proxy := t.Context(), testenv.NewFaultProxy(t, addr)
		s, first := redisStoreOn(redisClientAt(t, proxy.Addr)), redisWrite()
		first.Lease = 0
		second := redisRival(first)
		for _, step := range []func() error{
			func() error { redisClaimed(t, s, first); return nil },
			func() error { return s.Release(ctx, first.ID, first.Owner) },
			func() error { redisClaimed(t, s, first); return nil },
			func() error { return s.Renew(ctx, first) },
			func() error { return s.TakeOver(ctx, first.Owner, second) },
			func() error { return s.Finish(ctx, second) },
			func() error { redisReplays(t, s, second); return nil },
			func() error { return s.Forget(ctx, second.ID, second.Owner) },
		} {
			dropped := proxy.DropReply(redisKey(first))
			require.NoError(t, step())
			<-dropped
		}
		_, err := s.Get(ctx, first.ID)
		assert.ErrorIs(t, err, idempotency.ErrNotFound)
	})
}

func TestRedisGivesOneClaimPerKeyWhenPipelinesAreSentAgain(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		proxy := testenv.NewFaultProxy(t, addr)
		s := redisStoreOn(redisClosing(t, redis.NewClient(&redis.Options{Addr: proxy.Addr, MaxRetries: 20, MinRetryBackoff: -1, MaxRetryBackoff: -1})))
		var wg sync.WaitGroup
		winners := make([]chan idempotency.Owner, 8)
		for i := range winners {
			w := redisWrite()
			winners[i] = make(chan idempotency.Owner, 8)
			proxy.DropReply(redisKey(w))
			for range cap(winners[i]) {
				wg.Go(func() {
					w := redisRival(w)
					if _, claimed, err := s.Claim(t.Context(), w); assert.NoError(t, err) && claimed {
						winners[i] <- w.Owner
					}
				})
			}
		}
		wg.Wait()
		for _, w := range winners {
			assert.Len(t, w, 1)
		}
	})
}

func TestRedisReturnsWithItsContextWhenTheServerNeverAnswers(t *testing.T) {
	proxy := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
	proxy.BlackHole()
	for name, client := range map[string]redis.UniversalClient{
		"single":  redis.NewClient(&redis.Options{Addr: proxy.Addr, ReadTimeout: -1}),
		"cluster": redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{proxy.Addr}, ReadTimeout: -1}),
	} {
		t.Run(name, func(t *testing.T) {
			s := redisStoreOn(redisClosing(t, client))
			calls := redisCalls(s, redisWrite())
			calls["Check"] = s.Check
			calls["ListUnfinished"] = func(ctx context.Context) error { _, _, err := s.ListUnfinished(ctx, "", 1); return err }
			for method, call := range calls {
				ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
				assert.ErrorIs(t, call(ctx), context.DeadlineExceeded, method)
				cancel()
			}
		})
	}
}

func TestRedisGoesOnPastDeadConnections(t *testing.T) {
	proxy := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
	s := redisStoreOn(redisClosing(t, redis.NewClient(&redis.Options{Addr: proxy.Addr, ReadTimeout: -1})))
	for range 6 {
		w := redisWrite()
		held := proxy.Hold(redisKey(w))
		ctx, cancel := context.WithCancel(t.Context())
		go func() { <-held.Caught; cancel() }()
		_, _, err := s.Claim(ctx, w)
		require.ErrorIs(t, err, context.Canceled)
	}
	redisClaimed(t, s, redisWrite())
}

// go-redis leaves a pipeline's commands without an error if it gets no connection.
func TestRedisNeverTakesNoConnectionForAnAnswer(t *testing.T) {
	server := testenv.StartMiniredis(t)
	server.RequireAuth("right")
	down := testenv.NewFaultProxy(t, server.Addr())
	down.Down()
	for want, opt := range map[string]*redis.Options{
		"WRONGPASS": {Addr: server.Addr(), Password: "wrong"},
		"refused":   {Addr: down.Addr, MaxRetries: -1, DialerRetries: 1},
	} {
		s := redisStoreOn(redisClosing(t, redis.NewClient(opt)))
		var wg sync.WaitGroup
		for range 8 {
			for method, call := range redisCalls(s, redisWrite()) {
				wg.Go(func() { assert.ErrorContains(t, call(t.Context()), want, method) })
			}
		}
		wg.Wait()
		_, _, err := s.ListUnfinished(t.Context(), "", 1)
		assert.ErrorContains(t, err, want)
	}
}

func TestRedisAtMaxmemoryRefusesOnlyNewKeys(t *testing.T) {
	ctx, client := t.Context(), testenv.StartRedis(t).Client()
	s, done, lapsed := redisStoreOn(client), redisWrite(), redisWrite()
	require.NoError(t, s.Finish(ctx, done))
	running := redisClaimed(t, s, redisWrite())
	lapsed.Lease = 0
	redisClaimed(t, s, lapsed)
	require.NoError(t, client.ConfigSet(ctx, "maxmemory", "1").Err())

	refused := redisWrite()
	_, _, err := s.Claim(ctx, refused)
	assert.ErrorIs(t, err, idempotency.ErrStoreFull)
	_, err = s.Get(ctx, refused.ID)
	assert.ErrorIs(t, err, idempotency.ErrNotFound)

	redisReplays(t, s, done)
	redisClaimed(t, s, running)
	held, _, err := s.Claim(ctx, redisRival(running))
	require.NoError(t, err)
	assert.Equal(t, running.Owner, held.Owner)
	assert.ElementsMatch(t, []idempotency.ID{running.ID, lapsed.ID}, redisListed(t, s, ""))

	assert.NoError(t, s.TakeOver(ctx, lapsed.Owner, redisRival(lapsed)))
	assert.NoError(t, s.Renew(ctx, running))
	for _, w := range []idempotency.Write{running, redisWrite()} {
		w.Data = make([]byte, 1<<16)
		require.NoError(t, s.Finish(ctx, w))
		redisReplays(t, s, w)
	}
}

func TestRedisSurvivesARestartThatForgetsScripts(t *testing.T) {
	ctx, server := t.Context(), testenv.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	s, done := redisStoreOn(server.Client()), redisWrite()
	require.NoError(t, s.Finish(ctx, done))
	var running []idempotency.Write
	for range 60 {
		running = append(running, redisClaimed(t, s, redisWrite()))
	}
	var listed []idempotency.ID
	page, cursor, err := s.ListUnfinished(ctx, "", 30)
	require.NoError(t, err)
	require.NotEmpty(t, cursor)
	for _, r := range page {
		listed = append(listed, r.ID)
	}

	server.Restart()
	redisReplays(t, s, done)
	listed = append(listed, redisListed(t, s, cursor)...)
	for _, w := range running {
		assert.True(t, slices.Contains(listed, w.ID), "a listing across the restart missed %v", w.ID)
	}
	require.NoError(t, s.Finish(ctx, running[0]))
	redisReplays(t, s, running[0])
}
