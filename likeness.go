package idempotency

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/storage/counted"
)

// A Likeness finds the near repeats of a call whose key is derived: calls with other keys that may
// be the same action, as when a model writes 174.00 and then $174.00. The calls of a group are
// listed in one record, which a call must join before it runs. So of two that come together, one sees the other.
type Likeness struct {
	// Group is the same for calls in one scope that may be repeats of each other.
	Group Digest

	// Note, of at most 1 KiB, is kept for the Judge of later calls.
	Note []byte

	// Judge gets the calls of the group whose records stand, the latest first, and returns why this one
	// must not run, or nil. It is asked only if there are some, and again if another joins meanwhile.
	// If Judge is nil, any of them is a mismatch.
	Judge func(context.Context, []NearCall) *Error
}

// A NearCall is an earlier call of the same group.
type NearCall struct {
	RecordInfo
	Note []byte

	// OtherCaller says that it is bound to another caller. Only its ID and State are then set.
	OtherCaller bool
}

const (
	frontGroup = "group"

	// maxGroupMembers bounds a group. Past it the oldest call with a result is forgotten.
	maxGroupMembers = 32
	maxNoteBytes    = 1 << 10
)

func likenessOf(id intent.Identity) *Likeness {
	if id.Likeness == nil {
		return nil
	}
	return &Likeness{Group: id.Likeness.Group, Note: id.Likeness.Note}
}

// A member is one attempt in a group's record.
type member struct {
	claimKey
	note []byte
}

func readMembers(body []byte) (members []member) {
	for d := (counted.Reader{Rest: body}); len(d.Rest) > 0; {
		var m member
		copy(m.id[:], d.Take(len(m.id)))
		copy(m.owner[:], d.Take(len(m.owner)))
		if m.note = d.Counted(); !d.Short {
			members = append(members, m)
		}
	}
	return members
}

// groupWrite puts this attempt at the head of its group. The group must outlast the
// attempt's record in any state, and is not written again when that is done.
func (a *attempt) groupWrite(others []member) Write {
	var body []byte
	for _, m := range append([]member{{claimKey{a.id, a.owner}, a.call.Likeness.Note}}, others...) {
		body = counted.Append(append(append(body, m.id[:]...), m.owner[:]...), m.note)
	}
	rec := doneRecord(frontGroup, identity{}, Result{Body: body}, 0)
	id := hashID("group", a.call.Scope, string(a.call.Likeness.Group[:]))
	return Write{ID: id, Owner: a.owner, Data: rec.appendTo(nil), TTL: a.timeout + a.g.cfg.Lease + a.unknownTTL}
}

// joinGroup lists an attempt that holds its own key among its near repeats, unless one of them
// holds it back. That takes one write if it has none.
func (a *attempt) joinGroup(ctx context.Context) (*Error, error) {
	if a.call.Likeness == nil || a.isResuming() {
		return nil, nil
	}
	seen := map[claimKey]*NearCall{} // nil for one that no longer stands
	for time.Since(a.claimSent) < min(a.timeout, a.g.cfg.Lease) {
		alone := a.groupWrite(nil)
		if err := a.g.store.finish(ctx, alone); !errors.Is(err, ErrNotOwner) {
			return nil, err
		}
		group, err := a.g.read(ctx, alone.ID, false)
		if errors.Is(err, ErrNotFound) {
			continue
		} else if err != nil {
			return nil, err
		}
		members, earlier, err := a.standing(ctx, readMembers(group.body), seen)
		if err != nil {
			return nil, err
		}
		if refusal := a.judge(ctx, earlier); refusal != nil {
			return refusal, nil
		}
		if len(members) >= maxGroupMembers {
			oldest := len(members) - 1
			for i, call := range earlier {
				if call.State == StateDone {
					oldest = i
				}
			}
			members = slices.Delete(members, oldest, oldest+1)
		}
		if err := a.g.store.replace(ctx, group.Record, a.groupWrite(members), true); !errors.Is(err, ErrNotOwner) {
			return nil, err
		}
	}
	return nil, errChanging
}

// standing returns those of a group's other members whose records stand, and a description of each.
func (a *attempt) standing(ctx context.Context, all []member, seen map[claimKey]*NearCall) (members []member, calls []NearCall, _ error) {
	for _, m := range all {
		call, known := seen[m.claimKey]
		if !known && m.id != a.id {
			switch f, err := a.g.find(ctx, m.id); {
			case errors.Is(err, ErrNotFound), err == nil && f.state == StateAbandoned:
			case errors.Is(err, ErrRecordUnreadable):
				call = &NearCall{RecordInfo: RecordInfo{ID: m.id, State: StateUnreadable}, Note: m.note}
			case err != nil:
				return nil, nil, err
			case !f.lost && f.caller.Sum != a.call.bindingOf(m.id, nil, true).Sum:
				call = &NearCall{RecordInfo: RecordInfo{ID: m.id, State: f.state}, Note: m.note, OtherCaller: true}
			default:
				call = &NearCall{RecordInfo: a.g.describe(&f), Note: m.note}
			}
			seen[m.claimKey] = call
		}
		if call != nil {
			members, calls = append(members, m), append(calls, *call)
		}
	}
	return members, calls, nil
}

func (a *attempt) judge(ctx context.Context, earlier []NearCall) *Error {
	like := a.call.Likeness
	if like.Judge != nil && len(earlier) > 0 {
		return like.Judge(ctx, earlier)
	}
	for _, call := range earlier {
		const lead = "This action was requested before, and may have taken effect, so this request did not run. "
		switch c := intent.Compare(like.Note, call.Note); {
		case c.SameKey: // the call that this one is nested in
		case call.OtherCaller:
			return NewError(ErrCallerMismatch, call.ID, lead+"That request came from another caller.")
		default:
			return NewError(ErrRequestMismatch, call.ID, lead+fmt.Sprintf("The two differ only in how they spell %s. "+
				"To get the first result, repeat the first request exactly.", namesOrValues(c.Differing)))
		}
	}
	return nil
}

func namesOrValues(fields []string) string {
	if len(fields) == 0 {
		return "their values"
	}
	return `"` + strings.Join(fields, `", "`) + `"`
}
