package idemmcp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	// A server that is busy, or slow to list its tools, has them all guarded.
	listTimeout  = 2 * time.Second
	maxListPages = 100
)

// A definition is a tool as the server lists it, or zero if it does not.
type definition struct{ jsontree.Value }

func (d definition) isReadOnly() bool { return isTrue(d.Get("annotations").Get("readOnlyHint")) }

func (d definition) hasOutputSchema() bool { return d.Get("outputSchema").Kind() == jsontree.Object }

func (d definition) hasArgument(name string) bool {
	return d.Get("inputSchema").Get("properties").Get(name).Kind() != jsontree.Missing
}

// definition asks the server about the tool, once in a call. Nothing is kept for
// later calls: a list can differ by caller, and change without a word, and a
// stale "read-only" would let a write through.
func (c *toolCall) definition(ctx context.Context) definition {
	if c.listed == nil {
		c.listed = new(c.findTool(ctx, c.name))
	}
	return *c.listed
}

func (c *toolCall) findTool(ctx context.Context, name string) definition {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	members := ""
	for range maxListPages {
		page, err := c.ask(ctx, methodList, "", members)
		if err != nil {
			c.g.cfg.Logger.LogAttrs(ctx, slog.LevelDebug, "idemmcp: the server did not list its tools", slog.Any("error", err))
			break
		}
		for tool := range page.Get("tools").Items() {
			if tool.Get("name").Text() == name {
				return definition{tool}
			}
		}
		cursor := page.Get("nextCursor")
		if cursor.Kind() != jsontree.String || cursor.Text() == "" {
			break
		}
		members = `"cursor":` + cursor.Raw() + ","
	}
	return definition{}
}

// ask makes a request of our own in the caller's name, and returns its result.
// members are those of its params, each with a comma after it.
func (c *toolCall) ask(ctx context.Context, method, tool, members string) (jsontree.Value, error) {
	meta := []byte("{}")
	if v := c.m.params.Get("_meta"); v.Kind() == jsontree.Object {
		meta = edit(v, func(e *jsontree.Edits) {
			e.Remove(v.Get("progressToken"))
			e.Remove(v.Get(keyMember))
		})
	}
	req := request{id: newPrivateID(), method: method, tool: tool}
	req.body = fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"method":"%s","params":{%s"_meta":%s}}`, req.id, method, members, meta)
	response, err := c.up.send(ctx, req)
	if result := response.Get("result"); err != nil || result.Kind() == jsontree.Object {
		return result, err
	}
	return jsontree.Value{}, fmt.Errorf("the server answered %s with the error %.200q", method, response.Get("error").Get("message").Text())
}

// listTools passes on a client's tools/list, and offers repeat_of in the answer.
func (g *Guard) listTools(ctx context.Context, up upstream, m *message) []byte {
	req := request{id: newPrivateID()}
	req.body = edit(m.root, func(e *jsontree.Edits) { e.Replace(m.id, []byte(req.id)) })
	response, err := up.send(ctx, req)
	switch {
	case errors.Is(err, errTooLarge):
		return errorReply(m.id.Raw(), codeInternalError, fmt.Sprintf("The list of tools is larger than %d bytes.", g.cfg.MaxMessageBytes))
	case err != nil:
		return errorReply(m.id.Raw(), codeInternalError, "The server did not answer.")
	}
	return edit(response, func(e *jsontree.Edits) {
		e.Set(response, "id", []byte(m.id.Raw()))
		for tool := range response.Get("result").Get("tools").Items() {
			d, name, schema := definition{tool}, tool.Get("name").Text(), tool.Get("inputSchema")
			if !g.guards(name, d.isReadOnly) || !g.repeatable(name) || d.hasArgument(repeatArgument) {
				continue
			}
			if properties := schema.Get("properties"); properties.Kind() == jsontree.Object {
				e.Set(properties, repeatArgument, []byte(repeatSchema))
			} else if schema.Kind() == jsontree.Object {
				e.Set(schema, "properties", []byte(`{"`+repeatArgument+`":`+repeatSchema+`}`))
			}
		}
	})
}
