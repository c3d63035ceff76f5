package mcpwire_test

import (
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/mcpwire"
)

func TestLinesReadTheSameHoweverTheyArrive(t *testing.T) {
	text := `{"id":1,"result":{}}` + "\n \r\n" + `{"result":{"a":"` + strings.Repeat("x", 5000) + `"},"id":2}` + "\n" + `{"id":3,"result":{}}`
	for _, r := range []io.Reader{strings.NewReader(text), iotest.OneByteReader(strings.NewReader(text))} {
		var ids []string
		var over []bool
		require.NoError(t, mcpwire.EachLine(r, 1000, func(line *mcpwire.Buffer) {
			ids, over = append(ids, line.ID()), append(over, line.Over)
		}))
		assert.Equal(t, []string{"1", "2", "3"}, ids)
		assert.Equal(t, []bool{false, true, false}, over)
	}
}
