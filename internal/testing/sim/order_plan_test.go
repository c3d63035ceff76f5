package sim

import (
	"fmt"
	"math/rand/v2"
	"time"
)

// An orderPlan is one intent with a key of its own, whose clients retry by themselves.
// It has an effect for each stage. Without resume it is a single Do of its first task.
type orderPlan struct {
	key        string
	resume     time.Duration
	front      front
	reconcile  bool // the call as a whole has a hook
	redeployed bool // some attempts run code whose steps differ
	stages     [][branches]taskKind
}

// branches is how many tasks a stage has: if the first fails, the handler falls back on the second.
const branches = 2

const (
	shortWindow = 2 * timeout // closes during a history
	longWindow  = time.Hour
)

// A taskKind is what makes a lost task safe to go on with.
type taskKind int

const (
	plainTask taskKind = iota
	transactionalTask
	reconciledTask
	keyedTask        // has Resume, and a provider that honours its downstream key
	brieflyKeyedTask // the same, with a short window, after which the provider forgets the key
)

func (k taskKind) String() string {
	return [...]string{"plain", "transactional", "reconciled", "keyed", "briefly keyed"}[k]
}

func (k taskKind) resume() time.Duration {
	return [...]time.Duration{keyedTask: longWindow, brieflyKeyedTask: shortWindow}[k]
}

// needsNoOperator reports whether retries alone must bring the order to an end.
func (o *orderPlan) needsNoOperator() bool {
	for _, stage := range o.stages {
		for _, kind := range stage {
			if kind == plainTask || kind == brieflyKeyedTask {
				return false
			}
		}
	}
	return o.reconcile || o.resume != shortWindow && !o.redeployed
}

// taskBehaviours are what a task does when it goes wrong.
var taskBehaviours = []behaviour{
	{never, rejects}, {never, declaresNone}, {never, declaresNone}, {atOnce, overruns},
	{atOnce, panics}, {never, panics},
	{atOnce, fails}, {never, fails}, {afterReturning, fails},
	{atOnce, declaresUnknown}, {never, declaresUnknown}, {afterReturning, declaresUnknown},
}

// addOrders adds one resumable order that clients and operators contend for, a crowd of
// orders with one client each, and to some plans watchers.
func (p *plan) addOrders(crowd int) {
	r := rand.New(rand.NewPCG(p.seed, 2))
	add := func(kind moveKind, o *orderPlan, within time.Duration) {
		p.moves = append(p.moves, move{
			name: fmt.Sprint(kind, len(p.moves)), kind: kind, order: o, guard: r.IntN(p.guards),
			at: upTo(r, within), before: pauseOf(r), after: pauseOf(r),
		})
	}
	kind := func() taskKind { return taskKind(r.IntN(int(brieflyKeyedTask) + 1)) }

	contended := &orderPlan{key: "o", resume: pick(r, shortWindow, longWindow), front: pick(r, viaMiddleware, viaDo), reconcile: oneIn(r, 4)}
	contended.redeployed = oneIn(r, 4)
	for range 1 + r.IntN(3) {
		contended.stages = append(contended.stages, [branches]taskKind{kind(), kind()})
	}
	for range 2 + r.IntN(2) {
		add(moveClient, contended, span/3)
	}
	for range r.IntN(5) {
		add(moveOrderOperator, contended, span)
	}
	if p.watched = oneIn(r, 3); p.watched {
		for range 1 + r.IntN(2) {
			add(moveWatcher, nil, span)
		}
	}
	for i := range crowd {
		k := kind()
		add(moveClient, &orderPlan{key: fmt.Sprint("c", i), front: viaDo, stages: [][branches]taskKind{{k, k}}}, span)
	}
}
