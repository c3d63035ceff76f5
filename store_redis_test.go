package idempotency_test

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"log/slog"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testenv"
)

func redisClosing[C redis.UniversalClient](t testing.TB, client C) C {
	t.Cleanup(func() { client.Close() })
	return client
}

func redisClientAt(t testing.TB, addr string) *redis.Client {
	return redisClosing(t, redis.NewClient(&redis.Options{Addr: addr}))
}

func redisStoreOn(client redis.UniversalClient) *idempotency.RedisStore {
	return idempotency.NewRedisStore(client, idempotency.RedisConfig{Logger: slog.New(slog.DiscardHandler)})
}

func redisKey(w idempotency.Write) string { return "idem:" + w.ID.String() }

func redisWrite() idempotency.Write {
	w := idempotency.Write{Data: []byte("data\x00\xff"), Lease: time.Hour, TTL: 24 * time.Hour}
	rand.Read(w.ID[:])
	return redisRival(w)
}

func redisRival(w idempotency.Write) idempotency.Write {
	rand.Read(w.Owner[:])
	return w
}

func redisClaimed(t testing.TB, s idempotency.Store, w idempotency.Write) idempotency.Write {
	t.Helper()
	_, claimed, err := s.Claim(t.Context(), w)
	require.NoError(t, err)
	require.True(t, claimed)
	return w
}

func redisReplays(t testing.TB, s idempotency.Store, w idempotency.Write) {
	t.Helper()
	held, claimed, err := s.Claim(t.Context(), redisRival(w))
	require.NoError(t, err)
	assert.False(t, claimed)
	assert.Equal(t, idempotency.Record{ID: w.ID, Owner: w.Owner, Data: w.Data, Done: true}, held)
}

// redisListed returns the ids in a listing from cursor to its end.
func redisListed(t testing.TB, s idempotency.Store, cursor string) (ids []idempotency.ID) {
	t.Helper()
	for range 10000 {
		page, next, err := s.ListUnfinished(t.Context(), cursor, 10)
		require.NoError(t, err)
		for _, r := range page {
			ids = append(ids, r.ID)
		}
		if cursor = next; next == "" {
			return ids
		}
	}
	require.Fail(t, "the listing does not end")
	return nil
}

// redisCalls returns a call of each method that is about one record.
func redisCalls(s idempotency.Store, w idempotency.Write) map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"Claim":    func(ctx context.Context) error { _, _, err := s.Claim(ctx, w); return err },
		"Get":      func(ctx context.Context) error { _, err := s.Get(ctx, w.ID); return err },
		"Renew":    func(ctx context.Context) error { return s.Renew(ctx, w) },
		"Finish":   func(ctx context.Context) error { return s.Finish(ctx, w) },
		"Release":  func(ctx context.Context) error { return s.Release(ctx, w.ID, w.Owner) },
		"TakeOver": func(ctx context.Context) error { return s.TakeOver(ctx, w.Owner, redisRival(w)) },
		"Forget":   func(ctx context.Context) error { return s.Forget(ctx, w.ID, w.Owner) },
	}
}

// A redisHook sees each round trip before it is made.
type redisHook func(cmds []redis.Cmder)

func (redisHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h redisHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		h([]redis.Cmder{cmd})
		return next(ctx, cmd)
	}
}

func (h redisHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		h(cmds)
		return next(ctx, cmds)
	}
}

func TestRedisValuesKeepTheirFormat(t *testing.T) {
	const (
		key   = "idem:01020000000000000000000000000000"
		owner = "aabb0000000000000000000000000000"
		// A TTL of a day and a lease of an hour, then the age.
		unfinished = "0175" + owner + "000005265c00" + "00000036ee80"
	)
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		ctx, client := t.Context(), redisClientAt(t, addr)
		s := redisStoreOn(client)
		stored := func() string { return hex.EncodeToString([]byte(client.Get(ctx, key).Val())) }
		w := redisClaimed(t, s, idempotency.Write{
			ID: idempotency.ID{1, 2}, Owner: idempotency.Owner{0xaa, 0xbb},
			Data: []byte("hi"), Lease: time.Hour, TTL: 24 * time.Hour,
		})
		assert.Equal(t, unfinished+"000000000000"+"6869", stored())

		// Written half an hour ago, at the age of 2^40 ms.
		value, err := hex.DecodeString(unfinished + "010000000000" + "6869")
		require.NoError(t, err)
		require.NoError(t, client.Set(ctx, key, value, w.TTL-30*time.Minute).Err())
		for _, lease := range []time.Duration{30 * time.Minute, time.Hour} {
			r, err := s.Get(ctx, w.ID)
			require.NoError(t, err)
			assert.InDelta(t, lease, r.Lease, float64(time.Minute))
			assert.InDelta(t, 1<<40*time.Millisecond+30*time.Minute, r.Age, float64(time.Minute))
			require.NoError(t, s.Renew(ctx, w))
		}

		require.NoError(t, s.Finish(ctx, w))
		assert.Equal(t, "0164"+owner+"6869", stored())
	})
}

func TestRedisKeepsTheLongestDurations(t *testing.T) {
	s, w := redisStoreOn(testenv.StartRedis(t).Client()), redisWrite()
	w.Lease, w.TTL = math.MaxInt64, math.MaxInt64
	require.NoError(t, s.Renew(t.Context(), redisClaimed(t, s, w)))
	r, err := s.Get(t.Context(), w.ID)
	require.NoError(t, err)
	assert.InDelta(t, w.Lease, r.Lease, float64(time.Minute))
	assert.Less(t, r.Age, time.Minute)
}

func TestRedisNeverOverwritesWhatItCannotRead(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		ctx, client := t.Context(), redisClientAt(t, addr)
		s := redisStoreOn(client)
		pad := strings.Repeat("\x00", 40)
		for name, plant := range map[string][]any{
			"a foreign value":       {"set", "somebody else's text, long enough to be a record", "ex", 3600},
			"an empty value":        {"set", "", "ex", 3600},
			"a newer format":        {"set", "\x02d" + pad, "ex", 3600},
			"an unknown state":      {"set", "\x01x" + pad, "ex", 3600},
			"done, cut short":       {"set", "\x01d" + pad[:15], "ex", 3600},
			"unfinished, cut short": {"set", "\x01u" + pad[:33], "ex", 3600},
			"unfinished, no expiry": {"set", "\x01u" + pad},
			"the wrong type":        {"rpush", "item"},
		} {
			t.Run(name, func(t *testing.T) {
				w := redisWrite()
				require.NoError(t, client.Do(ctx, append([]any{plant[0], redisKey(w)}, plant[1:]...)...).Err())
				before := client.Get(ctx, redisKey(w)).String()
				for method, call := range redisCalls(s, w) {
					err := call(ctx)
					assert.ErrorIs(t, err, idempotency.ErrRecordUnreadable, method)
					assert.ErrorContains(t, err, redisKey(w), method)
				}
				assert.Equal(t, before, client.Get(ctx, redisKey(w)).String())
				assert.Contains(t, redisListed(t, s, ""), w.ID)
			})
		}
	})
}

func TestRedisReplaysAResultThatWasMadePermanent(t *testing.T) {
	client := redisClientAt(t, testenv.StartMiniredis(t).Addr())
	s, w := redisStoreOn(client), redisWrite()
	require.NoError(t, s.Finish(t.Context(), w))
	require.True(t, client.Persist(t.Context(), redisKey(w)).Val())
	redisReplays(t, s, w)
}

func TestRedisPrefixesAreText(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		client, shared := redisClientAt(t, addr), redisWrite()
		own := make(map[*idempotency.RedisStore]idempotency.ID)
		for _, prefix := range []string{"a", "a0", "ab", "a*", "a?", "a[b]", `a\`, `a\b`, "a[", "{a}", "é \n"} {
			s := idempotency.NewRedisStore(client, idempotency.RedisConfig{Prefix: prefix})
			redisClaimed(t, s, redisRival(shared))
			own[s] = redisClaimed(t, s, redisWrite()).ID
			for _, stranger := range []string{"note", strings.Repeat("z", 32), strings.Repeat("A", 32)} {
				require.NoError(t, client.Set(t.Context(), prefix+stranger, "v", 0).Err())
			}
		}
		for s, id := range own {
			assert.ElementsMatch(t, []idempotency.ID{shared.ID, id}, redisListed(t, s, ""))
		}
	})
}

func TestRedisTakesOneRoundTripToClaimSaveOrReplay(t *testing.T) {
	client, w := redisClientAt(t, testenv.StartMiniredis(t).Addr()), redisWrite()
	var mu sync.Mutex
	var trips []string
	client.AddHook(redisHook(func(cmds []redis.Cmder) {
		mu.Lock()
		defer mu.Unlock()
		if strings.Contains(cmds[0].String(), redisKey(w)) {
			trips = append(trips, cmds[0].Name())
		}
	}))
	s := redisStoreOn(client)
	require.NoError(t, s.Finish(t.Context(), redisWrite()))
	require.NoError(t, s.Finish(t.Context(), redisClaimed(t, s, w)))
	redisReplays(t, s, w)
	assert.Equal(t, []string{"set", "evalsha", "set"}, trips)
}

func TestRedisRefusesWhatItCannotUse(t *testing.T) {
	addr := testenv.StartMiniredis(t).Addr()
	for want, client := range map[string]redis.UniversalClient{
		"nil":  nil,
		"Ring": redisClosing(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": addr}})),
	} {
		s := redisStoreOn(client)
		for method, call := range redisCalls(s, redisWrite()) {
			assert.ErrorContains(t, call(t.Context()), want, method)
		}
		assert.ErrorContains(t, s.Check(t.Context()), want)
	}
	for _, cursor := range []string{"x", "0", "0-0-0-0", "1-1-1-1 ", "1-1-1--1"} {
		_, _, err := redisStoreOn(redisClientAt(t, addr)).ListUnfinished(t.Context(), cursor, 1)
		assert.ErrorContains(t, err, "not a cursor")
	}
}
