package report

import (
	"slices"
	"strings"
	"unicode"
)

// An intent replays a read as it does a write, so that a read after a payment would still say
// "unpaid". The journal has only hashes, so these names are a guess at the paths that carry
// reads. All that the guess does is leave a rule for a person to put in force.
var (
	readingPaths = []string{"graphql", "gql", "rpc", "jsonrpc", "search", "query", "list", "find", "get", "lookup", "status"}

	// protocolFields are those of GraphQL and JSON-RPC, whose one path carries every call.
	protocolFields = []string{"query", "operationname", "jsonrpc", "extensions.persistedquery.sha256hash"}

	// choosingFields may choose the action, if their values differ.
	choosingFields = []string{"action", "cmd", "command", "function", "method", "op", "operation"}
)

// signOfReads returns what suggests that a route carries reads too, or "" if nothing does.
func signOfReads(g *group, names *names) string {
	if g.kind != Route {
		return "" // a tool that only reads is not guarded
	}
	_, path, _ := strings.Cut(g.name, " ")
	for word := range strings.FieldsFuncSeq(strings.ToLower(path), func(c rune) bool { return !unicode.IsLetter(c) }) {
		if slices.Contains(readingPaths, word) {
			return word
		}
	}
	type seen struct {
		chooses bool
		value   uint64
	}
	first := map[nameID]seen{}
	for _, w := range g.writes {
		for _, f := range w.fields {
			was, met := first[f.name()]
			if !met {
				name := strings.ToLower(names.text[f.name()])
				if slices.Contains(protocolFields, name) {
					return names.text[f.name()]
				}
				first[f.name()] = seen{slices.Contains(choosingFields, name), f.value()}
			} else if was.chooses && was.value != f.value() {
				return names.text[f.name()]
			}
		}
	}
	return ""
}
