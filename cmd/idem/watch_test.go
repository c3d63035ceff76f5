//go:build unix

package main_test

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const watchedPayments = `
scope: single
routes:
  - match: POST /v1/payments
    intent: {fields: [invoice]}
    reconcile: {get: "/v1/payments/by-invoice/{invoice}", found: ., absent: 404, background: true, headers_from_env: {Authorization: BANK_AUTH}}
`

type chatNotice struct {
	Text, Finding string
	Count         int
	Record        struct{ Fields map[string]string }
}

// newChat returns a webhook that turns its first notice away.
func newChat(t *testing.T) (url string, next func() chatNotice) {
	var posts atomic.Int32
	notices := make(chan chatNotice, 100)
	chat := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if posts.Add(1) == 1 {
			panic(http.ErrAbortHandler)
		}
		var n chatNotice
		assert.NoError(t, json.NewDecoder(r.Body).Decode(&n))
		notices <- n
	}))
	t.Cleanup(chat.Close)
	return chat.URL + "/hunter2", func() (n chatNotice) {
		select {
		case n = <-notices:
		case <-time.After(30 * time.Second):
			require.FailNow(t, "no notice came")
		}
		return n
	}
}

func startWatching(t *testing.T, dir, config, upstream, chat string, flags ...string) *testenv.Idem {
	require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(config), 0o600))
	return testenv.StartIdemWithEnv(t, dir, []string{"IDEM_NOTIFY=" + chat, "BANK_AUTH=Bearer hunter2\n"}, append([]string{
		"proxy", "--upstream", upstream, "--config", "idem.yaml", "--lease", "1s", "--watch", "100ms", "--admin", "127.0.0.1:0",
	}, flags...)...)
}

func soon(t *testing.T, ok func() bool) {
	t.Helper()
	require.Eventually(t, ok, 30*time.Second, 20*time.Millisecond)
}

func metricsOf(idem *testenv.Idem) string {
	return callProxy("GET", regexp.MustCompile(`admin=(\S+)`).FindStringSubmatch(idem.Log())[1]+"/metrics", "")
}

func TestAKilledProxyFindsThePaymentWithNoRetryAndPostsANotice(t *testing.T) {
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodGet {
			assert.Equal(t, "Bearer hunter2", r.Header.Get("Authorization"))
			assert.NotContains(t, r.Header, "X-Forwarded-For")
		}
		b.Config.Handler.ServeHTTP(w, r)
	}))
	t.Cleanup(upstream.Close)
	chat, next := newChat(t)
	idem := startWatching(t, dir, watchedPayments, upstream.URL, chat)
	go payKeyed(idem, "A-7", "stall")
	<-b.stalled
	idem.Kill()

	idem = startWatching(t, dir, watchedPayments, upstream.URL, chat)
	n := next()
	assert.Equal(t, "happened", n.Finding)
	assert.Contains(t, n.Text, "invoice=A-7")
	soon(t, func() bool { return strings.Contains(idem.Log(), "found a lost attempt's result") })
	soon(t, func() bool { return strings.Contains(metricsOf(idem), "\nidempotency_unsettled 0\n") })
	assert.Equal(t, "200 found", payKeyed(idem, "A-7", ""))
	assert.Equal(t, 1, b.count("A-7"))
	assert.Equal(t, 1, strings.Count(idem.Log(), "a record is unsettled"))
	assert.NotContains(t, idem.Log(), "hunter2")
}

func TestAFleetPostsOneMessageForABurst(t *testing.T) {
	t.Parallel()
	const config = "scope: single"
	b, dir := newBank(t), t.TempDir()
	idem := startWatching(t, dir, config, b.URL, "", "--watch", "0")
	for i := range 20 {
		require.Equal(t, "500 outcome_unknown", payKeyed(idem, "A-"+strconv.Itoa(i), "drop"))
	}
	chat, next := newChat(t)
	for range 3 {
		startWatching(t, dir, config, b.URL, chat)
	}
	assert.Equal(t, 20, next().Count)

	require.Equal(t, "500 outcome_unknown", payKeyed(idem, "B-1", "drop"))
	n := next()
	assert.Zero(t, n.Count)
	assert.Contains(t, n.Text, "B-1")
}

func TestABackgroundLookUpIsOnlyForItsOwnWholeRecords(t *testing.T) {
	t.Parallel()
	named := strings.Replace(watchedPayments, "{fields", "{name: pay, fields", 1)
	for name, c := range map[string]struct {
		before, after, proxyName, finding string
		moved                             bool
	}{
		"a named intent":   {before: named, after: named, finding: "happened"},
		"another proxy":    {before: named, after: named, proxyName: "other", finding: "unknown"},
		"another upstream": {before: named, after: named, moved: true, finding: "unknown"},
		"another scope":    {before: "scope: {header: Fault-Of-Attempt}\nroutes: [{match: /, labels: [invoice]}]", after: watchedPayments, finding: "unknown"},
		"another route":    {before: watchedPayments, after: strings.Replace(watchedPayments, "POST /v1/payments", "/v1/", 1) + "  - match: /v1/payments", finding: "unknown"},
		"no field":         {before: "scope: single", after: watchedPayments, finding: "unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, dir := newBank(t), t.TempDir()
			idem := startWatching(t, dir, c.before, b.URL, "", "--watch", "0")
			require.Equal(t, "500 outcome_unknown", payKeyed(idem, "A-7", "drop"))
			idem.Kill()

			upstream, flags := b.URL, []string(nil)
			if c.proxyName != "" {
				flags = []string{"--name", c.proxyName}
			}
			if c.moved {
				upstream += "/v2"
			}
			chat, next := newChat(t)
			idem = startWatching(t, dir, c.after, upstream, chat, flags...)
			assert.Equal(t, c.finding, next().Finding)
			if c.finding == "unknown" {
				assert.Contains(t, metricsOf(idem), "\nidempotency_unsettled 1\n")
			}
		})
	}
}

func TestAKilledProxyResumesUnderTheSameKey(t *testing.T) {
	t.Parallel()
	const config = "scope: single\nroutes: [{match: /, intent: {}, resume: 1h}]"
	var first sync.Once
	keys, dir := make(chan string, 10), t.TempDir()
	upstream := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		keys <- r.Header.Get("Idempotency-Key")
		first.Do(func() { <-r.Context().Done() })
	}))
	t.Cleanup(upstream.Close)
	idem := startWatching(t, dir, config, upstream.URL, "")
	go payKeyed(idem, "A-7", "")
	key := <-keys
	idem.Kill()
	restarted := startWatching(t, dir, config, upstream.URL, "")
	soon(t, func() bool { return payKeyed(restarted, "A-7", "") == "200 " })
	assert.Equal(t, key, <-keys)
	assert.Len(t, key, 32)
}

func TestWhatAWatcherOrAWindowLacksIsSaidBeforeTheStart(t *testing.T) {
	t.Parallel()
	upstream := newBank(t).URL
	for _, c := range []struct{ config, flags, want string }{
		{watchedPayments, "", "$BANK_AUTH"},
		{watchedPayments, "--journal off", "--journal is off"},
		{"routes: [{match: /, resume: 10m}]", "--timeout 10m", "more than the timeout plus the lease"},
		{"routes: []", "--notify chat/hunter2", "--notify: want"},
		{"routes: []", "--watch 0 --notify " + upstream + "/hunter2", "no notice would be sent"},
		{"routes: []", "--watch -1s", "--watch is"},
	} {
		cmd := exec.Command(testenv.BuildIdem(t), strings.Fields("proxy --listen 127.0.0.1:0 --config idem.yaml --upstream "+upstream+" "+c.flags)...)
		cmd.Dir, cmd.Env = t.TempDir(), []string{}
		require.NoError(t, os.WriteFile(filepath.Join(cmd.Dir, "idem.yaml"), []byte(c.config), 0o600))
		out, err := cmd.CombinedOutput()
		require.Error(t, err)
		assert.Contains(t, string(out), c.want)
		assert.NotContains(t, string(out), "hunter2")
		assert.NoFileExists(t, filepath.Join(cmd.Dir, "idem.db"))
	}
}

func TestAStdioServerWatchesAndKeepsTheWebhookFromItsChild(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	idem := startWatching(t, dir, "routes: []", newBank(t).URL, "", "--watch", "0")
	require.Equal(t, "500 outcome_unknown", payKeyed(idem, "A-7", "drop"))
	chat, next := newChat(t)
	cmd := exec.Command(testenv.BuildIdem(t), "mcp", "--name", "mail", "--store", "sqlite:idem.db", "--watch", "100ms", "--", "sh", "-c", "env >seen; exec cat")
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "IDEM_NOTIFY="+chat)
	host, err := cmd.StdinPipe()
	require.NoError(t, err)
	process := testenv.StartProcess(t, cmd)
	assert.Equal(t, "unknown", next().Finding)
	host.Close()
	<-process.Exited()
	seen, err := os.ReadFile(filepath.Join(dir, "seen"))
	require.NoError(t, err)
	assert.False(t, strings.Contains(string(seen), "hunter2"), "the child has the URL")
}

func TestAlertRulesFireOnMetricsThatExist(t *testing.T) {
	t.Parallel()
	rules, err := os.ReadFile("../../deploy/alerts.yml")
	require.NoError(t, err)
	idem := startWatching(t, t.TempDir(), "routes: []", newBank(t).URL, "")
	for _, name := range regexp.MustCompile(`idempotency_\w+`).FindAllString(string(rules), -1) {
		soon(t, func() bool { return regexp.MustCompile(`\n` + name + `[ {]`).MatchString(metricsOf(idem)) })
	}
	promtool := testenv.Program(t, "promtool", "apt-get install prometheus")
	for _, args := range [][]string{{"check", "rules", "../../deploy/alerts.yml"}, {"test", "rules", "../../deploy/alerts_test.yml"}} {
		out, err := exec.Command(promtool, args...).CombinedOutput()
		assert.NoError(t, err, "%s", out)
	}
}
