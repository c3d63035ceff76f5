package guides_test

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

func newGuard(ctx context.Context, db *sql.DB) (*idempotency.Guard, error) {
	store, err := sqlstore.NewPostgres(ctx, db, sqlstore.Config{})
	if err != nil {
		return nil, err
	}
	return idempotency.New(store, idempotency.Config{Journal: store.Journal(), Timeout: 30 * time.Second})
}

type Order struct {
	Invoice string
	Amount  int
}

var (
	ErrDeclined     = errors.New("declined")
	ErrNoSuchCharge = errors.New("no such charge")
)

type Bank interface {
	Charge(ctx context.Context, reference string, order Order) (receipt []byte, err error)
	Find(ctx context.Context, reference string) (receipt []byte, err error)
}

type service struct{ bank Bank }

func (s service) routes(guard *idempotency.Guard) http.Handler {
	mux := http.NewServeMux()
	once := guard.Middleware(idempotency.Route{
		Required:  true,
		Scope:     accountOf,
		Labels:    []string{"invoice"},
		Reconcile: func(r *http.Request) (*idempotency.Response, error) { return s.findCharge(r.Context()) },
	})
	mux.Handle("POST /charges", authenticate(once(http.HandlerFunc(s.charge))))
	return mux
}

func (s service) charge(w http.ResponseWriter, r *http.Request) {
	ctx := r.Context()
	var order Order
	if err := json.NewDecoder(r.Body).Decode(&order); err != nil {
		idempotency.Declare(ctx, idempotency.EffectNone) // a corrected request may use the key
		http.Error(w, "the body is not an order", http.StatusBadRequest)
		return
	}
	reference, _ := idempotency.DownstreamKey(ctx, "charge")
	receipt, err := s.bank.Charge(ctx, reference, order)
	switch {
	case errors.Is(err, ErrDeclined):
		http.Error(w, "the card was declined", http.StatusPaymentRequired)
	case err != nil:
		idempotency.Declare(ctx, idempotency.EffectUnknown) // the bank may have charged it
		http.Error(w, "the bank did not answer", http.StatusGatewayTimeout)
	default:
		w.Write(receipt)
	}
}

func (s service) findCharge(ctx context.Context) (*idempotency.Response, error) {
	reference, _ := idempotency.DownstreamKey(ctx, "charge")
	receipt, err := s.bank.Find(ctx, reference)
	if errors.Is(err, ErrNoSuchCharge) {
		return nil, idempotency.ErrDidNotHappen
	}
	return &idempotency.Response{Body: receipt}, err
}

func (s service) watch(ctx context.Context, guard *idempotency.Guard, tellSomeone func(context.Context, idempotency.Unsettled) error) {
	go guard.Watch(ctx, idempotency.WatchConfig{
		Reconcile: map[string]func(context.Context, idempotency.Unsettled) (*idempotency.Response, error){
			"POST /charges": func(ctx context.Context, _ idempotency.Unsettled) (*idempotency.Response, error) {
				return s.findCharge(ctx)
			},
		},
		Notify: tellSomeone,
	})
}

func accountOf(r *http.Request) string {
	account, _, _ := r.BasicAuth()
	return account
}

func authenticate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "test" {
			http.Error(w, "sign in", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// A fakeBank charges for every call, also under a reference that it has seen.
type fakeBank struct {
	effect   func(ctx context.Context, name string, land func()) error
	lookUp   func(ctx context.Context, name string) error
	receipts sync.Map
}

func (b *fakeBank) Charge(ctx context.Context, reference string, _ Order) ([]byte, error) {
	receipt := []byte(`{"charge":"` + reference + `"}`)
	return receipt, b.effect(ctx, "charge", func() { b.receipts.Store(reference, receipt) })
}

func (b *fakeBank) Find(ctx context.Context, reference string) ([]byte, error) {
	if err := b.lookUp(ctx, "find"); err != nil {
		return nil, err
	}
	if receipt, ok := b.receipts.Load(reference); ok {
		return receipt.([]byte), nil
	}
	return nil, ErrNoSuchCharge
}

// bankThat returns a bank whose charges land, are counted, and end with err.
func bankThat(count *int, err error) *fakeBank {
	return &fakeBank{
		effect: func(_ context.Context, _ string, land func()) error {
			*count++
			land()
			return err
		},
		lookUp: func(context.Context, string) error { return nil },
	}
}

func guardOn(t *testing.T, store idempotency.Store) *idempotency.Guard {
	guard, err := idempotency.New(store, idempotency.Config{Timeout: 30 * time.Second})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, guard.Shutdown(context.Background())) })
	return guard
}

func pay(h http.Handler) *httptest.ResponseRecorder {
	return post(h, `{"invoice":"A-7","amount":500}`)
}

func request(account, body string) *http.Request {
	r := httptest.NewRequest("POST", "/charges", strings.NewReader(body))
	r.SetBasicAuth(account, "test")
	r.Header.Set("Idempotency-Key", "order-42")
	return r
}

func post(h http.Handler, body string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, request("acme", body))
	return w
}

func TestChargesOnce(t *testing.T) {
	const order = `{"invoice":"A-7","amount":500}`
	idemtest.Check(t, func(w *idemtest.World) idemtest.Service {
		bank := &fakeBank{effect: w.Effect, lookUp: w.LookUp} // it outlives a crash
		return idemtest.Service{
			Start:        service{bank}.routes, // called again at each restart
			Request:      func() *http.Request { return request("acme", order) },
			OtherRequest: func() *http.Request { return request("globex", order) },
		}
	})
}

func TestTheWatcherFindsAChargeThatNobodyRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		guard, bank := guardOn(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{})), bankThat(new(int), errors.New("no answer"))
		pay(service{bank}.routes(guard))

		told := make(chan idempotency.Effect, 1)
		service{bank}.watch(t.Context(), guard, func(_ context.Context, u idempotency.Unsettled) error {
			told <- u.Finding
			return nil
		})
		time.Sleep(2 * time.Minute)
		require.Len(t, told, 1)
		assert.Equal(t, idempotency.EffectDone, <-told)
	})
}

func TestARetryGetsTheFirstChargeFromPostgres(t *testing.T) {
	db, err := sql.Open("pgx", testenv.StartPostgres(t).URL)
	require.NoError(t, err)
	defer db.Close()
	guard, err := newGuard(t.Context(), db)
	require.NoError(t, err)
	var charges int
	h := service{bankThat(&charges, nil)}.routes(guard)

	assert.Equal(t, http.StatusBadRequest, post(h, `{"invoice":`).Code)
	assert.Contains(t, pay(h).Body.String(), `"charge"`)
	assert.Equal(t, "true", pay(h).Header().Get("Idempotent-Replayed"))
	assert.Equal(t, http.StatusUnprocessableEntity, post(h, `{"invoice":"A-7","amount":900}`).Code)
	assert.Equal(t, 1, charges)
	assert.NoError(t, guard.Shutdown(t.Context()))
}

func mountInFiveLines(mux *http.ServeMux, createCharge http.Handler) error {
	accountID := func(r *http.Request) string { return cmp.Or(r.Header.Get("Account"), "acme") }
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	if err != nil {
		return err
	}
	mux.Handle("POST /charges", guard.Middleware(idempotency.Route{Required: true, Scope: accountID})(createCharge))
	return nil
}

func TestTheREADMEsFiveLines(t *testing.T) {
	var charges int
	mux, bank := http.NewServeMux(), bankThat(&charges, nil)
	require.NoError(t, mountInFiveLines(mux, http.HandlerFunc(service{bank}.charge)))
	assert.Equal(t, pay(mux).Body.String(), pay(mux).Body.String())
	assert.Equal(t, 1, charges)
}
