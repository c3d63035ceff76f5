package tool_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/tool"
)

func TestOnlyASchemaThatCanBeUsedRefusesArguments(t *testing.T) {
	for more, refuses := range map[string]bool{
		`"type":"object"`: true,
		`"$schema":"http://json-schema.org/draft-07/schema#"`:   true,
		`"$ref":"#/$defs/a","$defs":{"a":{}}`:                   true,
		`"$schema":"http://json-schema.org/draft-04/schema#"`:   false,
		`"$ref":"#/$defs/a","$defs":{"a":{"$ref":"#/$defs/a"}}`: false,
		`"$ref":"#"`:          false,
		`"$ref":"other.json"`: false,
		`"pattern":"(?=a)"`:   false,
		`"multipleOf":0.01`:   false,
	} {
		schema, err := jsontree.Parse([]byte(`{"required":["to"],` + more + `}`))
		require.NoError(t, err)
		assert.Equal(t, refuses, tool.CheckArguments(schema, nil) != nil, more)
		assert.NoError(t, tool.CheckArguments(schema, []byte(`{"to":1}`)), more)
	}
}
