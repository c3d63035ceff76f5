package idempotency_test

import (
	"context"
	"crypto/fips140"
	"crypto/rand"
	"encoding/hex"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/internal/timing"
	"github.com/idempotency/idempotency/storetest"
)

func redisClosing[C redis.UniversalClient](t testing.TB, client C) C {
	t.Cleanup(func() { client.Close() })
	return client
}

func redisClientAt(t testing.TB, addr string) *redis.Client {
	return redisClosing(t, redis.NewClient(&redis.Options{Addr: addr}))
}

func redisStoreOn(client redis.UniversalClient) *idempotency.RedisStore {
	return idempotency.NewRedisStore(client, idempotency.RedisConfig{Logger: slog.New(slog.DiscardHandler)})
}

func redisKey(w idempotency.Write) string { return "idem:" + w.ID.String() }

func redisWrite() idempotency.Write {
	w := idempotency.Write{Data: []byte("data\x00\xff"), Lease: time.Hour, TTL: 24 * time.Hour}
	rand.Read(w.ID[:])
	return redisRival(w)
}

func redisRival(w idempotency.Write) idempotency.Write {
	rand.Read(w.Owner[:])
	return w
}

func redisClaimed(t testing.TB, s idempotency.Store, w idempotency.Write) idempotency.Write {
	t.Helper()
	_, claimed, err := s.Claim(t.Context(), w)
	require.NoError(t, err)
	require.True(t, claimed)
	return w
}

func redisReplays(t testing.TB, s idempotency.Store, w idempotency.Write) {
	t.Helper()
	held, claimed, err := s.Claim(t.Context(), redisRival(w))
	require.NoError(t, err)
	assert.False(t, claimed)
	assert.Equal(t, idempotency.Record{ID: w.ID, Owner: w.Owner, Data: w.Data, Done: true}, held)
}

// redisListed returns the ids in a listing from cursor to its end.
func redisListed(t testing.TB, s idempotency.Store, cursor string) (ids []idempotency.ID) {
	t.Helper()
	for range 10000 {
		page, next, err := s.ListUnfinished(t.Context(), cursor, 10)
		require.NoError(t, err)
		for _, r := range page {
			ids = append(ids, r.ID)
		}
		if cursor = next; next == "" {
			return ids
		}
	}
	require.Fail(t, "the listing does not end")
	return nil
}

// redisCalls returns a call of each method that is about one record.
func redisCalls(s idempotency.Store, w idempotency.Write) map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"Claim":    func(ctx context.Context) error { _, _, err := s.Claim(ctx, w); return err },
		"Get":      func(ctx context.Context) error { _, err := s.Get(ctx, w.ID); return err },
		"Renew":    func(ctx context.Context) error { return s.Renew(ctx, w) },
		"Finish":   func(ctx context.Context) error { return s.Finish(ctx, w) },
		"Release":  func(ctx context.Context) error { return s.Release(ctx, w.ID, w.Owner) },
		"TakeOver": func(ctx context.Context) error { return s.TakeOver(ctx, w.Owner, redisRival(w)) },
		"Replace": func(ctx context.Context) error {
			return s.Replace(ctx, idempotency.Record{Owner: w.Owner, Data: w.Data}, redisRival(w), true)
		},
		"Forget": func(ctx context.Context) error { return s.Forget(ctx, w.ID, w.Owner) },
	}
}

// A redisHook sees each round trip before it is made.
type redisHook func(cmds []redis.Cmder)

func (redisHook) DialHook(next redis.DialHook) redis.DialHook { return next }

func (h redisHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		h([]redis.Cmder{cmd})
		return next(ctx, cmd)
	}
}

func (h redisHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		h(cmds)
		return next(ctx, cmds)
	}
}

func TestRedisValuesKeepTheirFormat(t *testing.T) {
	const (
		key   = "idem:01020000000000000000000000000000"
		owner = "aabb0000000000000000000000000000"
		// A TTL of a day and a lease of an hour, then the age.
		unfinished = "0175" + owner + "000005265c00" + "00000036ee80"
	)
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		ctx, client := t.Context(), redisClientAt(t, addr)
		s := redisStoreOn(client)
		stored := func() string { return hex.EncodeToString([]byte(client.Get(ctx, key).Val())) }
		w := redisClaimed(t, s, idempotency.Write{
			ID: idempotency.ID{1, 2}, Owner: idempotency.Owner{0xaa, 0xbb},
			Data: []byte("hi"), Lease: time.Hour, TTL: 24 * time.Hour,
		})
		assert.Equal(t, unfinished+"000000000000"+"6869", stored())

		// Written half an hour ago, at the age of 2^40 ms.
		value, err := hex.DecodeString(unfinished + "010000000000" + "6869")
		require.NoError(t, err)
		require.NoError(t, client.Set(ctx, key, value, w.TTL-30*time.Minute).Err())
		for _, lease := range []time.Duration{30 * time.Minute, time.Hour} {
			r, err := s.Get(ctx, w.ID)
			require.NoError(t, err)
			assert.InDelta(t, lease, r.Lease, float64(time.Minute))
			assert.InDelta(t, 1<<40*time.Millisecond+30*time.Minute, r.Age, float64(time.Minute))
			require.NoError(t, s.Renew(ctx, w))
		}

		require.NoError(t, s.Finish(ctx, w))
		assert.Equal(t, "0164"+owner+"6869", stored())
	})
}

func TestRedisKeepsTheLongestDurations(t *testing.T) {
	s, w := redisStoreOn(testenv.StartRedis(t).Client()), redisWrite()
	w.Lease, w.TTL = math.MaxInt64, math.MaxInt64
	require.NoError(t, s.Renew(t.Context(), redisClaimed(t, s, w)))
	r, err := s.Get(t.Context(), w.ID)
	require.NoError(t, err)
	assert.InDelta(t, w.Lease, r.Lease, float64(time.Minute))
	assert.Less(t, r.Age, time.Minute)
}

func TestRedisNeverOverwritesWhatItCannotRead(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		ctx, client := t.Context(), redisClientAt(t, addr)
		s := redisStoreOn(client)
		pad := strings.Repeat("\x00", 40)
		for name, plant := range map[string][]any{
			"a foreign value":       {"set", "somebody else's text, long enough to be a record", "ex", 3600},
			"an empty value":        {"set", "", "ex", 3600},
			"a newer format":        {"set", "\x02d" + pad, "ex", 3600},
			"an unknown state":      {"set", "\x01x" + pad, "ex", 3600},
			"done, cut short":       {"set", "\x01d" + pad[:15], "ex", 3600},
			"unfinished, cut short": {"set", "\x01u" + pad[:33], "ex", 3600},
			"unfinished, no expiry": {"set", "\x01u" + pad},
			"the wrong type":        {"rpush", "item"},
		} {
			t.Run(name, func(t *testing.T) {
				w := redisWrite()
				require.NoError(t, client.Do(ctx, append([]any{plant[0], redisKey(w)}, plant[1:]...)...).Err())
				before := client.Get(ctx, redisKey(w)).String()
				for method, call := range redisCalls(s, w) {
					err := call(ctx)
					assert.ErrorIs(t, err, idempotency.ErrRecordUnreadable, method)
					assert.ErrorContains(t, err, redisKey(w), method)
				}
				assert.Equal(t, before, client.Get(ctx, redisKey(w)).String())
				assert.Contains(t, redisListed(t, s, ""), w.ID)
			})
		}
	})
}

func TestRedisReplaysAResultThatWasMadePermanent(t *testing.T) {
	client := redisClientAt(t, testenv.StartMiniredis(t).Addr())
	s, w := redisStoreOn(client), redisWrite()
	require.NoError(t, s.Finish(t.Context(), w))
	require.True(t, client.Persist(t.Context(), redisKey(w)).Val())
	redisReplays(t, s, w)
}

func TestRedisPrefixesAreText(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		client, shared := redisClientAt(t, addr), redisWrite()
		own := make(map[*idempotency.RedisStore]idempotency.ID)
		for _, prefix := range []string{"a", "a0", "ab", "a*", "a?", "a[b]", `a\`, `a\b`, "a[", "{a}", "é \n"} {
			s := idempotency.NewRedisStore(client, idempotency.RedisConfig{Prefix: prefix})
			redisClaimed(t, s, redisRival(shared))
			own[s] = redisClaimed(t, s, redisWrite()).ID
			for _, stranger := range []string{"note", strings.Repeat("z", 32), strings.Repeat("A", 32)} {
				require.NoError(t, client.Set(t.Context(), prefix+stranger, "v", 0).Err())
			}
		}
		for s, id := range own {
			assert.ElementsMatch(t, []idempotency.ID{shared.ID, id}, redisListed(t, s, ""))
		}
	})
}

func TestRedisTakesOneRoundTripToClaimSaveOrReplay(t *testing.T) {
	client, w := redisClientAt(t, testenv.StartMiniredis(t).Addr()), redisWrite()
	var mu sync.Mutex
	var trips []string
	client.AddHook(redisHook(func(cmds []redis.Cmder) {
		mu.Lock()
		defer mu.Unlock()
		if strings.Contains(cmds[0].String(), redisKey(w)) {
			trips = append(trips, cmds[0].Name())
		}
	}))
	s := redisStoreOn(client)
	require.NoError(t, s.Finish(t.Context(), redisWrite()))
	require.NoError(t, s.Finish(t.Context(), redisClaimed(t, s, w)))
	redisReplays(t, s, w)
	assert.Equal(t, []string{"set", "evalsha", "set"}, trips)
}

func TestRedisRefusesWhatItCannotUse(t *testing.T) {
	addr := testenv.StartMiniredis(t).Addr()
	for want, client := range map[string]redis.UniversalClient{
		"nil":  nil,
		"Ring": redisClosing(t, redis.NewRing(&redis.RingOptions{Addrs: map[string]string{"a": addr}})),
	} {
		s := redisStoreOn(client)
		for method, call := range redisCalls(s, redisWrite()) {
			assert.ErrorContains(t, call(t.Context()), want, method)
		}
		assert.ErrorContains(t, s.Check(t.Context()), want)
	}
	for _, cursor := range []string{"x", "0", "0-0-0-0", "1-1-1-1 ", "1-1-1--1"} {
		_, _, err := redisStoreOn(redisClientAt(t, addr)).ListUnfinished(t.Context(), cursor, 1)
		assert.ErrorContains(t, err, "not a cursor")
	}
}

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
		"+persist", "+renamenx", "+eval", "+evalsha", "+scan", "+info", "+wait").Err())
	client.Do(t.Context(), "acl", "setuser", "default", "+pexpiretime") // unknown before 7.0
	redisConforms(t, client)
}

func TestRedisIsRightWhenRepliesAreLost(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		ctx, proxy := t.Context(), testenv.NewFaultProxy(t, addr)
		s, first := redisStoreOn(redisClientAt(t, proxy.Addr)), redisWrite()
		first.Lease = 0
		second := redisRival(first)
		for _, step := range []func() error{
			func() error { redisClaimed(t, s, first); return nil },
			func() error { return s.Release(ctx, first.ID, first.Owner) },
			func() error { redisClaimed(t, s, first); return nil },
			func() error { return s.Renew(ctx, first) },
			func() error { return s.TakeOver(ctx, first.Owner, second) },
			func() error { return s.Finish(ctx, second) },
			func() error { redisReplays(t, s, second); return nil },
			func() error { return s.Forget(ctx, second.ID, second.Owner) },
		} {
			dropped := proxy.DropReply(redisKey(first))
			require.NoError(t, step())
			<-dropped
		}
		_, err := s.Get(ctx, first.ID)
		assert.ErrorIs(t, err, idempotency.ErrNotFound)
	})
}

func TestRedisGivesOneClaimPerKeyWhenPipelinesAreSentAgain(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		proxy := testenv.NewFaultProxy(t, addr)
		s := redisStoreOn(redisClosing(t, redis.NewClient(&redis.Options{Addr: proxy.Addr, MaxRetries: 20, MinRetryBackoff: -1, MaxRetryBackoff: -1})))
		var wg sync.WaitGroup
		winners := make([]chan idempotency.Owner, 8)
		for i := range winners {
			w := redisWrite()
			winners[i] = make(chan idempotency.Owner, 8)
			proxy.DropReply(redisKey(w))
			for range cap(winners[i]) {
				wg.Go(func() {
					w := redisRival(w)
					if _, claimed, err := s.Claim(t.Context(), w); assert.NoError(t, err) && claimed {
						winners[i] <- w.Owner
					}
				})
			}
		}
		wg.Wait()
		for _, w := range winners {
			assert.Len(t, w, 1)
		}
	})
}

func TestRedisReturnsWithItsContextWhenTheServerNeverAnswers(t *testing.T) {
	proxy := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
	proxy.BlackHole()
	for name, client := range map[string]redis.UniversalClient{
		"single":  redis.NewClient(&redis.Options{Addr: proxy.Addr, ReadTimeout: -1}),
		"cluster": redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{proxy.Addr}, ReadTimeout: -1}),
	} {
		t.Run(name, func(t *testing.T) {
			s := redisStoreOn(redisClosing(t, client))
			calls := redisCalls(s, redisWrite())
			calls["Check"] = s.Check
			calls["ListUnfinished"] = func(ctx context.Context) error { _, _, err := s.ListUnfinished(ctx, "", 1); return err }
			for method, call := range calls {
				ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
				assert.ErrorIs(t, call(ctx), context.DeadlineExceeded, method)
				cancel()
			}
		})
	}
}

func TestRedisGoesOnPastDeadConnections(t *testing.T) {
	proxy := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
	s := redisStoreOn(redisClosing(t, redis.NewClient(&redis.Options{Addr: proxy.Addr, ReadTimeout: -1})))
	for range 6 {
		w := redisWrite()
		held := proxy.Hold(redisKey(w))
		ctx, cancel := context.WithCancel(t.Context())
		go func() { <-held.Caught; cancel() }()
		_, _, err := s.Claim(ctx, w)
		require.ErrorIs(t, err, context.Canceled)
	}
	redisClaimed(t, s, redisWrite())
}

// go-redis leaves a pipeline's commands without an error if it gets no connection.
func TestRedisNeverTakesNoConnectionForAnAnswer(t *testing.T) {
	server := testenv.StartMiniredis(t)
	server.RequireAuth("right")
	down := testenv.NewFaultProxy(t, server.Addr())
	down.Down()
	for want, opt := range map[string]*redis.Options{
		"WRONGPASS": {Addr: server.Addr(), Password: "wrong"},
		"refused":   {Addr: down.Addr, MaxRetries: -1, DialerRetries: 1},
	} {
		s := redisStoreOn(redisClosing(t, redis.NewClient(opt)))
		var wg sync.WaitGroup
		for range 8 {
			for method, call := range redisCalls(s, redisWrite()) {
				wg.Go(func() { assert.ErrorContains(t, call(t.Context()), want, method) })
			}
		}
		wg.Wait()
		_, _, err := s.ListUnfinished(t.Context(), "", 1)
		assert.ErrorContains(t, err, want)
	}
}

// redisDialer reaches server through proxy, and any other address directly.
func redisDialer(server string, proxy *testenv.FaultProxy) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if addr == server {
			addr = proxy.Addr
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
}

// redisTellsUnsentClaims needs a client that reaches w's master through proxy.
func redisTellsUnsentClaims(t *testing.T, client redis.UniversalClient, proxy *testenv.FaultProxy, w idempotency.Write) {
	s := redisStoreOn(redisClosing(t, client))
	held := proxy.Hold(redisKey(w))
	go func() { <-held.Caught; proxy.Down() }()
	_, _, err := s.Claim(t.Context(), w)
	require.Error(t, err)
	assert.NotErrorIs(t, err, effect.ErrNotSent, "the first try was written, though the last found no connection")

	var wg sync.WaitGroup
	for range 20 {
		wg.Go(func() {
			_, _, err := s.Claim(t.Context(), redisRival(w))
			assert.ErrorIs(t, err, effect.ErrNotSent)
		})
	}
	wg.Wait()
}

func TestRedisTellsAClaimThatWasNeverSent(t *testing.T) {
	proxy := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
	client := redis.NewClient(&redis.Options{Addr: proxy.Addr, DialerRetryTimeout: time.Millisecond})
	redisTellsUnsentClaims(t, client, proxy, redisWrite())
}

func TestRedisVoidsAClaimThatItCalledUnsent(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		client, w := redisClientAt(t, addr), redisWrite()
		ctx, leave := context.WithCancel(t.Context())
		caught := make(chan []any, 1)
		client.AddHook(redisHook(func(cmds []redis.Cmder) {
			if cmds[0].Name() == "set" {
				caught <- cmds[0].Args()
				leave()
				<-t.Context().Done()
			}
		}))
		_, _, err := redisStoreOn(client).Claim(ctx, w)
		require.ErrorIs(t, err, effect.ErrNotSent)

		// As the worker would, were it to go on now in a pipeline with others.
		late := redisClientAt(t, addr).Pipeline()
		claim, exists := late.Do(t.Context(), <-caught...), late.Exists(t.Context(), redisKey(w))
		late.Exec(t.Context())
		assert.ErrorContains(t, claim.Err(), "invalid expire time")
		require.NoError(t, exists.Err())
		assert.Zero(t, exists.Val())
	})
}

func TestRedisOutageLeavesNothingToShutDown(t *testing.T) {
	down := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
	down.Down()
	client := redisClosing(t, redis.NewClient(&redis.Options{Addr: down.Addr, DialerRetryTimeout: time.Millisecond}))
	g, err := idempotency.New(redisStoreOn(client), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	h := g.Middleware(idempotency.Route{})(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("it ran") }))
	for range 50 {
		r, w := httptest.NewRequest(http.MethodPost, "/", nil), httptest.NewRecorder()
		r.Header.Set("Idempotency-Key", "one-key-retried-over-and-over")
		h.ServeHTTP(w, r)
		require.Equal(t, http.StatusServiceUnavailable, w.Code)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	assert.NoError(t, g.Shutdown(ctx))
}

func TestRedisBoundsALoneCallWhenTheServerFallsSilent(t *testing.T) {
	for name, opt := range map[string]redis.Options{
		"no read timeout":       {ReadTimeout: -1},
		"a long one":            {ReadTimeout: time.Hour},
		"no socket deadlines":   {ReadTimeout: -2},
		"ContextTimeoutEnabled": {ReadTimeout: time.Hour, ContextTimeoutEnabled: true},
	} {
		t.Run(name, func(t *testing.T) {
			proxy := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
			opt.Addr = proxy.Addr
			client, obeyed := redisClosing(t, redis.NewClient(&opt)), opt.ContextTimeoutEnabled
			s, deadlines := redisStoreOn(client), timing.Deadlines{Timeout: 20 * time.Millisecond}
			redisClaimed(t, s, redisWrite())
			proxy.BlackHole()
			for method, call := range redisCalls(s, redisWrite()) { // on old connections, then on new ones
				assert.True(t, effect.CutShort(call(deadlines.Bound(t.Context()))), method)
			}
			assert.Equal(t, obeyed, client.Options().ContextTimeoutEnabled, "the user's client is as it was")
		})
	}
}

func TestRedisShowsLoneCallsToHooks(t *testing.T) {
	client, w := redisClientAt(t, testenv.StartMiniredis(t).Addr()), redisWrite()
	s := redisStoreOn(client)
	ctx := (&timing.Deadlines{Timeout: time.Minute}).Bound(t.Context())
	var seen atomic.Bool
	client.AddHook(redisHook(func(cmds []redis.Cmder) {
		if strings.Contains(cmds[0].String(), redisKey(w)) {
			seen.Store(true)
		}
	}))
	redisClaimed(t, s, redisWrite())
	_, _, err := s.Claim(ctx, w)
	require.NoError(t, err)
	assert.True(t, seen.Load())
}

func TestRedisAtMaxmemoryRefusesOnlyNewKeys(t *testing.T) {
	ctx, client := t.Context(), testenv.StartRedis(t).Client()
	s, done, lapsed := redisStoreOn(client), redisWrite(), redisWrite()
	require.NoError(t, s.Finish(ctx, done))
	running := redisClaimed(t, s, redisWrite())
	lapsed.Lease = 0
	redisClaimed(t, s, lapsed)
	require.NoError(t, client.ConfigSet(ctx, "maxmemory", "1").Err())

	refused := redisWrite()
	_, _, err := s.Claim(ctx, refused)
	assert.ErrorIs(t, err, idempotency.ErrStoreFull)
	_, err = s.Get(ctx, refused.ID)
	assert.ErrorIs(t, err, idempotency.ErrNotFound)

	redisReplays(t, s, done)
	redisClaimed(t, s, running)
	held, _, err := s.Claim(ctx, redisRival(running))
	require.NoError(t, err)
	assert.Equal(t, running.Owner, held.Owner)
	assert.ElementsMatch(t, []idempotency.ID{running.ID, lapsed.ID}, redisListed(t, s, ""))

	read, err := s.Get(ctx, lapsed.ID)
	require.NoError(t, err)
	lapsed.Data = make([]byte, 1<<16)
	assert.NoError(t, s.Replace(ctx, read, lapsed, false))
	assert.NoError(t, s.TakeOver(ctx, lapsed.Owner, redisRival(lapsed)))
	assert.NoError(t, s.Renew(ctx, running))
	for _, w := range []idempotency.Write{running, redisWrite()} {
		w.Data = make([]byte, 1<<16)
		require.NoError(t, s.Finish(ctx, w))
		redisReplays(t, s, w)
	}
}

func TestRedisWorksWhenOnlyFIPS140IsAllowed(t *testing.T) {
	addr := os.Getenv("FIPS_TEST_MINIREDIS")
	if addr == "" {
		// The setting is read at start, and miniredis itself needs SHA-1.
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), "GODEBUG=fips140=only", "FIPS_TEST_MINIREDIS="+testenv.StartMiniredis(t).Addr())
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		return
	}
	require.True(t, fips140.Enforced())
	client := redisClientAt(t, addr)
	var inFull atomic.Int32
	client.AddHook(redisHook(func(cmds []redis.Cmder) {
		if cmds[0].Name() == "eval" && !strings.Contains(cmds[0].String(), "idem:state") {
			inFull.Add(1)
		}
	}))
	s := redisStoreOn(client)
	for range 2 {
		w := redisClaimed(t, s, redisWrite())
		require.NoError(t, s.Finish(t.Context(), w))
		redisReplays(t, s, w)
	}
	assert.EqualValues(t, 1, inFull.Load(), "the second save names its script by its hash")
}

func TestRedisSurvivesARestartThatForgetsScripts(t *testing.T) {
	ctx, server := t.Context(), testenv.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	s, done := redisStoreOn(server.Client()), redisWrite()
	require.NoError(t, s.Finish(ctx, done))
	var running []idempotency.Write
	for range 60 {
		running = append(running, redisClaimed(t, s, redisWrite()))
	}
	var listed []idempotency.ID
	page, cursor, err := s.ListUnfinished(ctx, "", 30)
	require.NoError(t, err)
	require.NotEmpty(t, cursor)
	for _, r := range page {
		listed = append(listed, r.ID)
	}

	server.Restart()
	redisReplays(t, s, done)
	listed = append(listed, redisListed(t, s, cursor)...)
	for _, w := range running {
		assert.True(t, slices.Contains(listed, w.ID), "a listing across the restart missed %v", w.ID)
	}
	require.NoError(t, s.Finish(ctx, running[0]))
	redisReplays(t, s, running[0])
}

// redisConforms runs the conformance suite, with a prefix for each store.
func redisConforms(t *testing.T, client redis.UniversalClient) {
	storetest.Run(t, func(*testing.T) storetest.Subject {
		return storetest.Subject{Store: idempotency.NewRedisStore(client, idempotency.RedisConfig{Prefix: redisWrite().ID.String()})}
	})
}

func TestRedisStoreConforms(t *testing.T) {
	t.Parallel()
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		t.Parallel()
		redisConforms(t, redisClientAt(t, addr))
	})
}

func TestRedisStoreConformsWithoutSetNXGet(t *testing.T) {
	t.Parallel()
	client := redisClosing(t, redis.NewClient(&redis.Options{Addr: testenv.StartRedis(t).Addr, Protocol: 2}))
	// Before 7.0, SET takes NX or GET but not both. An unknown word draws the same error.
	client.AddHook(redisHook(func(cmds []redis.Cmder) {
		for _, cmd := range cmds {
			if args := cmd.Args(); cmd.Name() == "set" && args[len(args)-1] == "get" {
				args[len(args)-1] = "unknown"
			}
		}
	}))
	redisConforms(t, client)
}

func TestRedisCluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartRedisCluster(t)
	newClient := func(t *testing.T) *redis.ClusterClient {
		return redisClosing(t, redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs, RouteRandomly: true}))
	}
	client := newClient(t)
	writeOn := func(t *testing.T, node int) idempotency.Write {
		for {
			w := redisWrite()
			master, err := client.MasterForKey(t.Context(), redisKey(w))
			require.NoError(t, err)
			if master.Options().Addr == cluster.Addrs[node] {
				return w
			}
		}
	}

	t.Run("conforms", func(t *testing.T) { redisConforms(t, client) })

	t.Run("tells a claim that was never sent", func(t *testing.T) {
		proxy := testenv.NewFaultProxy(t, cluster.Addrs[0])
		redisTellsUnsentClaims(t, redis.NewClusterClient(&redis.ClusterOptions{
			Addrs: cluster.Addrs, Dialer: redisDialer(cluster.Addrs[0], proxy),
		}), proxy, writeOn(t, 0))
	})

	t.Run("a stuck master holds up only its own keys", func(t *testing.T) {
		proxy := testenv.NewFaultProxy(t, cluster.Addrs[0])
		s := redisStoreOn(redisClosing(t, redis.NewClusterClient(&redis.ClusterOptions{
			Addrs: cluster.Addrs, ReadTimeout: -1,
			NewClient: func(opt *redis.Options) *redis.Client {
				if opt.Addr == cluster.Addrs[0] {
					opt.Addr = proxy.Addr
				}
				return redis.NewClient(opt)
			},
		})))
		redisClaimed(t, s, writeOn(t, 0))
		proxy.BlackHole()

		ctx, giveUp := context.WithCancel(t.Context())
		var stuck, healthy sync.WaitGroup
		for i := range 300 {
			w := writeOn(t, i%3)
			if i%3 == 0 {
				stuck.Go(func() { assert.ErrorIs(t, s.Finish(ctx, w), context.Canceled) })
			} else {
				healthy.Go(func() { assert.NoError(t, s.Finish(ctx, w)) })
			}
		}
		healthy.Wait()
		giveUp()
		stuck.Wait()
	})

	t.Run("a record is followed while its slot moves", func(t *testing.T) {
		ctx, s := t.Context(), redisStoreOn(newClient(t))
		from, to := cluster.Nodes[1].Client(), cluster.Nodes[2].Client()
		fromID, toID := from.Do(ctx, "cluster", "myid").Val(), to.Do(ctx, "cluster", "myid").Val()
		w := redisClaimed(t, s, writeOn(t, 1))
		slot := from.ClusterKeySlot(ctx, redisKey(w)).Val()
		host, port, _ := strings.Cut(cluster.Addrs[2], ":")
		require.NoError(t, to.Do(ctx, "cluster", "setslot", slot, "importing", fromID).Err())
		require.NoError(t, from.Do(ctx, "cluster", "setslot", slot, "migrating", toID).Err())
		require.NoError(t, from.Migrate(ctx, host, port, redisKey(w), 0, time.Minute).Err())

		held, claimed, err := s.Claim(ctx, redisRival(w))
		require.NoError(t, err)
		assert.False(t, claimed)
		assert.InDelta(t, w.Lease, held.Lease, float64(time.Minute))
		require.NoError(t, s.Finish(ctx, w))
		redisReplays(t, s, w)
	})

	t.Run("Check asks every master", func(t *testing.T) {
		s := redisStoreOn(client)
		require.NoError(t, s.Check(t.Context()))
		for _, node := range cluster.Nodes {
			admin := node.Client()
			require.NoError(t, admin.ConfigSet(t.Context(), "maxmemory", "1gb").Err())
			require.NoError(t, admin.ConfigSet(t.Context(), "maxmemory-policy", "allkeys-lru").Err())
			err := s.Check(t.Context())
			assert.ErrorIs(t, err, idempotency.ErrRedisMayEvict)
			assert.ErrorContains(t, err, node.Addr)
		}
	})
}

func TestRedisSentinel(t *testing.T) {
	t.Parallel()
	sentinel := testenv.StartSentinel(t)
	options := func() *redis.FailoverOptions {
		return &redis.FailoverOptions{MasterName: sentinel.MasterName, SentinelAddrs: sentinel.Addrs}
	}
	client, replica := redisClosing(t, redis.NewFailoverClient(options())), sentinel.Replica.Client()
	s := redisStoreOn(client)
	replicated := func(t *testing.T, w idempotency.Write) {
		require.Eventually(t, func() bool { return replica.Exists(t.Context(), redisKey(w)).Val() == 1 },
			time.Minute, 5*time.Millisecond)
	}

	t.Run("conforms", func(t *testing.T) { redisConforms(t, client) })

	t.Run("tells a claim that was never sent", func(t *testing.T) {
		opt, proxy := options(), testenv.NewFaultProxy(t, sentinel.Master.Addr)
		opt.Dialer = redisDialer(sentinel.Master.Addr, proxy)
		redisTellsUnsentClaims(t, redis.NewFailoverClient(opt), proxy, redisWrite())
	})

	t.Run("a client for replicas gets errors, not stale answers", func(t *testing.T) {
		opt := options()
		opt.ReplicaOnly, opt.MaxRetries = true, -1
		stale := redisStoreOn(redisClosing(t, redis.NewFailoverClient(opt)))
		_, _, err := stale.ListUnfinished(t.Context(), "", 1)
		assert.ErrorContains(t, err, "needs the master")

		done := redisWrite()
		require.NoError(t, s.Finish(t.Context(), done))
		running := redisClaimed(t, s, redisWrite())
		replicated(t, running)
		for _, w := range []idempotency.Write{redisWrite(), done, running, redisRival(running)} {
			for method, call := range redisCalls(stale, w) {
				assert.ErrorContains(t, call(t.Context()), "needs the master", method)
			}
		}
	})

	t.Run("a client that spreads reads gets them from the master", func(t *testing.T) {
		opt := options()
		opt.RouteRandomly = true
		spread := redisStoreOn(redisClosing(t, redis.NewFailoverClusterClient(opt)))
		for range 30 {
			w := redisClaimed(t, spread, redisWrite())
			_, err := spread.Get(t.Context(), w.ID)
			require.NoError(t, err)
			require.NoError(t, spread.Release(t.Context(), w.ID, w.Owner))
		}
	})

	t.Run("replicated records outlive the master", func(t *testing.T) {
		done := redisWrite()
		require.NoError(t, s.Finish(t.Context(), done))
		running := redisClaimed(t, s, redisWrite())
		replicated(t, running)

		sentinel.FailOver()
		require.Eventually(t, func() bool { return s.Finish(t.Context(), running) == nil }, time.Minute, 50*time.Millisecond)
		redisReplays(t, s, done)
		redisReplays(t, s, running)
	})
}
