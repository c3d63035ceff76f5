package idempotency

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/settings"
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

	// A group keeps its latest maxSettledMembers calls that have a result or were freed, and as many
	// failures. It forgets no call whose outcome is open, so at maxGroupMembers it refuses new ones.
	maxSettledMembers = 32
	maxGroupMembers   = 256

	maxNoteBytes = 1 << 10
)

func likenessOf(id intent.Identity) *Likeness {
	if id.Likeness == nil {
		return nil
	}
	return &Likeness{Group: id.Likeness.Group, Note: id.Likeness.Note}
}

// A member is one call in a group's record.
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

// groupWrite returns the write of a group's record, in the name of its first member.
func groupWrite(id ID, members []member, ttl time.Duration) Write {
	var body []byte
	for _, m := range members {
		body = counted.Append(append(append(body, m.id[:]...), m.owner[:]...), m.note)
	}
	rec := doneRecord(frontGroup, identity{}, Result{Body: body}, 0)
	return Write{ID: id, Owner: members[0].owner, Data: rec.appendTo(nil), TTL: ttl}
}

func (a *attempt) groupID(like *Likeness) ID {
	return hashID("group", a.call.Scope, string(like.Group[:]))
}

// longGroupTTL outlasts the attempt's record, also if that is unknown and is settled on its last day.
func (a *attempt) longGroupTTL() time.Duration {
	return min(a.timeout+a.g.cfg.Lease+a.unknownTTL+a.findingTTL(), settings.DurationLimit)
}

// groupTTL is the long one in any store that can outlive this process, as nobody could prolong the group
// after a crash. The memory store has little room, and keeps it that long only for an open outcome.
func (a *attempt) groupTTL() time.Duration {
	if a.g.store.isRemote() {
		return a.longGroupTTL()
	}
	return min(a.timeout+a.settle+a.g.cfg.Lease+a.ttl, a.longGroupTTL())
}

// prolongGroup follows an attempt that has ended with this verdict.
func (a *attempt) prolongGroup(ctx context.Context, verdict Verdict) {
	outlastsTTL := verdict == VerdictUnknown || verdict == VerdictInterrupted || verdict == VerdictRan && a.resultTTL > a.ttl
	if a.call.Likeness == nil || a.g.store.isRemote() || !outlastsTTL {
		return
	}
	err := errChanging
	for errors.Is(err, errChanging) { // each time, another call has made progress
		err = a.g.amend(ctx, a.groupID(a.call.Likeness), func(*foundRecord) (Owner, time.Duration, error) {
			return newOwner(time.Now()), a.longGroupTTL(), nil
		})
	}
}

// joinGroup lists an attempt that holds its own key among its near repeats, unless one of them
// holds it back. That takes one write if it has none. An attempt that resumes another joins
// too, as that one may have been lost between its claim and its joining.
func (a *attempt) joinGroup(ctx context.Context) (*Error, error) {
	if refusal, err := a.judgeFormerGroup(ctx); refusal != nil || err != nil || a.call.Likeness == nil {
		return refusal, err
	}
	id, written := a.groupID(a.call.Likeness), a.g.store.written
	restores := written.restoresBegun()
	written.noteJoining(a.id, id, a.groupTTL())
	seen := map[claimKey]*NearCall{} // nil for one that has no record
	if refusal, err := a.enlist(ctx, id, seen); refusal != nil || err != nil || written == nil {
		return refusal, err
	}
	return a.judgeListedAgain(ctx, id, seen, restores)
}

// enlist writes the attempt into its group's record, if it passes the judge. It notes in seen whom it has met.
func (a *attempt) enlist(ctx context.Context, id ID, seen map[claimKey]*NearCall) (*Error, error) {
	// A new token changes the record each time, so whoever found this key free must look again.
	began := time.Now()
	self := []member{{claimKey{a.id, newOwner(began)}, a.call.Likeness.Note}}
	for time.Since(began) < min(a.timeout, a.g.cfg.Lease) {
		if err := a.g.store.finish(ctx, groupWrite(id, self, a.groupTTL())); !errors.Is(err, ErrNotOwner) {
			return nil, err
		}
		group, err := a.g.read(ctx, id, false)
		if errors.Is(err, ErrNotFound) {
			continue
		} else if err != nil {
			return nil, err
		}
		kept, earlier, err := a.standing(ctx, readMembers(group.body), seen)
		if err != nil {
			return nil, err
		}
		if refusal := a.judge(ctx, a.call.Likeness, earlier); refusal != nil {
			return refusal, nil
		}
		if len(kept) >= maxGroupMembers {
			return NewError(ErrStoreUnavailable, a.id, "Too many requests like this one are running or have an unknown outcome, "+
				"so it did not run. Send it again once some have ended or been settled."), nil
		}
		if err := a.g.store.replace(ctx, group.Record, groupWrite(id, slices.Concat(self, kept), a.groupTTL()), true); !errors.Is(err, ErrNotOwner) {
			return nil, err
		}
	}
	return nil, errChanging
}

// judgeFormerGroup returns why a call of the group of [FormerCall.Likeness] holds this one back, if one does.
func (a *attempt) judgeFormerGroup(ctx context.Context) (*Error, error) {
	if a.call.Former == nil || a.call.Former.Likeness == nil {
		return nil, nil
	}
	like := a.call.Former.Likeness
	group, err := a.g.read(ctx, a.groupID(like), false)
	if errors.Is(err, ErrNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	_, earlier, err := a.standing(ctx, readMembers(group.body), map[claimKey]*NearCall{})
	if err != nil {
		return nil, err
	}
	return a.judge(ctx, like, earlier), nil
}

// rejoinGroup comes before a commit. If the attempt has been without its key, a near repeat may have
// run meanwhile, and unlike a retry that has left nothing under the key to stop the commit.
func (a *attempt) rejoinGroup(ctx context.Context) (*Error, error) {
	if !a.holder.claimedAgain && !a.claimInDoubt {
		return nil, nil
	}
	return a.joinGroup(ctx)
}

// standing returns the other members that a group must keep, and describes those whose records stand.
// A freed one holds nothing back, but is kept: its attempt or an operator may yet supply a result.
func (a *attempt) standing(ctx context.Context, all []member, seen map[claimKey]*NearCall) (kept []member, calls []NearCall, err error) {
	settled := map[bool]int{} // by whether they failed, so that successes push out no failure
	for _, m := range all {
		call, known := seen[m.claimKey]
		if !known && m.id != a.id {
			if call, err = a.nearCall(ctx, m); err != nil {
				return nil, nil, err
			}
			seen[m.claimKey] = call
		}
		if call == nil {
			continue
		}
		if call.State != StateFreed {
			calls = append(calls, *call)
		}
		if call.State == StateDone || call.State == StateFreed {
			failed := call.Response != nil && call.Response.Status >= 400
			if settled[failed]++; settled[failed] >= maxSettledMembers {
				continue
			}
		}
		kept = append(kept, m)
	}
	return kept, calls, nil
}

// nearCall describes a member, or returns nil if it has no record.
func (a *attempt) nearCall(ctx context.Context, m member) (*NearCall, error) {
	for range freeTurns {
		f, err := a.g.read(ctx, m.id, true)
		call := &NearCall{RecordInfo: RecordInfo{ID: m.id, State: f.state}, Note: m.note}
		switch {
		case errors.Is(err, ErrNotFound), err == nil && f.state == stateWithdrawn:
			return nil, nil
		case errors.Is(err, ErrRecordUnreadable):
			call.State = StateUnreadable
		case err != nil:
			return nil, err
		case f.state == StateAbandoned:
			// Its transaction can commit for as long as the record is its own.
			if err := a.g.free(ctx, &f, newOwner(time.Now())); err != nil && !errors.Is(err, ErrNotOwner) && !errors.Is(err, ErrNotFound) {
				return nil, err
			}
			continue
		case !f.lost && f.caller.Sum != a.call.bindingOf(m.id, nil, true).Sum:
			call.OtherCaller = true
		default:
			call.RecordInfo = a.g.describe(&f)
		}
		return call, nil
	}
	return nil, errChanging
}

func (a *attempt) judge(ctx context.Context, like *Likeness, earlier []NearCall) *Error {
	if like.Judge != nil && len(earlier) > 0 {
		return like.Judge(ctx, earlier)
	}
	for _, call := range earlier {
		const lead = "This action was requested before, and may have taken effect, so this request did not run. "
		switch c := intent.Compare(like.Note, call.Note); {
		case c.SameKey, a.id == nestedID(call.ID), call.ID == nestedID(a.id): // the call that this one is nested in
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
