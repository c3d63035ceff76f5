package tool

import (
	"fmt"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
)

// This file has the words that a model reads. Each text says what happened and what the model
// can do: it cannot sleep, it knows of no key unless it sent one, and it does what it is told.

// A Kind says what a [Reply] is made of.
type Kind uint8

// The kinds.
const (
	Own      Kind = iota // the tool's answer to this call, which the front has
	Replayed             // the saved result, and then the line
	Question             // the line, and then any saved result, all as an error
	Refused              // the line alone, as an error
)

// VerdictRepeated is that of a question.
const VerdictRepeated idempotency.Verdict = "repeated"

// A Reply is what a model is to be told.
type Reply struct {
	Kind Kind
	Line string
	idempotency.Outcome

	// Refusal is for a program, which reads no line. It is nil if the result is the call's own, or an equal call's.
	Refusal *idempotency.Error
}

// Quoting begins the Detail of an unknown outcome that has the tool's own words.
const Quoting = "\nThe server said: "

const checkFirst = "Check first whether it happened, with a tool that reads or by asking the user."

const unknownOutcome = "The outcome of this action is unknown: it may have happened. Do not retry it, and do not reword it. Check whether it happened, or "

func (c *Call) checkLookUp() error {
	if c.CheckLookUp == nil {
		return nil
	}
	return c.CheckLookUp()
}

func at(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// again says how to go on with a call that is no retry of the one with this id.
func again(condition string, id idempotency.ID) string {
	return fmt.Sprintf(` Only if %s, call again with the same arguments and "%s": "%s".`, condition, RepeatArgument, id)
}

func givePerson(id idempotency.ID) string { return "give a person this id: " + id.String() + "." }

func (c *Call) replay(out idempotency.Outcome, ask bool) Reply {
	r, ended := Reply{Kind: Replayed, Outcome: out}, at(out.DoneAt)
	condition := "it is meant to happen once more"
	switch {
	case out.Result.Status >= 400:
		r.Line = "Not run again: this same call was already made, and ended with this error at " + ended +
			". It may have taken effect all the same. " + checkFirst
		condition = "that shows that it did not"
	case ask:
		r.Kind, r.Verdict = Question, VerdictRepeated
		r.Line = "Not run again: this same call was already made, and ended at " + ended +
			". What follows was its result then, and things may have changed since. Carry on if that is enough."
		condition += " or to be read afresh"
	case out.Verdict == idempotency.VerdictReconciled:
		r.Line = "A check at " + ended + " found that this was already done. It was not repeated."
	default:
		r.Line = "This call was already made, and ended at " + ended + ". It was not repeated: this is the first result, and later calls may have changed things."
	}
	switch {
	case c.repeats == Run:
		r.Line += " Only if " + condition + ", call again."
	case c.repeatable(), c.mayPassFailure:
		r.Line += again(condition, out.ID)
	case c.ownKey != "" && c.Key == "":
		r.Line += " Only if " + condition + ", call again with a new idempotency key."
	}
	return r
}

// tellOfUnsentText answers a call for an action that has a result, whose ignored arguments are new.
// A result may tell of a failure in its own way, so no text here calls one a success.
func (c *Call) tellOfUnsentText(out idempotency.Outcome) Reply {
	r := Reply{Kind: Question, Outcome: out}
	r.Verdict = VerdictRepeated
	r.Line = fmt.Sprintf("Not run: a call for this action already ran, with other values of %[2]s, and ended at %[1]s. "+
		"The new text was not sent. What follows is what that call returned.",
		at(out.DoneAt), quotedNames(c.Intent.Ignore))
	if c.repeatable() {
		r.Line += again("this is to be done as well", out.ID)
	} else {
		r.Line += " This tool runs once for such an action, so tell the user if the new text must go out."
	}
	return r
}

func quotedNames(names []string) string { return `"` + strings.Join(names, `", "`) + `"` }

func (c *Call) askAboutNearRepeat() Reply {
	other := c.near
	r := Reply{Kind: Question, Outcome: idempotency.Outcome{Verdict: VerdictRepeated, ID: other.ID}}
	differs := "its idempotency key, or how a value is written"
	if len(other.differing) > 0 {
		differs = quotedNames(other.differing)
	}
	r.Line = "Not run: this may be a retry of an earlier call, from which it differs only in " + differs + ". "
	if other.sameKey && len(other.differing) == 0 {
		r.Line = "Not run: an earlier call was for this same action. "
	}
	condition := "this is another action, which is to happen as well"
	if other.State == idempotency.StateDone {
		r.DoneAt, r.Result = other.Time, idempotency.Result{Status: other.Response.Status, Body: other.Response.Body, Meta: frontsMeta(other.Response.Meta)}
	}
	switch {
	case other.State == idempotency.StateRunning:
		r.Line += "That call is still running. If this is a retry, call with its arguments to get its result."
	case other.State == idempotency.StateDone && r.Result.Status < 400:
		r.Line += "That call ran, and ended at " + at(other.Time) + ". What it returned follows. If that was this same action, go by that result. " +
			"If you did not make that call and its result does not show, check with a tool that reads or ask the user."
	case c.LookUp != nil && other.State == idempotency.StateUnknown && c.checkLookUp() == nil:
		r.Line += "That call's outcome is not known yet. If this is a retry, call with its arguments: that checks first, and does not do it twice."
	default:
		r.Line += "That call failed or was lost, but may have taken effect. " + checkFirst
		condition = "that shows that it did not, or " + condition
	}
	if r.Line += olderCalls(other.older); c.TakesRepeatOf {
		r.Line += again(condition, other.ID)
	} else {
		r.Line += " If " + condition + ", " + givePerson(other.ID)
	}
	r.Line += failureOf(other.RecordInfo)
	r.Refusal = idempotency.NewError(idempotency.ErrRequestMismatch, other.ID, r.Line)
	return r
}

const maxOlderCalls = 8

// olderCalls tells of the other calls that the model's answer will count for.
func olderCalls(calls []idempotency.NearCall) string {
	if len(calls) == 0 {
		return ""
	}
	var each []string
	for _, call := range calls[:min(len(calls), maxOlderCalls)] {
		if succeeded(call) {
			each = append(each, fmt.Sprintf("one ended at %s and returned %.200q", at(call.Time), call.Response.Body))
		} else {
			each = append(each, "one at "+at(call.Time)+" may have taken effect, so check that first")
		}
	}
	return fmt.Sprintf(" It may also be a retry of an older call (%d in all): %s.", len(calls), strings.Join(each, "; "))
}

func failureOf(info idempotency.RecordInfo) string {
	if info.Failure == nil || len(info.Failure.Body) == 0 {
		return ""
	}
	return Quoting + strings.ToValidUTF8(string(info.Failure.Body), "")
}

// Refusal returns the reply for one of the guard's errors.
func (c *Call) Refusal(e *idempotency.Error) Reply { return c.refusal(e, idempotency.RecordInfo{}) }

// refusal is Refusal, given what is known of the attempt that is in the way.
func (c *Call) refusal(e *idempotency.Error, earlier idempotency.RecordInfo) Reply {
	line := c.advice(e, earlier) + failureOf(earlier)
	if strings.HasPrefix(e.Detail, Quoting) {
		line += e.Detail
	}
	return Reply{Kind: Refused, Line: line, Refusal: e, Outcome: idempotency.Outcome{Verdict: idempotency.Verdict(e.Code), ID: e.ID}}
}

func (c *Call) advice(e *idempotency.Error, earlier idempotency.RecordInfo) string {
	person := givePerson(e.ID)
	switch {
	case e.Is(idempotency.ErrInProgress) && earlier.State == idempotency.StateUnknown:
		return "Not run: an earlier call for this action failed or was lost. Its effect has not appeared, but still may until " + at(time.Now().Add(e.RetryAfter)) +
			". After that the same call will run. Do other work first, or tell the user that it is pending. Do not reword it."
	case e.Is(idempotency.ErrInProgress):
		return "An earlier call with these arguments is still running. It has not failed. Call again with the same arguments to get its result, " +
			"which is safe. Do not change them. If it goes on running, tell the user that it is pending."
	case e.Is(idempotency.ErrOutcomeUnknown) && c.lookedUp:
		if err := c.checkLookUp(); err != nil {
			return unknownOutcome + person + " Tell them that the automatic check cannot run: " + err.Error() + "."
		}
		return "The outcome of this action is not known yet: it may have happened. Call again with the same arguments: " +
			"that checks first, and does not do it twice. Do not reword it. If it stays unknown, " + person
	case e.Is(idempotency.ErrOutcomeUnknown), e.Is(idempotency.ErrRecordUnreadable):
		return unknownOutcome + person
	case e.Is(idempotency.ErrResponseNotKept):
		return "This call ran, but its result could not be kept. Do not repeat it. Check what it did, or " + person
	case e.Is(idempotency.ErrCallerMismatch):
		return "Not run: the same call was made before with other credentials, and may have taken effect. " +
			"Do not reword it. Check whether it happened, or " + person
	case e.Is(idempotency.ErrRequestMismatch) && c.Intent != nil:
		advice := "Not run: this same action was asked for before with different arguments, and may have taken effect. Call with the first arguments to see its result."
		if c.repeatable() && earlier.State == idempotency.StateDone {
			return advice + again("this is to be done as well", e.ID)
		}
		return advice + " If it must be done differently, " + person
	case e.Is(idempotency.ErrRequestMismatch):
		return "Not run: this idempotency key was used before with different arguments, and that call may have taken effect. " +
			"If this is a retry, call with the first arguments to see its result. Only a different action needs a key of its own."
	case e.Is(idempotency.ErrRequestCanceled):
		return "Not run: the attempt that this call waited for had no effect. Call again with the same arguments."
	case e.RetryAfter > 0:
		return "Not run: a service that this call needs is unavailable (" + e.Code + "). Call again with the same arguments. If it stays so, tell the user."
	}
	return "Not run. " + e.Detail
}
