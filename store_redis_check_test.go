package idempotency_test

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testenv"
)

func TestRedisCheck(t *testing.T) {
	for _, tc := range []struct {
		name, limit, policy string
		denied              []any
		evicts              bool
		says                string
	}{
		{name: "no eviction", limit: "1gb", policy: "noeviction"},
		{name: "no limit", limit: "0", policy: "allkeys-lru"},
		{name: "evicts", limit: "1gb", policy: "volatile-ttl", evicts: true, says: "volatile-ttl"},
		{name: "CONFIG denied", limit: "1gb", policy: "volatile-lru", denied: []any{"-config"}, evicts: true, says: "volatile-lru"},
		{name: "INFO denied", limit: "1gb", policy: "allkeys-lfu", denied: []any{"-info"}, evicts: true, says: "allkeys-lfu"},
		{name: "both denied", limit: "1gb", policy: "volatile-lru", denied: []any{"-info", "-config"}, says: "NOPERM"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			client := testenv.StartRedis(t, "--maxmemory", tc.limit, "--maxmemory-policy", tc.policy).Client()
			require.NoError(t, client.Do(t.Context(), append([]any{"acl", "setuser", "default"}, tc.denied...)...).Err())
			s := redisStoreOn(client)
			switch err := s.Check(t.Context()); {
			case tc.says == "":
				assert.NoError(t, err)
			case tc.evicts:
				assert.ErrorIs(t, err, idempotency.ErrRedisMayEvict)
				assert.ErrorContains(t, err, tc.says)
			default:
				assert.NotErrorIs(t, err, idempotency.ErrRedisMayEvict)
				assert.ErrorContains(t, err, tc.says)
			}
			w := redisClaimed(t, s, redisWrite())
			assert.Equal(t, []idempotency.ID{w.ID}, redisListed(t, s, ""))
		})
	}
}

type redisLogLines chan string

func (l redisLogLines) Write(line []byte) (int, error) {
	l <- string(line)
	return len(line), nil
}

func TestRedisWarnsOfEvictionOnceAndOffTheRequestsPath(t *testing.T) {
	server := testenv.StartRedis(t, "--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru")
	proxy := testenv.NewFaultProxy(t, server.Addr)
	lines := make(redisLogLines, 100)
	s := idempotency.NewRedisStore(redisClientAt(t, proxy.Addr), idempotency.RedisConfig{Logger: slog.New(slog.NewTextHandler(lines, nil))})

	question := proxy.Hold("memory")
	redisClaimed(t, s, redisWrite())
	<-question.Caught
	redisClaimed(t, s, redisWrite())
	question.Deliver()
	assert.Regexp(t, "level=WARN.*volatile-lru", <-lines)

	for range 20 {
		redisClaimed(t, s, redisWrite())
	}
	assert.Empty(t, lines)
}

// The commands are the ones that docs/redis.md lists.
func TestRedisNeedsOnlyTheDocumentedCommands(t *testing.T) {
	t.Parallel()
	client := testenv.StartRedis(t).Client()
	require.NoError(t, client.Do(t.Context(), "acl", "setuser", "default", "-@all", "+acl",
		"+get", "+set", "+del", "+pttl", "+pexpireat", "+time",
		"+persist", "+renamenx", "+eval", "+evalsha", "+scan", "+info").Err())
	client.Do(t.Context(), "acl", "setuser", "default", "+pexpiretime") // unknown before 7.0
	redisConforms(t, client)
}
