package idemtest_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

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

func (b *bank) find(ctx context.Context, reference string) (*idempotency.Response, error) {
	if err := b.world.LookUp(ctx, "find"); err != nil {
		return nil, err
	}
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
	handle  http.HandlerFunc                // in place of pay and onError
	wrap    func(http.Handler) http.Handler // outside the guard, made at each start
	adjust  func(*idemtest.Service)
}

func accountOf(r *http.Request) string { return r.Header.Get("Account") }

func shopWith(change func(*shop)) func(*idemtest.World) idemtest.Service {
	return func(w *idemtest.World) idemtest.Service {
		s := &shop{bank: &bank{world: w}, onError: 500, key: func() string { return "order-42" }, outside: func(context.Context) {}}
		s.pay = func(ctx context.Context) error { return s.charge(ctx, reference(ctx)) }
		s.route = idempotency.Route{
			Scope: accountOf,
			Reconcile: func(r *http.Request) (*idempotency.Response, error) {
				return s.find(r.Context(), reference(r.Context()))
			},
		}
		s.handle = func(w http.ResponseWriter, r *http.Request) {
			if s.pay(r.Context()) != nil {
				w.WriteHeader(s.onError)
			}
		}
		s.wrap, s.adjust = func(h http.Handler) http.Handler { return h }, func(*idemtest.Service) {}
		change(s)
		request := func(account string) func() *http.Request {
			return func() *http.Request {
				r := httptest.NewRequest("POST", "/pay", strings.NewReader(`{"invoice":7}`))
				r.Header.Set("Idempotency-Key", s.key())
				r.Header.Set("Account", account)
				return r
			}
		}
		service := idemtest.Service{
			Start: func(g *idempotency.Guard) http.Handler {
				guarded := s.wrap(g.Middleware(s.route)(s.handle))
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					s.outside(r.Context())
					guarded.ServeHTTP(w, r)
				})
			},
			Request: request("ann"), OtherRequest: request("bob"), Faults: s.faults,
		}
		s.adjust(&service)
		return service
	}
}

func counts(r idemtest.Report) [5]int {
	return [5]int{r.Duplicates, r.FalseSuccesses, r.FalseRefusals, r.Leaks, r.Stuck}
}

// findingsOf returns a report without its table.
func findingsOf(r idemtest.Report) string {
	return regexp.MustCompile(`(?m)^\|.*\n`).ReplaceAllString(r.String(), "")
}

func TestASoundServiceEndsWellUnderAnyTwoFaults(t *testing.T) {
	idemtest.Check(t, shopWith(func(*shop) {}))
	report := idemtest.Explore(t, shopWith(func(s *shop) { s.faults = 2 }))
	require.Zero(t, counts(report), report)
	for _, scenario := range []string{
		`crash after "charge", then crash before the store's save`, `timeout before "charge"`, "loss of the answer",
		`error after "charge" and a restart`, `crash after "charge", then timeout at the look-up "find"`,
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
						_, err := b.find(ctx, reference(ctx))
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
