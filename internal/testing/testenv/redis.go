package testenv

import (
	"bytes"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/alicebob/miniredis/v2/server"
	"github.com/redis/go-redis/v9"
)

// A Redis is a real redis-server.
type Redis struct {
	Addr string

	t       testing.TB
	port    int
	dir     string
	program string
	args    []string
	ready   string // what the server logs once it serves

	mu      sync.Mutex
	process *Process
}

// StartRedis starts a server that saves nothing to disk unless extraArgs, such
// as "--appendonly", "yes", say so.
func StartRedis(t testing.TB, extraArgs ...string) *Redis {
	t.Helper()
	return startRedis(t, "Ready to accept connections", append([]string{"--save", ""}, extraArgs...), "")
}

func startRedis(t testing.TB, ready string, args []string, conf string) *Redis {
	t.Helper()
	r := &Redis{t: t, ready: ready, args: args}
	r.program = Program(t, "redis-server", "apt-get install redis-server, or brew install redis")
	r.dir = t.TempDir()
	if err := os.WriteFile(filepath.Join(r.dir, "redis.conf"), []byte(conf), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(r.Kill)
	// A program that does not use FreePort can still take the port first.
	for tries := 1; ; tries++ {
		r.port = FreePort(t)
		r.Addr = loopback(r.port)
		log, ok := r.launch()
		if ok {
			return r
		}
		if tries == 5 || !bytes.Contains(log, []byte("already in use")) {
			t.Fatalf("redis-server did not start:\n%s", log)
		}
	}
}

// launch goes by the server's log, since whatever answers on the port might be
// another program.
func (r *Redis) launch() (log []byte, ok bool) {
	r.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	out, err := os.Create(filepath.Join(r.dir, "log"))
	if err != nil {
		return []byte(err.Error()), false
	}
	defer out.Close()
	args := []string{filepath.Join(r.dir, "redis.conf"), "--bind", "127.0.0.1", "--port", strconv.Itoa(r.port)}
	cmd := exec.Command(r.program, append(args, r.args...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = r.dir, out, out
	process, err := startProcess(cmd)
	if err != nil {
		return []byte(err.Error()), false
	}
	r.process = process
	waitUntil(r.t, "redis-server has started", func() (exited bool) {
		select {
		case <-process.Exited():
			exited = true
		default:
		}
		log, _ = os.ReadFile(out.Name())
		ok = !exited && bytes.Contains(log, []byte(r.ready))
		return ok || exited
	})
	return log, ok
}

// Kill ends the server as a crash would.
func (r *Redis) Kill() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.process != nil {
		r.process.Kill()
	}
}

// Signal sends a signal to the server.
func (r *Redis) Signal(sig os.Signal) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.process.Signal(sig)
}

// Restart kills the server if it is running, and starts it again on the same
// port and directory.
func (r *Redis) Restart() {
	r.t.Helper()
	r.Kill()
	if log, ok := r.launch(); !ok {
		r.t.Fatalf("redis-server did not restart:\n%s", log)
	}
}

// Client returns a client with default options, closed when the test ends.
func (r *Redis) Client() *redis.Client {
	c := redis.NewClient(&redis.Options{Addr: r.Addr})
	r.t.Cleanup(func() { c.Close() })
	return c
}

// StartReplica starts a replica of r, and waits until it confirms writes.
func (r *Redis) StartReplica(extraArgs ...string) *Redis {
	r.t.Helper()
	replica := StartRedis(r.t, extraArgs...)
	r.awaitReplica(func() { must(r.t, replica.Client().Do(r.t.Context(), "replicaof", "127.0.0.1", r.port)) })
	return replica
}

// awaitReplica waits until r has one more replica than before attach, and all are in step.
func (r *Redis) awaitReplica(attach func()) {
	r.t.Helper()
	ctx, master := r.t.Context(), r.Client()
	online := func() int { return strings.Count(master.Info(ctx, "replication").Val(), "state=online") }
	want := online() + 1
	must(r.t, master.ConfigSet(ctx, "repl-diskless-sync-delay", "0"))
	attach()
	waitUntil(r.t, "the replica is in step", func() bool {
		// A message is replicated as a write is, and leaves no key.
		return online() == want && master.Publish(ctx, "testenv", "").Err() == nil && master.Wait(ctx, want, time.Second).Val() == int64(want)
	})
}

// A RedisCluster is a Redis Cluster of three masters.
type RedisCluster struct {
	Addrs []string // with no spare capacity, since each client appends to the slice that it is given
	Nodes []*Redis
}

// StartRedisCluster starts a cluster and waits until every node serves.
func StartRedisCluster(t testing.TB, extraArgs ...string) *RedisCluster {
	t.Helper()
	const masters, slots = 3, 16384
	c := new(RedisCluster)
	var clients []*redis.Client
	for i := range masters {
		node := StartRedis(t, append([]string{"--cluster-enabled", "yes"}, extraArgs...)...)
		client := node.Client()
		must(t, client.Do(t.Context(), "cluster", "set-config-epoch", i+1))
		must(t, client.ClusterAddSlotsRange(t.Context(), i*slots/masters, (i+1)*slots/masters-1))
		for _, other := range c.Nodes {
			must(t, client.ClusterMeet(t.Context(), "127.0.0.1", strconv.Itoa(other.port)))
		}
		c.Nodes, c.Addrs, clients = append(c.Nodes, node), slices.Clip(append(c.Addrs, node.Addr)), append(clients, client)
	}
	for _, client := range clients {
		waitUntil(t, "the cluster has formed", func() bool {
			return strings.Contains(client.ClusterInfo(t.Context()).Val(), "cluster_state:ok")
		})
	}
	return c
}

// StartReplica gives one of the cluster's Nodes a replica, and waits until every node knows of it.
func (c *RedisCluster) StartReplica(master *Redis, extraArgs ...string) *Redis {
	t := master.t
	t.Helper()
	ctx, replica := t.Context(), StartRedis(t, append([]string{"--cluster-enabled", "yes"}, extraArgs...)...)
	client := replica.Client()
	for _, node := range c.Nodes {
		must(t, client.ClusterMeet(ctx, "127.0.0.1", strconv.Itoa(node.port)))
	}
	id, _ := master.Client().Do(ctx, "cluster", "myid").Text()
	master.awaitReplica(func() {
		waitUntil(t, "the replica knows its master", func() bool { return client.ClusterReplicate(ctx, id).Err() == nil })
	})
	for _, node := range c.Nodes {
		other := node.Client()
		waitUntil(t, "the cluster knows the replica", func() bool { return strings.Contains(other.ClusterNodes(ctx).Val(), "slave "+id) })
	}
	return replica
}

// A Sentinel is one Redis Sentinel that watches a master and its replica.
type Sentinel struct {
	Addrs      []string // of the sentinel
	MasterName string

	// Master and Replica are named for the roles in which they start.
	Master, Replica *Redis
}

// StartSentinel starts the three servers and waits until a failover is
// possible. The extraArgs are for the master and the replica.
func StartSentinel(t testing.TB, extraArgs ...string) *Sentinel {
	t.Helper()
	args := append([]string{"--repl-diskless-sync-delay", "0"}, extraArgs...)
	s := &Sentinel{MasterName: "main", Master: StartRedis(t, args...)}
	port := strconv.Itoa(s.Master.port)
	s.Replica = StartRedis(t, append(args, "--replicaof", "127.0.0.1", port)...)
	master := s.Master.Client()
	waitUntil(t, "the replica is in step", func() bool {
		return strings.Contains(master.Info(t.Context(), "replication").Val(), "state=online")
	})

	s.Addrs = []string{startRedis(t, "+monitor", []string{"--sentinel"},
		"sentinel monitor main 127.0.0.1 "+port+" 1\n"+
			"sentinel down-after-milliseconds main 60000\n"+
			"sentinel failover-timeout main 5000\n").Addr}
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: s.Addrs[0]})
	defer sentinel.Close()
	waitUntil(t, "the sentinel knows the replica", func() bool {
		replicas := sentinel.Replicas(t.Context(), s.MasterName).Val()
		return len(replicas) == 1 && replicas[0]["flags"] == "slave" && replicas[0]["master-link-status"] == "ok"
	})
	return s
}

// FailOver kills the master, and waits until the sentinel names the replica in
// its place. Before that the sentinel is patient, so that a loaded machine does
// not set off a failover.
func (s *Sentinel) FailOver() {
	t := s.Master.t
	t.Helper()
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: s.Addrs[0]})
	defer sentinel.Close()
	s.Master.Kill()
	must(t, sentinel.Set(t.Context(), s.MasterName, "down-after-milliseconds", "500"))
	waitUntil(t, "the replica is the master", func() bool {
		return strings.Join(sentinel.GetMasterAddrByName(t.Context(), s.MasterName).Val(), ":") == s.Replica.Addr
	})
}

// PlanFailOver has the sentinel promote the replica while the master lives, and
// waits until it names the replica in its place.
func (s *Sentinel) PlanFailOver() {
	t := s.Master.t
	t.Helper()
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: s.Addrs[0]})
	defer sentinel.Close()
	must(t, sentinel.Failover(t.Context(), s.MasterName))
	waitUntil(t, "the replica is the master", func() bool {
		return strings.Join(sentinel.GetMasterAddrByName(t.Context(), s.MasterName).Val(), ":") == s.Replica.Addr
	})
}

func must(t testing.TB, cmd redis.Cmder) {
	t.Helper()
	if err := cmd.Err(); err != nil {
		t.Fatalf("%s: %v", cmd.FullName(), err)
	}
}

// StartMiniredis starts a miniredis whose TTLs, as its clients see them, follow
// real time, and whose SCAN misses no key. FastForward adds to the time that
// passes; SetError and Restart put an end to both.
func StartMiniredis(t testing.TB) *miniredis.Miniredis {
	t.Helper()
	m := miniredis.RunT(t)
	var mu sync.Mutex
	last := time.Now()
	m.SetTime(last)
	// Catching up before each command stays exact on a loaded machine, where a
	// late tick would charge a new key for time before it was set.
	m.Server().SetPreHook(func(peer *server.Peer, cmd string, args ...string) bool {
		// Its cursor is an offset, which skips keys when others are deleted.
		if n := len(args); cmd == "SCAN" && n > 2 && strings.EqualFold(args[n-2], "count") {
			args[n-1] = strconv.Itoa(math.MaxInt32)
		}
		// A script's commands come here too, with m locked. Only a private field tells them apart.
		if peer.Ctx != nil && reflect.ValueOf(peer.Ctx).Elem().FieldByName("nested").Bool() {
			return false
		}
		mu.Lock()
		defer mu.Unlock()
		if passed := time.Since(last).Truncate(time.Millisecond); passed > 0 {
			last = last.Add(passed)
			m.FastForward(passed)
			m.SetTime(last)
		}
		return false
	})
	return m
}

// EachRedis runs test as two subtests: on miniredis, and on a real server.
func EachRedis(t *testing.T, test func(t *testing.T, addr string)) {
	t.Helper()
	t.Run("miniredis", func(t *testing.T) { test(t, StartMiniredis(t).Addr()) })
	t.Run("redis-server", func(t *testing.T) { test(t, StartRedis(t).Addr) })
}
