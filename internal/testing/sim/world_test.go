package sim

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/idempotency/idempotency"
)

// A world is one history in the making: the store, the processes, and the truth.
type world struct {
	plan
	tracing bool
	start   time.Time
	running sync.WaitGroup // actors, late effects and late store calls

	memory   *idempotency.MemoryStore
	delivery sync.Mutex // makes a commit atomic with the store's other calls

	// mu guards the rest, and all that changes in a process, an actor or a key.
	// Nobody sleeps under it, as that would stop the virtual clock.
	mu        sync.Mutex
	processes []*process // the current one for each guard of the plan
	crashed   []*process
	keys      map[string]*keyTruth
	owners    map[string]*actor // by owner token, which is also RecordInfo.Attempt
	sent      map[callName]int  // how many store calls have had each name
	healed    bool              // the store fails no more
	orders    []*order
	watchTruth
	lossTruth // changes under both locks
	history
}

// A history is what came of a plan.
type history struct {
	broken  map[violation]string // the first example of each
	reached map[milestone]int
	faults  []callName // the names of the store calls that failed
	trace   []string
	totals
}

// A keyTruth is what really happened under one key.
type keyTruth struct {
	ledger   []*actor         // whose effects landed, in order
	calls    []*actor         // in the order sent
	records  []idempotency.ID // that calls have claimed; a nested Do has its own
	taker    *actor           // the last call to have got one of them
	resolved *actor           // an operator whose "it happened" succeeded
	misled   bool             // a hasty operator has spoken, and may be to blame for a second effect
	faulted  bool             // a store call that was made for it met a fault

	// mayComeBack says that a freed record may be unknown after a loss: a late copy of its mark
	// cannot be withdrawn, and a guard remembers only the last of its attempts under an id.
	mayComeBack bool
}

// An actor is a move being made, and what it really did.
type actor struct {
	move
	process *process
	key     *keyTruth
	outer   *actor // the request around a nested Do, or the call around a step
	inner   *actor // the Do inside a request

	truth       *order     // of a client, a step or an order's operator
	task        *task      // that it runs
	dice        *rand.Rand // for what its work does; without them, that succeeds
	pausedUntil time.Time

	ran, ended bool
	mayLand    bool // its effect is still to come
	landed     bool
	harmless   bool // it told the guard that it had no effect
	cleared    bool // a reconcile hook or an operator said that it had none
	freed      bool // its saved failure has given way to an operator's mark, and nobody has taken that since

	sentAfter *actor // the operator whose result stood when the call was sent
	answer    answer
}

// worker returns the actor that does a call's work.
func (a *actor) worker() *actor {
	if a.inner != nil {
		return a.inner
	}
	return a
}

// caller returns the actor that gets a call's answer.
func (a *actor) caller() *actor {
	if a.outer != nil {
		return a.outer
	}
	return a
}

type actorKey struct{}

// in returns a context by which the store and the work can tell whom they serve.
func (a *actor) in(ctx context.Context) context.Context { return context.WithValue(ctx, actorKey{}, a) }

func actorOf(ctx context.Context) *actor {
	a, _ := ctx.Value(actorKey{}).(*actor)
	return a
}

// A process has one guard.
type process struct {
	name        string
	guard       *idempotency.Guard
	life        context.Context
	kill        context.CancelFunc
	cutOffUntil time.Time

	restore    func(context.Context, idempotency.Loss) error
	owes       []*loss // those after which it has yet to restore
	lossesSeen int     // how many there had been when it died
}

func (p *process) dead() bool { return p.life.Err() != nil }

func (w *world) newProcess(name string) *process {
	p := &process{name: name}
	p.life, p.kill = context.WithCancel(context.Background())
	var store idempotency.Store = faultyStore{w, p}
	if w.lossy {
		store = lossyStore{faultyStore{w, p}}
	}
	var err error
	p.guard, err = idempotency.New(store, idempotency.Config{
		Lease: lease, Timeout: timeout, Settle: settle, Wait: wait, StoreTimeout: storeTimeout,
		Instance: name, Logger: slog.New(lossLog{slog.DiscardHandler, w, p}),
	})
	if err != nil {
		panic(err)
	}
	return p
}

// run plays a plan, lets everything come to rest, and checks the end.
func run(t *testing.T, p plan, tracing bool) history {
	w := &world{
		plan: p, tracing: tracing,
		keys: map[string]*keyTruth{}, owners: map[string]*actor{}, sent: map[callName]int{},
		history: history{broken: map[violation]string{}, reached: map[milestone]int{}},
	}
	for _, key := range keys {
		w.keys[key] = &keyTruth{}
	}
	if p.watched {
		w.watchTruth = watchTruth{tried: map[notice]bool{}, told: map[notice]bool{}, found: map[idempotency.ID]string{}}
	}
	synctest.Test(t, func(*testing.T) {
		w.start, w.memory = time.Now(), idempotency.NewMemoryStore(idempotency.MemoryConfig{})
		w.prepareLosses()
		for i := range p.guards {
			w.processes = append(w.processes, w.newProcess(fmt.Sprint("g", i)))
		}
		for _, m := range p.moves {
			a := w.cast(m)
			w.running.Go(func() { w.play(a) })
		}
		time.Sleep(span + 4*timeout)
		w.locked(func() { w.healed = true })
		time.Sleep(4 * timeout)
		w.running.Wait()
		w.shutDown(append(w.crashed, w.processes...)...)
		time.Sleep(maxDelay + outerTimeout + settle)

		w.checkEnd()
		time.Sleep(time.Minute) // synctest wants every goroutine to have ended
	})
	w.totals = w.count()
	return w.history
}

// cast returns the actor of a move.
func (w *world) cast(m move) *actor {
	a := &actor{move: m, key: w.keys[plainly(m.Key)]}
	if m.order != nil {
		i := slices.IndexFunc(w.orders, func(o *order) bool { return o.orderPlan == m.order })
		if i < 0 {
			i, w.orders = len(w.orders), append(w.orders, newOrder(m.order))
		}
		a.truth, a.key = w.orders[i], &w.orders[i].keyTruth
	}
	return a
}

func (w *world) play(a *actor) {
	m := &a.move
	time.Sleep(m.at)
	w.locked(func() { a.process = w.processes[m.guard] })
	switch m.kind {
	case moveCall:
		w.call(a)
	case moveOperator:
		w.operate(a)
	case moveClient:
		w.pursue(a)
	case moveOrderOperator:
		w.settleOrder(a)
	case moveWatcher:
		w.watch(a, span/2)
	case moveLoss:
		w.lose()
	case moveOutage:
		w.locked(func() {
			a.process.cutOffUntil = time.Now().Add(m.before)
			w.tracef("%s is cut off from the store for %v", a.process.name, m.before.Round(time.Millisecond))
		})
	case moveCrash:
		w.locked(func() {
			a.process.kill()
			w.crashed = append(w.crashed, a.process)
			w.processes[m.guard] = w.newProcess(a.process.name + "'")
			a.process.lossesSeen = w.happened
			for _, l := range a.process.owes {
				w.startRestoring(w.processes[m.guard], l) // it remembers nothing, but can tell of the loss
			}
			w.tracef("%s dies", a.process.name)
		})
	}
}

func (w *world) shutDown(processes ...*process) {
	for _, p := range processes {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		if err := p.guard.Shutdown(ctx); err != nil {
			w.locked(func() { w.violate(neverAtRest, "%s: %v", p.name, err) })
			p.kill()
		}
		cancel()
	}
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

// tracef adds a line to the trace. The caller holds mu.
func (w *world) tracef(format string, args ...any) {
	if w.tracing {
		w.trace = append(w.trace, fmt.Sprintf("%8.4f ", time.Since(w.start).Seconds())+fmt.Sprintf(format, args...))
	}
}
