package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/idemmcp"
)

func TestToolsErrorsAndListAreRead(t *testing.T) {
	c, err := config.Parse("idem.yaml", []byte(`tools:
  send:
    is_error: unknown
    effect: {-32603: unknown, 0: none}
    reconcile: {tool: outbox, list: mail, where: {to.address: to}, more: next}
`))
	require.NoError(t, err)
	assert.Empty(t, c.Warnings)
	assert.Equal(t, idemmcp.Tool{
		ErrorsAreUnknown: true,
		Effects:          map[int]idempotency.Effect{-32603: idempotency.EffectUnknown, 0: idempotency.EffectNone},
		Reconcile:        &idemmcp.Lookup{Tool: "outbox", List: "mail", Where: map[string]string{"to.address": "to"}, More: "next"},
	}, c.MCP.Tools["send"])
}

func TestToolsLookUpThatOmitsAFieldLoadsWithAWarning(t *testing.T) {
	c, err := config.Parse("idem.yaml", []byte(`tools:
  send:
    reconcile: {tool: find, arguments: {id: order}, found: mail}
    intent: {fields: [to, order.number], ignore: [body]}
`))
	require.NoError(t, err)
	assert.Regexp(t, `^idem.yaml:3: reconcile: does not ask by the intent's \["to"\].*never "found".*$`,
		config.MistakesError(c.Warnings).Error())
}

func TestMistakesInAToolsErrorsAndList(t *testing.T) {
	for settings, want := range map[string]string{
		`effect: {5xx: none}`:                             "want a JSON-RPC error code",
		`effect: {-32603: maybe}`:                         "want done, none or unknown",
		`reconcile: {tool: f, list: mail, where: {a: b}}`: `add more: "none"`,
		`intent: {ignore: [b]}, reconcile: {tool: f, found: id, arguments: {a: b.c}}`: `asks by ["b.c"], which the intent ignores`,
		`reconcile: {tool: f, list: mail}`:                                            "arguments and where are empty",
		`reconcile: {tool: f, found: mail, where: {a: b}}`:                            "where and more need list",
		`reconcile: {tool: f, list: a, found: a, where: {a: b}}`:                      "either list, or found",
		`reconcile: {tool: f, list: mail, where: {a: "b..c"}}`:                        "want a dotted path",
	} {
		_, err := config.Parse("idem.yaml", []byte("tools: {send: {"+settings+"}}"))
		assert.ErrorContains(t, err, want)
	}
}
