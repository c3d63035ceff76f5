package sim

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

// Under an intent, each spelling of an invoice has a key and a record of its own. They share
// one keyTruth, so that every check of a key holds across its spellings.

const day = 24 * time.Hour

// respell has the callers in half of the plans with an intent spell their invoices in three ways.
func (p *plan) respell() {
	r := rand.New(rand.NewPCG(p.seed, 4))
	if p.respelt = p.intent && oneIn(r, 2); !p.respelt {
		return
	}
	var first *move
	for i := range p.moves {
		if m := &p.moves[i]; m.kind == moveCall {
			if m.Key = pick(r, m.Key, m.Key, strings.ToUpper(m.Key), m.Key+" "); first == nil || m.at < first.at {
				first = m
			}
		}
	}
	if p.transactional && first != nil {
		// The first call's lease lapses while it works, and another spelling comes before it commits.
		first.does, first.before, first.after = behaviour{atOnce, succeeds}, 0, timeout-upTo(r, lease/2)
		outage := move{name: "lapse", kind: moveOutage, guard: first.guard, at: first.at + lease/4, before: lease + upTo(r, lease/2)}
		second := *first
		second.name, second.Key, second.guard = "respelt", " "+plainly(first.Key), (first.guard+1)%p.guards
		second.at, second.after = first.at+lease+upTo(r, lease/4), pauseOf(r)
		p.moves = append(p.moves, outage, second)
	}
}

// plainly returns the key of which this is a spelling.
func plainly(spelling string) string { return strings.ToLower(strings.TrimSpace(spelling)) }

// countSpelling notes what became of a call after another spelling had run. The caller holds mu.
func (w *world) countSpelling(a *actor) {
	otherRan := slices.ContainsFunc(a.key.calls, func(c *actor) bool { return c.Key != a.Key && c.worker().ran })
	switch {
	case !otherRan:
	case a.worker().ran:
		w.reached[spellingRan]++
	case a.answer.code == "request_mismatch":
		w.reached[spellingRefused]++
	}
}

// checkSpellingsOverTime lets the records expire, and tries a new spelling before and after each kind does.
// An operator settles what is unknown on its last day, which makes those records last longest.
func (w *world) checkSpellingsOverTime(inspector *process) {
	ctx, rest := context.Background(), time.Now()
	for info := range inspector.guard.List(ctx) {
		if info.Front == "group" {
			w.locked(func() { w.violate(groupListed, "it is %s", info.State) })
		}
	}
	const lastDay = 29 * day
	for _, after := range []time.Duration{0, day - time.Hour, day + time.Hour, lastDay, 2 * lastDay, 3 * lastDay} {
		time.Sleep(time.Until(rest.Add(after)))
		for _, name := range keys {
			var standing []idempotency.RecordInfo
			for _, id := range w.keys[name].records {
				info, err := inspector.guard.Lookup(ctx, id)
				if errors.Is(err, idempotency.ErrNotFound) || info.State == idempotency.StateAbandoned {
					continue
				}
				if standing = append(standing, info); after == lastDay && info.State == idempotency.StateUnknown {
					_ = inspector.guard.ResolveHappened(ctx, id, info.Attempt, successOf("an operator"), "found late") // a milestone shows that some succeed
				}
			}
			w.tryNewSpelling(name, standing, after > lastDay, inspector)
		}
	}
}

// tryNewSpelling sends a call that has no effect and leaves no record. It must be held back
// by the record of any effect, and by nothing but a record.
func (w *world) tryNewSpelling(name string, standing []idempotency.RecordInfo, late bool, inspector *process) {
	// The call has a truth of its own, as to run again after an expiry is no violation.
	a := &actor{key: &keyTruth{}, process: inspector, move: move{
		name: "new-" + name, does: behaviour{never, declaresNone}, request: request{Key: name + "  ", Amount: usualAmount},
	}}
	w.call(a)

	w.mu.Lock()
	defer w.mu.Unlock()
	key := w.keys[name]
	ranBefore := slices.ContainsFunc(standing, func(info idempotency.RecordInfo) bool {
		owner := w.owners[info.Attempt]
		return owner != nil && owner.landed
	})
	switch {
	case a.ran && ranBefore && !key.misled:
		w.violateUnlessForgotten(key, ranBesideRecord, "%s", a.name)
	case !a.ran && len(standing) == 0:
		w.violate(heldByNothing, "%s got %d %s", a.name, a.answer.status, a.answer.code)
	case late && ranBefore:
		w.reached[spellingHeldLate]++
	case late && a.ran && len(key.ledger) > 0:
		w.reached[spellingRanAfterward]++
	}
}
