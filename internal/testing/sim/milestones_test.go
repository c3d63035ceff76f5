package sim

// A milestone is a case that the histories must reach, or the checks would pass
// for lack of anything to judge.
type milestone string

const (
	ranInMiddleware  milestone = "ran in the middleware"
	ranInDo          milestone = "ran in Do"
	ranInNestedDo    milestone = "ran in a nested Do"
	replayed         milestone = "replayed"
	reconciled       milestone = "a hook found the effect"
	takenOver        milestone = "a retry took the key over"
	renewalTimedOut  milestone = "a renewal timed out"
	lateClaimLanded  milestone = "a late copy of a claim got the key"
	crashedAtWork    milestone = "crashed at work"
	failedUndeclared milestone = "work failed, and declared nothing"
	readAsNotRun     milestone = "the client read an answer as: nothing ran"
	operatorSaved    milestone = "resolved: it happened"
	operatorFreed    milestone = "resolved: it did not happen"
	operatorRefused  milestone = "a resolution was refused"
	operatorInDoubt  milestone = "a resolution was not confirmed"

	stepReplayed         milestone = "a step was replayed"
	fellBack             milestone = "a fall-back took effect"
	failedBetweenSteps   milestone = "a handler failed between steps"
	stepFailedUndeclared milestone = "a step failed, and declared nothing"
	codeChanged          milestone = "an attempt ran code with other steps"
	holderPaused         milestone = "a holder was paused past its lease"
	providerKnewKey      milestone = "a provider knew the downstream key"
	taskReconciled       milestone = "a task's hook found the effect"
	taskSettled          milestone = "a task was resolved: it happened"
	taskFreed            milestone = "a task was resolved: it did not happen"
	callSettled          milestone = "a resumable call was resolved: it happened"
	callReopened         milestone = "a resumable call got a new window"
	windowClosed         milestone = "a window closed on an unfinished call"
	toldFound            milestone = "a notice: it happened"
	toldOwed             milestone = "a notice: it did not happen"
	toldUnknown          milestone = "a notice: nothing can tell"

	spellingRefused      milestone = "another spelling was refused"
	spellingRan          milestone = "another spelling ran after one without effect"
	spellingHeldLate     milestone = "another spelling was refused after a late settlement"
	spellingRanAfterward milestone = "another spelling ran once the records had expired"

	markPutBack        milestone = "a mark was put back"
	restoreFailed      milestone = "a restore failed, and was called again"
	excusedAsForgotten milestone = "a guard died, and the store lost what only that one knew"
)

func refusedWith(code string) milestone { return milestone("refused with " + code) }

var milestones = []milestone{
	ranInMiddleware, ranInDo, ranInNestedDo, replayed, reconciled, takenOver, renewalTimedOut, lateClaimLanded,
	crashedAtWork, failedUndeclared, stepFailedUndeclared, readAsNotRun, operatorSaved, operatorFreed, operatorRefused, operatorInDoubt,
	refusedWith("in_progress"), refusedWith("outcome_unknown"), refusedWith("store_unavailable"),
	refusedWith("commit_unknown"), refusedWith("request_mismatch"), refusedWith("caller_mismatch"), refusedWith("interrupted"),
	stepReplayed, fellBack, failedBetweenSteps, codeChanged, holderPaused, providerKnewKey, taskReconciled,
	taskSettled, taskFreed, callSettled, callReopened, windowClosed, toldFound, toldOwed, toldUnknown,
	spellingRefused, spellingRan, spellingHeldLate, spellingRanAfterward,
	markPutBack, restoreFailed, excusedAsForgotten, refusedWith("response_not_kept"),
}

// countAnswer notes the milestones that a call has reached. The caller holds mu.
func (w *world) countAnswer(a *actor) {
	if w.healed {
		return // the checks' own retries prove nothing about the plans
	}
	w.countSpelling(a)
	if a.answer.nothingRan {
		w.reached[readAsNotRun]++
	}
	switch {
	case a.answer.code != "":
		w.reached[refusedWith(a.answer.code)]++
	case a.worker().ran:
		w.reached[[...]milestone{viaMiddleware: ranInMiddleware, viaDo: ranInDo, viaNestedDo: ranInNestedDo}[a.front]]++
	case a.answer.author != "":
		w.reached[replayed]++
	}
}
