package idempotency_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
)

// The reasons come from the table that the other fronts obey, so that Do cannot fall behind it.
func TestAStepThatReturnsAnotherGuardsDoubtHasNoFallback(t *testing.T) {
	var codes []string
	for _, r := range effect.Table {
		if r.Effect == effect.Unknown {
			codes = append(codes, r.Refusals...)
		}
	}
	require.NotEmpty(t, codes)
	for _, code := range codes {
		t.Run(code, func(t *testing.T) {
			g, err := idempotency.New(memory(), idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
			require.NoError(t, err)
			type task = idempotency.Task[string, string]
			for range 2 {
				_, _, err = idempotency.Do(t.Context(), g, task{Name: "pay", Key: "k", Resume: time.Hour}, func(ctx context.Context, _ string) (string, error) {
					idempotency.Step(ctx, task{Name: "first bank"}, func(context.Context, string) (string, error) {
						return "", fmt.Errorf("bank: %w", &idempotency.Error{Code: code})
					})
					return idempotency.Step(ctx, task{Name: "second bank"}, func(context.Context, string) (string, error) {
						t.Error("the second bank paid too")
						return "paid", nil
					})
				})
				assert.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)
			}
		})
	}
}
