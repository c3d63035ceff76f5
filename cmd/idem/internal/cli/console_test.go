package cli_test

import (
	"bufio"
	"context"
	"fmt"
	"html"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/cli"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A visitor is a client of a desk's console. Its header has the printed token, if there was one.
type visitor struct {
	t          *testing.T
	url, token string
	header     http.Header
}

func (d *desk) console(args ...string) visitor {
	d.t.Helper()
	ctx, stop := context.WithCancel(d.t.Context())
	out, in := io.Pipe()
	status := make(chan int, 1)
	go func() {
		defer in.Close()
		status <- cli.Run(ctx, append([]string{"console", "--listen", "127.0.0.1:0", "--store", d.opts.Store, "--journal", d.opts.Journal}, args...), nil, in, in)
	}()
	d.t.Cleanup(func() { stop(); assert.Zero(d.t, <-status) })
	v, log := visitor{t: d.t, header: http.Header{}}, ""
	for lines := bufio.NewScanner(out); v.url == "" && lines.Scan(); log += lines.Text() {
		if _, token, ok := strings.Cut(lines.Text(), "?token="); ok {
			v.token = token
			v.header.Set("Authorization", "Bearer "+token)
		} else if m := regexp.MustCompile(`listening url=(\S+)`).FindStringSubmatch(lines.Text()); m != nil {
			v.url = m[1]
		}
	}
	go io.Copy(io.Discard, out)
	require.NotEmpty(d.t, v.url, log)
	return v
}

func (v visitor) with(name string, values ...string) visitor {
	v.header = v.header.Clone()
	v.header[name] = values
	return v
}

// send posts the form if there is one, and follows no redirect.
func (v visitor) send(status int, path string, form url.Values) (http.Header, string) {
	v.t.Helper()
	r, err := http.NewRequestWithContext(v.t.Context(), http.MethodGet, v.url+path, strings.NewReader(form.Encode()))
	require.NoError(v.t, err)
	if r.Header, r.Host, r.Close = v.header.Clone(), v.header.Get("Host"), true; form != nil {
		r.Method = http.MethodPost
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	}
	resp, err := http.DefaultTransport.RoundTrip(r)
	require.NoError(v.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(v.t, err)
	require.Equal(v.t, status, resp.StatusCode, "%s: %s", path, body)
	return resp.Header, string(body)
}

func (v visitor) get(path string) string {
	v.t.Helper()
	_, body := v.send(http.StatusOK, path, nil)
	return body
}

// read returns a page's text, once nothing in it is still being counted.
func (v visitor) read(path string) string {
	v.t.Helper()
	for range 3000 {
		if page := v.get(path); !strings.Contains(page, "The journal is being") {
			return pageText(page)
		}
		time.Sleep(20 * time.Millisecond)
	}
	v.t.Fatalf("%s is never counted", path)
	return ""
}

func pageText(page string) string {
	return strings.Join(strings.Fields(html.UnescapeString(regexp.MustCompile(`<[^>]*>`).ReplaceAllString(page, ""))), " ")
}

func (v visitor) settle(status int, id string, form url.Values) string {
	v.t.Helper()
	_, body := v.send(status, "/records/"+id, form)
	return body
}

func decision(attempt, outcome string) url.Values {
	return url.Values{"attempt": {attempt}, "outcome": {outcome}, "reason": {"the bank says so"}, "by": {"dana"}}
}

func TestEachPagesJSONIsItsCommands(t *testing.T) {
	for name, open := range map[string]func(*testing.T) *desk{
		"SQLite":     sqliteDesk,
		"PostgreSQL": func(t *testing.T) *desk { return newDesk(t, testenv.StartPostgres(t).URL, "") },
		"Redis and a file": func(t *testing.T) *desk {
			return newDesk(t, "redis://"+testenv.StartRedis(t).Addr, "file:"+filepath.Join(t.TempDir(), "journal.jsonl"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := open(t)
			d.pay("paid", "A-1", 201)
			d.pay("paid", "A-1", 201)
			d.pay("lost", "A-1", 0)
			d.pay("other", "A-2", 0)
			require.NoError(t, d.backend.Journal.Append(t.Context(), idempotency.Entry{
				Time: time.Now(), Attempt: "1", Front: "mcp", Operation: "pay", Verdict: idempotency.VerdictShadowed, Shadow: &idempotency.Shadow{Refusal: "key_invalid"},
			}))
			v := d.console()
			assert.Contains(t, v.read("/report"), "1 request would have got key_invalid")

			countdown := regexp.MustCompile(`("settles_in_ns": )\d+`)
			same := func(want, got string) {
				assert.Equal(t, countdown.ReplaceAllString(want, "$1"), countdown.ReplaceAllString(got, "$1"))
			}
			for path, command := range map[string][]string{
				"/": {"list"}, "/find?q=invoice=A-1": {"find", "invoice=A-1"}, "/records/" + deskID("lost"): {"show", deskID("lost")}, "/report": {"report"},
				"/find?q=invoice=A-1&operation=other": {"find", "invoice=A-1", "--operation", "other"},
			} {
				link := regexp.MustCompile(`href="([^"]+)">This page as JSON`).FindStringSubmatch(v.get(path))
				require.NotNil(t, link, path)
				same(d.text(append(command, "--json")...), v.get(html.UnescapeString(link[1])))
			}
			stats := v.get("/stats?json=1")
			same(d.text("stats", "--json", "--since", regexp.MustCompile(`\d{4}-\d\d-\d\d`).FindString(stats)), stats)

			d.pay("alone", "A-9", 0)
			alone, other := d.attempt("alone"), d.attempt("other")
			want := d.text("resolve", deskID("other"), "--happened", "--reason", "r", "--json")
			same(strings.NewReplacer(deskID("other"), deskID("alone"), other, alone).Replace(want), v.settle(200, deskID("alone")+"?json=1", decision(alone, "happened")))
		})
	}
}

func TestTheHomePageListsDecisionsInPagesAndCountsDays(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		assert.Contains(t, d.console().read("/"), "idem proxy --upstream")
		for i := range 27 {
			d.pay(fmt.Sprint("lost", i), fmt.Sprintf("L-%02d", i), 0)
		}
		for range 3 {
			d.pay("paid", "A-1", 201)
		}
		d.pay("lost0", "L-00", 0)
		v := d.console()
		invoices := func(text string) []string { return regexp.MustCompile(`L-\d+`).FindAllString(text, -1) }
		oldestFirst := invoices(d.text("list"))
		require.Len(t, oldestFirst, 27)
		for range 2 { // the second time, the fields are remembered
			assert.Equal(t, oldestFirst[:25], invoices(v.read("/")))
		}
		assert.Equal(t, oldestFirst[25:], invoices(v.read("/?page=2")))
		assert.Equal(t, oldestFirst[25:], invoices(v.read("/?page=999")))
		for _, want := range []string{"27 writes need a decision", "1–25 of 27", "Writes 28", "Repeats stopped 3", "Unknown outcomes 27"} {
			assert.Contains(t, v.read("/"), want)
		}
	})
}

func TestASearchLeadsToWhatWasMeantOrAsks(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		d.pay("one", "A-1", 201)
		d.pay("two", "A-1", 201)
		d.pay("A-2", "A-2", 201)
		d.pay("a=b", "Acme 3", 201)
		d.checkout("k", "", 201)
		v := d.console()
		for query, want := range map[string]string{
			"A-1": "/find?q=A-1", "invoice+A-1": "/find?q=invoice%3DA-1", "+invoice+=+A-1": "/find?q=invoice%3DA-1",
			"Acme+3": "/find?q=Acme+3", "A-1&json": "/find?json=1&q=A-1",
			"one": "/records/" + deskID("one"), deskID("two"): "/records/" + deskID("two"), "a=b": "/records/" + deskID("a=b"),
			"k&scope=acme": "/records/" + checkoutID.String(),
		} {
			header, _ := v.send(http.StatusSeeOther, "/search?q="+query, nil)
			assert.Equal(t, want, header.Get("Location"), query)
		}
		assert.Contains(t, v.read("/search?q=A-2"), "Which do you mean?")
		assert.Contains(t, v.read("/search?q=A-9"), "cannot say")
		assert.Contains(t, v.read("/find?q=invoice=A-9"), "cannot say")
		assert.Contains(t, v.read("/find?q=invoice=A-1"), "Yes, it was done more than once: 2 attempts, 2 effects.")
		v.send(400, "/find?q=a=1+a=2", nil)
		v.send(400, "/report?since=never", nil)
		v.send(404, "/records/"+deskID("none"), nil)
		v.send(404, "/records/x", nil)
	})
}

func TestPagesShowCallersTextAsTextAndNoSavedBody(t *testing.T) {
	d := sqliteDesk(t)
	d.post("/<i>", "k", "<i>\u202e", func(w http.ResponseWriter, _ *http.Request) { http.Error(w, "card 4242", http.StatusPaymentRequired) })
	d.pay("lost", "<i>\u202e", 0)
	v := d.console()
	for _, path := range []string{"/", "/records/" + deskID("k"), "/find?q=invoice=" + url.QueryEscape("<i>\u202e")} {
		assert.Contains(t, v.read(path), `<i>\u202e`, path)
		assert.NotRegexp(t, "<i>|card 4242", v.get(path), path)
	}
}

func TestTheFormSettlesOnlyTheAttemptThatWasShown(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 0)
	v, id, first := d.console(), deskID("k"), d.attempt("k")
	for field, want := range map[string]string{"attempt": "does not name the attempt", "outcome": "Say whether", "reason": "Give a reason", "by": "Give your name"} {
		form := decision(first, "happened")
		form.Set(field, " ")
		assert.Contains(t, v.settle(400, id, form), want)
	}
	assert.Contains(t, d.console("--read-only").settle(403, id, decision(first, "happened")), "read-only")
	assert.NotContains(t, d.console("--read-only").get("/records/"+id), `method="post"`)
	assert.NotContains(t, d.text("show", id), "resolved")

	assert.Contains(t, pageText(v.settle(200, id, decision(first, "did-not-happen"))), "The next retry runs. The attempt may still land")
	another := decision(first, "did-not-happen")
	another.Set("by", "lee")
	assert.Contains(t, v.settle(409, id, another), "someone has freed it")
	d.pay("k", "A-1", 0)
	again := v.settle(409, id, another)
	assert.Contains(t, again, "the bank says so")
	assert.NotContains(t, again, " checked")

	form := decision(d.attempt("k"), "happened")
	form["status"], form["body"] = []string{"201"}, []string{`{"payment":881}`}
	v.settle(200, id, form)
	replay := d.pay("k", "A-1", 500)
	assert.Equal(t, `201 {"payment":881}`, fmt.Sprint(replay.Code, " ", replay.Body))
	assert.Contains(t, d.text("show", id), "by dana, reason: the bank says so")
}

func TestARecordLeadsToItsLostStep(t *testing.T) {
	d := sqliteDesk(t)
	d.checkout("k", "charge", 201)
	v := d.console()
	assert.Contains(t, v.read("/records/"+checkoutID.String()), "Step 2: charge may have had its effect. Settle that step")
	steps, err := d.guard.Steps(t.Context(), checkoutID)
	require.NoError(t, err)
	assert.Contains(t, v.read("/records/"+steps[1].ID.String()), "Step 2: charge, of this call")
	assert.Contains(t, v.settle(200, steps[1].ID.String(), decision(steps[1].Attempt, "did-not-happen")), "runs this step")
	assert.Equal(t, 201, d.checkout("k", "", 201))
}

func TestTheConsoleMakesDoWithAStoreOrAJournal(t *testing.T) {
	journal := "file:" + filepath.Join(t.TempDir(), "journal.jsonl")
	d := newDesk(t, "sqlite:"+filepath.Join(t.TempDir(), "idem.db"), journal)
	d.pay("k", "A-1", 0)
	d.opts.Journal = "off"
	v := d.console()
	assert.Contains(t, v.read("/"), "1 write needs a decision")
	assert.Contains(t, v.read("/records/"+deskID("k")), "Without a journal")

	d.opts.Store, d.opts.Journal = "redis://user:hunter2@127.0.0.1:port", journal
	v = d.console()
	assert.Contains(t, v.read("/"), "What needs a decision is not known")
	assert.NotContains(t, v.read("/"), "hunter2")
	assert.Contains(t, v.read("/find?q=invoice=A-1"), "1 attempt, 0 or 1 effect")
}

func TestTheConsoleSealsAsResolveDoes(t *testing.T) {
	plain := sqliteDesk(t)
	plain.pay("before", "A-1", 0)
	t.Setenv(backend.KeysVariable, strings.Repeat("5a", 32))
	d := newDesk(t, plain.opts.Store, "")
	var err error
	d.guard, err = idempotency.New(d.backend.Store, idempotency.Config{
		Journal: d.backend.Journal, Keyring: d.backend.Keyring, Logger: slog.New(slog.DiscardHandler), StoreTimeout: time.Minute,
	})
	require.NoError(t, err)
	d.pay("k", "A-2", 0)
	d.console().settle(200, deskID("k"), decision(d.attempt("k"), "happened"))
	assert.Equal(t, 200, d.pay("k", "A-2", 500).Code)

	t.Setenv(backend.KeysVariable, "")
	require.NoError(t, os.Unsetenv(backend.KeysVariable))
	keyless, form := d.console(), decision(d.attempt("before"), "happened")
	assert.Contains(t, keyless.read("/records/"+deskID("k")), "Unreadable")
	assert.Contains(t, keyless.settle(500, deskID("before"), form), "servers seal")
	d.console("--seal=false").settle(200, deskID("before"), form)
}

func TestTheConsoleAnswersOnlyItsOwnUsersHostAndSite(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 0)
	v, form := d.console("--host", "idem.example"), decision(d.attempt("k"), "happened")
	stranger := v.with("Authorization")
	for _, path := range []string{"/", "/?json", "/stats", "/report", "/search?q=k", "/find?q=invoice=A-1", "/records/" + deskID("k"), "/?token=", "/?token=wrong"} {
		_, body := stranger.send(401, path, nil)
		assert.NotContains(t, body, "/pay")
	}
	stranger.settle(401, deskID("k"), form)
	v.with("Authorization", "Bearer "+d.console().token).send(401, "/", nil)

	header, _ := stranger.send(303, "/?token="+v.token, nil)
	cookie, err := http.ParseSetCookie(header.Get("Set-Cookie"))
	require.NoError(t, err)
	assert.True(t, cookie.HttpOnly)
	assert.Contains(t, header.Get("Content-Security-Policy"), "default-src 'none'")
	stranger.with("Cookie", cookie.Name+"="+cookie.Value).get("/")
	stranger.send(303, "/sign-in", url.Values{"token": {v.token}})

	for host, status := range map[string]int{"localhost:9": 200, "[::1]:9": 200, "IDEM.example": 200, "other.example": 421, "localhost.example": 421} {
		v.with("Host", host).send(status, "/", nil)
	}
	elsewhere := v.with("Sec-Fetch-Site", "cross-site")
	elsewhere.with("Sec-Fetch-Dest", "image").send(403, "/", nil)
	elsewhere.with("Sec-Fetch-Dest", "document").get("/")
	elsewhere.with("Sec-Fetch-Dest", "document").settle(403, deskID("k"), form)
	v.with("Origin", "http://other.example").settle(403, deskID("k"), form)
	assert.NotContains(t, d.text("show", deskID("k")), "resolved")
}

func TestASignInProxyNamesWhoSettles(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 0)
	v := d.console("--user-header", "x-user")
	v.send(403, "/", nil)
	v.with("X-User", "a", "b").send(403, "/", nil)
	v.with("X-User", "lee@example.com").settle(200, deskID("k"), decision(d.attempt("k"), "happened"))
	assert.Contains(t, d.text("show", deskID("k")), "by lee@example.com,")

	const token = "a token from the environment"
	t.Setenv("IDEM_CONSOLE_TOKEN", token)
	both := d.console("--user-header", "x-user")
	assert.Empty(t, both.token, "it is not printed")
	both.with("X-User", "lee").send(401, "/", nil)
	both.with("Authorization", "Bearer "+token).send(403, "/", nil)
	both.with("X-User", "lee").with("Authorization", "Bearer "+token).get("/")
}

func TestTheConsoleDoesNotStartUnprotected(t *testing.T) {
	// Without a store it cannot come to listen, whatever else it accepts.
	d := &desk{t: t, opts: backend.Options{Store: "sqlite:" + filepath.Join(t.TempDir(), "none.db")}}
	refusal := func(args ...string) string {
		_, stderr := d.idem(2, append([]string{"console"}, args...)...)
		return stderr
	}
	assert.Contains(t, refusal(), "no such file")
	assert.Contains(t, refusal("--listen", ":0"), "IDEM_CONSOLE_TOKEN")
	assert.Contains(t, refusal("--user-header", ""), "a header's name")
	assert.Contains(t, refusal("--host", "https://idem.example"), "a name alone")
	t.Setenv("IDEM_CONSOLE_TOKEN", "short")
	assert.Contains(t, refusal(), "too short")
}
