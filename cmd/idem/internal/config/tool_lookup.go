package config

import (
	"maps"
	"slices"
	"strconv"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/effect/lookup"
)

// lookup reads a tool's reconcile, once its intent is known.
func (d *decoder) lookup(n node, in *idempotency.Intent) *idemmcp.Lookup {
	l := new(idemmcp.Lookup)
	d.mapping(n, readers{
		"tool":        into(&l.Tool, d.text),
		"arguments":   into(&l.Arguments, d.paths),
		"list":        into(&l.List, d.text),
		"where":       into(&l.Where, d.paths),
		"more":        into(&l.More, d.text),
		"found":       into(&l.Found, d.text),
		"found_text":  into(&l.FoundText, d.text),
		"absent_text": into(&l.AbsentText, d.text),
	})
	if in != nil {
		asked := slices.Concat(slices.Sorted(maps.Values(l.Arguments)), slices.Sorted(maps.Values(l.Where)))
		d.warnOfOmitted(n, lookup.Unasked(asked, in.Fields, in.Headers))
	}
	return l
}

func (d *decoder) paths(n node) map[string]string {
	paths := map[string]string{}
	d.entries(n, maxEntries, func(name string, path node) { paths[name] = d.text(path) })
	return paths
}

// errorEffects reads what a tool's JSON-RPC errors mean.
func (d *decoder) errorEffects(n node) map[int]idempotency.Effect {
	effects := map[int]idempotency.Effect{}
	d.entries(n, maxEntries, func(key string, value node) {
		code, err := strconv.Atoi(key)
		if err != nil || strconv.Itoa(code) != key {
			d.failf(value, "want a JSON-RPC error code, such as -32603")
		}
		effects[code] = d.effect(value)
	})
	return effects
}
