package idemtest

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

// A World is all that lies outside the service in one scenario. It counts effects, and makes faults strike.
type World struct {
	t        *testing.T
	bubble   string
	service  Service
	store    *sharedStore
	clients  sync.WaitGroup
	progress atomic.Int64 // how many points have been met

	starting chan struct{} // a lock, for which to wait does not stop the clock

	mu         sync.Mutex
	current    *process
	goroutines map[string]*process // by their IDs, as far as they are known
	plan       plan
	began      time.Time
	lastStruck time.Time
	visits     map[point]int
	mistake    error // of the test's own, which ends the exploration
	trace
}

func newWorld(t *testing.T) *World {
	return &World{
		t: t, bubble: currentBubble(), starting: make(chan struct{}, 1),
		goroutines: map[string]*process{}, visits: map[point]int{}, began: time.Now(),
	}
}

// A process is one life of the service.
type process struct {
	guard   *idempotency.Guard
	handler http.Handler
	began   time.Time
	first   bool
	dead    chan struct{}
	open    []*transaction
}

// Context returns a context that ends with the scenario. Use it, and not the test's, for what the service
// starts or opens: to wait for a context from outside the bubble stops virtual time.
//
// Called in [Service.Start], it belongs to that life of the service: after a crash, work that uses it
// stops at its next effect or look-up. A crash does not cancel it, as that would be a graceful stop.
func (w *World) Context() context.Context {
	// A worker may call this in each round, and to identify a goroutine is slow. Later calls leave that to originOf.
	if latest := w.latest(); latest == nil || !time.Now().Equal(latest.began) {
		return w.t.Context()
	}
	if p := w.processOfCaller(); p != nil {
		return context.WithValue(w.t.Context(), originKey{}, origin{process: p})
	}
	return w.t.Context()
}

// Cleanup has f called when the scenario has ended.
func (w *World) Cleanup(f func()) { w.t.Cleanup(f) }

// pass takes a process through a point, where it does act. It returns the fault that struck there, if any.
func (w *World) pass(p *process, kind pointKind, name string, act func(strike)) strike {
	p.stopIfDead()
	s, at := w.visit(kind, name)
	switch {
	case s.mishap == crash && !s.after:
		w.crash(p, "before", at)
	case s.mishap == duplicate:
		w.note("a duplicate is sent just before %v", at)
		w.clients.Go(w.retryUntilItEnds)
		w.wait(context.Background(), 100*latency) // in which it goes as far as it can
		p.stopIfDead()
	}
	act(s)
	if s.mishap == crash {
		w.crash(p, "after", at)
	}
	return s
}

func (w *World) visit(kind pointKind, name string) (strike, point) {
	w.progress.Add(1)
	w.mu.Lock()
	defer w.mu.Unlock()
	at := point{kind: kind, name: name}
	w.visits[at]++
	at.nth = w.visits[at]
	if w.struck < len(w.plan.faults) && w.plan.faults[w.struck].point == at {
		w.struck, w.ahead, w.lastStruck = w.struck+1, nil, time.Now()
		return w.plan.faults[w.struck-1].strike, at
	}
	// Renewals and look-ups recur for as long as something waits, so the first stands for the rest.
	recurs := kind == atRenewal || kind.isLookUp()
	if !recurs || !slices.ContainsFunc(w.ahead, func(met point) bool { return met.kind == kind && met.name == name }) {
		w.ahead = append(w.ahead, at)
	}
	return strike{}, at
}

// wait lets d pass, or ctx end. In a hurried scenario it only lets the other goroutines run.
func (w *World) wait(ctx context.Context, d time.Duration) {
	var hurried bool
	if w.locked(func() { hurried = w.plan.hurried }); hurried {
		for range 1000 {
			runtime.Gosched()
		}
		return
	}
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}

// crash kills a process from one of its own goroutines, and does not return.
func (w *World) crash(p *process, when string, at point) {
	w.note("the service crashes %s %v", when, at)
	w.kill(p)
	p.stopIfDead()
}

func (w *World) kill(p *process) {
	var open []*transaction
	w.locked(func() {
		if !p.isDead() {
			close(p.dead)
			open, p.open = p.open, nil
		}
	})
	for _, tx := range open { // as the database would, when the connection closes
		_ = tx.Rollback(context.Background())
	}
}

func (p *process) isDead() bool {
	select {
	case <-p.dead:
		return true
	default:
		return false
	}
}

// stopIfDead blocks for ever. To panic or to exit the goroutine would run its deferred calls, which a crash does not.
func (p *process) stopIfDead() {
	if p != nil && p.isDead() {
		<-make(chan struct{})
	}
}

func (w *World) latest() (p *process) {
	w.locked(func() { p = w.current })
	return p
}

// alive returns the process that serves, which it starts if there is none.
func (w *World) alive() *process {
	w.starting <- struct{}{}
	defer func() { <-w.starting }()
	last := w.latest()
	if last != nil && !last.isDead() {
		return last
	}
	if last != nil {
		w.note("the service starts again")
	}
	p := &process{began: time.Now(), first: last == nil, dead: make(chan struct{})}
	cfg := quiet(w.service.Config)
	cfg.Observer = observer{w, cfg.Observer}
	var err error
	if p.guard, err = idempotency.New(w.store.seenBy(p), cfg); err != nil {
		panic(err) // play has checked the config
	}
	w.locked(func() { w.current = p })
	if w.service.Start != nil {
		started := make(chan http.Handler, 1)
		go w.start(p, started)
		select {
		case p.handler = <-started:
		case <-p.dead: // in work that Start itself does
		}
	}
	return p
}

// start turns a panic, as of a route with a mistake in its settings, into a failure of this test alone.
func (w *World) start(p *process, started chan<- http.Handler) {
	routes, returned := http.NotFoundHandler(), false
	defer func() {
		if why := recover(); why != nil {
			w.misused(fmt.Errorf("Service.Start panics: %v", why))
		} else if !returned {
			w.misused(errors.New("the Start function ended the test"))
		}
		started <- routes
	}()
	w.adopt(p)
	routes, returned = w.service.Start(p.guard), true
}

func quiet(cfg idempotency.Config) idempotency.Config {
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	return cfg
}

func (w *World) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

// note adds an event to the story.
func (w *World) note(format string, args ...any) {
	w.locked(func() {
		w.events = append(w.events, fmt.Sprintf("%7v  ", time.Since(w.began).Round(time.Second))+fmt.Sprintf(format, args...))
	})
}

func (w *World) misused(err error) { w.locked(func() { w.mistake = err }) }

func (w *World) misuse() (err error) {
	if w != nil {
		w.locked(func() { err = w.mistake })
	}
	return err
}
