package backend

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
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
	prefix := take(query, "prefix")
	scheme, topology, _ := strings.Cut(u.Scheme, "+")
	u.Scheme, u.RawQuery = scheme, query.Encode()
	client, err := newRedisClient(topology, u.String())
	if err != nil {
		return nil, err
	}
	b.closers = append(b.closers, client.Close)
	if err := client.Ping(ctx).Err(); err != nil {
		return nil, err
	}

	store := idempotency.NewRedisStore(client, idempotency.RedisConfig{Prefix: prefix, Logger: b.opts.Logger})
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

func newRedisClient(topology, url string) (redis.UniversalClient, error) {
	switch topology {
	case "":
		opts, err := redis.ParseURL(url)
		if err != nil {
			return nil, err
		}
		opts.ContextTimeoutEnabled = true
		return redis.NewClient(opts), nil
	case "cluster":
		opts, err := redis.ParseClusterURL(url)
		if err != nil {
			return nil, err
		}
		opts.ContextTimeoutEnabled = true
		return redis.NewClusterClient(opts), nil
	case "sentinel":
		opts, err := redis.ParseFailoverURL(url)
		if err != nil {
			return nil, err
		}
		if opts.MasterName == "" {
			return nil, errors.New("name the master, as in redis+sentinel://host:26379?master_name=mymaster")
		}
		opts.ContextTimeoutEnabled = true
		return redis.NewFailoverClient(opts), nil
	}
	return nil, errors.New("want redis://, redis+cluster:// or redis+sentinel://, or the same with rediss for TLS")
}
