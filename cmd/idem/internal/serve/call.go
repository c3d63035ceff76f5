package serve

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/tool"
)

// A call is one call of a function, from its line to its answer.
type call struct {
	request
	s      *server
	answer *tool.Answer
	tool   tool.Call

	ctx  context.Context // ends when nobody waits for the call
	stop context.CancelFunc

	// shortLived says that an equal call is another action sooner than a vendor forgets a key.
	shortLived bool

	mu      sync.Mutex
	waiting chan result // nil unless the client owes one
}

// A task's or a thread's id is in the scope, so each scope counts as a conversation.
func sessionOf(r *request) tool.Session { return sha256.Sum256([]byte(r.scope())) }

func newCall(ctx context.Context, s *server, r request) *call {
	c := &call{request: r, s: s, answer: s.tools.Begin(sessionOf(&r), strconv.FormatInt(r.ID, 10), nil)}
	if r.At != 0 {
		c.answer.MadeAt(time.UnixMilli(r.At))
	}
	c.ctx, c.stop = context.WithCancel(ctx)
	return c
}

func (c *call) end() {
	c.stop()
	c.answer.End()
}

// decide returns the call's last message.
func (c *call) decide() message {
	set, err := c.Function.settings()
	if err != nil {
		return badMessage(c.ID, err)
	}
	c.tool = tool.Call{Settings: set, Tool: c.Function.Name, Front: Front, Scope: c.scope(), Answer: c.answer, AlwaysGrouped: true}
	if c.Function.Lookup {
		c.tool.LookUp = c.lookUp
	}
	if call, why := c.identify(); why != nil {
		call.Key = ""
		c.s.guard.Refuse(c.ctx, call, why)
		if why.Is(idempotency.ErrScopeMissing) { // the program's mistake, which no model can mend
			return refusal(c.ID, why)
		}
		return c.render(c.tool.Refusal(why))
	}
	var reply tool.Reply
	if c.Result != nil {
		reply, err = c.tool.Conclude(context.WithoutCancel(c.ctx), c.Record, c.Attempt, c.Result.forGuard())
	} else {
		reply, err = c.tool.Run(c.ctx, c.run)
	}
	if err != nil {
		return badMessage(c.ID, err)
	}
	return c.render(reply)
}

func (c *call) identify() (idempotency.Call, *idempotency.Error) {
	args, err := jsontree.ParseInPlace(c.Args)
	if err == nil && args.Kind() != jsontree.Object {
		err = errors.New("args is not an object")
	}
	c.tool.Arguments = c.Args
	if v := args.Get(tool.RepeatArgument); v.Kind() != jsontree.Missing {
		c.tool.RepeatOf, _ = idempotency.ParseID(strings.TrimSpace(v.Text())) // models fill in optional arguments with anything
		c.tool.Arguments = mcpwire.Edit(args, func(e *jsontree.Edits) { e.Remove(v) })
	}
	call, why := c.s.tools.Identify(&c.tool)
	c.shortLived = call.TTL != 0 && call.TTL < settings.TTL
	switch {
	case call.Scope == "":
		why = idempotency.NewError(idempotency.ErrScopeMissing, idempotency.ID{}, "The scope is empty, so nothing ran.")
	case strings.ContainsRune(call.Scope, utf8.RuneError): // two broken texts would be one scope
		why = idempotency.NewError(idempotency.ErrScopeMissing, idempotency.ID{}, "The scope is not valid Unicode, so nothing ran.")
	case err != nil:
		why = tool.Unclear(err)
	}
	return call, why
}

// ask sends a run or a lookup, and returns where its result will come. That is nil if the caller has left.
func (c *call) ask(ctx context.Context, m message) <-chan result {
	m.ID = c.ID
	m.Record, _ = idempotency.IDFromContext(ctx)
	m.Attempt, _ = idempotency.AttemptFromContext(ctx)
	var step string
	if c.shortLived {
		step = m.Attempt // or the vendor would take the next such action for a retry
	}
	m.Key, _ = idempotency.DownstreamKey(ctx, step)

	waiting := make(chan result, 1)
	c.mu.Lock()
	left := c.ctx.Err() != nil
	if !left {
		c.waiting = waiting
	}
	c.mu.Unlock()
	if left {
		return nil
	}
	c.s.send(m) // if this fails, the client's input ends too
	return waiting
}

// take reports whether the call was waiting for a result.
func (c *call) take(r result) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.waiting == nil {
		return false
	}
	c.waiting <- r
	c.waiting = nil
	return true
}

// leave says that the client will send no more for this call, and what a function that it was told to run has done.
func (c *call) leave(r result) {
	c.stop()
	c.take(r)
}

// run has the client run the function. Nothing here can stop that, so the key is held for as
// long as it lasts: to let go at the timeout would let a look-up start a second run beside it.
func (c *call) run(ctx context.Context) idempotency.Result {
	r := result{Outcome: notDone}
	if waiting := c.ask(ctx, message{Type: "run"}); waiting != nil {
		select {
		case r = <-waiting:
		case <-ctx.Done():
			id, _ := idempotency.IDFromContext(ctx)
			c.s.log.LogAttrs(ctx, slog.LevelWarn, "a function has run past its timeout, and its retries wait for it",
				slog.String("id", id.String()), slog.String("function", c.Function.Name))
			r = <-waiting
		}
	}
	res := r.forGuard()
	idempotency.Declare(ctx, res.Effect) // which counts after the timeout too
	return res
}

// lookUp has the client look for the lost attempt's effect, by that attempt's arguments. By this
// call's, which may be reworded or corrected, a careless look-up would miss it.
func (c *call) lookUp(ctx context.Context) (idempotency.Result, error) {
	id, _ := idempotency.IDFromContext(ctx)
	lost, err := c.s.guard.Lookup(ctx, id)
	if err != nil {
		return idempotency.Result{}, err
	}
	first, err := differences([]byte(lost.Work.Arguments), c.tool.Arguments)
	if err != nil && idempotency.IsCorrection(ctx) { // the record has only the start of them
		return idempotency.Result{}, idempotency.ErrRequestMismatch
	}

	var r result
	select {
	case r = <-c.ask(ctx, message{Type: "lookup", First: first}):
	case <-ctx.Done():
	}
	value, _ := jsontree.ParseInPlace(r.Value)
	switch res := r.forGuard(); {
	case ctx.Err() != nil: // so the client has not said it, if r is not_done
		return idempotency.Result{}, ctx.Err()
	case r.Outcome == notDone:
		return idempotency.Result{}, idempotency.ErrDidNotHappen
	case r.Outcome == failed:
		return idempotency.Result{}, fmt.Errorf("the look-up failed: %.1000s", r.Message)
	case res.NotKept:
		return idempotency.Result{}, fmt.Errorf("the look-up's result cannot be kept. %.1000s", r.Message)
	case isEmpty(value):
		return idempotency.Result{}, errors.New("the look-up returned an empty value, which could mean either: return the result, or throw NotDone")
	default:
		return res, nil
	}
}

// isEmpty reports whether a value may be what a search gives when it finds nothing: it has only
// nulls, zeros and the like, or is a page with no data.
func isEmpty(v jsontree.Value) bool {
	switch v.Raw() {
	case "", "null", "false", "0", `""`:
		return true
	}
	if data := v.Get("data"); data.Kind() == jsontree.Array && data.Empty() {
		return true
	}
	for _, member := range v.Members() {
		if !isEmpty(member) {
			return false
		}
	}
	return v.Kind() == jsontree.Object || v.Kind() == jsontree.Array && v.Empty()
}

// differences returns the members in which the object first is not as now, with null for one that it lacks.
func differences(first, now []byte) (map[string]json.RawMessage, error) {
	var was, is map[string]json.RawMessage
	if err := errors.Join(json.Unmarshal(first, &was), json.Unmarshal(now, &is)); err != nil || was == nil {
		return nil, errors.Join(errors.New("the first call's arguments are not known"), err)
	}
	for name, value := range is {
		switch old, had := was[name]; {
		case !had:
			was[name] = json.RawMessage("null")
		case bytes.Equal(old, value):
			delete(was, name)
		}
	}
	return was, nil
}

func (c *call) render(r tool.Reply) message {
	m := message{ID: c.ID, Type: "answer", Record: r.ID, Verdict: r.Verdict}
	body := r.Result.Body
	switch {
	case r.Kind == tool.Own: // the client has the value
	case c.Function.Tool:
		m.Text = r.Line
		if strings.Contains(r.Line, `"`+tool.RepeatArgument+`"`) {
			m.Text += " If this tool has no such argument, tell the user instead."
		}
		if len(body) > 0 {
			m.Text += "\nThe result: " + string(body)
		}
	case r.Refusal != nil:
		return refusal(c.ID, r.Refusal)
	case r.Result.Status >= 400: // only an operator saves a failure
		return message{ID: c.ID, Type: "error", Record: r.ID, Code: "failed", Message: "An operator has settled this call as failed: " + string(body)}
	case len(body) > 0 && !json.Valid(body):
		return refusal(c.ID, idempotency.NewError(idempotency.ErrRecordUnreadable, r.ID, "The call ran, but the result that an operator gave is not JSON. Do not repeat it."))
	default:
		m.Value = body
		if r.Kind == tool.Question { // as Do does, a program gets the result whatever its ignored arguments say
			m.Verdict = idempotency.VerdictReplayed
		}
	}
	return m
}
