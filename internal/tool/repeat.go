package tool

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"

	"github.com/idempotency/idempotency"
)

// Repeats says what becomes of a call with no intent and no key that equals an earlier
// one, whose answer was delivered. idemmcp.Repeats describes the values.
type Repeats string

// The values of Repeats.
const (
	Auto   Repeats = "auto"
	Replay Repeats = "replay"
	Ask    Repeats = "ask"
	Run    Repeats = "run"
)

// notesDelivery reports whether another process would have to know that any answer was sent.
func (r Repeats) notesDelivery() bool { return r == Ask || r == Run }

// RepeatArgument is the argument by which a model says that a call is another action, and no retry.
const RepeatArgument = "repeat_of"

// An action and its deliberate repeats take turns in a ring of records. As the
// ring's ids follow from the key, any call can see all of it: a repeat that is
// running or unknown holds up a plain call too, even after the first record has
// expired. One place stays empty, to show where the ring ends.
const turns = 16

func turnKey(key string, turn int) string {
	if turn == 0 {
		return key
	}
	return key + "\x00" + strconv.Itoa(turn)
}

func (c *Call) isInRing(id idempotency.ID) bool {
	for turn := range turns {
		if id == idempotency.RecordID(c.Scope, turnKey(c.call.Key, turn)) {
			return true
		}
	}
	return false
}

func (c *Call) repeatable() bool { return c.Repeatable && c.ownKey == "" }

func (c *Call) asksForRepeat() bool { return !c.RepeatOf.IsZero() && c.repeatable() }

// looksFirst reports whether nothing shows that this call has been made before. Its group then settles that.
func (c *Call) looksFirst(ctx context.Context) bool {
	if !c.AlwaysGrouped || !c.repeatable() || c.call.Likeness == nil || !c.RepeatOf.IsZero() {
		return false
	}
	_, err := c.g.guard.Lookup(ctx, idempotency.RecordID(c.Scope, c.call.Key))
	return errors.Is(err, idempotency.ErrNotFound)
}

// pickTurn returns the place in the ring where this call belongs.
func (c *Call) pickTurn(ctx context.Context, key string) (int, *idempotency.Error) {
	var ring [turns]idempotency.RecordInfo
	var errs [turns]error
	var wg sync.WaitGroup
	for turn := range ring {
		wg.Go(func() {
			id := idempotency.RecordID(c.Scope, turnKey(key, turn))
			ring[turn], errs[turn] = c.g.guard.Lookup(ctx, id)
			ring[turn].ID = id
		})
	}
	wg.Wait()

	next := func(turn int) int { return (turn + 1) % turns }
	isDone := func(turn int) bool { return ring[turn].State == idempotency.StateDone }
	named := c.repeatOfEqual()
	asked := slices.IndexFunc(ring[:], func(info idempotency.RecordInfo) bool { return c.repeatable() && info.ID == named })
	// A call runs only in the place after the one that it names, or its own retry
	// would go elsewhere. At any other it can only wait, or be replayed.
	at := func(turn int) (int, *idempotency.Error) {
		c.onlyWait = turn != next(asked)
		return turn, nil
	}

	latest := -1
	for turn, info := range ring {
		switch err := errs[turn]; {
		case errors.Is(err, idempotency.ErrRecordUnreadable),
			info.State == idempotency.StateRunning, info.State == idempotency.StateUnknown:
			return at(turn)
		case err != nil && !errors.Is(err, idempotency.ErrNotFound):
			return 0, storeFailed(ring[0].ID, err)
		case isDone(turn) && !isDone(next(turn)) && (latest < 0 || info.Time.After(ring[latest].Time)):
			latest = turn
		}
	}

	switch {
	case latest >= 0 && asked != latest:
		if again, refusal := c.weighRepeat(ctx, &ring[latest], latest); again || refusal != nil {
			// Never in the first place, where a look-up would find the first effect.
			return max(latest, 1), refusal
		}
		return at(latest) // a retry, of the first call or of a repeat
	case latest >= 0 && isDone(next(next(latest))):
		return 0, idempotency.NewError(idempotency.ErrIntentInvalid, ring[latest].ID,
			"This action has been repeated "+strconv.Itoa(turns-2)+" times in a row, which is the most there can be. Tell the user if more are needed.")
	}
	return at(next(asked))
}

// weighRepeat decides on a call that equals the one whose result is at this turn,
// and reports whether it is to run again.
func (c *Call) weighRepeat(ctx context.Context, last *idempotency.RecordInfo, turn int) (again bool, _ *idempotency.Error) {
	if !c.repeats.notesDelivery() || c.asksForRepeat() && c.repeats == Run {
		return false, nil
	}
	result := resultAt(last.ID, last.Time)
	sent, err := c.g.answers.wasSent(ctx, result)
	if again = sent && c.repeats == Run; again && turn > 0 {
		err = c.g.answers.drop(ctx, result)
	}
	if err != nil {
		return false, storeFailed(last.ID, err)
	}
	c.answeredBefore = sent
	return again, nil
}

// mustAsk reports whether a saved result is to be given as a question.
func (c *Call) mustAsk(ctx context.Context, out idempotency.Outcome) bool {
	if c.repeats != Auto {
		return c.repeats == Ask && c.answeredBefore
	}
	result := resultAt(out.ID, out.DoneAt)
	if c.g.answers.isOutdated(c.Answer.session, result) {
		return true
	}
	return c.hidesLine(out.Result) && c.wasSentBefore(ctx, result)
}

func (c *Call) hidesLine(res idempotency.Result) bool {
	return c.HidesLine != nil && c.HidesLine(res.Body)
}

// wasSentBefore reports whether this call's sender can have had the result when it made the call.
// If the store cannot say, that counts as yes, which leads to a question and not to a success.
func (c *Call) wasSentBefore(ctx context.Context, result savedResult) bool {
	if result.time().After(c.Answer.arrived) {
		return false
	}
	sent, err := c.g.answers.wasSent(ctx, result)
	return sent || err != nil
}

func storeFailed(id idempotency.ID, err error) *idempotency.Error {
	refusal := idempotency.NewError(idempotency.ErrStoreUnavailable, id, "The store is unavailable.")
	refusal.Err = err
	return refusal
}
