package tool

import (
	"context"
	"errors"
	"sync"

	"github.com/idempotency/idempotency"
)

// An unknown outcome is just what makes someone give a tool an intent, and that changes its calls' keys.
// So a call under an intent also looks for what it would have met without one. An equal call is answered
// from that record, where the intent's look-up can settle it. A near repeat gets the question.

// identifyBefore works out what the call would be if its tool had no intent.
func (c *Call) identifyBefore() {
	before := &Call{Settings: c.Settings, Tool: c.Tool, Arguments: c.Arguments, Key: c.Key, Hints: c.Hints, g: c.g}
	before.Intent, before.Labels, before.call.Former = nil, nil, &idempotency.FormerCall{}
	if before.identify() != nil {
		return // so it cannot have run
	}
	if like := before.call.Likeness; like != nil {
		like.Judge = func(ctx context.Context, earlier []idempotency.NearCall) *idempotency.Error {
			return c.judgeAs(ctx, before, earlier)
		}
	}
	before.skipsRing = c.AlwaysGrouped && before.ownKey == ""
	c.before, c.call.Former.Likeness = before, before.call.Likeness
}

// followBefore points call at the record that it has from before its intent, if there is one.
// It reports whether that is a deliberate repeat's.
func (c *Call) followBefore(ctx context.Context, call *idempotency.Call) (isRepeat bool, _ *idempotency.Error) {
	before := c.before
	if before == nil || before.skipsRing {
		return false, nil
	}
	type candidate struct {
		idempotency.RecordInfo
		key    string
		params idempotency.Digest
		turn   int
		err    error
	}
	var all []*candidate
	if former := before.call.Former; former.Key != "" {
		all = append(all, &candidate{key: former.Key, params: former.Params})
	}
	for turn := 0; turn == 0 || turn < turns && before.ownKey == ""; turn++ {
		all = append(all, &candidate{key: turnKey(before.call.Key, turn), params: before.call.Params, turn: turn})
	}
	var wg sync.WaitGroup
	for _, each := range all {
		wg.Go(func() { each.RecordInfo, each.err = c.g.guard.Lookup(ctx, idempotency.RecordID(c.Scope, each.key)) })
	}
	wg.Wait()

	var found *candidate // one whose outcome is open, or else the latest
	for _, each := range all {
		switch {
		case errors.Is(each.err, idempotency.ErrNotFound):
		case each.err != nil && !errors.Is(each.err, idempotency.ErrRecordUnreadable):
			return false, storeFailed(idempotency.RecordID(c.Scope, call.Key), each.err)
		case found == nil, found.State == idempotency.StateDone && (each.State != idempotency.StateDone || each.Time.After(found.Time)):
			found = each
		}
	}
	if found == nil {
		return false, nil
	}
	if found.State == idempotency.StateDone {
		// Without the intent, the model could check what an error had done and call again. It still can.
		c.mayPassFailure = c.TakesRepeatOf && found.Response.Status >= 400
		if found.ID == c.repeatOfEqual() && (c.repeatable() || c.mayPassFailure) {
			return false, nil
		}
		if _, err := c.g.guard.Lookup(ctx, idempotency.RecordID(c.Scope, call.Key)); err == nil {
			c.mayPassFailure = false
			return false, nil // the intent's own record is the newer
		}
	}
	call.Former = &idempotency.FormerCall{Key: found.key, Params: found.params, Caller: c.FormerCaller, Likeness: before.call.Likeness}
	call.KeyDerived = before.ownKey == "" // other arguments under a caller's own key are no correction
	return found.turn > 0, nil
}
