package idemmcp

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
)

// maxOpenCalls bounds the requests that one relay is working on.
const maxOpenCalls = 1024

// garbledGrace is how long a readable response may take to follow one that is not.
const garbledGrace = time.Second

var errServerEnded = errors.New("idemmcp: the server ended its output")

// Relay passes newline-delimited messages between a client and a stdio server,
// and guards the tool calls among them. Closing server must close only its input.
//
// When the client's input or ctx ends, Relay lets guarded calls finish, closes
// server, and returns nil once the server's output has ended. If that ends first,
// running calls are answered as unknown and Relay returns an error. A read from
// client may still be pending then; what it reads is dropped.
func (g *Guard) Relay(ctx context.Context, client io.ReadWriter, server io.ReadWriteCloser) error {
	if g.cfg.Shadow {
		return g.relayInShadow(ctx, client, server)
	}
	r := &relay{
		g: g, ctx: context.WithoutCancel(ctx), client: client, session: rand.Text(),
		outbox: make(chan queuedMessage), serverEnded: make(chan struct{}),
		pending: map[string]chan<- delivery{}, open: map[string]*openCall{}, asked: map[string][]byte{},
		passed: map[string]bool{},
	}
	if g.anyShadow {
		r.shadowReader = &shadowReader{g: g, ctx: r.ctx, who: r.caller()}
		defer r.shadowReader.end(nil)
	}
	var clientErr, serverErr error
	clientEnded := make(chan struct{})
	go r.writeToServer(server)
	go func() {
		defer close(clientEnded)
		clientErr = mcpwire.EachLine(client, g.cfg.MaxMessageBytes, r.fromClient)
		r.clientHasGone()
	}()
	go func() {
		defer close(r.serverEnded)
		serverErr = mcpwire.EachLine(server, g.cfg.MaxMessageBytes, r.fromServer)
	}()

	var err error
	select {
	case <-ctx.Done():
	case <-clientEnded:
		err = clientErr
	case <-r.serverEnded:
		err = errServerEnded
	}
	var last *place
	r.change(func() { r.draining, last = true, r.last })
	last.await(r.ctx)
	r.calls.Wait()
	_ = server.Close() // it fails if the server has gone, which its output tells
	<-r.serverEnded
	r.lists.Wait()

	r.clientMu.Lock()
	defer r.clientMu.Unlock()
	r.client = io.Discard
	return errors.Join(err, serverErr)
}

type relay struct {
	g            *Guard
	ctx          context.Context
	outbox       chan queuedMessage
	serverEnded  chan struct{}
	calls, lists sync.WaitGroup // only calls are worth holding the server for
	memory       toolMemory
	session      string
	shadowReader *shadowReader // nil unless a tool is in shadow mode

	clientMu sync.Mutex
	client   io.Writer

	mu         sync.Mutex
	pending    map[string]chan<- delivery // by private id, made plain
	passed     map[string]bool            // the ids of the client's requests that the server has as they are
	open       map[string]*openCall       // by the client's id
	openCount  int
	last       *place
	asked      map[string][]byte // the server's open requests, with their answers should the client go
	draining   bool
	clientGone bool
}

// A queuedMessage is a line for the server. written is told whether any of it went out.
type queuedMessage struct {
	line    []byte
	written chan<- bool
}

type delivery struct {
	response jsontree.Value
	err      error
}

type openCall struct{ cancel context.CancelFunc }

func (r *relay) change(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *relay) toClient(data []byte) { r.reach(data) } // calls go on without a client

// reach writes to the client, and reports whether it was there to read.
func (r *relay) reach(data []byte) bool {
	r.clientMu.Lock()
	defer r.clientMu.Unlock()
	var gone bool
	r.change(func() { gone = r.clientGone })
	_, err := r.client.Write(append(mcpwire.OneLine(data), '\n'))
	return err == nil && !gone
}

func (r *relay) caller() caller {
	return caller{scope: idempotency.SingleCaller(nil), session: r.session, memory: &r.memory}
}

// writeToServer has a goroutine of its own, so that a server that does not read
// cannot hold a sender past its context.
func (r *relay) writeToServer(server io.Writer) {
	for {
		select {
		case l := <-r.outbox:
			n, _ := server.Write(l.line)
			l.written <- n > 0
		case <-r.serverEnded:
			return
		}
	}
}

// toServer returns errNotSent only if no byte of data went out.
func (r *relay) toServer(ctx context.Context, data []byte) error {
	written := make(chan bool, 1)
	select {
	case <-r.serverEnded:
		return errNotSent
	default:
	}
	select {
	case r.outbox <- queuedMessage{append(mcpwire.OneLine(data), '\n'), written}:
	case <-r.serverEnded:
		return errNotSent
	case <-ctx.Done():
		return errNotSent
	}
	select {
	case ok := <-written:
		if !ok {
			return errNotSent
		}
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (r *relay) fromClient(line *mcpwire.Buffer) {
	if line.Over {
		r.refuseTooLarge(line, r.toClient, func(reply []byte) { _ = r.toServer(r.ctx, reply) })
		return
	}
	m, refusal := screen(line.Data)
	if refusal == nil && r.shadowReader != nil {
		r.shadowReader.note(&m, false)
	}
	switch {
	case refusal != nil:
		r.toClient(refusal)
	case r.g.wants(&m) && (r.shadowReader == nil || !r.g.isShadowed(&m)):
		r.start(&m)
	default:
		r.change(func() {
			if m.Method == "" {
				delete(r.asked, m.ID.Raw())
			} else if c := r.open[m.Params.Get("requestId").Raw()]; c != nil && m.Method == mcpwire.MethodCancelled {
				c.cancel()
			}
		})
		if m.Method == mcpwire.MethodCancelled {
			r.g.noteCancellation(new(r.caller()), &m) // before the retry is read
		}
		_ = r.pass(r.ctx, &m)
	}
}

// pass sends a client's message on as it is.
func (r *relay) pass(ctx context.Context, m *mcpwire.Message) error {
	if m.IsRequest() {
		r.change(func() {
			if len(r.passed) >= maxOpenCalls {
				clear(r.passed) // most were cancelled, and will never be answered
			}
			r.passed[strings.Clone(m.ID.Raw())] = true
		})
	}
	return r.toServer(ctx, []byte(m.Root.Raw()))
}

// answered reports whether a request that was passed on was still open, and closes it.
func (r *relay) answered(id string) (wasOpen bool) {
	r.change(func() {
		wasOpen = r.passed[id]
		delete(r.passed, id)
	})
	return wasOpen
}

// refuseTooLarge sends an error to whoever is waiting: back for a request, onward
// for a response.
func (r *relay) refuseTooLarge(line *mcpwire.Buffer, back, onward func([]byte)) {
	reply := tooLargeReply(line.ID(), r.g.cfg.MaxMessageBytes)
	if line.LooksLikeRequest() || line.ID() == "" {
		back(reply)
	} else {
		onward(reply)
	}
}

// start handles a request on a goroutine of its own. Its context ends if the client
// cancels it, which stops a wait but not a call that has begun.
func (r *relay) start(m *mcpwire.Message) {
	ctx, cancel := context.WithCancel(r.ctx)
	id, call := m.ID.Raw(), &openCall{cancel}
	admitted, group := false, &r.calls
	if m.Method == mcpwire.MethodList {
		group = &r.lists
	}
	up := &queued{relay: r}
	r.change(func() {
		if admitted = !r.draining && r.openCount < maxOpenCalls; admitted {
			r.open[id] = call
			r.openCount++
			group.Add(1)
			up.earlier, up.place = r.last, placeAfter(r.last)
			r.last = up.place
		}
	})
	if !admitted {
		cancel()
		r.toClient(mcpwire.ErrorReply(id, mcpwire.CodeInternalError, fmt.Sprintf(
			"The request was not passed on: the server is shutting down, or %d are under way. Send it again.", maxOpenCalls)))
		return
	}

	who := r.caller()
	who.answer = r.g.calls.Begin(who.sessionKey(), id, nil)
	go func() {
		defer group.Done()
		defer who.answer.End()
		defer up.place.leave()
		defer r.change(func() {
			cancel()
			if r.openCount--; r.open[id] == call {
				delete(r.open, id)
			}
		})
		switch reply := r.g.handle(ctx, up, who, m); {
		case ctx.Err() != nil:
		case reply != nil:
			who.answer.Deliver(ctx, func() bool { return r.reach(reply) })
		case errors.Is(r.pass(ctx, m), errNotSent) && ctx.Err() == nil:
			r.toClient(mcpwire.ErrorReply(id, mcpwire.CodeInternalError, "The server has ended."))
		}
	}()
}

// queued is the relay as one request of the client sees it.
type queued struct {
	*relay
	earlier, place *place
}

func (r *queued) awaitEarlier(ctx context.Context) { r.earlier.await(ctx) }

func (r *queued) notify(_ context.Context, body []byte) {
	go r.toServer(r.ctx, body) //nolint:errcheck // the server may have ended
}

func (r *queued) send(ctx context.Context, req request) (jsontree.Value, error) {
	delivered := make(chan delivery, 1)
	r.change(func() { r.pending[mcpwire.PlainID(req.id)] = delivered })
	defer r.change(func() { delete(r.pending, mcpwire.PlainID(req.id)) })
	err := r.toServer(ctx, req.body)
	if req.method == "" {
		r.place.leave()
	}
	if err == nil {
		select {
		case d := <-delivered:
			return d.response, d.err
		case <-r.serverEnded:
			err = errServerEnded
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	select {
	case d := <-delivered: // the server's last words
		return d.response, d.err
	default:
		return jsontree.Value{}, err
	}
}

func (r *relay) fromServer(line *mcpwire.Buffer) {
	out := mcpwire.ReadOutput(line)
	v := out.Message
	// A reply must not wait for the server here, as the server may be waiting for us to read.
	back := func(reply []byte) { go r.toServer(r.ctx, reply) } //nolint:errcheck // the server may have ended

	switch {
	case v.Kind() == jsontree.Object && !mcpwire.HasOutcome(v) && v.Get("jsonrpc").Kind() == jsontree.Missing:
		r.g.logUnreadable(r.ctx, line)
	case out.ID != "" && r.deliver(out.ID, delivery{v, out.Err}):
	case errors.Is(out.Err, mcpwire.ErrTooLarge) && line.ID() != "" && line.IsWhole():
		r.answered(out.ID)
		r.refuseTooLarge(line, back, r.toClient)
	case out.Err != nil || out.Amid || v.Kind() != jsontree.Array && v.Get("jsonrpc").Kind() == jsontree.Missing:
		r.g.logUnreadable(r.ctx, line)
		r.failUnlessAnswered(out.ID)
	default:
		r.answered(out.ID)
		if v.Get("method").Text() == "notifications/tools/list_changed" {
			r.memory.forget()
		}
		if reply := clientGoneReply(v); reply != nil && !r.noteRequest(v.Get("id").Raw(), reply) {
			back(reply)
		} else if reached := r.reach([]byte(v.Raw())); r.shadowReader != nil {
			r.shadowReader.fromServer(out, reached)
		}
	}
}

// failUnlessAnswered deals with output that may be the response to a request that was
// passed on. A client's ids are not rare as ours are, so it may also be a log of
// some other exchange, with the response still to come.
func (r *relay) failUnlessAnswered(id string) {
	var open bool
	if r.change(func() { open = r.passed[id] }); !open {
		return
	}
	id = strings.Clone(id)
	time.AfterFunc(garbledGrace, func() {
		if r.answered(id) {
			r.toClient(mcpwire.ErrorReply(id, mcpwire.CodeInternalError, "The server's response cannot be read: it is not JSON-RPC, or is mixed with other output."))
		}
	})
}

// noteRequest reports whether there is still a client to ask.
func (r *relay) noteRequest(id string, ifGone []byte) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.asked) < maxOpenCalls {
		r.asked[strings.Clone(id)] = ifGone
	}
	return !r.clientGone
}

// clientHasGone fails the server's open requests, so that no tool waits for an
// answer until its outcome is unknown.
func (r *relay) clientHasGone() {
	var replies [][]byte
	r.change(func() { r.clientGone, replies = true, slices.Collect(maps.Values(r.asked)) })
	go func() {
		for _, reply := range replies {
			_ = r.toServer(r.ctx, reply)
		}
	}()
}

// deliver reports whether id is one of ours, though its sender may have left.
func (r *relay) deliver(id string, d delivery) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	waiting := r.pending[mcpwire.PlainID(id)]
	if waiting != nil {
		delete(r.pending, mcpwire.PlainID(id))
		waiting <- d
	}
	return waiting != nil || mcpwire.MayBePrivate(id) && !r.passed[id]
}
