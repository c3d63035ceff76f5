package idemtest_test

import (
	"context"
	"io"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
)

func accepts(findings ...string) func(*idemtest.Service) {
	return func(service *idemtest.Service) { service.Accept = findings }
}

func mailsIfItCan(s *shop) {
	pay := s.pay
	s.pay = func(ctx context.Context) error {
		err := pay(ctx)
		if err == nil {
			s.world.Effect(ctx, "mail", func() {})
		}
		return err
	}
	s.adjust = accepts("FALSE SUCCESS mail")
}

func TestSoundServicesPass(t *testing.T) {
	for name, change := range map[string]func(*shop){
		"a provider behind an HTTP client": overHTTP(func(post func() (int, error)) error { return checked(post()) }),
		"a look-up behind an HTTP client":  searchesOverHTTP(io.ErrUnexpectedEOF),
		"a mail that may be lost":          mailsIfItCan,
		"a 202 while the outcome is unknown": func(s *shop) {
			s.handle = func(w http.ResponseWriter, r *http.Request) {
				if s.pay(r.Context()) != nil {
					idempotency.Declare(r.Context(), idempotency.EffectUnknown)
					w.WriteHeader(http.StatusAccepted)
				}
			}
		},
		"a refusal after a refund": func(s *shop) {
			refundsIf(s, s.hasCharged)
			s.onError, s.route.Reconcile = http.StatusPaymentRequired, nil
		},
		"an effect that is done once for all callers": func(s *shop) {
			s.route.Reconcile, s.route.Resume, s.adjust = nil, time.Hour, accepts("LEAK product")
			once := func(ctx context.Context, name, key string) error {
				if _, ok := s.charges.Load(key); ok {
					return nil
				}
				return s.world.Effect(ctx, name, func() { s.charges.Store(key, true) })
			}
			s.pay = func(ctx context.Context) error {
				if err := once(ctx, "product", "book"); err != nil {
					return err
				}
				return once(ctx, "charge", reference(ctx))
			}
		},
		"a mutex around the guard": func(s *shop) {
			s.wrap = func(h http.Handler) http.Handler {
				var mu sync.Mutex
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					mu.Lock()
					defer mu.Unlock()
					h.ServeHTTP(w, r)
				})
			}
		},
	} {
		t.Run(name, func(t *testing.T) { idemtest.Check(t, shopWith(change)) })
	}
}

func TestToAcceptAShortTTLHidesNoOtherDuplicate(t *testing.T) {
	shortTTL := func(s *shop) { s.route.TTL, s.adjust = time.Minute, accepts("DUPLICATE charge after TTL") }
	idemtest.Check(t, shopWith(shortTTL))
	report := idemtest.Explore(t, shopWith(func(s *shop) {
		shortTTL(s)
		retriesIf(func(error) bool { return true })(s)
	}))
	assert.Positive(t, report.Duplicates)
}

func TestARequestMayCarryTheTestsContext(t *testing.T) {
	idemtest.Check(t, shopWith(func(s *shop) {
		s.adjust = func(service *idemtest.Service) {
			request := service.Request
			service.Request = func() *http.Request { return request().WithContext(t.Context()) }
		}
	}))
}

func TestToAcceptOneFindingHidesNoOther(t *testing.T) {
	report := idemtest.Explore(t, shopWith(func(s *shop) {
		mailsIfItCan(s)
		s.onError = http.StatusOK
	}))
	assert.Contains(t, findingsOf(report), `add "FALSE SUCCESS charge" to Service.Accept`)
	assert.NotContains(t, findingsOf(report), `"mail" is missing`)
	assert.Contains(t, report.String(), "| accepted")
}
