package idemmcp

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/keyheader"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/settings"
)

const (
	front     = "mcp"
	keyMember = "idempotencyKey"
)

// An upstream is a front's way to the server.
type upstream interface {
	// send delivers a request, once, and returns its response. Any error but the
	// three below and mcpwire.ErrTooLarge means that the server may have acted on it.
	send(context.Context, request) (jsontree.Value, error)

	// awaitEarlier returns when the client's earlier calls cannot be overtaken.
	awaitEarlier(context.Context)

	// notify sends a notification, and does not wait for it to arrive.
	notify(ctx context.Context, body []byte)
}

var (
	errNotSent  = errors.New("the server could not be reached")
	errRejected = errors.New("the server rejected the request before it reached a tool")
	errDenied   = errors.New("the server does not let the caller in")
)

var errNotItsTurn = errors.New("the key is free, but not for this call")

// A request is a message to the server under a private id.
type request struct {
	id           string
	body         []byte
	method, tool string      // set if the request is our own, and not the client's
	params       http.Header // its Mcp-Param headers
}

// A caller is who sent a message.
type caller struct {
	scope        string
	scopeMissing bool

	// These are zero unless records are bound to their callers.
	sender      idempotency.Sender
	url         idempotency.Digest // many servers tell their callers apart by the path, or by a key in the query
	credentials idempotency.Digest // as formats 1 and 2 have them

	header  http.Header // nil on stdio
	memory  *toolMemory // nil on HTTP
	session string      // empty if there is none
	answer  *openAnswer // to the request in hand
}

// wants reports whether a message is one for handle.
func (g *Guard) wants(m *mcpwire.Message) bool {
	return m.Method == mcpwire.MethodCall || m.Method == mcpwire.MethodList && m.IsRequest() && !g.cfg.NoRepeat
}

// handle returns the reply to a client's request, or nil if the front is to pass
// the request on as it is.
func (g *Guard) handle(ctx context.Context, up upstream, who caller, m *mcpwire.Message) []byte {
	if m.Method == mcpwire.MethodList {
		return g.listTools(ctx, up, who, m)
	}
	name := m.Params.Get("name").Text()
	c := &toolCall{g: g, up: up, who: who, m: m, name: name, tool: g.tool(name), args: m.Params.Get("arguments")}
	guarded := g.guards(name, func() bool { return c.definition(ctx).readOnly })
	if c.listed != nil && c.listed.denied {
		return mcpwire.ErrorReply(m.ID.Raw(), mcpwire.CodeInvalidRequest, "The server does not let this caller in.")
	}
	if c.tool.checksArguments() {
		c.definition(ctx) // while earlier calls are on their way
	}
	if up.awaitEarlier(ctx); !guarded {
		return nil
	}
	return c.run(ctx)
}

func (g *Guard) guards(name string, markedReadOnly func() bool) bool {
	if mode := g.tool(name).Mode; mode != ModeAuto {
		return mode == ModeGuarded
	}
	return g.cfg.DistrustHints || !markedReadOnly()
}

// A toolCall is one guarded tools/call.
type toolCall struct {
	g    *Guard
	up   upstream
	who  caller
	m    *mcpwire.Message
	name string
	tool Tool
	args jsontree.Value

	repeatOf jsontree.Value // the argument, if it is ours
	listed   *definition
	explicit bool // the client gave the key, and repeats by giving another
	lookedUp bool // a retry of it would ask the look-up
	shadowed bool // the call is only watched, so the store must not be asked
	onlyWait bool // the call is under a key at which it must not run

	repeats        Repeats // empty under an intent or a key, where an equal call is a retry
	answeredBefore bool    // when the call came, the saved result had been sent

	response jsontree.Value // the server's, if this attempt ran
	sendErr  error
}

func (c *toolCall) run(ctx context.Context) []byte {
	call, refusal := c.identify(ctx)
	if refusal != nil {
		c.g.guard.Refuse(ctx, call, refusal)
		return c.refusalReply(refusal)
	}
	if reply := c.turnDown(ctx); reply != nil {
		return reply
	}
	out, err := c.g.guard.Run(ctx, call, c.send)
	if err != nil {
		if refusal, ok := errors.AsType[*idempotency.Error](err); ok {
			if refusal.Is(idempotency.ErrInProgress) && c.repeats == RepeatsRun {
				c.g.answers.promised.swap(refusal.ID, func(bool) bool { return true })
			}
			return c.refusalReply(c.withFailure(ctx, refusal))
		}
		return mcpwire.ErrorReply(c.m.ID.Raw(), mcpwire.CodeInternalError, err.Error())
	}
	if c.repeats != "" && !out.DoneAt.IsZero() && c.sendErr == nil {
		c.who.answer.ran = out.Verdict == idempotency.VerdictRan
		c.who.answer.result, c.who.answer.notesDelivery = resultAt(out.ID, out.DoneAt), c.repeats.notesDelivery()
	}
	if out.Verdict == idempotency.VerdictReplayed || out.Verdict == idempotency.VerdictReconciled {
		return c.replayReply(ctx, out)
	}
	return c.firstReply(out)
}

// identify works out the call's key. How it does so is a stored format.
func (c *toolCall) identify(ctx context.Context) (idempotency.Call, *idempotency.Error) {
	call := idempotency.Call{
		Front: front, Scope: c.who.scope, Caller: c.who.url, Sender: c.who.sender,
		Former:   &idempotency.FormerCall{Caller: c.who.credentials},
		Endpoint: sha256.Sum256([]byte(c.name)), Operation: c.name,
		TTL: c.tool.TTL, Wait: c.tool.Wait, Timeout: c.tool.Timeout, Settle: c.tool.Settle, KeyDerived: c.tool.Intent != nil,
	}
	refuse := func(why error, detail string) (idempotency.Call, *idempotency.Error) {
		return call, idempotency.NewError(why, idempotency.ID{}, detail)
	}
	if c.who.scopeMissing {
		return refuse(idempotency.ErrScopeMissing, "The server could not tell who the caller is.")
	}
	args, err := c.takeRepeatOf(ctx)
	if errors.Is(err, errNotSent) {
		return refuse(idempotency.ErrUpstreamUnreachable, "The server did not list its tools.")
	} else if err != nil {
		return refuse(idempotency.ErrIntentInvalid, sentence(err))
	}
	call.Work = idempotency.Work{API: c.g.cfg.Name, Arguments: string(args)}
	id, err := c.tool.spec(c.name).JSON(args, c.who.header)
	if call.Fields, call.Params = id.Fields, id.Params; err != nil {
		return refuse(idempotency.ErrIntentInvalid, sentence(err))
	}

	key := "i:" + id.Key
	if c.tool.Intent == nil {
		switch explicit, err := c.explicitKey(); {
		case err != nil:
			return refuse(idempotency.ErrKeyInvalid, fmt.Sprintf("Its idempotency key is not valid: %v.", err))
		case explicit != "":
			key, c.explicit, call.Work.Key = "k:"+explicit, true, explicit
		default:
			key, c.repeats = "w:"+id.Key, c.g.repeatsOf(&c.tool)
			call.TTL, call.UnknownTTL = cmp.Or(call.TTL, c.g.cfg.Window), unknownWindow
		}
	}
	key = c.g.storedKey(key)

	turn := 0
	if !c.shadowed && (c.repeatable() || c.repeats.notesDelivery()) {
		var refusal *idempotency.Error
		if turn, refusal = c.pickTurn(ctx, key); refusal != nil {
			return call, refusal
		}
	}
	call.Key = turnKey(key, turn)
	// A look-up cannot tell a deliberate repeat from the action that it repeats.
	if c.tool.Reconcile != nil && turn == 0 {
		c.lookedUp = true
		call.Reconcile, call.ReadBeforeWrite = c.lookUp, c.tool.ReadBeforeWrite && !c.asksForRepeat()
	}
	return call, nil
}

// storedKey sets a key apart from other servers', and from any header's, which is printable.
func (g *Guard) storedKey(key string) string {
	return "mcp\x00" + strconv.Itoa(len(g.cfg.Name)) + ":" + g.cfg.Name + ":" + key
}

func (c *toolCall) explicitKey() (string, error) {
	for _, v := range [...]jsontree.Value{c.m.Params.Get(keyMember), c.m.Params.Get("_meta").Get(keyMember)} {
		switch v.Kind() {
		case jsontree.Missing, jsontree.Null:
		case jsontree.String:
			return v.Text(), keyheader.Valid(v.Text())
		default:
			return "", errors.New("it is not a string")
		}
	}
	if values := c.who.header[settings.KeyHeader]; len(values) > 0 {
		return keyheader.Parse(values)
	}
	return "", nil
}

// send passes the call to the server, and says what came of it.
func (c *toolCall) send(ctx context.Context) idempotency.Result {
	if c.onlyWait {
		c.sendErr = errNotItsTurn
		return idempotency.Result{Status: http.StatusServiceUnavailable, Effect: idempotency.EffectNone}
	}
	req := request{id: mcpwire.NewPrivateID(c.m.ID)}
	req.body = mcpwire.Edit(c.m.Root, func(e *jsontree.Edits) {
		e.Replace(c.m.ID, []byte(req.id))
		e.Remove(c.repeatOf)
	})
	c.response, c.sendErr = c.sendUnlessCancelled(ctx, req)

	var res idempotency.Result
	switch {
	case c.sendErr == nil:
		res = c.judge(ctx, c.response)
	case errors.Is(c.sendErr, mcpwire.ErrTooLarge):
		res = idempotency.Result{Status: http.StatusOK, NotKept: true}
	case errors.Is(c.sendErr, errNotSent):
		res = idempotency.Result{Status: http.StatusBadGateway, Effect: idempotency.EffectNone}
	case errors.Is(c.sendErr, errRejected):
		res = idempotency.Result{Status: http.StatusBadRequest, Effect: idempotency.EffectNone}
	default:
		res = idempotency.Result{Status: http.StatusBadGateway, Effect: idempotency.EffectUnknown}
	}
	if res.Effect != idempotency.EffectNone {
		c.g.answers.noteWrite(&c.who)
	}
	return res
}

// sendUnlessCancelled lets the client's cancellation reach the tool, where it is meant to.
func (c *toolCall) sendUnlessCancelled(ctx context.Context, req request) (jsontree.Value, error) {
	if !c.tool.PassCancel {
		return c.up.send(ctx, req)
	}
	cancelled := c.who.answer.cancelled
	if cancelled.Err() != nil {
		return jsontree.Value{}, errNotSent
	}
	sending, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(cancelled, stop)()
	response, err := c.up.send(sending, req)
	if cancelled.Err() != nil && err != nil && !errors.Is(err, errNotSent) {
		c.up.notify(context.WithoutCancel(ctx), fmt.Appendf(nil, `{"jsonrpc":"2.0","method":"%s","params":{"requestId":%s}}`, mcpwire.MethodCancelled, req.id))
	}
	return response, err
}

func sentence(err error) string { return fmt.Sprintf("It is not clear which action this is: %v.", err) }
