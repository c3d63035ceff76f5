//go:build unix

package main_test

import (
	"bufio"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestTwoAPIsShareAStoreByName(t *testing.T) {
	t.Parallel()
	a, b, dir := newBank(t), newBank(t), t.TempDir()
	operator := func(args ...string) string {
		cmd := exec.Command(testenv.BuildIdem(t), args...)
		cmd.Dir = dir
		out, _ := cmd.CombinedOutput()
		return string(out)
	}
	first := testenv.StartIdemWithEnv(t, dir, []string{"IDEM_NAME=stray"}, "proxy", "--upstream", strings.Replace(a.URL, "//", "//me:hunter2@", 1))
	assert.Equal(t, "201 payment 1", payKeyed(first, "A-7", ""))
	again := testenv.StartIdem(t, dir, "proxy", "--upstream", a.URL)
	assert.Equal(t, "201 payment 1", payKeyed(again, "A-7", ""))
	other := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL)
	assert.Equal(t, "409 caller_mismatch", payKeyed(other, "A-7", ""))
	assert.NotRegexp(t, "[0-9a-f]{32}", operator("list"))

	named := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL, "--name", "b")
	assert.Equal(t, "500 outcome_unknown", payKeyed(named, "A-7", "drop"))
	assert.Equal(t, 1, b.count("A-7"))
	id := regexp.MustCompile("[0-9a-f]{32}").FindString(operator("list", "--json"))
	assert.Contains(t, operator("show", id), "POST /v1/payments")
}

func TestAWriteLostOverTLSIsUnknown(t *testing.T) {
	if runtime.GOOS == "darwin" {
		t.Skip("macOS does not read SSL_CERT_FILE")
	}
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	secure, roots := httptest.NewTLSServer(b.Config.Handler), filepath.Join(dir, "roots.pem")
	defer secure.Close()
	require.NoError(t, os.WriteFile(roots, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw}), 0o600))
	idem := testenv.StartIdemWithEnv(t, dir, []string{"SSL_CERT_FILE=" + roots}, "proxy", "--upstream", secure.URL)
	assert.Equal(t, "201 payment 1", payKeyed(idem, "A-7", ""))
	assert.Equal(t, "500 outcome_unknown", payKeyed(idem, "A-8", "drop"))
	assert.Equal(t, 1, b.count("A-8"))
}

// startOnPipe runs a proxy from a shell, and closes its log once it listens.
func startOnPipe(t *testing.T, prelude, upstream string) (*testenv.Process, *testenv.Idem) {
	cmd := exec.Command("sh", "-c", prelude+`exec "$0" proxy --store memory --journal off --listen 127.0.0.1:0 --upstream "$1"`, testenv.BuildIdem(t), upstream)
	log, err := cmd.StderrPipe()
	require.NoError(t, err)
	defer log.Close()
	process := testenv.StartProcess(t, cmd)
	for lines := bufio.NewScanner(log); lines.Scan(); {
		if url := regexp.MustCompile(`url=(\S+)`).FindStringSubmatch(lines.Text()); url != nil {
			return process, &testenv.Idem{URL: url[1]}
		}
	}
	require.FailNow(t, "it did not listen")
	return nil, nil
}

func TestAHangUpDrainsEvenWhenTheLogHasGone(t *testing.T) {
	t.Parallel()
	if signal.Ignored(syscall.SIGHUP) { // under nohup; a child inherits an ignored signal, but not a caught one
		signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP)
	}
	b, answer := newBank(t), make(chan string)
	process, idem := startOnPipe(t, "", b.URL)
	go func() { answer <- payKeyed(idem, "A-7", "stall") }()
	<-b.stalled
	for strings.HasPrefix(callProxy("GET", idem.URL+"/v1/payments/by-invoice/A-7", ""), "200") {
		require.NoError(t, process.Signal(syscall.SIGHUP))
	}
	require.NoError(t, process.Signal(syscall.SIGHUP))
	close(b.resume)
	assert.Equal(t, "201 payment 1", <-answer)
	<-process.Exited()
}

func TestAnIgnoredHangUpStaysIgnored(t *testing.T) {
	t.Parallel()
	process, idem := startOnPipe(t, `trap "" HUP; `, newBank(t).URL)
	for i := range 20 {
		require.NoError(t, process.Signal(syscall.SIGHUP))
		require.Equal(t, "201 payment 1", payKeyed(idem, fmt.Sprint(i), ""))
	}
}

func TestEachGuardedToolCallCanHaveANewConnection(t *testing.T) {
	t.Parallel()
	var addresses sync.Map
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var m struct {
			ID     json.RawMessage
			Method string
		}
		body, _ := io.ReadAll(r.Body)
		json.Unmarshal(body, &m)
		_, reused := addresses.LoadOrStore(r.RemoteAddr, nil)
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"jsonrpc":"2.0","id":%s,"result":{"tools":[],"content":[{"type":"text","text":"reused %t"}]}}`, m.ID, reused)
	}))
	defer upstream.Close()
	idem := testenv.StartIdem(t, t.TempDir(), "mcp", "--upstream", upstream.URL, "--new-connections")
	for i := range 3 {
		call := fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"pay","arguments":{"n":%[1]d}}}`, i)
		assert.Contains(t, callProxy("POST", idem.URL, call, "Content-Type: application/json", "Accept: application/json, text/event-stream"), "reused false")
	}
}
