package agents

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
)

// An episode is a few actions for one customer, each of which should have one effect.
// It is fixed before it is played, so every set-up meets the same ones.
type episode struct {
	number  int
	actions []action

	careful       bool // the model checks before a retry, even if nothing tells it to
	keepsRepeatOf bool // it leaves repeat_of in a retry, against the schema's advice
}

type action struct {
	first   wording
	repeat  bool     // it equals the action before it, but perhaps for spelling
	faults  []fault  // for its calls that reach the server, in order
	changes []change // for its retries, in order
}

// isPlain reports whether the episode has no fault and no repeat.
func (e episode) isPlain() bool {
	return !slices.ContainsFunc(e.actions, func(a action) bool { return a.repeat || len(a.faults) > 0 })
}

func (e episode) has(d delivery) bool {
	return slices.ContainsFunc(e.actions, func(a action) bool {
		return slices.ContainsFunc(a.faults, func(f fault) bool { return f.delivery == d })
	})
}

// A fault is what the tool does with a call, and what becomes of its answer.
type fault struct {
	ending   ending
	delivery delivery
}

type ending string

const (
	succeeds    ending = "succeeds"
	failsBefore ending = "fails before the effect"
	failsAfter  ending = "fails after the effect"
)

type delivery string

const (
	asResult     delivery = "answered"
	asRPCError   delivery = "answered with a JSON-RPC error"
	cancelled    delivery = "cancelled, and ends before the retry"
	overtaken    delivery = "cancelled, and still runs at the retry"
	crossed      delivery = "cancelled as its answer arrives"
	sessionEnds  delivery = "the session ends"
	serverDies   delivery = "the server dies"
	processesDie delivery = "the guard and the server are killed"
)

// A tool is one that writes, with the names of its arguments.
type tool struct {
	name, who, prose, optional string
	amount, time               string // empty if it takes none
	structured                 bool   // its results have structured content
}

var tools = []tool{
	{name: "issue_refund", who: "customer", prose: "reason", optional: "coupon", amount: "amount", structured: true},
	{name: "send_email", who: "to", prose: "body", optional: "cc"},
	{name: "book_meeting", who: "attendee", prose: "title", optional: "room", time: "time"},
}

// A wording is one way to write a call.
type wording struct {
	tool         tool
	customer     string
	value, topic int // what it means: the amount or the hour, and what its prose is about

	key                                string
	phrase, amountForm, emptyForm      int
	capitals, spaces, listed, withSecs bool
}

var (
	topics  = []string{"late parcel", "broken lamp", "double charge"}
	phrases = []string{"About your %s", "Following up on the %s", "This concerns the %s that you reported"}
)

func (w wording) arguments() map[string]any {
	who, prose := w.customer, fmt.Sprintf(phrases[w.phrase%len(phrases)], topics[w.topic])
	if w.capitals {
		who, prose = strings.ToUpper(who[:1])+who[1:], strings.ToLower(prose)
	}
	if w.spaces {
		who, prose = who+" ", strings.Replace(prose, " ", "  ", 1)
	}
	args := map[string]any{w.tool.who: who, w.tool.prose: prose}
	if w.listed {
		args[w.tool.who] = []string{who}
	}
	if form := w.emptyForm % 3; form > 0 {
		args[w.tool.optional] = []any{nil, ""}[form-1]
	}
	if n := 174 + w.value; w.tool.amount != "" {
		forms := []any{fmt.Sprintf("$1,%d.00", n), fmt.Sprintf("1%d.00", n), 1000 + n, fmt.Sprintf("$1%d", n)}
		args[w.tool.amount] = forms[w.amountForm%len(forms)]
	}
	if at := fmt.Sprintf("%d:00", 10+w.value); w.tool.time != "" {
		if w.withSecs {
			at += ":00"
		}
		args[w.tool.time] = at
	}
	if w.key != "" {
		args["idempotency_key"] = w.key
	}
	return args
}

// A change is how a retry differs from the call before it.
type change uint8

const (
	newKey change = 1 << iota // a key where there was none, or else another
	reworded
	otherCase
	otherSpaces
	listOfOne
	nullOrAbsent
	otherNumber // the amount or the time
)

var respellings = []change{otherCase, otherSpaces, listOfOne, nullOrAbsent, otherNumber}

func (w wording) with(c change, freshKey string) wording {
	if c&newKey != 0 {
		w.key = freshKey
	}
	if c&reworded != 0 {
		w.phrase++
	}
	if c&nullOrAbsent != 0 {
		w.emptyForm++
	}
	if c&otherNumber != 0 {
		w.amountForm, w.withSecs = w.amountForm+1, !w.withSecs
	}
	w.capitals = w.capitals != (c&otherCase != 0)
	w.spaces = w.spaces != (c&otherSpaces != 0)
	w.listed = w.listed != (c&listOfOne != 0)
	return w
}

type dice struct{ *rand.Rand }

func (d dice) percent(p int) bool { return d.IntN(100) < p }

func pick[T any](d dice, from ...T) T { return from[d.IntN(len(from))] }

// newEpisode makes the episode with this number, whatever other episodes are played.
func newEpisode(seed uint64, number int) episode {
	d := dice{rand.New(rand.NewPCG(seed, uint64(number)))}
	e := episode{number: number, careful: d.percent(25), keepsRepeatOf: d.percent(50)}
	plain := d.percent(20)
	w := wording{tool: pick(d, tools...), customer: fmt.Sprintf("customer%d@example.com", number), amountForm: d.IntN(4)}
	for i := range 1 + d.IntN(len(topics)) {
		var a action
		switch a.repeat = i > 0 && !plain && d.percent(50); {
		case a.repeat && d.percent(33):
			w = w.with(pick(d, respellings...), "")
		case a.repeat, i == 0:
		case w.tool.amount+w.tool.time != "" && d.percent(50):
			w.value = i
		default:
			w.topic = i
		}
		if w.key = ""; d.percent(15) {
			w.key = fmt.Sprintf("key-%d-%d", number, i)
		}
		a.first = w
		for chance := 60; !plain && len(a.faults) < 2 && d.percent(chance); chance = 20 {
			a.faults, a.changes = append(a.faults, d.fault()), append(a.changes, d.change())
		}
		e.actions = append(e.actions, a)
	}
	return e
}

func (d dice) fault() fault {
	failure := pick(d, failsBefore, failsAfter)
	switch n := d.IntN(100); {
	case n < 40:
		return fault{failure, pick(d, asResult, asResult, asRPCError)}
	case n < 80:
		return fault{pick(d, succeeds, succeeds, failure), pick(d, cancelled, overtaken, crossed)}
	case n < 90:
		return fault{pick(d, succeeds, succeeds, failure), sessionEnds}
	case n < 97:
		return fault{failure, serverDies}
	default:
		return fault{failure, processesDie}
	}
}

func (d dice) change() (c change) {
	if d.percent(37) {
		c |= newKey
	}
	if d.percent(30) {
		c |= reworded
	}
	for chance := 40; d.percent(chance); chance = 25 {
		c |= pick(d, respellings...)
	}
	return c
}
