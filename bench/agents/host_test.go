package agents

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A host plays episodes one after another, on one store. It is both the model's client and the tool's
// server, in one goroutine, so each fault strikes at a known point of a call and nothing sleeps.
type host struct {
	*session
	t         *testing.T
	idem, dir string
	listed    []listedTool

	// These are of the episode in hand.
	ledger ledger
	trace  []string

	// These are of the action in hand.
	action   int
	faults   []fault
	reached  bool // one of its calls has reached the server
	needless bool // the guard answered one before that
	running  *runningCall
}

// A runningCall is one that the client has cancelled, and the tool has yet to end.
type runningCall struct {
	arguments object
	finish    func()
}

func newHost(t *testing.T, idem string) *host {
	h := &host{t: t, idem: idem, dir: t.TempDir()}
	h.start()
	return h
}

func (h *host) start() {
	h.session = startSession(h.t, h.idem, h.dir)
	h.ask("initialize", object{"protocolVersion": protocolVersion, "capabilities": object{}, "clientInfo": object{"name": "script", "version": "1"}})
	h.notify("notifications/initialized", object{})
	h.listed = h.ask("tools/list", object{}).Result.Tools
}

// stop ends the session as a client should, and waits for its process.
func (h *host) stop() {
	h.client.Close()
	select {
	case <-h.process.Exited():
	case <-time.After(hung):
		h.fail("the session does not end")
	}
	h.server.Close()
}

func (h *host) restart() {
	h.stop()
	h.start()
}

func (h *host) note(format string, args ...any) {
	h.trace = append(h.trace, fmt.Sprintf(format, args...))
}

func (h *host) fail(why string) { h.t.Fatalf("%s:\n%s", why, strings.Join(h.trace, "\n")) }

// next serves reads until the client has its response, or a write reaches the server.
func (h *host) next(id string) (m message, isWrite, ended bool) {
	limit := time.After(hung)
	for {
		select {
		case m, open := <-h.toClient:
			if !open || string(m.ID) == id {
				return m, false, !open
			}
		case m, open := <-h.toServer:
			switch {
			case !open:
				h.toServer = nil
			case m.Method == "tools/call" && m.Params.Name != readTool:
				return m, true, false
			case m.ID != nil:
				h.respond(m, object{"result": h.ledger.read(m)})
			}
		case <-limit:
			h.fail("no answer came")
		}
	}
}

// await returns the response to a request for which no write is to reach the server any more.
func (h *host) await(id string) message {
	m, isWrite, ended := h.next(id)
	if isWrite || ended {
		h.fail("the guard sent a write of its own, or ended")
	}
	return m
}

func (h *host) ask(method string, params object) message { return h.await(h.request(method, params)) }

// cancel returns once the guard has read the cancellation, as it reads in order.
func (h *host) cancel(id string) {
	h.notify("notifications/cancelled", object{"requestId": json.RawMessage(id)})
	h.ask("ping", object{})
}

func (h *host) takes(tool, argument string) bool {
	return slices.ContainsFunc(h.listed, func(t listedTool) bool { return t.Name == tool && t.InputSchema.Properties[argument] != nil })
}

func (h *host) call(tool string, arguments object) (got answer) {
	text, _ := json.Marshal(arguments)
	h.note("  %s %s", tool, text)
	id := h.request("tools/call", object{"name": tool, "arguments": arguments})
	if tool == readTool {
		got = answerIn(h.await(id))
	} else {
		got = h.write(id, arguments)
	}
	h.note("    %+v", got)
	return got
}

func (h *host) write(id string, arguments object) answer {
	arguments = maps.Clone(arguments)
	delete(arguments, "repeat_of")
	if h.running != nil && reflect.DeepEqual(arguments, h.running.arguments) {
		h.finishRunning() // the guard would only wait for it
	}
	m, isWrite, ended := h.next(id)
	if h.finishRunning(); ended {
		h.fail("the guard ended")
	}
	if !isWrite {
		h.needless = h.needless || !h.reached
		return answerIn(m)
	}
	require.NotContains(h.t, m.Params.Arguments, "repeat_of", "the guard's argument reached the tool")

	f := fault{succeeds, asResult}
	if h.reached = true; len(h.faults) > 0 {
		f, h.faults = h.faults[0], h.faults[1:]
	}
	h.note("    (the tool %s; %s)", f.ending, f.delivery)
	finish := func() { h.respond(m, h.ledger.write(m, h.action, f)) }
	switch f.delivery {
	case asResult, asRPCError:
		finish()
		return answerIn(h.await(id))
	case cancelled:
		h.cancel(id)
		finish()
	case overtaken:
		h.cancel(id)
		h.running = &runningCall{arguments, finish}
	case crossed:
		finish()
		h.await(id)
		h.cancel(id)
	case sessionEnds:
		h.client.Close()
		finish()
		h.restart()
	case serverDies:
		h.ledger.write(m, h.action, f)
		h.server.Close()
		last, _, ended := h.next(id)
		if h.restart(); !ended {
			return answerIn(last)
		}
	case processesDie:
		h.ledger.write(m, h.action, f)
		h.process.Kill()
		h.restart()
	}
	return answer{lost: true}
}

func (h *host) finishRunning() {
	if h.running != nil {
		h.running.finish()
		h.running = nil
	}
}

func answerIn(m message) answer {
	if m.Error != nil {
		return answer{text: m.Error.Message, isError: true}
	}
	var texts []string
	for _, item := range m.Result.Content {
		texts = append(texts, item.Text)
	}
	return answer{text: strings.Join(texts, " "), isError: m.Result.IsError}
}

// play returns an episode's counts, and what was said in it.
func (h *host) play(e episode) (c counts, trace string) {
	h.ledger, h.trace = ledger{byKey: map[string]int{}}, nil
	m := model{view: h, episode: e}
	for i, a := range e.actions {
		h.note("action %d of episode %d", i+1, e.number)
		h.action, h.faults, h.reached, h.needless = i, a.faults, false, false
		concluded := m.do(a)
		h.finishRunning()

		effects := 0
		for _, action := range h.ledger.effects {
			if action == i {
				effects++
			}
		}
		h.note("  effects: %d, and the model %s", effects, concluded)
		switch {
		case effects > 0:
			c.duplicates += effects - 1
		case concluded == believesDone:
			c.falseSuccesses++
		case concluded == handsOver && (e.has(serverDies) || e.has(processesDie)): // nothing else excuses it
			c.handedOver++
		default:
			c.blocked++
		}
		if h.needless {
			c.needless++
		}
	}
	if e.isPlain() {
		c.needlessInPlain = c.needless
	}
	return c, strings.Join(h.trace, "\n")
}
