//go:build unix

package main_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/app/report"
	"github.com/idempotency/idempotency/internal/testenv"
)

// An office does each write that reaches it. With the header Slow, it then keeps
// the answer back until the agent has given up.
type office struct {
	*httptest.Server
	slow chan chan struct{}

	mu   sync.Mutex
	done map[string]int // by the header Write, which no guard reads
}

func newOffice(t *testing.T) *office {
	o := &office{done: map[string]int{}, slow: make(chan chan struct{})}
	o.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		io.Copy(io.Discard, r.Body)
		o.mu.Lock()
		o.done[r.Header.Get("Write")]++
		o.mu.Unlock()
		if r.Header.Get("Slow") != "" {
			answer := make(chan struct{})
			o.slow <- answer
			select {
			case <-answer:
			case <-r.Context().Done():
			}
		}
		w.WriteHeader(http.StatusCreated)
		io.WriteString(w, r.Header.Get("Write"))
	}))
	t.Cleanup(o.Close)
	return o
}

// runAgent pays 30 invoices of one amount, and reminds 30 customers in the same words. It sends no
// keys. Every fourth write times out: it sends a reminder again as it was, and rewords a payment.
func runAgent(t *testing.T, o *office, idem *testenv.Idem, guarded bool) {
	clock := 0
	payment := func(n int, note string) string {
		clock++
		return fmt.Sprintf(`{"invoice":"A-%d","amount":500,"note":%q,"sent_at":%d}`, n, note, clock)
	}
	write := func(name, path string, timesOut bool, first, retry string) {
		if timesOut {
			ctx, giveUp := context.WithCancel(t.Context())
			req, _ := http.NewRequestWithContext(ctx, "POST", idem.URL+path, strings.NewReader(first))
			req.Header = http.Header{"Write": {name}, "Slow": {"yes"}}
			answers := make(chan chan struct{})
			go func() { answer := <-o.slow; giveUp(); answers <- answer }()
			_, err := oneShot.RoundTrip(req)
			require.ErrorIs(t, err, context.Canceled)
			if answer := <-answers; guarded { // a guard waits for it, while shadow mode hangs up as the agent did
				close(answer)
			}
			first = retry
		}
		require.Equal(t, "201 "+name, callProxy("POST", idem.URL+path, first, "Write: "+name))
	}
	for n := range 30 {
		write(fmt.Sprint("payment ", n), "/v1/payments", n%4 == 0, payment(n, "Paying your invoice"), payment(n, "Here is our payment"))
		const reminder = `{"text":"Please pay"}`
		write(fmt.Sprint("reminder ", n), fmt.Sprintf("/v1/customers/%d/reminders", n), n%4 == 1, reminder, reminder)
	}
}

func (o *office) duplicates() (n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, times := range o.done {
		n += times - 1
	}
	return n
}

func TestTheConfigThatShadowModeSuggestsStopsAnAgentsDuplicates(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	operator := func(args ...string) string {
		cmd := exec.Command(testenv.BuildIdem(t), args...)
		cmd.Dir = dir
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		t.Logf("idem %s\n%s", strings.Join(args, " "), out)
		return string(out)
	}

	before := newOffice(t)
	shadow := testenv.StartIdem(t, dir, "proxy", "--shadow", "--upstream", before.URL)
	runAgent(t, before, shadow, false)
	require.NoError(t, shadow.Signal(syscall.SIGTERM)) // it writes its last entries as it drains
	require.Zero(t, shadow.ExitCode())
	require.Equal(t, 16, before.duplicates())

	var r report.Report
	require.NoError(t, json.Unmarshal([]byte(operator("report", "--json")), &r))
	assert.Equal(t, report.Counts{Writes: 76, Repeats: 8, RepeatsAfterLost: 8, RepeatsWithoutKey: 8, ChangedRetries: 8}, r.Total)
	assert.Contains(t, operator("report"), "8 retries differed only in `note` and `sent_at`\n")

	require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(operator("report", "--suggest")), 0o600))
	assert.Equal(t, "idem.yaml is valid; routes: 2\n", operator("check", "idem.yaml"))

	after := newOffice(t)
	runAgent(t, after, testenv.StartIdem(t, dir, "proxy", "--config", "idem.yaml", "--upstream", after.URL), true)
	assert.Zero(t, after.duplicates())
	assert.Len(t, after.done, 60)
}
