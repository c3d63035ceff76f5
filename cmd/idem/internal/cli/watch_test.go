package cli

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
)

func TestOneOfAHundredProcessesWatchesForEachWebhook(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
		var watching atomic.Int32
		exits := make(chan context.CancelFunc, 1000)
		start := func(notify string) {
			ctx, exit := context.WithCancel(t.Context())
			t.Cleanup(exit)
			go (&watchFlags{every: time.Minute, notify: notify}).inTurn(ctx, store, func(ctx context.Context) {
				watching.Add(1)
				defer watching.Add(-1)
				exits <- exit
				<-ctx.Done()
			})
			time.Sleep(time.Millisecond)
		}
		for range 100 {
			start("")
		}
		time.Sleep(time.Hour)
		assert.Len(t, exits, 1)

		(<-exits)()
		time.Sleep(2 * time.Minute)
		assert.EqualValues(t, 1, watching.Load())
		assert.Len(t, exits, 1)

		start("another")
		assert.EqualValues(t, 2, watching.Load())
	})
}
