package idemmcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/tool"
)

// This file gives what the model reads its form. All of it is in tool results: clients
// take an HTTP error for a broken session, and check structuredContent against
// the tool's own schema.

// metaKey is the member of a result's _meta that has the verdict.
const metaKey = "idempotency"

type verdictMeta struct {
	Verdict idempotency.Verdict `json:"verdict"`
	ID      idempotency.ID      `json:"id,omitzero"`
	DoneAt  time.Time           `json:"doneAt,omitzero"`
}

// render puts a reply in the protocol's form.
func (c *toolCall) render(ctx context.Context, r tool.Reply) []byte {
	meta := verdictMeta{Verdict: r.Verdict, ID: r.ID}
	switch r.Kind {
	case tool.Own:
		return c.firstReply(ctx, r.Outcome)
	case tool.Refused:
		return c.resultReply(textResult(""), r.Line, true, meta)
	case tool.Replayed, tool.Question:
	}
	if !r.DoneAt.IsZero() {
		meta.DoneAt = r.DoneAt.UTC().Truncate(time.Second)
	}
	result, _ := jsontree.Parse(r.Result.Body) // an operator's may be any text
	if string(r.Result.Meta) == metaRPCError && result.Kind() == jsontree.Object {
		message := result.Get("message").Text()
		if r.Kind == tool.Question {
			return c.resultReply(question(r.Line, textResult(message)), "", true, meta)
		}
		failure := mcpwire.Edit(result, func(e *jsontree.Edits) { e.Set(result, "message", mcpwire.Quote(message+"\n"+r.Line)) })
		return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"error":%s}`, c.m.ID.Raw(), failure)
	}
	if r.Kind == tool.Replayed {
		if reply := c.taskReply(result, meta); reply != nil {
			return reply
		}
	}
	if !isToolResult(result) {
		result = textResult(string(r.Result.Body))
	}
	if r.Kind == tool.Question {
		return c.resultReply(question(r.Line, result), "", true, meta)
	}
	isError := r.Result.Status >= 400
	if !isError && result.Get("structuredContent").Kind() == jsontree.Missing {
		result, isError = c.withStructuredContent(ctx, result)
	}
	return c.resultReply(result, r.Line, isError, meta)
}

// withStructuredContent gives a result from a look-up or an operator the structured content that its
// tool promises, from the JSON in its text. Clients refuse a success without that, so
// if nothing fits the result must be an error, for the model to see the line at all.
func (c *toolCall) withStructuredContent(ctx context.Context, result jsontree.Value) (_ jsontree.Value, isError bool) {
	schema, err := jsontree.Parse([]byte(c.definition(ctx).outputSchema))
	if err != nil {
		return result, false // it promises none
	}
	text := textOf(result)
	if l := c.tool.Reconcile; l != nil {
		text = strings.TrimPrefix(text, l.Tool+lookUpShows)
	}
	value, _ := jsontree.Parse([]byte(text))
	if value.Kind() != jsontree.Object || !tool.Fits(schema, []byte(value.Raw())) {
		return result, true
	}
	amended, _ := jsontree.Parse(mcpwire.Edit(result, func(e *jsontree.Edits) { e.Set(result, "structuredContent", []byte(value.Raw())) }))
	return amended, false
}

func hasStructuredContent(body []byte) bool {
	if !bytes.Contains(body, []byte("structuredContent")) {
		return false
	}
	result, _ := jsontree.ParseInPlace(body)
	return result.Get("structuredContent").Kind() != jsontree.Missing
}

// firstReply answers the attempt that went to the server.
func (c *toolCall) firstReply(ctx context.Context, out idempotency.Outcome) []byte {
	refuse := func(why error, detail string) []byte {
		return c.render(ctx, c.call.Refusal(idempotency.NewError(why, out.ID, detail)))
	}
	result := c.response.Get("result")
	switch {
	case out.Verdict == idempotency.VerdictUnknown && !out.Unexplained:
		return refuse(idempotency.ErrOutcomeUnknown, serversWords(c.response))
	case errors.Is(c.sendErr, mcpwire.ErrTooLarge):
		return refuse(idempotency.ErrResponseNotKept, "")
	case c.sendErr != nil:
		return refuse(idempotency.ErrUpstreamUnreachable, "The server could not be reached.")
	}
	return mcpwire.Edit(c.response, func(e *jsontree.Edits) {
		e.Set(c.response, "id", []byte(c.m.ID.Raw()))
		if result.Kind() == jsontree.Object && (out.Result.Effect == idempotency.EffectDone || out.Unexplained) {
			setVerdict(e, result, verdictMeta{Verdict: out.Verdict, ID: out.ID})
		}
	})
}

// question puts line before a result's content. Its structured content is left out,
// or shown as text, as a client that reads only that would take it for a success.
func question(line string, result jsontree.Value) jsontree.Value {
	content := textContent(line)
	alone := len(content)
	for item := range result.Get("content").Items() {
		content = append(append(content, ','), item.Raw()...)
	}
	if structured := result.Get("structuredContent").Raw(); len(content) == alone && structured != "" {
		content = append(append(content, ','), textContent(structured)...)
	}
	v, _ := jsontree.Parse(fmt.Appendf(nil, `{"content":[%s]}`, content)) // it is well formed
	return v
}

// serversWords returns what the server said of a failure, if anything, to go after our advice.
func serversWords(response jsontree.Value) string {
	if words := cmp.Or(response.Get("error").Get("message").Text(), textOf(response.Get("result"))); words != "" {
		return tool.Quoting + words
	}
	return ""
}

func isToolResult(v jsontree.Value) bool {
	for _, name := range [...]string{"structuredContent", "resultType", "task", "isError"} {
		if v.Get(name).Kind() != jsontree.Missing {
			return true
		}
	}
	return v.Get("content").Kind() == jsontree.Array
}

// resultReply sends a tool result with a line of text added, unless that is empty.
func (c *toolCall) resultReply(result jsontree.Value, line string, isError bool, meta verdictMeta) []byte {
	amended := mcpwire.Edit(result, func(e *jsontree.Edits) {
		switch content := result.Get("content"); {
		case line == "":
		case content.Kind() == jsontree.Array:
			e.Append(content, textContent(line))
		default:
			e.Set(result, "content", fmt.Appendf(nil, "[%s]", textContent(line)))
		}
		if isError {
			e.Set(result, "isError", []byte("true"))
		}
		if c.m.IsModern() && result.Get("resultType").Kind() == jsontree.Missing {
			e.Set(result, "resultType", []byte(`"complete"`))
		}
		setVerdict(e, result, meta)
	})
	return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"result":%s}`, c.m.ID.Raw(), amended)
}

func setVerdict(e *jsontree.Edits, result jsontree.Value, v verdictMeta) {
	text, _ := json.Marshal(v) // none of its fields can fail
	if meta := result.Get("_meta"); meta.Kind() == jsontree.Object {
		e.Set(meta, metaKey, text)
	} else {
		e.Set(result, "_meta", fmt.Appendf(nil, `{"%s":%s}`, metaKey, text))
	}
}

func textContent(text string) []byte {
	return fmt.Appendf(nil, `{"type":"text","text":%s}`, mcpwire.Quote(text))
}

func textResult(text string) jsontree.Value {
	var content []byte
	if text != "" {
		content = textContent(text)
	}
	v, _ := jsontree.Parse(fmt.Appendf(nil, `{"content":[%s]}`, content)) // it is well formed
	return v
}
