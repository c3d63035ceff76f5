package idemtest

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

// An outcome is how a scenario ended.
type outcome string

const (
	leak         outcome = "LEAK"
	duplicated   outcome = "DUPLICATE"
	falseSuccess outcome = "FALSE SUCCESS"
	falseRefusal outcome = "FALSE REFUSAL"
	stuck        outcome = "stuck"
	safe         outcome = "ok"
)

type scenario struct {
	plan    plan
	outcome outcome
	problem string
	cure    string
	effects string
	answer  answer
	events  []string
}

// judge compares a scenario with the run that had no fault.
func judge(p plan, played, normal *trace) scenario {
	s := scenario{plan: p, outcome: safe, effects: played.summary(), answer: played.answers[len(played.answers)-1], events: played.events}
	told := func(kind answerKind) bool {
		return slices.ContainsFunc(played.answers, func(a answer) bool { return a.kind == kind })
	}
	// An effect that the normal run lacks, such as a refund that undoes a charge, may happen once.
	extra := slices.IndexFunc(played.effects, func(e effect) bool { return played.times(e.name) > max(normal.times(e.name), 1) })
	missing := slices.IndexFunc(normal.effects, func(e effect) bool { return played.times(e.name) < normal.times(e.name) })
	asNormal := normal.answers[0].kind

	switch {
	case p.other && told(success) && len(played.effects) == 0 && !played.ignoredAnError() && !played.crashedAfterAnswer:
		s.outcome, s.problem, s.cure = leak, "the other caller is told of a success that is the first caller's", cureOfLeak(played)
	case extra >= 0:
		name := played.effects[extra].name
		s.outcome, s.problem = duplicated, fmt.Sprintf("%q took effect %d times, where %d is right", name, played.times(name), max(normal.times(name), 1))
		s.cure = cureOfDuplicate(played, played.named(name))
	case missing >= 0 && told(success):
		s.outcome, s.problem = falseSuccess, fmt.Sprintf("the client is told of a success, but %q is missing", normal.effects[missing].name)
		s.cure = cureOfFalseSuccess(played)
	case told(refusal) && asNormal == success && played.failedButLanded:
		s.outcome, s.problem = falseRefusal, "the client is told that its request was refused, but an effect has landed"
		s.cure = "An error or a timeout is no refusal, and the client may now try again under a new key. Answer with a 4xx only what the provider has declined."
	case told(tryAgain) || told(failure) && asNormal != failure:
		s.outcome, s.problem = stuck, "the client never learns the outcome"
		s.cure = "Nothing is repeated, but a person must settle it. A look-up (Reconcile) lets the guard find out by itself."
	}
	return s
}

// ignoredAnError is for a trace that ends in a success.
func (t *trace) ignoredAnError() bool { return t.failed && t.attempts == 1 }

func cureOfLeak(t *trace) string {
	if t.attempts > 1 {
		return "The look-up has found another caller's effect. Search by DownstreamKey, or by the account too."
	}
	return "Give the route or the task a Scope that names the authenticated caller, and authenticate outside the guard."
}

func cureOfDuplicate(t *trace, each []effect) string {
	first, last := each[0], each[len(each)-1]
	switch {
	case last.attempt != 0 && last.record.IsZero():
		return "The effect is outside guarded work. Wrap the handler that has it, send a key, and set Required."
	case last.attempt != 0 && first.attempt == last.attempt:
		return "One attempt tried again, or fell back, after an error that does not prove that nothing happened. " +
			"Return that error. Fall back only on a refusal that you know, and list only those in Task.Errors."
	case first.record != last.record:
		return "The retry ran under another key. Keep the key, the scope and the intent's fields the same in every attempt."
	case t.released:
		return "The key was freed after the effect. Declare EffectNone, or answer a 4xx under an intent, only where nothing can have happened."
	case t.tookOver:
		return "The guard was told that it is safe to run again. If a look-up said so, it must search by what the effect was made with, " +
			"and return ErrDidNotHappen only when it is sure. Under Resume or Transactional, put each outside effect in a Step with a look-up."
	}
	return "Make the effect inside the guarded work, with its context, and keep the key the same in every attempt."
}

func cureOfFalseSuccess(t *trace) string {
	switch {
	case t.crashedAfterAnswer:
		return "The handler answers before the effect, which a crash then loses. Finish the effect first, or hand it to a durable queue."
	case t.ignoredAnError():
		return "The handler ignores an error of the effect. Return it."
	}
	return "A look-up has reported a result that it did not find, or has found one effect of several. " +
		"Return ErrDidNotHappen for what is absent, and give each effect a Step with its own look-up."
}

func (t *trace) summary() string {
	var each []string
	for _, e := range t.effects {
		if text := fmt.Sprintf("%s ×%d", e.name, t.times(e.name)); !slices.Contains(each, text) {
			each = append(each, text)
		}
	}
	if len(each) == 0 {
		return "none"
	}
	return strings.Join(each, ", ")
}

func (r *Report) add(s scenario) {
	r.scenarios = append(r.scenarios, s)
	counts := map[outcome]*int{
		duplicated: &r.Duplicates, falseSuccess: &r.FalseSuccesses, falseRefusal: &r.FalseRefusals, leak: &r.Leaks, stuck: &r.Stuck,
	}
	if count := counts[s.outcome]; count != nil {
		*count++
	}
}

// A finding is the shortest scenario of those that have one problem and one cure.
type finding struct {
	scenario
	alike int
}

func (r *Report) findings() (found []finding) {
	for _, s := range r.scenarios {
		i := slices.IndexFunc(found, func(f finding) bool { return f.problem == s.problem && f.cure == s.cure })
		switch {
		case s.outcome == safe:
		case i < 0:
			found = append(found, finding{s, 1})
		case len(s.events) < len(found[i].events):
			found[i] = finding{s, found[i].alike + 1}
		default:
			found[i].alike++
		}
	}
	return found
}

func (f finding) String() string {
	return fmt.Sprintf("%s: %s.\nScenario: %v (%d of this kind)\n%s\nLikely cure: %s\n",
		f.outcome, f.problem, f.plan, f.alike, strings.Join(f.events, "\n"), f.cure)
}

// table is in Markdown, so that it can go into a review.
func (r *Report) table() string {
	var text strings.Builder
	w := tabwriter.NewWriter(&text, 0, 0, 1, ' ', 0)
	cell := strings.NewReplacer("|", `\|`, "\t", " ", "\n", " ")
	fmt.Fprint(w, "| Scenario\t| Effects\t| Last answer\t| Outcome\t|\n| ---\t| ---\t| ---\t| ---\t|\n")
	for _, s := range r.scenarios {
		fmt.Fprintf(w, "| %s\t| %s\t| %s\t| %s\t|\n", cell.Replace(s.plan.String()), cell.Replace(s.effects), cell.Replace(s.answer.String()), s.outcome)
	}
	_ = w.Flush() // a Builder takes everything
	return text.String()
}
