package sim

import (
	"fmt"
	"math/rand/v2"
	"time"
)

// The guards' settings. They are close together, so that one history has room for
// leases to lapse and for lost attempts to settle.
const (
	lease        = 1500 * time.Millisecond
	timeout      = 3 * time.Second
	outerTimeout = 3 * timeout // of a request around a Do, whose effect must land within it
	settle       = time.Second
	wait         = 600 * time.Millisecond
	storeTimeout = 400 * time.Millisecond
)

const (
	span     = 14 * time.Second // in which moves begin
	maxDelay = 6 * time.Second  // of a store call that is delivered late
)

// keys are few, so that callers meet.
var keys = []string{"k0", "k1"}

// A plan is all that a history depends on.
type plan struct {
	setup
	seed  uint64
	moves []move

	// only, unless it is nil, names the store calls that may fail. Shrinking sets it.
	only map[string]bool
}

// A setup is what holds for the whole of a history.
type setup struct {
	guards                                            int
	faultPercent                                      uint64
	reconcile, readBeforeWrite, transactional, intent bool
	watched, lossy, respelt                           bool
}

// A move is what one actor does, and when.
type move struct {
	name  string
	kind  moveKind
	guard int
	at    time.Duration

	// The actor pauses before and after the thing that matters: a call's effect,
	// or an operator's look at the ledger. An outage lasts for the first pause, and a loss goes back by it.
	before, after time.Duration

	request
	front   front      // of a call
	does    behaviour  // of a call's work
	manner  manner     // of an operator
	order   *orderPlan // of a client, or its operator
	certain bool       // the store is sure of its loss
}

// A request is what a caller asks for. Only an equal request is a retry.
type request struct {
	Key    string `json:"invoice"`
	Caller int    `json:"-"` // it travels in a header
	Amount int    `json:"amount"`
}

const usualAmount = 5

type moveKind int

const (
	moveCall moveKind = iota
	moveOperator
	moveOutage // a guard is cut off from the store
	moveCrash  // a guard's process dies, and a new one starts
	moveClient // sends an order, and retries it
	moveOrderOperator
	moveWatcher
	moveLoss // the store loses writes that it has confirmed
)

func (k moveKind) String() string {
	return [...]string{"call", "operator", "outage", "crash", "client", "operator", "watcher", "loss"}[k]
}

// A front is a call's way to the guard.
type front int

const (
	viaMiddleware front = iota
	viaDo
	viaNestedDo // a Do inside the middleware, under the same key
)

func (f front) String() string { return [...]string{"middleware", "Do", "nested Do"}[f] }

// A behaviour is what the work does if it is run.
type behaviour struct {
	effect effectTime
	ending ending
}

type effectTime int

const (
	never effectTime = iota
	atOnce
	afterReturning // but within Timeout + Settle
)

type ending int

const (
	succeeds ending = iota
	overruns        // succeeds, after its Timeout
	fails
	rejects
	panics
	declaresNone
	declaresUnknown
)

func (b behaviour) String() string {
	return [...]string{"no effect", "effect", "late effect"}[b.effect] + ", " +
		[...]string{"succeeds", "overruns", "fails", "rejects", "panics", "declares none", "declares unknown"}[b.ending]
}

// behaviours lists the commoner ones more than once.
var behaviours = []behaviour{
	{atOnce, succeeds}, {atOnce, succeeds}, {atOnce, succeeds}, {atOnce, overruns},
	{atOnce, fails}, {atOnce, fails}, {never, fails}, {never, rejects},
	{never, declaresNone}, {never, declaresNone},
	{atOnce, panics}, {never, panics}, {never, panics},
	{never, declaresUnknown}, {afterReturning, declaresUnknown},
}

// A manner is how an operator comes to say "it did not happen".
type manner int

const (
	patient manner = iota // follows the manual: believes an empty ledger once the attempt has settled
	knowing               // knows that this attempt will never take effect, and does not wait
	hasty                 // says so without looking, and may be wrong
)

func (m manner) String() string { return [...]string{"patient", "knowing", "hasty"}[m] }

func pick[T any](r *rand.Rand, from ...T) T { return from[r.IntN(len(from))] }

func oneIn(r *rand.Rand, n int) bool { return r.IntN(n) == 0 }

func upTo(r *rand.Rand, d time.Duration) time.Duration { return time.Duration(r.Int64N(int64(d))) }

func pauseOf(r *rand.Rand) time.Duration {
	return upTo(r, pick(r, time.Millisecond, 300*time.Millisecond, 2500*time.Millisecond))
}

func newPlan(seed uint64, crowd int) plan {
	r := rand.New(rand.NewPCG(seed, 1))
	p := plan{seed: seed, setup: setup{
		guards: pick(r, 2, 3), faultPercent: pick[uint64](r, 3, 10, 25, 45),
		reconcile: oneIn(r, 2), transactional: oneIn(r, 4), intent: oneIn(r, 3),
	}}
	p.readBeforeWrite = p.reconcile && oneIn(r, 4)

	// One front's record is a mismatch to another, so most plans keep to one.
	fronts := pick(r, []front{viaMiddleware}, []front{viaMiddleware}, []front{viaDo}, []front{viaNestedDo, viaNestedDo, viaDo})
	manners := []manner{patient, knowing}
	if oneIn(r, 5) {
		manners = append(manners, hasty, hasty)
	}

	var at time.Duration
	for i := range 10 + r.IntN(20) {
		if oneIn(r, 2) { // or else it stays close to the last move, so that the two race
			at = upTo(r, span)
		}
		m := move{
			guard: r.IntN(p.guards), at: at + upTo(r, 8*time.Millisecond), before: pauseOf(r), after: pauseOf(r),
			request: newRequest(r),
		}
		switch n := r.IntN(100); {
		case n < 55:
			m.kind, m.front, m.does = moveCall, pick(r, fronts...), pick(r, behaviours...)
		case n < 90:
			m.kind, m.manner = moveOperator, pick(r, manners...)
		case n < 97:
			m.kind, m.before = moveOutage, m.before+upTo(r, 2*lease)
		default:
			m.kind = moveCrash
		}
		m.name = fmt.Sprintf("%v%d", m.kind, i)
		p.moves = append(p.moves, m)
	}
	p.addOrders(crowd)
	p.addLosses()
	p.respell()
	return p
}

// newRequest mostly returns the same request, so that most calls are retries.
func newRequest(r *rand.Rand) request {
	req := request{Key: keys[0], Amount: usualAmount}
	if oneIn(r, 5) {
		req.Key = keys[1]
	}
	if oneIn(r, 10) {
		req.Caller++
	}
	if oneIn(r, 10) {
		req.Amount++
	}
	return req
}
