package idemmcp

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
	callerparts "github.com/idempotency/idempotency/internal/identity/caller"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
)

const (
	sessionHeader = "Mcp-Session-Id"

	// clientWriteTimeout keeps a client that does not read from holding up a tool.
	clientWriteTimeout = 30 * time.Second

	// closeTimeout bounds the closing of a session that was put off.
	closeTimeout = 30 * time.Second
)

// Middleware guards a Streamable HTTP endpoint. Mount it inside authentication
// and CORS, and on that endpoint alone: it refuses any POST that is not JSON-RPC.
//
// The endpoint sees guarded calls under ids of the guard's own, and gets a
// tools/list before each call of a tool whose mode the config leaves open, and
// before any other replay. Its 307 or 308 within the origin is followed, and any
// other redirect refused.
func (g *Guard) Middleware(next http.Handler) http.Handler {
	return &httpFront{g: g, next: next, sessions: map[string]*session{}}
}

type httpFront struct {
	g    *Guard
	next http.Handler

	mu       sync.Mutex
	sessions map[string]*session // those with calls under way
}

type session struct {
	calls   int
	idle    chan struct{}
	closing context.Context // ends when the client has asked to close the session
	close   context.CancelFunc
}

func (f *httpFront) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if f.g.cfg.Shadow {
		f.passInShadow(w, r, f.next)
		return
	}
	switch r.Method {
	case http.MethodGet, http.MethodHead, http.MethodOptions:
		f.forward(w, withBody(r.Context(), r, nil))
	case http.MethodDelete:
		f.closeSession(w, withBody(r.Context(), r, nil))
	default:
		f.post(w, r)
	}
}

func (f *httpFront) post(w http.ResponseWriter, r *http.Request) {
	limit := f.g.cfg.MaxMessageBytes
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		writeJSON(w, http.StatusRequestEntityTooLarge, tooLargeReply(mcpwire.SniffID(body, nil), tooLarge.Limit))
		return
	} else if err != nil {
		writeJSON(w, http.StatusBadRequest, mcpwire.ErrorReply("", mcpwire.CodeParseError, "The message was cut off, and not passed on."))
		return
	}
	m, refusal := screen(body)
	if refusal == nil && !isPlainUTF8(r.Header) {
		refusal = mcpwire.ErrorReply(m.ID.Raw(), mcpwire.CodeParseError, "The message was not passed on: it must be UTF-8, and not compressed.")
	}
	if refusal != nil {
		writeJSON(w, http.StatusBadRequest, refusal)
		return
	}
	if f.g.anyShadow && f.g.isShadowed(&m) {
		f.passInShadow(w, withBody(r.Context(), r, body), http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body) // for the shadowReader, as forward needs a body that it can send again
			f.forward(w, withBody(r.Context(), r, body))
		}))
		return
	}
	if m.Method == mcpwire.MethodCancelled {
		if f.g.anyShadow {
			(&shadowReader{g: f.g, who: caller{session: r.Header.Get(sessionHeader)}}).note(&m, false)
		}
		f.g.noteCancellation(new(f.caller(r)), &m)
	}
	if !f.g.wants(&m) || !f.answer(w, r, &m) {
		f.forward(w, withBody(r.Context(), r, body))
	}
}

// isPlainUTF8 reports whether the server will read the body's bytes as we do. In
// UTF-7, say, "tools+AC8-call" is a tool call.
func isPlainUTF8(h http.Header) bool {
	for _, label := range h["Content-Type"] {
		for _, rest := range strings.Split(strings.ToLower(label), "charset")[1:] {
			value, _, _ := strings.Cut(rest, ";")
			if value = strings.Trim(value, ` ="`); value != "utf-8" && value != "utf8" {
				return false
			}
		}
	}
	return !slices.ContainsFunc(h["Content-Encoding"], func(coding string) bool { return !strings.EqualFold(coding, "identity") })
}

func (f *httpFront) caller(r *http.Request) caller {
	who := caller{header: r.Header, session: r.Header.Get(sessionHeader)}
	if f.g.cfg.Scope != nil {
		who.scope = f.g.cfg.Scope(r)
		who.scopeMissing = who.scope == ""
		who.secretScope = callerparts.Source{Request: r, Credentials: f.g.cfg.Credentials}.Shows(who.scope)
	}
	if f.g.cfg.Scope == nil || f.g.cfg.BindCredentials {
		url := fingerprint.Path(r) + "?" + r.URL.RawQuery
		credentials := fingerprint.MoreCredentials(fingerprint.Caller(r), r.Header, f.g.cfg.Credentials)
		who.sender = idempotency.Sender{Request: r, Credentials: f.g.cfg.Credentials}
		who.url, who.credentials = sha256.Sum256([]byte(url)), sha256.Sum256(append(credentials[:], url...))
	}
	return who
}

// answer reports whether the guard has answered the request.
func (f *httpFront) answer(w http.ResponseWriter, r *http.Request, m *mcpwire.Message) bool {
	who := f.caller(r)
	who.answer = f.g.calls.Begin(who.sessionKey(), m.ID.Raw(), r.Context().Done())
	defer who.answer.End()
	if m.IsModern() { // where a client cancels by leaving
		defer context.AfterFunc(r.Context(), who.answer.Cancel)()
	}
	closing, release := f.holdSession(who.session)
	defer release()
	up := &httpUpstream{front: f, r: r, modern: m.IsModern(), closing: closing, client: &httpClient{w: w, gone: r.Context().Done()}}
	reply := f.g.handle(r.Context(), up, who, m)
	if reply == nil {
		return false
	}
	switch admitted := m.Method != mcpwire.MethodCall || up.admits(r.Context(), m); {
	case up.rejection != nil:
		up.rejection.relay(w, m.ID.Raw())
	case !admitted:
		writeJSON(w, http.StatusServiceUnavailable, mcpwire.ErrorReply(m.ID.Raw(), mcpwire.CodeInternalError,
			"The server did not say whether it lets this page in. Send the same call again later."))
	default:
		who.answer.Deliver(r.Context(), func() bool {
			// Asked first, as a client may leave as soon as it has the answer.
			there := !up.client.isGone() && !isClosed(closing)
			up.client.finish(reply, up.errorStatus)
			err := http.NewResponseController(w).Flush()
			return there && (err == nil || errors.Is(err, http.ErrNotSupported))
		})
	}
	return true
}

func (f *httpFront) holdSession(id string) (closing <-chan struct{}, release func()) {
	if id == "" {
		return nil, func() {}
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	s := f.sessions[id]
	if s == nil {
		s = &session{idle: make(chan struct{})}
		s.closing, s.close = context.WithCancel(context.Background())
		f.sessions[id] = s
	}
	s.calls++
	return s.closing.Done(), func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		if s.calls--; s.calls == 0 {
			delete(f.sessions, id)
			close(s.idle)
		}
	}
}

// closeSession puts a DELETE off while the session has guarded calls, which the
// server would abandon. The client need not wait for that.
func (f *httpFront) closeSession(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	s := f.sessions[r.Header.Get(sessionHeader)]
	f.mu.Unlock()
	if s == nil {
		f.forward(w, r)
		return
	}
	w.Header().Set("Connection", "close")
	w.WriteHeader(http.StatusNoContent)
	_ = http.NewResponseController(w).Flush()

	s.close()
	<-s.idle
	ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), closeTimeout)
	defer cancel()
	f.fetch(r.WithContext(ctx), &capture{})
}

// withBody returns a copy of r with a body that has been screened, or none.
func withBody(ctx context.Context, r *http.Request, body []byte) *http.Request {
	r = r.WithContext(ctx)
	r.Body, r.GetBody, r.ContentLength, r.TransferEncoding = http.NoBody, nil, int64(len(body)), nil
	if len(body) > 0 {
		r.Body = screenedBody{io.NopCloser(bytes.NewReader(body)), body}
	}
	return r
}

// A screenedBody keeps its bytes, to be sent again after a redirect.
type screenedBody struct {
	io.ReadCloser
	data []byte
}

func writeJSON(w http.ResponseWriter, status int, body []byte) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	w.WriteHeader(status)
	_, _ = w.Write(body)
}

// An httpClient is the response to a client. It becomes a stream only if there is
// something to send before the result. Its events have no ids, so the client will
// not resume it behind our back: it calls again, and gets the result from us.
type httpClient struct {
	w         http.ResponseWriter
	gone      <-chan struct{}
	streaming bool
}

func (c *httpClient) isGone() bool { return isClosed(c.gone) }

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// adopt takes over those of the server's headers that are not about its body.
func (c *httpClient) adopt(h http.Header) {
	if !c.streaming {
		h = h.Clone()
		for _, name := range [...]string{"Content-Type", "Content-Length", "Content-Encoding", "Trailer", "Connection", "Etag"} {
			delete(h, name)
		}
		maps.Copy(c.w.Header(), h)
	}
}

func (c *httpClient) event(data []byte) {
	c.stream("event: message\ndata: %s\n\n", mcpwire.OneLine(data))
}
func (c *httpClient) keepAlive() { c.stream(":%s\n\n", nil) }

func (c *httpClient) stream(format string, data []byte) {
	if !c.streaming {
		c.streaming = true
		c.w.Header().Set("Content-Type", "text/event-stream")
		c.w.Header().Set("Cache-Control", "no-cache, no-transform")
	}
	rc := http.NewResponseController(c.w)
	_ = rc.SetWriteDeadline(time.Now().Add(clientWriteTimeout))
	_, _ = fmt.Fprintf(c.w, format, data)
	_ = rc.Flush()
	_ = rc.SetWriteDeadline(time.Time{})
}

// allowAsServer lets a browser read our answer if it could read the server's.
func (c *httpClient) allowAsServer(h http.Header) {
	for name, values := range h {
		if !c.streaming && (strings.HasPrefix(name, "Access-Control-") || name == "Vary") && c.w.Header()[name] == nil {
			c.w.Header()[name] = slices.Clone(values)
		}
	}
}

// finish sends the reply. If that is an error, it has errorStatus, unless that is zero.
func (c *httpClient) finish(reply []byte, errorStatus int) {
	switch {
	case c.streaming:
		c.event(reply)
	case errorStatus != 0 && mcpwire.ReadOutput(&mcpwire.Buffer{Data: reply}).Message.Get("error").Kind() == jsontree.Object:
		writeJSON(c.w, errorStatus, reply)
	default:
		writeJSON(c.w, http.StatusOK, reply)
	}
}
