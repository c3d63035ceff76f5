package idemmcp

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/httpio/tee"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
)

// maxShadowedCalls bounds the calls in shadow mode whose answers are awaited.
const maxShadowedCalls = 4096

// shadows has the calls that were let pass, until their answers do.
type shadows struct {
	tools toolMemory // from the lists that clients have asked for: the guard asks for none

	mu   sync.Mutex
	open map[shadowKey]*shadowedCall
}

type shadowKey struct{ session, id string }

type shadowedCall struct {
	ctx   context.Context
	by    *shadowReader
	tool  string
	write idempotency.ShadowedCall
}

// A shadowReader reads copies of what passes on one connection, or in one HTTP exchange.
type shadowReader struct {
	g   *Guard
	ctx context.Context
	who caller
}

func (g *Guard) isShadowed(m *mcpwire.Message) bool {
	return m.Method == mcpwire.MethodCall && (g.cfg.Shadow || g.tool(m.Params.Get("name").Text()).Shadow)
}

// fromClient must have a message before the server has its end.
func (o *shadowReader) fromClient(data []byte) {
	root, err := jsontree.Parse(data)
	if err != nil {
		return
	}
	for item := range mcpwire.MessagesOf(root) {
		if m, err := mcpwire.ReadMessage(item); err == nil {
			o.note(&m, root.Kind() == jsontree.Array)
		}
	}
}

func (o *shadowReader) note(m *mcpwire.Message, inBatch bool) {
	g, s := o.g, &o.g.shadows
	if m.Method == mcpwire.MethodCancelled {
		g.recordShadowed(s.take(o.key(m.Params.Get("requestId").Raw())))
	}
	if !g.isShadowed(m) {
		return
	}
	name := strings.Clone(m.Params.Get("name").Text())
	listed := s.tools.recall(name)
	if listed.unanswered = false; !g.guards(name, func() bool { return listed.readOnly }) {
		return
	}
	began := time.Now()
	c := &toolCall{g: g, who: o.who, m: m, name: name, tool: g.tool(name), args: m.Params.Get("arguments"), listed: &listed}
	call, refusal := c.identify(o.ctx)
	digests := intent.JSONDigests(c.args)
	seen := &shadowedCall{ctx: o.ctx, by: o, tool: name, write: idempotency.ShadowedCall{
		Call: call, KeyFrom: "content", FieldDigests: digests.Fields, Partial: digests.Partial,
		Began: began, Status: http.StatusBadGateway, Effect: idempotency.EffectUnknown, // until an answer is seen
	}}
	seen.write.Call.Likeness, seen.write.Call.Work = nil, idempotency.Work{} // they would keep the whole message in memory
	switch {
	case refusal != nil:
		seen.write.Refusal = refusal.Code
	case c.tool.Intent != nil:
		seen.write.KeyFrom = "intent"
	case c.call.HasOwnKey():
		seen.write.KeyFrom = "caller"
	}
	if inBatch {
		seen.write.Refusal = idempotency.NewError(idempotency.ErrBodyUnreadable, idempotency.ID{}, "").Code
	}
	g.recordShadowed(s.put(o.key(strings.Clone(m.ID.Raw())), seen))
}

func (o *shadowReader) key(id string) shadowKey { return shadowKey{o.who.session, mcpwire.PlainID(id)} }

// put returns the call, if any, whose answer can no longer be awaited.
func (s *shadows) put(key shadowKey, c *shadowedCall) *shadowedCall {
	s.mu.Lock()
	defer s.mu.Unlock()
	earlier := s.open[key]
	if earlier == nil && len(s.open) >= maxShadowedCalls {
		return c
	}
	if s.open == nil {
		s.open = map[shadowKey]*shadowedCall{}
	}
	s.open[key] = c
	return earlier
}

func (s *shadows) take(key shadowKey) *shadowedCall {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.open[key]
	delete(s.open, key)
	return c
}

// recordShadowed takes nil for no call.
func (g *Guard) recordShadowed(c *shadowedCall) {
	if c != nil {
		g.guard.RecordShadow(c.ctx, &c.write)
	}
}

// fromServer takes output that has been passed on, or was meant to be.
func (o *shadowReader) fromServer(out mcpwire.Output, delivered bool) {
	if errors.Is(out.Err, mcpwire.ErrTooLarge) {
		if c := o.g.shadows.take(o.key(out.ID)); c != nil {
			c.write.Status, c.write.Effect, c.write.Delivered = http.StatusOK, idempotency.EffectDone, delivered
			o.g.recordShadowed(c)
		}
	}
	for v := range mcpwire.MessagesOf(out.Message) {
		if v.Get("method").Text() == "notifications/tools/list_changed" {
			o.g.shadows.tools.forget()
		}
		if !mcpwire.HasOutcome(v) {
			continue
		}
		c := o.g.shadows.take(o.key(v.Get("id").Raw()))
		if c == nil {
			o.g.shadows.noteTools(v)
			continue
		}
		res := (&toolCall{g: o.g, name: c.tool, tool: o.g.tool(c.tool), listed: &definition{}}).judge(context.Background(), v)
		c.write.Status, c.write.Effect, c.write.Delivered = res.Status, res.Effect, delivered
		o.g.recordShadowed(c)
	}
}

func (s *shadows) noteTools(response jsontree.Value) {
	for tool := range response.Get("result").Get("tools").Items() {
		d := define(tool)
		s.tools.note(tool.Get("name").Text(), definition{readOnly: d.readOnly, ownRepeat: d.ownRepeat})
	}
}

// end records the calls that got no answer, after settle, unless it is nil, has had its say.
func (o *shadowReader) end(settle func(*idempotency.ShadowedCall)) {
	s := &o.g.shadows
	var left []*shadowedCall
	s.mu.Lock()
	for key, c := range s.open {
		if c.by == o {
			left = append(left, c)
			delete(s.open, key)
		}
	}
	s.mu.Unlock()
	for _, c := range left {
		if settle != nil {
			settle(&c.write)
		}
		o.g.recordShadowed(c)
	}
}

// passInShadow serves a request as next alone would.
func (f *httpFront) passInShadow(w http.ResponseWriter, r *http.Request, next http.Handler) {
	if r.Method != http.MethodPost {
		next.ServeHTTP(w, r)
		return
	}
	ctx, limit := r.Context(), f.g.cfg.MaxMessageBytes
	o := &shadowReader{g: f.g, ctx: ctx, who: f.callerInShadow(r)}
	r = r.WithContext(ctx)
	body := tee.Request(r, limit)
	defer body.Free()
	read := sync.OnceFunc(func() {
		data, _, _ := body.Bytes()
		o.fromClient(data)
	})
	body.AtEnd = read

	tap, whole, events := &tee.Response{ResponseWriter: w}, &mcpwire.Buffer{Limit: limit}, mcpwire.NewSSEParser(limit)
	answer := func(b *mcpwire.Buffer) { o.fromServer(mcpwire.ReadOutput(b), tap.Delivered(ctx)) }
	events.OnMessage, events.OnComment = answer, func() {}
	tap.Copy = writerFunc(func(p []byte) (int, error) {
		if read(); strings.HasPrefix(strings.ToLower(w.Header().Get("Content-Type")), "text/event-stream") {
			return events.Write(p)
		}
		return whole.Write(p)
	})
	defer func() {
		if read(); len(whole.Data) > 0 {
			answer(whole)
		}
		o.end(func(seen *idempotency.ShadowedCall) {
			if effect.OfResponse(effect.MCP, tap.Status, w.Header().Get("Idempotency-Error")) == effect.None {
				seen.Status, seen.Effect, seen.Delivered = tap.Status, idempotency.EffectNone, tap.Delivered(ctx)
			}
		})
	}()
	next.ServeHTTP(tap, r)
}

// callerInShadow survives a Scope that panics. A request without a session is given one of its own.
func (f *httpFront) callerInShadow(r *http.Request) (who caller) {
	defer func() {
		if p := recover(); p != nil {
			f.g.cfg.Logger.LogAttrs(r.Context(), slog.LevelError, "idemmcp: Scope panicked in shadow mode", slog.Any("panic", p))
			who.scopeMissing = true
		}
		if who.session == "" {
			who.session = rand.Text()
		}
	}()
	r = r.Clone(r.Context())
	r.Body = http.NoBody
	return f.caller(r)
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// relayInShadow copies bytes both ways.
func (g *Guard) relayInShadow(ctx context.Context, client io.ReadWriter, server io.ReadWriteCloser) error {
	o := &shadowReader{g: g, ctx: context.WithoutCancel(ctx), who: caller{scope: idempotency.SingleCaller(nil), session: rand.Text()}}
	defer o.end(nil)
	clientEnded, serverEnded := make(chan error, 1), make(chan error, 1)
	go func() {
		seen := mcpwire.NewLineWriter(g.cfg.MaxMessageBytes, func(line *mcpwire.Buffer) {
			if !line.Over {
				o.fromClient(line.Data)
			}
		})
		_, err := io.Copy(io.MultiWriter(seen, server), client)
		clientEnded <- err
	}()
	go func() {
		var failed error
		seen := mcpwire.NewLineWriter(g.cfg.MaxMessageBytes, func(line *mcpwire.Buffer) { o.fromServer(mcpwire.ReadOutput(line), failed == nil) })
		_, err := io.Copy(writerFunc(func(p []byte) (int, error) {
			_, failed = client.Write(p)
			return seen.Write(p)
		}), server)
		serverEnded <- err
	}()

	var err error
	select {
	case <-ctx.Done():
	case err = <-clientEnded:
	case err = <-serverEnded:
		_ = server.Close() // as in Relay
		return errors.Join(errServerEnded, err)
	}
	_ = server.Close()
	return errors.Join(err, <-serverEnded)
}
