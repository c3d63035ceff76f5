package idemmcp

import (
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
)

// This file words what the model reads. All of it is in tool results: clients
// take an HTTP error for a broken session, and check structuredContent against
// the tool's own schema.

// metaKey is the member of a result's _meta that has the verdict.
const metaKey = "idempotency"

// verdictRepeated is that of a saved result that is given as a question.
const verdictRepeated idempotency.Verdict = "repeated"

type verdictMeta struct {
	Verdict idempotency.Verdict `json:"verdict"`
	ID      idempotency.ID      `json:"id,omitzero"`
	DoneAt  time.Time           `json:"doneAt,omitzero"`
}

// firstReply answers the attempt that went to the server.
func (c *toolCall) firstReply(out idempotency.Outcome) []byte {
	refuse := func(why error, detail string) []byte {
		return c.refusalReply(idempotency.NewError(why, out.ID, detail))
	}
	result := c.response.Get("result")
	switch {
	case out.Verdict == idempotency.VerdictUnknown && !out.Unexplained:
		return refuse(idempotency.ErrOutcomeUnknown, serversWords(c.response))
	case errors.Is(c.sendErr, mcpwire.ErrTooLarge):
		return refuse(idempotency.ErrResponseNotKept, "")
	case errors.Is(c.sendErr, errNotItsTurn):
		return refuse(idempotency.ErrRequestCanceled, "")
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

// replayReply gives the first result as it was, and one more line.
func (c *toolCall) replayReply(ctx context.Context, out idempotency.Outcome) []byte {
	at := out.DoneAt.UTC().Truncate(time.Second)
	line := "This call was already made, and ended at " + at.Format(time.RFC3339) + ". It was not repeated: this is the first result."
	if out.Verdict == idempotency.VerdictReconciled {
		line = "A check at " + at.Format(time.RFC3339) + " found that this was already done. It was not repeated."
	}
	ask := c.mustAsk(ctx, out)
	if ask {
		line = "Not run again: this same call was already made, and ended at " + at.Format(time.RFC3339) +
			". What follows was its result then, and things may have changed since. Carry on if that is enough."
	}
	switch {
	case c.repeats == RepeatsRun:
		line += " Only if it is meant to happen once more, call again."
	case c.repeatable():
		line += fmt.Sprintf(` Only if it is meant to happen once more, call again with the same arguments and "%s": "%s".`, repeatArgument, out.ID)
	}

	result, err := jsontree.Parse(out.Result.Body)
	if err == nil && string(out.Result.Meta) == metaRPCError && result.Kind() == jsontree.Object {
		failure := mcpwire.Edit(result, func(e *jsontree.Edits) {
			e.Set(result, "message", mcpwire.Quote(result.Get("message").Text()+"\n"+line))
		})
		return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"error":%s}`, c.m.ID.Raw(), failure)
	}
	if reply := c.taskReply(result, verdictMeta{out.Verdict, out.ID, at}); reply != nil {
		return reply
	}
	if !isToolResult(result) {
		result = textResult(string(out.Result.Body))
	}
	if ask {
		return c.resultReply(question(line, result), "", true, verdictMeta{verdictRepeated, out.ID, at})
	}
	// Clients refuse a success without the structured content that the tool promises,
	// which one from a look-up or an operator may lack. The model must see the line.
	isError := out.Result.Status >= 400 ||
		result.Get("structuredContent").Kind() == jsontree.Missing && c.definition(ctx).outputSchema
	return c.resultReply(result, line, isError, verdictMeta{out.Verdict, out.ID, at})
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
		return serverSaid + words
	}
	return ""
}

// withFailure has the refusal of an unknown outcome quote what the server said to the attempt that failed.
func (c *toolCall) withFailure(ctx context.Context, e *idempotency.Error) *idempotency.Error {
	if e.Is(idempotency.ErrOutcomeUnknown) {
		if info, err := c.g.guard.Lookup(ctx, e.ID); err == nil && info.Failure != nil && len(info.Failure.Body) > 0 {
			return idempotency.NewError(idempotency.ErrOutcomeUnknown, e.ID, serverSaid+strings.ToValidUTF8(string(info.Failure.Body), ""))
		}
	}
	return e
}

const serverSaid = "\nThe server said: "

func isToolResult(v jsontree.Value) bool {
	for _, name := range [...]string{"structuredContent", "resultType", "task", "isError"} {
		if v.Get(name).Kind() != jsontree.Missing {
			return true
		}
	}
	return v.Get("content").Kind() == jsontree.Array
}

func (c *toolCall) refusalReply(e *idempotency.Error) []byte {
	return c.resultReply(textResult(""), c.advice(e), true, verdictMeta{Verdict: idempotency.Verdict(e.Code), ID: e.ID})
}

func (c *toolCall) advice(e *idempotency.Error) string {
	person := "give a person this id: " + e.ID.String() + "."
	switch {
	case e.Is(idempotency.ErrInProgress):
		return "An earlier call with these arguments is still running, or may still take effect. It has not failed. " +
			fmt.Sprintf("Wait %v, then call again with the same arguments to get its result. Do not change them.", e.RetryAfter.Round(time.Second))
	case e.Is(idempotency.ErrOutcomeUnknown), e.Is(idempotency.ErrRecordUnreadable):
		advice := "The outcome of this action is unknown: it may have happened. Do not retry it, and do not reword it. " +
			"Check whether it happened, or " + person
		if c.lookedUp && !e.Is(idempotency.ErrRecordUnreadable) {
			advice = "The outcome of this action is not known yet: it may have happened. Call again with the same arguments: " +
				"that checks first, and does not do it twice. Do not reword it. If it stays unknown, " + person
		}
		if strings.HasPrefix(e.Detail, serverSaid) {
			advice += e.Detail
		}
		return advice
	case e.Is(idempotency.ErrResponseNotKept):
		return fmt.Sprintf("This call ran, but its result is larger than %d bytes or cannot be read. Do not repeat it. "+
			"Check what it did, or %s", c.g.cfg.MaxMessageBytes, person)
	case e.Is(idempotency.ErrCallerMismatch):
		return "Not run: the same call was made before with other credentials, and may have taken effect. " +
			"Do not reword it. Check whether it happened, or " + person
	case e.Is(idempotency.ErrRequestMismatch) && c.tool.Intent != nil:
		return "Not run: this same action was asked for before with different arguments, and may have taken effect. " +
			"Call with the first arguments to see its result. If it must be done differently, " + person
	case e.Is(idempotency.ErrRequestMismatch):
		return "Not run: this idempotency key was used before for a different tool or different arguments. " +
			"A different call needs a key of its own."
	case e.Is(idempotency.ErrRequestCanceled):
		return "Not run: the attempt that this call waited for had no effect. Call again with the same arguments."
	case e.RetryAfter > 0:
		return "Not run: a service that this call needs is unavailable (" + e.Code + "). Call again later with the same arguments."
	}
	return "Not run. " + e.Detail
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
