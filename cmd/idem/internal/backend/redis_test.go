package backend_test

import (
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// admin returns a function that runs commands on one connection, which stays
// logged in whatever they do to the default user.
func admin(t *testing.T, addr string) func(command string) error {
	client := redis.NewClient(&redis.Options{Addr: addr, PoolSize: 1})
	t.Cleanup(func() { client.Close() })
	return func(command string) error {
		var args []any
		for word := range strings.FieldsSeq(command) {
			args = append(args, word)
		}
		return client.Do(t.Context(), args...).Err()
	}
}

func TestDocumentedACLIsEnough(t *testing.T) {
	manual, err := os.ReadFile("../../../../docs/redis.md")
	require.NoError(t, err)
	acl := regexp.MustCompile(`(?m)^ACL SETUSER .*`).FindAllString(string(manual), -1)
	require.Len(t, acl, 3)
	grant := func(addr string, lines []string) {
		run := admin(t, addr)
		for i, line := range lines {
			if err := run(line); i != 1 || run("PEXPIRETIME key") == nil { // the second needs Redis 7.0
				require.NoError(t, err, line)
			}
		}
		require.NoError(t, run("ACL SETUSER default resetpass >other"))
	}
	server, cluster := testenv.StartRedis(t), testenv.StartRedisCluster(t)
	grant(server.Addr, acl[:2])
	for _, addr := range cluster.Addrs {
		grant(addr, acl)
	}

	for _, spec := range []string{"redis://idem:secret@" + server.Addr + "/3", "redis+cluster://idem:secret@" + cluster.Addrs[0]} {
		var log strings.Builder
		ctx := t.Context()
		b, err := backend.Open(ctx, backend.Options{Store: spec, Journal: "off", Logger: slog.New(slog.NewTextHandler(&log, nil))})
		require.NoError(t, err)
		defer b.Close()
		assert.Empty(t, log.String(), "it could ask about eviction")
		require.NoError(t, b.Ready(ctx))

		w := idempotency.Write{ID: idempotency.ID{1}, Owner: idempotency.Owner{1}, Lease: time.Hour, TTL: time.Hour}
		for range 2 {
			_, _, err = b.Store.Claim(ctx, w)
			require.NoError(t, err)
		}
		require.NoError(t, b.Store.Renew(ctx, w))
		listed := 0
		for cursor, more := "", true; more; more = cursor != "" { // on a Cluster, a page can be empty
			page, next, err := b.Store.ListUnfinished(ctx, cursor, 10)
			require.NoError(t, err)
			listed, cursor = listed+len(page), next
		}
		assert.Equal(t, 1, listed, spec)
		require.NoError(t, b.Store.Finish(ctx, w))
		require.NoError(t, b.Store.Forget(ctx, w.ID, w.Owner))
		_, err = b.Store.Get(ctx, w.ID)
		require.ErrorIs(t, err, idempotency.ErrNotFound)
	}
}

func TestRedisParametersThatCannotWorkAreNamed(t *testing.T) {
	closed := fmt.Sprint("127.0.0.1:", testenv.FreePort(t))
	sentinel := "redis+sentinel://" + closed + "?master_name=main&"
	check := func(url, parameter string) {
		_, err := open(t, backend.Options{Store: url + parameter, Journal: "off"})
		name, _, _ := strings.Cut(parameter, "=")
		assert.ErrorContains(t, err, name)
	}
	for _, parameter := range []string{"route_by_latency=true", "route_randomly=1", "replica_only=true"} {
		check(sentinel, parameter)
	}
	for _, url := range []string{sentinel, "redis://" + closed + "?", "redis+cluster://" + closed + "?"} {
		check(url, "pool_size=-1")
		check(url, "max_active_conns=9999999999")
	}
}

func TestSentinelLogins(t *testing.T) {
	s := testenv.StartSentinel(t)
	sentinel, master := admin(t, s.Addrs[0]), admin(t, s.Master.Addr)
	try := func(login, parameters string) error {
		b, err := open(t, backend.Options{Store: "redis+sentinel://" + login + s.Addrs[0] + "?master_name=main" + parameters, Journal: "off"})
		if err != nil {
			assert.NotContains(t, err.Error(), "SECRET")
			return err
		}
		return b.Ready(t.Context())
	}
	require.NoError(t, sentinel("ACL SETUSER watcher on >SECRET1 allchannels +@all"))
	require.NoError(t, try("watcher:SECRET1@", ""), "the master is open")

	require.NoError(t, master("ACL SETUSER default >SECRET2"))
	require.NoError(t, try("", "&password=SECRET2"), "the sentinel is open")
	require.NoError(t, try(":SECRET2@", ""), "the sentinel is open")

	require.NoError(t, sentinel("ACL SETUSER default >SECRET2"))
	require.NoError(t, try(":SECRET2@", ""), "both have the same")
	require.NoError(t, try("watcher:SECRET1@", "&password=SECRET2"), "each has its own")
	for _, wrong := range [][2]string{{"watcher:SECRET1@", ""}, {"", "&password=SECRET2"}, {":SECRET2@", "&password=SECRET3"}} {
		assert.ErrorContains(t, try(wrong[0], wrong[1]), "are for the sentinels", wrong)
	}
}

func TestRedisURLTurnsEachProtectionOff(t *testing.T) {
	master := testenv.StartRedis(t)
	replica := master.StartReplica()
	open := func(query string) (*backend.Backend, error) {
		b, err := backend.Open(t.Context(), backend.Options{Store: "redis://" + master.Addr + query, Journal: "off", Logger: slog.New(slog.DiscardHandler)})
		if err == nil {
			t.Cleanup(func() { b.Close() })
		}
		return b, err
	}
	for query, want := range map[string]int{"": 1_000_000, "?remember=500": 500, "?remember=0": 0} {
		b, err := open(query)
		require.NoError(t, err)
		assert.Equal(t, want, b.Store.(idempotency.LossyStore).Remember(), query)
		require.NoError(t, b.Ready(t.Context()))
	}
	for _, name := range []string{"remember", "wait_for_replicas"} {
		_, err := open("?" + name + "=-1")
		assert.ErrorContains(t, err, "the parameter "+name)
	}

	replica.Kill()
	b, err := open("?wait_for_replicas=false")
	require.NoError(t, err)
	assert.NoError(t, b.Ready(t.Context()))
}
