package console_test

import (
	"fmt"
	"html"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/console"
)

// An office is a service that pays invoices, with a console on its store.
type office struct {
	t       *testing.T
	guard   *idempotency.Guard
	console *console.Console
}

func openOffice(t *testing.T) *office {
	t.Helper()
	o, opts := &office{t: t}, backend.Options{Store: "sqlite:" + filepath.Join(t.TempDir(), "idem.db"), Logger: slog.New(slog.DiscardHandler)}
	b, err := backend.Open(t.Context(), opts)
	require.NoError(t, err)
	t.Cleanup(func() { b.Close() })
	o.guard, err = idempotency.New(b.Store, idempotency.Config{Journal: b.Journal, Keyring: b.Keyring, Logger: opts.Logger, StoreTimeout: time.Minute})
	require.NoError(t, err)
	o.console, err = console.New(t.Context(), console.Config{Backend: opts, UserHeader: "User"})
	require.NoError(t, err)
	t.Cleanup(o.console.Close)
	return o
}

const lost = 0

// pay sends a payment that ends with this status, or is lost.
func (o *office) pay(scope, path, key, invoice string, status int) {
	r := httptest.NewRequest(http.MethodPost, path, strings.NewReader(fmt.Sprintf(`{"invoice":%q,"amount":500}`, invoice)))
	r.Header.Set("Idempotency-Key", key)
	route := idempotency.Route{Labels: []string{"invoice", "amount"}, Scope: func(*http.Request) string { return scope }}
	o.guard.Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if status == lost {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
			return
		}
		w.WriteHeader(status)
	})).ServeHTTP(httptest.NewRecorder(), r)
}

// open posts the form if there is one, and returns the page.
func (o *office) open(status int, path string, form url.Values) string {
	o.t.Helper()
	r, w := httptest.NewRequest(http.MethodGet, "http://localhost"+path, strings.NewReader(form.Encode())), httptest.NewRecorder()
	if r.Header.Set("User", "dana"); form != nil {
		r.Method = http.MethodPost
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	}
	o.console.ServeHTTP(w, r)
	require.Equal(o.t, status, w.Code, w.Body.String())
	return w.Body.String()
}

func (o *office) capture(page, pattern string) string {
	o.t.Helper()
	m := regexp.MustCompile(pattern).FindStringSubmatch(page)
	require.NotNil(o.t, m, page)
	return html.UnescapeString(m[1])
}

// form fills in the form that the record's page shows now.
func (o *office) form(outcome string) url.Values {
	o.t.Helper()
	return url.Values{"attempt": {o.capture(o.open(200, record, nil), `name="attempt" value="(\w+)"`)}, "outcome": {outcome}, "reason": {"the statement"}}
}

var record = "/records/" + idempotency.RecordID("acme", "k").String()

func TestTheFormWarnsOfTheSameWriteUnderAnotherKey(t *testing.T) {
	o := openOffice(t)
	o.pay("acme", "/pay", "k", "A-8", lost)
	o.pay("acme", "/pay", "k", "A-8", lost)
	o.pay("acme", "/pay", "another invoice", "A-9", 201)
	o.pay("acme", "/pay", "another invoice", "A-8", 201) // refused
	o.pay("acme", "/mail", "another operation", "A-8", 201)
	o.pay("zenith", "/pay", "another caller", "A-8", 201)
	assert.NotContains(t, o.open(200, record, nil), "Another key has run")

	o.pay("acme", "/pay", "a new key", "A-8", 201)
	link := o.capture(o.open(200, record, nil), `Another key has run.*href="([^"]+)"`)
	assert.Contains(t, o.open(200, link, nil), idempotency.RecordID("acme", "a new key").String())
}

func TestASearchThatFindsSeparateWritesSaysHowTheyDiffer(t *testing.T) {
	o := openOffice(t)
	o.pay("acme", "/pay", "1", "A-1", 201)
	o.pay("acme", "/pay", "2", "A-1", 201)
	o.pay("acme", "/pay", "2", "A-3", 201) // refused
	assert.NotContains(t, o.open(200, "/find?q=amount=500", nil), "actions match")

	o.pay("acme", "/pay", "3", "A-2", 201)
	page := o.open(200, "/find?q=amount=500", nil)
	assert.Contains(t, page, "Yes, for 1 of the 2 actions that match")
	assert.Contains(t, page, "A-2")
}

func TestAStaleFormLendsNoEvidenceToTheNextAttempt(t *testing.T) {
	o := openOffice(t)
	o.pay("acme", "/pay", "k", "A-8", lost)
	stale := o.form("did-not-happen")
	stale.Set("reason", "old evidence")
	assert.Contains(t, o.open(200, record, o.form("did-not-happen")), "have the caller send it again after that time")
	o.pay("acme", "/pay", "k", "A-8", lost)
	page := o.open(409, record, stale)
	assert.Contains(t, page, "This request changed nothing")
	assert.NotRegexp(t, "old evidence| checked", page)

	form := o.form("happened")
	form.Set("status", "two")
	assert.Contains(t, o.open(400, record, form), `value="the statement"`, "a slip keeps what was typed")
}

func TestASettledRecordSaysThatItRestsOnAPerson(t *testing.T) {
	o := openOffice(t)
	o.pay("acme", "/pay", "k", "A-8", lost)
	assert.NotContains(t, o.open(200, record, nil), "a person's word")
	form := o.form("happened")
	form.Set("status", "500")
	assert.NotContains(t, o.open(200, record, form), "send it again")
	form.Set("reason", "another statement")
	assert.Contains(t, o.open(409, record, form), "This request changed nothing")
	assert.Contains(t, o.open(200, record, nil), "It was settled as happened. Retries get status 500.")
	for _, path := range []string{record, "/find?q=invoice=A-8"} {
		assert.Contains(t, o.open(200, path, nil), "a person's word")
	}
}

func TestTheHomePageSaysWhichRecordsItCannotRead(t *testing.T) {
	t.Setenv(backend.KeysVariable, strings.Repeat("5a", 32))
	o := openOffice(t)
	o.pay("acme", "/pay", "k", "A-8", lost)
	assert.NotContains(t, o.open(200, "/", nil), "cannot read")
	t.Setenv(backend.KeysVariable, strings.Repeat("6b", 32))
	assert.Contains(t, o.open(200, "/", nil), "cannot read or settle 1 of them")
}

func TestARecordShowsItsWorkAsText(t *testing.T) {
	o := openOffice(t)
	o.pay("<b>acme\u202e", "/pay", "order-881", "A-8", lost)
	page := o.open(200, "/records/"+idempotency.RecordID("<b>acme\u202e", "order-881").String(), nil)
	assert.Regexp(t, `<dt>Scope</dt>.*&lt;b&gt;acme.*<dt>Key</dt>.*order-881`, page)
	assert.NotContains(t, page, "\u202e")
}

func TestAFreedKeyCanBeCorrected(t *testing.T) {
	o := openOffice(t)
	o.pay("acme", "/pay", "k", "A-8", lost)
	o.open(200, record, o.form("did-not-happen"))
	page := o.open(200, record, nil)
	assert.Contains(t, page, "Correct the decision")
	assert.NotContains(t, page, `value="did-not-happen"`)
	o.open(200, record, o.form("happened"))
	assert.Contains(t, o.open(200, record, nil), "Retries get the saved result")
}
