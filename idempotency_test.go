package idempotency_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

const lease = 30 * time.Second // the default

// A fleet is two instances on one store, at their defaults but for cfg. The
// first has a wire that tests can cut.
type fleet struct {
	store   *idempotency.MemoryStore
	wire    *wire
	backend *backend
	ga, gb  *idempotency.Guard
	a, b    http.Handler
}

func newFleet(t *testing.T, cfg idempotency.Config, route idempotency.Route, then http.HandlerFunc) *fleet {
	f := &fleet{store: memory(), backend: &backend{then: then}}
	f.wire = newWire(f.store)
	f.ga, f.gb = newGuard(t, f.wire, cfg), newGuard(t, f.store, cfg)
	f.a, f.b = f.ga.Middleware(route)(f.backend), f.gb.Middleware(route)(f.backend)
	t.Cleanup(func() {
		f.wire.cut.Store(false)
		assert.NoError(t, errors.Join(f.ga.Shutdown(context.Background()), f.gb.Shutdown(context.Background())))
		time.Sleep(time.Second) // for polls to notice that nobody waits
	})
	return f
}

func defaultFleet(t *testing.T, then http.HandlerFunc) *fleet {
	return newFleet(t, idempotency.Config{}, idempotency.Route{}, then)
}

func taking(d time.Duration) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		time.Sleep(d)
		io.WriteString(w, "done")
	}
}

func TestFailuresAreReplayedFor24HoursAndThenTheKeyIsFree(t *testing.T) {
	for _, status := range []int{201, 402, 500} {
		t.Run(fmt.Sprint(status), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := defaultFleet(t, func(w http.ResponseWriter, _ *http.Request) {
					w.WriteHeader(status)
					fmt.Fprintf(w, "\x00\xff at %v", time.Now())
				})
				first := serve(f.a, pay())
				assert.Equal(t, status, first.status)
				assert.False(t, first.replayed())

				time.Sleep(24*time.Hour - time.Second)
				replays(t, first, serve(f.b, pay()))
				time.Sleep(2 * time.Second)
				assert.False(t, serve(f.b, pay()).replayed())
				assert.Equal(t, 2, f.backend.count())
			})
		})
	}
}

func TestDeclare(t *testing.T) {
	for _, tc := range []struct {
		effect        idempotency.Effect
		status, retry int
		runs          int
	}{
		{idempotency.EffectNone, 503, 503, 2},
		{idempotency.EffectUnknown, 200, 500, 1},
		{idempotency.EffectDone, 307, 307, 1},
		{idempotency.Effect(9), 200, 500, 1},
	} {
		t.Run(tc.effect.String(), func(t *testing.T) {
			h, b := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
				idempotency.Declare(r.Context(), tc.effect)
				w.WriteHeader(tc.status)
			})
			assert.Equal(t, tc.status, serve(h, pay()).status)
			assert.Equal(t, tc.retry, serve(h, pay()).status)
			assert.Equal(t, tc.runs, b.count())
		})
	}
}

func TestHandlerThatTakesFiveLeasesRunsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, taking(5*lease))
		first := serveLater(f.a, pay())
		for range 4 {
			time.Sleep(lease)
			busy := serve(f.b, pay())
			refused(t, busy, 409, "in_progress")
			assert.Equal(t, "1", busy.header.Get("Retry-After"))
		}
		replays(t, <-first, serve(f.b, pay()))
		assert.Equal(t, 1, f.backend.count())
	})
}

func TestWaitersShareOnePollAndWakeAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const took = 3*time.Second + 7*time.Millisecond
		f := defaultFleet(t, taking(took))
		start := time.Now()
		first := serveLater(f.a, pay())
		synctest.Wait()
		var waiters []<-chan answer
		for range 500 {
			waiters = append(waiters, serveLater(f.a, pay()))
		}
		want := <-first
		for _, w := range waiters {
			replays(t, want, <-w)
		}
		assert.Equal(t, took, time.Since(start))
		assert.Less(t, f.wire.count("Get"), 60)
	})
}

func TestWaitersAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGuard(t, memory(), idempotency.Config{})
		errs := make(chan error)
		for range 1 + 10_000 + 3 {
			go func() {
				_, err := g.Run(t.Context(), idempotency.Call{Front: "test", Key: "k"}, func(context.Context) idempotency.Result {
					time.Sleep(time.Second)
					return idempotency.Result{}
				})
				errs <- err
			}()
		}
		turnedAway := 0
		for range 1 + 10_000 + 3 {
			if err := <-errs; err != nil {
				require.ErrorIs(t, err, idempotency.ErrInProgress)
				turnedAway++
			}
		}
		assert.Equal(t, 3, turnedAway)
	})
}

func TestOneWaiterRunsWhenTheFirstAttemptHadNoEffect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fleet
		f = defaultFleet(t, func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(time.Second)
			if f.backend.count() == 1 {
				idempotency.Declare(r.Context(), idempotency.EffectNone)
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
		var all []<-chan answer
		for range 10 {
			all = append(all, serveLater(f.a, pay()), serveLater(f.b, pay()))
		}
		statuses := map[int]int{}
		for _, a := range all {
			statuses[(<-a).status]++
		}
		assert.Equal(t, map[int]int{503: 1, 200: 19}, statuses)
		assert.Equal(t, 2, f.backend.count())
	})
}

func TestAbruptEndMakesTheOutcomeUnknownAtOnce(t *testing.T) {
	for name, tc := range map[string]struct {
		end  func()
		want error
	}{
		"panic":  {func() { panic(io.ErrClosedPipe) }, io.ErrClosedPipe},
		"abort":  {func() { panic(http.ErrAbortHandler) }, http.ErrAbortHandler},
		"Goexit": {runtime.Goexit, nil},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := defaultFleet(t, func(_ http.ResponseWriter, r *http.Request) {
					idempotency.Declare(r.Context(), idempotency.EffectNone) // a panic overrules it
					tc.end()
				})
				reached := make(chan error)
				go func() {
					defer func() {
						err, _ := recover().(error)
						reached <- err
					}()
					serve(f.a, pay())
				}()
				assert.Equal(t, tc.want, <-reached)

				start := time.Now()
				retry := serve(f.b, pay())
				assert.Equal(t, payID.String(), refused(t, retry, 500, "outcome_unknown").ID)
				assert.Equal(t, "false", retry.header.Get("X-Should-Retry"))
				assert.Zero(t, time.Since(start))
				assert.Equal(t, 1, f.backend.count())
			})
		})
	}
}

// die starts a request on the first instance, and cuts that off from the store
// once the handler runs. The handler must not return before the test ends.
func (f *fleet) die(r *http.Request) {
	serveLater(f.a, r)
	synctest.Wait()
	f.wire.cut.Store(true)
}

func TestUnknownOutcomeBlocksItsKeyFor30Days(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h, b := guardedBackend(t, idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		})
		serve(h, pay())
		time.Sleep(30*24*time.Hour - time.Second)
		refused(t, serve(h, pay()), 500, "outcome_unknown")
		refused(t, serve(h, post("/charges", "k", "other")), 422, "request_mismatch")
		time.Sleep(2 * time.Second)
		serve(h, pay())
		assert.Equal(t, 2, b.count())
	})
}

func TestSilentHolderIsNeverRunAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, taking(20*time.Minute))
		f.die(pay())
		refused(t, serve(f.b, pay()), 409, "in_progress")
		for range 3 {
			time.Sleep(5 * time.Minute)
			refused(t, serve(f.b, pay()), 500, "outcome_unknown")
		}
		assert.Equal(t, 1, f.backend.count())
	})
}

func TestResultOutlastsAnOutageOfTheStore(t *testing.T) {
	for _, instance := range []string{"same", "other"} {
		t.Run(instance, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var f *fleet
				f = defaultFleet(t, func(w http.ResponseWriter, _ *http.Request) {
					f.wire.cut.Store(true)
					io.WriteString(w, "charged")
				})
				first := serve(f.a, pay())
				assert.Equal(t, "charged", first.body)
				time.Sleep(2*lease + 13*time.Millisecond)
				refused(t, serve(f.a, pay()), 503, "store_unavailable")

				f.wire.cut.Store(false)
				replays(t, first, serve(map[string]http.Handler{"same": f.a, "other": f.b}[instance], pay()))
				assert.Equal(t, 1, f.backend.count())
			})
		})
	}
}

func TestFailedReleaseIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fleet
		f = defaultFleet(t, func(_ http.ResponseWriter, r *http.Request) {
			f.wire.cut.Store(f.backend.count() == 1)
			idempotency.Declare(r.Context(), idempotency.EffectNone)
		})
		serve(f.a, pay())
		time.Sleep(2 * lease)
		f.wire.cut.Store(false)
		assert.Equal(t, 200, serve(f.b, pay()).status)
		assert.Equal(t, 2, f.backend.count())
	})
}

func TestClaimInDoubtIsWithdrawn(t *testing.T) {
	t.Run("its reply was lost", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			f := defaultFleet(t, nil)
			f.wire.once("Claim", loseReply)
			refused(t, serve(f.a, pay()), 503, "store_unavailable")
			assert.Equal(t, "run 1", serve(f.b, pay()).body)
		})
	})
	for name, tc := range map[string]struct {
		after time.Duration
		body  string
	}{
		"it lands late, and the retry comes at once":   {0, `{"amount":500}`},
		"it lands late, and the retry comes next week": {7 * 24 * time.Hour, `{"amount":500}`},
		"it lands late, and another request comes":     {0, `{"amount":600}`},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := defaultFleet(t, nil)
				var land func() error
				f.wire.once("Claim", func(apply func() error) error {
					land = apply
					return errOutage
				})
				refused(t, serve(f.a, pay()), 503, "store_unavailable")
				require.NoError(t, f.ga.Shutdown(t.Context()))
				time.Sleep(time.Minute)
				require.NoError(t, land())

				time.Sleep(tc.after)
				assert.Equal(t, "run 1", serve(f.b, post("/charges", "k", tc.body)).body)
			})
		})
	}
}

func TestWorkDoesNotStartUnderAStaleClaim(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, nil)
		f.wire.once("Claim", func(apply func() error) error {
			defer time.Sleep(10 * time.Minute) // the process is paused past Timeout
			return apply()
		})
		refused(t, serve(f.a, pay()), 503, "store_unavailable")
		assert.Equal(t, "run 1", serve(f.b, pay()).body)
	})
}

func TestHolderPutsBackARecordThatTheStoreLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, taking(time.Minute))
		first := serveLater(f.a, pay())
		synctest.Wait()
		held, err := f.store.Get(t.Context(), payID)
		require.NoError(t, err)
		require.NoError(t, f.store.Release(t.Context(), payID, held.Owner))

		time.Sleep(lease / 2)
		refused(t, serve(f.b, pay()), 409, "in_progress")
		replays(t, <-first, serve(f.b, pay()))
	})
}

func TestWhatFollowsTheTimeout(t *testing.T) {
	for name, tc := range map[string]struct {
		then         http.HandlerFunc
		first, retry int
	}{
		"a failure is unknown": {func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(502) }, 502, 500},
		"a 4xx is not sent":    {func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(400) }, 500, 500},
		"silence is unknown":   {func(http.ResponseWriter, *http.Request) {}, 500, 500},
		"a success is saved":   {func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(201) }, 201, 201},
		"a declaration stands": {func(w http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectDone)
			w.WriteHeader(504)
		}, 504, 504},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				route := idempotency.Route{Timeout: time.Minute, Effect: func(r *idempotency.Response) idempotency.Effect {
					return map[bool]idempotency.Effect{true: idempotency.EffectNone}[r.Status >= 400]
				}}
				h, b := guardedBackend(t, route, func(w http.ResponseWriter, r *http.Request) {
					start := time.Now()
					child, cancel := context.WithCancel(r.Context())
					defer cancel()
					<-child.Done()
					assert.Equal(t, time.Minute, time.Since(start))
					assert.ErrorIs(t, r.Context().Err(), context.DeadlineExceeded)
					tc.then(w, r)
				})
				assert.Equal(t, tc.first, serve(h, pay()).status)
				assert.Equal(t, tc.retry, serve(h, pay()).status)
				assert.Equal(t, 1, b.count())
			})
		})
	}
}

func TestHandlerContextKeepsValuesAndEndsWithTheHandler(t *testing.T) {
	type key struct{}
	var kept context.Context
	ctx, cancel := context.WithCancel(context.WithValue(t.Context(), key{}, "alice"))
	defer cancel()
	h, _ := guardedBackend(t, idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		kept = r.Context()
		assert.NoError(t, context.Cause(kept))
		id, _ := idempotency.IDFromContext(kept)
		assert.Equal(t, payID, id)
	})
	serve(h, pay().WithContext(ctx))
	assert.Equal(t, "alice", kept.Value(key{}))
	<-kept.Done()
	assert.ErrorIs(t, kept.Err(), context.Canceled)

	refused(t, serve(h, post("/charges", "another", "").WithContext(ctx)), 503, "request_canceled")
}

func TestUnreadableRecordIsNeverTakenForAbsent(t *testing.T) {
	store := memory()
	b := &backend{}
	h := newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(b)
	serve(h, pay())
	good, err := store.Get(t.Context(), payID)
	require.NoError(t, err)

	bad := [][]byte{append([]byte{2}, good.Data[1:]...), append([]byte{1, 0xff}, good.Data[2:]...)}
	for n := range len(good.Data) - len("run 1") {
		bad = append(bad, good.Data[:n])
	}
	for _, data := range bad {
		require.NoError(t, store.Forget(t.Context(), payID, good.Owner))
		require.NoError(t, store.Finish(t.Context(), idempotency.Write{ID: payID, Owner: good.Owner, Data: data, TTL: time.Hour}))
		refused(t, serve(h, pay()), 500, "record_unreadable")
	}
	assert.Equal(t, 1, b.count())
}

func TestFullStoreRefusesNewKeysAndStillReplays(t *testing.T) {
	b := &backend{then: func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, strings.Repeat("x", 64<<10)) }}
	store := idempotency.NewMemoryStore(idempotency.MemoryConfig{MaxBytes: 4 << 20})
	h := newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(b)
	first := serve(h, pay())
	last := first
	for i := 0; i < 200 && last.status == 200; i++ {
		last = serve(h, post("/charges", fmt.Sprint(i), ""))
	}
	assert.Contains(t, refused(t, last, 503, "store_unavailable").Detail, "full")
	replays(t, first, serve(h, pay()))
}

func TestShutdownWaitsForHandlersAndPendingSaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, taking(10*time.Second))
		f.die(pay())
		for _, left := range []string{"1 calls running and 0 writes", "0 calls running and 1 writes"} {
			ctx, cancel := context.WithTimeout(t.Context(), 7*time.Second)
			assert.ErrorContains(t, f.ga.Shutdown(ctx), left)
			cancel()
		}
		refused(t, serve(f.a, post("/charges", "another", "")), 503, "shutting_down")

		f.wire.cut.Store(false)
		require.NoError(t, f.ga.Shutdown(t.Context()))
		assert.Equal(t, "done", serve(f.b, pay()).body)
	})
}

func TestEveryMistakeIsReportedAtOnce(t *testing.T) {
	_, err := idempotency.New(nil, idempotency.Config{TTL: -1, Lease: 30, Settle: 1 << 62})
	for _, want := range []string{"store", "Config.TTL", "Config.Lease is 30ns", "Config.Settle"} {
		assert.ErrorContains(t, err, want)
	}

	route := idempotency.Route{Methods: []string{"post"}, Header: "a b", ReadBeforeWrite: true, MaxRequestBytes: -1, Timeout: -1}
	for _, want := range []string{"Methods", "Header", "ReadBeforeWrite", "MaxRequestBytes", "Timeout"} {
		assert.ErrorContains(t, route.Validate(), "Route."+want)
	}
	g := newGuard(t, memory(), idempotency.Config{})
	assert.Panics(t, func() { g.Middleware(route) })
	assert.Panics(t, func() { g.Middleware(idempotency.Route{Transactional: true}) })

	_, err = g.Run(t.Context(), idempotency.Call{Front: "test"}, nil)
	assert.ErrorContains(t, err, "Key is empty")
}

func TestRunReturnsResultVerdictIDAndTime(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	call := idempotency.Call{Front: "test", Scope: "alice", Key: "k"}
	work := func(context.Context) idempotency.Result {
		return idempotency.Result{Status: 200, Body: []byte("body"), Meta: []byte("meta")}
	}
	first, err := g.Run(t.Context(), call, work)
	require.NoError(t, err)
	assert.Equal(t, idempotency.VerdictRan, first.Verdict)
	assert.Equal(t, idempotency.RecordID("alice", "k"), first.ID)
	assert.False(t, first.DoneAt.IsZero())

	again, err := g.Run(t.Context(), call, nil)
	require.NoError(t, err)
	first.Verdict = idempotency.VerdictReplayed
	assert.Equal(t, first, again)

	call.Front = "another"
	_, err = g.Run(t.Context(), call, nil)
	assert.ErrorIs(t, err, idempotency.ErrRequestMismatch)
}

func TestLateCopyOfAClaimThatLostIsWithdrawn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fleet
		f = defaultFleet(t, func(_ http.ResponseWriter, r *http.Request) {
			if f.backend.count() == 1 {
				time.Sleep(10 * time.Second)
				idempotency.Declare(r.Context(), idempotency.EffectNone)
			}
		})
		holder := serveLater(f.b, pay())
		synctest.Wait()
		var firstCopy func() error
		f.wire.once("Claim", func(apply func() error) error {
			firstCopy = apply
			time.Sleep(time.Second) // the store's client times out, and sends it again
			return apply()
		})
		refused(t, serve(f.a, pay()), 409, "in_progress")
		<-holder
		require.NoError(t, firstCopy())

		time.Sleep(2 * lease)
		assert.Equal(t, 200, serve(f.b, pay()).status)
	})
}
