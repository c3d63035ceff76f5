package idemtest_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
)

func step(ctx context.Context, name string, known []error, do func(context.Context) error) error {
	_, err := idempotency.Step(ctx, idempotency.Task[int, int]{Name: name, Errors: known}, func(ctx context.Context, _ int) (int, error) {
		return 0, do(ctx)
	})
	return err
}

// retriesIf has the shop charge again after an error that it takes for harmless.
func retriesIf(harmless func(error) bool) func(*shop) {
	return func(s *shop) {
		pay := s.pay
		s.pay = func(ctx context.Context) error {
			if err := pay(ctx); err == nil || !harmless(err) {
				return err
			}
			return pay(ctx)
		}
	}
}

// overHTTP has the shop charge through an http.Client, and gives pay a function that makes one call.
func overHTTP(pay func(post func() (status int, err error)) error) func(*shop) {
	return func(s *shop) {
		client := &http.Client{Timeout: 10 * time.Second, Transport: s.world.Transport(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if s.charge(r.Context(), r.Header.Get("Reference")) == nil {
				io.WriteString(w, `{"id":1}`)
			}
		}))}
		s.pay = func(ctx context.Context) error {
			return pay(func() (int, error) {
				r, _ := http.NewRequestWithContext(ctx, "POST", "http://bank.test/charges", nil)
				r.Header.Set("Reference", reference(ctx))
				response, err := client.Do(r)
				if err != nil {
					return 0, err
				}
				_, err = io.ReadAll(response.Body)
				return response.StatusCode, err
			})
		}
	}
}

// searchesOverHTTP has the look-up go through an http.Client, and return onBrokenBody if it cannot read the answer.
func searchesOverHTTP(onBrokenBody error) func(*shop) {
	return func(s *shop) {
		client := &http.Client{Transport: s.world.Transport(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			found, _ := s.find(r.Context(), reference(r.Context()))
			fmt.Fprint(w, found != nil)
		}))}
		s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
			search, _ := http.NewRequestWithContext(r.Context(), "GET", "http://bank.test/charges", nil)
			response, err := client.Do(search)
			if err != nil || response.StatusCode != http.StatusOK {
				return nil, errors.New("the search failed")
			}
			switch body, err := io.ReadAll(response.Body); {
			case err != nil:
				return nil, onBrokenBody
			case string(body) == "false":
				return nil, idempotency.ErrDidNotHappen
			}
			return &idempotency.Response{Status: 200}, nil
		}
	}
}

// keyedBy has the shop rely on a provider that honours keys, and add the time to its key.
func keyedBy(layout string) func(*shop) {
	return func(s *shop) {
		s.route.Reconcile, s.route.Resume = nil, time.Hour
		s.pay = func(ctx context.Context) error {
			key := reference(ctx) + time.Now().UTC().Format(layout)
			if _, ok := s.charges.Load(key); ok {
				return nil
			}
			return s.charge(ctx, key)
		}
	}
}

func checked(status int, err error) error {
	if err == nil && status != http.StatusOK {
		return errors.New(http.StatusText(status))
	}
	return err
}

// refundsIf has the shop refund after an error, and says that a refund undoes a charge.
func refundsIf(s *shop, should func(context.Context) bool) {
	pay := s.pay
	s.pay = func(ctx context.Context) error {
		err := pay(ctx)
		if err != nil && should(ctx) {
			s.world.Effect(context.WithoutCancel(ctx), "refund", func() {})
		}
		return err
	}
	s.adjust = func(service *idemtest.Service) { service.Undoes = map[string]string{"refund": "charge"} }
}

func (b *bank) hasCharged(ctx context.Context) bool {
	_, ok := b.charges.Load(reference(ctx))
	return ok
}

func TestOrdinaryMistakesAreCaughtWithTheirCure(t *testing.T) {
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
			s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
				return s.find(r.Context(), r.Header.Get("Idempotency-Key"))
			}
		}, "DUPLICATE", "must search by"},
		"the look-up always finds": {func(s *shop) {
			s.route.Reconcile = func(*http.Request) (*idempotency.Response, error) { return &idempotency.Response{Status: 200}, nil }
		}, "FALSE SUCCESS", "A look-up has reported"},
		"the look-up ignores the account": {func(s *shop) {
			s.pay = func(ctx context.Context) error { return s.charge(ctx, "invoice 7") }
			s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) { return s.find(r.Context(), "invoice 7") }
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
		"a timeout is retried":            {retriesIf(os.IsTimeout), "DUPLICATE", "tried again"},
		"an exceeded deadline is retried": {retriesIf(func(err error) bool { return errors.Is(err, context.DeadlineExceeded) }), "DUPLICATE", "tried again"},
		"a reset is retried":              {retriesIf(func(err error) bool { return errors.Is(err, syscall.ECONNRESET) }), "DUPLICATE", "tried again"},
		"an EOF is retried":               {retriesIf(func(err error) bool { return errors.Is(err, io.EOF) }), "DUPLICATE", "tried again"},
		"a call is retried once its own deadline has passed": {func(s *shop) {
			pay := s.pay
			s.pay = func(ctx context.Context) error {
				short, cancel := context.WithTimeout(ctx, 2*time.Second)
				defer cancel()
				if err := pay(short); short.Err() == nil {
					return err
				}
				return pay(ctx)
			}
		}, "DUPLICATE", "tried again"},
		"a slow call is made again": {func(s *shop) {
			pay := s.pay
			s.pay = func(ctx context.Context) error {
				first := make(chan error, 1)
				go func() { first <- pay(ctx) }()
				select {
				case err := <-first:
					return err
				case <-time.After(2 * time.Second):
					return pay(ctx)
				}
			}
		}, "DUPLICATE", "a delay"},
		"an HTTP client's timeout is retried": {overHTTP(func(post func() (int, error)) error {
			status, err := post()
			if e, ok := errors.AsType[net.Error](err); ok && e.Timeout() {
				status, err = post()
			}
			return checked(status, err)
		}), "DUPLICATE", "tried again"},
		"a 503 is retried": {overHTTP(func(post func() (int, error)) error {
			status, err := post()
			if status == http.StatusServiceUnavailable {
				status, err = post()
			}
			return checked(status, err)
		}), "DUPLICATE", "tried again"},
		"the provider's status is ignored": {overHTTP(func(post func() (int, error)) error {
			_, err := post()
			return err
		}), "FALSE SUCCESS", "ignores an error"},
		"a failed look-up is taken for a no": {func(s *shop) {
			find := s.route.Reconcile
			s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
				if found, _ := find(r); found != nil {
					return found, nil
				}
				return nil, idempotency.ErrDidNotHappen
			}
		}, "DUPLICATE", "while its look-up was failing"},
		"the process remembers what it has begun": {func(s *shop) {
			var seen *sync.Map
			s.wrap = func(h http.Handler) http.Handler {
				seen = new(sync.Map)
				return h
			}
			pay := s.pay
			s.pay = func(ctx context.Context) error {
				if _, again := seen.LoadOrStore(reference(ctx), true); again {
					return nil
				}
				return pay(ctx)
			}
		}, "FALSE SUCCESS", "remembers"},
		"a failed call is retried in the background": {func(s *shop) {
			pay := s.pay
			s.pay = func(ctx context.Context) error {
				err := pay(ctx)
				if err != nil {
					time.AfterFunc(30*time.Second, func() { pay(context.WithoutCancel(ctx)) })
				}
				return err
			}
		}, "DUPLICATE", "tried again"},
		"an error is a 429":               {func(s *shop) { s.onError = 429 }, "FALSE REFUSAL", "is no refusal"},
		"an error is a 202 that is saved": {func(s *shop) { s.onError = 202 }, "FALSE SUCCESS", "saved as a success"},
		"the retry's token has expired": {func(s *shop) {
			issued := time.Now()
			s.adjust = func(service *idemtest.Service) { service.OtherRequest = nil }
			s.wrap = func(h http.Handler) http.Handler {
				return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					if time.Since(issued) >= time.Second {
						w.WriteHeader(http.StatusUnauthorized)
						return
					}
					h.ServeHTTP(w, r)
				})
			}
		}, "FALSE REFUSAL", "before it reached the guard"},
		"the look-up finds a charge that was refunded": {func(s *shop) { refundsIf(s, s.hasCharged) }, "FALSE SUCCESS", "an effect that was undone"},
		"any error is refunded":                        {func(s *shop) { refundsIf(s, func(context.Context) bool { return true }) }, "EXTRA EFFECT", "without knowing"},
		"a fallback has a name of its own": {func(s *shop) {
			pay := s.pay
			s.pay = func(ctx context.Context) error {
				if pay(ctx) == nil {
					return nil
				}
				return s.world.Effect(ctx, "backup charge", func() {})
			}
		}, "EXTRA EFFECT", "give both one name"},
		"the record expires before the retry":    {func(s *shop) { s.route.TTL = 100 * time.Millisecond }, "DUPLICATE", "had expired"},
		"the record expires before a late retry": {func(s *shop) { s.route.TTL = 14 * time.Minute }, "DUPLICATE", "had expired"},
		"the provider's key has the hour in it":  {keyedBy("15"), "DUPLICATE", "use DownstreamKey"},
		"the provider's key has the year in it":  {keyedBy("2006"), "DUPLICATE", "use DownstreamKey"},
		"the request's key has the date in it": {func(s *shop) {
			s.key = func() string { return time.Now().UTC().Format(time.DateOnly) }
		}, "DUPLICATE", "another key"},
		"a broken body is retried": {overHTTP(func(post func() (int, error)) error {
			status, err := post()
			if status == http.StatusOK && err != nil {
				status, err = post()
			}
			return checked(status, err)
		}), "DUPLICATE", "tried again"},
		"a look-up's broken body is taken for a no": {searchesOverHTTP(idempotency.ErrDidNotHappen), "DUPLICATE", "while its look-up was failing"},
		"an outbox sends with no key": {func(s *shop) {
			var sent sync.Map
			withOutbox(s, time.Minute, pollers["with the context of Start"], func(ctx context.Context, key any) {
				if _, ok := sent.Load(key); !ok && s.world.Effect(ctx, "mail", func() {}) == nil {
					sent.Store(key, true)
				}
			})
		}, "DUPLICATE", "tries again by itself"},
		"both callers have one key at the provider": {func(s *shop) {
			s.route.Reconcile, s.route.Resume = nil, time.Hour
			s.pay = func(ctx context.Context) error {
				if _, ok := s.charges.Load("order-42"); ok {
					return nil
				}
				return s.charge(ctx, "order-42")
			}
		}, "LEAK", "the provider's key"},
	} {
		t.Run(name, func(t *testing.T) {
			report, err := idemtest.TryExplore(t, shopWith(tc.mistake))
			assert.NoError(t, err)
			assert.Positive(t, report.Duplicates+report.FalseSuccesses+report.FalseRefusals+report.Leaks)
			assert.Regexp(t, `(?m)^`+tc.finding+`: .*\n(.+\n)+(Likely cure:|  -) .*`+tc.cure, findingsOf(report))
		})
	}
}

func TestAFindingBlamesOnlyWhatTookPart(t *testing.T) {
	for name, tc := range map[string]struct {
		mistake     func(*shop)
		says, never string
	}{
		"an effect in a goroutine": {func(s *shop) {
			pay := s.pay
			s.pay = func(ctx context.Context) error {
				go pay(context.WithoutCancel(ctx))
				return nil
			}
		}, "answers before the effect", "LEAK|look-up"},
		"a look-up that never says no": {func(s *shop) {
			find := s.route.Reconcile
			s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
				if found, _ := find(r); found != nil {
					return found, nil
				}
				return nil, errors.New("not found")
			}
		}, "never said that nothing had happened", "has no look-up"},
		"a look-up by the wrong key": {func(s *shop) {
			s.route.Reconcile = func(r *http.Request) (*idempotency.Response, error) { return s.find(r.Context(), "other") }
		}, "must search by", "was failing"},
		"a search of the handler's own": {func(s *shop) {
			pay := s.pay
			s.route.Reconcile = nil
			s.pay = func(ctx context.Context) error {
				if pay(ctx) == nil {
					return nil
				}
				if found, _ := s.find(ctx, reference(ctx)); found != nil {
					return nil
				}
				return pay(ctx)
			}
		}, "tried again", "The look-up ran"},
		"no effect is declared after a failed read": {func(s *shop) {
			pay := s.pay
			s.route.Reconcile = nil
			s.pay = func(ctx context.Context) error {
				err := pay(ctx)
				if err == nil {
					if err = s.world.LookUp(ctx, "receipt"); err != nil {
						idempotency.Declare(ctx, idempotency.EffectNone)
					}
				}
				return err
			}
		}, "The key was freed", "Settle"},
		"the time in the provider's key": {keyedBy(time.RFC3339Nano), "use DownstreamKey", "must search by"},
		"random parameters of a step": {func(s *shop) {
			pay := s.pay
			s.route.Reconcile, s.route.Resume = nil, time.Hour
			s.pay = func(ctx context.Context) error {
				task := idempotency.Task[string, int]{Name: "pay", Params: rand.Text(), Resume: time.Hour}
				_, err := idempotency.Step(ctx, task, func(ctx context.Context, _ string) (int, error) { return 0, pay(ctx) })
				return err
			}
		}, "changed between attempts", "look-up"},
	} {
		t.Run(name, func(t *testing.T) {
			findings := findingsOf(idemtest.Explore(t, shopWith(tc.mistake)))
			assert.Contains(t, findings, tc.says)
			assert.NotRegexp(t, tc.never, findings)
		})
	}
}

func TestAConsumerThatAcknowledgesWorkInProgressIsToldSo(t *testing.T) {
	report := idemtest.Explore(t, func(w *idemtest.World) idemtest.Service {
		return idemtest.Service{Call: func(ctx context.Context, g *idempotency.Guard) error {
			if err := payOnce(ctx, g, w, "ann", "job-1"); !errors.Is(err, idempotency.ErrInProgress) {
				return err
			}
			return nil
		}}
	})
	assert.Positive(t, report.FalseSuccesses)
	assert.Contains(t, findingsOf(report), "The guard answered in_progress")
}

func TestAConsumerThatParksAMessageIsToldToReturnItsError(t *testing.T) {
	explore := func(parked func(error) error) idemtest.Report {
		return idemtest.Explore(t, func(w *idemtest.World) idemtest.Service {
			return idemtest.Service{Call: func(ctx context.Context, g *idempotency.Guard) error {
				err := payOnce(ctx, g, w, "ann", "job-1")
				if _, replayed := errors.AsType[*idempotency.ReplayedError](err); replayed || errors.Is(err, idempotency.ErrOutcomeUnknown) {
					return parked(err)
				}
				return err
			}}
		})
	}
	findings := findingsOf(explore(func(error) error { return nil }))
	assert.Contains(t, findings, "dead-letter queue")
	assert.NotRegexp(t, "ignores an error|Possible causes|so that the call is retried", findings)

	report := explore(func(err error) error { return err })
	assert.Equal(t, [5]int{4: report.Stuck}, counts(report), report)
	assert.Positive(t, report.Stuck)
}

func payOnce(ctx context.Context, g *idempotency.Guard, w *idemtest.World, scope, key string) error {
	_, _, err := idempotency.Do(ctx, g, idempotency.Task[int, int]{Name: "pay", Scope: scope, Key: key}, func(ctx context.Context, _ int) (int, error) {
		return 0, w.Effect(ctx, "charge", func() {})
	})
	return err
}
