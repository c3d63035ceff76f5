//go:build unix

package crash_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

// A fate is how a run of the handler ends.
type fate int

const (
	succeed   fate = iota
	decline        // a failure that is declared to have had no effect
	failAfter      // a saved 500, after the effect
	panicBefore
	panicAfter
)

// A stage is a point in a run at which a fault can lie in wait.
type stage string

const (
	anyTime  stage = ""
	atStart  stage = "start"
	atEffect stage = "effect"
)

// A run is one execution of the handler.
type run struct {
	Invoice, N int // the Nth run for this invoice
	Route      route
	Server     int
	Attempt    string    // as the guard names it; empty behind the proxy
	Sent       time.Time // by the client, so before the claim

	Fate          fate
	Before, After time.Duration // the delays around the effect
	Started       time.Time
	Effects       int
	Late          bool // the ledger refused its effect
}

// response differs for every run, so that a second run shows in the answers.
func (r run) response() (status int, body string) {
	status = http.StatusCreated
	if r.Fate == failAfter {
		status = http.StatusInternalServerError
	}
	return status, fmt.Sprintf(`{"invoice":%d,"run":%d}`, r.Invoice, r.N)
}

func (r run) freedKey() bool { return r.Fate == decline || r.Late }

// A ledger is the target of the effects. It lives in the test's process, where
// no fault reaches it, knows nothing of keys, and pays an invoice as often as it
// is asked to.
type ledger struct {
	url string
	sc  scenario

	mu       sync.Mutex
	runs     map[int][]run
	found    map[int]bool // invoices whose effect a look-up has found
	ambushes map[ambush]func()
	keyed    map[int][]keyedCall         // by invoice
	notices  map[idempotency.ID][]notice // by the call's record
	invoices map[string]int              // that have run, by their record's id
}

type ambush struct {
	server int
	stage  stage
}

func startLedger(t *testing.T, sc scenario) *ledger {
	l := &ledger{
		sc: sc, runs: map[int][]run{}, found: map[int]bool{}, ambushes: map[ambush]func(){},
		keyed: map[int][]keyedCall{}, notices: map[idempotency.ID][]notice{}, invoices: map[string]int{},
	}
	mux := http.NewServeMux()
	mux.Handle("POST /start", l.serve(atStart, l.start))
	mux.Handle("POST /effect", l.serve(atEffect, l.effect))
	mux.HandleFunc("GET /payments/{invoice}", l.lookUp)
	mux.HandleFunc("POST /keyed", collect(l, func(c keyedCall) { l.keyed[c.Invoice] = append(l.keyed[c.Invoice], c) }))
	mux.HandleFunc("POST /notices", collect(l, func(n notice) { l.notices[n.Call] = append(l.notices[n.Call], n) }))
	mux.HandleFunc("GET /records/{id}", l.lookUpRecord)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	l.url = server.URL
	return l
}

// serve springs an ambush before it replies, so the run is surely under way.
func (l *ledger) serve(at stage, record func(run) run) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in run
		if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		l.mu.Lock()
		out := record(in)
		l.mu.Unlock()
		if !out.freedKey() {
			if strike := l.takeAmbush(ambush{in.Server, at}); strike != nil {
				strike()
			}
		}
		json.NewEncoder(w).Encode(out)
	}
}

// collect serves a report that needs no answer.
func collect[T any](l *ledger, keep func(T)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var in T
		if err := json.NewDecoder(r.Body).Decode(&in); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		keep(in)
		fmt.Fprint(w, "{}")
	}
}

func (l *ledger) setAmbush(a ambush, strike func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ambushes[a] = strike
}

func (l *ledger) takeAmbush(a ambush) func() {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer delete(l.ambushes, a)
	return l.ambushes[a]
}

func (l *ledger) start(r run) run {
	r.N, r.Started = len(l.runs[r.Invoice]), time.Now()
	rng := rand.New(rand.NewPCG(*seed+1, uint64(r.Invoice)<<16|uint64(r.N)))
	r.Before, r.After = handlerDelay(rng), handlerDelay(rng)
	switch n := rng.IntN(100); {
	case n < 8:
		r.Fate = decline
	case n < 12 && !r.Route.hasSteps() && (!l.sc.setup.proxy || r.Route != reconciled): // the proxy's look-up has one status, and Resume saves no 500
		r.Fate = failAfter
	case n < 96 || l.sc.noPanics:
	case n < 98:
		r.Fate = panicBefore
	default:
		r.Fate = panicAfter
	}
	l.invoices[recordOf(r.Invoice).String()] = r.Invoice
	l.runs[r.Invoice] = append(l.runs[r.Invoice], r)
	return r
}

func handlerDelay(rng *rand.Rand) time.Duration {
	if rng.IntN(50) == 0 {
		return between(rng, lease/2, lease*3/2) // needs renewals
	}
	return between(rng, 0, 25*time.Millisecond)
}

// effect keeps Reconcile's premise true however slow the machine is, as a target
// that honours a deadline would. No check then needs an excuse for lateness.
func (l *ledger) effect(in run) run {
	r := &l.runs[in.Invoice][in.N]
	if r.Late = r.Route.hasLookUp() && time.Since(r.Sent) > horizon; !r.Late {
		r.Effects++
	}
	return *r
}

func (l *ledger) lookUp(w http.ResponseWriter, r *http.Request) {
	invoice, err := strconv.Atoi(r.PathValue("invoice"))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	runs := l.runsOf(invoice)
	i := slices.IndexFunc(runs, func(r run) bool { return r.Effects > 0 })
	if i < 0 {
		http.NotFound(w, r)
		return
	}
	l.mu.Lock()
	l.found[invoice] = true
	l.mu.Unlock()
	status, body := runs[i].response()
	w.Header().Set("First-Status", strconv.Itoa(status))
	fmt.Fprint(w, body)
}

func (l *ledger) runsOf(invoice int) []run {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.runs[invoice])
}

func (l *ledger) invoicesFound() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.found)
}

func (l *ledger) invoicesRun() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.runs)
}
