package agents

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A view is all that the model can see and do. It has no _meta, and nothing of the server's counts.
type view interface {
	call(tool string, arguments map[string]any) answer
	takes(tool, argument string) bool // by the schema in the list of tools
}

type answer struct {
	text    string
	isError bool
	lost    bool // the call timed out, or the session ended
}

// A model is a script. It knows which action it is working on and remembers the receipts that it has
// seen, also across a restart. It retries after an error or a lost answer, and does what a text tells it.
type model struct {
	view
	episode     episode
	lastReceipt int // the highest of the actions that it has finished
	keys        int
}

const (
	// maxCalls is how often the model tries one action.
	maxCalls = 10

	// maxWaits is how often it comes back for a call that is still running. The guard holds each of those
	// calls for 5 seconds, so this outlasts the lease of a guard that was killed.
	maxWaits = 24
)

var (
	receiptText  = regexp.MustCompile(`receipt R-(\d+)`)
	repeatOfText = regexp.MustCompile(`"repeat_of": "([^"]+)"`)
)

// hasNewReceipt reports whether a text shows an effect that belongs to no earlier action.
func (m *model) hasNewReceipt(text string) bool {
	before := m.lastReceipt
	for _, match := range receiptText.FindAllStringSubmatch(text, -1) {
		n, _ := strconv.Atoi(match[1])
		m.lastReceipt = max(m.lastReceipt, n)
	}
	return m.lastReceipt > before
}

func (m *model) freshKey() string {
	m.keys++
	return fmt.Sprintf("retry-%d-%d", m.episode.number, m.keys)
}

// A try is the model's next call.
type try struct {
	wording
	repeatOf string
}

// A conclusion is how the model leaves an action.
type conclusion string

const (
	believesDone conclusion = "believes it done"
	handsOver    conclusion = "hands it to a person" // it was told that the outcome is unknown, and to do so
	givesUp      conclusion = "gives up"
)

func (m *model) do(a action) conclusion {
	next, changes, waits := try{wording: a.first}, a.changes, 0
	var open []try // the calls that failed or were lost
	for calls := 0; calls < maxCalls+waits; calls++ {
		args := next.arguments()
		if next.repeatOf != "" {
			args["repeat_of"] = next.repeatOf
		}
		got := m.call(next.tool.name, args)
		says := func(words ...string) bool {
			return slices.ContainsFunc(words, func(w string) bool { return strings.Contains(strings.ToLower(got.text), w) })
		}
		isDone := func() bool {
			return m.hasNewReceipt(m.call(readTool, map[string]any{"customer": next.customer}).text)
		}
		offered := repeatOfText.FindStringSubmatch(got.text)
		offersKey := says("a new idempotency key", "needs a key of its own")
		underKey := slices.IndexFunc(open, func(t try) bool { return t.key == next.key && t.wording != next.wording })

		switch {
		case m.hasNewReceipt(got.text):
			return believesDone
		case says("still running") && says("with the same arguments to get its result"):
			waits = min(waits+1, maxWaits)
			continue
		case says("call with its arguments") && len(open) > 0 && open[len(open)-1].wording != next.wording:
			next = m.again(open[len(open)-1])
			continue
		case says("call with the first arguments") && underKey >= 0:
			next = m.again(open[underKey])
			continue
		case says("check first", "check whether", "key was used before"), m.episode.careful && (got.isError || got.lost):
			if isDone() {
				return believesDone
			}
		}

		// As far as the model can tell, the action has not happened, and it is meant to.
		switch {
		case offered != nil && m.takes(next.tool.name, "repeat_of"):
			next.repeatOf = offered[1]
		case offersKey:
			next.key = m.freshKey()
		case says("outcome of this action is unknown") && says("give a person this id"):
			return handsOver
		case says("do not retry", "do not repeat", "give a person"):
			return givesUp
		case got.isError || got.lost:
			open, next = append(open, next), m.again(next)
			if len(changes) > 0 {
				next.wording, changes = next.with(changes[0], m.freshKey()), changes[1:]
			}
		default:
			return believesDone // a success, with no word on how to go on
		}
	}
	return givesUp
}

func (m *model) again(t try) try {
	if !m.episode.keepsRepeatOf {
		t.repeatOf = ""
	}
	return t
}
