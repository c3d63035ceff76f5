package main

import (
	"database/sql"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemclient"
	"github.com/idempotency/idempotency/idemtest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

// fakeProviders answers for both, as the comment on shop describes them.
type fakeProviders struct {
	world *idemtest.World
	done  sync.Map // by the payment's key, or "mail"
}

func (p *fakeProviders) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	name, key := "mail", "mail"
	if r.URL.Host == "payments" {
		name, key = "charge", r.Header.Get("Idempotency-Key")
	}
	switch _, done := p.done.Load(key); {
	case r.Method == http.MethodGet && p.world.LookUp(r.Context(), name) != nil:
		return // the transport answers for a fault
	case r.Method == http.MethodGet && !done:
		w.WriteHeader(http.StatusNotFound)
	case r.Method == http.MethodGet, name == "charge" && done:
	case p.world.Effect(r.Context(), name, func() { p.done.Store(key, true) }) != nil:
		return
	}
	io.WriteString(w, `{"id":"1"}`)
}

func TestNoFaultRepeatsOrStrandsAnOrder(t *testing.T) {
	url := testenv.StartPostgres(t).URL
	defer func(was http.RoundTripper) { client.Transport = was }(client.Transport)

	report := idemtest.Explore(t, func(w *idemtest.World) idemtest.Service {
		db, err := sql.Open("pgx", url)
		require.NoError(t, err)
		_, err = db.Exec(`DROP SCHEMA public CASCADE; CREATE SCHEMA public;` + schema)
		require.NoError(t, err)
		store, err := sqlstore.NewPostgres(w.Context(), db, sqlstore.Config{})
		require.NoError(t, err)
		w.Cleanup(func() {
			var orders int
			assert.NoError(t, db.QueryRow(`SELECT count(*) FROM orders`).Scan(&orders))
			assert.Equal(t, 1, orders)
			db.Close()
		})
		client.Transport = &idemclient.Transport{MaxAttempts: 1, Base: w.Transport(&fakeProviders{world: w})}
		s := shop{payments: "http://payments", mail: "http://mail"}
		return idemtest.Service{
			Store: store,
			Start: func(g *idempotency.Guard) http.Handler {
				return g.Middleware(idempotency.Route{Required: true, Resume: resumeFor})(http.HandlerFunc(s.checkout))
			},
			Request: func() *http.Request {
				r := httptest.NewRequest("POST", "/checkout", strings.NewReader(`{"item":"book","card":"4242","email":"a@example.com"}`))
				r.Header.Set("Idempotency-Key", "cart-1")
				return r
			},
		}
	})
	t.Log("\n", report)
	assert.Zero(t, report.Duplicates+report.FalseSuccesses+report.FalseRefusals+report.Stuck)
}
