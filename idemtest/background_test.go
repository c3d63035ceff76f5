package idemtest_test

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/idemtest"
)

// A poller starts a worker that calls round after each pause.
type poller func(w *idemtest.World, pause time.Duration, round func(context.Context))

func poll(ctx func() context.Context, pause time.Duration, round func(context.Context)) {
	for {
		select {
		case <-time.After(pause):
			round(ctx())
		case <-ctx().Done():
			return
		}
	}
}

var pollers = map[string]poller{
	"with the context of Start": func(w *idemtest.World, pause time.Duration, round func(context.Context)) {
		ctx := w.Context()
		go poll(func() context.Context { return ctx }, pause, round)
	},
	"with a new context in each round": func(w *idemtest.World, pause time.Duration, round func(context.Context)) {
		go poll(w.Context, pause, round)
	},
	"with a goroutine and no context for each round": func(w *idemtest.World, pause time.Duration, round func(context.Context)) {
		go poll(w.Context, pause, func(context.Context) {
			var wg sync.WaitGroup
			wg.Go(func() { round(context.Background()) })
			wg.Wait()
		})
	},
}

// withOutbox has each life of the shop start a worker, which calls send for each charge in each round.
func withOutbox(s *shop, pause time.Duration, start poller, send func(ctx context.Context, key any)) {
	s.adjust = func(service *idemtest.Service) { service.OtherRequest = nil }
	s.wrap = func(h http.Handler) http.Handler {
		start(s.world, pause, func(ctx context.Context) {
			for key := range s.charges.Range {
				send(ctx, key)
			}
		})
		return h
	}
}

// mailer is a provider that honours keys.
func mailer(w *idemtest.World) func(ctx context.Context, key any) {
	var sent sync.Map
	return func(ctx context.Context, key any) {
		if _, ok := sent.Load(key); !ok {
			w.Effect(ctx, "mail", func() { sent.Store(key, true) })
		}
	}
}

func TestASoundOutboxPasses(t *testing.T) {
	for _, pause := range []time.Duration{time.Second, 5 * time.Minute} {
		t.Run(pause.String(), func(t *testing.T) {
			report := idemtest.Explore(t, shopWith(func(s *shop) {
				withOutbox(s, pause, pollers["with a new context in each round"], mailer(s.world))
			}))
			assert.Zero(t, counts(report), report)
			assert.Contains(t, report.String(), `| crash before "mail"`)
		})
	}
}

func TestTheWorkerOfACrashedServiceHasNoFurtherEffect(t *testing.T) {
	for name, start := range pollers {
		t.Run(name, func(t *testing.T) {
			var afterItsCrash atomic.Int32
			report := idemtest.Explore(t, shopWith(func(s *shop) {
				var (
					lives atomic.Int32
					sent  atomic.Bool
				)
				s.adjust = func(service *idemtest.Service) { service.OtherRequest = nil }
				s.wrap = func(h http.Handler) http.Handler {
					life := lives.Add(1)
					start(s.world, time.Minute, func(ctx context.Context) {
						if !sent.Load() {
							s.world.Effect(ctx, "mail", func() {
								if sent.Store(true); life != lives.Load() {
									afterItsCrash.Add(1)
								}
							})
						}
					})
					return h
				}
			}))
			assert.Zero(t, counts(report), report)
			assert.Zero(t, afterItsCrash.Load())
		})
	}
}

func TestACrashInStartIsFollowedByARestart(t *testing.T) {
	report := idemtest.Explore(t, shopWith(func(s *shop) {
		send := mailer(s.world)
		s.adjust = func(service *idemtest.Service) {
			service.OtherRequest, service.Accept = nil, []string{"FALSE SUCCESS mail"}
		}
		s.wrap = func(h http.Handler) http.Handler {
			send(s.world.Context(), "hello")
			return h
		}
	}))
	assert.Regexp(t, `crash before "mail" +\| mail ×1, charge ×1`, report.String())
}
