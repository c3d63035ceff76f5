package storetest

import (
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	rounds = 20
	racers = 8
	atomic = "every method is atomic: "
)

// race makes the calls at once. One of them starts late, by more in each round,
// so that the rounds try different overlaps.
func race(round int, calls ...func() reply) []reply {
	replies, start := make([]reply, len(calls)), make(chan struct{})
	var wg sync.WaitGroup
	for i, call := range calls {
		wg.Go(func() {
			<-start
			if i == round%len(calls) {
				time.Sleep(time.Duration(round/2) * 30 * time.Microsecond)
			}
			replies[i] = call()
		})
	}
	close(start)
	wg.Wait()
	return replies
}

// contest races one call for each of several owners.
func (c *checker) contest(round int, id idempotency.ID, call func(idempotency.Write) reply) ([]idempotency.Write, []reply) {
	writes, calls := make([]idempotency.Write, racers), make([]func() reply, racers)
	for i := range writes {
		writes[i] = c.write(id, idempotency.Owner{1, byte(i)})
		calls[i] = func() reply { return call(writes[i]) }
	}
	return writes, race(round, calls...)
}

// winner returns the index of the only call that succeeded.
func (c *checker) winner(replies []reply) int {
	var won []int
	for i, r := range replies {
		if r.method != "Claim" && errors.Is(r.err, idempotency.ErrNotOwner) {
			continue
		}
		if c.wantErr(r, nil); r.method != "Claim" || r.claimed {
			won = append(won, i)
		}
	}
	if len(won) != 1 {
		c.failf("%d of %d calls succeeded, want exactly one", len(won), len(replies))
	}
	return won[0]
}

func racingClaims(c *checker) {
	c.explain("Claim creates a record under a new id", "setting up")
	var ids []idempotency.ID
	for range rounds {
		ids = append(ids, c.newID(), c.mustClaim(expiring(c.write(c.newID(), rival), brief)).ID)
	}
	c.pass(brief)
	for i, id := range ids {
		c.explain(atomic+"one claim wins, and the others get its record",
			"concurrent claims of "+[]string{"a new id", "an id whose record has expired"}[i%2])
		writes, replies := c.contest(i/2, id, c.claim)
		won := c.winner(replies)
		m := claimedBy(writes[won], replies[won])
		for _, r := range replies {
			if !r.claimed {
				c.wantRecord(r, r.record, m)
			}
		}
		c.wantGet(id, m)
	}

	c.explain(atomic+"a repeated Claim reports true", "concurrent copies of one claim")
	for round := range rounds {
		w := c.write(c.newID(), caller)
		claim := func() reply { return c.claim(w) }
		for _, r := range race(round, claim, claim, claim) {
			c.wantClaimed(r, true)
		}
	}
}

func racingFinishes(c *checker) {
	for round := range rounds {
		c.explain(atomic+"one result is saved, and the others get ErrNotOwner", "several owners finish an absent record at once")
		id := c.newID()
		writes, replies := c.contest(round, id, c.finish)
		c.wantGet(id, finishedBy(writes[c.winner(replies)]))

		c.explain(atomic+"either the result or the claim gets the id", "Finish of an absent record against another's Claim")
		id = c.newID()
		result, claim := c.write(id, rival), c.write(id, caller)
		replies = race(round, func() reply { return c.finish(result) }, func() reply { return c.claim(claim) })
		c.wantGet(id, []*model{finishedBy(result), claimedBy(claim, replies[1])}[c.winner(replies)])

		c.explain(atomic+"a late Renew does not undo a result", "Finish against the same owner's Renew")
		m := c.mustClaim(c.write(c.newID(), caller))
		result = c.write(m.ID, caller)
		replies = race(round, func() reply { return c.finish(result) }, func() reply { return c.renew(m.Write) })
		c.wantErr(replies[0], nil)
		if replies[1].err != nil {
			c.wantErr(replies[1], idempotency.ErrNotOwner)
		}
		c.wantGet(m.ID, finishedBy(result))
	}
}

func racingTakeOvers(c *checker) {
	takeOver := func(w idempotency.Write) reply { return c.takeOver(rival, w) }
	newLapsed := func() *model { return c.arrange(state{lapsed, rival}, c.write(c.newID(), rival)) }
	for round := range rounds {
		c.explain(atomic+"one take-over wins, and the others get ErrNotOwner", "concurrent take-overs of a lapsed record")
		m := newLapsed()
		writes, replies := c.contest(round, m.ID, takeOver)
		won := c.winner(replies)
		c.wantGet(m.ID, claimedBy(writes[won], replies[won]))

		c.explain(atomic+"either the old owner keeps the record or the new one gets it", "TakeOver against the old owner's Renew")
		m = newLapsed()
		theirs, ours := c.write(m.ID, rival), c.write(m.ID, caller)
		replies = race(round, func() reply { return c.renew(theirs) }, func() reply { return takeOver(ours) })
		c.wantGet(m.ID, []*model{m.renewedBy(theirs, replies[0]), claimedBy(ours, replies[1])}[c.winner(replies)])

		c.explain(c.rule, "TakeOver against the old owner's Finish")
		m = newLapsed()
		theirs, ours = c.write(m.ID, rival), c.write(m.ID, caller)
		replies = race(round, func() reply { return c.finish(theirs) }, func() reply { return takeOver(ours) })
		c.wantGet(m.ID, []*model{finishedBy(theirs), claimedBy(ours, replies[1])}[c.winner(replies)])

		c.explain(atomic+"the record is either taken over or deleted", "TakeOver against the old owner's Release")
		m = newLapsed()
		ours = c.write(m.ID, caller)
		replies = race(round, func() reply { return c.release(m.ID, rival) }, func() reply { return takeOver(ours) })
		c.wantErr(replies[0], nil)
		if replies[1].err == nil {
			c.wantGet(m.ID, claimedBy(ours, replies[1]))
		} else {
			c.wantErr(replies[1], idempotency.ErrNotOwner)
			c.wantGet(m.ID, nil)
		}
	}
}

func racingDeletes(c *checker) {
	for round := range rounds {
		c.explain(atomic+"in either order the result is saved", "Release against the same owner's Finish")
		m := c.mustClaim(c.write(c.newID(), rival))
		result := c.write(m.ID, rival)
		for _, r := range race(round, func() reply { return c.release(m.ID, rival) }, func() reply { return c.finish(result) }) {
			c.wantErr(r, nil)
		}
		c.wantGet(m.ID, finishedBy(result))

		c.explain(atomic+"a second Forget spares the claim that followed the first", "several callers forget a result, then claim its id")
		writes, replies := c.contest(round, m.ID, func(w idempotency.Write) reply {
			if r := c.forget(w.ID, rival); r.err != nil {
				return r
			}
			return c.claim(w)
		})
		won := c.winner(replies)
		c.wantGet(m.ID, claimedBy(writes[won], replies[won]))

		c.explain(atomic+"Claim either wins or returns the record that was in the way", "Claim against the holder's Release")
		m = c.mustClaim(c.write(c.newID(), rival))
		claim := c.write(m.ID, caller)
		replies = race(round, func() reply { return c.claim(claim) }, func() reply { return c.release(m.ID, rival) })
		c.wantErr(replies[0], nil)
		c.wantErr(replies[1], nil)
		if r := replies[0]; r.claimed {
			c.wantGet(m.ID, claimedBy(claim, r))
		} else {
			c.wantRecord(r, r.record, m)
			c.wantGet(m.ID, nil)
		}
	}
}

func racingReads(c *checker) {
	for round := range rounds {
		c.explain(atomic+"a read sees the record before a write or after it, never missing or half changed", "Get and Claim against Finish")
		m := c.mustClaim(c.write(c.newID(), rival))
		result, claim := c.write(m.ID, rival), c.write(m.ID, caller)
		replies := race(round,
			func() reply { return c.finish(result) },
			func() reply { return c.get(m.ID) },
			func() reply { return c.claim(claim) })
		c.wantErr(replies[0], nil)
		for _, r := range replies[1:] {
			if c.wantClaimed(r, false); r.record.Done {
				c.wantRecord(r, r.record, finishedBy(result))
			} else {
				c.wantRecord(r, r.record, m)
			}
		}
	}
}
