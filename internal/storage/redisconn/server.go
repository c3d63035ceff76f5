package redisconn

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/storage/batch"
)

const (
	// maxServers bounds what is remembered of a Cluster whose addresses change.
	maxServers = 1024
	// maxTags is enough hash tags to reach each of a Cluster's slots.
	maxTags = 1 << 17
	// shardOverlap is how long two shards of one master are both checked, so that no loss falls between them.
	shardOverlap = 5 * time.Second
)

// A server is the way to one master. Each has queues of its own, so that a slow one holds up only its own keys.
type server struct {
	client        redis.UniversalClient // on a Cluster, that of the one node
	shard         *shard
	calls         *batch.Queue[*call]
	confirmations *batch.Queue[*confirmation]
}

func (c *Conn) newServer(client redis.UniversalClient, s *shard) *server {
	srv := &server{client: client, shard: s}
	srv.calls, srv.confirmations = batch.New(queueLimits, srv.flush), batch.New(confirmLimits, srv.confirm)
	return srv
}

func (c *Conn) serverFor(ctx context.Context, key string) (*server, error) {
	if c.cluster == nil {
		return c.single, c.unusable
	}
	var node *redis.Client
	var err error
	if c.mapped.Load() {
		node, err = c.cluster.MasterForKey(ctx, key)
	} else { // the first look-up fetches the cluster's map, and so may hang
		node, err = callInBackground(ctx, c, func(ctx context.Context) (*redis.Client, error) {
			return c.cluster.MasterForKey(ctx, key)
		})
	}
	if err != nil {
		return nil, err
	}
	c.mu.RLock()
	srv := c.servers[node]
	c.mu.RUnlock()
	if srv != nil {
		return srv, nil
	}
	c.mapped.Store(true)
	return c.placeServer(ctx, node)
}

// placeServer gives a Cluster's node the shard of the first hash tag that it serves. So
// all instances agree on the shard's keys, and a replica that is promoted keeps them.
func (c *Conn) placeServer(ctx context.Context, node *redis.Client) (*server, error) {
	for n := range maxTags {
		tag := "{" + strconv.Itoa(n) + "}"
		owner, err := c.cluster.MasterForKey(ctx, c.cfg.Prefix+tag)
		if err != nil {
			return nil, err
		}
		if owner == node {
			return c.serverWithTag(node, tag), nil
		}
	}
	return nil, errors.New("a master of the cluster serves none of the store's keys")
}

func (c *Conn) serverWithTag(node *redis.Client, tag string) *server {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.shards[tag] == nil {
		c.shards[tag] = c.newShard(tag)
	}
	if srv := c.servers[node]; srv == nil || srv.shard != c.shards[tag] {
		if len(c.servers) == maxServers {
			clear(c.servers)
		}
		c.servers[node] = c.newServer(node, c.shards[tag])
	}
	return c.servers[node]
}

// findShards fetches a Cluster's map, and gives every master its shard.
func (c *Conn) findShards(ctx context.Context) error {
	_, err := callInBackground(ctx, c, func(ctx context.Context) (struct{}, error) {
		var mu sync.Mutex
		var present []*shard
		err := c.cluster.ForEachMaster(ctx, func(ctx context.Context, node *redis.Client) error {
			if hasHashTag(c.cfg.Prefix) { // there is one shard, which is never spare
				_, err := c.serverFor(ctx, c.cfg.Prefix)
				return err
			}
			srv, err := c.placeServer(ctx, node)
			if err == nil {
				mu.Lock()
				defer mu.Unlock()
				present = append(present, srv.shard)
			}
			return err
		})
		if err == nil {
			c.dropSpareShards(present)
		}
		return struct{}{}, err
	})
	return err
}

// dropSpareShards forgets the shards whose keys have moved to a master that has another. Each would report the same loss.
func (c *Conn) dropSpareShards(present []*shard) {
	settledRun := func(s *shard) string {
		if v := s.view.Load(); v != nil && !v.held && time.Since(v.at) < viewLife && time.Since(v.since) > shardOverlap {
			return v.run
		}
		return ""
	}
	isSpare := func(s *shard) bool {
		run := settledRun(s)
		return run != "" && !slices.Contains(present, s) && slices.ContainsFunc(present, func(p *shard) bool { return settledRun(p) == run })
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for tag, s := range c.shards {
		if isSpare(s) {
			delete(c.shards, tag)
			maps.DeleteFunc(c.servers, func(_ *redis.Client, srv *server) bool { return srv.shard == s })
		}
	}
}

// hasHashTag reports whether a prefix puts every key in one slot.
func hasHashTag(prefix string) bool {
	_, rest, _ := strings.Cut(prefix, "{")
	return strings.Index(rest, "}") > 0
}

func (c *Conn) knownShards() []*shard {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.shards))
}

// shardOfRun returns the shard whose master was last seen to have this run_id, or nil.
func (c *Conn) shardOfRun(run string) *shard {
	for _, s := range c.knownShards() {
		if v := s.view.Load(); v != nil && v.epoch != "" && v.run == run {
			return s
		}
	}
	return nil
}
