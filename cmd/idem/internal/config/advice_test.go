package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestAnInvisibleCharacterIsNamedOnlyWhereItBreaksTheFile(t *testing.T) {
	for text, want := range map[string]string{
		"scope:\n\theader: X-Tenant\n":                       "c:2: not valid YAML: column 1 has a tab",
		"scope:\n  header:\u00a0X-Tenant\n  trusted: true\n": "c:2: not valid YAML: column 10 has a no-break space",
		"# a\tb\nscope: single\u200b\n":                      "c:2: not valid YAML: column 14 has an unusual or invisible space (U+200B)",
	} {
		_, err := config.Parse("c", []byte(text))
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "c:1: not valid YAML: column")
	}
	_, err := config.Parse("c", []byte("scope:\tsingle # a\u00a0b\n"))
	assert.NoError(t, err)
}

func TestAListWithNoMoreIsWarnedOf(t *testing.T) {
	for more, warnings := range map[string]int{"": 1, ", more: next": 0} {
		c, err := config.Parse("c", []byte(`{scope: single, routes: [{match: POST /p, intent: {fields: [n]}, reconcile: {get: "/p?n={n}", list: data`+more+`}}]}`))
		require.NoError(t, err)
		assert.Len(t, c.Warnings, warnings)
	}
}
