//go:build unix

package main_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A bank counts its payments, and fails as the header Fault says: after it has
// paid, unless that is "lose".
type bank struct {
	*httptest.Server
	stalled, resume chan struct{}

	mu   sync.Mutex
	paid map[string]int
}

func newBank(t testing.TB) *bank {
	b, mux := &bank{paid: map[string]int{}, stalled: make(chan struct{}, 1), resume: make(chan struct{})}, http.NewServeMux()
	mux.HandleFunc("POST /", b.pay)
	mux.HandleFunc("GET /v1/payments/by-invoice/{invoice}", func(w http.ResponseWriter, r *http.Request) {
		if b.count(r.PathValue("invoice")) == 0 {
			w.WriteHeader(http.StatusNotFound)
		}
		io.WriteString(w, "found")
	})
	mux.HandleFunc("GET /events", func(w http.ResponseWriter, r *http.Request) {
		w.(http.Flusher).Flush()
		<-r.Context().Done()
	})
	mux.HandleFunc("GET /socket", func(w http.ResponseWriter, _ *http.Request) {
		conn, rw, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		io.Copy(conn, rw)
	})
	b.Server = httptest.NewServer(mux)
	t.Cleanup(b.Close)
	return b
}

func (b *bank) pay(w http.ResponseWriter, r *http.Request) {
	var payment struct{ Invoice string }
	body, _ := io.ReadAll(r.Body)
	json.Unmarshal(body, &payment)
	// Like a retry count, a header with such a name may differ between the attempts of one caller.
	if r.Header.Get("Fault-Of-Attempt") == "lose" {
		panic(http.ErrAbortHandler)
	}
	b.mu.Lock()
	b.paid[payment.Invoice]++
	n := b.paid[payment.Invoice]
	b.mu.Unlock()
	switch r.Header.Get("Fault-Of-Attempt") {
	case "truncate":
		io.WriteString(w, "paym")
		w.(http.Flusher).Flush()
		fallthrough
	case "drop":
		panic(http.ErrAbortHandler)
	case "stall":
		b.stalled <- struct{}{}
		select {
		case <-b.resume:
		case <-r.Context().Done():
		}
	}
	w.WriteHeader(http.StatusCreated)
	fmt.Fprint(w, "payment ", n)
}

func (b *bank) count(invoice string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.paid[invoice]
}

// oneShot never re-sends a request.
var oneShot = &http.Transport{DisableKeepAlives: true}

// callProxy returns the status and then the guard's code or the body, or else the error.
func callProxy(method, url, body string, headers ...string) string {
	req, _ := http.NewRequest(method, url, strings.NewReader(body))
	for _, h := range headers {
		name, value, _ := strings.Cut(h, ": ")
		req.Header.Add(name, value)
	}
	resp, err := oneShot.RoundTrip(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return err.Error()
	}
	if code := resp.Header.Get("Idempotency-Error"); code != "" {
		text = []byte(code)
	}
	return fmt.Sprintf("%d %s", resp.StatusCode, text)
}

func payKeyed(idem *testenv.Idem, invoice, fault string) string {
	return callProxy("POST", idem.URL+"/v1/payments", `{"invoice":"`+invoice+`"}`, "Idempotency-Key: "+invoice, "Fault-Of-Attempt: "+fault)
}

func TestProxyReplaysAfterAKillWithNoSetUp(t *testing.T) {
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	idem := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL)
	assert.Equal(t, "201 payment 1", payKeyed(idem, "done", ""))
	assert.Equal(t, "201 payment 1", payKeyed(idem, "done", ""))
	for _, fault := range []string{"drop", "truncate"} {
		assert.Equal(t, "500 outcome_unknown", payKeyed(idem, fault, fault))
	}
	go payKeyed(idem, "running", "stall")
	<-b.stalled
	idem.Kill()

	assert.FileExists(t, filepath.Join(dir, "idem.db"))
	idem = testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL, "--wait", "0")
	for invoice, want := range map[string]string{
		"done": "201 payment 1", "drop": "outcome_unknown", "truncate": "outcome_unknown", "running": "in_progress|outcome_unknown",
	} {
		assert.Regexp(t, want, payKeyed(idem, invoice, ""))
		assert.Equal(t, 1, b.count(invoice), invoice)
	}
}

func TestProxyCallsAStalledWriteUnknown(t *testing.T) {
	t.Parallel()
	b := newBank(t)
	idem := testenv.StartIdem(t, t.TempDir(), "proxy", "--upstream", b.URL, "--store", "memory", "--journal", "off", "--timeout", "2s")
	assert.Equal(t, "500 outcome_unknown", payKeyed(idem, "A-7", "stall"))
	assert.Equal(t, "500 outcome_unknown", payKeyed(idem, "A-7", ""))
	assert.Equal(t, 1, b.count("A-7"))
}

const paymentsConfig = `scope: {header: X-Tenant-Id}   # or, for one caller: scope: single
routes:
  - match: POST /v1/payments
    intent: {fields: [supplier, invoice], ignore: [note]}
    ttl: 720h
    reconcile: {get: "/v1/payments/by-invoice/{invoice}?supplier={supplier}", found: ., absent: 404}  # never assumed: a mistyped path is a 404 too
  - match: POST /v1/emails
    intent: {}        # the whole request is the intent
    ttl: 10m
`

func TestProxyHasAKeylessCallerPayEachInvoiceOnce(t *testing.T) {
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(paymentsConfig), 0o600))
	idem := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL, "--config", "idem.yaml", "--wait", "1m")
	send := func(path, invoice, rest, fault string) string {
		return callProxy("POST", idem.URL+path, `{"supplier":"S","invoice":"`+invoice+`",`+rest+`}`, "X-Tenant-Id: acme", "Fault-Of-Attempt: "+fault)
	}

	var wg sync.WaitGroup
	for i := range 8 {
		wg.Go(func() {
			assert.Equal(t, "201 payment 1", send("/v1/payments", "A-7", fmt.Sprint(`"amount":5,"note":`, i), ""))
		})
	}
	wg.Wait()
	assert.Equal(t, "422 request_mismatch", send("/v1/payments", "A-7", `"amount":6`, ""))
	for _, fault := range []string{"drop", "truncate"} {
		assert.Equal(t, "500 outcome_unknown", send("/v1/payments", fault, `"amount":5`, fault))
		assert.Equal(t, "200 found", send("/v1/payments", fault, `"amount":5`, ""))
	}
	for range 2 {
		assert.Equal(t, "201 payment 1", send("/v1/emails", "mail", `"to":"a"`, ""))
	}
	for _, invoice := range []string{"A-7", "drop", "truncate", "mail"} {
		assert.Equal(t, 1, b.count(invoice), invoice)
	}
}

func TestProxyRunsALostWriteOnceTheLookUpShowsThatItNeverLanded(t *testing.T) {
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(paymentsConfig), 0o600))
	idem := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL, "--config", "idem.yaml",
		"--store", "memory", "--journal", "off", "--timeout", "2s", "--settle", "1ms")
	send := func(fault string) string {
		return callProxy("POST", idem.URL+"/v1/payments", `{"supplier":"S","invoice":"A-7"}`, "X-Tenant-Id: acme", "Fault-Of-Attempt: "+fault)
	}
	assert.Equal(t, "500 outcome_unknown", send("lose"))
	assert.Eventually(t, func() bool { return send("") == "201 payment 1" }, time.Minute, 100*time.Millisecond)
	assert.Equal(t, 1, b.count("A-7"))
}

func TestProxyDrainsWritesButNotStreamsOnSIGTERM(t *testing.T) {
	t.Parallel()
	b, dir := newBank(t), t.TempDir()
	idem := testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL, "--admin", "127.0.0.1:0", "--grace", "10ms")

	conn, err := net.Dial("tcp", strings.TrimPrefix(idem.URL, "http://"))
	require.NoError(t, err)
	defer conn.Close()
	io.WriteString(conn, "GET /socket HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
	socket := bufio.NewReader(conn)
	resp, err := http.ReadResponse(socket, nil)
	require.NoError(t, err)
	require.Equal(t, 101, resp.StatusCode)
	io.WriteString(conn, "ping\n")
	echo, _ := socket.ReadString('\n')
	assert.Equal(t, "ping\n", echo)

	events, err := (&http.Client{Transport: oneShot}).Get(idem.URL + "/events")
	require.NoError(t, err)
	answer := make(chan string)
	go func() { answer <- payKeyed(idem, "A-7", "stall") }()
	<-b.stalled

	require.NoError(t, idem.Signal(syscall.SIGTERM))
	_, err = io.ReadAll(events.Body)
	require.Error(t, err, "the stream must not look whole")
	_, err = socket.ReadByte()
	require.Error(t, err)
	assert.Equal(t, "503 draining\n", callProxy("GET", idem.AdminURL+"/readyz", ""))
	close(b.resume)
	assert.Equal(t, "201 payment 1", <-answer)
	assert.Zero(t, idem.ExitCode())

	idem = testenv.StartIdem(t, dir, "proxy", "--upstream", b.URL)
	assert.Equal(t, "201 payment 1", payKeyed(idem, "A-7", ""))
}

func TestProxyCountsUnguardedWritesAndLogsNoPassword(t *testing.T) {
	t.Parallel()
	b := newBank(t)
	idem := testenv.StartIdemWithEnv(t, t.TempDir(), []string{
		"IDEM_UPSTREAM=" + strings.Replace(b.URL, "//", "//me:hunter2@", 1) + "?token=hunter2", "IDEM_STORE=memory", "IDEM_ADMIN=127.0.0.1:0",
	}, "proxy")
	payKeyed(idem, "A-7", "drop")
	for range 3 {
		callProxy("POST", idem.URL+"/v1/payments?password=hunter2", "{}")
	}
	assert.Equal(t, "200 ok\n", callProxy("GET", idem.AdminURL+"/healthz", ""))
	assert.Equal(t, "200 ok\n", callProxy("GET", idem.AdminURL+"/readyz", ""))
	assert.EventuallyWithT(t, func(t *assert.CollectT) {
		metrics := callProxy("GET", idem.AdminURL+"/metrics", "")
		assert.Contains(t, metrics, "\nidempotency_unguarded_writes_total 3\n")
		assert.Regexp(t, `\nidempotency_attempts_total\{.*verdict="unknown".*\} 1\n`, metrics)
	}, 30*time.Second, 10*time.Millisecond)

	require.NoError(t, idem.Signal(syscall.SIGTERM))
	assert.Zero(t, idem.ExitCode())
	assert.Equal(t, 1, strings.Count(idem.Log(), "passed unguarded"))
	assert.NotContains(t, idem.Log(), "hunter2")
}

func TestProxyReplaysAfterAKillOnASharedStore(t *testing.T) {
	t.Parallel()
	for name, store := range map[string]func(*testing.T) string{
		"redis":    func(t *testing.T) string { return "redis://" + testenv.StartRedis(t).Addr },
		"postgres": func(t *testing.T) string { return testenv.StartPostgres(t).URL },
	} {
		t.Run(name, func(t *testing.T) {
			b := newBank(t)
			args := []string{"proxy", "--upstream", b.URL, "--store", store(t)}
			idem := testenv.StartIdem(t, t.TempDir(), args...)
			assert.Equal(t, "201 payment 1", payKeyed(idem, "done", ""))
			assert.Equal(t, "500 outcome_unknown", payKeyed(idem, "drop", "drop"))
			idem.Kill()
			assert.Equal(t, name == "redis", strings.Contains(idem.Log(), "--journal postgres://"))

			idem = testenv.StartIdem(t, t.TempDir(), args...)
			assert.Equal(t, "201 payment 1", payKeyed(idem, "done", ""))
			assert.Equal(t, "500 outcome_unknown", payKeyed(idem, "drop", ""))
			assert.Equal(t, []int{1, 1}, []int{b.count("done"), b.count("drop")})
		})
	}
}

func TestMCPBindsACallToANamedCredential(t *testing.T) {
	t.Parallel()
	var calls atomic.Int32
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var request struct {
			ID     json.RawMessage
			Method string
		}
		json.NewDecoder(r.Body).Decode(&request)
		result := `{"tools":[{"name":"send"}]}`
		if request.Method == "tools/call" {
			calls.Add(1)
			result = `{"content":[{"type":"text","text":"receipt-1"}]}`
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"jsonrpc":"2.0","id":%s,"result":%s}`, request.ID, result)
	}))
	t.Cleanup(server.Close)
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte("credentials: [X-Auth-Token]"), 0o600))
	idem := testenv.StartIdem(t, dir, "mcp", "--upstream", server.URL, "--config", "idem.yaml", "--store", "memory", "--journal", "off")
	call := func(token string) string {
		return callProxy("POST", idem.URL, `{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"send"}}`,
			"Content-Type: application/json", "X-Auth-Token: "+token)
	}
	assert.Contains(t, call("alice"), "receipt-1")
	assert.Contains(t, call("alice"), "receipt-1")
	assert.Contains(t, call("bob"), "caller_mismatch")
	assert.EqualValues(t, 1, calls.Load())
}
