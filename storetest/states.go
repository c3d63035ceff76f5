package storetest

import (
	"time"

	"github.com/idempotency/idempotency"
)

// A phase is how far a record has come.
type phase string

const (
	absent      phase = "absent"
	running     phase = "unfinished, with a live lease"
	lapsed      phase = "unfinished, with a lapsed lease"
	done        phase = "done"
	expired     phase = "expired while unfinished"
	expiredDone phase = "expired after it was done"
)

// A state is what a call finds under its id.
type state struct {
	phase phase
	owner idempotency.Owner
}

func (s state) exists() bool { return s.phase == running || s.phase == lapsed || s.phase == done }

func (s state) String() string {
	switch {
	case s.phase == absent:
		return "the record is absent"
	case s.owner == caller:
		return "the caller's own record is " + string(s.phase)
	case s.owner == rival:
		return "another owner's record (for TakeOver, from's) is " + string(s.phase)
	default:
		return "a third owner's record is " + string(s.phase)
	}
}

var states = []state{
	{phase: absent},
	{running, caller}, {lapsed, caller}, {done, caller}, {expired, caller}, {expiredDone, caller},
	{running, rival}, {lapsed, rival}, {done, rival}, {expired, rival}, {expiredDone, rival},
	{lapsed, stranger},
}

// An effect is what a call does to the record.
type effect int

const (
	keeps effect = iota
	deletes
	claims
	renews
	finishes
)

// An outcome is what the contract asks of a call in one state.
type outcome struct {
	effect effect
	err    error
	rule   string
}

// A method is one of the store's, with its outcome in every state.
type method struct {
	call    func(*checker, idempotency.Write) reply
	outcome func(state) outcome
}

func (s state) unfinishedBy(owner idempotency.Owner) bool {
	return s.owner == owner && (s.phase == running || s.phase == lapsed)
}

var getRules = method{
	func(c *checker, w idempotency.Write) reply { return c.get(w.ID) },
	func(s state) outcome {
		if s.exists() {
			return outcome{keeps, nil, "reads return the record as it was written, and change nothing"}
		}
		return outcome{keeps, idempotency.ErrNotFound, "Get returns ErrNotFound for an absent record, and an expired record is absent"}
	},
}

const claimInTheWay = "Claim changes nothing and returns the record that is in the way, even if its lease has lapsed"

var claimRules = method{(*checker).claim, func(s state) outcome {
	switch {
	case !s.exists():
		return outcome{claims, nil, "Claim creates an unfinished record if there is none, and an expired record is absent"}
	case s.unfinishedBy(caller):
		return outcome{keeps, nil, "a repeated Claim reports true and changes nothing, since the first reply may have been lost"}
	}
	return outcome{keeps, nil, claimInTheWay}
}}

var renewRules = method{(*checker).renew, func(s state) outcome {
	if s.unfinishedBy(caller) {
		return outcome{renews, nil, "Renew replaces the data, lease and expiry of the owner's unfinished record, lapsed or not, and its age goes on counting"}
	}
	return outcome{keeps, idempotency.ErrNotOwner, "Renew changes nothing and returns ErrNotOwner if the record is absent, done or another's"}
}}

var finishRules = method{(*checker).finish, func(s state) outcome {
	switch {
	case !s.exists():
		return outcome{finishes, nil, "Finish creates the record if it is absent or has expired, so that no result is lost"}
	case s.unfinishedBy(caller):
		return outcome{finishes, nil, "Finish makes the owner's record done, with the new data and expiry, even if its lease has lapsed"}
	case s.owner == caller:
		return outcome{keeps, nil, "a repeated Finish returns nil, and the first result stands"}
	}
	return outcome{keeps, idempotency.ErrNotOwner, "Finish changes nothing and returns ErrNotOwner if the record is another's"}
}}

var releaseRules = method{
	func(c *checker, w idempotency.Write) reply { return c.release(w.ID, w.Owner) },
	func(s state) outcome {
		if s.unfinishedBy(caller) {
			return outcome{deletes, nil, "Release deletes the owner's unfinished record"}
		}
		return outcome{keeps, nil, "Release changes nothing and returns nil if the record is absent, done or another's"}
	},
}

var takeOverRules = method{
	func(c *checker, w idempotency.Write) reply { return c.takeOver(rival, w) },
	func(s state) outcome {
		switch {
		case s == state{lapsed, rival}:
			return outcome{claims, nil, "TakeOver replaces from's lapsed record with a new one, of age zero"}
		case s.unfinishedBy(caller):
			return outcome{keeps, nil, "a repeated TakeOver returns nil and changes nothing, since the first reply may have been lost"}
		}
		return outcome{keeps, idempotency.ErrNotOwner, "TakeOver changes nothing and returns ErrNotOwner unless the record is from's, unfinished and lapsed"}
	},
}

var forgetRules = method{
	func(c *checker, w idempotency.Write) reply { return c.forget(w.ID, w.Owner) },
	func(s state) outcome {
		if s == (state{done, caller}) {
			return outcome{deletes, nil, "Forget deletes the owner's done record"}
		}
		return outcome{keeps, nil, "Forget changes nothing and returns nil if the record is absent, unfinished or another's"}
	},
}

// run calls the method in every state. A record does not tell its expiry, so
// that takes two more rounds, in which one of the two TTLs runs out.
func (m method) run(c *checker) {
	m.withLongTTLs(c)
	m.withBriefNewTTL(c)
	m.withBriefOldTTL(c)
}

func (m method) withLongTTLs(c *checker) {
	ids, before := c.arrangeAll()
	for i, s := range states {
		c.explain(m.outcome(s).rule, s.String())
		w := c.write(ids[i], caller)
		w.Lease *= 2
		c.wantStored(w.ID, m.apply(c, s, before[i], w))
	}
}

func (m method) withBriefNewTTL(c *checker) {
	ids, want := c.arrangeAll()
	for i, s := range states {
		c.explain(m.outcome(s).rule, s.String())
		m.apply(c, s, want[i], expiring(c.write(ids[i], caller), brief))
	}
	c.pass(brief)
	for i, s := range states {
		c.explain(m.outcome(s).rule, s.String()+"; then the TTL of the call runs out, but not the one before it")
		if m.outcome(s).effect != keeps {
			want[i] = nil
		}
		c.wantStored(ids[i], want[i])
	}
}

func (m method) withBriefOldTTL(c *checker) {
	ids, want := make([]idempotency.ID, len(states)), make([]*model, len(states))
	var longest time.Duration
	for i, s := range states {
		if !s.exists() {
			continue
		}
		c.explain(m.outcome(s).rule, s.String())
		longest = max(longest, c.inTime(func(d time.Duration) {
			ids[i] = c.newID()
			old := c.arrange(s, expiring(c.write(ids[i], s.owner), d))
			want[i] = m.apply(c, s, old, c.write(ids[i], caller))
		}))
	}
	c.pass(longest)
	for i, s := range states {
		if !s.exists() {
			continue
		}
		c.explain(m.outcome(s).rule, s.String()+"; then the TTL from before the call runs out, but not the call's")
		if m.outcome(s).effect == keeps {
			want[i] = nil
		}
		c.wantStored(ids[i], want[i])
	}
}

// apply makes the call, checks its reply, and returns what it should have left.
func (m method) apply(c *checker, s state, before *model, w idempotency.Write) *model {
	return m.judge(c, s, before, w, m.call(c, w))
}

func (m method) judge(c *checker, s state, before *model, w idempotency.Write, r reply) *model {
	want := m.outcome(s)
	c.wantErr(r, want.err)
	if r.method == "Claim" {
		if c.wantClaimed(r, !s.exists() || s.unfinishedBy(caller)); !r.claimed {
			c.wantRecord(r, r.record, before)
		}
	}
	switch want.effect {
	case keeps:
		return before
	case claims:
		return claimedBy(w, r)
	case renews:
		return before.renewedBy(w, r)
	case finishes:
		return finishedBy(w)
	default:
		return nil
	}
}

// arrange brings w into a state that exists, without waiting.
func (c *checker) arrange(s state, w idempotency.Write) *model {
	m := c.mustClaim(w)
	switch s.phase {
	case lapsed:
		return c.mustLapse(m)
	case done:
		return c.mustFinish(w)
	default:
		return m
	}
}

// arrangeAll brings a new id into each of the states, and lets leases and TTLs
// run out by themselves.
func (c *checker) arrangeAll() ([]idempotency.ID, []*model) {
	ids, models := make([]idempotency.ID, len(states)), make([]*model, len(states))
	for i, s := range states {
		c.explain("Claim creates a record under a new id, and its owner can finish it", "setting up: "+s.String())
		ids[i] = c.newID()
		w := c.write(ids[i], s.owner)
		switch s.phase {
		case absent:
		case running:
			models[i] = c.mustClaim(w)
		case lapsed:
			w.Lease = brief
			models[i] = c.mustClaim(w)
		case done:
			c.mustClaim(w)
			models[i] = c.mustFinish(c.write(w.ID, w.Owner))
		case expired:
			c.mustClaim(expiring(w, brief))
		case expiredDone:
			c.mustClaim(w)
			c.mustFinish(expiring(w, brief))
		}
	}
	c.pass(brief)
	return ids, models
}
