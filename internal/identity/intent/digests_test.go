package intent

import (
	"maps"
	"net/http/httptest"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestABareTokenIsNoFieldsName(t *testing.T) {
	d := RequestDigests(httptest.NewRequest("POST", "/hook?c2VjcmV0c2VjcmV0c2VjcmV0&dry_run&amount=5", nil), nil, 1<<20)
	assert.Equal(t, []string{"amount", "dry_run"}, slices.Sorted(maps.Keys(d.Fields)))
	assert.True(t, d.Partial)
}
