package idempotency

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/storage/recall"
)

// A group's mark lists nobody, and a store that has gone back may have a group without its latest
// members. So a guard on a [LossyStore] also remembers which group each call joins, and lists it again.

// noteJoining comes before the write, so that no restore can miss one that the store has lost.
// To list a call that is then refused does no harm, as it leaves no record.
func (m *writeMemory) noteJoining(call, group ID, ttl time.Duration) {
	if m != nil {
		now := time.Now()
		m.joined.Note(recall.Entry{ID: call, Owner: group, Written: now.UnixMilli(), Expires: now.Add(ttl).UnixMilli(), State: recall.Ran})
	}
}

var errLostWhileJoining = errors.New("idempotency: the store lost records while the call was compared with its near repeats")

// judgeListedAgain reads a group that the attempt has joined, given restoresBegun from before that. A store
// does not hold such a write, so it may have met a group that was lost. The read is answered only once the group is back.
func (a *attempt) judgeListedAgain(ctx context.Context, id ID, seen map[claimKey]*NearCall, restores uint64) (*Error, error) {
	group, err := a.g.read(ctx, id, false)
	switch {
	case errors.Is(err, ErrNotFound), a.g.store.written.restoresBegun() != restores:
		return nil, errLostWhileJoining
	case err != nil:
		return nil, err
	}
	met := len(seen)
	_, earlier, err := a.standing(ctx, readMembers(group.body), seen)
	if err != nil || len(seen) == met {
		return nil, err
	}
	return a.judge(ctx, a.call.Likeness, earlier), nil
}

// listAgain sees to it that the group e.Owner lists the call e.ID. Its note is not remembered.
func (r *restoration) listAgain(ctx context.Context, e recall.Entry) error {
	id, left := ID(e.Owner), time.Until(time.UnixMilli(e.Expires))
	if left < time.Millisecond {
		return nil
	}
	// Each turn that fails is one in which another of the group's members has been listed.
	for range maxGroupMembers {
		self := []member{{claimKey: claimKey{e.ID, newOwner(time.Now())}}}
		group, err := r.g.read(ctx, id, false)
		members := readMembers(group.body)
		switch {
		case errors.Is(err, ErrNotFound):
			err = r.g.store.finish(ctx, groupWrite(id, self, left))
		case err == nil && !slices.ContainsFunc(members, func(m member) bool { return m.id == e.ID }):
			err = r.g.store.replace(ctx, group.Record, groupWrite(id, append(self, members...), left), true)
		}
		if !errors.Is(err, ErrNotOwner) {
			return err
		}
	}
	return errChanging
}
