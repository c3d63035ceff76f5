package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"
)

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
	masters, err := redisChore(ctx, s.conn, s.conn.masters)
	if err != nil {
		return fmt.Errorf("idempotency: Redis: cannot ask about eviction: %w", err)
	}
	// A chore each, so that a silent master does not hide what the others say.
	errs := make([]error, len(masters))
	var wg sync.WaitGroup
	for i, m := range masters {
		wg.Go(func() {
			policy, err := redisChore(ctx, s.conn, m.evictionPolicy)
			if err != nil {
				errs[i] = fmt.Errorf("idempotency: Redis: cannot ask %s about eviction: %w", m.name, err)
			} else if policy != redisNoEviction {
				errs[i] = fmt.Errorf("%w: %s has maxmemory-policy %q; set it to noeviction", ErrRedisMayEvict, m.name, policy)
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

const redisNoEviction = "noeviction"

// evictionPolicy returns the policy in effect: a server with no memory limit
// never evicts. One that does not tell its limit is taken to have one.
func (m redisMaster) evictionPolicy(ctx context.Context) (string, error) {
	info, infoErr := m.client.Info(ctx, "memory").Result()
	if infoErr != nil && !redisRefused(infoErr) {
		return "", infoErr
	}
	policy, limit := redisInfoField(info, "maxmemory_policy"), redisInfoField(info, "maxmemory")
	if policy == "" {
		config, configErr := m.client.ConfigGet(ctx, "maxmemory*").Result()
		if policy, limit = config["maxmemory-policy"], config["maxmemory"]; policy == "" {
			untold := errors.New("no policy in the reply")
			return "", fmt.Errorf("INFO: %w; CONFIG GET: %w", cmp.Or(infoErr, untold), cmp.Or(configErr, untold))
		}
	}
	if limit == "0" {
		return redisNoEviction, nil
	}
	return policy, nil
}

const (
	redisCheckEvery   = 10 * time.Minute // settings change, and so do masters
	redisCheckTimeout = 30 * time.Second
)

// watchEviction starts a Check in the background if one is due.
func (s *RedisStore) watchEviction() {
	now, due := time.Now(), s.nextCheck.Load()
	if now.Unix() < due || !s.nextCheck.CompareAndSwap(due, now.Add(redisCheckEvery).Unix()) {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), redisCheckTimeout)
		defer cancel()
		if err := s.Check(ctx); errors.Is(err, ErrRedisMayEvict) {
			s.nextCheck.Store(math.MaxInt64)
			cmp.Or(s.logger, slog.Default()).WarnContext(ctx,
				"idempotency: Redis may evict records, and their actions could then run twice", slog.Any("error", err))
		}
	}()
}
