// Package toolname matches tools with the names in a config, where * stands for any text.
package toolname

import (
	"iter"
	"strings"
)

// Match reports whether pattern covers tool.
func Match(pattern, tool string) bool {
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

// Best returns the name that governs tool: its own, or else the pattern that
// spells out most of it, and of several the first in byte order.
func Best(names iter.Seq[string], tool string) (best string, found bool) {
	most := -1
	for name := range names {
		if name == tool {
			return name, true
		}
		spelled := len(name) - strings.Count(name, "*")
		if (spelled > most || spelled == most && name < best) && Match(name, tool) {
			best, most = name, spelled
		}
	}
	return best, most >= 0
}
