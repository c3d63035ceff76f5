package console

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

const shopConfig = `scope: {header: X-Tenant}
routes:
  - match: POST /pay
    labels: [invoice, email, amount, order]
  - match: POST /batch
    labels: [invoices]
  - match: POST /trial
    shadow: true
`

// A shop has a named proxy with several tenants, and a person at its console.
type shop struct {
	browser
	dir            string
	flags          []string
	proxy, console *testenv.Idem
}

func openShop(b browser, flags ...string) *shop {
	b.t.Helper()
	s := &shop{browser: b, dir: b.t.TempDir(), flags: flags}
	bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusCreated)
	}))
	b.t.Cleanup(bank.Close)
	require.NoError(b.t, os.WriteFile(filepath.Join(s.dir, "idem.yaml"), []byte(shopConfig), 0o600))
	s.proxy = testenv.StartIdem(b.t, s.dir, append([]string{"proxy", "--upstream", bank.URL, "--config", "idem.yaml", "--name", "billing"}, flags...)...)
	s.console = testenv.StartIdem(b.t, s.dir, append([]string{"console", "--listen", "127.0.0.1:0"}, flags...)...)
	s.signIn()
	return s
}

func (s *shop) signIn() {
	s.load(chromedp.Navigate(regexp.MustCompile(`http://\S+token=\S+`).FindString(s.console.Log())))
}

// send makes a write that succeeds. Its key may be empty.
func (s *shop) send(tenant, path, key, body string) {
	s.t.Helper()
	r, err := http.NewRequestWithContext(s.t.Context(), http.MethodPost, s.proxy.URL+path, strings.NewReader(body))
	require.NoError(s.t, err)
	if r.Header = (http.Header{"X-Tenant": {tenant}, "Content-Type": {"application/json"}}); key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	resp, err := http.DefaultClient.Do(r)
	require.NoError(s.t, err)
	defer resp.Body.Close()
	io.Copy(io.Discard, resp.Body)
	require.Equal(s.t, http.StatusCreated, resp.StatusCode)
}

// search types into the box, and returns the heading of the page that follows.
func (s *shop) search(text string) string {
	s.t.Helper()
	evaluate[bool](s.browser, "document.querySelector('#q').value = '', document.querySelector('#q').focus(), true")
	require.Equal(s.t, http.StatusOK, s.load(chromedp.KeyEvent(text+kb.Enter)), text)
	return s.text("h1")
}

// settledText opens a page until what a selector matches has some text, as pages are counted in the background.
func (s *shop) settledText(path, selector, want string) {
	s.t.Helper()
	for range 300 {
		s.load(chromedp.Navigate(s.console.URL + path))
		text := strings.Join(strings.Fields(s.text(selector)), " ")
		if strings.Contains(text, "being counted") {
			time.Sleep(100 * time.Millisecond)
			continue
		}
		require.Contains(s.t, text, want, "it is not marked as being counted, so it must be current")
		return
	}
	s.t.Fatalf("%s is never counted", path)
}

func TestAPersonIsNeverGivenAWrongAnswer(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	for name, store := range map[string]func(*testing.T) string{
		"SQLite":     func(t *testing.T) string { return "sqlite:" + filepath.Join(t.TempDir(), "idem.db") },
		"PostgreSQL": func(t *testing.T) string { return testenv.StartPostgres(t).URL },
	} {
		t.Run(name, func(t *testing.T) {
			place := store(t)
			s := openShop(startBrowser(t), "--store", place)
			s.numbersAreCurrent()
			s.matchesAreGrouped()
			s.secondPaymentsAreFound()
			s.fallbacksAreShown(place)
			s.valuesAreFoundByLikeness()
			s.keysAndShortIDsAreEnough()
			s.theReportCountsEqualWrites()
		})
	}
}

func (s *shop) numbersAreCurrent() {
	for i := range 2 {
		s.send("acme", "/pay", fmt.Sprint("counted", i), "{}")
		s.settledText("/stats", "body", fmt.Sprintf("Writes %d ", i+1))
	}
	s.load(chromedp.Navigate(s.console.URL))
}

func (s *shop) matchesAreGrouped() {
	for _, invoice := range []string{"A-7", "A-8"} {
		s.send("acme", "/pay", "for "+invoice, `{"invoice":"`+invoice+`","email":"ann@example.com"}`)
	}
	assert.Contains(s.t, s.search("ann@example.com"), "which of 2 actions")
	assert.Regexp(s.t, `(?s)A-7.*No\. .*done once.*A-8.*No\. .*done once`, s.text("#actions"))
	assert.Zero(s.t, evaluate[int](s.browser, "document.querySelectorAll('.bad').length"))
}

func (s *shop) secondPaymentsAreFound() {
	for invoice, again := range map[string]struct{ path, key, body, answer, shown string }{
		"B-1": {"/pay", "", `{"invoice":"B-1"}`, "Yes", "It came without a key"},
		"C-1": {"/pay", "respelt", `{"invoice":"c-1"}`, "Maybe", "POST /pay"},
		"D-1": {"/batch", "batch", `{"invoices":["D-0","D-1"]}`, "Maybe", "POST /batch"},
		"E-1": {"/pay", "another", `{"invoice":"E-1"}`, "Yes", "POST /pay"},
	} {
		s.send("acme", "/pay", "for "+invoice, `{"invoice":"`+invoice+`"}`)
		s.send("acme", again.path, again.key, again.body)
		assert.Regexp(s.t, "^[^N].*2 attempts, 2 effects", s.search("invoice="+invoice))
		assert.Contains(s.t, s.text("#actions"), again.shown)

		assert.Regexp(s.t, "^"+again.answer, s.search("for "+invoice), "the first key's own page")
		assert.Contains(s.t, s.text("#others"), again.shown)
		assert.Zero(s.t, evaluate[int](s.browser, "document.querySelectorAll('.answer.good').length"))
	}
}

type sqlStore interface {
	idempotency.Store
	Journal() idempotency.Journal
}

// openStore opens a proxy's store as a Go program would.
func openStore(t *testing.T, place string) (store sqlStore) {
	t.Helper()
	driver, source := "pgx", place
	if path, ok := strings.CutPrefix(place, "sqlite:"); ok {
		driver, source = "sqlite", "file:"+path+"?_pragma=busy_timeout(5000)"
	}
	db, err := sql.Open(driver, source)
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	if driver == "sqlite" {
		store, err = sqlstore.NewSQLite(t.Context(), db, sqlstore.Config{})
	} else {
		store, err = sqlstore.NewPostgres(t.Context(), db, sqlstore.Config{})
	}
	require.NoError(t, err)
	return store
}

func (s *shop) fallbacksAreShown(place string) {
	store := openStore(s.t, place)
	g, err := idempotency.New(store, idempotency.Config{Journal: store.Journal(), Logger: slog.New(slog.DiscardHandler), StoreTimeout: time.Minute})
	require.NoError(s.t, err)
	task := idempotency.Task[map[string]string, int]{Name: "checkout", Key: "k", Params: map[string]string{"cart": "F-1"}, Labels: []string{"cart"}, Resume: time.Hour}
	_, _, err = idempotency.Do(s.t.Context(), g, task, func(ctx context.Context, _ map[string]string) (int, error) {
		idempotency.Step(ctx, idempotency.Task[int, int]{Name: "card"}, func(ctx context.Context, _ int) (int, error) {
			idempotency.Declare(ctx, idempotency.EffectDone)
			return 0, errors.New("the provider failed")
		})
		return idempotency.Step(ctx, idempotency.Task[int, int]{Name: "transfer"}, func(context.Context, int) (int, error) { return 1, nil })
	})
	require.NoError(s.t, err)
	assert.Contains(s.t, s.search("F-1"), "Maybe, as its call went on after a step")
	assert.Regexp(s.t, `(?s)Step 1: card.*may have had an effect.*Step 2: transfer`, s.text("#actions"))
}

func (s *shop) valuesAreFoundByLikeness() {
	s.send("acme", "/pay", "spelt", `{"invoice":"G-7","order":100245,"amount":500.00}`)
	for _, text := range []string{"g-7", `"G-7"`, "#100245", "500"} {
		assert.Equal(s.t, "No, it was done once: 1 attempt, 1 effect.", s.search(text), text)
	}
}

func (s *shop) keysAndShortIDsAreEnough() {
	s.send("acme", "/pay", "order-42", `{"invoice":"H-1"}`)
	s.send("zenith", "/pay", "order-43", `{"invoice":"H-1"}`)
	s.search("order-42")
	id := idempotency.RecordID("acme\n\nbilling", "order-42").String()
	assert.Contains(s.t, s.text("dl"), id)
	s.search(s.text(".timeline code"))
	assert.Contains(s.t, s.text("dl"), id)

	s.load(chromedp.Navigate(s.console.URL + "/search?" + url.Values{"q": {"H-1"}, "scope": {"zenith"}}.Encode()))
	assert.Equal(s.t, "No, it was done once: 1 attempt, 1 effect.", s.text("h1"))

	idem := testenv.BuildIdem(s.t)
	out, err := exec.Command(idem, append(append([]string{"run", "--name", "nightly", "--key", "january"}, s.flags...), "--", idem, "--help")...).CombinedOutput()
	require.NoError(s.t, err, "%s", out)
	s.search("january")
	assert.Contains(s.t, s.text("dl"), "nightly")
}

func (s *shop) theReportCountsEqualWrites() {
	for i := range 6 {
		s.send("acme", "/trial", fmt.Sprint("trial", i), fmt.Sprintf(`{"invoice":"T-%d"}`, i/2))
	}
	// Shadow mode journals after it has answered, and a proxy that stops waits for that.
	require.NoError(s.t, s.proxy.Signal(os.Interrupt))
	<-s.proxy.Exited()
	s.settledText("/report", "main", "Equal under a new key 3")
	assert.Contains(s.t, s.text("main"), "What the columns count")
	r, err := http.NewRequestWithContext(s.t.Context(), http.MethodGet, evaluate[string](s.browser, "document.querySelector('main a.button').href"), nil)
	require.NoError(s.t, err)
	r.Header.Set("Authorization", "Bearer "+regexp.MustCompile(`token=(\S+)`).FindStringSubmatch(s.console.Log())[1])
	download, err := http.DefaultClient.Do(r)
	require.NoError(s.t, err)
	defer download.Body.Close()
	config, err := io.ReadAll(download.Body)
	require.NoError(s.t, err)
	assert.Contains(s.t, download.Header.Get("Content-Disposition"), "idem.yaml")
	assert.Regexp(s.t, `labels.*invoice`, string(config))
}

func TestAConsoleSaysThatThereAreJournalsThatItCannotSee(t *testing.T) {
	t.Setenv("XDG_STATE_HOME", t.TempDir())
	for name, flags := range map[string]func(*testing.T) []string{
		"Redis": func(t *testing.T) []string { return []string{"--store", "redis://" + testenv.StartRedis(t).Addr} },
		"PostgreSQL": func(t *testing.T) []string {
			return []string{"--store", testenv.StartPostgres(t).URL, "--journal", "file:journal.jsonl"}
		},
	} {
		t.Run(name, func(t *testing.T) {
			b, flags := startBrowser(t), flags(t)
			first := openShop(b, flags...)
			first.send("acme", "/pay", "one", `{"invoice":"A-7"}`)
			assert.Contains(t, first.search("A-7"), "No, it was done once")

			second := openShop(b, flags...)
			second.send("acme", "/pay", "two", `{"invoice":"A-7"}`)
			for s, other := range map[*shop]*shop{first: second, second: first} {
				s.signIn()
				assert.Contains(t, s.search("A-7"), "Cannot tell, as there are journals that it cannot see")
				assert.Contains(t, s.text(".answer"), other.dir)
			}
		})
	}
}
