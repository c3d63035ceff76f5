package proxy

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/httpio/spool"
)

const copyBufferBytes = 32 << 10

type copyBuffers struct{ pool sync.Pool }

var buffers = &copyBuffers{sync.Pool{New: func() any { return new([copyBufferBytes]byte) }}}

func (b *copyBuffers) Get() []byte  { return b.pool.Get().(*[copyBufferBytes]byte)[:] }
func (b *copyBuffers) Put(p []byte) { b.pool.Put((*[copyBufferBytes]byte)(p)) }

func (p *Proxy) reverseProxy(transport http.RoundTripper, failed func(http.ResponseWriter, *http.Request, error)) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Rewrite: p.Upstream.Rewrite, ModifyResponse: p.Upstream.relocate,
		Transport: transport, ErrorHandler: failed, BufferPool: buffers,
		ErrorLog: slog.NewLogLogger(p.Logger.Handler(), slog.LevelWarn),
	}
}

// forwarder returns the handler that the guard of a route runs.
func (p *Proxy) forwarder(rt *route) http.Handler {
	rp := p.reverseProxy(p.transport, p.writeFailed)
	rp.Rewrite = func(pr *httputil.ProxyRequest) {
		p.Upstream.Rewrite(pr)
		delete(pr.Out.Header, "Expect") // the guard has the body already
		inlineBody(pr.Out)
		if rt.Resume > 0 {
			pr.Out.Header[rt.Header] = rt.upstreamKey(pr.In)
		}
	}
	rp.ModifyResponse = func(resp *http.Response) error {
		if err := p.holdBack(resp, rt.MaxResponseBytes); err != nil {
			return err
		}
		ctx, body := resp.Request.Context(), wholeBody(resp)
		said := rt.effect(resp, body)
		if rpc := ctx.Value(clientKey{}).(*boundedClient).rpc; rpc != nil {
			rpc.noteOrder(resp, body)
			if said == idempotency.EffectNone && resp.StatusCode/100 == 2 && slices.Contains(rpc.ids, rpcID{}) {
				said = idempotency.EffectUnknown // a notification gets no answer, so the others' say nothing of it
			}
		}
		if said != 0 {
			idempotency.Declare(ctx, said)
		}
		return p.Upstream.relocate(resp)
	}
	if rt.Reconcile != nil {
		return rt.refuseOddSpellings(rp)
	}
	return rp
}

// An unsniffed writer keeps the server from guessing a Content-Type that the upstream did not give.
type unsniffed struct{ http.ResponseWriter }

func (w unsniffed) WriteHeader(status int) {
	if h := w.Header(); h["Content-Type"] == nil {
		h["Content-Type"] = nil
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w unsniffed) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// maxInlineBytes is the size of the Transport's write buffer.
const maxInlineBytes = 4 << 10

// inlineBody lets a small body share a packet with its header, which the Transport
// allows only for readers that it knows to be in memory.
func inlineBody(r *http.Request) {
	if 0 < r.ContentLength && r.ContentLength <= maxInlineBytes {
		body := make([]byte, r.ContentLength)
		n, _ := io.ReadFull(r.Body, body) // the Transport refuses one that is short
		r.Body = io.NopCloser(bytes.NewReader(body[:n]))
	}
}

var errCutOff = errors.New("the connection closed in the middle of a JSON body")

// holdBack reads a body before its status is passed on, so that an error can take
// the place of one that is cut off. Past the limit, and in a stream, ReverseProxy
// can only abort the client's connection.
func (p *Proxy) holdBack(resp *http.Response, limit int64) error {
	if resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols || resp.ContentLength > limit {
		return nil
	}
	unframed := resp.ContentLength < 0 && len(resp.TransferEncoding) == 0
	if unframed && !p.warnedUnframed.Swap(true) {
		p.Logger.LogAttrs(resp.Request.Context(), slog.LevelWarn,
			"the upstream answers with neither Content-Length nor chunks, so a body that is cut off can pass for whole")
	}
	if isStream(resp) {
		return nil
	}

	held := &heldBody{ahead: spool.New(), rest: resp.Body}
	resp.Body = held
	err := held.ahead.Fill(held.rest, resp.ContentLength, limit)
	size := held.ahead.Len()
	if errors.Is(err, spool.ErrDisk) || err == nil && size > limit {
		held.Reader = io.MultiReader(held.ahead.Reader(), held.rest)
		return nil
	} else if err != nil {
		return err
	}
	p.awaitRecording(resp.Request.Context(), size)
	if unframed {
		body, err := held.ahead.Bytes()
		if err != nil {
			return err
		} else if isCutJSON(resp.Header, body) {
			return errCutOff
		}
	}
	// ReverseProxy flushes a body of unknown length, which would send it before it is saved.
	resp.ContentLength, held.Reader, held.whole = size, held.ahead.Reader(), true
	return nil
}

func mediaType(h http.Header) string {
	label, _, _ := strings.Cut(h.Get("Content-Type"), ";")
	return strings.ToLower(strings.TrimSpace(label))
}

func isStream(resp *http.Response) bool {
	if resp.ContentLength >= 0 {
		return false
	}
	switch mediaType(resp.Header) {
	case "text/event-stream", "application/x-ndjson", "application/ndjson", "application/jsonl",
		"application/json-seq", "application/stream+json", "multipart/x-mixed-replace":
		return true
	}
	return strings.EqualFold(resp.Header.Get("X-Accel-Buffering"), "no")
}

func isCutJSON(h http.Header, body []byte) bool {
	label := mediaType(h)
	return (label == "application/json" || strings.HasSuffix(label, "+json")) &&
		errors.Is(json.NewDecoder(bytes.NewReader(body)).Decode(new(json.RawMessage)), io.ErrUnexpectedEOF)
}

// A heldBody is a body whose start, or all of which, has been read ahead.
type heldBody struct {
	io.Reader
	ahead *spool.Body // nil once closed
	rest  io.ReadCloser
	whole bool
}

// wholeBody returns the body of a response, if holdBack has read all of it.
func wholeBody(resp *http.Response) *spool.Body {
	if held, ok := resp.Body.(*heldBody); ok && held.whole {
		return held.ahead
	}
	return nil
}

func (b *heldBody) Close() error {
	if b.ahead != nil {
		b.ahead.Free()
		b.ahead, b.Reader = nil, b.rest
	}
	return b.rest.Close()
}

// writeFailed answers a write, guarded or not, for which there is no response.
func (p *Proxy) writeFailed(w http.ResponseWriter, r *http.Request, err error) {
	ctx := r.Context()
	id, guarded := idempotency.IDFromContext(ctx)
	if guarded || ctx.Err() == nil {
		p.warn(ctx, "a write got no whole answer from the upstream", err)
	}
	if NeverSent(err) {
		idempotency.Declare(ctx, idempotency.EffectNone)
		idempotency.WriteError(w, r, idempotency.NewError(idempotency.ErrUpstreamUnreachable, id,
			"The upstream could not be reached, so nothing ran. Send the request again."))
		return
	}
	idempotency.Declare(ctx, idempotency.EffectUnknown)
	if loseInShadow(ctx) {
		w.WriteHeader(http.StatusBadGateway) // for the entry: it is never sent
		return
	}
	cause, advice := "its answer was lost or cut off", "Check whether it happened before you repeat it."
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		cause = "it did not answer in time"
	}
	if guarded {
		advice = "Do not repeat it under a new key: check whether it happened, or give the record's id to the operator."
	}
	kind := idempotency.ErrOutcomeUnknown
	if _, resumable := idempotency.ResumptionFromContext(ctx); resumable {
		kind, advice = idempotency.ErrInterrupted, "Send it again unchanged, and not under a new key."
	}
	idempotency.WriteError(w, r, idempotency.NewError(kind, id,
		"The request went to the upstream, but "+cause+", so it may have taken effect. "+advice))
}

func (p *Proxy) readFailed(w http.ResponseWriter, r *http.Request, err error) {
	if r.Context().Err() == nil {
		p.warn(r.Context(), "a read got no answer from the upstream", err)
	}
	idempotency.WriteError(w, r, idempotency.NewError(idempotency.ErrUpstreamUnreachable, idempotency.ID{},
		"The upstream did not answer. Send the request again."))
}
