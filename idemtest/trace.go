package idemtest

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

// A trace is what has happened to one caller's request.
type trace struct {
	struck   int     // how many of the plan's faults have
	ahead    []point // those met since the last fault
	effects  []effect
	events   []string
	answers  []answer // the last of each client
	verdicts []verdict
	attempts int
	request  sentRequest // the first attempt's

	failedIn     []int // the attempts in which an effect met an error
	lookUps      int
	hookSearched bool // a Reconcile hook has searched for an earlier attempt
	hookFailed   bool // and its last search failed
	outage       bool // a look-up has failed
	claimed      bool // the guard has used the store
	txWrites     bool

	tooLate  string // an effect that was called with a context that had ended
	outlived string // an effect of a transaction that worked after the rollback
	bareHTTP string // an effect behind an http.Client, but not behind World.Transport
}

// An effect is one that has landed.
type effect struct {
	name        string
	attempt     int            // zero if its context did not say
	owner       int            // the nth of its owner, or zero outside guarded work
	record      idempotency.ID // zero outside guarded work
	reopened    reopening      // why its record could be claimed again
	afterAnswer bool
}

// A reopening is how a key that was claimed came to be claimed again.
type reopening uint8

const (
	freed reopening = iota + 1
	takenOver
	expired
)

// A verdict is what the guard made of one call or step.
type verdict struct {
	idempotency.Entry
	attempt int
}

// An observer puts the guard's verdicts in the trace, and passes all on to the service's own observer.
type observer struct {
	world *World
	next  idempotency.Observer
}

func (o observer) Attempt(ctx context.Context, e idempotency.Entry) {
	from, _ := ctx.Value(originKey{}).(origin)
	o.world.locked(func() { o.world.verdicts = append(o.world.verdicts, verdict{e, from.attempt}) })
	if e.Verdict == idempotency.VerdictReconciled {
		o.world.note("a look-up reports a result")
	}
	if o.next != nil {
		o.next.Attempt(ctx, e)
	}
}

func (o observer) StoreCall(ctx context.Context, op string, took time.Duration, err error) {
	if o.next != nil {
		o.next.StoreCall(ctx, op, took, err)
	}
}

func (o observer) PendingSaves(n int) {
	if o.next != nil {
		o.next.PendingSaves(n)
	}
}

func (o observer) Unsettled(count int, oldest time.Duration) {
	if next, ok := o.next.(idempotency.WatchObserver); ok {
		next.Unsettled(count, oldest)
	}
}

// saw reports whether the guard gave any call or step the verdict v.
func (t *trace) saw(v idempotency.Verdict) bool {
	return slices.ContainsFunc(t.verdicts, func(each verdict) bool { return each.Verdict == v })
}

// verdictIn returns the guard's last verdict in an attempt. It is empty if the attempt never reached the guard.
func (t *trace) verdictIn(attempt int) idempotency.Verdict {
	for _, v := range slices.Backward(t.verdicts) {
		if v.attempt == attempt {
			return v.Verdict
		}
	}
	return ""
}

// told returns a client's last answer that is of one of the kinds.
func (t *trace) told(kinds ...answerKind) (answer, bool) {
	for _, a := range t.answers {
		if slices.Contains(kinds, a.kind) {
			return a, true
		}
	}
	return answer{}, false
}

func (t *trace) times(name string) int { return len(t.named(name)) }

func (t *trace) named(name string) []effect {
	return slices.DeleteFunc(slices.Clone(t.effects), func(e effect) bool { return e.name != name })
}

// names returns the effects' names, each once, in the order in which they first landed.
func (t *trace) names() (names []string) {
	for _, e := range t.effects {
		if !slices.Contains(names, e.name) {
			names = append(names, e.name)
		}
	}
	return names
}

func (t *trace) summary() string {
	var each []string
	for _, name := range t.names() {
		each = append(each, fmt.Sprintf("%s ×%d", name, t.times(name)))
	}
	if len(each) == 0 {
		return "none"
	}
	return strings.Join(each, ", ")
}

func (t *trace) story() string { return strings.Join(t.events, "\n") }
