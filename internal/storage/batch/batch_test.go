package batch_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/storage/batch"
)

// A rig is a queue whose flushes hang until the test lets them go.
type rig struct {
	queue *batch.Queue[int]

	mu      sync.Mutex
	flushes []*flush
}

type flush struct {
	ctx   context.Context
	items []int
	end   func()
}

// withRig runs test in a bubble, which also proves that every worker exits.
func withRig(t *testing.T, cfg batch.Config, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := new(rig)
		r.queue = batch.New(cfg, func(ctx context.Context, items []int) {
			gate, end := context.WithCancel(t.Context())
			defer end()
			r.mu.Lock()
			r.flushes = append(r.flushes, &flush{ctx, slices.Clone(items), end})
			r.mu.Unlock()
			<-gate.Done()
		})
		t.Cleanup(func() { time.Sleep(2 * batch.Linger) })
		test(t, r)
	})
}

func (r *rig) call(ctx context.Context, item int) <-chan error {
	result := make(chan error, 1)
	go func() { result <- r.queue.Do(ctx, item) }()
	synctest.Wait()
	return result
}

func (r *rig) flush(i int) *flush {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.flushes[i]
}

func (r *rig) batches() (all [][]int) {
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, f := range r.flushes {
		all = append(all, f.items)
	}
	return all
}

func TestALoneCallerWaitsForNobody(t *testing.T) {
	withRig(t, batch.Config{}, func(t *testing.T, r *rig) {
		for i, pause := range []time.Duration{0, 0, batch.Linger, 2 * batch.Linger} {
			time.Sleep(pause)
			start := time.Now()
			result := r.call(t.Context(), i)
			r.flush(i).end()
			require.NoError(t, <-result)
			assert.Zero(t, time.Since(start))
		}
	})
}

func TestWhatQueuesMeanwhileGoesInOrderUpToMaxBatch(t *testing.T) {
	withRig(t, batch.Config{MaxBatch: 3}, func(t *testing.T, r *rig) {
		for i := range 6 {
			r.call(t.Context(), i)
		}
		time.Sleep(time.Hour)
		assert.Equal(t, [][]int{{0}}, r.batches(), "a single worker is never replaced")
		r.flush(0).end()
		r.flush(1).end()
		assert.Equal(t, [][]int{{0}, {1, 2, 3}, {4, 5}}, r.batches())
	})
}

func TestACallerWhoLeftIsNeverSentAndFreesItsPlace(t *testing.T) {
	withRig(t, batch.Config{MaxQueued: 3}, func(t *testing.T, r *rig) {
		ctx, leave := context.WithCancel(t.Context())
		r.call(t.Context(), 0)
		r.call(t.Context(), 1)
		left := r.call(ctx, 2)
		r.call(t.Context(), 3)

		err := <-r.call(t.Context(), 4)
		assert.ErrorIs(t, err, batch.ErrFull)
		assert.ErrorIs(t, err, batch.ErrNotSent)

		leave()
		for _, err := range []error{<-left, <-r.call(ctx, 5)} {
			assert.ErrorIs(t, err, batch.ErrNotSent)
			assert.ErrorIs(t, err, context.Canceled)
		}
		r.call(t.Context(), 6)
		r.flush(0).end()
		assert.Equal(t, [][]int{{0}, {1, 3, 6}}, r.batches())
	})
}

func TestAFlushIsCancelledOnlyWhenAllItsCallersHaveLeft(t *testing.T) {
	withRig(t, batch.Config{}, func(t *testing.T, r *rig) {
		first, leaveFirst := context.WithCancel(t.Context())
		second, leaveSecond := context.WithCancel(t.Context())
		r.call(t.Context(), 0)
		one, two := r.call(first, 1), r.call(second, 2)
		r.flush(0).end()
		hung := r.flush(1)

		leaveFirst()
		err := <-one
		assert.ErrorIs(t, err, context.Canceled)
		assert.NotErrorIs(t, err, batch.ErrNotSent)
		synctest.Wait()
		assert.NoError(t, hung.ctx.Err())
		assert.Empty(t, two)

		leaveSecond()
		assert.ErrorIs(t, <-two, context.Canceled)
		assert.Error(t, hung.ctx.Err())
	})
}

func TestHungWorkersAreReplacedUpToTheCap(t *testing.T) {
	withRig(t, batch.Config{Workers: 2, MaxWorkers: 3, Stall: time.Second}, func(t *testing.T, r *rig) {
		for i := range 3 {
			r.call(t.Context(), i)
		}
		assert.Equal(t, [][]int{{0}, {1}}, r.batches())
		time.Sleep(time.Second)
		assert.Equal(t, [][]int{{0}, {1}, {2}}, r.batches())

		r.call(t.Context(), 3)
		time.Sleep(time.Hour)
		assert.Len(t, r.batches(), 3)

		// Once the hung ones are back, there are two at a time again.
		for i := range 4 {
			r.flush(i).end()
		}
		for i := 4; i < 7; i++ {
			r.call(t.Context(), i)
		}
		assert.Equal(t, [][]int{{0}, {1}, {2}, {3}, {4}, {5}}, r.batches())
	})
}

func TestAPanicInFlushIsTheCallersError(t *testing.T) {
	queue := batch.New(batch.Config{}, func(_ context.Context, bad []bool) {
		if bad[0] {
			panic("a broken hook")
		}
	})
	err := queue.Do(t.Context(), true)
	assert.ErrorContains(t, err, "a broken hook")
	assert.NotErrorIs(t, err, batch.ErrNotSent)
	assert.NoError(t, queue.Do(t.Context(), false))
}

func TestEachItemIsSentOnceOrReportedAsNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		upTo := func(ms int) time.Duration { return time.Duration(rand.N(ms)) * time.Millisecond }
		var running atomic.Int32
		cfg := batch.Config{MaxBatch: 4, MaxQueued: 16, Workers: 2, MaxWorkers: 5, Stall: 2 * time.Millisecond}
		queue := batch.New(cfg, func(_ context.Context, items []*atomic.Int32) {
			assert.LessOrEqual(t, int(running.Add(1)), cfg.MaxWorkers)
			defer running.Add(-1)
			time.Sleep(upTo(12))
			for _, sent := range items {
				sent.Add(1)
			}
		})
		const callers, calls = 32, 200
		sent, errs := make([]atomic.Int32, callers*calls), make([]error, callers*calls)
		var wg sync.WaitGroup
		for c := range callers {
			wg.Go(func() {
				for i := c * calls; i < (c+1)*calls; i++ {
					ctx, cancel := context.WithTimeout(t.Context(), upTo(20))
					if errs[i] = queue.Do(ctx, &sent[i]); errs[i] == nil {
						assert.EqualValues(t, 1, sent[i].Load())
					}
					cancel()
					time.Sleep(upTo(3))
				}
			})
		}
		wg.Wait()
		time.Sleep(time.Second)
		for i, err := range errs {
			if sent[i].Load() == 0 {
				require.ErrorIs(t, err, batch.ErrNotSent)
			} else {
				require.NotErrorIs(t, err, batch.ErrNotSent)
				require.EqualValues(t, 1, sent[i].Load())
			}
		}
	})
}
