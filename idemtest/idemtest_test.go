package idemtest_test

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
)

// A bank charges for every call, and finds a charge by its reference.
type bank struct {
	world   *idemtest.World
	charges sync.Map
}

func reference(ctx context.Context) string {
	key, _ := idempotency.DownstreamKey(ctx, "charge")
	return key
}

func (b *bank) charge(ctx context.Context, reference string) error {
	return b.world.Effect(ctx, "charge", func() { b.charges.Store(reference, true) })
}

func (b *bank) find(reference string) (*idempotency.Response, error) {
	if _, ok := b.charges.Load(reference); !ok {
		return nil, idempotency.ErrDidNotHappen
	}
	return &idempotency.Response{Status: 200}, nil
}

// A shop is a sound service, until a test changes a part of it.
type shop struct {
	*bank
	route   idempotency.Route
	pay     func(context.Context) error
	onError int
	key     func() string
	outside func(context.Context) // runs before the guard
	faults  int
}

func accountOf(r *http.Request) string { return r.Header.Get("Account") }

func shopWith(change func(*shop)) func(*idemtest.World) idemtest.Service {
	return func(w *idemtest.World) idemtest.Service {
		s := &shop{bank: &bank{world: w}, onError: 500, key: func() string { return "order-42" }, outside: func(context.Context) {}}
		s.pay = func(ctx context.Context) error { return s.charge(ctx, reference(ctx)) }
		s.route = idempotency.Route{
			Scope:     accountOf,
			Reconcile: func(r *http.Request) (*idempotency.Response, error) { return s.find(reference(r.Context())) },
		}
		change(s)
		request := func(account string) func() *http.Request {
			return func() *http.Request {
				r := httptest.NewRequest("POST", "/pay", strings.NewReader(`{"invoice":7}`))
				r.Header.Set("Idempotency-Key", s.key())
				r.Header.Set("Account", account)
				return r
			}
		}
		return idemtest.Service{
			Start: func(g *idempotency.Guard) http.Handler {
				guarded := g.Middleware(s.route)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if s.pay(r.Context()) != nil {
						w.WriteHeader(s.onError)
					}
				}))
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					s.outside(r.Context())
					guarded.ServeHTTP(w, r)
				})
			},
			Request: request("ann"), OtherRequest: request("bob"), Faults: s.faults,
		}
	}
}

func counts(r idemtest.Report) [5]int {
	return [5]int{r.Duplicates, r.FalseSuccesses, r.FalseRefusals, r.Leaks, r.Stuck}
}

func TestASoundServiceEndsWellUnderAnyTwoFaults(t *testing.T) {
	idemtest.Check(t, shopWith(func(*shop) {}))
	report := idemtest.Explore(t, shopWith(func(s *shop) { s.faults = 2 }))
	require.Zero(t, counts(report), report)
	for _, scenario := range []string{
		`crash after "charge", then crash before the store's save`, `timeout before "charge"`, "loss of the answer",
		`duplicate request at "charge"`, "other caller: crash after the store's claim",
	} {
		assert.Contains(t, report.String(), "| "+scenario)
	}
}

func TestWithoutALookUpAServiceIsSafeButStuck(t *testing.T) {
	report := idemtest.Explore(t, shopWith(func(s *shop) { s.route.Reconcile = nil }))
	assert.Equal(t, [5]int{4: report.Stuck}, counts(report), report)
	assert.Contains(t, report.String(), "500 outcome_unknown")
	assert.Positive(t, report.Stuck)
}

func TestOrdinaryMistakesAreCaughtWithTheirCure(t *testing.T) {
	step := func(ctx context.Context, name string, known []error, do func(context.Context) error) error {
		_, err := idempotency.Step(ctx, idempotency.Task[int, int]{Name: name, Errors: known}, func(ctx context.Context, _ int) (int, error) {
			return 0, do(ctx)
		})
		return err
	}
	errDown := errors.New("the provider is down")
	for name, tc := range map[string]struct {
		mistake       func(*shop)
		finding, cure string
	}{
		"no effect is declared after any error": {func(s *shop) {
			s.pay = func(ctx context.Context) error {
				err := s.charge(ctx, reference(ctx))
				if err != nil {
					idempotency.Declare(ctx, idempotency.EffectNone)
				}
				return err
			}
		}, "DUPLICATE", "The key was freed"},
		"an error is a 400 under an intent": {func(s *shop) {
			s.route.Intent, s.onError = &idempotency.Intent{Fields: []string{"invoice"}}, 400
		}, "FALSE REFUSAL", "is no refusal"},
		"the look-up goes by another key": {func(s *shop) {
			s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) { return s.find(r.Header.Get("Idempotency-Key")) }
		}, "DUPLICATE", "If a look-up said so"},
		"the look-up always finds": {func(s *shop) {
			s.route.Reconcile = func(*http.Request) (*idempotency.Response, error) { return &idempotency.Response{Status: 200}, nil }
		}, "FALSE SUCCESS", "A look-up has reported"},
		"the look-up ignores the account": {func(s *shop) {
			s.pay = func(ctx context.Context) error { return s.charge(ctx, "invoice 7") }
			s.route.Reconcile = func(*http.Request) (*idempotency.Response, error) { return s.find("invoice 7") }
		}, "LEAK", "another caller's effect"},
		"all callers have one scope": {func(s *shop) { s.route.Scope = idempotency.SingleCaller }, "LEAK", "a Scope that names"},
		"a fallback follows any error": {func(s *shop) {
			s.pay = func(ctx context.Context) error {
				if s.charge(ctx, reference(ctx)) == nil {
					return nil
				}
				return s.charge(ctx, reference(ctx))
			}
		}, "DUPLICATE", "fell back"},
		"a step lists an outage as a known error": {func(s *shop) {
			s.route.Resume = time.Hour
			s.pay = func(ctx context.Context) error {
				err := step(ctx, "first", []error{errDown}, func(ctx context.Context) error {
					if s.charge(ctx, "") != nil {
						return errDown
					}
					return nil
				})
				if err != nil {
					err = step(ctx, "second", nil, func(ctx context.Context) error { return s.charge(ctx, "") })
				}
				return err
			}
		}, "DUPLICATE", "fell back"},
		"an effect of a resumable call is in no step": {func(s *shop) { s.route.Resume = time.Hour }, "DUPLICATE", "in a Step"},
		"an error is ignored":                         {func(s *shop) { s.onError = 200 }, "FALSE SUCCESS", "ignores an error"},
		"the effect comes after the answer": {func(s *shop) {
			s.pay = func(ctx context.Context) error {
				time.AfterFunc(time.Second, func() { s.charge(context.Background(), "") })
				return nil
			}
		}, "FALSE SUCCESS", "answers before the effect"},
		"each attempt has a new key": {func(s *shop) { s.key = rand.Text }, "DUPLICATE", "another key"},
		"a mail is sent outside the guard": {func(s *shop) {
			s.outside = func(ctx context.Context) { s.world.Effect(ctx, "mail", func() {}) }
		}, "DUPLICATE", "outside guarded work"},
	} {
		t.Run(name, func(t *testing.T) {
			report := idemtest.Explore(t, shopWith(tc.mistake))
			assert.Positive(t, report.Duplicates+report.FalseSuccesses+report.FalseRefusals+report.Leaks)
			assert.Regexp(t, `(?m)^`+tc.finding+`: .*\n(.+\n)+Likely cure: .*`+tc.cure, report.String())
		})
	}
}

func TestACrashedHandlerRunsNoDeferredCall(t *testing.T) {
	var unwound atomic.Int32
	report := idemtest.Explore(t, shopWith(func(s *shop) {
		s.pay = func(ctx context.Context) error {
			returned := false
			defer func() {
				if !returned {
					unwound.Add(1)
				}
			}()
			err := s.charge(ctx, reference(ctx))
			returned = true
			return err
		}
	}))
	assert.Contains(t, report.String(), `crash after "charge"`)
	assert.Zero(t, unwound.Load())
}

func TestAFunctionIsExploredAsAHandlerIs(t *testing.T) {
	for _, sound := range []bool{true, false} {
		report := idemtest.Explore(t, func(w *idemtest.World) idemtest.Service {
			b := &bank{world: w}
			call := func(scope string) func(context.Context, *idempotency.Guard) error {
				return func(ctx context.Context, g *idempotency.Guard) error {
					task := idempotency.Task[int, bool]{Name: "pay", Key: "job-1", Scope: scope, Reconcile: func(ctx context.Context, _ int) (bool, error) {
						_, err := b.find(reference(ctx))
						if !sound {
							err = idempotency.ErrDidNotHappen
						}
						return true, err
					}}
					_, _, err := idempotency.Do(ctx, g, task, func(ctx context.Context, _ int) (bool, error) { return true, b.charge(ctx, reference(ctx)) })
					return err
				}
			}
			return idemtest.Service{Call: call("ann"), OtherCall: call("bob")}
		})
		assert.Equal(t, [5]int{report.Duplicates}, counts(report), report)
		assert.Equal(t, sound, report.Duplicates == 0, report)
	}
}

func TestAStepsFunctionCanBeRunAlone(t *testing.T) {
	errDown := errors.New("down")
	for want, fn := range map[idempotency.Effect]func(context.Context) error{
		idempotency.EffectDone:    func(context.Context) error { return nil },
		idempotency.EffectUnknown: func(context.Context) error { return errDown },
		idempotency.EffectNone: func(ctx context.Context) error {
			idempotency.Declare(ctx, idempotency.EffectNone)
			return errDown
		},
	} {
		got, err := idemtest.Run(t, func(ctx context.Context) error {
			assert.NotEmpty(t, reference(ctx))
			return fn(ctx)
		})
		assert.Equal(t, want, got)
		assert.Equal(t, want != idempotency.EffectDone, errors.Is(err, errDown))
	}
}

func TestATransactionalStepOnAStoreWithoutTransactionsSaysSo(t *testing.T) {
	_, err := idemtest.Run(t, func(ctx context.Context) error {
		_, err := idempotency.Step(ctx, idempotency.Task[int, int]{Name: "reserve", Transactional: true}, func(context.Context, int) (int, error) { return 0, nil })
		return err
	})
	require.ErrorIs(t, err, idempotency.ErrNoTransactions)
	assert.NotErrorIs(t, err, idempotency.ErrInterrupted)
	assert.ErrorContains(t, err, "such as sqlstore's")
}
