package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/storage/redisconn"
	"github.com/idempotency/idempotency/internal/timing"
)

// RedisConfig holds the settings of a [RedisStore]. The zero value is ready to use.
type RedisConfig struct {
	// Prefix starts every key that the store uses: "idem:" if empty. Stores
	// with different prefixes share no records.
	Prefix string

	// Remember is how many of its latest ids each guard keeps in memory, to put
	// back marks for them when Redis loses records: a million if zero. If it is
	// negative, the store does not watch for losses.
	Remember int

	// NoReplicaWait lets work start before the master's replicas have its claim.
	// That saves a round trip, and writes do not pause when a replica goes away,
	// but a failover can then lose claims.
	NoReplicaWait bool

	// Logger is told of a server that may evict records, that has lost a replica,
	// or that refuses a command which the store's protection needs: [slog.Default]
	// if nil.
	Logger *slog.Logger
}

// A RedisStore is a [Store] on a single Redis server, a Cluster, or a master
// that Sentinel watches. Calls made at the same time share a pipeline.
//
// Where a master has replicas, a claim succeeds only once they have it. The store
// is a [LossyStore]: when Redis loses records in a crash, a failover or a flush,
// the guards put back a mark for each that they remember. A record that Redis evicts
// is not noticed; see [RedisStore.Check] and docs/redis.md.
type RedisStore struct {
	conn     *redisconn.Conn
	prefix   string
	logger   *slog.Logger
	remember int

	nextCheck atomic.Int64 // when to ask about eviction again, in Unix seconds
}

var _ LossyStore = (*RedisStore)(nil)

const redisRemember = 1_000_000

// NewRedisStore returns a store on client, which stays the caller's to close.
// It does not connect. Whatever the client's options, the store's methods return
// when their context ends, and never read from a replica.
//
// A [redis.Ring] moves keys to another server when one is down, where they
// would be claimed afresh, so with a Ring every call fails.
func NewRedisStore(client redis.UniversalClient, cfg RedisConfig) *RedisStore {
	s := &RedisStore{prefix: cmp.Or(cfg.Prefix, "idem:"), logger: cfg.Logger, remember: max(cmp.Or(cfg.Remember, redisRemember), 0)}
	s.conn = redisconn.New(client, redisconn.Config{
		Prefix:             s.prefix,
		NoReplicaWait:      cfg.NoReplicaWait,
		Warn:               s.warn,
		Answered:           s.checkIfDue,
		EndsOnlyAtDeadline: timing.IsBound,
	})
	return s
}

// Claim implements [Store]. It takes one round trip, or two if it finds
// another's unfinished record or a full server, or has to wait for replicas.
func (s *RedisStore) Claim(ctx context.Context, w Write) (held Record, claimed bool, err error) {
	key := s.key(w.ID)
	r, claimed, err := s.conn.Claim(ctx, key, toRedis(w))
	if claimed || err != nil {
		return Record{Resent: r.Resent}, claimed, redisError(key, err)
	}
	return fromRedis(w.ID, r), false, nil
}

// Renew implements [Store]. It succeeds on a full server too.
func (s *RedisStore) Renew(ctx context.Context, w Write) error {
	key := s.key(w.ID)
	accepted, err := s.conn.Renew(ctx, key, toRedis(w))
	return redisWriteError(key, accepted, err)
}

// Finish implements [Store]. It succeeds on a full server too.
func (s *RedisStore) Finish(ctx context.Context, w Write) error {
	key := s.key(w.ID)
	accepted, err := s.conn.Finish(ctx, key, toRedis(w))
	return redisWriteError(key, accepted, err)
}

// Release implements [Store].
func (s *RedisStore) Release(ctx context.Context, id ID, owner Owner) error {
	key := s.key(id)
	accepted, err := s.conn.Release(ctx, key, owner)
	return redisWriteError(key, accepted, err)
}

// TakeOver implements [Store].
func (s *RedisStore) TakeOver(ctx context.Context, from Owner, w Write) error {
	key := s.key(w.ID)
	accepted, err := s.conn.TakeOver(ctx, key, from, toRedis(w))
	return redisWriteError(key, accepted, err)
}

// Replace implements [Store]. It succeeds on a full server too.
func (s *RedisStore) Replace(ctx context.Context, old Record, w Write, done bool) error {
	key := s.key(w.ID)
	accepted, err := s.conn.Replace(ctx, key, redisconn.Record{Owner: old.Owner, Data: old.Data, Done: old.Done}, toRedis(w), done)
	return redisWriteError(key, accepted, err)
}

// Forget implements [Store].
func (s *RedisStore) Forget(ctx context.Context, id ID, owner Owner) error {
	key := s.key(id)
	accepted, err := s.conn.Forget(ctx, key, owner)
	return redisWriteError(key, accepted, err)
}

// Get implements [Store].
func (s *RedisStore) Get(ctx context.Context, id ID) (Record, error) {
	key := s.key(id)
	r, found, err := s.conn.Get(ctx, key)
	if !found {
		return Record{}, cmp.Or(redisError(key, err), ErrNotFound)
	}
	return fromRedis(id, r), nil
}

// ListUnfinished implements [Store]. It scans the keys of each master in turn,
// about limit of them and at most a thousand for a page, so most pages are short
// or empty. If a master restarts or is replaced meanwhile, the listing starts
// over; a key that a Cluster moves to another master meanwhile can be missed.
func (s *RedisStore) ListUnfinished(ctx context.Context, cursor string, limit int) (page []Record, next string, err error) {
	at, err := redisconn.ParseCursor(cursor)
	if err != nil {
		return nil, "", fmt.Errorf("idempotency: %w", err)
	}
	listed, at, err := s.conn.ListUnfinished(ctx, s.prefix, at, limit)
	if err != nil {
		return nil, "", redisError(s.prefix, err)
	}
	for _, l := range listed {
		page = append(page, fromRedis(l.ID, l.Record))
	}
	return page, at.String(), nil
}

// Remember implements [LossyStore].
func (s *RedisStore) Remember() int { return s.remember }

// OnLoss implements [LossyStore]. Until stop is called or the client is closed,
// the store asks each master for its state ten times a second.
func (s *RedisStore) OnLoss(restore func(context.Context, Loss) error) (stop func()) {
	return s.conn.OnLoss(func(ctx context.Context, loss redisconn.Loss) error { return restore(ctx, Loss(loss)) })
}

// ErrRedisMayEvict is wrapped by the error of [RedisStore.Check] when a server
// is set to delete keys as it runs out of memory. An action whose record is
// evicted can run again.
var ErrRedisMayEvict = errors.New("idempotency: Redis may evict records")

// Check asks the server, or every master of a Cluster, whether it may evict the
// store's keys. If one may, the error wraps [ErrRedisMayEvict]; any other error
// means that one could not be asked. It needs INFO or else CONFIG GET.
//
// A store that is in use also asks by itself, in the background, and logs a
// warning once. Call Check at start-up to refuse such a server instead.
func (s *RedisStore) Check(ctx context.Context) error {
	return s.conn.Check(ctx, ErrRedisMayEvict)
}

const (
	redisCheckEvery   = 10 * time.Minute // settings change, and so do masters
	redisCheckTimeout = 30 * time.Second
)

// checkIfDue starts a Check in the background if one is due.
func (s *RedisStore) checkIfDue() {
	now, due := time.Now(), s.nextCheck.Load()
	if now.Unix() < due || !s.nextCheck.CompareAndSwap(due, now.Add(redisCheckEvery).Unix()) {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), redisCheckTimeout)
		defer cancel()
		if err := s.Check(ctx); errors.Is(err, ErrRedisMayEvict) {
			s.nextCheck.Store(math.MaxInt64)
			s.warn("idempotency: Redis may evict records, and their actions could then run twice", err)
		}
	}()
}

func (s *RedisStore) warn(message string, cause error) {
	var attrs []slog.Attr
	if cause != nil {
		attrs = append(attrs, slog.Any("error", cause))
	}
	cmp.Or(s.logger, slog.Default()).LogAttrs(context.Background(), slog.LevelWarn, message, attrs...)
}

func (s *RedisStore) key(id ID) string { return redisconn.Key(s.prefix, id) }

func toRedis(w Write) redisconn.Write {
	return redisconn.Write{Owner: w.Owner, Data: w.Data, Lease: w.Lease, TTL: w.TTL}
}

func fromRedis(id ID, r redisconn.Record) Record {
	return Record{ID: id, Owner: r.Owner, Data: r.Data, Done: r.Done, Lease: r.Lease, Age: r.Age, Resent: r.Resent}
}

func redisWriteError(key string, accepted bool, err error) error {
	if err == nil && !accepted {
		return ErrNotOwner
	}
	return redisError(key, err)
}

// redisError puts an error about a key in the words of [Store].
func redisError(key string, err error) error {
	switch {
	case err == nil:
		return nil
	case redisconn.IsUnreadable(err):
		return fmt.Errorf("%w: Redis key %q: %w", ErrRecordUnreadable, key, err)
	case redisconn.IsFull(err):
		return fmt.Errorf("%w: Redis: %w", ErrStoreFull, err)
	case redisconn.IsReplica(err):
		return fmt.Errorf("idempotency: Redis: the server is a replica, and the store needs the master: %w", err)
	}
	return fmt.Errorf("idempotency: Redis: %w", err)
}
