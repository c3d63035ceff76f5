package history

import (
	"strconv"

	"github.com/idempotency/idempotency/cmd/idem/internal/serve"
)

// HasStatus reports whether the callers of a front see an HTTP status. For a function,
// a tool or a command, the status that is stored only tells success from failure.
func HasStatus(front string) bool {
	switch front {
	case "do", "step", serve.Front, "run", "mcp":
		return false
	}
	return true
}

// WithStatus returns words such as " with status 201", or none for a front without [HasStatus].
func WithStatus(front string, status int) string {
	if !HasStatus(front) {
		return ""
	}
	return " with status " + strconv.Itoa(status)
}
