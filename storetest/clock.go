package storetest

import "time"

const (
	// slack allows for a store that rounds each of its times to the millisecond.
	slack = 3 * time.Millisecond

	// Only brief times are expected to run out, and only long ones to last.
	brief = 15 * time.Millisecond
	long  = time.Hour

	// patience is how long to wait for what should happen at once.
	patience = time.Minute
)

// An instant is a reading of real time and of the sum of all advances.
type instant struct {
	real     time.Time
	advanced time.Duration
}

// A span holds the readings before and after a call. The store looked at its
// own clock somewhere in between.
type span struct{ start, end instant }

func (c *checker) now() instant { return instant{time.Now(), c.advanced} }

// between bounds what the store's clock can have counted from one call to a
// later one. A slow machine only widens the bounds.
func (c *checker) between(a, b span) (least, most time.Duration) {
	least = b.start.advanced - a.end.advanced
	most = least + b.end.real.Sub(a.start.real)
	if c.Advance == nil {
		least = b.start.real.Sub(a.end.real)
	}
	return least - slack, most + slack
}

// pass lets more than d go by on the store's clock.
func (c *checker) pass(d time.Duration) {
	d += 2 * slack
	if c.Advance != nil {
		c.Advance(d)
		c.advanced += d
		return
	}

	// The store has the last word on its time. It is asked about a record made
	// for the purpose, as a read may tidy up the one that a case is about.
	defer c.explain(c.rule, c.situation)
	c.explain("a lease lapses when its time is up", "waiting for a lease of "+d.String())
	w := c.write(c.newID(), stranger)
	w.Lease = d
	c.mustClaim(w)
	time.Sleep(d)
	for deadline := time.Now().Add(patience); ; time.Sleep(brief) {
		got := c.get(w.ID)
		c.wantErr(got, nil)
		if got.record.Lease <= 0 {
			break
		}
		if time.Now().After(deadline) {
			c.failf("%v of it is left after %v", got.record.Lease, patience)
		}
	}
	c.wantErr(c.release(w.ID, w.Owner), nil)
}

// inTime runs steps that must all end before a lease or TTL of d does, and
// returns the d with which they did. A try that took too long proves nothing,
// and is made again with more time.
func (c *checker) inTime(steps func(d time.Duration)) time.Duration {
	for d := 4 * brief; d < 2*patience; d *= 2 {
		start := time.Now()
		err := attempt(func() { steps(d) })
		if time.Since(start)+slack >= d {
			continue
		}
		if err != nil {
			panic(err)
		}
		return d
	}
	c.failf("a few calls took longer than %v", patience)
	return 0
}
