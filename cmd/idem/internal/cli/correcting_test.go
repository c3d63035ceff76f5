package cli_test

import (
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// send posts a body to a route, and answers as the handler does.
func (d *desk) send(route idempotency.Route, key, body string, status int, answer string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(http.MethodPost, "/pay", strings.NewReader(body)), httptest.NewRecorder()
	r.Header.Set("Idempotency-Key", key)
	d.guard.Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		w.Write([]byte(answer))
	})).ServeHTTP(w, r)
	return w
}

// decline sends a payment that has no effect, and leaves its key free.
func (d *desk) decline(key, invoice string) {
	d.post("/pay", key, invoice, func(w http.ResponseWriter, r *http.Request) {
		idempotency.Declare(r.Context(), idempotency.EffectNone)
		w.WriteHeader(http.StatusPaymentRequired)
	})
}

// afterExpiry returns a desk with the same journal, and none of the records.
func (d *desk) afterExpiry() *desk {
	expired := *d
	expired.opts.Store = sqliteDesk(d.t).opts.Store
	return &expired
}

func TestASuccessThatWasWronglyFreedIsNotAnsweredWithNo(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 201)
	first := deskID("k") + ":" + d.attempt("k")
	d.text("resolve", first, "--did-not-happen", "--overrule", "--reason", "a refusal")
	d.pay("k", "A-1", 201)
	d.idem(1, "resolve", first, "--happened", "--reason", "it was none")
	assert.Contains(t, d.text("find", "A-1", "--json"), `"twice": "maybe"`)
}

func TestAnEffectThatIsFoundLateClosesAKeyThatTheRetryLeftFree(t *testing.T) {
	for name, retry := range map[string]func(*desk){
		"it was declined": func(d *desk) { d.decline("k", "A-1") },
		"it was freed too": func(d *desk) {
			d.pay("k", "A-1", 0)
			d.text("resolve", deskID("k"), "--did-not-happen", "--reason", "r")
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := sqliteDesk(t)
			d.pay("k", "A-1", 0)
			first := deskID("k") + ":" + d.attempt("k")
			d.text("resolve", first, "--did-not-happen", "--reason", "not on page one")
			retry(d)
			stdout, _ := d.idem(1, "resolve", first, "--happened", "--reason", "on page two")
			assert.Contains(t, stdout, "the key is now closed")
			assert.Equal(t, "response_not_kept", d.pay("k", "A-1", 201).Header().Get("Idempotency-Error"))
			assert.Contains(t, d.text("find", "A-1"), "it was done once.")

			d.text("resolve", first, "--did-not-happen", "--overrule", "--reason", "page two was another customer's")
			assert.Equal(t, 201, d.pay("k", "A-1", 201).Code)
			assert.Contains(t, d.text("find", "A-1"), "it was done once.")
		})
	}
}

func TestAKeyWhoseWorkWasDoneUnderAnotherIsNotFreed(t *testing.T) {
	d := sqliteDesk(t)
	for _, invoice := range []string{"A-1", "A-2", "A-3"} {
		d.pay("lost "+invoice, invoice, 0)
		d.pay("again "+invoice, invoice, 201)
	}
	d.pay("alone", "A-4", 0)
	v := d.console()
	assert.Equal(t, 3, strings.Count(v.read("/settle"), "An equal write was done."))

	d.stdin = d.text("list", "--ids")
	stdout, _ := d.idem(2, "resolve", "-", "--did-not-happen", "--reason", "r")
	assert.Contains(t, stdout, "1 settled, 3 not.")
	_, stderr := d.idem(2, "resolve", deskID("lost A-1"), "--did-not-happen", "--reason", "r")
	assert.Contains(t, stderr, "--done-elsewhere")

	_, stderr = d.idem(0, "resolve", deskID("lost A-1"), "--happened", "--reason", "r")
	assert.Contains(t, stderr, "overrule this as done elsewhere")
	d.text("resolve", deskID("lost A-1"), "--done-elsewhere", "--overrule", "--reason", "r")

	page := v.get("/records/" + deskID("lost A-2"))
	assert.Contains(t, v.settle(400, deskID("lost A-2"), filledIn(page, "did-not-happen")), "an equal write was done")
	assert.Contains(t, v.settle(200, deskID("lost A-2"), filledIn(page, "done-elsewhere")), "Settled as done elsewhere")
	for _, invoice := range []string{"A-1", "A-2"} {
		assert.Equal(t, 200, d.pay("lost "+invoice, invoice, 201).Code)
		assert.Contains(t, d.text("find", invoice), "it was done once.")
	}

	d.text("resolve", deskID("lost A-1"), "--happened", "--overrule", "--reason", "a typo", "--body", "{}")
	assert.Contains(t, d.text("find", "A-1"), "it was done once.", "a new answer does not make it a second effect")
	d.text("resolve", deskID("lost A-1"), "--happened", "--overrule", "--separate", "--reason", "both are on the statement", "--body", "{}")
	assert.Contains(t, d.text("find", "A-1"), "Yes.")

	d.text("resolve", deskID("lost A-3"), "--did-not-happen", "--separate", "--reason", "an instalment")
	assert.Equal(t, 201, d.pay("lost A-3", "A-3", 201).Code)
}

func TestARetryIsNotFreedOnceAnEarlierEffectWasFound(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 0)
	first := deskID("k") + ":" + d.attempt("k")
	d.text("resolve", first, "--did-not-happen", "--reason", "not on page one")
	d.pay("k", "A-1", 0)
	d.pay("other key", "A-1", 0)
	d.idem(1, "resolve", first, "--happened", "--reason", "on page two")
	assert.Contains(t, d.text("find", "A-1"), "It was done 1 to 3 times")
	for _, key := range []string{"k", "other key"} {
		_, stderr := d.idem(2, "resolve", deskID(key), "--did-not-happen", "--reason", "r")
		assert.Contains(t, stderr, "an equal write has been done")
		d.text("resolve", deskID(key), "--done-elsewhere", "--reason", "r")
	}
	assert.Contains(t, d.text("find", "A-1"), "it was done once.")
}

func TestATwinIsFoundThoughTheLabelsHaveChanged(t *testing.T) {
	const body = `{"invoice":"A-1","amount":5}`
	none, one, two := idempotency.Route{}, idempotency.Route{Labels: []string{"invoice"}}, idempotency.Route{Labels: []string{"invoice", "amount"}}
	for _, routes := range [][2]idempotency.Route{{one, two}, {two, one}, {none, one}} {
		d := sqliteDesk(t)
		d.send(routes[0], "lost", body, 500, "")
		d.send(routes[1], "lost", body, 500, "")
		d.send(routes[1], "again", body, 201, "")
		_, stderr := d.idem(2, "resolve", deskID("lost"), "--did-not-happen", "--reason", "r")
		assert.Contains(t, stderr, "an equal write has been done")
	}
}

func TestAnOperatorIsToldWhatTwinsLeaveOpen(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("a", "A-1", 0)
	d.pay("b", "A-1", 0)
	d.text("resolve", deskID("a"), "--did-not-happen", "--reason", "r")
	_, stderr := d.idem(0, "resolve", deskID("b"), "--happened", "--reason", "r")
	assert.Contains(t, stderr, "Settle the record "+deskID("a"))

	d.pay("alone", "A-2", 0)
	d.stdin = deskID("alone")
	stdout, _ := d.idem(2, "resolve", "-", "--done-elsewhere", "--reason", "r")
	assert.Contains(t, stdout, "0 settled")
	_, stderr = d.idem(0, "resolve", deskID("alone"), "--done-elsewhere", "--reason", "r")
	assert.Contains(t, stderr, "shows no equal write")
	assert.Contains(t, d.text("find", "A-2"), "no run here shows that")
}

func TestAnotherRequestWithTheSameLabelsIsNoTwin(t *testing.T) {
	d, route := sqliteDesk(t), idempotency.Route{Labels: []string{"email"}}
	d.send(route, "a", `{"email":"ann@example.com","invoice":1}`, 500, "")
	d.send(route, "b", `{"email":"ann@example.com","invoice":2}`, 201, "")
	assert.Contains(t, d.text("resolve", deskID("a"), "--did-not-happen", "--reason", "r"), "The next retry runs")
}

func TestASavedFailureKeepsItsKeyAndHowLongItMayLand(t *testing.T) {
	d := sqliteDesk(t)
	d.send(idempotency.Route{Timeout: time.Hour, Settle: 3 * time.Hour}, "order-42", "{}", 504, "")
	failure := d.listed("--state", "failed")[0]
	assert.Equal(t, "order-42", failure.Work.Key)
	assert.Greater(t, failure.SettlesIn, 3*time.Hour)
	assert.Contains(t, d.text("show", deskID("order-42")), "may still come within")
}

func TestANoPointsToWritesThatTheSearchLeftOut(t *testing.T) {
	d, route := sqliteDesk(t), idempotency.Route{Labels: []string{"email", "invoice"}}
	d.send(route, "a", `{"email":"ann@example.com","invoice":"A-1"}`, 201, "")
	d.send(route, "b", `{"email":"bob@example.com","invoice":"A-1"}`, 201, "")
	for _, search := range []string{"bob@example.com", "b"} {
		assert.Contains(t, d.text("find", search), "Runs of other actions have the same invoice: see idem find invoice=A-1")
		assert.Contains(t, d.console().read("/find?q="+search), "the same invoice")
	}
}

func TestRunsFromBeforeARouteHadLabelsRuleOutANo(t *testing.T) {
	d := sqliteDesk(t)
	d.send(idempotency.Route{}, "malformed", "{}", 400, "")
	d.send(idempotency.Route{Labels: []string{"invoice"}}, "of no invoice", "{}", 201, "")
	d.pay("a", "A-1", 201)
	assert.Contains(t, d.text("find", "A-1", "--json"), `"twice": "no"`)
	d.send(idempotency.Route{}, "before", `{"invoice":"A-2"}`, 201, "")
	d.pay("after", "A-2", 201)
	assert.Contains(t, d.text("find", "A-2", "--json"), `"doubt": "runs_without_fields"`)
	d.pay("before", "A-2", 201) // a replay, which has the fields that its run lacked
	assert.Contains(t, d.text("find", "A-2", "--json"), `"twice": "yes"`)
}

func TestTheJournalCanBeCorrectedOnceARecordHasExpired(t *testing.T) {
	d := newDesk(t, "sqlite:"+filepath.Join(t.TempDir(), "idem.db"), "sqlite:"+filepath.Join(t.TempDir(), "journal.db"))
	d.pay("refused", "A-1", 200)
	d.pay("paid", "A-1", 200)
	d.pay("failed", "A-2", 500)
	refused := d.attempt("refused")
	d = d.afterExpiry()
	require.Contains(t, d.text("find", "A-1", "--json"), `"twice": "yes"`)

	_, stderr := d.idem(2, "resolve", deskID("refused"), "--did-not-happen", "--reason", "r")
	assert.Contains(t, stderr, "give its --attempt")
	assert.Contains(t, d.text("resolve", deskID("refused"), "--attempt", refused, "--did-not-happen", "--reason", "r"), "changes only the journal")
	assert.Contains(t, d.text("find", "A-1"), "it was done once.")
	assert.Contains(t, d.text("resolve", deskID("refused"), "--attempt", refused, "--happened", "--reason", "r"), "changes only the journal")
	assert.Contains(t, d.text("find", "A-1"), "Yes.")

	v := d.console()
	form := filledIn(v.get("/records/"+deskID("failed")), "happened")
	assert.Contains(t, v.settle(200, deskID("failed"), form), "changes only the journal")
	assert.Contains(t, v.settle(200, deskID("failed"), form), "This form was sent before")
	assert.Contains(t, d.text("find", "A-2"), "it was done once.")
}

func TestMendingAnAnswerLosesNoPartOfIt(t *testing.T) {
	d := sqliteDesk(t)
	d.send(idempotency.Route{}, "k", "{}", 201, `{"payment":58}`)
	_, stderr := d.idem(2, "resolve", deskID("k"), "--happened", "--overrule", "--reason", "r", "--status", "200")
	assert.Contains(t, stderr, "give the body")
	d.text("resolve", deskID("k"), "--happened", "--overrule", "--reason", "r", "--body", `{"payment":85}`)
	retry := d.send(idempotency.Route{}, "k", "{}", 500, "")
	assert.Equal(t, 201, retry.Code)
	assert.JSONEq(t, `{"payment":85}`, retry.Body.String())
}
