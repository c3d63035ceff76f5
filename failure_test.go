package idempotency_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// These tests have ordinary handlers, which return a provider's error and declare nothing.

func failing(w http.ResponseWriter, _ *http.Request) { http.Error(w, "the bank said no more", 500) }

var byInvoice = idempotency.Route{Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{Fields: []string{"invoice"}}}

func invoiceOf(amount string) *http.Request {
	return post("/pay", "", `{"invoice":"A-7","amount":`+amount+`}`)
}

func TestAFailureUnderAnIntentIsListedAndDoesNotExpireIntoASecondRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFleet(t, idempotency.Config{}, byInvoice, failing)
		first := serve(f.a, invoiceOf("5"))
		assert.Equal(t, []any{500, "the bank said no more\n"}, []any{first.status, first.body})

		time.Sleep(25 * time.Hour)
		p := refused(t, serve(f.b, invoiceOf("5")), 500, "outcome_unknown")
		assert.Contains(t, p.Detail, `status 500 ("the bank said no more")`)
		assert.Len(t, listed(t, f.gb, idempotency.StateUnknown), 1)
		refused(t, serve(f.b, invoiceOf("7")), 422, "request_mismatch")
		assert.Equal(t, 1, f.backend.count())
	})
}

func TestAFailureBesideALookUpIsLookedUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFleet(t, idempotency.Config{}, idempotency.Route{Reconcile: func(*http.Request) (*idempotency.Response, error) { return paid, nil }}, failing)
		assert.Equal(t, 500, serve(f.a, pay()).status)
		assert.Equal(t, "paid", serve(f.b, pay()).body)
		time.Sleep(29 * 24 * time.Hour)
		assert.Equal(t, "paid", serve(f.b, pay()).body, "it lasts as long as the unknown outcome would have")
		assert.Equal(t, 1, f.backend.count())
	})
}

func TestAFailureThatIsVouchedForIsSaved(t *testing.T) {
	declared := func(w http.ResponseWriter, r *http.Request) {
		idempotency.Declare(r.Context(), idempotency.EffectDone)
		failing(w, r)
	}
	judged := byInvoice
	judged.Effect = func(*idempotency.Response) idempotency.Effect { return idempotency.EffectDone }
	for _, tc := range []struct {
		route   idempotency.Route
		handler http.HandlerFunc
	}{{byInvoice, declared}, {judged, failing}} {
		h, _ := guardedBackend(t, tc.route, tc.handler)
		replays(t, serve(h, invoiceOf("5")), serve(h, invoiceOf("5")))
	}
}

func TestAGuardFurtherInDoesNotVouchForAFailureBySavingIt(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	h := g.Middleware(byInvoice)(g.Middleware(idempotency.Route{})(http.HandlerFunc(failing)))
	serve(h, post("/pay", "k1", `{"invoice":"A-7"}`))
	refused(t, serve(h, post("/pay", "k2", `{"invoice":"A-7"}`)), 500, "outcome_unknown")
}

func TestACorrectedRequestTakesTheKeyOnceALookUpHasShownThatNothingHappened(t *testing.T) {
	for name, tc := range map[string]struct {
		found *idempotency.Response
		err   error
		vary  []string
		code  string
	}{
		"nothing happened":        {err: idempotency.ErrDidNotHappen},
		"the first was paid":      {found: paid, code: "request_mismatch"},
		"the look-up fails":       {err: errOutage, code: "outcome_unknown"},
		"it may be another's job": {err: idempotency.ErrDidNotHappen, vary: []string{"Account"}, code: "request_mismatch"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				route := byInvoice
				route.Timeout, route.Settle, route.Vary = 20*time.Second, 10*time.Second, tc.vary
				route.Reconcile = func(r *http.Request) (*idempotency.Response, error) {
					assert.True(t, idempotency.IsCorrection(r.Context()))
					return tc.found, tc.err
				}
				f := newFleet(t, idempotency.Config{}, route, failing)
				serve(f.a, invoiceOf("-5"))
				time.Sleep(29 * time.Second)
				assert.NotEmpty(t, serve(f.b, invoiceOf("5")).header.Get("Idempotency-Error"), "the first may still land")

				time.Sleep(time.Second)
				assert.Equal(t, tc.code, serve(f.b, invoiceOf("5")).header.Get("Idempotency-Error"))
				assert.Equal(t, tc.code == "", f.backend.count() == 2)
			})
		})
	}
}

func TestDoGivesItsOwnErrorFirstAndThenQuotesItToTheProgramAlone(t *testing.T) {
	g, errDeclined, errBank := newGuard(t, memory(), idempotency.Config{}), errors.New("declined"), errors.New("bank-7.internal: 500")
	pay := func(invoice string, failure error) (idempotency.Outcome, error) {
		task := idempotency.Task[string, int]{Name: "pay", Scope: "s", Intent: &idempotency.Intent{}, Params: invoice, Errors: []error{errDeclined}}
		_, out, err := idempotency.Do(t.Context(), g, task, func(context.Context, string) (int, error) { return 0, failure })
		return out, err
	}
	out, err := pay("A-7", errBank)
	assert.Same(t, errBank, err)
	assert.Equal(t, idempotency.VerdictUnknown, out.Verdict)
	_, err = pay("A-7", nil)
	refusal, _ := errors.AsType[*idempotency.Error](err)
	require.ErrorIs(t, refusal, idempotency.ErrOutcomeUnknown)
	assert.ErrorContains(t, err, errBank.Error())
	assert.NotContains(t, refusal.Detail, "bank-7")

	pay("A-8", errDeclined)
	out, err = pay("A-8", nil)
	assert.ErrorIs(t, err, errDeclined)
	assert.Equal(t, idempotency.VerdictReplayed, out.Verdict)
}

func TestAStepsFailureStopsItsFallbackUntilAnOperatorHasSettledIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var charges []string
		f := newFleet(t, idempotency.Config{}, idempotency.Route{Resume: 12 * time.Hour}, func(_ http.ResponseWriter, r *http.Request) {
			for _, provider := range []string{"first", "second"} {
				_, err := idempotency.Step(r.Context(), stepTask{Name: provider}, func(context.Context, int) (string, error) {
					if charges = append(charges, provider); len(charges) == 1 {
						return "", errors.New("provider: 500")
					}
					return "ch_1", nil
				})
				if err == nil {
					return
				}
			}
		})
		refused(t, serve(f.a, pay()), 500, "outcome_unknown")
		refused(t, serve(f.b, pay()), 500, "outcome_unknown")
		assert.Equal(t, []string{"first"}, charges)

		steps, err := f.gb.Steps(t.Context(), payID)
		require.NoError(t, err)
		assert.Equal(t, "provider: 500", string(steps[0].Failure.Body))
		_, err = f.gb.ResolveDidNotHappen(t.Context(), steps[0].ID, steps[0].Attempt, "not at the provider")
		require.NoError(t, err)
		assert.Equal(t, 200, serve(f.b, pay()).status)
		assert.Equal(t, []string{"first", "first"}, charges)
	})
}

func TestACorrectedCheckoutRunsOnceAnOperatorHasClearedItsCallAndItsStep(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		route := byInvoice
		route.Resume = 12 * time.Hour
		f := newFleet(t, idempotency.Config{}, route, func(_ http.ResponseWriter, r *http.Request) {
			var order struct{ Amount int }
			json.NewDecoder(r.Body).Decode(&order)
			idempotency.Step(r.Context(), stepTask{Name: "charge", Params: order.Amount}, func(_ context.Context, amount int) (string, error) {
				if amount < 0 {
					return "", errors.New("declined")
				}
				return "ch_1", nil
			})
		})
		serve(f.a, invoiceOf("-5"))
		for _, state := range []idempotency.State{idempotency.StateInterrupted, idempotency.StateUnknown} { // the call, and then its step
			refused(t, serve(f.b, invoiceOf("5")), 422, "request_mismatch")
			info, err := f.gb.Lookup(t.Context(), listed(t, f.gb, state)[0])
			require.NoError(t, err)
			_, err = f.gb.ResolveDidNotHappen(t.Context(), info.ID, info.Attempt, "not at the provider")
			require.NoError(t, err)
		}
		assert.Equal(t, 200, serve(f.b, invoiceOf("5")).status)
	})
}

func TestAConflictUnderAnIntentIsLookedUp(t *testing.T) {
	route := byInvoice
	route.Reconcile = func(*http.Request) (*idempotency.Response, error) { return paid, nil }
	h, _ := guardedBackend(t, route, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusConflict) })
	assert.Equal(t, 409, serve(h, invoiceOf("5")).status)
	assert.Equal(t, "paid", serve(h, invoiceOf("5")).body)
}

func TestAStepsDownstreamKeyOutlivesItsCallAndItsPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var names, keys []string
		h, _ := guardedBackend(t, idempotency.Route{Resume: time.Hour}, func(_ http.ResponseWriter, r *http.Request) {
			for _, name := range names {
				idempotency.Step(r.Context(), stepTask{Name: name}, func(ctx context.Context, _ int) (string, error) {
					key, _ := idempotency.DownstreamKey(ctx, "provider")
					keys = append(keys, key)
					return "", nil
				})
			}
		})
		names = []string{"charge", "charge"}
		serve(h, pay())
		time.Sleep(25 * time.Hour)
		names = []string{"reserve", "charge", "charge"}
		serve(h, pay())
		serve(h, post("/charges", "another key", ""))

		assert.Equal(t, keys[:2], keys[3:5])
		distinct := map[string]bool{}
		for _, key := range keys {
			distinct[key] = true
		}
		assert.Len(t, distinct, 6)
	})
}

func TestARecordUnderAFormerKeyIsStillFound(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	before, now := byInvoice, byInvoice
	before.Intent, now.Intent = &idempotency.Intent{}, &idempotency.Intent{Ignore: []string{"payload.click"}}
	b := &backend{}
	click := func(route idempotency.Route, payload string) answer {
		return serve(g.Middleware(route)(b), post("/button", "", "payload="+payload, "Content-Type", "application/x-www-form-urlencoded"))
	}
	replays(t, click(before, `{"id":1,"click":1}`), click(now, `{"id":1,"click":1}`))
	replays(t, click(now, `{"id":2,"click":1}`), click(now, `{"id":2,"click":2}`))
	assert.Equal(t, 2, b.count())
}

func TestARefusalHasATypeAndAMessageAtItsTop(t *testing.T) {
	h, _ := guardedBackend(t, idempotency.Route{Required: true}, nil)
	var p struct{ Type, Message, Detail string }
	require.NoError(t, json.Unmarshal([]byte(serve(h, post("/pay", "", "")).body), &p))
	assert.Equal(t, "urn:idempotency:key_missing", p.Type)
	assert.Contains(t, p.Message, "needs the header Idempotency-Key")
}
