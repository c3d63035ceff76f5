//go:build unix

package crash_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A failover has a Redis with replicas, and makes one of them a master.
type failover func(t *testing.T) (config storeConfig, failOver func())

func onSentinel(failOver func(*testenv.Sentinel)) failover {
	return func(t *testing.T) (storeConfig, func()) {
		s := testenv.StartSentinel(t)
		return sentinelConfig(s), func() { failOver(s) }
	}
}

func sentinelConfig(s *testenv.Sentinel) storeConfig {
	return storeConfig{Kind: "sentinel", Addrs: s.Addrs, Name: s.MasterName}
}

func onCluster(forced bool) failover {
	return func(t *testing.T) (storeConfig, func()) {
		c := testenv.StartRedisCluster(t)
		replica := c.StartReplica(c.Nodes[0])
		return storeConfig{Kind: "cluster", Addrs: append(c.Addrs, replica.Addr)}, func() {
			client, command := replica.Client(), []any{"cluster", "failover"}
			if forced {
				c.Nodes[0].Kill()
				command = append(command, "force")
			}
			// An election that fails is not repeated by itself.
			assert.Eventually(t, func() bool {
				promoted := strings.Contains(client.Info(t.Context(), "replication").Val(), "role:master")
				if !promoted {
					client.Do(t.Context(), command...)
				}
				return promoted
			}, patience, stepTime)
		}
	}
}

func TestAFailoverRepeatsNothing(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]failover{
		"sentinel-planned": onSentinel((*testenv.Sentinel).PlanFailOver),
		"sentinel-forced":  onSentinel((*testenv.Sentinel).FailOver),
		"cluster-planned":  onCluster(false),
		"cluster-forced":   onCluster(true),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			config, failOver := start(t)
			var after int
			// The replica has every claim, so servers may die with what they remember.
			schedule := plan(*faultCount/3, serverFaults)
			middle := len(schedule) / 2
			schedule[middle] = append(schedule[middle], fault{after: stepTime / 2, kind: kind{name: "failover", inject: func(w *world, _ fault) {
				assert.Eventually(t, func() bool { return w.ledger.invoicesRun() > 0 }, patience, 10*time.Millisecond, "the old master has records")
				failOver()
				after = w.ledger.invoicesRun()
			}}})
			// A fault that lies in wait for a run must not begin with the failover, as that may hold all claims.
			schedule[middle][0].stage = anyTime
			w := newWorld(t, scenario{
				setup:   setup{routes: bothRoutes, losesWrites: true, start: func(*testing.T) backing { return backing{config: config} }},
				intents: *intentCount, schedule: schedule,
			})
			w.mustHold()
			assert.Less(t, after, w.ledger.invoicesRun(), "the new master took claims")
		})
	}
}

// No server is killed or paused here: a lost record is put back only by one that remembers it, in time.
func TestARedisThatLosesWritesRepeatsNothing(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*testing.T, *testenv.Redis){
		"killed":  func(_ *testing.T, r *testenv.Redis) { r.Restart() },
		"flushed": func(t *testing.T, r *testenv.Redis) { assert.NoError(t, r.Client().FlushAll(t.Context()).Err()) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := testenv.StartRedis(t, "--save", "3600 1 300 100 60 10000") // the default
			loss := fault{after: stepTime / 2, kind: kind{name: "loss", inject: func(*world, fault) { lose(t, r) }}}
			snapshot := fault{kind: kind{name: "snapshot", inject: func(*world, fault) { assert.NoError(t, r.Client().Save(t.Context()).Err()) }}}
			// The first restart finds no snapshot, and the later ones an old one.
			schedule := []step{nil, {loss}}
			for range *faultCount / 12 {
				schedule = append(schedule, nil, step{snapshot}, step{loss})
			}
			newWorld(t, scenario{
				setup: setup{routes: []route{plain, reconciled, reconcileStep}, losesWrites: true, start: func(*testing.T) backing {
					return backing{config: storeConfig{Kind: "redis", Addrs: []string{r.Addr}}}
				}},
				intents: *intentCount, schedule: append(schedule, nil),
			}).mustHold("attempts refused: " + codeNotKept)
		})
	}
}
