package storetest

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
)

// Replace has cases of its own: its outcome depends on what was read, as well as on
// the state that it finds.

func (c *checker) replace(old idempotency.Record, w idempotency.Write, asDone bool) reply {
	return c.call("Replace", func(ctx context.Context, r *reply) { r.err = c.Store.Replace(ctx, old, w, asDone) })
}

func (c *checker) mustReplace(m *model, w idempotency.Write, asDone bool) *model {
	r := c.replace(m.read(), w, asDone)
	c.wantErr(r, nil)
	return m.replacedBy(w, asDone, r)
}

// read returns the parts of m that Replace compares.
func (m *model) read() idempotency.Record {
	return idempotency.Record{ID: m.ID, Owner: m.Owner, Data: m.Data, Done: m.done}
}

func (m *model) replacedBy(w idempotency.Write, asDone bool, r reply) *model {
	w.Lease = 0
	switch {
	case asDone:
		return finishedBy(w)
	case m.done:
		return claimedBy(w, r)
	}
	return m.renewedBy(w, r)
}

// A swap is one of the four things that Replace can do.
type swap struct {
	from   phase
	asDone bool
}

var swaps = []swap{{lapsed, false}, {lapsed, true}, {done, false}, {done, true}}

func (s swap) String() string {
	return fmt.Sprintf("Replace, with done %v, of a record that is %s", s.asDone, s.from)
}

// arrangeSwap returns a new record that s can replace, with a TTL of ttl.
func (c *checker) arrangeSwap(s swap, ttl time.Duration) *model {
	return c.arrange(state{s.from, rival}, expiring(c.write(c.newID(), rival), ttl))
}

func replaceInEveryState(c *checker) {
	for _, asDone := range []bool{false, true} {
		ids, before := c.arrangeAll()
		for i, s := range states {
			situation := fmt.Sprintf("%v, and done is %v", s, asDone)
			w := c.write(ids[i], caller)
			if s.phase == lapsed || s.phase == done {
				c.explain("Replace swaps a record that is done or lapsed, grants no lease, and keeps the age of an unfinished record", situation)
				c.wantStored(w.ID, c.mustReplace(before[i], w, asDone))
				continue
			}
			c.explain("Replace changes nothing and returns ErrNotOwner if the record is absent or its lease is running", situation)
			old := idempotency.Record{ID: w.ID, Owner: s.owner}
			if before[i] != nil {
				old = before[i].read()
			}
			c.wantErr(c.replace(old, w, asDone), idempotency.ErrNotOwner)
			c.wantStored(w.ID, before[i])
		}
	}
}

func replaceChanged(c *checker) {
	changes := []struct {
		name  string
		apply func(*idempotency.Record)
	}{
		{"owner", func(r *idempotency.Record) { r.Owner[15]++ }},
		{"state", func(r *idempotency.Record) { r.Done = !r.Done }},
		{"last byte of data", func(r *idempotency.Record) { r.Data = slices.Concat(r.Data[:len(r.Data)-1], []byte("#")) }},
		{"length of data", func(r *idempotency.Record) { r.Data = r.Data[:len(r.Data)-1] }},
	}
	for _, s := range swaps {
		c.explain("Claim creates a record under a new id", "setting up")
		m := c.arrangeSwap(s, long)
		for _, change := range changes {
			c.explain("Replace changes nothing and returns ErrNotOwner unless the record has the Owner, Done and Data that were read",
				fmt.Sprintf("%v, and was read with another %s", s, change.name))
			old := m.read()
			change.apply(&old)
			c.wantErr(c.replace(old, c.write(m.ID, caller), s.asDone), idempotency.ErrNotOwner)
			c.wantGet(m.ID, m)
		}
	}
}

func replaceRepeated(c *checker) {
	var ending []*model
	var longest time.Duration
	for _, s := range swaps {
		c.explain("a repeated Replace returns nil and changes nothing, since the first reply may have been lost", s.String())
		m := c.arrangeSwap(s, long)
		w := c.write(m.ID, caller)
		want := c.mustReplace(m, w, s.asDone)
		c.wantErr(c.replace(m.read(), w, s.asDone), nil)
		c.wantStored(m.ID, want)

		var short *model
		longest = max(longest, c.inTime(func(d time.Duration) {
			short = c.arrangeSwap(s, d)
			w := expiring(c.write(short.ID, caller), d)
			c.mustReplace(short, w, s.asDone)
			c.mustReplace(short, expiring(w, long), s.asDone)
		}))
		ending = append(ending, short)

		c.explain("Replace is a repeat only if the record has its Owner, Data and state", s.String()+", and then one that differs in one of them")
		byAnother := w
		byAnother.Owner = stranger
		c.wantErr(c.replace(m.read(), byAnother, s.asDone), idempotency.ErrNotOwner)
		c.wantErr(c.replace(m.read(), c.write(m.ID, caller), s.asDone), idempotency.ErrNotOwner)
		c.wantErr(c.replace(m.read(), w, !s.asDone), idempotency.ErrNotOwner)
		c.wantGet(m.ID, want)
	}
	c.pass(longest)
	for i, s := range swaps {
		c.explain("a repeated Replace does not move the expiry", s.String()+", and again with a longer TTL; then the first TTL runs out")
		c.wantStored(ending[i].ID, nil)
	}
}

func replaceExpiry(c *checker) {
	const rule = "a replacement expires after its TTL or when the old record would have, whichever is later, " +
		"but the result of an unfinished record lasts just its TTL"
	var shortened, lengthened, ended []*model
	var longest time.Duration
	for _, s := range swaps {
		c.explain(rule, s.String())
		m := c.arrangeSwap(s, long)
		shortened = append(shortened, c.mustReplace(m, expiring(c.write(m.ID, caller), brief), s.asDone))
		longest = max(longest, c.inTime(func(d time.Duration) {
			m = c.arrangeSwap(s, d)
			m = c.mustReplace(m, c.write(m.ID, caller), s.asDone)
		}))
		lengthened = append(lengthened, m)
		longest = max(longest, c.inTime(func(d time.Duration) { m = c.arrangeSwap(s, d) }))
		ended = append(ended, m)
	}
	c.pass(longest)
	for i, s := range swaps {
		c.explain(rule, s.String()+"; then the TTL of the call runs out, but not the one before it")
		if m := shortened[i]; s == (swap{lapsed, true}) {
			c.wantStored(m.ID, nil)
		} else {
			c.wantStored(m.ID, m)
		}
		c.explain(rule, s.String()+"; then the TTL from before the call runs out, but not the call's")
		c.wantStored(lengthened[i].ID, lengthened[i])

		c.explain("Replace returns ErrNotOwner if the record has expired since it was read", s.String())
		m := ended[i]
		c.wantErr(c.replace(m.read(), c.write(m.ID, caller), s.asDone), idempotency.ErrNotOwner)
		c.wantErr(c.replace(m.read(), m.Write, m.done), idempotency.ErrNotOwner)
		c.wantStored(m.ID, nil)
	}
}

func replaceLarge(c *checker) {
	for _, s := range swaps {
		c.explain("Replace compares all of the data, however long", s.String()+" and has 256 KiB of data")
		w := c.write(c.newID(), rival)
		w.Data = append(bytes.Repeat([]byte{0xff}, 256<<10), 0)
		m := c.arrange(state{s.from, rival}, w)
		old := m.read()
		old.Data = append(bytes.Repeat([]byte{0xff}, 256<<10), 1)
		c.wantErr(c.replace(old, c.write(m.ID, caller), s.asDone), idempotency.ErrNotOwner)

		w.Data = old.Data
		want := c.mustReplace(m, w, s.asDone)
		c.wantErr(c.replace(m.read(), w, s.asDone), nil)
		c.wantGet(m.ID, want)
	}
}

func racingReplaces(c *checker) {
	for round := range rounds {
		s := swaps[round%len(swaps)]
		c.explain(atomic+"one replacement wins, and the others get ErrNotOwner", "concurrent calls of "+s.String())
		m := c.arrangeSwap(s, long)
		replace := func(w idempotency.Write) reply { return c.replace(m.read(), w, s.asDone) }
		writes, replies := c.contest(round, m.ID, replace)
		won := c.winner(replies)
		c.wantGet(m.ID, m.replacedBy(writes[won], s.asDone, replies[won]))

		c.explain(atomic+"a repeated Replace returns nil, and no claim gets in between", "concurrent copies of "+s.String())
		m = c.arrangeSwap(s, long)
		ours, theirs := c.write(m.ID, caller), c.write(m.ID, stranger)
		again := func() reply { return replace(ours) }
		for _, r := range race(round, again, again, func() reply { return c.claim(theirs) }) {
			c.wantClaimed(r, false)
		}

		for _, other := range []struct {
			name  string
			owner idempotency.Owner
			call  func(idempotency.Write) reply
		}{
			{"the old owner's Renew", rival, c.renew},
			{"the old owner's Finish", rival, c.finish},
			{"another's TakeOver", stranger, func(w idempotency.Write) reply { return c.takeOver(rival, w) }},
		} {
			c.explain(atomic+"of two writes over a lapsed record, one wins", "Replace against "+other.name)
			m = c.arrangeSwap(swap{from: lapsed}, long)
			ours, theirs = c.write(m.ID, caller), c.write(m.ID, other.owner)
			replies = race(round, again, func() reply { return other.call(theirs) })
			want := []idempotency.Write{ours, theirs}[c.winner(replies)]
			if got := c.get(m.ID); got.err != nil || !bytes.Equal(got.record.Data, want.Data) {
				c.failf("Get returned the Data %q and the error %v, want the winner's %q", got.record.Data, got.err, want.Data)
			}
		}
	}
}
