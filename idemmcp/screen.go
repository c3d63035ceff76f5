package idemmcp

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"

	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
)

// This file decides which messages are not passed on, and what is said instead.

// screen reads a client's message, or returns the reply that refuses it. Nothing
// is passed on that a server might read as a tool call when we do not.
func screen(data []byte) (m mcpwire.Message, refusal []byte) {
	root, err := jsontree.Parse(data)
	if err != nil {
		return m, mcpwire.ErrorReply(mcpwire.SniffID(data, data), mcpwire.CodeParseError, fmt.Sprintf("The message was not passed on: %v.", err))
	}
	if root.Kind() == jsontree.Array {
		return mcpwire.Message{Root: root}, screenBatch(root)
	}
	if m, err = mcpwire.ReadMessage(root); err != nil {
		return m, mcpwire.ErrorReply(m.ID.Raw(), mcpwire.CodeInvalidRequest, fmt.Sprintf("The message was not passed on: %v.", err))
	}
	return m, nil
}

// screenBatch refuses a batch, whole, if it may hold a tool call.
func screenBatch(batch jsontree.Value) []byte {
	const why = "Nothing in this batch was passed on: send each tool call as a message of its own."
	var replies [][]byte
	harmless := true
	for item := range batch.Items() {
		m, err := mcpwire.ReadMessage(item)
		harmless = harmless && err == nil && m.Method != mcpwire.MethodCall
		if m.IsRequest() {
			replies = append(replies, mcpwire.ErrorReply(m.ID.Raw(), mcpwire.CodeInvalidRequest, why))
		}
	}
	switch {
	case harmless:
		return nil
	case replies == nil:
		return mcpwire.ErrorReply("", mcpwire.CodeInvalidRequest, why)
	}
	return fmt.Appendf(nil, "[%s]", bytes.Join(replies, []byte(",")))
}

func tooLargeReply(id string, limit int64) []byte {
	return mcpwire.ErrorReply(id, mcpwire.CodeInvalidRequest, fmt.Sprintf("The message was not passed on: it is larger than %d bytes.", limit))
}

// clientGoneReply answers a server's request that no client will see. It returns
// nil for any other message.
func clientGoneReply(v jsontree.Value) []byte {
	if id := v.Get("id"); !mcpwire.IsResponse(v) && id.Kind() != jsontree.Missing {
		return mcpwire.ErrorReply(id.Raw(), mcpwire.CodeInternalError, "The client is no longer there to answer.")
	}
	return nil
}

func (g *Guard) logUnreadable(ctx context.Context, data *mcpwire.Buffer) {
	g.cfg.Logger.LogAttrs(ctx, slog.LevelWarn, "idemmcp: dropped output of the server that is too large or is not JSON-RPC",
		slog.String("start", string(data.Data[:min(len(data.Data), 200)])))
}
