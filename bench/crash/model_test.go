//go:build unix

package crash_test

import (
	"context"
	"errors"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/idempotency/idempotency"
)

type method string

const (
	claim    method = "Claim"
	renew    method = "Renew"
	finish   method = "Finish"
	release  method = "Release"
	takeOver method = "TakeOver"
	replace  method = "Replace"
	forget   method = "Forget"
	get      method = "Get"
	list     method = "ListUnfinished"
)

// A state is what a store holds under one id; the zero state is no record. A
// lease is zero or outlasts the test, so the model needs no clock.
type state struct {
	owner        byte
	data         string
	done, leased bool
}

func stateOf(r idempotency.Record) state {
	return state{r.Owner[0], string(r.Data), r.Done, r.Lease > 0}
}

func (s state) withoutLease() state {
	s.leased = false
	return s
}

// A call is one call of a store's method, for one id.
type call struct {
	method      method
	owner, from byte
	data        string
	leased      bool
	old         state // for Replace: the record as it was read
	done        bool  // for Replace
}

type reply struct {
	record   state
	claimed  bool
	notOwner bool
	lost     bool // the call may take effect at any later time, or never
}

// apply is the contract of [idempotency.Store].
func (s state) apply(c call) (state, reply) {
	absent := s == state{}
	holds := s.owner == c.owner && !s.done
	written := state{owner: c.owner, data: c.data, leased: c.leased}
	switch c.method {
	case claim:
		if absent {
			return written, reply{claimed: true}
		}
		if holds {
			return s, reply{claimed: true}
		}
		return s, reply{record: s}
	case renew:
		if holds {
			return written, reply{}
		}
		return s, reply{notOwner: true}
	case finish:
		if absent || holds {
			return state{owner: c.owner, data: c.data, done: true}, reply{}
		}
		return s, reply{notOwner: s.owner != c.owner}
	case release:
		if holds {
			return state{}, reply{}
		}
	case takeOver:
		if !holds && s.owner == c.from && !s.done && !s.leased {
			return written, reply{}
		}
		return s, reply{notOwner: !holds}
	case replace:
		next := state{owner: c.owner, data: c.data, done: c.done}
		if s.withoutLease() == next {
			return s, reply{}
		}
		if !absent && s == c.old.withoutLease() {
			return next, reply{}
		}
		return s, reply{notOwner: true}
	case forget:
		if s.owner == c.owner && s.done {
			return state{}, reply{}
		}
	case get:
		return s, reply{record: s}
	case list:
		if !s.done {
			return s, reply{record: s}
		}
	}
	return s, reply{}
}

var model = porcupine.Model{
	Init: func() any { return state{} },
	Step: func(s, input, output any) (bool, any) {
		next, want := s.(state).apply(input.(call))
		return output.(reply).lost || output == want, next
	},
}

// send makes the call on a real store.
func (c call) send(ctx context.Context, s idempotency.Store, id idempotency.ID) (r reply, err error) {
	w := idempotency.Write{ID: id, Owner: idempotency.Owner{c.owner}, Data: []byte(c.data), TTL: 2 * time.Hour}
	if c.leased {
		w.Lease = time.Hour
	}
	var record idempotency.Record
	switch c.method {
	case claim:
		if record, r.claimed, err = s.Claim(ctx, w); r.claimed {
			record = idempotency.Record{}
		}
	case renew:
		err = s.Renew(ctx, w)
	case finish:
		err = s.Finish(ctx, w)
	case release:
		err = s.Release(ctx, id, w.Owner)
	case takeOver:
		err = s.TakeOver(ctx, idempotency.Owner{c.from}, w)
	case replace:
		err = s.Replace(ctx, idempotency.Record{ID: id, Owner: idempotency.Owner{c.old.owner}, Data: []byte(c.old.data), Done: c.old.done}, w, c.done)
	case forget:
		err = s.Forget(ctx, id, w.Owner)
	case get:
		if record, err = s.Get(ctx, id); errors.Is(err, idempotency.ErrNotFound) {
			err = nil
		}
	case list:
		record, err = findUnfinished(ctx, s, id)
	}
	if r.notOwner = errors.Is(err, idempotency.ErrNotOwner); r.notOwner {
		err = nil
	}
	r.record = stateOf(record)
	return r, err
}

// findUnfinished uses a listing, which is no snapshot, as a read of one record.
func findUnfinished(ctx context.Context, s idempotency.Store, id idempotency.ID) (idempotency.Record, error) {
	for cursor := ""; ; {
		page, next, err := s.ListUnfinished(ctx, cursor, 100)
		for _, r := range page {
			if r.ID == id {
				return r, err
			}
		}
		if cursor = next; err != nil || next == "" {
			return idempotency.Record{}, err
		}
	}
}
