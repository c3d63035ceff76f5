//go:build unix

package crash_test

import (
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// stepTime is about how long a step lasts. Its intents are spread over it.
const stepTime = 700 * time.Millisecond

// A step is faults that overlap. All are healed before the next step.
type step []fault

type fault struct {
	kind
	server       int
	everyServer  bool // for a fault of the network
	after, lasts time.Duration
	variant      int
}

type kind struct {
	name   string
	stage  stage
	inject func(*world, fault)
}

var (
	serverFaults = []kind{
		{"kill", anyTime, (*world).kill}, {"kill", atStart, (*world).kill}, {"kill", atEffect, (*world).kill},
		{"pause", anyTime, (*world).pause}, {"pause", atStart, (*world).pause}, {"pause", atEffect, (*world).pause},
	}
	storeFaults = []kind{
		{name: "cut", inject: network(func(p *testenv.FaultProxy, _ fault) { p.Down() })},
		{name: "black hole", inject: network(func(p *testenv.FaultProxy, _ fault) { p.BlackHole() })},
		{name: "delay", inject: network(func(p *testenv.FaultProxy, f fault) { p.Delay(f.lasts / 3) })},
		{name: "dropped reply", inject: (*world).dropReply},
		{name: "late request", inject: (*world).deliverLate},
		{name: "store restart", inject: func(w *world, f fault) { w.store.restart(f.variant) }},
	}
	// SQLite has no network, and restarts when its last user dies.
	sqliteFaults = append(slices.Clone(serverFaults), kind{"store restart", atEffect, (*world).killAll})
)

// plan deals at least n faults, one from each deck for a step. A deck is used up
// before it is shuffled again, so that a short run has every kind.
func plan(n int, decks ...[]kind) (schedule []step) {
	rng := rand.New(rand.NewPCG(*seed, 0))
	order := make([][]int, len(decks))
	for dealt := 0; dealt < n; dealt += len(decks) {
		var s step
		first := rng.IntN(serverCount)
		for i, deck := range decks {
			if len(order[i]) == 0 {
				order[i] = rng.Perm(len(deck))
			}
			s = append(s, fault{
				kind: deck[order[i][0]], server: (first + i) % serverCount, everyServer: rng.IntN(3) == 0,
				after: between(rng, 0, stepTime/4), lasts: between(rng, lease*5/4, lease*5/2), variant: rng.IntN(12),
			})
			order[i] = order[i][1:]
		}
		schedule = append(schedule, s)
	}
	return schedule
}

// inject starts a step's faults. The channel is closed when they are over.
func (w *world) inject(s step) <-chan struct{} {
	over := make(chan struct{})
	var wg sync.WaitGroup
	for _, f := range s {
		wg.Go(func() {
			time.Sleep(f.after)
			f.inject(w, f)
			w.counts.add("faults: "+f.name, 1)
			w.counts.add("faults", 1)
		})
	}
	go func() {
		wg.Wait()
		close(over)
	}()
	return over
}

// strike calls hit when the fault's server has a run at the fault's stage.
func (w *world) strike(f fault, hit func()) {
	if f.stage == anyTime {
		hit()
		return
	}
	struck := make(chan struct{})
	w.ledger.setAmbush(ambush{f.server, f.stage}, func() {
		hit()
		close(struck)
	})
	select {
	case <-struck:
		w.counts.add(struckMidRun, 1)
	case <-time.After(patience):
		w.t.Errorf("the %s bit nothing: server %d ran no handler", f.name, f.server)
	}
}

func (s *server) kill() {
	if s.killed = !closed(s.process.Exited()); s.killed {
		s.process.Kill()
	}
}

func (w *world) kill(f fault) { w.strike(f, w.servers[f.server].kill) }

func (w *world) killAll(f fault) {
	w.strike(f, func() {
		for _, s := range w.servers {
			s.kill()
		}
	})
}

func (w *world) pause(f fault) {
	process := w.servers[f.server].process
	w.strike(f, func() { assert.NoError(w.t, process.Signal(syscall.SIGSTOP)) })
	time.Sleep(f.lasts)
	assert.NoError(w.t, process.Signal(syscall.SIGCONT))
}

func network(breakLink func(*testenv.FaultProxy, fault)) func(*world, fault) {
	return func(w *world, f fault) {
		var links []*testenv.FaultProxy
		for i, s := range w.servers {
			if f.everyServer || i == f.server {
				links = append(links, s.links...)
			}
		}
		for _, link := range links {
			breakLink(link, f)
		}
		time.Sleep(f.lasts)
		for _, link := range links {
			link.Heal()
		}
	}
}

// trapped returns the link that f's trap is set on, and what it waits for: text
// of an unfinished record, or of a result.
func (w *world) trapped(f fault) (*testenv.FaultProxy, string) {
	links := w.servers[f.server].links
	return links[f.variant%len(links)], []string{"POST", `"run":`}[f.variant%2]
}

func (w *world) await(f fault, caught <-chan struct{}) bool {
	select {
	case <-caught:
		w.counts.add(callsTrapped, 1)
		return true
	case <-time.After(patience):
		w.t.Errorf("the %s bit nothing: server %d sent no such write", f.name, f.server)
		return false
	}
}

func (w *world) dropReply(f fault) {
	link, text := w.trapped(f)
	w.await(f, link.DropReply(text))
}

// deliverLate holds a write until its sender has given up on it, or has sent it
// again on another connection.
func (w *world) deliverLate(f fault) {
	link, text := w.trapped(f)
	held := link.Hold(text)
	if !w.await(f, held.Caught) {
		return
	}
	if f.variant%4 >= 2 {
		link.CutAll()
	}
	time.Sleep(f.lasts + storeTimeout/2)
	held.Deliver()
}
