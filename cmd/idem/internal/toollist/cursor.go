package toollist

import (
	"context"
	"encoding/json"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// Since 2026-07-28 an empty cursor is one like any other, but the SDK can neither
// tell it from none nor send it. So the SDK is shown standIn in its place.
const emptyCursor, standIn = `""`, `"idem-empty-cursor"`

type emptyCursors struct{ mcp.Transport }

func (t emptyCursors) Connect(ctx context.Context) (mcp.Connection, error) {
	conn, err := t.Transport.Connect(ctx)
	if err != nil {
		return nil, err
	}
	return emptyCursorConn{conn}, nil
}

type emptyCursorConn struct{ mcp.Connection }

func (c emptyCursorConn) Read(ctx context.Context) (jsonrpc.Message, error) {
	m, err := c.Connection.Read(ctx)
	if response, ok := m.(*jsonrpc.Response); ok {
		response.Result = swapMember(response.Result, "nextCursor", emptyCursor, standIn)
	}
	return m, err
}

func (c emptyCursorConn) Write(ctx context.Context, m jsonrpc.Message) error {
	if request, ok := m.(*jsonrpc.Request); ok {
		request.Params = swapMember(request.Params, "cursor", standIn, emptyCursor)
	}
	return c.Connection.Write(ctx, m)
}

func swapMember(object json.RawMessage, name, from, to string) json.RawMessage {
	v, err := jsontree.Parse(object)
	if err != nil || v.Get(name).Raw() != from {
		return object
	}
	var e jsontree.Edits
	e.Replace(v.Get(name), []byte(to))
	swapped, _ := e.Apply(v) // the member is there, and to is JSON
	return swapped
}
