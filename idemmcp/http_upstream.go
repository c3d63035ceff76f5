package idemmcp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/timing"
)

const (
	// lingerAfterResult lets a stream end by itself, so that its connection can be used again.
	lingerAfterResult = 100 * time.Millisecond

	maxResumeFailures = 5
	minResumePause    = 100 * time.Millisecond
	maxResumePause    = 30 * time.Second
)

// An httpUpstream sends requests to the endpoint in the name of one client request.
type httpUpstream struct {
	front   *httpFront
	r       *http.Request
	client  *httpClient
	closing <-chan struct{} // nil without a session
	modern  bool            // the request is of 2026-07-28 or later

	asked, answered bool       // with any request; and with status 200
	passedOn        bool       // the client's own request has gone to the server
	rejection       *rejection // of that request, or of the caller
	listRejection   *rejection // of our list, for another reason than who the caller is
	errorStatus     int        // with which the server sent its JSON-RPC error
}

// An awaited is a request whose response has yet to come.
type awaited struct {
	request
	response jsontree.Value
	err      error
	arrived  bool
}

func (u *httpUpstream) send(ctx context.Context, req request) (jsontree.Value, error) {
	if err := ctx.Err(); err != nil {
		return jsontree.Value{}, errors.Join(errNotSent, err)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	a := &awaited{request: req}
	events := mcpwire.NewSSEParser(u.front.g.cfg.MaxMessageBytes)
	events.OnComment = func() {
		if req.method == "" {
			u.client.keepAlive()
		}
	}
	events.OnMessage = func(data *mcpwire.Buffer) {
		if u.receive(ctx, a, data); a.arrived {
			time.AfterFunc(lingerAfterResult, cancel)
		}
	}

	resp := &capture{events: events, body: mcpwire.Buffer{Limit: u.front.g.cfg.MaxMessageBytes}}
	r := u.newRequest(ctx, http.MethodPost, req)
	if req.method == "" {
		defer offerContext(r)()
		resp.onOK = u.client.adopt
		u.passedOn, u.rejection = true, nil
	}
	u.front.fetch(r, resp)
	u.asked, u.answered = true, u.answered || resp.status == http.StatusOK
	u.client.allowAsServer(resp.header)
	switch {
	case resp.isStream:
		u.resume(ctx, a, events)
	case resp.header.Get("Idempotency-Error") == "upstream_unreachable":
		return a.response, errNotSent
	case resp.header.Get("Idempotency-Error") == "outcome_unknown": // the body is a guard's, and not the server's
	case u.mayBeToolError(req, resp):
		if u.receive(ctx, a, &resp.body); req.method == "" {
			u.errorStatus = resp.status
			u.client.adopt(resp.header)
		}
	case effect.OfResponse(effect.MCP, resp.status, resp.header.Get("Idempotency-Error")) == effect.None:
		return a.response, u.rejected(req, resp)
	case !resp.aborted && strings.Contains(resp.header.Get("Content-Type"), "json"):
		if resp.body.Over && resp.status == http.StatusOK {
			return a.response, mcpwire.ErrTooLarge
		}
		u.receive(ctx, a, &resp.body)
	}
	if !a.arrived {
		return a.response, fmt.Errorf("the server's answer, of status %d, ended without a response", resp.status)
	}
	return a.response, a.err
}

// mayBeToolError reports whether an HTTP error is, or was cut off and may be, the
// request's JSON-RPC response. Since 2026-07-28 the status follows from the error's
// code, also when a tool that has run returns it.
func (u *httpUpstream) mayBeToolError(req request, resp *capture) bool {
	if !u.modern || req.method == mcpwire.MethodList || resp.status != http.StatusBadRequest && resp.status != http.StatusNotFound {
		return false
	}
	return resp.aborted || mcpwire.PlainID(mcpwire.ReadOutput(&resp.body).ID) == mcpwire.PlainID(req.id)
}

// rejected keeps an HTTP error that the client may have to see.
func (u *httpUpstream) rejected(req request, resp *capture) error {
	r := &rejection{resp, req.id}
	switch {
	case req.method == "":
		u.rejection = r
	case req.method != mcpwire.MethodList || u.passedOn:
	case resp.status == http.StatusUnauthorized, resp.status == http.StatusForbidden, resp.status == http.StatusMisdirectedRequest:
		u.rejection = r
		return errDenied
	default:
		u.listRejection = r
	}
	return fmt.Errorf("%w: status %d", errRejected, resp.status)
}

// admits reports whether the caller may have our answer to a call. Only the server
// knows which credentials, Origin and Host it lets in, so it is asked for its tools
// if it has seen nothing of this request. While it cannot say, a web page gets nothing.
func (u *httpUpstream) admits(ctx context.Context, m *mcpwire.Message) bool {
	if !u.asked {
		ctx, cancel := context.WithTimeout(ctx, listTimeout)
		defer cancel()
		_, _ = (&toolCall{g: u.front.g, up: u, m: m}).ask(ctx, mcpwire.MethodList, "", "") // send notes how it went
	}
	if u.rejection == nil && !u.passedOn && !u.answered && u.r.Header.Get("Origin") != "" {
		u.rejection = u.listRejection
		return false
	}
	return u.rejection == nil
}

// receive deals with one message from the server.
func (u *httpUpstream) receive(ctx context.Context, a *awaited, data *mcpwire.Buffer) {
	if a.arrived {
		return
	}
	out := mcpwire.ReadOutput(data)
	switch v := out.Message; {
	// A server that could not read the id answers with none.
	case mcpwire.PlainID(out.ID) == mcpwire.PlainID(a.id), out.ID == "null" && v.Get("error").Kind() == jsontree.Object:
		a.arrived, a.response, a.err = true, v, out.Err
	case out.Err != nil:
		u.front.g.logUnreadable(ctx, data)
	case mcpwire.IsResponse(v):
	case a.method == "" && !u.client.isGone():
		u.client.event([]byte(v.Raw()))
		u.answerForClient(ctx, v, u.closing)
	default:
		now := make(chan struct{})
		close(now)
		u.answerForClient(ctx, v, now)
	}
}

// answerForClient fails a server's request once no client can answer it, so that
// the tool does not wait until its outcome is unknown.
func (u *httpUpstream) answerForClient(ctx context.Context, v jsontree.Value, when <-chan struct{}) {
	reply := clientGoneReply(v)
	if reply == nil || when == nil {
		return
	}
	r := u.newRequest(ctx, http.MethodPost, request{body: reply})
	go func() { // the server may be holding a lock while it writes to us
		select {
		case <-when:
			u.front.fetchQuietly(r)
		case <-ctx.Done():
		}
	}()
}

func (u *httpUpstream) notify(ctx context.Context, body []byte) {
	if u.closing == nil {
		return // without a session, the end of a request is all that can cancel it
	}
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	r := u.newRequest(ctx, http.MethodPost, request{body: body})
	go func() {
		defer cancel()
		u.front.fetchQuietly(r)
	}()
}

// awaitEarlier has nothing to wait for: HTTP requests have no order.
func (u *httpUpstream) awaitEarlier(context.Context) {}

// resume follows a stream that ended early, for as long as the server lets us.
func (u *httpUpstream) resume(ctx context.Context, a *awaited, events *mcpwire.SSEParser) {
	pause := timing.Pause{First: minResumePause, Max: maxResumePause}
	for failures := 0; !a.arrived && events.LastID != "" && failures < maxResumeFailures; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(min(max(events.Retry, pause.Next()), maxResumePause)):
		}
		events.Restart()
		r := u.newRequest(ctx, http.MethodGet, request{})
		r.Header.Set("Last-Event-ID", events.LastID)
		r.Header.Del("Content-Type")
		resp := &capture{events: events}
		if u.front.fetch(r, resp); resp.isStream {
			failures = 0
			pause.Reset()
		} else {
			failures++
		}
	}
}

func (u *httpUpstream) newRequest(ctx context.Context, method string, req request) *http.Request {
	r := withBody(ctx, u.r, req.body)
	r.Method, r.Header = method, u.r.Header.Clone()
	r.Header.Set("Content-Length", strconv.Itoa(len(req.body)))
	r.Header.Del("Accept-Encoding")  // we must be able to read the answer
	r.Header.Del(settings.KeyHeader) // the body differs in each attempt, by its id
	if req.method == "" || r.Header.Get("Mcp-Method") == "" {
		return r
	}
	maps.DeleteFunc(r.Header, func(name string, _ []string) bool {
		return name == "Mcp-Name" || strings.HasPrefix(name, paramHeaderPrefix)
	})
	maps.Copy(r.Header, req.params)
	r.Header.Set("Mcp-Method", req.method)
	if req.tool != "" {
		r.Header.Set("Mcp-Name", headerValue(req.tool))
	}
	return r
}

// fetch calls the endpoint. A reverse proxy there panics if its stream breaks.
func (f *httpFront) fetch(r *http.Request, resp *capture) {
	resp.header = http.Header{}
	defer func() {
		resp.close()
		if p := recover(); p == http.ErrAbortHandler { //nolint:errorlint // net/http compares it by identity
			resp.aborted = true
		} else if p != nil {
			panic(p)
		}
	}()
	f.forward(resp, r)
}

// fetchQuietly is fetch for a goroutine with no server above it to recover.
func (f *httpFront) fetchQuietly(r *http.Request) {
	defer func() {
		if p := recover(); p != nil {
			f.g.cfg.Logger.LogAttrs(r.Context(), slog.LevelError, "idemmcp: the endpoint panicked", slog.Any("panic", p))
		}
	}()
	f.fetch(r, &capture{})
}

// A capture is the endpoint's ResponseWriter. SDKs write to it from other goroutines.
type capture struct {
	events *mcpwire.SSEParser // gets the body, if that is a stream
	onOK   func(http.Header)

	mu       sync.Mutex
	header   http.Header
	status   int
	isStream bool
	body     mcpwire.Buffer
	closed   bool
	aborted  bool
}

func (c *capture) Header() http.Header { return c.header }
func (c *capture) Flush()              { _, _ = c.Write(nil) }

func (c *capture) WriteHeader(status int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.start(status)
}

func (c *capture) start(status int) {
	if c.status != 0 || status < http.StatusOK || c.closed {
		return
	}
	c.status = status
	if status == http.StatusOK {
		c.isStream = c.events != nil && strings.HasPrefix(strings.ToLower(c.header.Get("Content-Type")), "text/event-stream")
		if c.onOK != nil {
			c.onOK(c.header)
		}
	}
}

func (c *capture) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.start(http.StatusOK)
	switch {
	case c.closed:
		return 0, io.ErrClosedPipe
	case c.isStream:
		return c.events.Write(p)
	}
	return c.body.Write(p)
}

func (c *capture) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
}

// A rejection is an HTTP error that the client must see as it is: a challenge to
// authenticate, a session that has ended.
type rejection struct {
	*capture
	privateID string
}

func (r *rejection) relay(w http.ResponseWriter, clientID string) {
	maps.Copy(w.Header(), r.header)
	w.Header().Del("Content-Length")
	w.WriteHeader(r.status)
	_, _ = w.Write(bytes.ReplaceAll(r.body.Data, []byte(r.privateID), []byte(clientID)))
}
