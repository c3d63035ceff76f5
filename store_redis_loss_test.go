//go:build unix

package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A redisFleet is guards on one Redis, each with a client of its own, that count the runs of each key.
type redisFleet struct {
	t       *testing.T
	connect func() redis.UniversalClient
	store   idempotency.RedisConfig
	log     logBook

	mu   sync.Mutex
	runs map[string]int
}

func newRedisFleet(t *testing.T, connect func() redis.UniversalClient) *redisFleet {
	return &redisFleet{t: t, connect: connect, runs: make(map[string]int)}
}

func redisFleetAt(t *testing.T, addr string) *redisFleet {
	return newRedisFleet(t, func() redis.UniversalClient { return redis.NewClient(&redis.Options{Addr: addr}) })
}

type redisGuard struct {
	*idempotency.Guard
	http.Handler
}

func (f *redisFleet) start(cfg idempotency.Config) redisGuard {
	store := f.store
	store.Logger, cfg.Logger = f.log.logger(), f.log.logger()
	g := newGuard(f.t, idempotency.NewRedisStore(redisClosing(f.t, f.connect()), store), cfg)
	return redisGuard{g, g.Middleware(idempotency.Route{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.runs[r.Header.Get("Idempotency-Key")]++
	}))}
}

func (f *redisFleet) said(words string) int { return strings.Count(f.log.String(), words) }

func (f *redisFleet) assertNoRepeat() {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	for key, runs := range f.runs {
		assert.Equal(f.t, 1, runs, key)
	}
}

func (in redisGuard) write(key string) answer { return serve(in, post("/", key, "")) }

func (in redisGuard) writeAll(t *testing.T, name string) (keys []string) {
	t.Helper()
	for i := range 30 {
		keys = append(keys, fmt.Sprint(name, i))
		got := in.write(keys[i])
		require.Equal(t, 200, got.status, got.body)
	}
	return keys
}

// retryAll sends each key, all at once, until the store has answered for it.
func (in redisGuard) retryAll(t *testing.T, keys []string) {
	var wg sync.WaitGroup
	for _, key := range keys {
		wg.Go(func() {
			assert.Eventually(t, func() bool { return in.write(key).status != 503 }, patience, 10*time.Millisecond, key)
		})
	}
	wg.Wait()
}

func (in redisGuard) awaitWrites(t *testing.T) {
	t.Helper()
	require.Eventually(t, func() bool { return in.write(redisWrite().ID.String()).status == 200 }, patience, 10*time.Millisecond)
}

const toldOfLoss = "the store has lost records"

func TestRedisThatLosesRecordsRepeatsNothing(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*testenv.Redis){
		"killed":  (*testenv.Redis).Restart,
		"flushed": func(r *testenv.Redis) { r.Client().FlushAll(t.Context()) },
	} {
		for _, snapshot := range []bool{false, true} {
			t.Run(fmt.Sprint(name, ", with a snapshot: ", snapshot), func(t *testing.T) {
				t.Parallel()
				server := testenv.StartRedis(t)
				f := redisFleetAt(t, server.Addr)
				a, idle := f.start(idempotency.Config{}), f.start(idempotency.Config{})
				keys := a.writeAll(t, "early")
				idle.awaitWrites(t)
				if snapshot {
					require.NoError(t, server.Client().Save(t.Context()).Err())
				}
				keys = append(keys, a.writeAll(t, "late")...)
				assert.Empty(t, f.log.String(), "a new store is no loss")

				lose(server)
				idle.retryAll(t, keys)
				assert.Equal(t, "response_not_kept", idle.write("late0").header.Get("Idempotency-Error"))
				a.awaitWrites(t)
				f.assertNoRepeat()
				assert.Equal(t, 1, f.said(toldOfLoss), f.log.String())
			})
		}
	}
}

func TestRedisHoldsANewInstanceForThoseThatRemember(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	f := redisFleetAt(t, server.Addr)
	keys := f.start(idempotency.Config{}).writeAll(t, "k")
	require.NoError(t, server.Client().FlushAll(t.Context()).Err())
	f.start(idempotency.Config{}).retryAll(t, keys)
	f.assertNoRepeat()
}

func TestRedisNeverSaysThatARecordIsAbsentBeforeItsMarkIsBack(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	store := idempotency.NewRedisStore(redisClosing(t, redis.NewClient(&redis.Options{Addr: server.Addr})), idempotency.RedisConfig{})
	w := redisWrite()
	t.Cleanup(store.OnLoss(func(ctx context.Context, _ idempotency.Loss) error { return store.Finish(ctx, w) }))
	for range 2 {
		_, err := store.Get(t.Context(), w.ID)
		require.NoError(t, err)
		require.NoError(t, server.Client().FlushAll(t.Context()).Err())
	}
}

// A twoPoolClient sends pipelines over connections of their own, as newer releases of go-redis do.
// While it is deaf it cannot ask for the state, so a pipeline is the first to meet a new server.
type twoPoolClient struct {
	*redis.Client
	pipelines *redis.Client
	deaf      atomic.Bool
	checks    atomic.Int64
}

func (c *twoPoolClient) Pipeline() redis.Pipeliner { return c.pipelines.Pipeline() }

func (c *twoPoolClient) Do(ctx context.Context, args ...any) *redis.Cmd {
	if c.deaf.Load() {
		return redis.NewCmdResult(nil, errors.New("the client is deaf"))
	}
	defer c.checks.Add(1)
	return c.Client.Do(ctx, args...)
}

// redisGrantsNothing checks that s neither claims a lost record's key, nor says that it is free.
func redisGrantsNothing(t *testing.T, s idempotency.Store, lost idempotency.Write) {
	t.Helper()
	for _, name := range []string{"Get", "Claim"} {
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		err := redisCalls(s, redisRival(lost))[name](ctx)
		cancel()
		assert.Error(t, err, name)
		assert.NotErrorIs(t, err, idempotency.ErrNotFound, name)
	}
}

func TestRedisThatIsBackFromASnapshotGrantsNothingBeforeItIsChecked(t *testing.T) {
	t.Parallel()
	for name, goBack := range map[string]func(*testenv.Redis){
		"as a new process":    (*testenv.Redis).Restart,
		"in the same process": func(r *testenv.Redis) { r.Client().Do(t.Context(), "swapdb", 0, 1) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := testenv.StartRedis(t)
			client := &twoPoolClient{Client: server.Client(), pipelines: server.Client()}
			s := redisStoreOn(client)
			t.Cleanup(s.OnLoss(func(context.Context, idempotency.Loss) error { return nil }))
			redisClaimed(t, s, redisWrite())
			require.NoError(t, client.Save(t.Context()).Err())
			for _, key := range client.Keys(t.Context(), "*").Val() {
				require.NoError(t, client.Copy(t.Context(), key, key, 1, true).Err())
			}
			lost := redisClaimed(t, s, redisWrite())
			// The store has taken in one check by the time that it sends the next.
			checks := client.checks.Load()
			require.Eventually(t, func() bool { return client.checks.Load() > checks+2 }, patience, time.Millisecond)

			client.deaf.Store(true)
			goBack(server)
			redisGrantsNothing(t, s, lost)
		})
	}
}

func TestRedisThatRestartsWithAllItsRecordsTellsOfNoLoss(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	f := redisFleetAt(t, server.Addr)
	a := f.start(idempotency.Config{})
	a.writeAll(t, "k")
	server.Restart()
	a.awaitWrites(t)
	assert.True(t, a.write("k0").replayed())
	assert.Zero(t, f.said(toldOfLoss))
}

func TestRedisThatIsFullStillGetsItsMarksAndTellsOfTheLoss(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	f := redisFleetAt(t, server.Addr)
	a := f.start(idempotency.Config{})
	serve(a.Middleware(idempotency.Route{})(http.HandlerFunc(byKey)), post("/", "lost", ""))
	require.NoError(t, server.Client().ConfigSet(t.Context(), "maxmemory", "1").Err())
	require.NoError(t, server.Client().FlushAll(t.Context()).Err())
	require.Eventually(t, func() bool { return f.said(toldOfLoss) == 1 }, patience, 10*time.Millisecond)
	drain(t, a.Guard)

	require.NoError(t, server.Client().ConfigSet(t.Context(), "maxmemory", "0").Err())
	next := f.start(idempotency.Config{})
	next.awaitWrites(t)
	mark, err := next.Lookup(t.Context(), idempotency.RecordID("", "lost"))
	require.NoError(t, err)
	assert.NotEqual(t, idempotency.StateDone, mark.State)
}

func TestRedisAndGuardsThatAllRestartRepeatNothingInTheJournal(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	journal, err := idempotency.OpenFileJournal(filepath.Join(t.TempDir(), "journal"), idempotency.FileJournalConfig{})
	require.NoError(t, err)
	t.Cleanup(func() { journal.Close() })
	f, cfg := redisFleetAt(t, server.Addr), idempotency.Config{Journal: journal}
	old := f.start(cfg)
	keys := old.writeAll(t, "k")
	drain(t, old.Guard)

	server.Restart()
	f.start(idempotency.Config{}).awaitWrites(t) // the first to come back has no journal
	f.start(cfg).retryAll(t, keys)
	f.assertNoRepeat()
	assert.Equal(t, 1, f.said(toldOfLoss))
}

func TestRedisHoldsClaimsAndReadsButNotReplaysUntilARestorerDies(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	s, done, lapsed := redisStoreOn(server.Client()), redisWrite(), redisWrite()
	t.Cleanup(s.OnLoss(func(context.Context, idempotency.Loss) error { return nil }))
	require.NoError(t, s.Finish(t.Context(), done))
	lapsed.Lease = 0
	redisClaimed(t, s, lapsed)

	restoring := make(chan struct{})
	dying := server.Client()
	stop := redisStoreOn(dying).OnLoss(func(ctx context.Context, _ idempotency.Loss) error {
		close(restoring)
		<-ctx.Done()
		return ctx.Err()
	})
	defer stop()
	<-restoring
	fresh := redisWrite()
	for _, call := range []func(context.Context) error{redisCalls(s, lapsed)["TakeOver"], redisCalls(s, fresh)["Claim"], redisCalls(s, done)["Get"]} {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		assert.ErrorIs(t, call(ctx), context.DeadlineExceeded)
		cancel()
	}
	redisReplays(t, s, done)
	_, err := redisStoreOn(server.Client()).Get(t.Context(), fresh.ID) // one that does not watch is not held
	assert.ErrorIs(t, err, idempotency.ErrNotFound)

	require.NoError(t, dying.Close())
	assert.NoError(t, s.TakeOver(t.Context(), lapsed.Owner, redisRival(lapsed)))
	redisClaimed(t, s, fresh)
}

func TestRedisIsNotHeldForAGuardThatHasStopped(t *testing.T) {
	t.Parallel()
	client := testenv.StartRedis(t).Client()
	restorers := func() string { return client.Get(t.Context(), "idem:state").Val() }
	restoring := make(chan struct{})
	stop := redisStoreOn(client).OnLoss(func(ctx context.Context, _ idempotency.Loss) error {
		close(restoring)
		<-ctx.Done()
		return ctx.Err()
	})
	<-restoring
	require.Contains(t, restorers(), `"restorers":{"`)
	stop()
	assert.Eventually(t, func() bool { return strings.Contains(restorers(), `"restorers":{}`) }, patience, 10*time.Millisecond)
}

func TestRedisIsLeftAloneAfterShutdown(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	client := server.Client()
	var trips atomic.Int64
	client.AddHook(redisHook(func([]redis.Cmder) { trips.Add(1) }))
	in := newRedisFleet(t, func() redis.UniversalClient { return client }).start(idempotency.Config{})
	in.awaitWrites(t)
	drain(t, in.Guard)
	assert.Eventually(t, func() bool {
		before := trips.Load()
		time.Sleep(500 * time.Millisecond)
		return trips.Load() == before
	}, patience, time.Millisecond)
}

// writeThrough has two guards write while failOver runs, and then retries each key on the other.
func (f *redisFleet) writeThrough(failOver func()) {
	guards := [...]redisGuard{f.start(idempotency.Config{Wait: -1}), f.start(idempotency.Config{Wait: -1})}
	var keys [len(guards)][]string
	var over atomic.Bool
	var wg sync.WaitGroup
	for i, in := range guards {
		keys[i] = in.writeAll(f.t, fmt.Sprint("before", i, "-"))
		wg.Go(func() {
			for n := 0; !over.Load(); n++ {
				key := fmt.Sprint("during", i, "-", n)
				keys[i] = append(keys[i], key)
				in.write(key)
				time.Sleep(20 * time.Millisecond)
			}
		})
	}
	failOver()
	for _, in := range guards {
		in.awaitWrites(f.t)
	}
	over.Store(true)
	wg.Wait()
	guards[0].retryAll(f.t, keys[1])
	guards[1].retryAll(f.t, keys[0])
	f.assertNoRepeat()
}

// lagAndKill kills a master whose replica lacks its last writes.
func lagAndKill(t *testing.T, master, replica *testenv.Redis) {
	require.NoError(t, replica.Signal(syscall.SIGSTOP))
	// More than the sockets' buffers hold, so that later writes stay with the master.
	require.NoError(t, master.Client().Publish(t.Context(), "filler", make([]byte, 32<<20)).Err())
	time.Sleep(500 * time.Millisecond)
	master.Kill()
	require.NoError(t, replica.Signal(syscall.SIGCONT))
}

// Each failover is also run with guards that remember nothing, where only the wait for replicas protects.
func eachMemory(t *testing.T, name string, test func(*testing.T, idempotency.RedisConfig)) {
	for _, remember := range []int{0, -1} {
		t.Run(fmt.Sprint(name, ", Remember: ", remember), func(t *testing.T) {
			t.Parallel()
			test(t, idempotency.RedisConfig{Remember: remember})
		})
	}
}

func TestRedisSentinelFailoverRepeatsNothing(t *testing.T) {
	t.Parallel()
	for name, failOver := range map[string]func(*testing.T, *testenv.Sentinel){
		"planned": func(_ *testing.T, s *testenv.Sentinel) { s.PlanFailOver() },
		"forced, with a lagging replica": func(t *testing.T, s *testenv.Sentinel) {
			lagAndKill(t, s.Master, s.Replica)
			s.FailOver()
		},
	} {
		eachMemory(t, name, func(t *testing.T, cfg idempotency.RedisConfig) {
			s := testenv.StartSentinel(t)
			f := newRedisFleet(t, func() redis.UniversalClient {
				return redis.NewFailoverClient(&redis.FailoverOptions{MasterName: s.MasterName, SentinelAddrs: s.Addrs})
			})
			f.store = cfg
			f.writeThrough(func() { failOver(t, s) })
			assert.NotZero(t, f.said("has 0 replicas"), f.log.String())
		})
	}
}

func TestRedisClusterFailoverRepeatsNothing(t *testing.T) {
	t.Parallel()
	for name, command := range map[string][]any{"planned": {"cluster", "failover"}, "forced, with a lagging replica": {"cluster", "failover", "takeover"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := testenv.StartRedisCluster(t)
			replica := c.StartReplica(c.Nodes[0])
			f := newRedisFleet(t, func() redis.UniversalClient { return redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs}) })
			f.writeThrough(func() {
				if name != "planned" {
					lagAndKill(t, c.Nodes[0], replica)
				}
				admin := replica.Client()
				require.NoError(t, admin.Do(t.Context(), command...).Err())
				require.Eventually(t, func() bool {
					return strings.Contains(admin.Info(t.Context(), "replication").Val(), "role:master")
				}, patience, 10*time.Millisecond)
			})
		})
	}
}

func TestRedisClusterThatLosesOneMastersRecordsRepeatsNothing(t *testing.T) {
	t.Parallel()
	c := testenv.StartRedisCluster(t)
	f := newRedisFleet(t, func() redis.UniversalClient { return redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs}) })
	a, idle := f.start(idempotency.Config{}), f.start(idempotency.Config{})
	keys := a.writeAll(t, "k")
	require.NoError(t, c.Nodes[1].Client().FlushAll(t.Context()).Err())
	idle.retryAll(t, keys)
	f.assertNoRepeat()
	assert.Equal(t, 1, f.said(toldOfLoss))
}

// A retry's own key is mostly on another master than the record that lists its other spellings.
func TestRedisClusterThatLosesOneMastersRecordsRunsNoOtherSpelling(t *testing.T) {
	t.Parallel()
	c := testenv.StartRedisCluster(t)
	f := newRedisFleet(t, func() redis.UniversalClient { return redis.NewClusterClient(&redis.ClusterOptions{Addrs: c.Addrs}) })
	var runs atomic.Int64
	payAll := func(in redisGuard, spelling string, want int) {
		h := in.Middleware(byInvoice)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { runs.Add(1) }))
		var wg sync.WaitGroup
		for i := range 60 {
			wg.Go(func() {
				var got answer
				assert.Eventually(t, func() bool {
					got = serve(h, invoiceNamed(fmt.Sprintf(spelling, i)))
					return got.status != 503
				}, patience, time.Millisecond)
				assert.Equal(t, want, got.status, got.body)
			})
		}
		wg.Wait()
	}
	a, idle := f.start(idempotency.Config{}), f.start(idempotency.Config{})
	payAll(a, `"A-%d"`, 200)
	idle.awaitWrites(t)
	require.NoError(t, c.Nodes[1].Client().FlushAll(t.Context()).Err())
	payAll(idle, `"a-%d"`, 422)
	assert.EqualValues(t, 60, runs.Load())
}

func TestRedisStartsWorkOnlyOnceEveryReplicaHasTheClaim(t *testing.T) {
	t.Parallel()
	master := testenv.StartRedis(t)
	master.StartReplica()
	slow := master.StartReplica()
	s, done, lapsed := redisStoreOn(master.Client()), redisWrite(), redisWrite()
	require.NoError(t, s.Finish(t.Context(), redisClaimed(t, s, done)))
	lapsed.Lease = 0
	redisClaimed(t, s, lapsed)

	require.NoError(t, slow.Signal(syscall.SIGSTOP))
	var wg sync.WaitGroup
	for _, call := range []func(context.Context) error{redisCalls(s, redisWrite())["Claim"], redisCalls(s, lapsed)["TakeOver"]} {
		wg.Go(func() { assert.ErrorContains(t, call(t.Context()), "only 1 of 2 replicas") })
	}
	redisReplays(t, s, done)
	redisClaimed(t, idempotency.NewRedisStore(master.Client(), idempotency.RedisConfig{NoReplicaWait: true}), redisWrite())
	wg.Wait()
}

func TestRedisGoesOnWhenItsOnlyReplicaHasGone(t *testing.T) {
	t.Parallel()
	master := testenv.StartRedis(t)
	replica, f := master.StartReplica(), redisFleetAt(t, master.Addr)
	a := f.start(idempotency.Config{})
	a.awaitWrites(t)
	replica.Kill()
	// It may have been promoted, for all that an instance can tell, also one that never saw it.
	refused(t, f.start(idempotency.Config{}).write("k"), 503, "store_unavailable")
	a.awaitWrites(t)
	assert.NotZero(t, f.said("has 0 replicas"))
	assert.Equal(t, 200, a.write("k").status, "the claim was withdrawn")
}

func TestRedisSaysOnceWhatItCannotProtect(t *testing.T) {
	t.Parallel()
	denying := func(t *testing.T, rules ...any) string {
		server := testenv.StartRedis(t)
		server.StartReplica()
		require.NoError(t, server.Client().Do(t.Context(), append([]any{"acl", "setuser", "default"}, rules...)...).Err())
		return server.Addr
	}
	for name, tc := range map[string]struct {
		start func(*testing.T) string
		says  string
	}{
		"miniredis": {func(t *testing.T) string { return testenv.StartMiniredis(t).Addr() }, "does not answer INFO"},
		"no INFO":   {func(t *testing.T) string { return denying(t, "-info") }, "does not answer INFO"},
		"no such commands": {func(t *testing.T) string {
			return testenv.StartRedis(t, "--rename-command", "info", "", "--rename-command", "wait", "").Addr
		}, "does not answer INFO"},
		"an ACL without WAIT": {func(t *testing.T) string {
			return denying(t, "resetkeys", "~idem:*", "-@all", "+ping", "+select", "+info", "+scan", "+get", "+set", "+del", "+pttl",
				"+pexpireat", "+time", "+persist", "+renamenx", "+eval", "+evalsha")
		}, "refuses WAIT"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := redisFleetAt(t, tc.start(t))
			a := f.start(idempotency.Config{})
			a.retryAll(t, a.writeAll(t, "k"))
			f.assertNoRepeat()
			assert.Equal(t, 1, f.said(tc.says), f.log.String())
			assert.Equal(t, 1, f.said("\n"), f.log.String())
		})
	}
}

func TestRedisWithoutReplicasTakesNoMoreRoundTripsForAGuard(t *testing.T) {
	client := testenv.StartRedis(t).Client()
	var trips atomic.Int64
	w := redisWrite()
	client.AddHook(redisHook(func(cmds []redis.Cmder) {
		if strings.Contains(cmds[0].String(), redisKey(w)) {
			trips.Add(1)
		}
	}))
	s := redisStoreOn(client)
	t.Cleanup(s.OnLoss(func(context.Context, idempotency.Loss) error { return nil }))
	require.NoError(t, s.Finish(t.Context(), redisClaimed(t, s, redisWrite())))
	require.NoError(t, s.Finish(t.Context(), redisClaimed(t, s, w)))
	redisReplays(t, s, w)
	assert.EqualValues(t, 3, trips.Load())
}

func TestRedisClaimsAskForNoStateWhileTheServerIsTheSame(t *testing.T) {
	t.Parallel()
	for name, client := range map[string]redis.UniversalClient{
		"single":  testenv.StartRedis(t).Client(),
		"cluster": redisClosing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: testenv.StartRedisCluster(t).Addrs})),
	} {
		var asks atomic.Int64
		client.AddHook(redisHook(func(cmds []redis.Cmder) {
			if slices.ContainsFunc(cmds[0].Args(), func(arg any) bool { return strings.HasSuffix(fmt.Sprint(arg), "state") }) {
				asks.Add(1)
			}
		}))
		s := redisStoreOn(client)
		t.Cleanup(s.OnLoss(func(context.Context, idempotency.Loss) error { return nil }))
		// The store's own checks may fall into any one claim.
		assert.Eventually(t, func() bool {
			before := asks.Load()
			_, claimed, _ := s.Claim(t.Context(), redisWrite())
			return claimed && before > 0 && asks.Load() == before
		}, patience, 10*time.Millisecond, name)
	}
}
