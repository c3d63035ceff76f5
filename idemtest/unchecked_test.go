package idemtest_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
)

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func edited(request func() *http.Request, edit func(*http.Request)) func() *http.Request {
	return func() *http.Request {
		r := request()
		edit(r)
		return r
	}
}

func otherCallerWith(edit func(*http.Request)) func(*shop) {
	return func(s *shop) {
		s.route.Scope = idempotency.SingleCaller
		s.wrap = func(h http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if accountOf(r) == "" {
					w.WriteHeader(http.StatusUnauthorized)
					return
				}
				h.ServeHTTP(w, r)
			})
		}
		s.adjust = func(service *idemtest.Service) { service.OtherRequest = edited(service.OtherRequest, edit) }
	}
}

func TestACheckThatDidNotHappenIsNotOK(t *testing.T) {
	var scenarios int
	for want, change := range map[string]func(*shop){
		"never reached the guard": otherCallerWith(func(r *http.Request) { r.Header.Del("Account") }),
		"has another key":         otherCallerWith(func(r *http.Request) { r.Header.Set("Idempotency-Key", "other") }),
		"another method or URL":   otherCallerWith(func(r *http.Request) { r.URL.Path, r.RequestURI = "/other", "/other" }),
		"as request_mismatch":     otherCallerWith(func(r *http.Request) { r.Body = io.NopCloser(strings.NewReader(`{"invoice":8}`)) }),
		"cannot make fail": func(s *shop) {
			s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
				if !s.hasCharged(r.Context()) {
					return nil, idempotency.ErrDidNotHappen
				}
				return &idempotency.Response{}, nil
			}
		},
		"a RoundTripper of the test's own": func(s *shop) {
			client := &http.Client{Transport: roundTripper(func(r *http.Request) (*http.Response, error) {
				if err := s.charge(r.Context(), reference(r.Context())); err != nil {
					return nil, err
				}
				return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
			})}
			s.pay = func(ctx context.Context) error {
				r, _ := http.NewRequestWithContext(ctx, "POST", "http://bank.test", nil)
				_, err := client.Do(r)
				return err
			}
		},
		"the fault never struck": func(s *shop) {
			if scenarios++; scenarios > 2 {
				s.handle = func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusPaymentRequired) }
			}
		},
	} {
		t.Run(want, func(t *testing.T) {
			report, err := idemtest.TryExplore(t, shopWith(change))
			require.NoError(t, err)
			assert.Regexp(t, `(?m)^UNCHECKED: .*`+want, findingsOf(report))
		})
	}
}

func TestAnOtherCallUnderAnotherKeyChecksNoLeak(t *testing.T) {
	for _, scope := range []string{"", "shop"} {
		report, err := idemtest.TryExplore(t, func(w *idemtest.World) idemtest.Service {
			return idemtest.Service{
				Call:      func(ctx context.Context, g *idempotency.Guard) error { return payOnce(ctx, g, w, scope, "job-1") },
				OtherCall: func(ctx context.Context, g *idempotency.Guard) error { return payOnce(ctx, g, w, scope, "job-2") },
			}
		})
		require.NoError(t, err)
		assert.Regexp(t, `UNCHECKED: .*another key`, findingsOf(report))
	}
}

func TestASetupThatCannotBeExploredSaysWhy(t *testing.T) {
	sharedBody, outside := strings.NewReader(`{"invoice":7}`), make(chan struct{})
	readsFrom := func(s *shop, body io.Reader) {
		s.adjust = func(service *idemtest.Service) {
			service.Request = edited(service.Request, func(r *http.Request) { r.Body = io.NopCloser(body) })
		}
	}
	for want, change := range map[string]func(*shop){
		"two runs without any fault differ": func(s *shop) {
			readsFrom(s, sharedBody)
			s.route.Intent = &idempotency.Intent{Fields: []string{"invoice"}}
		},
		"the retry has an empty body": func(s *shop) { readsFrom(s, strings.NewReader(`{"invoice":7}`)) },
		"a guard of its own": func(s *shop) {
			s.wrap = func(http.Handler) http.Handler {
				own, _ := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
				return own.Middleware(s.route)(s.handle)
			}
		},
		"Start panics: idempotency: Transactional needs": func(s *shop) { s.route.Reconcile, s.route.Transactional = nil, true },
		"a context that has ended": func(s *shop) {
			s.outside = func(ctx context.Context) {
				time.AfterFunc(time.Second, func() { s.world.Effect(ctx, "mail", func() {}) })
			}
		},
		"take the lock inside Effect's function": func(s *shop) {
			var mu sync.Mutex
			pay := s.pay
			s.pay = func(ctx context.Context) error {
				mu.Lock()
				defer mu.Unlock()
				return pay(ctx)
			}
		},
		"a channel or a context from outside": func(s *shop) { s.outside = func(context.Context) { <-outside } },
	} {
		t.Run(want, func(t *testing.T) {
			_, err := idemtest.TryExplore(t, shopWith(change))
			assert.ErrorContains(t, err, want)
		})
	}
}

func TestAnEffectFromOutsideTheScenarioIsAnErrorAndNoCrash(t *testing.T) {
	jobs, done := make(chan *idemtest.World), make(chan error)
	defer close(jobs)
	go func() {
		for w := range jobs {
			done <- w.Effect(context.Background(), "charge", func() {})
		}
	}()
	_, err := idemtest.TryExplore(t, shopWith(func(s *shop) {
		s.pay = func(context.Context) error {
			jobs <- s.world
			return <-done
		}
	}))
	assert.ErrorContains(t, err, "reported from outside the scenario")
}
