package idempotency_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func invoiceNamed(json string) *http.Request { return post("/pay", "", `{"invoice":`+json+`}`) }

func TestAnotherSpellingOfAStandingIntentDoesNotRun(t *testing.T) {
	for _, in := range []*idempotency.Intent{{Fields: []string{"invoice"}}, {}} {
		for _, in.Exact = range []bool{false, true} {
			h, b := guardedBackend(t, idempotency.Route{Scope: idempotency.SingleCaller, Intent: in}, nil)
			first := serve(h, invoiceNamed(`"A-7"`))
			for _, spelling := range []string{`"a-7"`, `"A-7 "`, `["A-7"]`} {
				if got := serve(h, invoiceNamed(spelling)); in.Exact {
					assert.Equal(t, 201, got.status)
				} else {
					assert.Contains(t, refused(t, got, 422, "request_mismatch").Detail, `spell "invoice"`)
				}
			}
			replays(t, first, serve(h, invoiceNamed(`"A-7"`)))
			assert.Equal(t, !in.Exact, b.count() == 1)
		}
	}
}

func TestOfSpellingsThatArriveTogetherOneRuns(t *testing.T) {
	for range 50 {
		h, b := guardedBackend(t, byInvoice, nil)
		var wg sync.WaitGroup
		for i := range 8 {
			wg.Go(func() { serve(h, invoiceNamed(`"A-7`+strings.Repeat(" ", i)+`"`)) })
		}
		wg.Wait()
		require.Equal(t, 1, b.count())
	}
}

func TestASpellingIsHeldOnlyWhileTheOthersRecordStands(t *testing.T) {
	for effect, heldFor := range map[idempotency.Effect]time.Duration{
		idempotency.EffectNone: 0, idempotency.EffectDone: 24 * time.Hour, idempotency.EffectUnknown: 30 * 24 * time.Hour,
	} {
		synctest.Test(t, func(t *testing.T) {
			h, b := guardedBackend(t, byInvoice, func(_ http.ResponseWriter, r *http.Request) { idempotency.Declare(r.Context(), effect) })
			for round := range 3 { // each spelling's record is then the one that stands
				serve(h, invoiceNamed(fmt.Sprintf(`"A-7%*s"`, round, "")))
				require.Equal(t, round+1, b.count())
				if heldFor > 0 {
					time.Sleep(heldFor - time.Second)
					refused(t, serve(h, invoiceNamed(`"a-7"`)), 422, "request_mismatch")
				}
				time.Sleep(2 * time.Second)
			}
		})
	}
}

func TestLikenessCostsAFirstRunOneWriteAndAnOwnKeyNothing(t *testing.T) {
	calls := func(task idempotency.Task[string, int]) int {
		store := newWire(memory())
		g := newGuard(t, store, idempotency.Config{})
		task.Name, task.Scope, task.Params = "pay", "acme", "A-7"
		for range 2 {
			_, _, err := idempotency.Do(t.Context(), g, task, func(context.Context, string) (int, error) { return 1, nil })
			require.NoError(t, err)
		}
		return store.count("Claim") + store.count("Get") + store.count("Finish") + store.count("Replace")
	}
	own := calls(idempotency.Task[string, int]{Key: "k"})
	assert.Equal(t, own, calls(idempotency.Task[string, int]{Intent: &idempotency.Intent{Exact: true}}))
	assert.Equal(t, own+1, calls(idempotency.Task[string, int]{Intent: &idempotency.Intent{}}))
}
