package effect

import (
	"regexp"
	"slices"
	"strings"
)

// OfRPCError returns what a JSON-RPC error says of a call of this tool.
func OfRPCError(code int, message, tool string) Effect {
	return first(MCP, func(r *Rule) bool {
		return slices.Contains(r.RPCCodes, code) && (!r.Worded || comesBefore(message, tool)) &&
			(r.Effect != None || !innerCall.MatchString(message))
	})
}

// innerCall is how the Go SDK reports a call that the tool itself made. A tool that
// returns such an error sends that call's code as its own.
var innerCall = regexp.MustCompile(`\bcalling "[A-Za-z/]+": `)

// sdkPrefix starts each error of the TypeScript SDK's first version. One that is
// passed on from an inner call has it twice.
var sdkPrefix = regexp.MustCompile(`^MCP error -\d+: `)

// comesBefore reports whether a message is one that servers send before they start
// this tool. Python's "Invalid request parameters" and FastMCP's "Invalid params" are
// not among them: those are also made of an exception that the tool raised.
func comesBefore(message, tool string) bool {
	message = sdkPrefix.ReplaceAllString(message, "")
	whole := []string{
		"Unknown tool: " + tool,                                                                        // the specification
		`unknown tool "` + tool + `"`,                                                                  // Go
		"Tool " + tool + " not found", "Tool " + tool + " disabled", "Invalid or expired requestState", // TypeScript
	}
	starts := []string{
		"handling 'tools/call': invalid params: unmarshaling ", "invalid _meta field ", "missing or invalid _meta field ", // Go
		"Invalid tools/call request: ", "Invalid arguments for tool " + tool + ": ", // TypeScript
		"Input validation error: Invalid arguments for tool " + tool + ": ",
	}
	return slices.Contains(whole, message) || slices.ContainsFunc(starts, func(s string) bool { return strings.HasPrefix(message, s) })
}
