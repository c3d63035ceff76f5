package idempotency

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/batch"
)

// The limits for each server. Few workers make for long pipelines; the rest
// stand in for workers that hang on dead connections.
var redisLaneLimits = batch.Config{MaxBatch: 128, MaxQueued: 1 << 16, Workers: 4, MaxWorkers: 64}

// redisMaxLanes bounds what is remembered of a Cluster whose addresses change.
const redisMaxLanes = 1024

// A redisConn sends commands through the user's client, mostly on goroutines of
// its own: by default go-redis lets a socket read outlast its context.
type redisConn struct {
	client   redis.UniversalClient
	cluster  redisCluster // nil unless the client is one
	unusable error
	answered func() // called whenever a server has answered

	calls    atomic.Int64 // under way
	punctual bool

	chores *batch.Queue[func(context.Context)] // whatever is not one command on one key
	known  [len(redisScripts)]atomic.Bool      // whether each script has been sent in full

	// Each master of a Cluster has a lane of its own, so that a slow one holds up
	// only its own keys.
	only  *redisLane
	mu    sync.RWMutex
	lanes map[string]*redisLane
}

type redisLane = batch.Queue[*redis.Cmd]

// redisCluster and redisRing are interfaces so that they also match a type that
// embeds the client.
type redisCluster interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
}

type redisRing interface{ SetAddrs(map[string]string) }

func newRedisConn(client redis.UniversalClient, answered func()) *redisConn {
	c := &redisConn{client: client, answered: answered, lanes: make(map[string]*redisLane)}
	switch client := client.(type) {
	case nil:
		c.unusable = errors.New("the client is nil")
	case redisRing:
		c.unusable = errors.New("a Ring moves keys when a server is down, which would run actions twice: use a Cluster")
	case redisCluster:
		c.cluster = client
	default:
		c.only, c.punctual = batch.New(redisLaneLimits, c.flush), isPunctual(client)
	}
	c.chores = batch.New(batch.Config{MaxBatch: 1, Workers: 8, MaxWorkers: 64},
		func(ctx context.Context, chores []func(context.Context)) { chores[0](ctx) })
	return c
}

// do sends a command about key, and returns its reply or why there is none. The
// arguments may stay in use after it returns.
func (c *redisConn) do(ctx context.Context, key string, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(ctx, args...)
	defer c.calls.Add(-1)
	c.calls.Add(1)
	lane, err := c.lane(ctx, key)
	if err == nil && !c.doAlone(ctx, cmd) {
		err = lane.Do(ctx, cmd)
	}
	if err != nil {
		return redis.NewCmdResult(nil, err)
	}
	return cmd
}

// doAlone sends a command on the caller's goroutine, and reports whether it did. With
// nothing to share a pipeline with, the way to a worker and back would take as long
// as the round trip. It is for the guard's calls, which end only at their deadline.
func (c *redisConn) doAlone(ctx context.Context, cmd *redis.Cmd) bool {
	if _, ours := ctx.(*boundContext); !ours || c.calls.Load() > 1 || !c.punctual {
		return false
	}
	if err := c.client.Process(ctx, cmd); err == nil || errors.Is(err, redis.Nil) {
		c.answered()
	}
	return true
}

// isPunctual reports whether a client's calls end at their context's deadline: its
// sockets obey that, and no code of the user's runs while it connects.
func isPunctual(client redis.UniversalClient) bool {
	single, ok := client.(*redis.Client)
	if !ok {
		return false
	}
	o := single.Options()
	return o.ContextTimeoutEnabled && o.ReadTimeout >= 0 && o.WriteTimeout >= 0 && o.OnConnect == nil && o.Limiter == nil &&
		o.CredentialsProvider == nil && o.CredentialsProviderContext == nil && o.StreamingCredentialsProvider == nil
}

// run runs a script on key.
func (c *redisConn) run(ctx context.Context, script redisScript, key string, args ...any) *redis.Cmd {
	if c.known[script].Load() {
		if reply := c.do(ctx, key, script.command(true, key, args...)...); !redisNoScript(reply) {
			return reply
		}
	}
	reply := c.do(ctx, key, script.command(false, key, args...)...)
	if reply.Err() == nil {
		c.known[script].Store(true)
	}
	return reply
}

func redisNoScript(reply *redis.Cmd) bool {
	return reply.Err() != nil && redis.HasErrorPrefix(reply.Err(), "NOSCRIPT")
}

func (c *redisConn) lane(ctx context.Context, key string) (*redisLane, error) {
	if c.cluster == nil {
		return c.only, c.unusable
	}
	c.mu.RLock()
	mapped := len(c.lanes) > 0
	c.mu.RUnlock()

	var master *redis.Client
	var err error
	if mapped {
		master, err = c.cluster.MasterForKey(ctx, key)
	} else { // the first look-up fetches the cluster's map, and so may hang
		master, err = redisChore(ctx, c, func(ctx context.Context) (*redis.Client, error) {
			return c.cluster.MasterForKey(ctx, key)
		})
	}
	if err != nil {
		return nil, err
	}

	addr := master.Options().Addr
	c.mu.RLock()
	lane := c.lanes[addr]
	c.mu.RUnlock()
	if lane != nil {
		return lane, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lanes[addr] == nil {
		if len(c.lanes) == redisMaxLanes {
			clear(c.lanes)
		}
		c.lanes[addr] = batch.New(redisLaneLimits, c.flush)
	}
	return c.lanes[addr], nil
}

// flush sends commands through the user's client, even if their master is
// known, so that it follows redirects and its hooks see them.
func (c *redisConn) flush(ctx context.Context, cmds []*redis.Cmd) {
	var err error
	if len(cmds) == 1 {
		err = c.client.Process(ctx, cmds[0])
	} else {
		all := make([]redis.Cmder, len(cmds))
		for i, cmd := range cmds {
			all[i] = cmd
		}
		pipe := c.client.Pipeline()
		if err = pipe.BatchProcess(ctx, all...); err == nil {
			_, err = pipe.Exec(ctx)
		}
	}
	// A pipeline that got no connection leaves its commands without an error.
	for _, cmd := range cmds {
		if cmd.Err() == nil && cmd.Val() == nil {
			cmd.SetErr(redisNoReply(err))
		}
	}
	if err == nil || errors.Is(err, redis.Nil) {
		c.answered()
	}
}

// redisNoReply does not wrap its cause, which may be another command's reply and
// must not be taken for this one's.
func redisNoReply(cause error) error {
	return fmt.Errorf("no reply: %v", cause) //nolint:errorlint // see above
}

// masters returns a client for each master, in a stable order. It may block, so
// it is for chores.
func (c *redisConn) masters(ctx context.Context) ([]redisMaster, error) {
	if c.cluster == nil {
		return []redisMaster{{"the server", c.client}}, nil
	}
	var mu sync.Mutex
	var all []redisMaster
	err := c.cluster.ForEachMaster(ctx, func(_ context.Context, client *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		all = append(all, redisMaster{client.Options().Addr, client})
		return nil
	})
	if err == nil && len(all) == 0 {
		err = errors.New("the cluster has no master")
	}
	slices.SortFunc(all, func(a, b redisMaster) int { return strings.Compare(a.name, b.name) })
	return all, err
}

type redisMaster struct {
	name   string
	client redis.UniversalClient
}

// redisChore calls chore, but returns when ctx ends even if chore does not.
func redisChore[T any](ctx context.Context, c *redisConn, chore func(context.Context) (T, error)) (none T, _ error) {
	if c.unusable != nil {
		return none, c.unusable
	}
	var result T
	var failure error
	if err := c.chores.Do(ctx, func(ctx context.Context) { result, failure = chore(ctx) }); err != nil {
		return none, err
	}
	return result, failure
}

// redisInfoField returns a field of a reply to INFO, or "".
func redisInfoField(info, name string) string {
	for line := range strings.Lines(info) {
		if value, ok := strings.CutPrefix(line, name+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
