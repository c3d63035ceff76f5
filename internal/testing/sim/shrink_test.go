package sim

import (
	"maps"
	"slices"
	"testing"
)

// shrink removes moves and faults from a plan, one at a time, for as long as it
// still shows the violation. It returns the smallest plan, and that plan's trace.
func shrink(t *testing.T, p plan, v violation) (plan, []string) {
	first := run(t, p, true)
	trace := first.trace
	p.only = map[string]bool{}
	for _, name := range first.faults {
		p.only[name.String()] = true
	}
	adopt := func(smaller plan) bool {
		h := run(t, smaller, true)
		_, broken := h.broken[v]
		if broken {
			p, trace = smaller, h.trace
		}
		return broken
	}
	for shrunk := true; shrunk; {
		shrunk = false
		for i := range slices.Backward(p.moves) {
			smaller := p
			smaller.moves = slices.Delete(slices.Clone(p.moves), i, i+1)
			shrunk = adopt(smaller) || shrunk
		}
		for _, name := range slices.Sorted(maps.Keys(p.only)) {
			smaller := p
			smaller.only = maps.Clone(p.only)
			delete(smaller.only, name)
			shrunk = adopt(smaller) || shrunk
		}
	}
	return p, trace
}
