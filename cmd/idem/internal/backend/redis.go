package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/url"
	"strconv"
	"strings"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency"
)

// The guard logs the failures that matter, and go-redis would log every dial.
var silenceRedis = sync.OnceFunc(func() { redis.SetLogger(quiet{}) })

type quiet struct{}

func (quiet) Printf(context.Context, string, ...any) {}

func (b *Backend) openRedis(ctx context.Context, spec string) (idempotency.Store, error) {
	silenceRedis()
	u, query, err := parseURL(spec)
	if err != nil {
		return nil, err
	}
	if err := checkPoolSizes(query); err != nil {
		return nil, err
	}
	cfg, err := b.takeRedisConfig(query)
	if err != nil {
		return nil, err
	}
	scheme, topology, _ := strings.Cut(u.Scheme, "+")
	u.Scheme, u.RawQuery = scheme, query.Encode()
	client, err := connectRedis(ctx, topology, u.String())
	if err != nil {
		return nil, err
	}
	b.closers = append(b.closers, client.Close)

	store := idempotency.NewRedisStore(client, cfg)
	if b.opts.Access != Serve || b.opts.AllowEviction {
		return store, nil
	}
	switch err := store.Check(ctx); {
	case errors.Is(err, idempotency.ErrRedisMayEvict):
		return nil, fmt.Errorf("%w; or start with --allow-eviction", err)
	case err != nil:
		b.opts.Logger.LogAttrs(ctx, slog.LevelWarn, "cannot tell whether Redis may evict records; make sure that it does not",
			slog.Any("error", err))
	}
	return store, nil
}

// takeRedisConfig removes the store's own parameters from a query.
func (b *Backend) takeRedisConfig(query url.Values) (idempotency.RedisConfig, error) {
	cfg := idempotency.RedisConfig{Prefix: take(query, "prefix"), Logger: b.opts.Logger}
	if text := take(query, "remember"); text != "" {
		n, err := strconv.ParseInt(text, 10, 32)
		if err != nil || n < 0 {
			return cfg, fmt.Errorf("the parameter remember must be a number of keys from 0 to %d", math.MaxInt32)
		}
		cfg.Remember = cmp.Or(int(n), -1)
	}
	wait, err := strconv.ParseBool(cmp.Or(take(query, "wait_for_replicas"), "true"))
	if err != nil {
		return cfg, errors.New("the parameter wait_for_replicas must be true or false")
	}
	cfg.NoReplicaWait = !wait
	if b.opts.Access != Serve {
		cfg.Remember = -1 // an operator's command starts no work, and must not hold up those that do
	}
	return cfg, nil
}

// checkPoolSizes refuses the values at which go-redis would panic.
func checkPoolSizes(query url.Values) error {
	for _, name := range []string{"pool_size", "min_idle_conns", "max_idle_conns", "max_active_conns"} {
		for _, text := range query[name] {
			n, err := strconv.ParseInt(text, 10, 32)
			if errors.Is(err, strconv.ErrRange) || n < 0 && name == "pool_size" {
				return fmt.Errorf("the parameter %s must be from 0 to %d", name, math.MaxInt32)
			}
		}
	}
	return nil
}

// connectRedis returns a client whose server has answered.
func connectRedis(ctx context.Context, topology, spec string) (redis.UniversalClient, error) {
	switch topology {
	case "":
		opts, err := redis.ParseURL(spec)
		if err != nil {
			return nil, err
		}
		opts.ContextTimeoutEnabled = true
		return ping(ctx, redis.NewClient(opts))
	case "cluster":
		opts, err := redis.ParseClusterURL(spec)
		if err != nil {
			return nil, err
		}
		opts.ContextTimeoutEnabled = true
		return ping(ctx, redis.NewClusterClient(opts))
	case "sentinel":
		return connectSentinel(ctx, spec)
	}
	return nil, errors.New("want redis://, redis+cluster:// or redis+sentinel://, or the same with rediss for TLS")
}

func connectSentinel(ctx context.Context, spec string) (redis.UniversalClient, error) {
	opts, err := redis.ParseFailoverURL(spec)
	switch {
	case err != nil:
		return nil, err
	case opts.MasterName == "":
		return nil, errors.New("name the master, as in redis+sentinel://host:26379?master_name=mymaster")
	case opts.RouteByLatency || opts.RouteRandomly || opts.ReplicaOnly:
		return nil, errors.New("remove route_by_latency, route_randomly and replica_only: " +
			"the store uses only the master, since a replica's records may be stale")
	}
	opts.ContextTimeoutEnabled = true
	client, err := ping(ctx, redis.NewFailoverClient(opts))
	// The sentinels' login goes to the master only if it asks for one: an open
	// master would refuse a user that it does not know.
	if isLoginRefused(err) && opts.Username == "" && opts.Password == "" && opts.SentinelPassword != "" {
		shared := *opts
		shared.Username, shared.Password = opts.SentinelUsername, opts.SentinelPassword
		client, err = ping(ctx, redis.NewFailoverClient(&shared))
	}
	if isLoginRefused(err) {
		return nil, fmt.Errorf("%w; the user and password before the host are for the sentinels, and for the master "+
			"unless the parameters username and password give it its own", err)
	}
	return client, err
}

// isLoginRefused goes by the text, which is all that go-redis keeps of a sentinel's error.
func isLoginRefused(err error) bool {
	return err != nil && (strings.Contains(err.Error(), "NOAUTH") || strings.Contains(err.Error(), "WRONGPASS"))
}

// ping returns the client if its server answers, and otherwise closes it.
func ping(ctx context.Context, client redis.UniversalClient) (redis.UniversalClient, error) {
	if err := client.Ping(ctx).Err(); err != nil {
		return nil, errors.Join(err, client.Close())
	}
	return client, nil
}
