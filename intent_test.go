package idempotency_test

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestIntentKeyFollowsTheNamedFields(t *testing.T) {
	key := func(params string) string {
		k, err := idempotency.IntentKey(idempotency.Intent{Name: "pay", Fields: []string{"invoice"}}, json.RawMessage(params))
		require.NoError(t, err)
		return k
	}
	assert.Equal(t, key(`{"invoice":42,"note":"a"}`), key(`{"note":"b","invoice":"42.0"}`))
	assert.NotEqual(t, key(`{"invoice":42}`), key(`{"invoice":43}`))
}
