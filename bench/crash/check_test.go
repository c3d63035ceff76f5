//go:build unix

package crash_test

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A rule is named for how it is broken.
type rule string

const (
	twoEffects    rule = "two effects"
	twoResults    rule = "two different results"
	ranAgain      rule = "a run while an earlier one could have an effect"
	falseResult   rule = "a result that the ledger does not bear out"
	neverEnded    rule = "no final answer"
	neverRan      rule = "unknown, with no run, kill or pause"
	strangeAnswer rule = "an answer that no fault explains"
	wrongSteps    rule = "a step left out, out of order or under two keys"
	unwatched     rule = "an unknown outcome that the watchers left unreported or unsettled"
	falseNotice   rule = "a notice that the ledger does not bear out"
)

// The counts that show that faults bit.
const (
	struckMidRun = "servers struck mid-run"
	callsTrapped = "store calls trapped"
	replays      = "replays"
	resumed      = "intents resumed past a step"
	noticed      = "intents that a watcher told of"
)

// clockSlack allows for stores that keep time in milliseconds.
const clockSlack = 10 * time.Millisecond

// check returns, for each rule that was broken, the stories of those intents.
func (w *world) check(intents []*intent) map[rule][]string {
	committed := w.committed()
	broken := map[rule][]string{}
	for _, in := range intents {
		runs := w.ledger.runsOf(in.invoice)
		if in.route == transactional {
			for i := range runs {
				runs[i].Effects = committed[[2]int{in.invoice, i}]
			}
		}
		w.count(in, runs)
		for r := range w.judge(in, runs) {
			broken[r] = append(broken[r], story(in, runs))
		}
	}
	w.counts.add("intents reconciled", w.ledger.invoicesFound())
	return broken
}

// committed counts the rows of each invoice and run.
func (w *world) committed() map[[2]int]int {
	if w.db == nil {
		return nil
	}
	rows, err := w.db.QueryContext(w.t.Context(), `SELECT invoice, run FROM payments`)
	require.NoError(w.t, err)
	defer rows.Close()
	committed := map[[2]int]int{}
	for rows.Next() {
		var key [2]int
		require.NoError(w.t, rows.Scan(&key[0], &key[1]))
		committed[key]++
	}
	require.NoError(w.t, rows.Err())
	return committed
}

func (w *world) judge(in *intent, runs []run) map[rule]bool {
	broken := map[rule]bool{
		twoEffects:  effects(runs) > 1,
		neverEnded:  !in.isFinal(in.last),
		neverRan:    w.awaitsWithdrawal(in),
		wrongSteps:  in.route.hasSteps() && !w.stepsHold(in, runs),
		unwatched:   w.awaitsWatcher(in),
		falseNotice: w.hasFalseNotice(in, runs),
	}
	results := map[string]bool{}
	for _, a := range in.answers {
		if !slices.Contains([]string{"", codeUnknown, codeNotKept, "in_progress", "store_unavailable", "request_canceled", "upstream_unreachable", "interrupted", "commit_unknown"}, a.code) ||
			a.code == "commit_unknown" && in.route != transactional ||
			a.code == codeNotKept && !in.mayBeLost ||
			a.code == "interrupted" && !in.route.hasSteps() ||
			a.code == codeUnknown && in.route == transactional {
			broken[strangeAnswer] = true
		}
		// It says that the request ran. A step that had no effect may be saved as a failure.
		broken[falseResult] = broken[falseResult] || a.code == codeNotKept && !in.route.hasSteps() && effects(runs) == 0
		if in.isResult(a) {
			results[fmt.Sprint(a.status, a.body)] = true
			broken[falseResult] = broken[falseResult] || !bearsOut(runs, a)
		}
	}
	broken[twoResults] = len(results) > 1

	// This shows a second run even if, by luck, only one had its effect.
	if held := keptKey(runs); len(held) > 1 && in.route != transactional {
		for i, later := range held {
			for _, earlier := range held[:i] {
				since := max(later.Started.Sub(earlier.Sent), later.Started.Sub(later.Sent))
				broken[ranAgain] = broken[ranAgain] || in.route.mayEndUnknown() || since < horizon-clockSlack
			}
		}
	}
	maps.DeleteFunc(broken, func(_ rule, is bool) bool { return !is })
	return broken
}

// bearsOut reports whether the result is that of the run which had the effect.
// Only a transaction's failure has none, and then no other run may.
func bearsOut(runs []run, a answer) bool {
	return slices.ContainsFunc(runs, func(r run) bool {
		if status, body := r.response(); status != a.status || body != a.body {
			return false
		}
		if r.Route == transactional && a.status == http.StatusInternalServerError {
			return effects(runs) == 0
		}
		return r.Effects > 0
	})
}

func effects(runs []run) (n int) {
	for _, r := range runs {
		n += r.Effects
	}
	return n
}

func keptKey(runs []run) []run { return slices.DeleteFunc(slices.Clone(runs), run.freedKey) }

func (w *world) count(in *intent, runs []run) {
	c := &w.counts
	c.add("intents", 1)
	c.add("attempts", len(in.answers))
	c.add("runs", len(runs))
	c.add("effects", effects(runs))
	c.add("re-runs after a lost attempt", max(0, len(keptKey(runs))-1))
	for _, r := range runs {
		c.addIf("effects refused as late", r.Late)
	}
	for _, a := range in.answers {
		c.addIf(replays, a.replayed)
		c.addIf("attempts refused: "+a.code, a.code != "")
	}
	c.addIf("intents rolled back with a saved 500", in.route == transactional && in.last.status == http.StatusInternalServerError)
	c.addIf(resumed, in.route.hasSteps() && len(runs) > 1)
	c.addIf(noticed, len(w.ledger.noticesOf(in.invoice)) > 0)
	c.addIf("intents whose response was lost", in.last.code == codeNotKept)
	c.addIf("intents left on a mark", in.last.fromMark)
	c.addIf("intents left unknown", in.last.code == codeUnknown)
	c.addIf("intents left unknown with no run", in.last.code == codeUnknown && len(runs) == 0)
}

// story tells what happened to an intent, in order.
func story(in *intent, runs []run) string {
	const clock = "15:04:05.000"
	var lines []string
	for _, r := range runs {
		lines = append(lines, fmt.Sprintf("%s run %d on server %d (sent %s): %s, %d effects, late %t", r.Started.Format(clock),
			r.N, r.Server, r.Sent.Format(clock), []string{"succeed", "decline", "500", "panic", "panic"}[r.Fate], r.Effects, r.Late))
	}
	for _, a := range in.answers {
		lines = append(lines, fmt.Sprintf("%s answer of server %d (sent %s): %d %s%s, replayed %t", a.came.Format(clock),
			a.server, a.sent.Format(clock), a.status, a.code, a.body, a.replayed))
	}
	slices.Sort(lines)
	return fmt.Sprintf("invoice %d on %s\n%s", in.invoice, in.route, strings.Join(lines[:min(len(lines), 60)], "\n"))
}

// run plays the scenario and returns the rules that were broken.
func (w *world) run() map[rule][]string {
	began := time.Now()
	broken := w.check(w.play())
	fmt.Printf("%s, -seed %d, %v\n%s", w.t.Name(), *seed, time.Since(began).Round(time.Second), &w.counts)
	return broken
}

// mustHold plays the scenario. No rule may be broken, and no count in bites be zero.
func (w *world) mustHold(bites ...string) {
	for r, stories := range w.run() {
		w.t.Errorf("%d intents had %s. The first is %s", len(stories), r, stories[0])
	}
	for _, name := range append(bites, replays) {
		assert.Positive(w.t, w.counts.get(name), "the faults bit nothing: no %s", name)
	}
}

type counts struct {
	mu     sync.Mutex
	byName map[string]int
}

func (c *counts) add(name string, n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byName == nil {
		c.byName = map[string]int{}
	}
	c.byName[name] += n
}

func (c *counts) addIf(name string, yes bool) {
	if yes {
		c.add(name, 1)
	}
}

func (c *counts) get(name string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byName[name]
}

func (c *counts) String() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(c.byName)) {
		fmt.Fprintf(&text, "%10d %s\n", c.byName[name], name)
	}
	return text.String()
}
