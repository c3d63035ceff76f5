package idempotency_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

const horizon = 6 * time.Minute // Timeout and Settle at their defaults

type hook = func(*http.Request) (*idempotency.Response, error)

func didNotHappen(*http.Request) (*idempotency.Response, error) {
	return nil, idempotency.ErrDidNotHappen
}

// lostOnce returns a fleet whose first run has just ended with its outcome unknown.
func lostOnce(t *testing.T, cfg idempotency.Config, reconcile hook) *fleet {
	var f *fleet
	f = newFleet(t, cfg, idempotency.Route{Reconcile: reconcile}, func(w http.ResponseWriter, r *http.Request) {
		if f.backend.count() == 1 {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
			return
		}
		time.Sleep(time.Second)
		io.Copy(w, r.Body)
	})
	serve(f.a, pay())
	return f
}

func TestFoundResultIsSavedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var asked atomic.Int64
		f := lostOnce(t, idempotency.Config{}, func(r *http.Request) (*idempotency.Response, error) {
			body, _ := io.ReadAll(r.Body)
			n := asked.Add(1)
			time.Sleep(time.Second)
			return &idempotency.Response{
				Status: 201, Body: append(body, byte('0'+n)),
				Header:  http.Header{"location": {"/c/1"}, "Content-Length": {"1"}, "Set-Cookie": {"a=b"}},
				Trailer: http.Header{"Sum": {"1"}},
			}, nil
		})
		one, two := serveLater(f.a, pay()), serveLater(f.b, pay())
		first := <-one
		assert.Contains(t, first.body, `{"amount":500}`)
		assert.Equal(t, "/c/1", first.header.Get("Location"))
		assert.Equal(t, "1", first.trailer.Get("Sum"))
		assert.Empty(t, first.header["Content-Length"])
		assert.Empty(t, first.header["Set-Cookie"])
		replays(t, first, <-two) // two look-ups, but one result
		replays(t, first, serve(f.b, pay()))
		assert.EqualValues(t, 2, asked.Load())
		assert.Equal(t, 1, f.backend.count())
	})
}

func TestDidNotHappenCountsOnlyIfAskedAfterTheAttemptHasSettled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var journal notebook
		f := lostOnce(t, idempotency.Config{Journal: &journal}, func(r *http.Request) (*idempotency.Response, error) {
			io.ReadAll(r.Body)
			time.Sleep(10 * time.Second)
			return didNotHappen(r)
		})
		early := serve(f.b, pay())
		refused(t, early, 409, "in_progress")
		assert.Equal(t, "360", early.header.Get("Retry-After"))

		time.Sleep(horizon - 11*time.Second) // this look-up begins a second early, and ends in time
		refused(t, serve(f.b, pay()), 409, "in_progress")
		assert.Equal(t, `{"amount":500}`, serve(f.b, pay()).body)
		assert.Equal(t, 2, f.backend.count())
		require.Equal(t, "started unknown in_progress in_progress started ran", journal.verdicts())
		assert.Equal(t, journal.all()[0].Attempt, journal.all()[4].Replaces)
	})
}

func TestSettlingGoesByTheRecordAndNotByTheRetrysSettings(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := lostOnce(t, idempotency.Config{}, didNotHappen)
		hasty := newGuard(t, f.store, idempotency.Config{Timeout: time.Second, Settle: time.Second})
		time.Sleep(time.Minute)
		refused(t, serve(hasty.Middleware(idempotency.Route{Reconcile: didNotHappen})(f.backend), pay()), 409, "in_progress")
	})
}

func TestHandlerThatOverrunsItsTimeoutGetsTimeToSettle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFleet(t, idempotency.Config{}, idempotency.Route{Reconcile: didNotHappen}, func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(2 * horizon)
			w.WriteHeader(http.StatusGatewayTimeout)
		})
		serve(f.a, pay())
		retry := serve(f.b, pay())
		refused(t, retry, 409, "in_progress")
		assert.Equal(t, "60", retry.header.Get("Retry-After"))
	})
}

func TestFiftyRetriesOnAnUnknownOutcomeRunOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var asked atomic.Int64
		f := lostOnce(t, idempotency.Config{}, func(r *http.Request) (*idempotency.Response, error) {
			// Some answers are stale by the time that they come.
			time.Sleep(time.Duration(1+asked.Add(1)%5) * 400 * time.Millisecond)
			return didNotHappen(r)
		})
		time.Sleep(horizon)
		var retries []<-chan answer
		for range 25 {
			retries = append(retries, serveLater(f.a, pay()), serveLater(f.b, pay()))
		}
		for _, r := range retries {
			assert.Equal(t, `{"amount":500}`, (<-r).body)
		}
		assert.Equal(t, 1+1, f.backend.count())
	})
}

func TestAnyOtherAnswerLeavesTheOutcomeUnknown(t *testing.T) {
	for name, reconcile := range map[string]hook{
		"an error":     func(*http.Request) (*idempotency.Response, error) { return nil, errors.New("secret host is down") },
		"nothing":      func(*http.Request) (*idempotency.Response, error) { return nil, nil },
		"a bad status": func(*http.Request) (*idempotency.Response, error) { return &idempotency.Response{Status: 42}, nil },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log logBook
				f := lostOnce(t, idempotency.Config{Logger: log.logger()}, reconcile)
				time.Sleep(horizon)
				retry := serve(f.b, pay())
				refused(t, retry, 500, "outcome_unknown")
				assert.Equal(t, "true", retry.header.Get("X-Should-Retry"))
				assert.NotContains(t, retry.body, "secret")
				assert.Contains(t, log.String(), `met an unknown outcome" id=`+payID.String())
				assert.Equal(t, 1, f.backend.count())
			})
		})
	}
}

func TestTakeOverInDoubtDoesNotStrandTheKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := lostOnce(t, idempotency.Config{}, didNotHappen)
		time.Sleep(horizon)
		f.wire.once("TakeOver", loseReply)
		refused(t, serve(f.a, pay()), 503, "store_unavailable")
		assert.Equal(t, 200, serve(f.b, pay()).status)
		assert.Equal(t, 2, f.backend.count())
	})
}

func TestHolderThatWasTakenOverIsCanceledAndCannotSave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log logBook
		var f *fleet
		f = newFleet(t, idempotency.Config{Logger: log.logger()}, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
			if f.backend.count() == 1 {
				<-r.Context().Done()
				assert.ErrorContains(t, context.Cause(r.Context()), "taken over")
				io.WriteString(w, "stale")
			}
		})
		f.die(pay())
		time.Sleep(2 * lease)
		_, err := f.gb.ResolveDidNotHappen(t.Context(), payID, holder(t, f.gb), "checked")
		require.NoError(t, err)
		second := serve(f.b, pay())

		f.wire.cut.Store(false)
		time.Sleep(time.Second)
		replays(t, second, serve(f.a, pay()))
		assert.Contains(t, log.String(), "check for a repeated effect")
	})
}

func TestReadBeforeWrite(t *testing.T) {
	var reconcile hook
	route := idempotency.Route{ReadBeforeWrite: true, Reconcile: func(r *http.Request) (*idempotency.Response, error) {
		_, underClaim := idempotency.IDFromContext(r.Context())
		assert.True(t, underClaim)
		return reconcile(r)
	}}
	synctest.Test(t, func(t *testing.T) {
		h, b := guardedBackend(t, route, nil)

		reconcile = func(*http.Request) (*idempotency.Response, error) { return nil, errOutage }
		refused(t, serve(h, pay()), 503, "reconcile_failed")
		reconcile = func(*http.Request) (*idempotency.Response, error) { panic("in the hook") }
		assert.Panics(t, func() { serve(h, pay()) })
		reconcile = func(*http.Request) (*idempotency.Response, error) { return nil, idempotency.ErrRequestMismatch }
		refused(t, serve(h, pay()), 422, "request_mismatch")
		assert.Zero(t, b.count())

		reconcile = didNotHappen
		first := serve(h, pay())
		assert.Equal(t, "run 1", first.body)
		reconcile = nil // a replay does not ask
		replays(t, first, serve(h, pay()))

		time.Sleep(7 * 24 * time.Hour)
		reconcile = func(*http.Request) (*idempotency.Response, error) {
			return &idempotency.Response{Body: []byte("paid last week")}, nil
		}
		late := serve(h, pay())
		assert.True(t, late.replayed())
		assert.Equal(t, "paid last week", late.body)
		assert.Equal(t, 1, b.count())
	})
}

func TestRouteEffectSaysWhatAStatusMeans(t *testing.T) {
	route := idempotency.Route{Effect: func(r *idempotency.Response) idempotency.Effect {
		assert.Equal(t, "body", string(r.Body))
		r.Body[0], r.Header["Own"][0] = 'X', "changed" // it is a copy
		return map[int]idempotency.Effect{429: idempotency.EffectNone, 504: idempotency.EffectUnknown, 307: idempotency.EffectDone}[r.Status]
	}}
	for status, want := range map[int]struct{ retry, runs int }{429: {429, 2}, 504: {500, 1}, 307: {307, 1}, 308: {308, 2}, 500: {500, 1}} {
		h, b := guardedBackend(t, route, func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Own", "1")
			w.WriteHeader(status)
			io.WriteString(w, "body")
		})
		first := serve(h, pay())
		assert.Equal(t, "body1", first.body+first.header.Get("Own"))
		assert.Equal(t, want.retry, serve(h, pay()).status, status)
		assert.Equal(t, want.runs, b.count(), status)
	}
}

func TestDownstreamKeyIsStableAcrossAttempts(t *testing.T) {
	h, _ := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
		idempotency.Declare(r.Context(), idempotency.EffectNone)
		key, _ := idempotency.DownstreamKey(r.Context(), r.URL.RawQuery)
		io.WriteString(w, key)
	})
	key := serve(h, post("/?charge", "k", "")).body
	assert.Len(t, key, 32)
	assert.Equal(t, key, serve(h, post("/?charge", "k", "")).body)
	assert.NotEqual(t, key, serve(h, post("/?email", "k", "")).body)
	assert.NotEqual(t, key, serve(h, post("/?charge", "another", "")).body)
	assert.Empty(t, serve(h, post("/?charge", "", "")).body)
}

func TestEveryHookGetsTheLostAttemptsIDAndDownstreamKey(t *testing.T) {
	for name, innerKey := range map[string]string{"its own key": "inner", "the request's key": "k"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				seen := map[string][]string{}
				note := func(ctx context.Context, who string) {
					id, _ := idempotency.IDFromContext(ctx)
					key, ok := idempotency.DownstreamKey(ctx, "charge")
					assert.True(t, ok)
					seen[who] = append(seen[who], id.String()+key)
				}
				g := newGuard(t, memory(), idempotency.Config{})
				task := idempotency.Task[int, int]{Name: "charge", Key: innerKey, Reconcile: func(ctx context.Context, _ int) (int, error) {
					note(ctx, "task")
					idempotency.Declare(ctx, idempotency.EffectNone) // which is not for a hook to say
					return 1, nil
				}}
				h := g.Middleware(idempotency.Route{Reconcile: func(r *http.Request) (*idempotency.Response, error) {
					note(r.Context(), "route")
					return didNotHappen(r)
				}})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
					note(r.Context(), "route")
					if _, _, err := idempotency.Do(r.Context(), g, task, func(ctx context.Context, _ int) (int, error) {
						note(ctx, "task")
						return 0, context.DeadlineExceeded
					}); err != nil {
						idempotency.Declare(r.Context(), idempotency.EffectUnknown)
					}
				}))
				serve(h, pay())
				time.Sleep(horizon)
				replays(t, serve(h, pay()), serve(h, pay()))

				route, inner := seen["route"][0], seen["task"][0]
				assert.Equal(t, map[string][]string{"route": {route, route, route}, "task": {inner, inner}}, seen)
				assert.NotEqual(t, route, inner)
			})
		})
	}
}
