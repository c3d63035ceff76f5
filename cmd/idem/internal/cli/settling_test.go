package cli_test

import (
	"context"
	"encoding/json"
	"fmt"
	"html"
	"math/rand/v2"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// filledIn returns the first form of a page as a browser would send it, with a decision.
func filledIn(page, outcome string) url.Values {
	form := url.Values{"outcome": {outcome}, "reason": {"the bank says so"}, "by": {"dana"}}
	_, page, _ = strings.Cut(page, `method="post"`)
	page, _, _ = strings.Cut(page, "</form>")
	for _, m := range regexp.MustCompile(`type="(hidden|checkbox)" name="(\w+)" value="([^"]*)"`).FindAllStringSubmatch(page, -1) {
		form[m[2]] = append(form[m[2]], html.UnescapeString(m[3]))
	}
	return form
}

func (d *desk) listed(args ...string) []operator.Record {
	d.t.Helper()
	var list operator.Listing
	require.NoError(d.t, json.Unmarshal([]byte(d.text(append([]string{"list", "--json"}, args...)...)), &list))
	return list.Records
}

// lose leaves an unknown outcome of any front.
func (d *desk) lose(front string, work idempotency.Work) string {
	d.t.Helper()
	call := idempotency.Call{Front: front, Operation: "refund", Scope: "acme", Key: front, Work: work}
	out, err := d.guard.Run(d.t.Context(), call, func(context.Context) idempotency.Result { return idempotency.Result{Effect: idempotency.EffectUnknown} })
	require.NoError(d.t, err)
	return out.ID.String()
}

func TestEachRowSaysWhoseWriteItIs(t *testing.T) {
	d := sqliteDesk(t)
	d.lose("http", idempotency.Work{Scope: "acme\n\nbilling", Key: "order-42", API: "billing"})
	d.lose("mcp", idempotency.Work{Arguments: `{"order":"<77>"}`})
	for _, list := range []string{d.text("list"), d.console().read("/")} {
		for _, want := range []string{"acme", "order-42", "billing", `{"order":"<77>"}`} {
			assert.Contains(t, list, want)
		}
		assert.NotContains(t, list, `\n`)
	}
}

func TestACallHasOneRowThatSaysWhatItWaitsFor(t *testing.T) {
	d := sqliteDesk(t)
	d.checkout("k", "charge", 201)
	d.checkout("l", "charge", 201)
	v, rows := d.console(), d.listed()
	require.Len(t, rows, 2)
	assert.Equal(t, operator.WaitsForStep, rows[0].WaitsFor)
	assert.Contains(t, d.text("list", "--state", "interrupted"), "a decision on step 2, charge ("+rows[0].LostStep.ID.String())
	assert.Len(t, d.listed("--state", "unknown"), 2, "the steps stand for their calls")
	assert.Regexp(t, "2 writes need a decision.*Waits for a decision on step 2, charge", v.read("/"))
	d.idem(1, "list", "--exit-code")

	d.stdin = d.text("list", "--ids")
	assert.Contains(t, d.text("resolve", "-", "--happened", "--reason", "r"), "gets this result for the step")
	assert.Equal(t, operator.WaitsForRetry, d.listed()[0].WaitsFor)
	assert.Empty(t, d.text("list", "--ids"))
	assert.Regexp(t, "Nothing needs a decision.*2 calls wait for a retry", v.read("/"))
}

func TestAnOutageIsSettledAtOnce(t *testing.T) {
	d := sqliteDesk(t)
	for i := range 4 {
		d.pay(fmt.Sprint(i), "A-1", 0)
	}
	d.lose("mcp", idempotency.Work{})
	assert.Len(t, d.listed("--operation", "POST /pay", "--since", "1h"), 4)
	assert.Len(t, d.listed("--operation", "POST *"), 4)
	assert.Empty(t, d.listed("--operation", "POST"))
	assert.Empty(t, d.listed("--until", "1h"))
	ids := d.text("list", "--operation", "POST /pay", "--ids")

	d.stdin = ids + "oops\n"
	_, stderr := d.idem(2, "resolve", "-", "--did-not-happen", "--reason", "r")
	assert.Contains(t, stderr, "nothing was changed: line 5")
	_, stderr = d.idem(2, "resolve", deskID("0"), deskID("1"), "--happened", "--reason", "r", "--body", "{}")
	assert.Contains(t, stderr, "another's response")

	d.text("resolve", deskID("0"), "--did-not-happen", "--reason", "r")
	d.pay("0", "A-1", 0) // a later attempt than the listed one
	d.stdin = "\uFEFF" + strings.ReplaceAll(ids+"\n"+ids, "\n", "\r\n")
	stdout, stderr := d.idem(2, "resolve", "-", "--did-not-happen", "--reason", "r")
	assert.Contains(t, stdout, "3 settled, 1 not.")
	assert.Contains(t, stderr, "3 attempts may still take effect")
	assert.Len(t, d.listed(), 2)
}

func TestATargetReadsBackAsItIsPrinted(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		target := operator.Target{ID: idempotency.RecordID("", fmt.Sprint(random.Uint64())), Attempt: fmt.Sprintf("%032x", random.Uint64())[:random.IntN(2)*32]}
		got, err := operator.ParseTarget(" " + target.String() + "\r")
		require.NoError(t, err)
		assert.Equal(t, target, got)
		_, err = operator.ParseTarget(target.String()[:random.IntN(32)])
		assert.Error(t, err)
	}
}

func TestTheConsoleSettlesSeveralAndListsFailures(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("a", "A-1", 504)
	d.pay("b", "A-2", 504)
	d.pay("paid", "A-3", 201)
	d.pay("lost", "A-4", 0)
	v := d.console()
	for _, invoice := range []string{"A-1", "A-2"} { // in either order, as they may be of one millisecond
		assert.Regexp(t, "2 saved failures.*"+invoice+".*status 504", v.read("/failures"))
	}
	assert.Contains(t, v.read("/failures?operation=other"), "No saved failure under this filter")
	assert.Contains(t, v.read("/?until=2001-01-01T00:00"), "Nothing needs a decision under this filter")
	v.send(400, "/?since=yesterday", nil)

	form := filledIn(v.get("/settle?state=failed"), "did-not-happen")
	require.Len(t, form["target"], 2)
	d.console("--read-only").send(403, "/settle", form)
	for range 2 {
		_, page := v.send(200, "/settle", form)
		assert.Contains(t, page, "2 records settled as not happened.")
	}
	assert.Contains(t, v.read("/failures"), "No saved failure")
	assert.Len(t, d.listed(), 1)
}

func TestResolveOverrulesOnlyWhenToldTo(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("refused", "A-1", 200)
	free := []string{"resolve", deskID("refused"), "--did-not-happen", "--reason", "it was a refusal"}
	_, stderr := d.idem(2, free...)
	assert.Contains(t, stderr, "add --overrule --attempt "+d.attempt("refused"))
	d.idem(2, append(free, "--overrule")...)
	free = append(free, "--overrule", "--attempt", d.attempt("refused"))
	d.text(free...)
	assert.Equal(t, 201, d.pay("refused", "A-1", 201).Code)
	d.idem(2, free...)
	assert.Contains(t, d.text("find", "invoice=A-1", "--json"), `"twice": "no"`)

	d.pay("accepted", "A-2", 202)
	replace := []string{"resolve", deskID("accepted")[:8], "--happened", "--reason", "it has ended", "--status", "201"}
	d.idem(2, replace...)
	stdout, stderr := d.idem(0, append(replace, "--overrule", "--body", `{"id":8`)...)
	assert.Contains(t, stdout, `The answer: {"id":8`)
	assert.Contains(t, stderr, "not valid JSON")
	d.stdin = "\uFEFF" + `{"id":8}`
	_, stderr = d.idem(0, append(replace, "--overrule", "--body-file", "-")...)
	assert.Empty(t, stderr)
	assert.JSONEq(t, `{"id":8}`, d.pay("accepted", "A-2", 500).Body.String())
}

func TestTheFormOverrulesOnlyTheResultThatWasShown(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 202)
	v, id := d.console(), deskID("k")
	form, stale := filledIn(v.get("/records/"+id), "happened"), filledIn(v.get("/records/"+id), "did-not-happen")
	form.Set("body", `{"id":8`)
	assert.Contains(t, v.settle(400, id, form), "Confirm that the saved result is wrong")
	form.Set("overrule", "on")
	assert.Regexp(t, `not valid JSON.*The answer is\{"id":8.*It is meant so`, pageText(v.settle(400, id, form)))
	form.Set("body", `{"id":8}`)
	form.Set("preview", "1")
	assert.Contains(t, pageText(v.settle(200, id, form)), `Retries get status 200. The answer is{"id":8}`)
	assert.Equal(t, 202, d.pay("k", "A-1", 500).Code)
	form.Del("preview")
	v.settle(200, id, form)

	stale.Set("overrule", "on")
	assert.Contains(t, v.settle(409, id, stale), "Read it anew")
	assert.JSONEq(t, `{"id":8}`, d.pay("k", "A-1", 500).Body.String())
	stale["saved"] = filledIn(v.get("/records/"+id), "")["saved"]
	v.settle(200, id, stale)
	assert.Equal(t, 201, d.pay("k", "A-1", 201).Code)
}

func TestEachFrontIsAskedForItsOwnKindOfAnswer(t *testing.T) {
	d := sqliteDesk(t)
	command, function, v := d.lose("run", idempotency.Work{}), d.lose("function", idempotency.Work{}), d.console()
	page := v.get("/records/" + command)
	assert.NotContains(t, page, `name="status"`)
	form := filledIn(page, "happened")
	form.Set("body", "filed as 881")
	assert.Regexp(t, "A repeat exits with status 0.*filed as 881", pageText(v.settle(200, command, form)))

	form = filledIn(v.get("/records/"+function), "happened")
	form["body"], form["as_text"] = []string{"refund 881"}, []string{"on"}
	assert.Contains(t, v.settle(400, function, form), "must be JSON")
	_, stderr := d.idem(2, "resolve", function, "--happened", "--reason", "r", "--body", "refund 881")
	assert.Contains(t, stderr, "must be JSON")
}

func TestAnEffectThatIsFoundAfterTheRetryReachesTheJournal(t *testing.T) {
	d := sqliteDesk(t)
	for _, key := range []string{"by command", "by form"} {
		d.pay(key, key, 0)
		d.text("resolve", deskID(key), "--did-not-happen", "--reason", "not on page one")
		d.pay(key, key, 201)
	}
	stdout, _ := d.idem(1, "resolve", deskID("by command"), "--happened", "--reason", "on page two")
	assert.Contains(t, stdout, "may have been done twice")

	v := d.console()
	_, late, _ := strings.Cut(v.get("/records/"+deskID("by form")), `id="late"`)
	form := filledIn(late, "happened")
	assert.Contains(t, v.settle(200, deskID("by form"), form), "may have been done twice")
	assert.Contains(t, v.settle(200, deskID("by form"), form), "This form was sent before")
	for _, key := range []string{"by command", "by form"} {
		assert.Equal(t, 1, strings.Count(d.text("show", deskID(key)), "resolved_happened_late"))
		assert.Equal(t, 201, d.pay(key, key, 500).Code)
		assert.Contains(t, d.text("find", "invoice="+key, "--json"), `"twice": "maybe"`)
		assert.NotContains(t, v.read("/records/"+deskID(key)), "it was done once")
	}
}

func TestADoubleClickSettlesOnceAndShowsNoConflict(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 0)
	v, form := d.console(), decision(d.attempt("k"), "happened")
	var clicks sync.WaitGroup
	for range 3 {
		clicks.Go(func() { assert.Contains(t, v.settle(200, deskID("k"), form), "Settled as happened") })
	}
	clicks.Wait()
	assert.Contains(t, d.text("show", deskID("k")), "; 1 resolution")
	form.Set("by", "lee")
	v.settle(409, deskID("k"), form)
}

func TestAStoreThatIsDownKeepsTheForm(t *testing.T) {
	path := filepath.Join(t.TempDir(), "idem.db")
	d := newDesk(t, "sqlite:"+path, "file:"+filepath.Join(t.TempDir(), "journal.jsonl"))
	d.pay("k", "A-1", 0)
	v, form := d.console(), decision(d.attempt("k"), "happened")
	form.Set("body", `{"id":8}`)
	require.NoError(t, d.backend.Close())
	require.NoError(t, os.Rename(path, path+".away"))
	page := v.settle(500, deskID("k"), form)
	assert.Regexp(t, `(?s)value="happened" required checked.*value="the bank says so".*id&#34;:8}</textarea>`, page)
	require.NoError(t, os.Rename(path+".away", path))
	v.settle(200, deskID("k"), filledIn(page, "happened"))
}

func TestSigningInLeadsToThePageThatWasAskedFor(t *testing.T) {
	v := sqliteDesk(t).console()
	stranger := v.with("Authorization")
	_, page := stranger.send(http.StatusUnauthorized, "/find?q=invoice%3DA-1", nil)
	_, page = stranger.send(http.StatusUnauthorized, "/sign-in", url.Values{"token": {"mistyped"}, "next": filledIn(page, "")["next"]})
	for next, want := range map[string]string{
		filledIn(page, "").Get("next"): "/find?q=invoice%3DA-1", "": "/", "https://other.example/a": "/a", "///other.example": "/other.example", `/\other.example`: "/%5Cother.example",
	} {
		header, _ := stranger.send(http.StatusSeeOther, "/sign-in", url.Values{"token": {v.token}, "next": {next}})
		assert.Equal(t, want, header.Get("Location"), next)
	}
	header, _ := stranger.send(http.StatusSeeOther, "/failures?token="+v.token, nil)
	assert.Equal(t, "/failures", header.Get("Location"))
}
