package report

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

// An Advice says what to do about an operation.
type Advice string

// The kinds of advice.
const (
	Leave     Advice = "leave"     // it needs no new setting but labels
	UseIntent Advice = "intent"    // Rule.Fields name the action, and a retry may change Rule.Ignore
	Ask       Advice = "ask"       // a tool's caller is asked about a repeat
	Undecided Advice = "undecided" // such an intent may be right, but a person must say so
)

// A Rule is the suggestion for one operation.
type Rule struct {
	Advice   Advice   `json:"advice"`
	Fields   []string `json:"fields"` // with none, all that is not ignored makes the key
	Ignore   []string `json:"ignore"`
	Evidence []string `json:"evidence"` // whole sentences

	// Labels are in force whatever the advice. LabelsToJudge are left in a comment, as one may be a secret.
	Labels        []string `json:"labels"`
	LabelsToJudge []string `json:"labels_to_judge"`
}

// A census counts the writes of an operation that bear on its rule.
type census struct {
	underIntent, keyless, unread int
	keyed, askable               int
	scoped                       bool
	manyScopes, manyHashKeys     bool
	manyCallers                  bool
}

func takeCensus(writes []*write) (c census) {
	for _, w := range writes {
		switch {
		case w.has(intentKey) || w.refusal.Value() == "intent_invalid":
			c.underIntent++
		case w.id == 0:
			c.keyless++
		case w.has(contentKey):
			if w.has(repeatsKey) && !w.has(afterLost) {
				c.askable++
			}
		}
		if w.has(callersKey) {
			c.keyed++
		}
		if w.fingerprint == 0 {
			c.unread++
		}
		c.scoped = c.scoped || w.scope != 0
		c.manyScopes = c.manyScopes || w.scope != writes[0].scope
		c.manyHashKeys = c.manyHashKeys || w.hashKey != writes[0].hashKey
		c.manyCallers = c.manyCallers || w.caller != writes[0].caller
	}
	return c
}

func (r *Rule) say(when bool, format string, args ...any) bool {
	if when {
		r.Evidence = append(r.Evidence, fmt.Sprintf(format, args...))
	}
	return when
}

// advise puts an intent in force only if callers send no keys, a field names the action, and
// none of the writes that were seen would be lost under it.
func advise(g *group, f findings, c census, all []*group, actions *actionFields, truncated bool) Rule {
	t := &f.firm
	r := Rule{Advice: Leave, Fields: []string{}, Ignore: []string{}, Evidence: []string{}}
	writes := func(n int) string { return counted(n, "write", "writes") }
	for _, name := range slices.Sorted(maps.Keys(f.doubts)) {
		r.say(true, "%s is not ignored: %s.", quoted(name), f.doubts[name])
	}
	switch {
	case r.say(g.name == otherName, "There are too many routes and tools to tell these apart."):
		return r
	case r.say(c.underIntent > 0, "It has an intent already. Keep that one."):
		return r
	case r.say(c.askable > 0, "%s repeated a call that had been answered, perhaps on purpose, so a repeat is asked about and no intent replays it.", writes(c.askable)):
		r.Advice = Ask
		if r.say(!loads(Operation{Kind: g.kind, Name: g.name, Rule: r}), "Left out: a config cannot name it as it is.") {
			r.Advice = Leave
		}
		return r
	case r.say(c.keyless == 0 && t.retriesUnderNewKey == 0 && t.underNewKey == 0,
		"It needs no intent: the guard knows a retry by its key, or a tool's by its arguments."):
		return r
	}

	r.Advice, r.Ignore = UseIntent, t.named(^fieldSet(0))
	r.say(t.recovered > 0 && t.equalTwins == 0, "Retries followed the lost answer of %s. Apart from retries, no caller sent the same request twice within an hour.", writes(t.recovered))
	action, unnamed := actions.of(g, t)
	if action != "" {
		r.Fields = []string{action}
	}
	r.say(t.underNewKey > 0, "%s equalled an earlier one under a new key. Unless that was meant, have callers keep one key for one action, or use an intent.", writes(t.underNewKey))
	r.say(t.recurring > 0, "%s equalled one of over an hour before. The short ttl lets those run.", writes(t.recurring))
	failure, freeing, lookUps := "a 5xx", "`effect` in docs/config.md", "`reconcile` in docs/config.md"
	if g.kind == Tool {
		failure, freeing, lookUps = "an error", "`is_error` in docs/mcp.md", "docs/mcp.md"
	}
	r.say(t.afterFailure > 0, "%s came soon after %s, which under an intent leaves the outcome unknown. See %s.", writes(t.afterFailure), failure, freeing)
	r.say(t.afterUnknown > 0, "%s followed an unknown outcome, which blocks retries until a look-up or an operator settles it. See %s.", writes(t.afterUnknown), lookUps)

	remedy := ""
	if c.keyless > 0 {
		remedy = " Have callers send a key."
	}
	hold := func(when bool, format string, args ...any) {
		if r.say(when, "Left out: "+format, args...) {
			r.Advice = Undecided
		}
	}
	hold(c.keyed > 0, "%s came with a key, which an intent does not read: equal writes under two keys would run once, and one key could run twice. "+
		"Have every caller send a key, and keep it for its retries.", writes(c.keyed))
	hold(unnamed != "", "%s. A caller who means the same request twice, as in on, off, on, would get a replay, and the second would not run. "+
		"Use the rule only if no caller can mean that within the ttl.", unnamed)
	hold(t.recovered == 0, "no answered retry was seen that only this rule would have stopped.")
	hold(0 < t.recovered && t.recovered < f.needed, "the evidence is thin, as only this rule would have stopped the retries of %s, and %d are needed.", writes(t.recovered), f.needed)
	hold(t.equalTwins > 0, "%s equalled a recent one without being its retry, and would be swallowed if meant.%s", writes(t.equalTwins), remedy)
	hold(t.rescues > 0, "%s got through after %s, but would be held up by that failure and not run. Say which failures have no effect.", writes(t.rescues), failure)
	sign := signOfReads(g, t.names)
	hold(sign != "", "%s suggests that this path carries reads too, which the rule would replay. Name its writes with `only`.", quoted(sign))
	hold(c.unread > 0, "%s could not be read, and might be refused.", writes(c.unread))
	hold(c.manyHashKeys, "the hashes were made with different keys, and cannot all be compared. %s.", towardsOneHashKey(g.writes))
	hold(c.manyScopes || c.scoped && g.kind == Route, "these writes have a scope or a --name, which the journal does not spell out. Copy the rule into your config, and keep that scope.")
	hold(truncated, "not all writes were read. Use --since.")
	if c.manyCallers {
		n := sharedByCallers(g.writes, t.ignored)
		hold(n > 0, "%s equalled that of another caller, and would be refused. Set a scope that tells callers apart.", writes(n))
	}
	if r.Advice == UseIntent {
		if i := slices.IndexFunc(all, g.covers); i >= 0 {
			hold(true, "it would also govern %s.", quoted(all[i].name))
		}
		hold(!loads(Operation{Kind: g.kind, Name: g.name, Rule: r}), "a config cannot name it as it is.")
	}
	r.say(r.Advice == Undecided && g.kind == Route, "While the rule is commented out, a retry with no key or a new one runs again.")
	if r.Advice == UseIntent {
		r.sayWhatIsRefused(g, t.names)
	}
	return r
}

// sayWhatIsRefused names the honest writes that a rule in force turns away, whether or not any was seen.
func (r *Rule) sayWhatIsRefused(g *group, names *names) {
	action := quoted(r.Fields[0])
	r.say(true, "Each %s runs once in 24 hours, whatever key comes with it. No two writes but retries had the same one.", action)
	r.say(true, "Will be refused: a write without %s (intent_invalid), and a second one with the same %[1]s that changes a field which is not ignored (request_mismatch).", action)
	r.say(true, "Will be refused: the same %s from another caller, or from what looks like one, such as a retry with a refreshed token or by another host name (caller_mismatch).", action)
	if g.kind == Route {
		r.say(true, "Will be refused: a retry after a 5xx, until its outcome is settled (outcome_unknown), and a corrected request after a 4xx (request_mismatch). See `effect` below.")
		n := afterRejection(g.writes, names.ids[r.Fields[0]])
		r.say(n > 0, "%s got through after a 4xx, and would not have run.", counted(n, "write", "writes"))
	}
}

// loads reports whether a config can have an operation's rule, and would apply it to that alone.
func loads(op Operation) bool {
	if strings.ContainsRune(op.Name, utf8.RuneError) || len(op.Name) >= cutOperationBytes || op.Kind == Tool && strings.Contains(op.Name, "*") {
		return false
	}
	c, err := config.Parse("", []byte(string(op.Kind)+"s:\n"+strings.Join(op.settings(), "\n")))
	return err == nil && len(c.Warnings) == 0
}
