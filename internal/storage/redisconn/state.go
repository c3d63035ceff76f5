package redisconn

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/storage/batch"
)

const (
	// tickEvery is how often an instance with a guard asks each master for its state.
	tickEvery = 100 * time.Millisecond
	// viewLife is how old an answer may be before a claim asks again.
	viewLife = time.Second

	// holdAfterLoss lets every instance find the server again: go-redis dials one that was down once a second.
	holdAfterLoss = 2 * time.Second
	// holdWhenEmpty is for an instance that has never seen the store otherwise. Most likely it is new.
	holdWhenEmpty = 400 * time.Millisecond
	// restorerLife is how long the hold waits for an instance that has fallen silent while restoring.
	restorerLife = 3 * time.Second
	// leaveTimeout is how long an instance that stops tries to spare the others that wait.
	leaveTimeout = 250 * time.Millisecond
	// recentLoss is how long after a loss an instance that starts still restores, from its journal.
	recentLoss = 10 * time.Minute
	stateLife  = 30 * 24 * time.Hour

	// replicaGrace is how long claims fail for a replica that has gone. It may have been promoted,
	// and Sentinel takes some seconds to tell the clients and the old master.
	replicaGrace = 15 * time.Second
	// maxReplicaLag is how long a connected replica may be silent before it counts as gone.
	maxReplicaLag = 10 * time.Second
)

// luaState reads and advances what the instances share about one master. It answers an
// empty list if the server does not tell its run_id.
//
// An epoch is the time from one loss to the next. The state has the epoch's id, the server's
// run_id, and a tick: the time of the last call, which only rises. A state that is missing,
// is another run's, or is behind a tick that the caller has seen, starts a new epoch. The gate
// holds the epoch's id and the tick while claims are let through, and is absent during a hold.
//
// KEYS: the state, the gate, the number of replicas. ARGV: the instance's name, whether it
// watches, an id for a new epoch, and the epoch and tick that it last saw and the epoch that it has restored.
var luaState = fmt.Sprintf(`
local holdAfterLoss, holdWhenEmpty, restorerLife, recentLoss, stateLife, replicaGrace, maxLag = %d, %d, %d, %d, %d, %d, %d`,
	holdAfterLoss.Milliseconds(), holdWhenEmpty.Milliseconds(), restorerLife.Milliseconds(), recentLoss.Milliseconds(),
	stateLife.Milliseconds(), replicaGrace.Milliseconds(), int(maxReplicaLag.Seconds())) + `
local me, watching, newID, known, seen, restored = ARGV[1], ARGV[2] == '1', ARGV[3], ARGV[4], tonumber(ARGV[5]), ARGV[6]
local function text(...)
  local reply = redis.pcall(...)
  return type(reply) == 'string' and reply or ''
end
local function put(key, value, ttl)
  redis.call('DEL', key) -- a full server refuses only a script's first write
  redis.call('SET', key, value, 'PX', string.format('%.0f', ttl))
end
local run = string.match(text('INFO', 'server'), 'run_id:(%w+)')
if not run then return {} end

local replicas = 0
for lag in string.gmatch(text('INFO', 'replication'), 'state=online,offset=%d+,lag=(%d+)') do
  if tonumber(lag) <= maxLag then replicas = replicas + 1 end
end
local had = tonumber(string.match(text('GET', KEYS[3]), '^' .. run .. ' (%d+)$')) or 0
if had > replicas then
  replicas = had
elseif replicas > 0 then
  put(KEYS[3], run .. ' ' .. replicas, replicaGrace)
end

local time = redis.call('TIME')
local now = tonumber(time[1]) * 1000 + math.floor(tonumber(time[2]) / 1000)
local ok, s = pcall(cjson.decode, text('GET', KEYS[1]))
if not ok or type(s) ~= 'table' or not s.tick then s = nil end
if not watching then
  if s and s.restorers[me] then
    s.restorers[me] = nil
    put(KEYS[1], cjson.encode(s), stateLife)
  end
  return {replicas}
end
if not s or s.run ~= run or s.tick < seen and s.previous ~= known then
  local old = s
  s = {id = newID, run = run, previous = known, from = 0, kept = 0, at = now, tick = 0, hold = now + holdWhenEmpty, restorers = {}}
  if old then
    s.previous, s.tick, s.hold = old.id, old.tick, now + holdAfterLoss
    s.from = old.open and old.tick or old.from -- the marks of the last loss may be gone too
    -- For so long after its last tick, a promoted replica has every claim that was confirmed.
    s.kept = old.tick + (old.replicas > 0 and replicaGrace or 0)
  end
end
if known ~= '' and known ~= s.id then s.hold = math.max(s.hold, s.at + holdAfterLoss) end

local restore = restored ~= s.id and (known ~= '' or now < s.at + recentLoss)
s.restorers[me] = restore and now + restorerLife or nil
s.open = now >= s.hold or now < s.at -- a clock that steps back must not prolong the hold
for name, expires in pairs(s.restorers) do
  if expires > now then s.open = false else s.restorers[name] = nil end
end
s.tick, s.replicas = math.max(now, s.tick + 1, seen + 1), replicas
put(KEYS[1], cjson.encode(s), stateLife)
if s.open then put(KEYS[2], string.format('%s %.0f', s.id, s.tick), stateLife) else redis.call('DEL', KEYS[2]) end
return {replicas, s.id, s.previous, s.tick, s.from, s.kept, s.at, s.open and 1 or 0, restore and 1 or 0, run}`

// A shard is what this instance knows of the records of one master, and of the replicas that
// may take its place. A single server is one shard.
type shard struct {
	conn                                       *Conn
	stateKey, gateKey, replicasKey, confirmKey string

	asks    *batch.Queue[*ask]
	view    atomic.Pointer[view] // nil until the first answer
	ticking atomic.Bool

	mu             sync.Mutex
	asked, applied uint64 // number the questions, so that a late answer is dropped
	progress
}

// A view is a master's answer about its state.
type view struct {
	at       time.Time
	blind    bool // the server does not tell
	replicas int  // how many must confirm a claim

	// These are zero if this instance does not watch for losses.
	epoch string
	tick  int64
	run   string // the server's run_id
	held  bool
	since time.Time // when this instance learned of the present epoch and held
}

type ask struct{ err error }

// newShard returns the shard whose keys have a Cluster's hash tag, or none.
func (c *Conn) newShard(tag string) *shard {
	name := c.cfg.Prefix + tag
	s := &shard{conn: c, stateKey: name + "state", gateKey: name + "gate", replicasKey: name + "replicas", confirmKey: name + "confirm"}
	s.asks = batch.New(batch.Config{MaxBatch: 1 << 16, MaxWorkers: 4, Stall: 500 * time.Millisecond}, func(ctx context.Context, asks []*ask) {
		err := s.ask(ctx)
		for _, a := range asks {
			a.err = err
		}
	})
	return s
}

// refresh returns a view that is newer than the call.
func (s *shard) refresh(ctx context.Context) (*view, error) {
	a := new(ask)
	if err := s.asks.Do(ctx, a); err != nil {
		return nil, err
	}
	return s.view.Load(), a.err
}

func (s *shard) ask(ctx context.Context) error {
	c := s.conn
	s.mu.Lock()
	watch := c.watch.Load()
	if s.watch != watch {
		s.progress = progress{watch: watch}
	}
	s.asked++
	number := s.asked
	args := []any{"3", s.stateKey, s.gateKey, s.replicasKey, c.name, watch != nil, newName(), s.epoch, s.tick, s.restored}
	s.mu.Unlock()

	v := &view{at: time.Now()}
	reply := c.client.Do(ctx, append([]any{"evalsha", scripts[stateScript].hash}, args...)...)
	if isNoScript(reply) {
		reply = c.client.Do(ctx, append([]any{"eval", scripts[stateScript].source}, args...)...)
	}
	fields, err := reply.Slice()
	if redis.HasErrorPrefix(err, "TRYAGAIN") {
		return fmt.Errorf(`the slot of %q is being moved; if that has stopped, end it with "redis-cli --cluster fix": %w`, s.stateKey, err)
	}
	if err != nil && !isDenied(err) {
		return err
	}
	if v.blind = len(fields) == 0; v.blind {
		c.saidBlind.Do(func() {
			c.cfg.Warn("idempotency: Redis does not answer INFO, so the store can neither wait for replicas nor notice a loss; "+
				"an action whose record is lost in a crash or a failover can run again", err)
		})
	} else if !c.cfg.NoReplicaWait {
		c.probeWait(ctx, s.stateKey)
		if !c.noWait.Load() {
			v.replicas = int(integer(fields[0]))
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if number < s.applied {
		return nil
	}
	s.applied = number
	if len(fields) == stateFields && s.watch == watch {
		state := parseState(fields)
		v.epoch, v.tick, v.run, v.held, v.since = state.epoch, state.tick, state.run, !state.open, time.Now()
		if old := s.view.Load(); old != nil && old.epoch == v.epoch && old.held == v.held {
			v.since = old.since
		}
		s.advance(state)
	}
	if old := s.view.Swap(v); old != nil && !v.blind && !c.noWait.Load() && v.replicas < old.replicas {
		c.cfg.Warn(fmt.Sprintf("idempotency: the Redis master has %d replicas in step, down from %d; writes go on without the others",
			v.replicas, old.replicas), nil)
	}
	return nil
}

// A state is luaState's answer to an instance that watches. Its times are the server's, in Unix milliseconds.
type state struct {
	epoch, previous string
	run             string
	tick            int64
	from, at        int64 // the period of the loss that began the epoch
	kept            int64 // a later tick of an earlier epoch shows that writes are gone
	open, restore   bool
}

const stateFields = 10

func parseState(f []any) state {
	epoch, _ := f[1].(string)
	previous, _ := f[2].(string)
	run, _ := f[9].(string)
	return state{
		epoch: epoch, previous: previous, tick: integer(f[3]), from: integer(f[4]), kept: integer(f[5]), at: integer(f[6]),
		open: integer(f[7]) == 1, restore: integer(f[8]) == 1, run: run,
	}
}

func integer(field any) int64 {
	n, _ := field.(int64)
	return n
}

// isDenied reports whether a server lacks a command, or keeps it from this user.
func isDenied(err error) bool {
	if _, ok := errors.AsType[redis.Error](err); !ok {
		return false
	}
	text := strings.ToLower(err.Error())
	for _, words := range [...]string{"noperm", "unknown command", "unknown redis command", "can't run this command", "not allowed", "unsupported", "not supported"} {
		if strings.Contains(text, words) {
			return !IsFull(err)
		}
	}
	return false
}
