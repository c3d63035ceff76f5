package idempotency_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// These tests put the whole guard on Redis, behind real sockets.

const patience = time.Minute // for what must happen, however loaded the machine

func guardOnRedis(t *testing.T, opts redis.Options, cfg idempotency.Config) (*idempotency.Guard, func(http.Handler) http.Handler) {
	client := redis.NewClient(&opts)
	t.Cleanup(func() { client.Close() })
	g := newGuard(t, idempotency.NewRedisStore(client, idempotency.RedisConfig{Logger: new(logBook).logger()}), cfg)
	return g, g.Middleware(idempotency.Route{})
}

func drain(t *testing.T, g *idempotency.Guard) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	require.NoError(t, g.Shutdown(ctx))
}

func TestConcurrentDuplicatesOverTwoGuardsRunOnce(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		const duplicates = 200
		var arrived sync.WaitGroup
		arrived.Add(duplicates)
		b := &backend{then: func(w http.ResponseWriter, _ *http.Request) {
			arrived.Wait()
			io.WriteString(w, time.Now().String())
		}}
		var sites [2]site
		for i := range sites {
			_, once := guardOnRedis(t, redis.Options{Addr: addr}, idempotency.Config{Wait: patience, StoreTimeout: patience})
			sites[i] = newSite(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				arrived.Done()
				once(b).ServeHTTP(w, r)
			}))
		}

		answers := make([]answer, duplicates)
		var wg sync.WaitGroup
		for i := range answers {
			wg.Go(func() { answers[i] = sites[i%2].send(pay()) })
		}
		wg.Wait()
		for _, a := range answers {
			require.Equal(t, 200, a.status, a.body)
			require.Equal(t, answers[0].body, a.body)
		}
		assert.Equal(t, 1, b.count())
	})
}

func TestResultIsSavedWhenRedisComesBack(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		const lease = 200 * time.Millisecond
		proxy := testenv.NewFaultProxy(t, addr)
		b := &backend{then: func(w http.ResponseWriter, _ *http.Request) {
			proxy.Down()
			io.WriteString(w, "charged")
		}}
		g, once := guardOnRedis(t, redis.Options{Addr: proxy.Addr}, idempotency.Config{Lease: lease})
		first := serve(once(b), pay())
		assert.Equal(t, "charged", first.body)

		time.Sleep(2 * lease)
		proxy.Heal()
		drain(t, g)
		_, other := guardOnRedis(t, redis.Options{Addr: addr}, idempotency.Config{})
		replays(t, first, serve(other(b), pay()))
		assert.Equal(t, 1, b.count())
	})
}

func TestLostReplyToAClaimNeitherRepeatsNorStrands(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		for key, tc := range map[string]struct{ maxRetries, first int }{
			"go-redis-sends-it-again": {0, 201},
			"go-redis-gives-up":       {-1, 503},
		} {
			proxy, b := testenv.NewFaultProxy(t, addr), &backend{}
			_, once := guardOnRedis(t, redis.Options{Addr: proxy.Addr, MaxRetries: tc.maxRetries}, idempotency.Config{Wait: patience})
			dropped := proxy.DropReply("POST /charges")
			assert.Equal(t, tc.first, serve(once(b), post("/charges", key, "")).status, key)
			<-dropped
			assert.Equal(t, "run 1", serve(once(b), post("/charges", key, "")).body, key)
			assert.Equal(t, 1, b.count(), key)
		}
	})
}

func TestClaimThatReachesRedisLateDoesNotStrandItsKey(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		proxy, b := testenv.NewFaultProxy(t, addr), &backend{}
		g, once := guardOnRedis(t, redis.Options{Addr: proxy.Addr, MaxRetries: -1}, idempotency.Config{})
		held := proxy.Hold("POST /charges")
		first := serveLater(once(b), pay())
		<-held.Caught
		proxy.CutAll()
		refused(t, <-first, 503, "store_unavailable")
		drain(t, g)
		held.Deliver()

		_, other := guardOnRedis(t, redis.Options{Addr: addr}, idempotency.Config{Wait: patience})
		assert.Equal(t, "run 1", serve(other(b), pay()).body)
	})
}

func TestSilentRedisGives503(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		for _, contextTimeouts := range []bool{false, true} {
			proxy, b := testenv.NewFaultProxy(t, addr), &backend{}
			proxy.BlackHole()
			// Of itself this client would wait for ever.
			opts := redis.Options{Addr: proxy.Addr, ReadTimeout: -1, ContextTimeoutEnabled: contextTimeouts}
			g, once := guardOnRedis(t, opts, idempotency.Config{StoreTimeout: 300 * time.Millisecond})
			a := serve(once(b), pay())
			refused(t, a, 503, "store_unavailable")
			assert.Equal(t, "true", a.header.Get("X-Should-Retry"))
			assert.NotContains(t, a.body, proxy.Addr)
			assert.Zero(t, b.count())
			proxy.Heal()
			drain(t, g)
		}
	})
}

func TestCredentialsProviderThatHangsGives503(t *testing.T) {
	hang := make(chan struct{})
	g, once := guardOnRedis(t, redis.Options{
		Addr: testenv.StartMiniredis(t).Addr(), ContextTimeoutEnabled: true,
		CredentialsProvider: func() (user, password string) {
			<-hang
			return "", ""
		},
	}, idempotency.Config{StoreTimeout: 300 * time.Millisecond})
	refused(t, serve(once(&backend{}), pay()), 503, "store_unavailable")
	close(hang)
	drain(t, g)
}

// A claimCounter is a hook that counts the SET commands that it sees.
type claimCounter struct{ seen atomic.Int64 }

func (*claimCounter) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*claimCounter) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (c *claimCounter) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if cmd.Name() == "set" {
			c.seen.Add(1)
		}
		return next(ctx, cmd)
	}
}

func TestLoneCallsGoThroughTheClientsHooks(t *testing.T) {
	for _, contextTimeouts := range []bool{false, true} {
		var hook claimCounter
		client := redis.NewClient(&redis.Options{Addr: testenv.StartMiniredis(t).Addr(), ContextTimeoutEnabled: contextTimeouts})
		t.Cleanup(func() { client.Close() })
		h := newGuard(t, idempotency.NewRedisStore(client, idempotency.RedisConfig{}), idempotency.Config{StoreTimeout: patience}).
			Middleware(idempotency.Route{})(&backend{})
		client.AddHook(&hook)
		replays(t, serve(h, pay()), serve(h, pay()))
		assert.EqualValues(t, 2, hook.seen.Load())
	}
}

func TestProcessThatDiesAfterItsEffectIsNeverRunAgain(t *testing.T) {
	if addr := os.Getenv("DYING_REDIS"); addr != "" {
		_, once := guardOnRedis(t, redis.Options{Addr: addr}, idempotency.Config{Lease: time.Hour})
		serve(once(&backend{then: func(http.ResponseWriter, *http.Request) {
			require.NoError(t, os.WriteFile(os.Getenv("DYING_EFFECT"), nil, 0o600))
			os.Exit(7)
		}}), pay())
		return
	}

	// On miniredis the test can move the store's clock, and need not race a lease.
	server, effect := testenv.StartMiniredis(t), filepath.Join(t.TempDir(), "effect")
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "DYING_REDIS="+server.Addr(), "DYING_EFFECT="+effect)
	exit, _ := errors.AsType[*exec.ExitError](child.Run())
	require.NotNil(t, exit)
	require.Equal(t, 7, exit.ExitCode())
	require.FileExists(t, effect)

	b := &backend{}
	_, once := guardOnRedis(t, redis.Options{Addr: server.Addr()}, idempotency.Config{Wait: -1})
	refused(t, serve(once(b), pay()), 409, "in_progress")
	for range 3 {
		server.FastForward(24 * time.Hour)
		refused(t, serve(once(b), pay()), 500, "outcome_unknown")
	}
	assert.Zero(t, b.count())
}

func TestFirstCopyOfAResentClaimDoesNotStrandAFreedKey(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		proxy := testenv.NewFaultProxy(t, addr)
		b := &backend{then: func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
		}}
		_, once := guardOnRedis(t, redis.Options{Addr: proxy.Addr, MinRetryBackoff: -1}, idempotency.Config{Wait: 10 * time.Second, StoreTimeout: patience})
		held := proxy.Hold("POST /charges")
		first := serveLater(once(b), pay())
		<-held.Caught
		proxy.CutAll()
		require.Equal(t, 200, (<-first).status)
		held.Deliver()

		assert.Equal(t, 200, serve(once(b), pay()).status)
		assert.Equal(t, 2, b.count())
	})
}
