package idemmcp

import (
	"encoding/base64"
	"net/http"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	paramHeaderPrefix = "Mcp-Param-"

	// maxParamDepth bounds how deep in a tool's arguments a header's value may lie.
	maxParamDepth = 16
)

// A paramHeader is an argument that a call must repeat in a header, from 2026-07-28 on.
type paramHeader struct {
	name string
	path []string
}

// paramHeaders finds the properties that a schema marks with x-mcp-header.
func paramHeaders(schema jsontree.Value, path []string) (found []paramHeader) {
	if len(path) == maxParamDepth {
		return nil
	}
	for name, property := range schema.Get("properties").Members() {
		path := append(slices.Clip(path), strings.Clone(name))
		if header := property.Get("x-mcp-header").Text(); header != "" {
			found = append(found, paramHeader{paramHeaderPrefix + header, path})
		}
		found = append(found, paramHeaders(property, path)...)
	}
	return found
}

func (p paramHeader) set(h http.Header, args jsontree.Value) {
	for _, name := range p.path {
		args = args.Get(name)
	}
	switch raw := args.Raw(); {
	case args.Kind() == jsontree.String:
		h.Set(p.name, headerValue(args.Text()))
	case args.Kind() == jsontree.Number, raw == "true", raw == "false":
		h.Set(p.name, strings.TrimSuffix(raw, ".0"))
	}
}

// headerValue wraps text that a header cannot carry as it is, or that looks wrapped.
func headerValue(text string) string {
	const prefix, suffix = "=?base64?", "?="
	if strings.ContainsFunc(text, func(r rune) bool { return r < ' ' || r > '~' }) || text != strings.TrimSpace(text) ||
		strings.HasPrefix(text, prefix) && strings.HasSuffix(text, suffix) {
		return prefix + base64.StdEncoding.EncodeToString([]byte(text)) + suffix
	}
	return text
}
