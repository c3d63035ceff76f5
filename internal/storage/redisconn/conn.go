// Package redisconn is the Redis store's side of the wire: pipelines, scripts, the
// stored value, listing, and the questions that it asks of a server. Its errors
// are go-redis's own, which [IsUnreadable], [IsFull] and [IsReplica] tell apart.
package redisconn

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/storage/batch"
)

// The limits for each server. Few workers make for long pipelines; the rest
// stand in for workers that hang on dead connections.
var queueLimits = batch.Config{MaxBatch: 128, MaxQueued: 1 << 16, Workers: 4, MaxWorkers: 64}

// maxQueues bounds what is remembered of a Cluster whose addresses change.
const maxQueues = 1024

// Config holds what a [Conn] needs of the store above it. Both are required.
type Config struct {
	// Answered is called whenever a server has answered.
	Answered func()

	// EndsOnlyAtDeadline reports whether ctx has a deadline and cannot be cancelled
	// before it. Only then can a call wait on the socket itself.
	EndsOnlyAtDeadline func(ctx context.Context) bool
}

// A Conn sends commands through the user's client, mostly on goroutines of
// its own: by default go-redis lets a socket read outlast its context.
type Conn struct {
	client   redis.UniversalClient
	cluster  cluster // nil unless the client is one
	unusable error
	cfg      Config

	calls      atomic.Int64 // under way
	direct     bool         // a call that is alone needs no worker
	noSetNXGet atomic.Bool  // the server is older than 7.0

	slowCalls *batch.Queue[func(context.Context)] // whatever is not one command on one key
	known     [len(scripts)]atomic.Bool           // whether each script has been sent in full

	// Each master of a Cluster has a queue of its own, so that a slow one holds up
	// only its own keys.
	single *batch.Queue[*redis.Cmd]
	mu     sync.RWMutex
	queues map[string]*batch.Queue[*redis.Cmd]
}

// cluster and ring are interfaces so that they also match a type that
// embeds the client.
type cluster interface {
	MasterForKey(ctx context.Context, key string) (*redis.Client, error)
	ForEachMaster(ctx context.Context, fn func(context.Context, *redis.Client) error) error
}

type ring interface{ SetAddrs(map[string]string) }

// New returns a Conn on client. It does not connect. With a nil client or a Ring,
// every call fails.
func New(client redis.UniversalClient, cfg Config) *Conn {
	c := &Conn{client: client, cfg: cfg, queues: make(map[string]*batch.Queue[*redis.Cmd])}
	switch client := client.(type) {
	case nil:
		c.unusable = errors.New("the client is nil")
	case ring:
		c.unusable = errors.New("a Ring moves keys when a server is down, which would run actions twice: use a Cluster")
	case cluster:
		c.cluster = client
	default:
		c.single, c.direct = batch.New(queueLimits, c.flush), obeysDeadlines(client)
	}
	c.slowCalls = batch.New(batch.Config{MaxBatch: 1, Workers: 8, MaxWorkers: 64},
		func(ctx context.Context, calls []func(context.Context)) { calls[0](ctx) })
	return c
}

// do sends a command about key, and returns its reply or why there is none. The
// arguments may stay in use after it returns.
func (c *Conn) do(ctx context.Context, key string, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(ctx, args...)
	defer c.calls.Add(-1)
	c.calls.Add(1)
	q, err := c.queueFor(ctx, key)
	if err == nil && !c.doDirectly(ctx, cmd) {
		err = q.Do(ctx, cmd)
	}
	if err != nil {
		return redis.NewCmdResult(nil, err)
	}
	return cmd
}

// run runs a script on key.
func (c *Conn) run(ctx context.Context, script script, key string, args ...any) *redis.Cmd {
	if c.known[script].Load() {
		if reply := c.do(ctx, key, script.command(true, key, args...)...); !isNoScript(reply) {
			return reply
		}
	}
	reply := c.do(ctx, key, script.command(false, key, args...)...)
	if reply.Err() == nil {
		c.known[script].Store(true)
	}
	return reply
}

func isNoScript(reply *redis.Cmd) bool {
	return reply.Err() != nil && redis.HasErrorPrefix(reply.Err(), "NOSCRIPT")
}

func (c *Conn) queueFor(ctx context.Context, key string) (*batch.Queue[*redis.Cmd], error) {
	if c.cluster == nil {
		return c.single, c.unusable
	}
	c.mu.RLock()
	mapped := len(c.queues) > 0
	c.mu.RUnlock()

	var node *redis.Client
	var err error
	if mapped {
		node, err = c.cluster.MasterForKey(ctx, key)
	} else { // the first look-up fetches the cluster's map, and so may hang
		node, err = callInBackground(ctx, c, func(ctx context.Context) (*redis.Client, error) {
			return c.cluster.MasterForKey(ctx, key)
		})
	}
	if err != nil {
		return nil, err
	}

	addr := node.Options().Addr
	c.mu.RLock()
	q := c.queues[addr]
	c.mu.RUnlock()
	if q != nil {
		return q, nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queues[addr] == nil {
		if len(c.queues) == maxQueues {
			clear(c.queues)
		}
		c.queues[addr] = batch.New(queueLimits, c.flush)
	}
	return c.queues[addr], nil
}

// flush sends commands through the user's client, even if their master is
// known, so that it follows redirects and its hooks see them.
func (c *Conn) flush(ctx context.Context, cmds []*redis.Cmd) {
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
			cmd.SetErr(noReply(err))
		}
	}
	if err == nil || errors.Is(err, redis.Nil) {
		c.cfg.Answered()
	}
}

// noReply does not wrap its cause, which may be another command's reply and
// must not be taken for this one's.
func noReply(cause error) error {
	return fmt.Errorf("no reply: %v", cause) //nolint:errorlint // see above
}

// masters returns a client for each master, in a stable order. It may block, so
// it needs callInBackground.
func (c *Conn) masters(ctx context.Context) ([]master, error) {
	if c.cluster == nil {
		return []master{{"the server", c.client}}, nil
	}
	var mu sync.Mutex
	var all []master
	err := c.cluster.ForEachMaster(ctx, func(_ context.Context, client *redis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		all = append(all, master{client.Options().Addr, client})
		return nil
	})
	if err == nil && len(all) == 0 {
		err = errors.New("the cluster has no master")
	}
	slices.SortFunc(all, func(a, b master) int { return strings.Compare(a.name, b.name) })
	return all, err
}

type master struct {
	name   string
	client redis.UniversalClient
}

// callInBackground runs call on a worker, and returns when ctx ends even if call does not.
func callInBackground[T any](ctx context.Context, c *Conn, call func(context.Context) (T, error)) (none T, _ error) {
	if c.unusable != nil {
		return none, c.unusable
	}
	var result T
	var failure error
	if err := c.slowCalls.Do(ctx, func(ctx context.Context) { result, failure = call(ctx) }); err != nil {
		return none, err
	}
	return result, failure
}

// infoField returns a field of a reply to INFO, or "".
func infoField(info, name string) string {
	for line := range strings.Lines(info) {
		if value, ok := strings.CutPrefix(line, name+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
