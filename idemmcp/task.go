package idemmcp

import (
	"fmt"

	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
)

// taskReply replays a result that is a task's handle, and returns nil for any other.
// A handle has one form on 2025-11-25 and another since, and a client knows only its own.
func (c *toolCall) taskReply(result jsontree.Value, meta verdictMeta) []byte {
	id := result.Get("task").Get("taskId")
	known := !c.m.IsModern() && c.m.Params.Get("task").Kind() == jsontree.Object
	if result.Get("resultType").Text() == "task" {
		extensions := c.m.Params.Get("_meta").Get("io.modelcontextprotocol/clientCapabilities").Get("extensions")
		id, known = result.Get("taskId"), extensions.Get("io.modelcontextprotocol/tasks").Kind() == jsontree.Object
	} else if result.Get("content").Kind() == jsontree.Array {
		return nil // a tool's result, whatever else it has
	}
	switch {
	case id.Kind() != jsontree.String:
		return nil
	case known:
		handle := mcpwire.Edit(result, func(e *jsontree.Edits) { setVerdict(e, result, meta) })
		return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"result":%s}`, c.m.ID.Raw(), handle)
	}
	return c.resultReply(textResult(""), fmt.Sprintf("This call was already made, and started the task %s, which this client cannot follow. "+
		"It was not repeated. Do not reword it. Check how the task ended, or give a person this id: %s.", id.Raw(), meta.ID), true, meta)
}
