package cli_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// submit sends a write that succeeds. Its scope and its key may be empty.
func (d *desk) submit(scope, path, key, body string, labels ...string) {
	r := httptest.NewRequest(http.MethodPost, path, strings.NewReader(body))
	if key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	route := idempotency.Route{Labels: labels}
	if scope != "" {
		route.Scope = func(*http.Request) string { return scope }
	}
	d.guard.Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusCreated)
	})).ServeHTTP(httptest.NewRecorder(), r)
}

// twice returns the answer and its doubt and, if there are several actions, theirs after a colon.
func (d *desk) twice(args ...string) string {
	d.t.Helper()
	type conclusion struct{ Twice, Doubt string }
	var v struct {
		conclusion
		Actions []conclusion
	}
	require.NoError(d.t, json.Unmarshal([]byte(d.text(append([]string{"find", "--json"}, args...)...)), &v))
	words := func(c conclusion) string { return strings.TrimSpace(c.Twice + " " + c.Doubt) }
	if len(v.Actions) < 2 {
		return words(v.conclusion)
	}
	var each []string
	for _, a := range v.Actions {
		each = append(each, words(a))
	}
	return words(v.conclusion) + ": " + strings.Join(each, ", ")
}

func TestMatchesAreGroupedByAction(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		for _, invoice := range []string{"A-7", "A-8"} {
			d.submit("", "/pay", "ann"+invoice, `{"email":"ann","invoice":"`+invoice+`"}`, "email", "invoice")
			d.submit("", "/pay", "bob"+invoice, `{"email":"bob","invoice":"`+invoice+`"}`, "email")
		}
		assert.Equal(t, "maybe several_actions: no, no", d.twice("email=ann"))
		assert.Contains(t, d.text("find", "email=ann"), "2 actions match, which differ in invoice.")
		assert.Equal(t, "maybe other_request", d.twice("email=bob"), "no label tells the invoices apart")
		assert.Contains(t, d.text("show", deskID("annA-7")), "the same email: see idem find email=ann\nWas it done twice? No.")

		d.submit("", "/pay", "again", `{"invoice":"A-8", "email":"ann"}`, "email", "invoice")
		assert.Equal(t, "yes: no, yes", d.twice("email=ann"))
		assert.Regexp(t, `(?s)See also .* `+deskID("again")+` .*Was it done twice\? Yes`, d.text("show", deskID("annA-8")))
	})
}

func TestASecondPaymentIsFoundHoweverItCame(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		many := strings.Repeat(`"filler",`, 100)
		for invoice, tt := range map[string]struct{ path, key, body, want string }{
			"B-1": {"/pay", "", `{"invoice":"B-1","amount":5}`, "yes"},
			"C-1": {"/pay", "c", `{"invoice":"c-1","amount":5}`, "maybe other_request"},
			"D-1": {"/batch", "d", `{"invoices":["D-0","D-1"],"amount":9}`, "maybe several_actions: maybe in_a_list, maybe in_a_list"},
			"E-1": {"/batch", "e", `{"invoices":[` + many + `"E-1"]}`, "maybe several_actions: maybe in_a_list, maybe in_a_list"},
			"F-1": {"/pay", "f", `{"invoice":"F-1"}`, "maybe several_actions: maybe similar_write, maybe similar_write"},
		} {
			d.submit("", "/pay", invoice, `{"invoice":"`+invoice+`","amount":5}`, "invoice", "amount")
			require.Equal(t, "no", d.twice("invoice="+invoice))
			d.submit("", tt.path, tt.key, tt.body, "invoice", "invoices", "amount")
			assert.Equal(t, tt.want, d.twice("invoice="+invoice), invoice)
			assert.Regexp(t, `(?s)See also .*Was it done twice\? (Yes|Maybe)`, d.text("show", deskID(invoice)), invoice)
		}
		assert.Contains(t, d.text("find", "B-1"), "without a key")

		d.submit("", "/pay", "G-1", `{"invoice":"G-1"}`, "invoice")
		d.submit("", "/batch", "g", `{"invoices":[`+strings.Repeat(many, 20)+`"G-1"]}`, "invoices")
		assert.Equal(t, "maybe cut_list", d.twice("invoice=G-1"))
		assert.Contains(t, d.text("show", deskID("G-1")), "Cannot tell")
	})
}

func TestAStepThatMayHaveChargedIsShownBesideItsFallback(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		declined := errors.New("declined")
		for order, first := range map[string]error{"plain": nil, "fallback": declined} {
			task := idempotency.Task[map[string]string, int]{Name: "checkout", Key: order, Params: map[string]string{"order": order}, Labels: []string{"order"}, Resume: time.Hour}
			_, _, err := idempotency.Do(t.Context(), d.guard, task, func(ctx context.Context, _ map[string]string) (int, error) {
				idempotency.Step(ctx, idempotency.Task[int, int]{Name: "card"}, func(ctx context.Context, _ int) (int, error) {
					idempotency.Declare(ctx, idempotency.EffectDone)
					return 1, first
				})
				return idempotency.Step(ctx, idempotency.Task[int, int]{Name: "bank"}, func(context.Context, int) (int, error) { return 1, nil })
			})
			require.NoError(t, err)
		}
		assert.Equal(t, "no", d.twice("order=plain"))
		assert.Equal(t, "maybe step_with_fallback", d.twice("order=fallback"))
		assert.Regexp(t, `card \(step 1 .* failed.*\n.*bank \(step 2 .* succeeded`, d.text("find", "order=fallback"))
		assert.Contains(t, d.text("show", deskID("fallback")), "Was it done twice? Maybe. A step failed")
	})
}

func TestAValueIsFoundByItsLikenessUnderAnyName(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		for i := range 20 {
			d.submit("", "/other", fmt.Sprint("k", i), fmt.Sprintf(`{"a%d":"x"}`, i), fmt.Sprint("a", i))
		}
		d.submit("", "/pay", "k", `{"invoice":"A-7","order":100245,"amount":"500.00"}`, "invoice", "order", "amount")
		for _, search := range []string{"a-7", `"A-7"`, "invoice=a-7", "Invoice_ID=A-7", "#100245", "500", "amount=$500"} {
			assert.Equal(t, "no", d.twice(search), search)
		}
		assert.Equal(t, "not_found", d.twice("A-70"))
		assert.Contains(t, d.text("find", "reference=A-7"), "The value is also in invoice")
	})
}

func TestEntriesThatAreIndexedOnlyAsSpelledAreStillFound(t *testing.T) {
	d := sqliteDesk(t)
	d.note(1, "old", "A-7", idempotency.VerdictRan, "")
	db, err := sql.Open("sqlite", strings.TrimPrefix(d.opts.Store, "sqlite:"))
	require.NoError(t, err)
	defer db.Close()
	// This is the key of the name "invoice" with the value "A-7".
	_, err = db.ExecContext(t.Context(), `DELETE FROM idempotency_journal_fields WHERE field <> x'5345b431223efcc21d8003e1cdbb9852'`)
	require.NoError(t, err)
	assert.Equal(t, "not_found", d.twice("invoice=a-7"))
	assert.Equal(t, "no", d.twice("invoice=A-7"))
	assert.Equal(t, "no", d.twice("A-7"))

	d.note(2, "new", "A-7", idempotency.VerdictRan, "")
	assert.Equal(t, "maybe not_compared", d.twice("invoice=a-7"), "the newer entry has the spelling")
}

func TestAKeyOrAShortIDIsEnough(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		scopes := map[string]string{"named": "\n\nbilling", "scoped": "acme", "both": "acme\n\nbilling", "command": "(run) nightly"}
		for key, scope := range scopes {
			d.submit(scope, "/pay", key, "{}")
			id := idempotency.RecordID(scope, key).String()
			assert.Contains(t, d.text("show", "--key", key), id)
			assert.Contains(t, d.text("show", strings.ToUpper(id[:8])), id)
			assert.Equal(t, []string{"no", "no"}, []string{d.twice(key), d.twice(id[:8])})
			assert.NotContains(t, fmt.Sprint(journaltest.Search(t, d.backend.Journal, idempotency.Query{})), key)
		}
		d.submit("zenith\n\nbilling", "/pay", "both", "{}")
		_, stderr := d.idem(2, "show", "--key", "both")
		assert.Contains(t, stderr, "fits 2 records")
		assert.Contains(t, d.text("show", "--key", "both", "--scope", "acme"), idempotency.RecordID(scopes["both"], "both").String())
		d.text("show", "--key", "command", "--scope", "nightly")
		d.idem(2, "show", "--key", "both", "--scope", "nobody")
		d.idem(2, "show", "00000001")
	})
}

func TestFindKeepsToAScope(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		for i, scope := range []string{"acme\n\nbilling", "zenith", "zenith"} {
			d.submit(scope, "/pay", fmt.Sprint(i), `{"invoice":"A-7"}`, "invoice")
		}
		assert.Equal(t, "yes: no, yes", d.twice("A-7"))
		for scope, want := range map[string]string{"acme": "no", "zenith": "yes", "nobody": "not_found"} {
			assert.Equal(t, want, d.twice("A-7", "--scope", scope), scope)
		}
	})
}

func TestAJournalSaysThatThereAreOthers(t *testing.T) {
	store, dir := "redis://"+testenv.StartRedis(t).Addr, t.TempDir()
	first := newDesk(t, store, "file:"+filepath.Join(dir, "first.jsonl"))
	first.pay("k", "A-7", 201)
	assert.Equal(t, "no", first.twice("A-7"))

	moved, path := *first, filepath.Join(dir, "moved.jsonl")
	require.NoError(t, os.Link(filepath.Join(dir, "first.jsonl"), path))
	moved.opts.Journal = "file:" + path
	assert.Equal(t, "no", moved.twice("A-7"), "the same journal, under another path")

	second := newDesk(t, store, "file:"+filepath.Join(dir, "second.jsonl"))
	second.pay("other", "A-7", 201)
	for d, other := range map[*desk]string{first: "second.jsonl", second: "first.jsonl"} {
		assert.Equal(t, "maybe unseen_journals", d.twice("A-7"))
		assert.Regexp(t, "journals that this cannot see.*"+other, d.text("find", "A-7"))
	}
}
