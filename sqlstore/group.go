package sqlstore

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/idempotency/idempotency/internal/storage/batch"
	"github.com/idempotency/idempotency/internal/timing"
)

const (
	maxBatch = 128
	// A larger item has a commit to itself, which bounds a batch at 8 MiB.
	maxSharedBytes = 64 << 10

	firstPause, longestPause = 200 * time.Microsecond, 20 * time.Millisecond
	// The longest pauses of a call that is first in a [lockQueue], and of one that is not.
	firstInQueuePause, inQueuePause = 4 * time.Millisecond, 500 * time.Millisecond
)

// An item has one of these errors if nothing was written for it, and it is to be
// sent again.
var (
	errLocked = errors.New("another connection holds a lock")
	errAlone  = errors.New("it cannot share a batch")
)

// An itemStatus is the part of an item that tells its caller how it fared.
type itemStatus struct {
	err       error
	abandoned bool // its caller has left, and a batch may still be using it
}

func (t *itemStatus) status() *itemStatus { return t }

type item interface{ status() *itemStatus }

// A group lets concurrent calls share a commit. No batch waits for a lock: the
// callers that need it come back later, each for as long as its context allows.
type group[T item] struct {
	shared, alone *batch.Queue[T]
	undone        func(error) bool
	lockQueue     *lockQueue // nil on PostgreSQL
}

// newGroup returns a group that gives its batches to commit, which leaves an
// outcome in each item or returns an error for them all. undone says whether an
// error may be the fault of one item, and has surely left nothing written.
func newGroup[T item](cfg batch.Config, l *lockQueue, commit func(context.Context, []T) error, undone func(error) bool) group[T] {
	flush := func(ctx context.Context, items []T) {
		err := commit(ctx, items)
		if err == nil {
			return
		}
		if len(items) > 1 && undone(err) {
			err = errAlone
		}
		for _, it := range items {
			it.status().err = err
		}
	}
	single := cfg
	cfg.MaxBatch, single.MaxBatch = maxBatch, 1
	return group[T]{shared: batch.New(cfg, flush), alone: batch.New(single, flush), undone: undone, lockQueue: l}
}

// do returns the item's outcome. After an error the item may still be in use.
func (g group[T]) do(ctx context.Context, it T, size int) error {
	queue := g.shared
	if size > maxSharedBytes {
		queue = g.alone
	}
	return g.lockQueue.whileLocked(ctx, func() error {
		for {
			it.status().err = nil
			if err := queue.Do(ctx, it); err != nil {
				it.status().abandoned = !errors.Is(err, batch.ErrNotSent)
				return err
			}
			if err := it.status().err; !errors.Is(err, errAlone) {
				return err
			}
			queue = g.alone
		}
	})
}

// whileLocked calls try until its error is not errLocked, or ctx ends.
func whileLocked(ctx context.Context, try func() error) error {
	return (*lockQueue)(nil).whileLocked(ctx, try)
}

// whileLocked is [whileLocked] with the waiting done in l, unless that is nil.
func (l *lockQueue) whileLocked(ctx context.Context, try func() error) error {
	err := try()
	pause := timing.Pause{First: firstPause, Max: longestPause}
	var first <-chan struct{}
	if l != nil && errors.Is(err, errLocked) {
		var leave func()
		first, leave = l.join()
		defer leave()
		pause = timing.Pause{First: longestPause, Max: inQueuePause}
	}
	for errors.Is(err, errLocked) {
		select {
		case <-ctx.Done():
		case <-first:
			first, pause = nil, timing.Pause{First: firstPause, Max: firstInQueuePause}
		case <-time.After(rand.N(pause.Next())):
		}
		if err = ctx.Err(); err == nil {
			err = try()
		}
		if cause := ctx.Err(); cause != nil && errors.Is(err, cause) {
			return fmt.Errorf("%s: %w", errLocked.Error(), err)
		}
	}
	return err
}
