package storetest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
)

// The owners in a case.
var (
	caller   = idempotency.Owner{0: 0xff, 15: 1}
	rival    = idempotency.Owner{0: 0xff, 15: 2}
	stranger = idempotency.Owner{0: 0xfe, 15: 1}
)

// A checker runs one case. Its methods that return a reply only make a call,
// and are safe for concurrent use; the others may end the case.
type checker struct {
	Subject
	ctx             context.Context
	advanced        time.Duration
	serial          int
	rule, situation string
}

// A ruleError ends a case, as a panic that attempt recovers.
type ruleError struct{ rule, situation, what string }

func (e *ruleError) Error() string {
	return fmt.Sprintf("%s\n\twhen: %s\n\trule: %s", e.what, e.situation, e.rule)
}

func attempt(f func()) (err error) {
	defer func() {
		switch v := recover().(type) {
		case nil:
		case *ruleError:
			err = v
		default:
			panic(v)
		}
	}()
	f()
	return nil
}

// explain says what the checks that follow are about.
func (c *checker) explain(rule, situation string) { c.rule, c.situation = rule, situation }

func (c *checker) failf(format string, args ...any) {
	panic(&ruleError{c.rule, c.situation, fmt.Sprintf(format, args...)})
}

func (c *checker) newID() idempotency.ID {
	c.serial++
	sum := sha256.Sum256(fmt.Append(nil, c.serial))
	return idempotency.ID(sum[:])
}

// write returns a Write with data like no other's, whose times do not run out.
func (c *checker) write(id idempotency.ID, owner idempotency.Owner) idempotency.Write {
	c.serial++
	return idempotency.Write{ID: id, Owner: owner, Data: fmt.Append(nil, "data ", c.serial), Lease: long, TTL: 24 * long}
}

// expiring returns w with a lease and a TTL of d.
func expiring(w idempotency.Write, d time.Duration) idempotency.Write {
	w.Lease, w.TTL = d, d
	return w
}

// A reply is what one call returned, and when.
type reply struct {
	span
	method  string
	err     error
	record  idempotency.Record   // from Get and Claim
	claimed bool                 // from Claim
	page    []idempotency.Record // from ListUnfinished
	next    string               // from ListUnfinished
}

func (c *checker) call(method string, f func(context.Context, *reply)) reply {
	ctx, cancel := context.WithTimeout(c.ctx, patience)
	defer cancel()
	r := reply{method: method, span: span{start: c.now()}}
	f(ctx, &r)
	r.end = c.now()
	return r
}

func (c *checker) claim(w idempotency.Write) reply {
	return c.call("Claim", func(ctx context.Context, r *reply) { r.record, r.claimed, r.err = c.Store.Claim(ctx, w) })
}

func (c *checker) renew(w idempotency.Write) reply {
	return c.call("Renew", func(ctx context.Context, r *reply) { r.err = c.Store.Renew(ctx, w) })
}

func (c *checker) finish(w idempotency.Write) reply {
	return c.call("Finish", func(ctx context.Context, r *reply) { r.err = c.Store.Finish(ctx, w) })
}

func (c *checker) release(id idempotency.ID, owner idempotency.Owner) reply {
	return c.call("Release", func(ctx context.Context, r *reply) { r.err = c.Store.Release(ctx, id, owner) })
}

func (c *checker) takeOver(from idempotency.Owner, w idempotency.Write) reply {
	return c.call("TakeOver", func(ctx context.Context, r *reply) { r.err = c.Store.TakeOver(ctx, from, w) })
}

func (c *checker) forget(id idempotency.ID, owner idempotency.Owner) reply {
	return c.call("Forget", func(ctx context.Context, r *reply) { r.err = c.Store.Forget(ctx, id, owner) })
}

func (c *checker) get(id idempotency.ID) reply {
	return c.call("Get", func(ctx context.Context, r *reply) { r.record, r.err = c.Store.Get(ctx, id) })
}

func (c *checker) list(cursor string, limit int) reply {
	return c.call("ListUnfinished", func(ctx context.Context, r *reply) {
		r.page, r.next, r.err = c.Store.ListUnfinished(ctx, cursor, limit)
	})
}

// walk visits every page of a listing.
func (c *checker) walk(limit int, visit func(reply)) {
	const maxPages = 100_000
	cursor := ""
	for range maxPages {
		r := c.list(cursor, limit)
		c.wantErr(r, nil)
		visit(r)
		if cursor = r.next; cursor == "" {
			return
		}
	}
	c.failf("ListUnfinished has not returned an empty cursor after %d pages", maxPages)
}

// A model is the record that the store should hold.
type model struct {
	idempotency.Write
	done            bool
	claimed, leased span
}

func claimedBy(w idempotency.Write, r reply) *model {
	return &model{Write: w, claimed: r.span, leased: r.span}
}

func finishedBy(w idempotency.Write) *model { return &model{Write: w, done: true} }

func (m *model) renewedBy(w idempotency.Write, r reply) *model {
	return &model{Write: w, claimed: m.claimed, leased: r.span}
}

func (c *checker) mustClaim(w idempotency.Write) *model {
	r := c.claim(w)
	c.wantClaimed(r, true)
	return claimedBy(w, r)
}

func (c *checker) mustRenew(m *model, w idempotency.Write) *model {
	r := c.renew(w)
	c.wantErr(r, nil)
	return m.renewedBy(w, r)
}

func (c *checker) mustFinish(w idempotency.Write) *model {
	c.wantErr(c.finish(w), nil)
	return finishedBy(w)
}

func (c *checker) mustTakeOver(from idempotency.Owner, w idempotency.Write) *model {
	r := c.takeOver(from, w)
	c.wantErr(r, nil)
	return claimedBy(w, r)
}

// mustLapse ends m's lease.
func (c *checker) mustLapse(m *model) *model {
	w := m.Write
	w.Lease = 0
	return c.mustRenew(m, w)
}

func (c *checker) wantErr(r reply, want error) {
	if !errors.Is(r.err, want) {
		c.failf("%s returned the error %v, want %v", r.method, r.err, want)
	}
}

func (c *checker) wantClaimed(r reply, want bool) {
	c.wantErr(r, nil)
	if r.claimed != want {
		c.failf("Claim reported %v, want %v", r.claimed, want)
	}
}

// wantRecord compares a record that came in r with m.
func (c *checker) wantRecord(r reply, got idempotency.Record, m *model) {
	switch {
	case got.ID != m.ID:
		c.failf("%s returned the ID %v, want %v", r.method, got.ID, m.ID)
	case got.Owner != m.Owner:
		c.failf("%s returned the Owner %v, want %v", r.method, got.Owner, m.Owner)
	case got.Done != m.done:
		c.failf("%s returned a record with Done %v, want %v", r.method, got.Done, m.done)
	case !bytes.Equal(got.Data, m.Data):
		c.failf("%s returned the Data %.40q (%d bytes), want %.40q (%d bytes)", r.method, got.Data, len(got.Data), m.Data, len(m.Data))
	case m.done && (got.Lease != 0 || got.Age != 0):
		c.failf("%s returned a done record with Lease %v and Age %v, want both zero", r.method, got.Lease, got.Age)
	case m.done:
		return
	}

	least, most := c.between(m.leased, r.span)
	least, most = max(m.Lease-most, 0), max(m.Lease-least, 0)
	if m.Lease == 0 {
		most = 0
	}
	if got.Lease < least || got.Lease > most {
		c.failf("%s returned the Lease %v, want what is left of %v: from %v to %v", r.method, got.Lease, m.Lease, least, most)
	}
	least, most = c.between(m.claimed, r.span)
	if least = max(least, 0); got.Age < least || got.Age > most {
		c.failf("%s returned the Age %v, want the time since the claim or take-over: from %v to %v", r.method, got.Age, least, most)
	}
}

// wantGet checks that Get finds m under id, or nothing if m is nil.
func (c *checker) wantGet(id idempotency.ID, m *model) {
	r := c.get(id)
	if m == nil {
		c.wantErr(r, idempotency.ErrNotFound)
		return
	}
	c.wantErr(r, nil)
	c.wantRecord(r, r.record, m)
}

// wantStored is wantGet for every way to read a record.
func (c *checker) wantStored(id idempotency.ID, m *model) {
	defer c.explain(c.rule, c.situation)
	c.situation += "; afterwards the record is read back"

	// The listing goes first, before a read can delete what has expired.
	listed, unfinished := false, m != nil && !m.done
	c.walk(1000, func(r reply) {
		for _, got := range r.page {
			if got.ID != id {
				continue
			}
			if !unfinished {
				c.failf("ListUnfinished returned a record that should be done or absent")
			}
			c.wantRecord(r, got, m)
			listed = true
		}
	})
	if unfinished && !listed {
		c.failf("ListUnfinished left out a record that should be unfinished")
	}
	c.wantGet(id, m)
	if m != nil {
		c.explain(claimInTheWay, c.situation+" by a new owner's Claim")
		r := c.claim(c.write(id, idempotency.Owner{7: 7}))
		c.wantClaimed(r, false)
		c.wantRecord(r, r.record, m)
	}
}
