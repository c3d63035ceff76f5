package idempotency_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func invoiceRoute() idempotency.Route {
	return idempotency.Route{
		Scope:  idempotency.SingleCaller,
		Intent: &idempotency.Intent{Fields: []string{"invoice"}, Ignore: []string{"note"}},
	}
}

// An entryLog is a journal that only collects.
type entryLog struct {
	idempotency.Journal
	mu      sync.Mutex
	entries []idempotency.Entry
}

func (l *entryLog) Append(_ context.Context, e idempotency.Entry) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.entries = append(l.entries, e)
	return nil
}

func loggedRoute(t *testing.T, route idempotency.Route) (http.Handler, func() idempotency.Entry) {
	log := &entryLog{}
	h := newGuard(t, memory(), idempotency.Config{Journal: log}).Middleware(route)(&backend{})
	return h, func() idempotency.Entry {
		log.mu.Lock()
		defer log.mu.Unlock()
		return log.entries[len(log.entries)-1]
	}
}

func TestIntentPaysAnInvoiceOnce(t *testing.T) {
	h, b := guardedBackend(t, invoiceRoute(), nil)
	s := newSite(t, h)
	first := s.send(post("/pay", "k1", `{"invoice":"A-7","amount":500,"note":"Thanks!"}`))
	require.Equal(t, http.StatusCreated, first.status)
	for _, key := range []string{"k1", "k2", "", `"badly quoted`} {
		replays(t, first, s.send(post("/pay", key, `{"note":"Thank you.","amount":5e2,"invoice":"A-7"}`)))
	}
	replays(t, first, s.send(post("/pay", "", `{"invoice":"A-7","amount":500}`)))
	p := refused(t, s.send(post("/pay", "k3", `{"invoice":"A-7","amount":600}`)), 422, "request_mismatch")
	assert.Contains(t, p.Detail, "This action was requested before")
	assert.Equal(t, 1, b.count())

	assert.Equal(t, "run 2", s.send(post("/pay", "k1", `{"invoice":"A-8","amount":500}`)).body)
	assert.Equal(t, "run 3", s.send(post("/pay", "", `{"invoice":42}`)).body)
	refused(t, s.send(post("/pay", "", `{"invoice":"42"}`)), 422, "request_mismatch")
	refused(t, s.send(post("/pay", "", `invoice=42`, "Content-Type", "application/x-www-form-urlencoded")), 422, "request_mismatch")
	assert.Equal(t, 3, b.count())
}

func TestIntentRunsConcurrentRewordingsOnce(t *testing.T) {
	h, b := guardedBackend(t, invoiceRoute(), nil)
	var answers []<-chan answer
	for i := range 50 {
		answers = append(answers, serveLater(h, post("/pay", fmt.Sprint(i), fmt.Sprintf(`{"invoice":"A-7","note":%d}`, i))))
	}
	for _, a := range answers {
		assert.Contains(t, []int{http.StatusCreated, http.StatusConflict}, (<-a).status)
	}
	assert.Equal(t, 1, b.count())
}

func TestIntentRefusesWhatItCannotIdentify(t *testing.T) {
	route := invoiceRoute()
	route.MaxRequestBytes = 200
	h, b := guardedBackend(t, route, nil)
	for _, body := range []string{``, `{}`, `{"invoice":null}`, `{"invoice":""}`, `{"invoice":1,"Invoice":2}`, `{"invoice":1} x`} {
		p := refused(t, serve(h, post("/pay", "k", body)), 400, "intent_invalid")
		assert.Contains(t, p.Detail, `"invoice"`, body)
	}

	var bomb bytes.Buffer
	z := gzip.NewWriter(&bomb)
	fmt.Fprintf(z, `{"invoice":1,"note":"%2000s"}`, "")
	require.NoError(t, z.Close())
	require.Less(t, bomb.Len(), 200)
	refused(t, serve(h, post("/pay", "", bomb.String(), "Content-Encoding", "gzip")), 413, "request_too_large")

	consumed := post("/pay?invoice=1", "", `{"amount":1}`)
	io.Copy(io.Discard, consumed.Body)
	refused(t, serve(h, consumed), 400, "body_unreadable")
	assert.Zero(t, b.count())
}

func TestIntentFreesTheKeyOfARejectedRequest(t *testing.T) {
	for _, tt := range []struct {
		status int
		effect idempotency.Effect
		freed  bool
	}{
		{400, 0, true}, {402, 0, true}, {422, 0, true}, {429, 0, true},
		{200, 0, false}, {408, 0, false}, {409, 0, false}, {500, 0, false},
		{400, idempotency.EffectDone, false},
	} {
		t.Run(fmt.Sprint(tt.status, " ", tt.effect), func(t *testing.T) {
			route := invoiceRoute()
			route.Effect = func(*idempotency.Response) idempotency.Effect { return tt.effect }
			h, b := guardedBackend(t, route, func(w http.ResponseWriter, r *http.Request) {
				if body, _ := io.ReadAll(r.Body); bytes.Contains(body, []byte("bad")) {
					w.WriteHeader(tt.status)
				}
			})
			assert.Equal(t, tt.status, serve(h, post("/pay", "", `{"invoice":"A-7","account":"bad"}`)).status)
			corrected := serve(h, post("/pay", "", `{"invoice":"A-7","account":"good"}`))
			if tt.freed {
				assert.Equal(t, http.StatusOK, corrected.status)
				assert.Equal(t, 2, b.count())
			} else {
				refused(t, corrected, 422, "request_mismatch")
			}
		})
	}
}

func TestIntentKeepsCallersAndEndpointsApart(t *testing.T) {
	route := invoiceRoute()
	route.Scope = func(r *http.Request) string { return r.Header.Get("Tenant") }
	send := func(h http.Handler, path, tenant string) answer {
		return serve(h, post(path, "", `{"invoice":"A-7"}`, "Tenant", tenant))
	}
	h, _ := guardedBackend(t, route, nil)
	assert.Equal(t, "run 1", send(h, "/pay", "a").body)
	assert.Equal(t, "run 2", send(h, "/pay", "b").body)
	assert.Equal(t, "run 3", send(h, "/refund", "a").body)
	refused(t, send(h, "/pay", ""), 500, "scope_missing")

	route.Intent.Name = "pay"
	h, _ = guardedBackend(t, route, nil)
	assert.Equal(t, "run 1", send(h, "/v1/pay", "a").body)
	refused(t, send(h, "/v2/pay", "a"), 422, "request_mismatch")
}

func TestIntentReadsPathValuesAndParsedForms(t *testing.T) {
	h, b := guardedBackend(t, invoiceRoute(), func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.PathValue("invoice"), " ", r.FormValue("note"))
	})
	mux := http.NewServeMux()
	mux.HandleFunc("POST /invoices/{invoice}/pay", func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, r.ParseForm())
		h.ServeHTTP(w, r)
	})
	s := newSite(t, mux)
	send := func(form string) answer {
		return s.send(post("/invoices/A-7/pay", "", form, "Content-Type", "application/x-www-form-urlencoded"))
	}
	first := send("amount=5&note=hi")
	assert.Equal(t, "A-7 hi", first.body)
	replays(t, first, send("note=hello&amount=5"))
	refused(t, send("amount=6"), 422, "request_mismatch")
	assert.Contains(t, refused(t, send("amount=5&invoice=A-8"), 400, "intent_invalid").Detail, "in the path and another in the form")
	assert.Equal(t, 1, b.count())
}

func TestIntentIsJournalled(t *testing.T) {
	route := invoiceRoute()
	route.Intent.Name, route.Intent.Headers = "pay", []string{"x-task", "Authorization"}
	route.Labels = []string{"amount", "absent", "X-Task"}
	h, last := loggedRoute(t, route)

	serve(h, post("/pay", "", `{"invoice":"A-7","amount":500,"note":"n"}`, "X-Task", "t1", "Authorization", "Bearer s"))
	assert.Equal(t, "pay", last().Operation)
	assert.Equal(t, map[string]string{"invoice": "A-7", "amount": "500", "X-Task": "t1"}, last().Fields)

	serve(h, post("/pay", "", `{"invoice":"A-8"}`, "Authorization", "Bearer s"))
	assert.EqualValues(t, "intent_invalid", last().Verdict)
	assert.Equal(t, map[string]string{"invoice": "A-8"}, last().Fields)
}

func TestLabelsNeedNoIntentAndRefuseNothing(t *testing.T) {
	h, last := loggedRoute(t, idempotency.Route{Labels: []string{"invoice.number", "shop"}})
	for body, want := range map[string]map[string]string{
		`{"invoice":{"number":7}}`:            {"invoice.number": "7", "shop": "s"},
		`{"invoice":{"number":7,"number":8}}`: {"shop": "s"},
		`{"invoice":`:                         {"shop": "s"},
	} {
		assert.Equal(t, http.StatusCreated, serve(h, post("/pay?shop=s", fmt.Sprintf("%x", body), body)).status)
		assert.Equal(t, want, last().Fields)
		assert.Equal(t, "POST /pay", last().Operation)
	}
}

func TestIntentKeyFindsTheMiddlewaresRecord(t *testing.T) {
	for _, fields := range [][]string{{"invoice", "to.id"}, nil} {
		in := idempotency.Intent{Name: "pay", Fields: fields, Ignore: []string{"note"}}
		key, err := idempotency.IntentKey(in, json.RawMessage(`{"to":{"id":1.0},"invoice":"A-7"}`))
		require.NoError(t, err)

		h, last := loggedRoute(t, idempotency.Route{Intent: &in, Scope: func(*http.Request) string { return "acme" }})
		serve(h, post("/pay", "", `{"invoice":"A-7","note":"n","to":{"id":1}}`))
		assert.Equal(t, idempotency.RecordID("acme", key), last().ID)

		h, last = loggedRoute(t, idempotency.Route{})
		serve(h, post("/pay", key, `{}`))
		assert.Equal(t, idempotency.RecordID("", key), last().ID, "the key is a bare header value")
	}
}

func TestIntentKeyNamesWhatIsWrong(t *testing.T) {
	for want, in := range map[string]idempotency.Intent{
		"Intent.Name is empty":         {Fields: []string{"a"}},
		`Intent.Fields has "a."`:       {Name: "n", Fields: []string{"a."}},
		"Intent.Headers needs an HTTP": {Name: "n", Headers: []string{"X-Task"}},
		`the field "b" is missing`:     {Name: "n", Fields: []string{"b"}},
	} {
		_, err := idempotency.IntentKey(in, json.RawMessage(`{"a":1}`))
		assert.ErrorContains(t, err, want)
	}
	_, err := idempotency.IntentKey(idempotency.Intent{Name: "n"}, json.RawMessage(`{`))
	assert.ErrorIs(t, err, idempotency.ErrIntentInvalid)
}

func TestRouteReportsEveryMistakeInItsIntent(t *testing.T) {
	err := idempotency.Route{
		Fingerprint: idempotency.RawFingerprint,
		Labels:      []string{"", "l", "l"},
		Intent: &idempotency.Intent{
			Name:    strings.Repeat("n", 256),
			Fields:  []string{"a..b", "id", "ID", "both", "outer", "x.inner", " spaced"},
			Ignore:  []string{"both", "outer.note", "X"},
			Headers: []string{"X Task"},
		},
	}.Validate()
	for _, want := range []string{
		"Route.Intent needs Scope", "Route.Fingerprint cannot go with Intent", `Route.Labels has ""`, `Route.Labels has "l" twice`,
		"Intent.Name is", `Intent.Fields has "a..b"`, `Intent.Fields has "ID" twice`, `Intent.Fields has " spaced"`, `Intent.Headers has "X Task"`,
		`"both" and Ignore has "both"`, `"outer" and Ignore has "outer.note"`, `"x.inner" and Ignore has "X"`,
	} {
		assert.ErrorContains(t, err, want)
	}
	assert.ErrorContains(t, idempotency.Route{Labels: make([]string, 101)}.Validate(), "at most 100")

	siblings := &idempotency.Intent{Fields: []string{"a.id", "note_id"}, Ignore: []string{"a.note", "note"}}
	assert.NoError(t, idempotency.Route{Scope: idempotency.SingleCaller, Intent: siblings, Labels: []string{"note", "a.id"}}.Validate())
}

func TestRouteKeepsItsOwnCopyOfTheIntent(t *testing.T) {
	route := invoiceRoute()
	route.Labels = []string{"amount"}
	h, last := loggedRoute(t, route)
	first := serve(h, post("/pay", "", `{"invoice":1,"amount":5,"note":1}`))
	route.Intent.Name, route.Intent.Fields[0], route.Intent.Ignore[0], route.Labels[0] = "x", "x", "x", "x"
	replays(t, first, serve(h, post("/pay", "", `{"invoice":1,"amount":5,"note":2}`)))
	assert.Equal(t, "5", last().Fields["amount"])
}

func ExampleIntentKey() {
	pay := idempotency.Intent{Name: "pay_invoice", Fields: []string{"invoice"}}
	first, _ := idempotency.IntentKey(pay, json.RawMessage(`{"invoice":42,"note":"Thanks!"}`))
	retry, _ := idempotency.IntentKey(pay, json.RawMessage(`{"invoice":"42","note":"Thank you."}`))
	fmt.Println(first == retry)

	_, err := idempotency.IntentKey(pay, json.RawMessage(`{"note":"Thanks!"}`))
	fmt.Println(err)
	// Output:
	// true
	// idempotency: intent_invalid: Nothing ran, as it is not clear which action this is: the field "invoice" is missing.
}

func TestAnUnnamedIntentThatIgnoresAPartOfItsPathRunsNothing(t *testing.T) {
	for name, want := range map[string][]int{"": {500, 500, 0}, "pay": {200, 422, 1}} {
		var log strings.Builder
		g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
			idempotency.Config{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		require.NoError(t, err)
		runs, mux := 0, http.NewServeMux()
		once := g.Middleware(idempotency.Route{Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{Name: name, Ignore: []string{"run"}}})
		mux.Handle("POST /runs/{run}/pay", once(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { runs++ })))
		pay := func(run string) int {
			w := httptest.NewRecorder()
			mux.ServeHTTP(w, httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/runs/"+run+"/pay", strings.NewReader(`{}`)))
			return w.Code
		}
		first, second := pay("1"), pay("2")
		require.NoError(t, g.Shutdown(t.Context()))
		assert.Equal(t, want, []int{first, second, runs})
		assert.Equal(t, name == "", strings.Contains(log.String(), "Set Intent.Name"))
	}
}
