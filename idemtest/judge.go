package idemtest

import (
	"fmt"
	"slices"

	"github.com/idempotency/idempotency"
)

// An outcome is how a scenario ended.
type outcome string

const (
	leak         outcome = "LEAK"
	duplicated   outcome = "DUPLICATE"
	extraEffect  outcome = "EXTRA EFFECT"
	falseSuccess outcome = "FALSE SUCCESS"
	falseRefusal outcome = "FALSE REFUSAL"
	unchecked    outcome = "UNCHECKED"
	stuck        outcome = "stuck"
	accepted     outcome = "accepted"
	notReached   outcome = "not reached"
	safe         outcome = "ok"
)

func (o outcome) fails() bool { return o != stuck && o != accepted && o != notReached && o != safe }

// A problem is one thing that is wrong with a scenario.
type problem struct {
	outcome outcome
	subject string // an effect's name, or what was not checked
	text    string
	advice  advice
}

// name is the problem's in Service.Accept.
func (p problem) name() string { return string(p.outcome) + " " + p.subject }

// A judge compares each scenario with the first caller's run that had no fault.
type judge struct {
	normal  *trace
	service Service

	// swallowed has the effects that the first caller's success can lack. If the other caller's lacks one, that shows no leak.
	swallowed map[string]bool
}

// judge gives a scenario the first of its problems that is not accepted, so that to accept one hides no other.
func (j *judge) judge(p plan, t *trace) scenario {
	s := scenario{problem: problem{outcome: safe}, plan: p, effects: t.summary(), answer: t.answers[len(t.answers)-1], events: t.events}
	for _, found := range slices.Concat(j.surplus(t), j.falsehoods(p, t), j.gaps(p, t), j.deadEnd(t)) {
		if !slices.Contains(j.service.Accept, found.name()) {
			s.problem = found
			return s
		}
		s.outcome = accepted
	}
	if s.outcome == safe && t.struck < len(p.faults) {
		s.outcome = notReached
	}
	return s
}

// standing returns how often each effect has landed and not been undone, and the effects that found nothing to undo.
// What the normal run undoes does not count.
func (j *judge) standing(t *trace) (standing map[string]int, stray map[string]bool) {
	standing, stray = map[string]int{}, map[string]bool{}
	for _, e := range t.effects {
		standing[e.name]++
		switch undone, undoes := j.service.Undoes[e.name]; {
		case !undoes || standing[e.name] <= j.normal.times(e.name):
		case standing[undone] == 0:
			stray[e.name] = true
		default:
			standing[undone]--
		}
	}
	return standing, stray
}

// surplus finds the effects that should not have happened.
func (j *judge) surplus(t *trace) (found []problem) {
	if t.outlived != "" {
		found = append(found, problem{extraEffect, t.outlived, fmt.Sprintf("%q was written after its transaction had been rolled back", t.outlived),
			cure("The write is not in the guard's transaction, so a retry repeats it. Make it with what TxFromContext returns, not with the pool.")})
	}
	standing, stray := j.standing(t)
	for _, name := range t.names() {
		times, right := standing[name], j.normal.times(name)
		undone, undoes := j.service.Undoes[name]
		switch {
		case stray[name]:
			found = append(found, problem{extraEffect, name, fmt.Sprintf("%q took effect with no %q to undo", name, undone), causes(
				"the handler undoes an effect without knowing that it landed, or undoes it twice",
				"the provider would do nothing then, and the fake should not report an effect")})
		case undoes:
		case times > max(right, 1):
			p := problem{duplicated, name, fmt.Sprintf("%q took effect %d times, where %d is right", name, times, right), adviseOnDuplicate(t, t.named(name))}
			// A short TTL may be intended. It has a name of its own, so that to accept it hides no other duplicate.
			if _, last := repeatAmong(t.named(name)); last.reopened == expired && !slices.Contains(j.service.Accept, p.name()) {
				p.subject += " after TTL"
			}
			found = append(found, p)
		case times > right:
			found = append(found, problem{extraEffect, name, fmt.Sprintf("%q took effect, and does not in the first caller's run without faults", name), causes(
				"it undoes another effect, as a refund does: say so in Service.Undoes, so that both are judged",
				"it is a fallback that does the same as another effect: give both one name")})
		}
	}
	return found
}

// falsehoods finds the answers that the effects belie.
func (j *judge) falsehoods(p plan, t *trace) (found []problem) {
	yes, succeeded := t.told(success)
	no, refused := t.told(refusal, busy)
	all, _ := j.standing(t)
	for _, name := range j.normal.names() {
		standing := all[name]
		switch missing := succeeded && standing < j.normal.times(name); {
		case missing && p.other && !j.swallowed[name] && (len(p.faults) == 0 || t.saw(idempotency.VerdictReconciled) || t.saw(idempotency.VerdictReplayed)):
			found = append(found, problem{leak, name, fmt.Sprintf("the other caller is told of a success without a %q of their own", name), adviseOnLeak(t)})
		case missing:
			s := problem{falseSuccess, name, fmt.Sprintf("the client is told of a success, but %q is missing", name), adviseOnFalseSuccess(t, j.normal, name, yes, j.service.Call != nil)}
			if standing < t.times(name) {
				s.text = fmt.Sprintf("the client is told of a success, but %q has been undone", name)
				s.advice = adviseOnUndoneSuccess(t)
			}
			// An effect that is done once for all callers is missing in each of the other caller's scenarios.
			if !p.other || !slices.Contains(j.service.Accept, problem{outcome: leak, subject: name}.name()) {
				found = append(found, s)
			}
			j.swallowed[name] = j.swallowed[name] || !p.other
		case refused && standing > 0 && j.normal.answers[0].kind == success:
			found = append(found, problem{falseRefusal, name, fmt.Sprintf("the client is told that its request was refused, but %q has landed", name), adviseOnRefusal(t, no)})
		}
	}
	return found
}

// gaps finds the checks that did not take place.
func (j *judge) gaps(p plan, t *trace) (found []problem) {
	gap := func(subject, text string, a advice) { found = append(found, problem{unchecked, subject, text, a}) }
	no, refused := t.told(refusal)
	switch {
	case len(p.faults) > 0 && t.struck == 0:
		gap("fault", "the fault never struck, as the request took another course than it does without faults", causes(
			"a fake, a cache or the request outlasts a scenario: make it in the setup function", "the service's course depends on chance"))
	case p.other && len(p.faults) == 0:
		if how := j.howOtherDiffers(t); how != "" {
			gap("other caller", "nothing shows whether the other caller could get the first one's result: "+how,
				cure("Let the other caller send the same request under the same key, with valid credentials of their own."))
		}
	case refused && !p.other && no.attempt > 1 && !no.replayed && len(t.failedIn) == 0 && !t.outage && j.normal.answers[0].kind == success:
		gap("retry", "the retry was refused, so nothing shows what it would have done", adviseOnRefusal(t, no))
	}
	if t.saw(idempotency.VerdictReconciled) && t.lookUps == 0 {
		gap("look-up", "a look-up ran that idemtest cannot make fail, so nothing shows what it says when the provider is down",
			cure("Have the fake's search call World.LookUp first, and return its error."))
	}
	if t.bareHTTP != "" {
		gap("transport", fmt.Sprintf("%q is behind a RoundTripper of the test's own, so the service does not meet each fault both as a 5xx and as a broken connection", t.bareHTTP),
			cure("Write the fake provider as an http.Handler, and give the client World.Transport."))
	}
	return found
}

// howOtherDiffers says why the other caller's run without faults is no test of leaks. It is empty if it is one.
func (j *judge) howOtherDiffers(t *trace) string {
	if len(j.normal.verdicts) == 0 {
		return "" // nothing is guarded, which shows as a duplicate
	}
	if len(t.verdicts) == 0 {
		return "their request never reached the guard"
	}
	if part := t.request.differsFrom(j.normal.request); part != "" {
		return "their request has another " + part
	}
	first, other := j.normal.verdicts[len(j.normal.verdicts)-1], t.verdicts[len(t.verdicts)-1]
	unscoped := j.service.Call != nil && first.KeyHash.IsZero() && other.KeyHash.IsZero() && first.Scope == other.Scope
	switch {
	case other.ID.IsZero() || other.Verdict == mismatch:
		return fmt.Sprintf("the guard refused their request as %s", other.Verdict)
	case !first.KeyHash.IsZero() && !other.KeyHash.IsZero() && first.KeyHash != other.KeyHash, unscoped && first.ID != other.ID:
		return "their request has another key"
	}
	return ""
}

// deadEnd finds a request that a person must settle.
func (j *judge) deadEnd(t *trace) []problem {
	if last, ok := t.told(tryAgain); ok {
		return []problem{{stuck, "unknown", "the client never learns the outcome", adviseOnUnknown(t, last)}}
	}
	if last, ok := t.told(failure, busy); ok && last.kind != j.normal.answers[0].kind {
		return []problem{{stuck, "failure", "a failure is saved, and each retry gets it again", adviseOnSavedFailure(t)}}
	}
	return nil
}
