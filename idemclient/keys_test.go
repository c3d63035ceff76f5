package idemclient_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemclient"
)

func TestAKeyFromAnIntentSurvivesARestart(t *testing.T) {
	s := newShop(t, 201)
	server := s.server(t, pass)
	server.Start()
	intent := idempotency.Intent{Name: "pay_invoice", Fields: []string{"invoice"}}
	for _, tc := range []struct {
		body string
		want error
		runs int32
	}{
		{`{"invoice":"A-7","note":"Hi"}`, nil, 1},
		{`{"note":"Hi","invoice":"A-7"}`, nil, 1},
		{`{"invoice":"A-7","note":"Hello"}`, idemclient.ErrMayHaveHappened, 1},
		{`{"note":"Hi"}`, idempotency.ErrIntentInvalid, 1},
		{`{"invoice":"A-8","note":"Hi"}`, nil, 2},
	} {
		client := &http.Client{Transport: &idemclient.Transport{
			Base: server.Client().Transport,
			DeriveKey: func(_ *http.Request, body []byte) (string, error) {
				return idempotency.IntentKey(intent, body)
			},
		}}
		assert.ErrorIs(t, idemclient.Check(client.Post(server.URL, "application/json", strings.NewReader(tc.body))), tc.want, tc.body)
		assert.Equal(t, tc.runs, s.runs.Load(), tc.body)
	}
}

func TestAHandlerThatRunsAgainRepeatsNothingDownstream(t *testing.T) {
	bank := newShop(t, 201)
	server := bank.server(t, pass)
	server.Start()
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	require.NoError(t, err)
	front := new(shop)
	front.guarded = guard.Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		key, _ := idempotency.DownstreamKey(r.Context(), "charge")
		charge := newPost(idemclient.WithKey(r.Context(), key), server.URL, nil)
		assert.NoError(t, idemclient.Check(clientOf(server, 1).Do(charge)))
		if front.runs.Add(1) == 1 {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	frontServer := front.server(t, pass)
	frontServer.Start()

	require.NoError(t, idemclient.Check(clientOf(frontServer, 2).Post(frontServer.URL, "", nil)))
	assert.EqualValues(t, 2, front.runs.Load())
	assert.EqualValues(t, 1, bank.runs.Load())
}
