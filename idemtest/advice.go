package idemtest

import (
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
)

// Advice ends a finding. It names a cure only where the scenario's events show the cause, and else lists the causes that fit them.
type advice string

func cure(text string) advice { return advice("Likely cure: " + text) }

func causes(each ...string) advice {
	return advice("Possible causes:\n  - " + strings.Join(each, "\n  - "))
}

// The verdict of a refusal is its code.
const (
	mismatch       idempotency.Verdict = "request_mismatch"
	inProgress     idempotency.Verdict = "in_progress"
	outcomeUnknown idempotency.Verdict = "outcome_unknown"
)

var changedParameters = cure("The guard found that the request, or a step's parameters, changed between attempts. " +
	"Keep the time and random values out of them, or make those inside a Step.")

const (
	resumed              = "the work has Resume, which says that it is safe to run again: put the effect in a Step with a look-up"
	changedDownstreamKey = "the provider's key changes between attempts, as one with the time in it does: use DownstreamKey, and add nothing to it"
)

func adviseOnDuplicate(t *trace, each []effect) advice {
	first, last := repeatAmong(each)
	switch {
	case last.attempt != 0 && last.record.IsZero():
		return cure("The effect is outside guarded work. Wrap the handler that has it, send a key, and set Required.")
	case last.attempt != 0 && first.attempt == last.attempt:
		return cure("One attempt tried again, or fell back, after an error or a delay that does not prove that nothing happened. " +
			"Return the error. Fall back only on a refusal that you know, and list only those in Task.Errors.")
	case first.record != last.record && !first.record.IsZero() && !last.record.IsZero():
		return cure("The retry ran under another key. Keep the key, the scope and the intent's fields the same in every attempt.")
	case last.owner != 0 && last.owner < first.owner:
		return cure("An earlier attempt had its effect after a retry had run. Make the effect with the guarded work's context, " +
			"and before that work returns. Timeout and Settle must cover the longest that it can take.")
	case last.reopened == expired:
		return cure("The record had expired when the retry came. Make TTL longer than a client goes on retrying.")
	case last.reopened != 0 && slices.ContainsFunc(t.verdicts, func(v verdict) bool { return v.ID == last.record && v.Transactional }):
		return cure("Transactional work runs again after a rollback, and this effect is not in the transaction. " +
			"Make it there, as with an outbox, or put it in a Step with a look-up.")
	case last.reopened == freed && t.saw(idempotency.VerdictNoEffect):
		return cure("The key was freed after the effect. Declare EffectNone, or answer a 4xx under an intent, only where nothing can have happened.")
	case last.reopened != 0 && t.hookFailed:
		return cure("The work ran again while its look-up was failing. Return ErrDidNotHappen only when the provider says so, and else return its error.")
	case last.reopened != 0 && t.hookSearched:
		return causes("a look-up returned ErrDidNotHappen: it must search by what the effect was made with", resumed, changedDownstreamKey)
	case last.reopened != 0:
		return causes(changedDownstreamKey, resumed, "a Reconcile hook, if there is one, returned ErrDidNotHappen without a search that calls World.LookUp")
	}
	return causes("the effect is made without the guarded work's context", "the key changes between attempts", "the service tries again by itself")
}

// repeatAmong picks an effect and its repeat from those of one name, of which a request may rightly have several.
func repeatAmong(each []effect) (first, last effect) {
	for i, later := range each {
		for _, earlier := range each[:i] {
			if !later.record.IsZero() && later.record == earlier.record && later.attempt != earlier.attempt {
				return earlier, later
			}
		}
	}
	return each[0], each[len(each)-1]
}

func adviseOnFalseSuccess(t, normal *trace, name string, yes answer, consumer bool) advice {
	v := t.verdictIn(yes.attempt)
	switch {
	case slices.ContainsFunc(normal.named(name), func(e effect) bool { return e.afterAnswer }):
		return cure("The handler answers before the effect, which a fault then loses. Finish the effect first, or hand it to a durable queue.")
	case consumer && (v == outcomeUnknown || v == idempotency.VerdictUnknown || v == idempotency.VerdictReplayed && len(t.failedIn) > 0):
		return cure("Do returned an unknown outcome or a saved failure, and Call returned nil. Return the error, " +
			"also where the consumer parks the message for a person, as in a dead-letter queue. The scenario then ends stuck, which passes.")
	case slices.Contains(t.failedIn, yes.attempt) && !t.saw(idempotency.VerdictReconciled):
		return cure("The handler ignores an error of the effect. Return it.")
	case v == inProgress || v == outcomeUnknown || v == mismatch:
		return cure("The guard answered " + string(v) + ", and the caller was told of a success. Pass the guard's error on, so that the call is retried.")
	case t.saw(idempotency.VerdictReconciled) && t.outage && (t.hookFailed || !t.hookSearched):
		return cure("A look-up has reported a result while the provider was failing. Return the provider's error.")
	case t.saw(idempotency.VerdictReconciled) && len(t.effects) == 0:
		return cure("A look-up has reported a result that it did not find. Return ErrDidNotHappen for what is absent.")
	case t.saw(idempotency.VerdictReconciled):
		return causes("a look-up has found one effect of several: give each effect a Step with its own look-up", "a look-up has reported a result that it did not find")
	}
	return causes("the service remembers that it has begun the effect, and a retry takes that for done",
		"an error of the effect was saved as a success", "the effect comes after the result is saved, and a replay skips it")
}

func adviseOnUndoneSuccess(t *trace) advice {
	if t.saw(idempotency.VerdictReconciled) {
		return cure("A look-up has reported an effect that was undone. Have it check for that too, or leave the effect standing for the look-up to find.")
	}
	return causes("the handler undoes the effect and still answers with a success", "a retry reuses the key of an effect that was undone, so the provider does nothing")
}

func adviseOnRefusal(t *trace, no answer) advice {
	switch {
	case t.saw(mismatch):
		return changedParameters
	case t.verdictIn(no.attempt) == "" && no.attempt > 1 && !slices.Contains(t.failedIn, no.attempt):
		return cure("The request was refused before it reached the guard, as when a token has expired. " +
			"Have Request make credentials that are valid at each attempt, and put checks that a first attempt can change inside the guard.")
	case len(t.failedIn) > 0 || t.outage:
		return cure("An error or a timeout is no refusal, and the client may now try again under a new key. " +
			"Answer with a 4xx only what the provider has declined. If the handler undoes the effect, say so in Service.Undoes.")
	}
	return causes("the handler refuses a retry because of what the first attempt did", "the retry is not the same request")
}

func adviseOnLeak(t *trace) advice {
	switch {
	case t.saw(idempotency.VerdictReconciled):
		return cure("The look-up has found another caller's effect. Search by DownstreamKey, or by the account too.")
	case t.saw(idempotency.VerdictReplayed) && !t.saw(idempotency.VerdictRan):
		return cure("The guard took both callers for one. Give the route or the task a Scope that names the authenticated caller, " +
			"and authenticate outside the guard. Check too that the test's two callers differ.")
	}
	return causes("the provider's key, or a cache's, is the same for both callers: use DownstreamKey", "the effect is meant to happen once for all callers")
}

func adviseOnUnknown(t *trace, last answer) advice {
	switch {
	case t.saw(mismatch):
		return changedParameters
	case t.hookSearched && !t.hookFailed && len(t.effects) == 0:
		return cure("The look-up ran, and never said that nothing had happened. Return ErrDidNotHappen when the provider has no such effect.")
	case t.saw(outcomeUnknown) || t.saw(idempotency.VerdictUnknown) || last.text == "":
		return causes("the work has no look-up (Reconcile), so a person must settle it", "its look-up returns an error, where it should return a result or ErrDidNotHappen")
	}
	return causes("each retry fails in the same way", "something that the first attempt left behind is in the way")
}

func adviseOnSavedFailure(t *trace) advice {
	if t.txWrites && len(t.effects) == 0 {
		return cure("The transaction was rolled back, so nothing has happened. Declare EffectNone with the error, and the retry runs again.")
	}
	return causes("the handler does not know what happened: declare EffectUnknown, and give the work a look-up (Reconcile)",
		"the handler knows that nothing happened: declare EffectNone")
}
