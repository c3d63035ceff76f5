package storetest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/idempotency/idempotency"
)

// A writer is a way to bring a Write into the store under a new id.
type writer struct {
	name  string
	write func(*checker, idempotency.Write) *model
}

var writers = []writer{
	{"Claim", (*checker).mustClaim},
	{"Renew", func(c *checker, w idempotency.Write) *model {
		return c.mustRenew(c.mustClaim(c.write(w.ID, w.Owner)), w)
	}},
	{"TakeOver", func(c *checker, w idempotency.Write) *model {
		c.mustLapse(c.mustClaim(c.write(w.ID, rival)))
		return c.mustTakeOver(rival, w)
	}},
	{"Finish", func(c *checker, w idempotency.Write) *model {
		c.mustClaim(c.write(w.ID, w.Owner))
		return c.mustFinish(w)
	}},
	{"Replace", func(c *checker, w idempotency.Write) *model {
		return c.mustReplace(c.mustLapse(c.mustClaim(c.write(w.ID, rival))), w, true)
	}},
	{"Finish without a claim", (*checker).mustFinish},
}

func zeroLease(c *checker) {
	c.explain("a zero lease lapses at once, and the record stays", "Renew with a zero lease")
	m := c.mustLapse(c.mustClaim(c.write(c.newID(), rival)))
	c.wantStored(m.ID, m)

	c.explain(c.rule, "TakeOver straight after a Renew with a zero lease")
	m = c.mustLapse(c.mustClaim(c.write(c.newID(), rival)))
	c.wantStored(m.ID, c.mustTakeOver(rival, c.write(m.ID, caller)))
}

func shortDurations(c *checker) {
	const rule = "leases, ages and expiry go by the store's clock, to the millisecond or finer"
	var (
		leased, ending []*model
		longest        time.Duration
	)
	for _, wr := range writers {
		c.explain(rule, wr.name+" with a lease that is no whole number of seconds")
		w := c.write(c.newID(), caller)
		w.Lease += 567 * time.Millisecond
		leased = append(leased, wr.write(c, w))

		c.explain(rule, wr.name+" with a TTL of under a second, which has not run out")
		var m *model
		longest = max(longest, c.inTime(func(d time.Duration) {
			m = wr.write(c, expiring(c.write(c.newID(), caller), d))
			c.wantGet(m.ID, m)
		}))

		c.explain("any positive TTL is valid", wr.name+" with a TTL of a microsecond")
		ending = append(ending, m, wr.write(c, expiring(c.write(c.newID(), caller), time.Microsecond)))
	}
	c.pass(longest)
	for i, wr := range writers {
		c.explain(rule, wr.name+" with a lease that is no whole number of seconds")
		c.wantStored(leased[i].ID, leased[i])
		for _, m := range ending[2*i:][:2] {
			c.explain(rule, fmt.Sprintf("%s with a TTL of %v, which has run out", wr.name, m.TTL))
			c.wantStored(m.ID, nil)
		}
	}
}

func longDurations(c *checker) {
	const month = 30 * 24 * time.Hour // more milliseconds than an int32 holds
	var models []*model
	for _, wr := range writers {
		c.explain("a record lasts for its TTL, however long", wr.name+" with a lease and a TTL of 30 days")
		models = append(models, wr.write(c, expiring(c.write(c.newID(), caller), month)))
	}
	after := func(d time.Duration, when string, present bool) {
		c.pass(d)
		for i, m := range models {
			c.explain("a record lasts for its TTL, however long, and no longer", writers[i].name+" with a lease and a TTL of 30 days, "+when)
			if present {
				c.wantStored(m.ID, m)
			} else {
				c.wantStored(m.ID, nil)
			}
		}
	}
	after(brief, "a moment later", true)
	if c.Advance != nil {
		after(month-long, "an hour before the end", true)
		after(long, "just after the end", false)
	}
}

func opaqueData(c *checker) {
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	large := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large) // never fails
	for _, data := range [][]byte{nil, {}, {0}, everyByte, []byte("007"), []byte(" '\"\\%s\r\n\xff\x00 "), large} {
		for _, wr := range writers {
			c.explain("a store holds opaque bytes, of any value and length", fmt.Sprintf("%s with %d bytes of data", wr.name, len(data)))
			w := c.write(c.newID(), caller)
			w.Data = data
			c.wantStored(w.ID, wr.write(c, w))
			c.wantErr(c.release(w.ID, w.Owner), nil)
			c.wantErr(c.forget(w.ID, w.Owner), nil)
		}
	}
}

func opaqueIDsAndOwners(c *checker) {
	base := [16]byte([]byte("{a}\x00\xff\xfe*?[':% \r\nZ"))
	c.explain("ids and owners are any 16 bytes", "Claim with bytes that are special in text")
	first := c.mustClaim(c.write(base, base))
	for i := range base {
		other := base
		other[i] ^= 'a' ^ 'A'

		c.explain("every bit of an id counts", fmt.Sprintf("two ids differ in byte %d alone", i))
		c.wantStored(other, c.mustClaim(c.write(other, other)))

		c.explain("every bit of an owner counts", fmt.Sprintf("two owners differ in byte %d alone", i))
		w := c.write(base, other)
		c.wantClaimed(c.claim(w), false)
		c.wantErr(c.renew(w), idempotency.ErrNotOwner)
		c.wantErr(c.finish(w), idempotency.ErrNotOwner)
		c.wantErr(c.release(base, other), nil)
		c.wantGet(base, first)
	}
}

// scribble overwrites b, and the room that an append to it would use.
func scribble(b []byte) {
	b = b[:cap(b)]
	for i := range b {
		b[i] = '#'
	}
}

func noSharedMemory(c *checker) {
	models := map[idempotency.ID]*model{}
	var reads []func() []idempotency.Record
	for _, wr := range writers {
		c.explain("a store keeps no reference to the Data that it is given", "the caller reuses its slice after "+wr.name)
		w := c.write(c.newID(), caller)
		data := bytes.Clone(w.Data)
		m := wr.write(c, w)
		m.Data = data
		scribble(w.Data)
		c.wantGet(m.ID, m)

		models[m.ID] = m
		reads = append(reads,
			func() []idempotency.Record { return []idempotency.Record{c.get(m.ID).record} },
			func() []idempotency.Record { return []idempotency.Record{c.claim(c.write(m.ID, rival)).record} })
	}
	reads = append(reads, func() (all []idempotency.Record) {
		c.walk(1000, func(r reply) { all = append(all, r.page...) })
		return all
	})

	c.explain("the Data that a store returns is the caller's to keep and to change",
		"the caller keeps what Get, Claim and ListUnfinished return, then overwrites each slice up to its capacity")
	var kept []idempotency.Record
	for _, read := range reads {
		kept = append(kept, read()...)
	}
	for _, got := range kept {
		m := models[got.ID]
		if m == nil {
			c.failf("a read failed, or returned the unknown ID %v", got.ID)
		} else if !bytes.Equal(got.Data, m.Data) {
			c.failf("Data that the caller kept is now %.40q, want %q", got.Data, m.Data)
		}
		scribble(got.Data)
	}
	for id, m := range models {
		c.wantStored(id, m)
	}
}

func endedContext(c *checker) {
	ctx, cancel := context.WithCancel(c.ctx)
	cancel()
	ended := &checker{Subject: c.Subject, ctx: ctx}
	var read idempotency.Record

	tests := []struct {
		name  string
		rules method
		state state
	}{
		{"Get", getRules, state{running, caller}},
		{"Claim", claimRules, state{phase: absent}},
		{"Renew", renewRules, state{running, caller}},
		{"Finish", finishRules, state{running, caller}},
		{"Release", releaseRules, state{running, caller}},
		{"TakeOver", takeOverRules, state{lapsed, rival}},
		{"Replace", method{
			func(c *checker, w idempotency.Write) reply { return c.replace(read, w, true) },
			func(state) outcome { return outcome{effect: finishes} },
		}, state{lapsed, rival}},
		{"Forget", forgetRules, state{done, caller}},
		{"ListUnfinished", method{
			func(c *checker, _ idempotency.Write) reply { return c.list("", 1) }, getRules.outcome,
		}, state{running, caller}},
	}
	for _, tt := range tests {
		situation := tt.name + " with a context that has ended"
		c.explain("every method returns soon after its context ends", situation)
		id, old := c.newID(), (*model)(nil)
		if tt.state.exists() {
			old = c.arrange(tt.state, c.write(id, tt.state.owner))
			read = old.read()
		}
		w := c.write(id, caller)
		replies := make(chan reply, 1)
		go func() { replies <- tt.rules.call(ended, w) }()
		var r reply
		select {
		case r = <-replies:
		case <-time.After(patience):
			c.failf("%s has not returned after %v", tt.name, patience)
		}

		c.explain("a call either does its work or returns an error of its own: the named errors, like nil, state facts", situation)
		for _, named := range []error{idempotency.ErrNotFound, idempotency.ErrNotOwner, idempotency.ErrStoreFull, idempotency.ErrRecordUnreadable} {
			if errors.Is(r.err, named) {
				c.failf("%s returned the error %v, which is not true", tt.name, r.err)
			}
		}
		if r.err == nil {
			c.wantGet(id, tt.rules.judge(c, tt.state, old, w, r))
		}
	}
}
