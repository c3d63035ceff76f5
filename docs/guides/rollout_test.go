//go:build unix

package guides_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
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
		if r.Header.Get("Slow-Attempt") != "" {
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
func runAgent(t *testing.T, o *office, proxy string, guarded bool) {
	agent := &http.Transport{DisableKeepAlives: true} // it retries nothing by itself
	clock := 0
	payment := func(n int, note string) string {
		clock++
		return fmt.Sprintf(`{"invoice":"A-%d","amount":500,"note":%q,"sent_at":%d}`, n, note, clock)
	}
	write := func(name, path string, timesOut bool, first, retry string) {
		if timesOut {
			ctx, giveUp := context.WithCancel(t.Context())
			req, _ := http.NewRequestWithContext(ctx, "POST", "http://"+proxy+path, strings.NewReader(first))
			req.Header = http.Header{"Write": {name}, "Slow-Attempt": {"yes"}}
			answers := make(chan chan struct{})
			go func() { answer := <-o.slow; giveUp(); answers <- answer }()
			_, err := agent.RoundTrip(req)
			require.ErrorIs(t, err, context.Canceled)
			if answer := <-answers; guarded { // a guard waits for it, while shadow mode hangs up as the agent did
				close(answer)
			}
			first = retry
		}
		req, _ := http.NewRequestWithContext(t.Context(), "POST", "http://"+proxy+path, strings.NewReader(first))
		req.Header.Set("Write", name)
		res, err := agent.RoundTrip(req)
		require.NoError(t, err)
		defer res.Body.Close()
		body, _ := io.ReadAll(res.Body)
		require.Equal(t, "201 Created "+name, res.Status+" "+string(body))
	}
	for n := range 30 {
		write(fmt.Sprint("payment ", n), "/v1/payments", n%4 == 0, payment(n, "Paying your invoice"), payment(n, "Here is our payment"))
		const reminder = `{"text":"Please pay"}`
		write(fmt.Sprint("reminder ", n), fmt.Sprintf("/v1/customers/%d/reminders", n), n%4 == 1, reminder, reminder)
	}
}

func (o *office) forget() {
	o.mu.Lock()
	defer o.mu.Unlock()
	clear(o.done)
}

func (o *office) duplicates() (n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, times := range o.done {
		n += times - 1
	}
	return n
}

func TestTheRolloutGuideStopsAnAgentsDuplicates(t *testing.T) {
	t.Parallel()
	o := newOffice(t)
	r := follow(t, "rollout.md", o.URL)
	stop := r.serve(r.next("sh"))
	runAgent(t, o, r.proxy, false)
	stop() // it writes its last entries as it drains
	require.Equal(t, 16, o.duplicates())

	r.sees(r.run())
	var counted struct{ Total map[string]int }
	require.NoError(t, json.Unmarshal([]byte(r.output("idem report --json")), &counted))
	maps.DeleteFunc(counted.Total, func(_ string, n int) bool { return n == 0 })
	assert.Equal(t, map[string]int{"writes": 76, "repeats": 8, "repeats_after_lost_answer": 8, "repeats_without_key": 8, "changed_retries": 8}, counted.Total)

	assert.Equal(t, "idem.yaml is valid; routes: 2\n", r.run())
	assert.Regexp(t, `key from +intent\n(?s:.*)ignored +note, sent_at`, r.run())

	stop = r.serve(r.next("sh"))
	runAgent(t, o, r.proxy, false)
	stop()
	assert.Regexp(t, `POST /v1/payments +38 +8 +8 +0 +0 +0 +0`, r.run(), "the dry run knows the reworded retries")

	o.forget()
	guarded := func(script string, duplicates int) {
		stop = r.serve(script)
		runAgent(t, o, r.proxy, true)
		assert.Equal(t, duplicates, o.duplicates())
		assert.Len(t, o.done, 60)
		o.forget()
	}
	guarded("idem proxy --config idem.yaml --upstream "+o.URL, 8) // of the reminders, whose rule is left out
	stop()

	r.write("idem.yaml", strings.ReplaceAll(r.output("cat idem.yaml"), "  #   ", "    "))
	r.swaps = append(r.swaps, "postgres://idem@127.0.0.1:5432/idem", "'"+testenv.StartPostgres(t).URL+"'")
	guarded(r.next("sh"), 0)
	r.run()
	assert.Contains(t, r.run(), "shadowed")
	stop()
}
