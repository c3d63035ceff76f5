package redisconn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/storage/batch"
)

const (
	waitTimeout  = 500 * time.Millisecond // of one WAIT: well within a client's read timeout
	confirmLimit = 2 * time.Second        // of all the tries for one claim
)

// A WAIT blocks its connection, so few may be under way: the rest of the pool is for replays.
var confirmLimits = batch.Config{MaxBatch: 1024, Workers: 1, MaxWorkers: 3, Stall: waitTimeout}

// luaWrite gives WAIT a write of its own connection to wait for, even on a full server.
// Replication keeps the order, so a replica that has it has every earlier write.
const luaWrite = `redis.call('DEL', KEYS[1]) return redis.call('SET', KEYS[1], '', 'PX', 1000)`

var errClaimGone = errors.New("the master no longer has the claim")

type confirmation struct {
	key   string
	owner [16]byte
	err   error
}

// awaitReplicas returns nil once every replica of key's master has w's record. One would not
// do: any of them may be promoted, and the others go on confirming for the old master.
//
// It takes a round trip of its own. In the claim's pipeline, WAIT would hold up replays too.
func (c *Conn) awaitReplicas(ctx context.Context, p *pass, key string, w Write) error {
	srv := p.server
	if now := srv.shard.view.Load(); (now == nil || now.replicas == 0) && (p.before == nil || p.before.replicas == 0) {
		return nil
	}
	for began := time.Now(); ; {
		item := &confirmation{key: key, owner: w.Owner}
		if err := srv.confirmations.Do(ctx, item); err != nil {
			return fmt.Errorf("waiting for its replicas: %w", err)
		}
		if errors.Is(item.err, errClaimGone) && time.Since(p.began) >= w.TTL {
			return nil // it has expired, as it was meant to
		}
		if item.err == nil || errors.Is(item.err, errClaimGone) || time.Since(began) > confirmLimit {
			return item.err
		}
		// The replicas may have changed, or the key's master.
		err := sleep(ctx, 20*time.Millisecond)
		if err == nil && c.cluster != nil {
			if err = c.findShards(ctx); err == nil {
				srv, err = c.serverFor(ctx, key)
			}
		}
		if err == nil {
			_, err = srv.shard.refresh(ctx)
		}
		if err != nil {
			return fmt.Errorf("%w: %w", item.err, err)
		}
	}
}

// confirm reads the claims back over the connection that waits, which shows that this server has them.
func (srv *server) confirm(ctx context.Context, items []*confirmation) {
	want := 0
	v := srv.shard.view.Load()
	if v != nil {
		want = v.replicas
	}
	pipe := srv.client.Pipeline()
	values := make([]*redis.StringCmd, len(items))
	for i, item := range items {
		values[i] = pipe.Get(ctx, item.key)
	}
	write := pipe.Eval(ctx, luaWrite, []string{srv.shard.confirmKey})
	wait := pipe.Do(ctx, "wait", want, waitTimeout.Milliseconds())
	_, execErr := pipe.Exec(ctx)

	var failure error
	switch got, err := wait.Int(); {
	case isDenied(err):
		srv.shard.conn.cannotWait(err)
	case err != nil || write.Err() != nil:
		failure = fmt.Errorf("waiting for its replicas: %w", noReply(cmp.Or(write.Err(), execErr, err)))
	case got < want || v == nil:
		failure = fmt.Errorf("only %d of %d replicas confirmed the claim", got, want)
	}
	for i, item := range items {
		switch value, err := values[i].Result(); {
		case failure != nil:
			item.err = failure
		case err != nil && !errors.Is(err, redis.Nil):
			item.err = noReply(err)
		case !strings.HasPrefix(value, string(appendHead(nil, stateUnfinished, item.owner))):
			item.err = errClaimGone
		}
	}
}

// probeWait finds out whether WAIT may be used, so that a refusal is told before a replica needs it.
func (c *Conn) probeWait(ctx context.Context, key string) {
	if c.waitProbed.Load() {
		return
	}
	client := c.client
	if c.cluster != nil {
		node, err := c.cluster.MasterForKey(ctx, key)
		if err != nil {
			return
		}
		client = node
	}
	err := client.Do(ctx, "wait", 0, 1).Err()
	if isDenied(err) {
		c.cannotWait(err)
	}
	c.waitProbed.Store(err == nil || isRefusal(err))
}

func (c *Conn) cannotWait(cause error) {
	if !c.noWait.Swap(true) {
		c.cfg.Warn("idempotency: Redis refuses WAIT, so work starts before a replica has its claim; "+
			"after a failover, an action that no running instance remembers can run again", cause)
	}
}
