package redisconn

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/timing"
)

// A pass is one try of a claim, a take-over or a read, with what is needed to tell whether it counts.
type pass struct {
	server *server
	began  time.Time
	before *view // from before it was sent; nil if the master has yet to be asked
	seen   sighting

	// answerer is the shard of the master that answered, which on a Cluster need not
	// be the server's. It is nil if no view has that master's run_id.
	answerer *shard
}

// A sighting is what a call's pipeline found after it. What could not be read is zero.
type sighting struct {
	epoch string // in the gate, so empty if that is shut
	tick  int64
	run   string // of the process that answered: a client does not tell of a new connection or a redirect
}

// luaRun tells the run_id. It is sent with a record's key, so that a Cluster takes it wherever the record is.
const luaRun = `return string.match(redis.call('INFO', 'server'), 'run_id:%w+')`

func sightingOf(gate *redis.Cmd) sighting {
	open, _ := gate.Text()
	epoch, digits, _ := strings.Cut(open, " ")
	tick, _ := strconv.ParseInt(digits, 10, 64)
	return sighting{epoch: epoch, tick: tick}
}

// runOf reads a reply to INFO or to luaRun.
func runOf(reply *redis.Cmd) string {
	info, _ := reply.Text()
	return infoField(info, "run_id")
}

func (c *Conn) newPass(ctx context.Context, key string) (pass, error) {
	srv, err := c.serverFor(ctx, key)
	if err != nil {
		return pass{}, err
	}
	v := srv.shard.view.Load()
	if c.watch.Load() != nil && (v == nil || v.epoch == "" && !v.blind) {
		v, err = srv.shard.refresh(ctx)
	}
	return pass{server: srv, began: time.Now(), before: v, answerer: srv.shard}, err
}

func (p *pass) held() bool { return p.watched() && p.before.held }

func (p *pass) watched() bool {
	return p != nil && p.before != nil && p.before.epoch != "" && p.server.shard.conn.watch.Load() != nil
}

// counts reports whether the master that applied the write had lost nothing since the pass began.
// The gate shows a flush and a hold, and its tick a backup that was loaded. A server that has restarted
// may have an open gate, but has another run_id than the view, and then it is asked for its state.
func (p *pass) counts(ctx context.Context) (bool, error) {
	watched, shard := p.watched(), p.server.shard
	if p.before != nil && p.before.blind || !watched && shard.conn.cfg.NoReplicaWait {
		return true, nil
	}
	if watched && shard.conn.cluster != nil && p.seen.run != p.before.run {
		return p.countsElsewhere(ctx)
	}
	if watched && (p.seen.epoch != p.before.epoch || p.seen.tick < p.before.tick) {
		return false, nil
	}
	now := shard.view.Load()
	if now == nil || watched && p.seen.run != now.run || time.Since(now.at) > viewLife {
		var err error
		if now, err = shard.refresh(ctx); err != nil {
			return false, err
		}
	}
	return !watched || now.blind || now.epoch == p.before.epoch && !now.held, nil
}

// countsElsewhere is counts for a pass that a Cluster has taken to another master, as it does while
// a slot moves. That master's gate was not read, so it must have been open from before the pass until now.
func (p *pass) countsElsewhere(ctx context.Context) (bool, error) {
	if p.answerer = p.server.shard.conn.shardOfRun(p.seen.run); p.answerer == nil {
		return false, nil
	}
	now, err := p.answerer.refresh(ctx)
	if err != nil {
		return false, err
	}
	return now.run == p.seen.run && !now.held && now.since.Before(p.began), nil
}

// awaitNextTry follows a pass that did not count.
func (p *pass) awaitNextTry(ctx context.Context) error {
	if _, err := p.server.shard.refresh(ctx); err != nil {
		return err
	}
	if p.answerer == nil {
		return sleep(ctx, tickEvery) // for the next check to find that master
	}
	return p.answerer.awaitHoldsEnd(ctx)
}

func (s *shard) awaitHoldsEnd(ctx context.Context) error {
	pause := timing.Pause{First: 2 * time.Millisecond, Max: 20 * time.Millisecond}
	for s.view.Load().held && s.conn.watch.Load() != nil {
		if err := sleep(ctx, pause.Next()); err != nil {
			return fmt.Errorf("new writes are held while the records that it may have lost are put back: %w", err)
		}
	}
	return nil
}
