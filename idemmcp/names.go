package idemmcp

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/tool"
)

// toolNames ties the names in the config to the server's tools.
type toolNames struct {
	patterns []string

	mu       sync.Mutex
	unlisted []string // those that no list has shown so far, and nobody has been told of
}

func (n *toolNames) init(tools map[string]Tool) {
	n.unlisted = slices.Sorted(maps.Keys(tools))
	n.patterns = slices.DeleteFunc(slices.Clone(n.unlisted), func(name string) bool { return !strings.Contains(name, "*") })
}

// tool returns the settings of the tool with this name.
func (g *Guard) tool(name string) Tool {
	if t, ok := g.cfg.Tools[name]; ok {
		return t
	}
	if pattern, ok := tool.BestName(slices.Values(g.names.patterns), name); ok {
		return g.cfg.Tools[pattern]
	}
	return Tool{}
}

// checkNames reads a page of the server's list. At the last one it warns, once, of
// each configured name that governs no tool.
func (g *Guard) checkNames(ctx context.Context, m *mcpwire.Message, page jsontree.Value) {
	n := &g.names
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(n.unlisted) == 0 || page.Get("tools").Kind() != jsontree.Array {
		return
	}
	for item := range page.Get("tools").Items() {
		listed := item.Get("name").Text()
		n.unlisted = slices.DeleteFunc(n.unlisted, func(name string) bool { return tool.MatchName(name, listed) })
	}
	if hasNextPage(m, page) {
		return
	}
	for _, name := range n.unlisted {
		g.cfg.Logger.LogAttrs(ctx, slog.LevelWarn, "idemmcp: the config names a tool that the server does not list, so its settings guard nothing",
			slog.String("tool", name))
	}
	n.unlisted = nil
}
