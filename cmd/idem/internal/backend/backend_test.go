package backend_test

import (
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func open(t *testing.T, opts backend.Options) (*backend.Backend, error) {
	opts.Logger = slog.New(slog.DiscardHandler)
	b, err := backend.Open(t.Context(), opts)
	if err == nil {
		t.Cleanup(func() { assert.NoError(t, b.Close()) })
	}
	return b, err
}

func TestOperatorSeesWhatTheServerWrote(t *testing.T) {
	for name, store := range map[string]func(*testing.T) string{
		"sqlite":   func(*testing.T) string { return "sqlite:odd #name%.db?table=mine" },
		"postgres": func(t *testing.T) string { return testenv.StartPostgres(t).URL + "&table=mine" },
		"redis": func(t *testing.T) string {
			return "redis://:p%40ss@" + testenv.StartRedis(t, "--requirepass", "p@ss").Addr + "/2?prefix=mine:"
		},
		"cluster": func(t *testing.T) string {
			return "redis+cluster://" + strings.Replace(strings.Join(testenv.StartRedisCluster(t).Addrs, "&addr="), "&", "?", 1)
		},
		"sentinel": func(t *testing.T) string {
			s := testenv.StartSentinel(t)
			return "redis+sentinel://" + s.Addrs[0] + "?master_name=" + s.MasterName
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			spec, id := store(t), idempotency.ID{1}
			server, err := open(t, backend.Options{Store: spec})
			require.NoError(t, err)
			require.NoError(t, server.Ready(t.Context()))
			require.NoError(t, server.Store.Finish(t.Context(), idempotency.Write{ID: id, TTL: time.Hour}))
			require.NoError(t, server.Journal.Append(t.Context(), idempotency.Entry{Time: time.Now(), ID: id, Attempt: "a", Verdict: "ran"}))

			operator, err := open(t, backend.Options{Store: spec, Access: backend.Read})
			require.NoError(t, err)
			_, err = operator.Store.Get(t.Context(), id)
			require.NoError(t, err)
			entries := 0
			for _, err := range operator.Journal.Search(t.Context(), idempotency.Query{ID: id}) {
				require.NoError(t, err)
				entries++
			}
			assert.Equal(t, 1, entries)
		})
	}
}

func TestOperatorCreatesNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, opts := range []backend.Options{
		{Store: "sqlite:typo.db", Access: backend.Resolve},
		{Store: "sqlite:typo.db", Access: backend.ReadJournal},
		{Store: "memory", Access: backend.ReadJournal},
		{Store: "memory", Access: backend.ReadStore},
	} {
		_, err := open(t, opts)
		assert.Error(t, err, opts)
	}
	left, err := os.ReadDir(".")
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestRedisThatMayEvictNeedsConsent(t *testing.T) {
	r := testenv.StartRedis(t, "--maxmemory", "50mb", "--maxmemory-policy", "volatile-lru")
	_, err := open(t, backend.Options{Store: "redis://" + r.Addr, Journal: "off"})
	assert.ErrorContains(t, err, "--allow-eviction")
	_, err = open(t, backend.Options{Store: "redis://" + r.Addr, Journal: "off", AllowEviction: true})
	assert.NoError(t, err)
}

func TestNoErrorShowsAPassword(t *testing.T) {
	closed := fmt.Sprint("127.0.0.1:", testenv.FreePort(t))
	for _, scheme := range []string{"postgres", "redis", "redis+cluster", "redis+sentinel", "mysql"} {
		for _, form := range []string{
			"://u:SECRET@HOST/1", "://u:SECRET%zz@HOST", "://u:12/SECRET@HOST", "://u:12?SECRET@HOST", "://u:12#SECRET@HOST",
			"://u@HOST/1?password=SECRET&sslmode=odd", "://u@HOST/1?password=a@SECRET", ":u:SECRET@HOST", " password=SECRET",
		} {
			spec := scheme + strings.Replace(form, "HOST", closed, 1)
			_, err := open(t, backend.Options{Store: spec, Journal: "off"})
			require.Error(t, err, spec)
			assert.NotContains(t, err.Error(), "SECRET", spec)
		}
	}
}
