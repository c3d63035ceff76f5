package proxy

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// A JSON-RPC client takes only an answer with its call's id, so a replay gets the retry's.
//
// The answers of a batch come in any order, and a record does not keep the request. So
// headerCallOrder is saved with them, and never sent: for each answer, the place of its call
// in the batch from 0, or -1. It is a stored format.
const (
	headerCallOrder = "Idempotency-Call-Order"
	maxBatchCalls   = 1000
)

// ignoresRPCID reports whether a retry can have another id than the first call had.
func (rt *route) ignoresRPCID() bool {
	return rt.Intent != nil && !rt.Shadow && slices.Contains(rt.Intent.Ignore, "id")
}

// An rpcWriter passes on a first answer, and holds a replay back to put the ids in.
type rpcWriter struct {
	http.ResponseWriter
	ids   []rpcID // of the request's calls, in order
	limit int64

	forwarded bool // so the answer is no replay of ours

	status int // of a replay that is held back
	order  string
	replay bytes.Buffer
}

// An rpcID is zero for a notification.
type rpcID struct{ raw, text string }

func idOf(message jsontree.Value) rpcID {
	id := message.Get("id")
	if id.Kind() != jsontree.String && id.Kind() != jsontree.Number {
		return rpcID{}
	}
	text := id.Text()
	if id.Kind() == jsontree.String {
		text = `"` + text // 1 and "1" are two ids
	}
	return rpcID{strings.Clone(id.Raw()), strings.Clone(text)}
}

// messagesOf returns the items of a batch, or the one message. It returns none of too large a batch.
func messagesOf(doc jsontree.Value) (messages []jsontree.Value) {
	if doc.Kind() == jsontree.Object {
		return []jsontree.Value{doc}
	}
	for item := range doc.Items() {
		if messages = append(messages, item); len(messages) > maxBatchCalls {
			return nil
		}
	}
	return messages
}

// newRPCWriter returns nil unless the request is JSON-RPC, on a route that ignores its id.
func (rt *route) newRPCWriter(w http.ResponseWriter, r *http.Request) (rpc *rpcWriter) {
	if !rt.ignoresRPCID() {
		return nil
	}
	// The guard refuses a body that cannot be read.
	_ = readAhead(r, rt.MaxRequestBytes).inspect(r.Context(), rt.MaxRequestBytes, func(text []byte) {
		doc, _ := jsontree.ParseInPlace(text)
		calls := messagesOf(doc)
		if slices.ContainsFunc(calls, func(call jsontree.Value) bool { return call.Get("jsonrpc").Kind() == jsontree.String }) {
			rpc = &rpcWriter{ResponseWriter: w, limit: rt.MaxResponseBytes}
			for _, call := range calls {
				rpc.ids = append(rpc.ids, idOf(call))
			}
		}
	})
	return rpc
}

// noteOrder adds headerCallOrder to the upstream's answer to a batch.
func (w *rpcWriter) noteOrder(resp *http.Response, body *spool.Body) {
	w.forwarded = true
	delete(resp.Header, headerCallOrder)
	if len(w.ids) == 1 || body == nil {
		return
	}
	places := map[string]int{"": -1}
	for i, id := range w.ids {
		if _, repeated := places[id.text]; repeated {
			i = -1 // nobody can tell whose answer is whose
		}
		places[id.text] = i
	}
	_ = inspect(resp.Request.Context(), resp.Header, body, w.limit, func(text []byte) { // unread, it is replayed as it is
		doc, _ := jsontree.ParseInPlace(text)
		var order []string
		for _, message := range messagesOf(doc) {
			place, ok := places[idOf(message).text]
			if !ok {
				place = -1
			}
			order = append(order, strconv.Itoa(place))
		}
		resp.Header.Set(headerCallOrder, strings.Join(order, ","))
	})
}

func (w *rpcWriter) WriteHeader(status int) {
	h := w.Header()
	w.order = h.Get(headerCallOrder)
	delete(h, headerCallOrder)
	if !w.forwarded && h.Get("Idempotent-Replayed") == "true" {
		w.status = status
		return
	}
	w.ResponseWriter.WriteHeader(status)
}

func (w *rpcWriter) Write(p []byte) (int, error) {
	if w.status != 0 {
		return w.replay.Write(p)
	}
	return w.ResponseWriter.Write(p)
}

func (w *rpcWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// finish sends the replay, if there is one.
func (w *rpcWriter) finish(ctx context.Context) {
	if w.status == 0 {
		return
	}
	body := spool.Park(w.replay.Bytes())
	defer func() { body.Free() }()
	w.replay = bytes.Buffer{}
	var edited []byte
	_ = inspect(ctx, w.Header(), body, w.limit, func(text []byte) { edited = w.withIDs(text) }) // unread, it goes as it is
	if edited != nil {
		for _, name := range []string{"Content-Encoding", "Etag", "Content-Digest", "Repr-Digest", "Digest", "Content-Md5"} {
			delete(w.Header(), name) // they are about other bytes
		}
		w.Header().Set("Content-Length", strconv.Itoa(len(edited)))
		body.Free()
		body = spool.Park(edited)
	}
	w.ResponseWriter.WriteHeader(w.status)
	if _, err := io.Copy(w.ResponseWriter, body.Reader()); err != nil {
		panic(http.ErrAbortHandler) // a body cut short must not look whole
	}
}

// withIDs returns a saved answer with this request's ids, or nil if there is none to change.
func (w *rpcWriter) withIDs(saved []byte) []byte {
	doc, _ := jsontree.ParseInPlace(saved)
	messages, order := messagesOf(doc), strings.Split(w.order, ",")
	if len(w.ids) == 1 {
		order = []string{"0"}
	}
	if len(order) != len(messages) {
		return nil // to guess could give one call another's result
	}
	var edits jsontree.Edits
	changed := false
	for i, message := range messages {
		place, err := strconv.Atoi(order[i])
		if err != nil || place < 0 || place >= len(w.ids) ||
			message.Get("result").Kind() == jsontree.Missing && message.Get("error").Kind() == jsontree.Missing {
			continue
		}
		if old, id := idOf(message), w.ids[place]; old.raw != "" && id.raw != "" && old.text != id.text {
			edits.Set(message, "id", []byte(id.raw))
			changed = true
		}
	}
	if edited, err := edits.Apply(doc); changed && err == nil {
		return edited
	}
	return nil
}
