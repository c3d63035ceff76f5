package idempotency

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// RedisConfig holds the settings of a [RedisStore]. The zero value is ready to use.
type RedisConfig struct {
	// Prefix starts every key that the store uses: "idem:" if empty. Stores
	// with different prefixes share no records.
	Prefix string

	// Logger is told, once, of a server that may evict records: [slog.Default]
	// if nil.
	Logger *slog.Logger
}

// A RedisStore is a [Store] on a single Redis server, a Cluster, or a master
// that Sentinel watches. Calls made at the same time share a pipeline.
//
// It is as durable as the server. A record that Redis evicts, or loses in a
// restart or a failover, no longer stops its action from running again; see
// [RedisStore.Check] and docs/redis.md.
type RedisStore struct {
	conn   *redisConn
	prefix string
	logger *slog.Logger

	noSetNXGet atomic.Bool  // the server is older than 7.0
	nextCheck  atomic.Int64 // when to ask about eviction again, in Unix seconds
}

var _ Store = (*RedisStore)(nil)

// NewRedisStore returns a store on client, which stays the caller's to close.
// It does not connect. Whatever the client's options, the store's methods return
// when their context ends, and never read from a replica.
//
// A [redis.Ring] moves keys to another server when one is down, where they
// would be claimed afresh, so with a Ring every call fails.
func NewRedisStore(client redis.UniversalClient, cfg RedisConfig) *RedisStore {
	s := &RedisStore{prefix: cmp.Or(cfg.Prefix, "idem:"), logger: cfg.Logger}
	s.conn = newRedisConn(client, s.watchEviction)
	return s
}

// Claim implements [Store]. It takes one round trip, or two if it finds
// another's unfinished record or a full server.
func (s *RedisStore) Claim(ctx context.Context, w Write) (held Record, claimed bool, err error) {
	key, value, ttl := s.key(w.ID), &countedValue{value: encodeRedisUnfinished(w)}, redisTTL(w)
	trips := int32(0)
	defer func() { held.Resent = !held.Done && value.sent.Load() > trips }()
	if !s.noSetNXGet.Load() {
		trips++
		reply := s.conn.do(ctx, key, "set", key, value, "px", ttl, "nx", "get")
		old, err := reply.Text()
		switch {
		case err == nil:
			v, ok := parseRedisValue(old)
			switch {
			case !ok:
				return Record{}, false, redisError(key, errRedisForeign)
			case v.done:
				return v.record(w.ID, 0), false, nil
			case v.owner == w.Owner: // the client sent the claim twice
				return Record{}, true, nil
			}
		case errors.Is(err, redis.Nil):
			return Record{}, true, nil
		case redis.HasErrorPrefix(err, "syntax error"):
			s.noSetNXGet.Store(true)
		case !redisSaid(err, redisFull): // a full server refuses SET even if the key exists
			return Record{}, false, redisError(key, err)
		}
	}

	trips++
	held, err = readRedisRecord(w.ID, key, s.conn.run(ctx, redisClaim, key, value, ttl))
	switch {
	case errors.Is(err, ErrNotFound), err == nil && !held.Done && held.Owner == w.Owner:
		return Record{}, true, nil
	default:
		return held, false, err
	}
}

// A countedValue is an argument that notes each time go-redis writes it out.
type countedValue struct {
	value []byte
	sent  atomic.Int32
}

func (v *countedValue) MarshalBinary() ([]byte, error) {
	v.sent.Add(1)
	return v.value, nil
}

// Renew implements [Store]. It succeeds on a full server too.
func (s *RedisStore) Renew(ctx context.Context, w Write) error {
	return s.write(ctx, redisRenew, w.ID, encodeRedisUnfinished(w), redisTTL(w))
}

// Finish implements [Store]. It succeeds on a full server too.
func (s *RedisStore) Finish(ctx context.Context, w Write) error {
	return s.write(ctx, redisFinish, w.ID, encodeRedisDone(w.Owner, w.Data), redisTTL(w))
}

// Release implements [Store].
func (s *RedisStore) Release(ctx context.Context, id ID, owner Owner) error {
	return s.write(ctx, redisDelete, id, appendRedisHead(nil, redisStateUnfinished, owner))
}

// TakeOver implements [Store].
func (s *RedisStore) TakeOver(ctx context.Context, from Owner, w Write) error {
	return s.write(ctx, redisTakeOver, w.ID, encodeRedisUnfinished(w), redisTTL(w),
		appendRedisHead(nil, redisStateUnfinished, from))
}

// Forget implements [Store].
func (s *RedisStore) Forget(ctx context.Context, id ID, owner Owner) error {
	return s.write(ctx, redisDelete, id, appendRedisHead(nil, redisStateDone, owner))
}

// Get implements [Store].
func (s *RedisStore) Get(ctx context.Context, id ID) (Record, error) {
	key := s.key(id)
	return readRedisRecord(id, key, s.conn.run(ctx, redisGet, key))
}

func (s *RedisStore) key(id ID) string {
	var digits [2 * len(id)]byte
	hex.Encode(digits[:], id[:])
	return s.prefix + string(digits[:])
}

func (s *RedisStore) write(ctx context.Context, script redisScript, id ID, args ...any) error {
	key := s.key(id)
	verdict, err := s.conn.run(ctx, script, key, args...).Int64()
	switch {
	case err != nil:
		return redisError(key, err)
	case verdict == 0:
		return ErrNotOwner
	}
	return nil
}

// readRedisRecord reads a script's reply: a value and its PTTL, or an empty list.
func readRedisRecord(id ID, key string, reply *redis.Cmd) (Record, error) {
	parts, err := reply.Slice()
	if err != nil {
		return Record{}, redisError(key, err)
	}
	if len(parts) == 0 {
		return Record{}, ErrNotFound
	}
	text, _ := parts[0].(string)
	left, isInt := parts[len(parts)-1].(int64)
	v, ok := parseRedisValue(text)
	if !ok || !isInt {
		return Record{}, redisError(key, errRedisForeign)
	}
	return v.record(id, left), nil
}

// What the server's errors contain. A script's errors have other text before
// it, which differs between versions.
const (
	redisFull       = "OOM command not allowed"
	redisWrongType  = "WRONGTYPE"
	redisUnreadable = "UNREADABLE"
	redisReadOnly   = "READONLY"
)

var errRedisForeign = errors.New("its value is corrupt, foreign or of a newer format")

func redisSaid(err error, text string) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok && strings.Contains(err.Error(), text)
}

// redisError puts an error about a key in the words of [Store].
func redisError(key string, err error) error {
	switch {
	case errors.Is(err, errRedisForeign), redisSaid(err, redisUnreadable), redisSaid(err, redisWrongType):
		return fmt.Errorf("%w: Redis key %q: %w", ErrRecordUnreadable, key, err)
	case redisSaid(err, redisFull):
		return fmt.Errorf("%w: Redis: %w", ErrStoreFull, err)
	case redisSaid(err, redisReadOnly):
		return fmt.Errorf("idempotency: Redis: the server is a replica, and the store needs the master: %w", err)
	}
	return fmt.Errorf("idempotency: Redis: %w", err)
}
