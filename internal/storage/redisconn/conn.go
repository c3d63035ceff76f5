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

// Config holds what a [Conn] needs of the store above it. The functions are required.
type Config struct {
	// Prefix starts every key.
	Prefix string

	// NoReplicaWait lets a claim count before the replicas have it.
	NoReplicaWait bool

	// Warn tells the operator of what is no longer protected. The cause may be nil.
	Warn func(message string, cause error)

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

	single  *server     // nil on a Cluster
	mapped  atomic.Bool // the client has fetched the Cluster's map
	mu      sync.RWMutex
	servers map[*redis.Client]*server
	shards  map[string]*shard // by hash tag

	name    string // of this instance, among those that restore
	watchMu sync.Mutex
	watch   atomic.Pointer[watch] // nil unless a guard waits for losses

	waitProbed, noWait atomic.Bool
	saidBlind          sync.Once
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
	c := &Conn{client: client, cfg: cfg, name: newName(), servers: make(map[*redis.Client]*server), shards: make(map[string]*shard)}
	switch client := client.(type) {
	case nil:
		c.unusable = errors.New("the client is nil")
	case ring:
		c.unusable = errors.New("a Ring moves keys when a server is down, which would run actions twice: use a Cluster")
	case cluster:
		c.cluster = client
	default:
		c.shards[""] = c.newShard("")
		c.single, c.direct = c.newServer(client, c.shards[""]), obeysDeadlines(client)
	}
	c.slowCalls = batch.New(batch.Config{MaxBatch: 1, Workers: 8, MaxWorkers: 64},
		func(ctx context.Context, calls []func(context.Context)) { calls[0](ctx) })
	return c
}

// A call is a command in a server's queue.
type call struct {
	cmd  *redis.Cmd
	key  string
	look bool // its pipeline is to fill in seen
	seen sighting
}

// do sends a command about key, and returns its reply or why there is none. The
// arguments may stay in use after it returns. Only a claim or a take-over has a pass.
func (c *Conn) do(ctx context.Context, p *pass, key string, args ...any) *redis.Cmd {
	defer c.calls.Add(-1)
	c.calls.Add(1)
	one := &call{cmd: redis.NewCmd(ctx, args...), key: key, look: p.watched()}
	var srv *server
	var err error
	if p != nil {
		srv = p.server
	} else if srv, err = c.serverFor(ctx, key); err != nil {
		return redis.NewCmdResult(nil, err)
	}
	if c.isDirect(ctx) {
		srv.flush(ctx, []*call{one})
	} else if err := srv.calls.Do(ctx, one); err != nil {
		return redis.NewCmdResult(nil, err)
	}
	if p != nil {
		p.seen = one.seen
	}
	return one.cmd
}

// run runs a script on key.
func (c *Conn) run(ctx context.Context, p *pass, script script, key string, args ...any) *redis.Cmd {
	if c.known[script].Load() {
		if reply := c.do(ctx, p, key, script.command(true, key, args...)...); !isNoScript(reply) {
			return reply
		}
	}
	reply := c.do(ctx, p, key, script.command(false, key, args...)...)
	if reply.Err() == nil {
		c.known[script].Store(true)
	}
	return reply
}

func isNoScript(reply *redis.Cmd) bool {
	return reply.Err() != nil && redis.HasErrorPrefix(reply.Err(), "NOSCRIPT")
}

// flush sends calls as one pipeline. The gate is read last, so that it shows a loss from before any of them.
func (srv *server) flush(ctx context.Context, calls []*call) {
	c := srv.shard.conn
	cmds, look := make([]*redis.Cmd, 0, len(calls)+2), false
	var runs []*redis.Cmd // on a Cluster, one for each call that looks
	for _, one := range calls {
		cmds, look = append(cmds, one.cmd), look || one.look
		if one.look && c.cluster != nil {
			run := redis.NewCmd(ctx, "eval", luaRun, "1", one.key)
			cmds, runs = append(cmds, run), append(runs, run)
		}
	}
	if !look {
		c.send(ctx, cmds)
		return
	}
	var info *redis.Cmd
	if c.cluster == nil {
		info = redis.NewCmd(ctx, "info", "server") // which costs a third of a script
		cmds = append(cmds, info)
	}
	gate := redis.NewCmd(ctx, "get", srv.shard.gateKey)
	c.send(ctx, append(cmds, gate))
	seen := sightingOf(gate)
	if info != nil {
		seen.run = runOf(info)
	}
	for _, one := range calls {
		one.seen = seen
		if one.look && c.cluster != nil {
			one.seen.run, runs = runOf(runs[0]), runs[1:]
		}
	}
}

// send goes through the user's client, even if the commands' master is
// known, so that it follows redirects and its hooks see them.
func (c *Conn) send(ctx context.Context, cmds []*redis.Cmd) {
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
