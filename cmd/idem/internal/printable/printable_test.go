package printable_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

func TestOnlyWhatATerminalWouldActOnIsEscaped(t *testing.T) {
	for in, want := range map[string]string{
		`Zoë's "A-7" 請求`:       `Zoë's "A-7" 請求`,
		"a\x1b[2J\r\n\tb":      `a\x1b[2J\r\n\tb`,
		"\u202e\u009b\xff\x7f": `\u202e\u009b\xff\x7f`,
	} {
		assert.Equal(t, want, printable.String(in))
	}
}
