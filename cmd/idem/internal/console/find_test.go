package console

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

func TestFieldsAreReadAsTheyAreWritten(t *testing.T) {
	random, alphabet := rand.New(rand.NewPCG(1, 2)), []rune("ab7 =\"\\'`\n\té\u202e")
	text := func(most int) string {
		runes := make([]rune, random.IntN(most))
		for i := range runes {
			runes[i] = alphabet[random.IntN(len(alphabet))]
		}
		return string(runes)
	}
	for range 5000 {
		want := map[string]string{}
		for range 1 + random.IntN(3) {
			want[text(4)] = text(6)
		}
		got, err := parseFields(operator.FieldsText(want))
		require.NoError(t, err, "%q", want)
		require.Equal(t, want, got)

		if fields, err := parseFields(text(12)); err == nil {
			require.NotEmpty(t, fields)
		}
	}
}

func TestFieldsAreReadAsPeopleTypeThem(t *testing.T) {
	got, err := parseFields(" supplier = Acme Corp  invoice=A-7== ")
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"supplier": "Acme Corp", "invoice": "A-7=="}, got)
	for _, text := range []string{"", "A-7", "invoice=", "=A-7", "a=1 a=2"} {
		_, err := parseFields(text)
		assert.Error(t, err, text)
	}
}
