package idemmcp

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/keyheader"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/tool"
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
	secretScope  bool

	// These are zero unless records are bound to their callers.
	sender      idempotency.Sender
	url         idempotency.Digest // many servers tell their callers apart by the path, or by a key in the query
	credentials idempotency.Digest // as formats 1 and 2 have them

	header  http.Header  // nil on stdio
	memory  *toolMemory  // nil on HTTP
	session string       // empty if there is none
	answer  *tool.Answer // to the request in hand
}

func (who *caller) sessionKey() tool.Session {
	return sha256.Sum256(fmt.Appendf(nil, "%x %q %q", who.credentials, who.scope, who.session))
}

// noteCancellation acts on a client's notice that it does not want an answer.
func (g *Guard) noteCancellation(who *caller, m *mcpwire.Message) {
	g.calls.NoteCancellation(who.sessionKey(), m.Params.Get("requestId").Raw())
}

// wants reports whether a message is one for handle.
func (g *Guard) wants(m *mcpwire.Message) bool {
	return m.Method == mcpwire.MethodCall || m.Method == mcpwire.MethodList && m.IsRequest() && g.amendsLists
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
	call     tool.Call

	response jsontree.Value // the server's, if this attempt ran
	sendErr  error
}

func (c *toolCall) run(ctx context.Context) []byte {
	if call, refusal := c.identify(ctx); refusal != nil {
		c.g.guard.Refuse(ctx, call, refusal)
		return c.render(ctx, c.call.Refusal(refusal))
	}
	if reply := c.turnDown(ctx); reply != nil {
		return reply
	}
	reply, err := c.call.Run(ctx, c.send)
	if err != nil {
		return mcpwire.ErrorReply(c.m.ID.Raw(), mcpwire.CodeInternalError, err.Error())
	}
	return c.render(ctx, reply)
}

// identify describes the call to package tool, which works out its key.
func (c *toolCall) identify(ctx context.Context) (idempotency.Call, *idempotency.Error) {
	args, argsErr := c.takeRepeatOf(ctx)
	key, keyErr := c.explicitKey()
	c.call = tool.Call{
		Settings: c.g.settingsOf(&c.tool), Tool: c.name, Arguments: args, RepeatOf: idIn(c.repeatOf), Key: key, Header: c.who.header,
		Front: front, Scope: c.who.scope, SecretScope: c.who.secretScope, Caller: c.who.url, FormerCaller: c.who.credentials, Sender: c.who.sender,
		HidesLine: hasStructuredContent, Answer: c.who.answer, Hints: c.g.hinted.recall(c.name).hints,
	}
	if c.listed != nil && c.listed.ownRepeat {
		c.call.Repeatable, c.call.TakesRepeatOf = false, false
	}
	if !c.call.TakesRepeatOf {
		c.call.RepeatOf = idempotency.ID{}
	}
	if c.tool.Reconcile != nil {
		c.call.LookUp, c.call.CheckLookUp = c.lookUp, func() error { return c.checkLookUp(ctx) }
	}
	call, refusal := c.g.calls.Identify(&c.call)
	refuse := func(why error, detail string) (idempotency.Call, *idempotency.Error) {
		call.Key = ""
		return call, idempotency.NewError(why, idempotency.ID{}, detail)
	}
	switch {
	case c.who.scopeMissing:
		return refuse(idempotency.ErrScopeMissing, "The server could not tell who the caller is.")
	case errors.Is(argsErr, errNotSent):
		return refuse(idempotency.ErrUpstreamUnreachable, "The server did not list its tools.")
	case argsErr != nil:
		return refuse(idempotency.ErrIntentInvalid, tool.Unclear(argsErr).Detail)
	case keyErr != nil && c.tool.Intent == nil:
		return refuse(idempotency.ErrKeyInvalid, fmt.Sprintf("Its idempotency key is not valid: %v.", keyErr))
	}
	return call, refusal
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
	return res
}

// sendUnlessCancelled lets the client's cancellation reach the tool, where it is meant to.
func (c *toolCall) sendUnlessCancelled(ctx context.Context, req request) (jsontree.Value, error) {
	if !c.tool.PassCancel {
		return c.up.send(ctx, req)
	}
	cancelled := c.who.answer.Cancelled()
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
