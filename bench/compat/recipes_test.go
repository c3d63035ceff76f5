package compat_test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryRecipeIsAnExcerptOfTestedCode(t *testing.T) {
	squeezed := func(path string) string {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		return strings.Join(strings.Fields(string(text)), " ")
	}
	paths, err := filepath.Glob("*_test.go")
	require.NoError(t, err)
	var code strings.Builder
	for _, path := range append(paths, "../../examples/webhook/main.go") {
		code.WriteString(squeezed(path))
	}
	recipes := regexp.MustCompile("```go (.*?) ```").FindAllStringSubmatch(squeezed("../../docs/recipes.md"), -1)
	require.NotEmpty(t, recipes)
	for _, recipe := range recipes {
		assert.True(t, strings.Contains(code.String(), recipe[1]), "no test has this recipe: %s", recipe[1])
	}
}
