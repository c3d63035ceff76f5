package sim

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/idempotency/idempotency"
)

// A fault is what goes wrong with one store call.
type fault int

const (
	noFault        fault = iota
	cutOff               // by an outage of the plan, or a pause
	requestLost          // it fails, and is not applied
	replyLost            // it fails, but is applied
	slow                 // it succeeds, within StoreTimeout
	late                 // it times out, and is applied up to maxDelay later
	resent               // it succeeds, a copy is applied later, and a claim reports Resent
	resentSilently       // the same, and only its slowness shows it
)

func (f fault) String() string {
	return [...]string{"", "cut off", "request lost", "reply lost", "slow", "times out", "sent twice", "sent twice, silently"}[f]
}

// reconnectTime is how long a client takes to give up on a connection and send again.
const reconnectTime = 110 * time.Millisecond

var (
	errInjected = errors.New("injected fault")
	errHeld     = errors.New("claims are held after a loss")
)

// A storeCall is one call on its way to the store.
type storeCall struct {
	op    operation
	owner idempotency.Owner

	// apply makes the call on the real store.
	// It may be run twice, or after the guard has stopped waiting.
	apply func() (reply, error)
}

type reply struct {
	record  idempotency.Record
	claimed bool
}

// A fate is what will become of a store call.
type fate struct {
	name           callName
	fault          fault
	latency, delay time.Duration
}

// A callName tells a store call from the others of its history.
type callName struct {
	who string
	op  operation
	nth int
}

func (n callName) String() string { return n.who + ": " + n.op.String() + " #" + strconv.Itoa(n.nth) }

// hashOf is FNV-1a, without the allocations of hash/fnv.
func hashOf(s string) uint64 {
	h := uint64(14695981039346656037)
	for i := range len(s) {
		h = (h ^ uint64(s[i])) * 1099511628211
	}
	return h
}

// fateOf draws a call's fate from the seed and the call's name, and not from a
// shared sequence. So when shrinking removes a move or a fault, the others stay.
func (s faultyStore) fateOf(ctx context.Context, c storeCall) fate {
	s.mu.Lock()
	defer s.mu.Unlock()
	who := s.process.name
	a := actorOf(ctx)
	restoring := isRestoring(ctx)
	if restoring {
		a, who = nil, a.name
	}
	if a != nil {
		who = a.name
		if c.op == opClaim || c.op == opTakeOver {
			s.owners[c.owner.String()] = a
		}
	} else if a = s.owners[c.owner.String()]; a != nil {
		who += " for " + a.name
	}
	name := callName{who: who, op: c.op}
	nth := s.sent[name] + 1
	s.sent[name], name.nth = nth, nth

	r := rand.New(rand.NewPCG(s.seed, hashOf(who)+uint64(nth)<<8+uint64(c.op)))
	f := fate{name: name, latency: upTo(r, time.Millisecond), delay: upTo(r, maxDelay)}
	switch {
	case time.Now().Before(s.process.cutOffUntil), a != nil && !restoring && time.Now().Before(a.caller().pausedUntil):
		f.fault = cutOff
	case !s.healed && r.Uint64N(100) < s.faultPercent && (s.only == nil || s.only[name.String()]):
		f.fault = pick(r, requestLost, replyLost, slow, late, resent, resentSilently)
		s.faults = append(s.faults, name)
		if c.op == opFinish && (f.fault == replyLost || f.fault == late) && a != nil && a.kind == moveCall && !restoring {
			// An outage begins with it, so that an operator can act before the save is sent again.
			a.caller().pausedUntil = time.Now().Add(3 * lease)
		}
		if a != nil && a.key != nil {
			a.key.faulted = true
			a.key.mayComeBack = a.key.mayComeBack || restoring && (c.op == opClaim || c.op == opTakeOver)
		}
	}
	if c.op == opRenew && f.fault == late {
		s.reached[renewalTimedOut]++
	}
	return f
}

// send applies a call once, twice or never.
func (s faultyStore) send(ctx context.Context, c storeCall) (reply, error) {
	if s.process.dead() {
		// A guard does not retry after this error, so the dead one's goroutines end.
		return reply{}, idempotency.ErrRecordUnreadable
	}
	f := s.fateOf(ctx, c)
	deliverCopy := func() {
		s.running.Go(func() {
			time.Sleep(f.delay)
			if got, _ := s.deliver(c, f.name, "late copy"); got.claimed {
				s.locked(func() { s.reached[lateClaimLanded]++ })
			}
		})
	}
	fail := func(after time.Duration, err error) (reply, error) {
		s.locked(func() { s.tracef("  %s (%v)", f.name, f.fault) })
		time.Sleep(after)
		return reply{}, err
	}

	time.Sleep(f.latency)
	wayBack := f.latency / 2
	switch f.fault {
	case noFault:
	case cutOff:
		return fail(storeTimeout/2, errInjected)
	case requestLost:
		return fail(0, errInjected)
	case replyLost:
		_, _ = s.deliver(c, f.name, f.fault.String())
		return reply{}, errInjected
	case late:
		deliverCopy()
		deadline, _ := ctx.Deadline()
		return fail(time.Until(deadline)+f.latency, context.DeadlineExceeded)
	case resent:
		deliverCopy()
	case resentSilently:
		deliverCopy()
		time.Sleep(reconnectTime)
	case slow:
		const most = storeTimeout * 2 / 5
		time.Sleep(f.delay % most)
		wayBack += f.delay / 7 % most
	}
	got, err := s.deliver(c, f.name, f.fault.String())
	got.record.Resent = c.op == opClaim && f.fault == resent
	time.Sleep(wayBack)
	return got, err
}

func (s faultyStore) deliver(c storeCall, name callName, remark string) (reply, error) {
	s.delivery.Lock()
	defer s.delivery.Unlock()
	got, err := c.apply()
	if !s.tracing || c.op == opGet && remark == "" { // waiters read too often to show
		return got, err
	}
	s.locked(func() {
		result := "ok"
		if err != nil {
			result = err.Error()
		} else if holder := s.owners[got.record.Owner.String()]; holder != nil && !got.claimed {
			result = fmt.Sprintf("%s's, done=%v, lease=%v", holder.name, got.record.Done, got.record.Lease.Round(time.Millisecond))
		}
		if remark != "" {
			remark = " (" + remark + ")"
		}
		s.tracef("  %s%s -> %s", name, remark, result)
	})
	return got, err
}
