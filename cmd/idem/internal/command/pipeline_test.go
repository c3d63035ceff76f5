package command

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAPipelineIsFoundAmongAnyQuotes(t *testing.T) {
	words := []string{"a", "||", "'.a | .b'", `"a|b"`, `\|`, `"it's"`, `'"'`, `"\"|"`, `'\'`, `"(|)"`, "a#b", "# it's a | b\n", `"$(a "|")"`, "`a`"}
	pipelines := []string{"a|b", "a |& b", "$(a | b)", `"$(a "c" | b)"`, "\"`a | b`\"", "(a | b)", "a || b | c"}
	rng := rand.New(rand.NewPCG(22, 6))
	some := func() (line string) {
		for range rng.IntN(5) {
			line += " " + words[rng.IntN(len(words))] + " "
		}
		return line
	}
	for range 2000 {
		before, after := some(), some()
		require.False(t, hasPipeline(before+after), before+after)
		line := before + pipelines[rng.IntN(len(pipelines))] + after
		require.True(t, hasPipeline(line), line)
		require.NotPanics(t, func() { hasPipeline(line[:rng.IntN(len(line))]) })
	}
}
