package console

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const config = `routes:
  - match: POST /v1/payments
    labels: [invoice, supplier, amount]
`

// An office pays invoices through a proxy, and has a console on the same store.
type office struct {
	t              *testing.T
	dir, link      string
	proxy, console *testenv.Idem
	payments       atomic.Int32 // at the bank
}

func openOffice(t *testing.T, dir string) *office {
	t.Helper()
	o := &office{t: t, dir: dir}
	bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		if o.payments.Add(1); r.URL.Query().Has("drop") {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(http.StatusCreated)
		io.WriteString(w, "the bank's receipt")
	}))
	t.Cleanup(bank.Close)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(config), 0o600))
	o.proxy = testenv.StartIdem(t, dir, "proxy", "--upstream", bank.URL, "--config", "idem.yaml")
	o.console = testenv.StartIdem(t, dir, "console", "--listen", "127.0.0.1:0")
	o.link = regexp.MustCompile(`http://\S+token=\S+`).FindString(o.console.Log())
	require.NotEmpty(t, o.link)
	return o
}

// pay returns the status. With the query "?drop" the bank pays, and its answer is lost.
func (o *office) pay(key, invoice, query string) int {
	o.t.Helper()
	body, _ := json.Marshal(map[string]string{"invoice": invoice, "supplier": "acme", "amount": "120.00"})
	r, err := http.NewRequestWithContext(o.t.Context(), http.MethodPost, o.proxy.URL+"/v1/payments"+query, strings.NewReader(string(body)))
	require.NoError(o.t, err)
	r.Header = http.Header{"Idempotency-Key": {key}, "Content-Type": {"application/json"}}
	resp, err := http.DefaultClient.Do(r)
	require.NoError(o.t, err)
	defer resp.Body.Close()
	io.Copy(io.Discard, resp.Body)
	return resp.StatusCode
}

func (o *office) resolutions(key string) (found []idempotency.Entry) {
	o.t.Helper()
	cmd := exec.Command(testenv.BuildIdem(o.t), "show", "--store", "sqlite:"+filepath.Join(o.dir, "idem.db"), "--key", key, "--json")
	out, err := cmd.Output()
	require.NoError(o.t, err)
	var story struct{ Attempts []idempotency.Entry }
	require.NoError(o.t, json.Unmarshal(out, &story))
	for _, e := range story.Attempts {
		if e.Reason != "" {
			found = append(found, e)
		}
	}
	return found
}

func TestAPersonFindsAnInvoiceAndSettlesAnUnknownOutcomeByKeyboard(t *testing.T) {
	b, o := startBrowser(t), openOffice(t, t.TempDir())
	require.Equal(t, http.StatusUnauthorized, b.load(chromedp.Navigate(o.console.URL)))
	require.Equal(t, http.StatusOK, b.load(chromedp.Navigate(o.link)))
	assert.Equal(t, o.console.URL+"/", evaluate[string](b, "location.href"))

	for range 3 {
		require.Equal(t, http.StatusCreated, o.pay("first", "A-7", ""))
	}
	require.GreaterOrEqual(t, o.pay("second", "A-8", "?drop"), 500)
	require.GreaterOrEqual(t, o.pay("second", "A-8", "?drop"), 500)

	b.tabTo("#q")
	b.load(chromedp.KeyEvent("A-7" + kb.Enter))
	assert.Equal(t, "No, it was done once: 3 attempts, 1 effect.", b.text("h1"))
	b.tabTo(".rows a")
	b.load(chromedp.KeyEvent(kb.Enter))
	assert.Contains(t, b.text("dl"), "A-7")
	assert.NotContains(t, b.text("body"), "receipt")

	b.tabTo("header nav a")
	b.load(chromedp.KeyEvent(kb.Enter))
	assert.Equal(t, "1 write needs a decision", b.text("h1"))
	assert.Contains(t, b.text("#decisions"), "A-8")
	b.tabTo("#decisions a")
	b.load(chromedp.KeyEvent(kb.Enter))
	assert.Contains(t, b.text("h1"), "2 attempts, 0 or 1 effect")
	assert.Contains(t, b.text("#early"), "may still land")
	shown := b.text("legend code")

	b.tabTo("[value=happened]")
	b.do(chromedp.KeyEvent(" "))
	b.tabTo("[name=reason]")
	b.do(chromedp.KeyEvent("payment 881 is on the statement"))
	b.tabTo("[name=by]") // which selects the name that is there
	require.Equal(t, http.StatusOK, b.load(chromedp.KeyEvent("dana"+kb.Enter)))
	assert.Equal(t, "Settled as happened, by dana.", b.text("h1"))
	b.tabTo("#record")
	b.load(chromedp.KeyEvent(kb.Enter))
	assert.Contains(t, b.text(".timeline"), "Settled as happened by dana")

	journaled := o.resolutions("second")
	require.Len(t, journaled, 1)
	assert.Equal(t, idempotency.VerdictResolvedHappened, journaled[0].Verdict)
	assert.Equal(t, "dana", journaled[0].By)
	assert.Equal(t, "payment 881 is on the statement", journaled[0].Reason)
	assert.Equal(t, shown, journaled[0].Replaces)
	assert.Equal(t, http.StatusOK, o.pay("second", "A-8", "?drop"))
	assert.EqualValues(t, 2, o.payments.Load())
}

func TestPagesFitAPhoneFollowDarkModeAndShowMarkupAsText(t *testing.T) {
	b, o := startBrowser(t), openOffice(t, t.TempDir())
	invoice := "<em>" + strings.Repeat("W", 200) + "</em>"
	o.pay("long", invoice, "?drop")
	b.do(chromedp.EmulateViewport(360, 740, chromedp.EmulateMobile))
	b.load(chromedp.Navigate(o.link))
	assert.Contains(t, b.text("#decisions"), invoice)

	for _, path := range []string{"/", "/find?q=supplier=acme", "/search?q=long", "/search?q=nothing", "/report"} {
		require.Equal(t, http.StatusOK, b.load(chromedp.Navigate(o.console.URL+path)), path)
		assert.Equal(t, 360, evaluate[int](b, "document.documentElement.scrollWidth"), path)
		assert.Zero(t, evaluate[int](b, "document.querySelectorAll('em').length"), path)
	}
	for scheme, dark := range map[string]bool{"light": false, "dark": true} {
		b.prefer(scheme)
		var red int
		_, err := fmt.Sscanf(evaluate[string](b, "getComputedStyle(document.body).backgroundColor"), "rgb(%d", &red)
		require.NoError(t, err)
		assert.Equal(t, dark, red < 128, scheme)
	}
}
