package intent_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

func TestAStarIsNoLabel(t *testing.T) {
	err := intent.Spec{Labels: []string{"invoice", "*"}}.Validate("Route.")
	require.ErrorContains(t, err, `Route.Labels has "*"`)
	assert.ErrorContains(t, err, "name each field")
}

func TestAHeaderIsKeptOnlyIfALabelNamesIt(t *testing.T) {
	params := []byte(`{"invoice":7,"cc_number":"4242"}`)
	header := http.Header{"X-Task": {"t1"}, "X-Pin": {"1234"}, "X-Other": {"o"}}
	spec := intent.Spec{Name: "pay", Fields: []string{"invoice"}, Headers: []string{"X-Task", "X-Pin"}}
	plain, err := spec.JSON(params, header)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"invoice": "7"}, plain.Fields)

	spec.Labels = []string{"x-task", "X-Other"}
	labelled, err := spec.JSON(params, header)
	require.NoError(t, err)
	assert.Equal(t, map[string]string{"invoice": "7", "X-Task": "t1"}, labelled.Fields)
	assert.Equal(t, plain.Key, labelled.Key)
}
