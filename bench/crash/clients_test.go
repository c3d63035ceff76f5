//go:build unix

package crash_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	codeUnknown = "outcome_unknown"
	codeNotKept = "response_not_kept"
)

// An intent is an invoice that is to be paid once.
type intent struct {
	invoice   int
	route     route
	mayBeLost bool // by the store

	mu      sync.Mutex
	answers []answer
	last    answer // given when all faults were over
}

func keyOf(invoice int) string { return fmt.Sprint("key-", invoice) }

// An answer is what one attempt got. Its status is zero if it got nothing.
type answer struct {
	server     int
	sent, came time.Time
	status     int
	code, body string
	replayed   bool
	fromMark   bool // a guard has taken the record for lost, so no look-up can settle it
}

// isResult reports whether a is a response that the key is bound to.
func (in *intent) isResult(a answer) bool {
	if a.code != "" || a.status == 0 || a.status == http.StatusServiceUnavailable {
		return false
	}
	// A transaction that fails after its Timeout frees the key.
	return in.route != transactional || a.status < 400 || a.replayed || a.came.Sub(a.sent) < timeout
}

// isFinal allows for a mark also where Redis has lost nothing: after a restart, a key
// that another server has freed looks like one whose record is lost.
func (in *intent) isFinal(a answer) bool {
	return in.isResult(a) || a.fromMark || in.route.mayEndUnknown() && a.code == codeUnknown ||
		in.mayBeLost && (a.code == codeUnknown || a.code == codeNotKept)
}

// play sends the intents while the schedule runs, and then asks for each again.
func (w *world) play() (intents []*intent) {
	ctx, giveUp := context.WithCancel(w.t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer giveUp()

	// On a slow machine these bounds slow the run down, where a storm of retries
	// would time everything out.
	share := (w.intents + len(w.schedule) - 1) / len(w.schedule)
	open := make(chan struct{}, max(32, 2*share))
	for _, s := range w.servers {
		s.requests = make(chan struct{}, min(max(8, share/5), 64))
	}
	begin := func(over <-chan struct{}) {
		for since := time.Now(); len(open) == cap(open); time.Sleep(5 * time.Millisecond) {
			require.Less(w.t, time.Since(since), patience, "%d intents are stuck", cap(open))
			if closed(over) {
				w.revive() // every server may be dead
			}
		}
		open <- struct{}{}
		n := len(intents)
		in := &intent{invoice: n, route: w.setup.routes[n%len(w.setup.routes)], mayBeLost: w.setup.losesWrites}
		intents = append(intents, in)
		clients.Go(func() {
			w.pursue(ctx, in)
			<-open
		})
	}
	for _, s := range w.schedule {
		over, began := w.inject(s), time.Now()
		for i := range share {
			time.Sleep(time.Until(began.Add(stepTime * time.Duration(i) / time.Duration(share))))
			begin(over)
		}
		// A fault that lies in wait needs traffic for as long as it waits.
		for ; !closed(over); time.Sleep(25 * time.Millisecond) {
			if len(open) < cap(open)/2 {
				begin(over)
			}
		}
		w.revive()
	}

	stuck := time.AfterFunc(patience, giveUp)
	clients.Wait()
	stuck.Stop()
	w.askAgain(intents)
	if w.setup.watch {
		w.awaitWatchers(intents)
	}
	w.revive()
	return intents
}

// pursue has up to three callers retry an intent, each until it has a final answer.
func (w *world) pursue(ctx context.Context, in *intent) {
	var callers sync.WaitGroup
	for caller := range 1 + in.invoice/2%3 {
		callers.Go(func() {
			rng := rand.New(rand.NewPCG(*seed+2, uint64(in.invoice)<<2|uint64(caller)))
			time.Sleep(time.Duration(caller) * between(rng, 0, 20*time.Millisecond))
			for pause := 20 * time.Millisecond; ; pause = min(2*pause, 2*lease) {
				hangUp := patience
				if rng.IntN(8) == 0 {
					hangUp = between(rng, 0, 40*time.Millisecond)
				}
				a := w.attempt(ctx, in, rng.IntN(serverCount), hangUp)
				if in.isFinal(a) || ctx.Err() != nil {
					return
				}
				time.Sleep(between(rng, 0, pause))
			}
		})
	}
	callers.Wait()
}

// askAgain gets every intent's last answer.
func (w *world) askAgain(intents []*intent) {
	const askers = 16
	var wg sync.WaitGroup
	for first := range askers {
		wg.Go(func() {
			left := patience
			for i := first; i < len(intents); i += askers {
				in := intents[i]
				for try := 0; ; try++ {
					in.last = w.attempt(w.t.Context(), in, (i+try)%serverCount, patience)
					if in.isFinal(in.last) && !w.awaitsWithdrawal(in) || left <= 0 {
						break
					}
					time.Sleep(50 * time.Millisecond)
					left -= time.Since(in.last.sent)
				}
			}
		})
	}
	wg.Wait()
}

// awaitsWithdrawal reports whether in is unknown with no run, and no kill or loss to blame.
func (w *world) awaitsWithdrawal(in *intent) bool {
	return in.last.code == codeUnknown && len(w.ledger.runsOf(in.invoice)) == 0 && !w.stoppedServers() && !in.mayBeLost
}

func (w *world) stoppedServers() bool {
	return w.counts.get("faults: kill")+w.counts.get("faults: pause") > 0
}

func (w *world) attempt(ctx context.Context, in *intent, server int, hangUp time.Duration) answer {
	w.servers[server].requests <- struct{}{}
	defer func() { <-w.servers[server].requests }()
	ctx, cancel := context.WithTimeout(ctx, hangUp)
	defer cancel()
	a := answer{server: server, sent: time.Now()}
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+w.servers[server].addr+string(in.route),
		strings.NewReader(fmt.Sprintf(`{"invoice":%d}`, in.invoice)))
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("Attempt-Server", strconv.Itoa(server))
	req.Header.Set("Attempt-Sent", a.sent.Format(time.RFC3339Nano))
	if !w.setup.proxy || in.route == plain { // else the proxy derives one
		req.Header.Set("Idempotency-Key", keyOf(in.invoice))
	}
	if resp, err := w.client.Do(req); err == nil {
		if body, err := io.ReadAll(resp.Body); err == nil {
			a.status, a.code = resp.StatusCode, resp.Header.Get("Idempotency-Error")
			a.replayed = resp.Header.Get("Idempotent-Replayed") == "true"
			a.fromMark = a.code == codeUnknown && strings.Contains(string(body), "is missing from the store")
			if a.code == "" {
				a.body = string(body)
			}
		}
		resp.Body.Close()
	}
	if a.came = time.Now(); a.status == 0 && ctx.Err() != nil {
		w.counts.add("hang-ups", 1)
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	in.answers = append(in.answers, a)
	return a
}
