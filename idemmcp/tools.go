package idemmcp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/tool"
)

const (
	listTimeout  = 2 * time.Second
	maxListPages = 100

	maxRememberedTools = 10_000
)

// A definition is what we need to know of a tool as the server lists it.
type definition struct {
	readOnly     bool
	outputSchema string         // its JSON, if it has one
	ownRepeat    bool           // it has an argument named repeat_of
	unanswered   bool           // the server could not be asked
	denied       bool           // it does not let the caller in
	unlisted     bool           // its whole list lacks the tool
	inputSchema  jsontree.Value // only from a list of this call
	headers      []paramHeader
	hints        intent.Hints // only in Guard.hinted
}

func outputSchemaOf(entry jsontree.Value) string {
	if schema := entry.Get("outputSchema"); schema.Kind() == jsontree.Object {
		return schema.Raw()
	}
	return ""
}

func define(entry jsontree.Value) definition {
	return definition{
		headers:      paramHeaders(entry.Get("inputSchema"), nil),
		readOnly:     isTrue(entry.Get("annotations").Get("readOnlyHint")),
		outputSchema: outputSchemaOf(entry),
		ownRepeat:    entry.Get("inputSchema").Get("properties").Get(tool.RepeatArgument).Kind() != jsontree.Missing,
	}
}

// A toolMemory has the definitions last seen on one stdio connection, for when its
// server is too busy to list them. A nil one remembers nothing.
type toolMemory struct {
	mu    sync.Mutex
	tools map[string]definition
}

func (m *toolMemory) note(name string, d definition) {
	if m == nil {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.tools == nil || len(m.tools) >= maxRememberedTools {
		m.tools = map[string]definition{}
	}
	if d.outputSchema != "" {
		d.outputSchema = `{"not":{}}` // it could be large, so nothing fits until the server lists it again
	}
	m.tools[strings.Clone(name)] = d
}

func (m *toolMemory) recall(name string) definition {
	if m != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		if d, ok := m.tools[name]; ok {
			return d
		}
	}
	return definition{unanswered: true}
}

func (m *toolMemory) forget() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.tools = nil
}

// noteHints keeps what a schema says for the tool's calls. A retry must be read as its first call was,
// also if the server is then too busy to list its tools.
func (g *Guard) noteHints(name string, schema jsontree.Value) {
	g.hinted.note(name, definition{hints: tool.HintsOf(schema)})
}

// definition asks the server about the tool, once in each call: a list can differ
// by caller, and change without a word, and a stale "read-only" would let a write through.
func (c *toolCall) definition(ctx context.Context) definition {
	if c.listed == nil {
		c.listed = new(c.findTool(ctx, c.name))
	}
	return *c.listed
}

func (c *toolCall) findTool(ctx context.Context, name string) definition {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	members, wellFormed := "", true // only a list that keeps to the protocol can rule a tool out
	for range maxListPages {
		page, err := c.ask(ctx, mcpwire.MethodList, "", members)
		if errors.Is(err, errDenied) {
			return definition{unanswered: true, denied: true}
		} else if err != nil {
			c.g.cfg.Logger.LogAttrs(ctx, slog.LevelDebug, "idemmcp: the server did not list its tools", slog.Any("error", err))
			return c.who.memory.recall(name)
		}
		c.g.checkNames(ctx, c.m, page)
		var found *definition
		wellFormed = wellFormed && page.Get("tools").Kind() == jsontree.Array
		for entry := range page.Get("tools").Items() {
			wellFormed = wellFormed && entry.Get("inputSchema").Kind() == jsontree.Object
			d, listed := define(entry), entry.Get("name").Text()
			if c.who.memory.note(listed, d); listed == name {
				d.inputSchema = entry.Get("inputSchema")
				c.g.noteHints(name, d.inputSchema)
				found = &d
			}
		}
		if found != nil {
			return *found
		}
		next := `"cursor":` + page.Get("nextCursor").Raw() + ","
		if !hasNextPage(c.m, page) {
			return definition{unlisted: wellFormed}
		}
		if next == members {
			break
		}
		members = next
	}
	return definition{}
}

// hasNextPage reads a list's cursor in the protocol version of m. Older servers end a
// list with an empty one. Since 2026-07-28 it is one like any other.
func hasNextPage(m *mcpwire.Message, page jsontree.Value) bool {
	cursor := page.Get("nextCursor")
	return cursor.Kind() == jsontree.String && (cursor.Text() != "" || m.IsModern())
}

// ask makes a request of our own in the caller's name, and returns its result.
// members are those of its params, each with a comma after it.
func (c *toolCall) ask(ctx context.Context, method, name, members string) (jsontree.Value, error) {
	meta := []byte("{}")
	if v := c.m.Params.Get("_meta"); v.Kind() == jsontree.Object {
		meta = mcpwire.Edit(v, func(e *jsontree.Edits) {
			e.Remove(v.Get("progressToken"))
			e.Remove(v.Get(keyMember))
		})
	}
	req := request{id: mcpwire.NewPrivateID(c.m.ID), method: method, tool: name}
	req.body = fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"method":"%s","params":{%s"_meta":%s}}`, req.id, method, members, meta)
	if method == mcpwire.MethodCall && c.who.header.Get("Mcp-Method") != "" {
		sent, _ := jsontree.Parse(req.body) // it is made of values that were parsed
		req.params = http.Header{}
		for _, p := range c.findTool(ctx, name).headers {
			p.set(req.params, sent.Get("params").Get("arguments"))
		}
	}
	response, err := c.up.send(ctx, req)
	if result := response.Get("result"); err != nil || result.Kind() == jsontree.Object {
		return result, err
	}
	return jsontree.Value{}, fmt.Errorf("the server answered %s with the error %.200q", method, response.Get("error").Get("message").Text())
}

// listTools passes on a client's tools/list, and offers repeat_of in the answer.
func (g *Guard) listTools(ctx context.Context, up upstream, who caller, m *mcpwire.Message) []byte {
	req := request{id: mcpwire.NewPrivateID(m.ID)}
	req.body = mcpwire.Edit(m.Root, func(e *jsontree.Edits) { e.Replace(m.ID, []byte(req.id)) })
	response, err := up.send(ctx, req)
	switch {
	case errors.Is(err, mcpwire.ErrTooLarge):
		return mcpwire.ErrorReply(m.ID.Raw(), mcpwire.CodeInternalError, fmt.Sprintf("The list of tools is larger than %d bytes.", g.cfg.MaxMessageBytes))
	case err != nil:
		return mcpwire.ErrorReply(m.ID.Raw(), mcpwire.CodeInternalError, "The server did not answer.")
	}
	g.checkNames(ctx, m, response.Get("result"))
	if g.anyShadow {
		g.shadows.noteTools(response)
	}
	return mcpwire.Edit(response, func(e *jsontree.Edits) {
		e.Set(response, "id", []byte(m.ID.Raw()))
		for entry := range response.Get("result").Get("tools").Items() {
			d, name, schema := define(entry), entry.Get("name").Text(), entry.Get("inputSchema")
			who.memory.note(name, d)
			g.noteHints(name, schema)
			if !g.guards(name, func() bool { return d.readOnly }) || !g.offersRepeat(g.tool(name)) || d.ownRepeat || g.tool(name).Shadow {
				continue
			}
			if properties := schema.Get("properties"); properties.Kind() == jsontree.Object {
				e.Set(properties, tool.RepeatArgument, []byte(repeatSchema))
			} else if schema.Kind() == jsontree.Object {
				e.Set(schema, "properties", []byte(`{"`+tool.RepeatArgument+`":`+repeatSchema+`}`))
			}
		}
	})
}
