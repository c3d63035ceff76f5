package idemtest

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

// A World is all that lies outside the service in one scenario. It counts effects, and makes faults strike.
type World struct {
	t       *testing.T
	service Service
	store   *sharedStore
	clients sync.WaitGroup

	starting chan struct{} // a lock, for which to wait does not stop the clock

	mu      sync.Mutex
	current *process
	plan    plan
	began   time.Time
	struck  int // how many of the plan's faults have
	visits  map[point]int
	trace
}

// A trace is what has happened to one caller's request.
type trace struct {
	ahead    []point // those met since the last fault
	effects  []effect
	events   []string
	answers  []answer // the last of each client
	attempts int

	failed, failedButLanded bool // an effect met such a fault
	released, tookOver      bool // the guard has freed a key, or taken one over
	crashedAfterAnswer      bool
}

// An effect is one that has landed.
type effect struct {
	name    string
	attempt int            // zero if its context did not say
	record  idempotency.ID // zero outside guarded work
}

// A process is one life of the service.
type process struct {
	guard   *idempotency.Guard
	handler http.Handler
	dead    chan struct{}
	open    []*transaction
}

// An origin is in the context of each request.
type origin struct {
	process *process
	attempt int
}

type originKey struct{}

// Effect is for a fake of something outside the service, such as a bank. It counts an effect under name, and calls land to
// make it happen. In some scenarios it returns an error instead, or as well, or the service crashes and it never returns.
//
// Give it the context that the fake was called with. Two providers that can do the same thing give it one name.
// A call that changes nothing, such as a search or one that the fake declines, is no effect.
//
// Hold no lock while you call it, as a crash would never release that: take the lock inside land.
func (w *World) Effect(ctx context.Context, name string, land func()) error {
	return w.effect(ctx, atEffect, name, func(e effect) error {
		land()
		w.count(e)
		return nil
	})
}

// TxEffect is [World.Effect] for a write in the guard's transaction. It counts only once that commits.
// It returns any error of write's.
func (w *World) TxEffect(ctx context.Context, name string, write func() error) error {
	tx := w.store.transactionOf(ctx)
	if tx == nil {
		return fmt.Errorf("idemtest: the effect %q is not in a transaction of the guard's", name)
	}
	return w.effect(ctx, atTxEffect, name, func(e effect) error {
		err := write()
		if err == nil {
			w.locked(func() { tx.effects = append(tx.effects, e) })
		}
		return err
	})
}

// Context returns a context that ends with the scenario. Use it, and not the test's, for what the service
// starts or opens: to wait for a context from outside the bubble stops virtual time.
func (w *World) Context() context.Context { return w.t.Context() }

// Cleanup has f called when the scenario has ended.
func (w *World) Cleanup(f func()) { w.t.Cleanup(f) }

func (w *World) effect(ctx context.Context, kind pointKind, name string, land func(effect) error) error {
	from, ok := ctx.Value(originKey{}).(origin)
	if !ok {
		w.locked(func() { from.process = w.current })
	}
	e := effect{name: name, attempt: from.attempt}
	e.record, _ = idempotency.IDFromContext(ctx)

	var err error
	s := w.pass(from.process, kind, name, func(s strike) {
		if s != failBefore && s != timeOutBefore {
			err = land(e)
		}
	})
	if s.err() == nil {
		return err
	}
	w.locked(func() {
		w.failed = true
		w.failedButLanded = w.failedButLanded || kind == atEffect && (s == failAfter || s == timeOutAfter)
	})
	w.note("%q returns an error: %v", name, s.err())
	return s.err()
}

func (w *World) count(e effect) {
	w.locked(func() { w.effects = append(w.effects, e) })
	w.note("%q takes effect", e.name)
}

// pass takes a process through a point, where it does act. It returns the fault that struck there, if any.
func (w *World) pass(p *process, kind pointKind, name string, act func(strike)) strike {
	p.stopIfDead()
	s, at := w.visit(kind, name)
	switch s {
	case crashBefore:
		w.crash(p, "before", at)
	case duplicate:
		w.note("a duplicate is sent just before %v", at)
		w.clients.Go(w.retryUntilItEnds)
		time.Sleep(time.Millisecond) // in which it goes as far as it can
		p.stopIfDead()
	default:
	}
	act(s)
	if s == crashAfter {
		w.crash(p, "after", at)
	}
	return s
}

func (w *World) visit(kind pointKind, name string) (strike, point) {
	w.mu.Lock()
	defer w.mu.Unlock()
	at := point{kind: kind, name: name}
	w.visits[at]++
	at.nth = w.visits[at]
	if w.struck < len(w.plan.faults) && w.plan.faults[w.struck].point == at {
		w.struck, w.ahead = w.struck+1, nil
		return w.plan.faults[w.struck-1].strike, at
	}
	w.ahead = append(w.ahead, at)
	return "", at
}

// crash kills a process from one of its own goroutines, and does not return.
func (w *World) crash(p *process, when string, at point) {
	w.note("the service crashes %s %v", when, at)
	w.locked(func() { w.crashedAfterAnswer = len(w.answers) > 0 })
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

// alive returns the process that serves, which it starts if there is none.
func (w *World) alive() *process {
	w.starting <- struct{}{}
	defer func() { <-w.starting }()
	var last *process
	w.locked(func() { last = w.current })
	if last != nil && !last.isDead() {
		return last
	}
	if last != nil {
		w.note("the service starts again")
	}
	p := &process{dead: make(chan struct{})}
	var err error
	if p.guard, err = idempotency.New(w.store.seenBy(p), quiet(w.service.Config)); err != nil {
		panic(err) // play has checked the config
	}
	w.locked(func() { w.current = p })
	if w.service.Start != nil {
		p.handler = w.service.Start(p.guard)
	}
	return p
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

func (t *trace) times(name string) int {
	return len(t.named(name))
}

func (t *trace) named(name string) []effect {
	return slices.DeleteFunc(slices.Clone(t.effects), func(e effect) bool { return e.name != name })
}
