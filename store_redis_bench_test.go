package idempotency_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testenv"
)

// BenchmarkRedisStore sets the store beside the least that a plain client must
// do, one call at a time: a SET and a script for a first run, a GET for a replay.
func BenchmarkRedisStore(b *testing.B) {
	client := redisClosing(b, redis.NewClient(&redis.Options{Addr: testenv.StartRedis(b).Addr, PoolSize: 64}))
	s, done := redisStoreOn(client), redisWrite()
	done.Data = make([]byte, 300)
	require.NoError(b, s.Finish(b.Context(), done))
	save := redis.NewScript(`if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2], 'PX', 86400000) end return 1`)
	require.NoError(b, save.Load(b.Context(), client).Err())
	var ids atomic.Uint64
	fresh := func() idempotency.Write {
		w := done
		binary.BigEndian.PutUint64(w.ID[:], ids.Add(1))
		return w
	}

	for _, goroutines := range []int{1, 64} {
		for _, bc := range []struct {
			name string
			call func(context.Context) error
		}{
			{"first/floor", func(ctx context.Context) error {
				key := redisKey(fresh())
				if err := client.SetArgs(ctx, key, "owner", redis.SetArgs{Mode: "NX", TTL: time.Hour}).Err(); err != nil {
					return err
				}
				return save.EvalSha(ctx, client, []string{key}, "owner", done.Data).Err()
			}},
			{"first/store", func(ctx context.Context) error {
				w := fresh()
				w.Data = done.Data[:64]
				if _, _, err := s.Claim(ctx, w); err != nil {
					return err
				}
				w.Data = done.Data
				return s.Finish(ctx, w)
			}},
			{"replay/floor", func(ctx context.Context) error { return client.Get(ctx, redisKey(done)).Err() }},
			{"replay/store", func(ctx context.Context) error {
				w := done
				w.Data = done.Data[:64]
				_, _, err := s.Claim(ctx, w)
				return err
			}},
		} {
			b.Run(fmt.Sprintf("goroutines=%d/%s", goroutines, bc.name), func(b *testing.B) {
				b.ReportAllocs()
				var started atomic.Int64
				var wg sync.WaitGroup
				for range goroutines {
					wg.Go(func() {
						ctx, cancel := context.WithCancel(b.Context())
						defer cancel()
						for started.Add(1) <= int64(b.N) {
							if err := bc.call(ctx); err != nil {
								b.Error(err)
								return
							}
						}
					})
				}
				wg.Wait()
			})
		}
	}
}
