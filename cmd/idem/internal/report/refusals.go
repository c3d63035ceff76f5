package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
)

// explainRefusals says, for each cause, how many of an operation's writes a guard would have
// refused, and how to mend that. The journal does not name callers, so it gives a time to look up.
func explainRefusals(g *group, keyFrom map[*group]*group) []string {
	type cause struct{ code, why string }
	type tally struct {
		writes int
		last   int64
	}
	causes := map[cause]tally{}
	for _, w := range g.writes {
		c := cause{code: "request_mismatch"}
		switch {
		case w.refusal == callerMismatch:
			c = cause{w.refusal.Value(), "The key was first sent with other credentials, as after a token is refreshed, or when two callers pick one key. " +
				"Have your gateway name the caller in a header, and set `scope: {header: NAME, trusted: true}`."}
		case w.refusal != noRefusal:
			c = cause{w.refusal.Value(), "docs/errors.md says what the caller must change."}
		case w.has(reusesKey | keyFromElsewhere):
			c.why = "The key was first used for another endpoint, such as " + quoted(keyFrom[g].name) + ". Have callers make a key for each endpoint that they call."
		case w.has(reusesKey | intentKey):
			c.why = "An earlier write had the same intent, and differed in another field. If a retry may change that field, add it to `ignore`; if it makes a new action, add it to `fields`."
		case w.has(reusesKey):
			c.why = "The key was first used with other parameters. Have callers send a retry unchanged, and make a new key for each new write."
		default:
			continue
		}
		causes[c] = tally{causes[c].writes + 1, w.start}
	}
	sentences := []string{}
	for _, c := range slices.SortedFunc(maps.Keys(causes), func(a, b cause) int { return cmp.Or(cmp.Compare(a.code, b.code), cmp.Compare(a.why, b.why)) }) {
		sentences = append(sentences, fmt.Sprintf("%s would have got %s, the last at %s. %s",
			counted(causes[c].writes, "request", "requests"), c.code, time.UnixMicro(causes[c].last).UTC().Format(time.RFC3339), c.why))
	}
	return sentences
}
