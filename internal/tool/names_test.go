package tool

import (
	"math/rand/v2"
	"path"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMatchAgreesWithPathMatch(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	word := func(letters string) string {
		b := make([]byte, rng.IntN(7))
		for i := range b {
			b[i] = letters[rng.IntN(len(letters))]
		}
		return string(b)
	}
	for range 50_000 {
		pattern, tool := word("ab*"), word("ab")
		want, err := path.Match(pattern, tool)
		require.NoError(t, err)
		require.Equal(t, want, MatchName(pattern, tool), "%q and %q", pattern, tool)
	}
}

func TestTheMostExactNameGoverns(t *testing.T) {
	names := slices.Values([]string{"*", "pay_*", "pay_invoice*", "pay_invoice", "*_off", "set_*"})
	for tool, want := range map[string]string{
		"pay_invoice": "pay_invoice", "pay_invoices": "pay_invoice*", "pay_tax": "pay_*", "set_off": "*_off", "a/b?": "*",
	} {
		got, _ := BestName(names, tool)
		assert.Equal(t, want, got)
	}
	_, found := BestName(slices.Values([]string{"pay-invoice"}), "pay_invoice")
	assert.False(t, found)
}
