package tool

import (
	"cmp"
	"context"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// A nearRepeat is the latest call that holds this one back, until the model has said which it means.
type nearRepeat struct {
	idempotency.NearCall
	differing []string
	sameKey   bool
	older     []idempotency.NearCall // those that would hold it back too
}

// judge is the call's [idempotency.Likeness.Judge]. We cannot know whether a near repeat is a retry, so the
// model is asked. The question tells of every call that this one may be a retry of, and names the latest.
func (c *Call) judge(ctx context.Context, earlier []idempotency.NearCall) *idempotency.Error {
	return c.judgeAs(ctx, c, earlier)
}

// judgeAs is judge for the group of as, which is c or c.before.
func (c *Call) judgeAs(ctx context.Context, as *Call, earlier []idempotency.NearCall) *idempotency.Error {
	var near *nearRepeat
	for i, other := range earlier {
		if (other.ID == c.RepeatOf || as != c && other.ID == c.repeatOfEqual()) && near == nil {
			// The model has answered for this call and the older ones, and has been shown their results.
			// A later one may be its own first try at this action, and has been judged.
			for _, answered := range earlier[i:] {
				c.g.answers.shown.swap(c.heldKeyOf(answered), func(bool) bool { return true })
			}
			return nil
		}
		compared := intent.Compare(as.call.Likeness.Note, other.Note)
		switch {
		case compared.SameKey && as.skipsRing:
			c.metRepeat = true
			return idempotency.NewError(idempotency.ErrInProgress, other.ID, "A deliberate repeat of this call stands.")
		case compared.SameKey && (c.Intent == nil || c.isInRing(other.ID)): // else it has its key from before the intent
		case compared.Distinct:
		case other.OtherCaller && !compared.Respelt:
		case other.OtherCaller:
			return idempotency.NewError(idempotency.ErrCallerMismatch, other.ID, "Another caller has made nearly the same call.")
		case !c.isHeldBy(ctx, other, compared.Respelt):
		case near == nil:
			near = &nearRepeat{NearCall: other, differing: compared.Differing, sameKey: compared.SameKey}
		default:
			near.older = append(near.older, other)
		}
	}
	if c.near = near; near == nil {
		return nil
	}
	if first := c.repeatOfEqual(); !first.IsZero() {
		c.g.answers.firstAnswers.swap(c.questionAbout(near.ID), func(idempotency.ID) idempotency.ID { return first })
	}
	return idempotency.NewError(idempotency.ErrRequestMismatch, near.ID, "The call may be a retry of an earlier one.")
}

func succeeded(call idempotency.NearCall) bool {
	return call.State == idempotency.StateDone && !call.NotKept && call.Response.Status < 400
}

func (c *Call) questionAbout(near idempotency.ID) secondQuestion {
	return secondQuestion{c.Answer.session, idempotency.RecordID(c.Scope, c.call.Key), near}
}

// repeatOfEqual returns the equal call that the model has said this is no retry of, now or just before.
func (c *Call) repeatOfEqual() idempotency.ID {
	if c.RepeatOf.IsZero() {
		return c.RepeatOf
	}
	return cmp.Or(c.g.answers.firstAnswers.get(c.questionAbout(c.RepeatOf)), c.RepeatOf)
}

func (c *Call) heldKeyOf(other idempotency.NearCall) heldKey {
	return heldKey{c.Answer.session, resultAt(other.ID, other.Time)}
}

// isHeldBy reports whether this call may be a retry of another, which is respelt or else reworded.
func (c *Call) isHeldBy(ctx context.Context, other idempotency.NearCall, respelt bool) bool {
	if c.Intent != nil {
		return true
	}
	memory, result := &c.g.answers, resultAt(other.ID, other.Time)
	done := other.State == idempotency.StateDone
	if done && other.Response.Status < 400 && time.Since(other.Time) > c.window() { // only a key among its arguments has kept it so long
		return false
	}
	if done && c.Repeats == Run {
		if sent, _ := memory.wasSent(ctx, result); sent { // if the store cannot say, it was not
			return false
		}
	}
	if respelt {
		return true
	}
	// To say that one call is no retry of a failure says nothing of the next call.
	seen := succeeded(other) && (memory.hasSeen(c.Answer.session, result) || memory.shown.get(c.heldKeyOf(other)))
	return !seen && !memory.ranFor.get(other.ID).cameWith(c.Answer)
}
