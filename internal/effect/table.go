// Package effect is the one table of what an answer says of a write's effect when
// nobody has said otherwise. Every front asks it before it frees a key, or tells a
// caller that nothing happened. A test holds docs/guarantee.md to it.
package effect

import (
	"slices"
)

// An Effect has the values of the root package's. Zero means that no rule applies.
type Effect uint8

// The effects.
const (
	Done Effect = iota + 1
	None
	Unknown
)

// A Front is a set of places in which an answer is read.
type Front uint8

// The fronts. A route under an intent is Intent as well as Middleware or Proxy, and perhaps IntentWithLookUp.
const (
	Middleware Front = 1 << iota
	Proxy
	Intent
	MCP
	Client
	IntentWithLookUp

	relays = Middleware | Proxy | MCP // the guards that can have another guard behind them
)

// A Rule gives one effect to some answers, which are of one kind.
type Rule struct {
	Statuses []int    // HTTP statuses, or 4 for any 4xx
	Refusals []string // values of Idempotency-Error
	RPCCodes []int    // JSON-RPC errors

	In     Front
	Effect Effect
	Why    string
}

// Table has every rule. The first that applies counts.
var Table = []Rule{
	{
		Refusals: []string{
			"key_missing", "key_invalid", "intent_invalid", "body_unreadable", "request_too_large", "scope_missing", "nested_transaction",
			"upstream_unreachable", "store_unavailable", "journal_unavailable", "reconcile_failed", "shutting_down", "request_canceled",
		},
		In: relays | Client, Effect: None, Why: "a guard did not start the work, or rolled it back",
	},
	{
		Refusals: []string{"in_progress", "request_mismatch", "caller_mismatch"},
		In:       Middleware | Proxy, Effect: None, Why: "a guard did not run this request, and holds the key itself",
	},
	{
		Refusals: []string{"outcome_unknown", "commit_unknown", "interrupted", "record_unreadable"},
		In:       relays, Effect: Unknown, Why: "a guard says that it may have happened",
	},
	{
		Refusals: []string{"response_not_kept"},
		In:       Middleware | Proxy, Effect: Done, Why: "a guard says that it ran",
	},
	{
		Statuses: []int{307, 308},
		In:       relays | Client, Effect: None, Why: "the request is to be sent elsewhere",
	},
	{
		Statuses: []int{401, 403, 421, 425, 429},
		In:       Proxy | Intent | MCP | Client, Effect: None, Why: "servers send these before they act",
	},
	{
		Statuses: []int{444, 460, 499},
		In:       Proxy | Intent | MCP | Client, Effect: Unknown, Why: "a gateway lost its client or its connection, and the work may have gone on",
	},
	{
		Statuses: []int{502, 504, 520, 521, 522, 523, 524},
		In:       Proxy, Effect: Unknown, Why: "a gateway got no answer",
	},
	{
		Statuses: []int{408, 409},
		In:       IntentWithLookUp, Effect: Unknown, Why: "the look-up can tell whether this attempt or another did the work",
	},
	{
		Statuses: []int{408, 409},
		In:       Intent, Effect: Done, Why: "this attempt or another may have done the work",
	},
	{
		Statuses: []int{408, 409},
		In:       MCP | Client, Effect: Unknown, Why: "the same, with no result to save",
	},
	{
		Statuses: []int{4},
		In:       Intent | MCP | Client, Effect: None, Why: "the request was turned down, and under a derived key its correction has no other key to take",
	},
	{
		RPCCodes: []int{-32020, -32021, -32022, -32042},
		In:       MCP, Effect: None, Why: "the protocol has the client put something right and call again",
	},
	{
		RPCCodes: []int{-32000, -32001, -32800},
		In:       MCP, Effect: Unknown, Why: "a gateway's lost connection, timeout or cancellation",
	},
}

// OfResponse returns what an HTTP response says. refusal is its Idempotency-Error
// header. A guard's word counts before the status, and a code that is newer than
// this table frees nothing.
func OfResponse(in Front, status int, refusal string) Effect {
	switch {
	case status < 300:
		return 0
	case status >= 400 && refusal != "":
		return first(in, func(r *Rule) bool { return slices.Contains(r.Refusals, refusal) })
	}
	return first(in, func(r *Rule) bool {
		return slices.Contains(r.Statuses, status) || slices.Contains(r.Statuses, status/100)
	})
}

// OfRPCError returns what the code of a JSON-RPC error says of a tool call. -32700 and
// -32600 to -32602 say nothing, as SDKs also send them for a tool that has run.
func OfRPCError(code int) Effect {
	return first(MCP, func(r *Rule) bool { return slices.Contains(r.RPCCodes, code) })
}

func first(in Front, matches func(*Rule) bool) Effect {
	for i := range Table {
		if r := &Table[i]; r.In&in != 0 && matches(r) {
			return r.Effect
		}
	}
	return 0
}
