//go:build unix

package crash_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// awaitReplica waits until the replica has all that the master has written so far.
func awaitReplica(t *testing.T, s *testenv.Sentinel) {
	offset := func(c *redis.Client) (n int64) {
		fmt.Sscan(c.InfoMap(t.Context(), "replication").Item("Replication", "master_repl_offset"), &n)
		return n
	}
	written, replica := offset(s.Master.Client()), s.Replica.Client()
	require.Positive(t, written)
	require.Eventually(t, func() bool { return offset(replica) >= written }, patience, 5*time.Millisecond)
}

func TestWithItsProtectionOffAFailoverRepeatsAnEffect(t *testing.T) {
	t.Parallel()
	sentinel := testenv.StartSentinel(t)
	client := redis.NewFailoverClient(&redis.FailoverOptions{SentinelAddrs: sentinel.Addrs, MasterName: sentinel.MasterName})
	defer client.Close()
	store := idempotency.NewRedisStore(client, idempotency.RedisConfig{NoReplicaWait: true, Remember: -1, Logger: quiet})
	guard, err := idempotency.New(store, idempotency.Config{Logger: quiet})
	require.NoError(t, err)
	effects := map[string]int{}
	pay := func(key string) {
		require.Eventually(t, func() bool {
			_, err := guard.Run(t.Context(), idempotency.Call{Front: "test", Key: key}, func(context.Context) idempotency.Result {
				effects[key]++
				return idempotency.Result{Status: 201}
			})
			return err == nil
		}, patience, 10*time.Millisecond)
	}

	pay("replicated")
	awaitReplica(t, sentinel)
	// A replica that is only paused would find the write in its socket later.
	require.NoError(t, sentinel.Replica.Signal(syscall.SIGSTOP))
	require.NoError(t, sentinel.Master.Client().ClientKillByFilter(t.Context(), "type", "replica").Err())
	pay("lost")
	pay("lost")
	require.Equal(t, map[string]int{"replicated": 1, "lost": 1}, effects)

	sentinel.Master.Kill()
	require.NoError(t, sentinel.Replica.Signal(syscall.SIGCONT))
	sentinel.FailOver()
	pay("replicated")
	pay("lost")
	assert.Equal(t, map[string]int{"replicated": 1, "lost": 2}, effects)
	assert.NoError(t, guard.Shutdown(t.Context()))
}

func TestOnlyAnEffectLaterThanTimeoutAndSettleIsRepeated(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		landsAfter time.Duration
		reconcile  bool
		want       int32
	}{
		"just in time":                {horizon - time.Millisecond, true, 1},
		"too late":                    {horizon + 100*time.Millisecond, true, 2},
		"too late, without Reconcile": {horizon + 100*time.Millisecond, false, 1},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
					idempotency.Config{Lease: lease, Timeout: timeout, Settle: settle, Logger: quiet})
				require.NoError(t, err)
				var effects atomic.Int32
				paid, payment := idempotency.Result{Status: 201}, idempotency.Call{Front: "test", Key: "invoice"}
				if tc.reconcile {
					payment.Reconcile = func(context.Context) (idempotency.Result, error) {
						if effects.Load() == 0 {
							return idempotency.Result{}, idempotency.ErrDidNotHappen
						}
						return paid, nil
					}
				}

				_, err = guard.Run(t.Context(), payment, func(context.Context) idempotency.Result {
					time.AfterFunc(tc.landsAfter, func() { effects.Add(1) }) // stuck on its way to the target
					return idempotency.Result{Effect: idempotency.EffectUnknown}
				})
				require.NoError(t, err)
				for range 2 * horizon / (10 * time.Millisecond) {
					time.Sleep(10 * time.Millisecond)
					guard.Run(t.Context(), payment, func(context.Context) idempotency.Result {
						effects.Add(1)
						return paid
					})
				}
				assert.Equal(t, tc.want, effects.Load())
			})
		})
	}
}
