package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFourEmailsUnprotectedAndOneProtected(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out))
	parts := strings.Split(out.String(), "\n\n")
	require.Len(t, parts, 3, out.String())

	assert.Contains(t, parts[0], "emails sent: 4")
	assert.Equal(t, 3, strings.Count(parts[1], "timed out"))
	assert.Contains(t, parts[1], `{"message":"msg-1"}`)
	assert.Contains(t, parts[1], "emails sent: 1")
	assert.Contains(t, parts[2], "attempts: 4, effects: 1")
}
