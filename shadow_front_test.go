package idempotency_test

import (
	"context"
	"crypto/sha256"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestAnyFrontCanHaveShadowMode(t *testing.T) {
	var journal notebook
	g := newGuard(t, memory(), idempotency.Config{Journal: &journal})
	released := false
	w := &idempotency.ShadowedCall{
		Call: idempotency.Call{Front: "queue", Scope: "ann", Key: "k"}, KeyFrom: "caller", Status: 200,
		FieldDigests: map[string][32]byte{}, Release: func() { released = true },
	}
	w.Complete = func(context.Context) {
		for i := range 65 {
			w.FieldDigests[strconv.Itoa(i)] = sha256.Sum256([]byte{byte(i)})
		}
	}
	g.RecordShadow(t.Context(), w)
	require.NoError(t, g.Shutdown(t.Context()))

	require.Len(t, journal.all(), 1)
	e := journal.all()[0]
	assert.Equal(t, idempotency.VerdictShadowed, e.Verdict)
	assert.Equal(t, idempotency.RecordID("ann", "k"), e.ID)
	assert.Equal(t, "done", e.Shadow.Effect)
	assert.Len(t, e.Shadow.Fields, 64)
	assert.True(t, e.Shadow.Partial)
	assert.True(t, released)
}
