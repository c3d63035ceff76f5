package config_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/idemmcp"
)

func TestToolsAreRead(t *testing.T) {
	c, err := config.Parse("idem.yaml", []byte(`
mcp: {distrust_hints: true, repeat_of: false, window: 1h, max_message_bytes: 1MiB}
tools:
  send_email:
    intent: {fields: [to, order], ignore: [body]}
    is_error: none
    reconcile: {tool: find, arguments: {id: order}, found: messages}
    ttl: 30d
  find: {guard: never}
  count: {guard: always}
`))
	require.NoError(t, err)
	assert.Equal(t, idemmcp.Config{
		DistrustHints: true, NoRepeat: true, Window: time.Hour, MaxMessageBytes: 1 << 20,
		Tools: map[string]idemmcp.Tool{
			"send_email": {
				Intent:             &idempotency.Intent{Fields: []string{"to", "order"}, Ignore: []string{"body"}},
				Reconcile:          &idemmcp.Lookup{Tool: "find", Arguments: map[string]string{"id": "order"}, Found: "messages"},
				ErrorsHaveNoEffect: true, TTL: 30 * 24 * time.Hour,
			},
			"find":  {Mode: idemmcp.ModeExempt},
			"count": {Mode: idemmcp.ModeGuarded},
		},
	}, c.MCP)
}

func TestMistakesInToolsHaveTheirLines(t *testing.T) {
	_, err := config.Parse("idem.yaml", []byte(`tools:
  a: {guard: off}
  b: {read_before_write: true}
  c: {reconcile: {tool: find, arguments: {id: order}}}
`))
	assert.EqualError(t, err, `idem.yaml:2: tools.a.guard: want one of auto, always, never, but got "off"
idem.yaml:3: tools.b: read_before_write needs reconcile
idem.yaml:4: tools.c: a reconcile needs either list, or found, or both found_text and absent_text`)
}
