package idempotency_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"math/big"
	"net"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemclient"
)

type payment struct {
	Invoice string `json:"invoice"`
	Amount  int64  `json:"amount"`
	Note    string `json:"note"`
}

type receipt struct{ Number int64 }

type payTask = idempotency.Task[payment, receipt]

// A bank counts its payments, and fails each with err.
type bank struct {
	paid int64
	err  error
}

func (b *bank) pay(context.Context, payment) (receipt, error) {
	b.paid++
	return receipt{1<<53 + b.paid}, b.err
}

func ExampleDo() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	if err != nil {
		log.Fatal(err)
	}
	type Email struct{ To, Order, Text string }
	send := func(_ context.Context, e Email) (string, error) {
		fmt.Println("sending:", e.Text)
		return "msg-1", nil
	}

	for _, text := range []string{"Your order has shipped.", "It is on its way!"} {
		id, out, err := idempotency.Do(context.Background(), guard, idempotency.Task[Email, string]{
			Name:   "send_email",
			Scope:  "tenant-1",
			Intent: &idempotency.Intent{Fields: []string{"To", "Order"}, Ignore: []string{"Text"}},
			Params: Email{To: "customer@example.com", Order: "A-7", Text: text},
		}, send)
		fmt.Println(id, out.Verdict, err)
	}
	// Output:
	// sending: Your order has shipped.
	// msg-1 ran <nil>
	// msg-1 replayed <nil>
}

func TestDoRunsOncePerKeyAndScope(t *testing.T) {
	var journal notebook
	g, b := newGuard(t, memory(), idempotency.Config{Journal: &journal}), &bank{}
	task := payTask{Name: "pay", Scope: "alice", Key: "k", Labels: []string{"invoice"}, Params: payment{Invoice: "A-7", Amount: 500}}
	for range 2 {
		got, _, err := idempotency.Do(t.Context(), g, task, b.pay)
		require.NoError(t, err)
		assert.Equal(t, receipt{1<<53 + 1}, got)
	}
	assert.Equal(t, map[string]string{"invoice": "A-7"}, journal.all()[0].Fields)

	for name, tc := range map[string]struct {
		change func(*payTask)
		want   error
	}{
		"other parameters":     {func(t *payTask) { t.Params.Amount++ }, idempotency.ErrRequestMismatch},
		"another name":         {func(t *payTask) { t.Name = "refund" }, idempotency.ErrRequestMismatch},
		"no key":               {func(t *payTask) { t.Key = "" }, idempotency.ErrKeyMissing},
		"intent without scope": {func(t *payTask) { t.Scope, t.Intent = "", &idempotency.Intent{} }, idempotency.ErrScopeMissing},
		"empty field":          {func(t *payTask) { t.Intent = &idempotency.Intent{Fields: []string{"note"}} }, idempotency.ErrIntentInvalid},
	} {
		changed := task
		tc.change(&changed)
		_, _, err := idempotency.Do(t.Context(), g, changed, b.pay)
		assert.ErrorIs(t, err, tc.want, name)
	}
	assert.Len(t, journal.all(), 3+5)

	task.Scope = "bob"
	_, _, err := idempotency.Do(t.Context(), g, task, b.pay)
	require.NoError(t, err)
	assert.EqualValues(t, 2, b.paid)
}

func TestDoReplaysAnError(t *testing.T) {
	declined, expired := errors.New("declined"), errors.New("expired")
	g, b := newGuard(t, memory(), idempotency.Config{}), &bank{err: fmt.Errorf("card 1: %w", declined)}
	task := payTask{Name: "pay", Key: "k", Errors: []error{expired, declined}}
	_, _, err := idempotency.Do(t.Context(), g, task, b.pay)
	assert.Same(t, b.err, err)

	_, _, err = idempotency.Do(t.Context(), g, task, b.pay)
	assert.EqualError(t, err, "card 1: declined")
	assert.ErrorAs(t, err, new(*idempotency.ReplayedError))
	assert.ErrorIs(t, err, declined)
	assert.NotErrorIs(t, err, expired)
	assert.EqualValues(t, 1, b.paid)
}

func TestDoRunsAgainAfterNoEffectWasDeclared(t *testing.T) {
	g, b := newGuard(t, memory(), idempotency.Config{}), &bank{err: context.DeadlineExceeded}
	for range 2 {
		_, _, err := idempotency.Do(t.Context(), g, payTask{Name: "pay", Key: "k"}, func(ctx context.Context, p payment) (receipt, error) {
			idempotency.Declare(ctx, idempotency.EffectNone)
			return b.pay(ctx, p)
		})
		assert.Equal(t, b.err, err)
	}
	assert.EqualValues(t, 2, b.paid)
}

func TestDoTakesATimeoutForUnknownUntilItIsSettled(t *testing.T) {
	for _, cause := range []error{context.Canceled, context.DeadlineExceeded, os.ErrDeadlineExceeded,
		syscall.ETIMEDOUT, idemclient.ErrMayHaveHappened, &net.OpError{Op: "read", Err: syscall.ECONNRESET}, &url.Error{Op: "Post", Err: io.EOF},
	} {
		for name, settle := range map[string]func(*testing.T, *idempotency.Guard, *payTask){
			"by Reconcile": func(_ *testing.T, _ *idempotency.Guard, task *payTask) {
				task.Reconcile = func(_ context.Context, p payment) (receipt, error) { return receipt{p.Amount}, nil }
			},
			"by an operator": func(t *testing.T, g *idempotency.Guard, _ *payTask) {
				assert.ErrorContains(t, g.ResolveHappened(t.Context(), payID, holder(t, g), &idempotency.Response{Body: []byte("paid")}, "seen"), "JSON")
				assert.NoError(t, g.ResolveHappened(t.Context(), payID, holder(t, g), &idempotency.Response{Body: []byte(`{"Number":7}`)}, "seen"))
			},
		} {
			t.Run(fmt.Sprint(cause, ", ", name), func(t *testing.T) {
				g, b := newGuard(t, memory(), idempotency.Config{}), &bank{err: fmt.Errorf("bank: %w", cause)}
				task := payTask{Name: "pay", Key: "k", Params: payment{Amount: 7}}
				_, _, err := idempotency.Do(t.Context(), g, task, b.pay)
				assert.ErrorIs(t, err, cause)
				assert.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)
				_, _, err = idempotency.Do(t.Context(), g, task, b.pay)
				assert.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)

				settle(t, g, &task)
				got, _, err := idempotency.Do(t.Context(), g, task, b.pay)
				require.NoError(t, err)
				assert.Equal(t, receipt{7}, got)
				assert.EqualValues(t, 1, b.paid)
			})
		}
	}
}

func TestDoNeverRunsAgainForAResultThatItCannotGiveBack(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	long := func(context.Context, int) (string, error) { return strings.Repeat("x", 20), nil }
	task := idempotency.Task[int, string]{Name: "a", Key: "long", MaxResultBytes: 10}
	got, _, err := idempotency.Do(t.Context(), g, task, long)
	require.NoError(t, err)
	assert.Len(t, got, 20)
	_, _, err = idempotency.Do(t.Context(), g, task, nil)
	assert.ErrorIs(t, err, idempotency.ErrResponseNotKept)

	_, _, err = idempotency.Do(t.Context(), g, idempotency.Task[int, string]{Name: "a", Key: "retyped"}, long)
	require.NoError(t, err)
	_, _, err = idempotency.Do(t.Context(), g, idempotency.Task[int, int]{Name: "a", Key: "retyped"}, nil)
	assert.ErrorIs(t, err, idempotency.ErrRecordUnreadable)
}

func TestDoRefusesTypesThatJSONWouldLose(t *testing.T) {
	type transfer struct {
		To     string
		amount int
	}
	g := newGuard(t, memory(), idempotency.Config{})
	_, _, err := idempotency.Do(t.Context(), g, idempotency.Task[*transfer, time.Time]{Name: "a", Key: "k", Params: &transfer{"x", 7}}, nil)
	assert.ErrorContains(t, err, "transfer.amount is not exported")
	_, _, err = idempotency.Do(t.Context(), g, idempotency.Task[time.Time, []transfer]{Name: "a", Key: "k"}, nil)
	assert.ErrorContains(t, err, "transfer[].amount is not exported")
}

func TestDoNeverReplaysAResultThatJSONHasChanged(t *testing.T) {
	var log logBook
	g := newGuard(t, memory(), idempotency.Config{Logger: log.logger()})
	for key, result := range map[string]any{"unexported": struct{ amount int }{7}, "not text": "M\xfcller", "rounded": int64(1<<60 + 1)} {
		task := idempotency.Task[int, any]{Name: "a", Key: key}
		got, _, err := idempotency.Do(t.Context(), g, task, func(context.Context, int) (any, error) { return result, nil })
		require.NoError(t, err)
		assert.Equal(t, result, got)
		_, _, err = idempotency.Do(t.Context(), g, task, nil)
		assert.ErrorIs(t, err, idempotency.ErrResponseNotKept, key)
	}
	assert.Contains(t, log.String(), "amount is not exported")
}

func TestDoTakesTheReplacementCharacterForText(t *testing.T) {
	g := newGuard(t, memory(), idempotency.Config{})
	for _, intent := range []*idempotency.Intent{nil, {Fields: []string{"memo"}}} {
		for i, params := range []string{`{"memo":"\ufffd"}`, "{\"memo\":\"\ufffd\"}"} {
			task := idempotency.Task[json.RawMessage, int]{Name: "a", Scope: "s", Key: strconv.Itoa(i), Intent: intent, Params: []byte(params)}
			_, _, err := idempotency.Do(t.Context(), g, task, func(context.Context, json.RawMessage) (int, error) { return 1, nil })
			assert.NoError(t, err, params)
		}
	}
}

func TestDoInsideAHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var f *fleet
		b := &bank{}
		f = defaultFleet(t, func(_ http.ResponseWriter, r *http.Request) {
			time.Sleep(time.Second) // Shutdown begins meanwhile
			for range 2 {
				_, _, err := idempotency.Do(r.Context(), f.ga, payTask{Name: "pay", Key: "k"}, b.pay)
				assert.NoError(t, err)
			}
		})
		serveLater(f.a, pay())
		synctest.Wait()
		require.NoError(t, f.ga.Shutdown(t.Context()))
		assert.EqualValues(t, 1, b.paid, "the request's own key must neither block the call nor leave it unguarded")
	})
}

func TestDoTellsApartValuesThatJSONCouldMerge(t *testing.T) {
	type transfer struct {
		Wei  big.Int
		Memo string
	}
	g := newGuard(t, memory(), idempotency.Config{})
	do := func(wei int64, memo string) (big.Int, error) {
		task := idempotency.Task[transfer, big.Int]{Name: "send", Key: "k", Params: transfer{*big.NewInt(wei), memo}}
		sent, _, err := idempotency.Do(t.Context(), g, task, func(_ context.Context, p transfer) (big.Int, error) { return p.Wei, nil })
		return sent, err
	}
	const memo = `\ufffd` + "\ufffd"
	for range 2 {
		sent, err := do(500, memo)
		require.NoError(t, err)
		assert.EqualValues(t, 500, sent.Int64())
	}
	_, err := do(600, memo)
	assert.ErrorIs(t, err, idempotency.ErrRequestMismatch)
	_, err = do(500, "M\xfcller")
	assert.ErrorContains(t, err, "not UTF-8")
}

func TestDoFindsTheRecordThatItLeftInsideARequest(t *testing.T) {
	g, b := newGuard(t, memory(), idempotency.Config{}), &bank{}
	task := payTask{Name: "pay", Key: "k"}
	serve(g.Middleware(idempotency.Route{})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _, err := idempotency.Do(r.Context(), g, task, b.pay)
		assert.NoError(t, err)
		idempotency.Declare(r.Context(), idempotency.EffectNone)
	})), pay())

	_, out, err := idempotency.Do(t.Context(), g, task, b.pay)
	require.NoError(t, err)
	assert.Equal(t, idempotency.VerdictReplayed, out.Verdict)
	assert.EqualValues(t, 1, b.paid)
	assert.Empty(t, listed(t, g))
}

func TestPanicOfAReconcileHookIsJournaled(t *testing.T) {
	var journal notebook
	g := newGuard(t, memory(), idempotency.Config{Journal: &journal})
	task := payTask{Name: "pay", Key: "k", ReadBeforeWrite: true, Reconcile: func(context.Context, payment) (receipt, error) { panic("hook") }}
	assert.Panics(t, func() { idempotency.Do(t.Context(), g, task, nil) })
	assert.Equal(t, "reconcile_failed", journal.verdicts())
}
