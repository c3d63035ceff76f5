// Package tool decides what becomes of a model's call of a tool, whatever protocol carries it.
package tool

import (
	"iter"
	"strings"
)

// MatchName reports whether pattern covers tool. In a pattern, * stands for any text.
func MatchName(pattern, tool string) bool {
	head, pattern, open := strings.Cut(pattern, "*")
	tool, ok := strings.CutPrefix(tool, head)
	if !ok || !open {
		return ok && tool == ""
	}
	for {
		part, rest, open := strings.Cut(pattern, "*")
		if !open {
			return strings.HasSuffix(tool, part)
		}
		if _, tool, ok = strings.Cut(tool, part); !ok {
			return false
		}
		pattern = rest
	}
}

// BestName returns the name that governs tool: its own, or else the pattern that
// spells out most of it, and of several the first in byte order.
func BestName(names iter.Seq[string], tool string) (best string, found bool) {
	most := -1
	for name := range names {
		if name == tool {
			return name, true
		}
		spelled := len(name) - strings.Count(name, "*")
		if (spelled > most || spelled == most && name < best) && MatchName(name, tool) {
			best, most = name, spelled
		}
	}
	return best, most >= 0
}
