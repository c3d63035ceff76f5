// Package agents plays scripted episodes of a model that retries through idem mcp,
// and counts what goes wrong. docs/agent-benchmark.md has the method and the results.
package agents
