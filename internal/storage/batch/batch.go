// Package batch lets concurrent callers share the cost of a round trip, a
// commit or an fsync.
//
// A [Queue] hands whatever is waiting to a flush function as soon as a worker
// is free. It never waits for a batch to fill: batches form only while the
// workers are busy, so a lone caller waits for nobody.
package batch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"
)

// Linger is how long an idle worker waits for more before it exits. A test in a
// synctest bubble sleeps this long before it ends.
const Linger = 100 * time.Millisecond

var (
	// ErrNotSent is wrapped by the error for an item that was never handed to
	// the flush function, and never will be.
	ErrNotSent = errors.New("not sent")
	// ErrFull means that MaxQueued items were waiting. It wraps [ErrNotSent].
	ErrFull = fmt.Errorf("%w: too many calls are waiting", ErrNotSent)
)

// Config holds a queue's limits. With the zero Config flushes never overlap,
// and see the items in the order in which they came.
type Config struct {
	MaxBatch  int // items in one flush: 128
	MaxQueued int // items waiting for a flush: 65,536
	Workers   int // flushes at a time: 1

	// When items have waited for Stall and no worker has come back, the workers
	// are taken for hung and new ones start, up to MaxWorkers in all.
	MaxWorkers int           // Workers, which replaces none
	Stall      time.Duration // 50ms
}

// A Queue gathers items into batches. It is safe for concurrent use, and needs
// no closing.
type Queue[T any] struct {
	cfg   Config
	flush func(context.Context, []T)
	pool  sync.Pool // of *entry[T]

	mu         sync.Mutex
	waiting    list[T]
	idle       []chan struct{} // the last to park is the first to be woken, so spare workers exit
	coming     int             // workers woken or started that have yet to look at the queue
	active     int             // workers that count against Workers
	total      int             // those, and the ones taken for hung
	generation uint64          // a worker of an earlier generation was taken for hung
	flushes    uint64          // batches taken so far
	watching   bool
}

// New returns a queue that passes its items to flush, which leaves its results
// in them and must not keep the slice. The context given to flush belongs to no
// caller: it ends when every caller of the batch has left, or flush returns.
func New[T any](cfg Config, flush func(ctx context.Context, items []T)) *Queue[T] {
	cfg.MaxBatch = cmp.Or(max(cfg.MaxBatch, 0), 128)
	cfg.MaxQueued = cmp.Or(max(cfg.MaxQueued, 0), 1<<16)
	cfg.Stall = cmp.Or(max(cfg.Stall, 0), 50*time.Millisecond)
	cfg.Workers = max(cfg.Workers, 1)
	cfg.MaxWorkers = max(cfg.MaxWorkers, cfg.Workers)
	q := &Queue[T]{cfg: cfg, flush: flush}
	q.pool.New = func() any { return &entry[T]{done: make(chan error, 1)} }
	return q
}

// Do queues item, and returns nil once a flush has dealt with it.
//
// It returns as soon as ctx ends, with an error that wraps ctx's. Unless an
// error wraps [ErrNotSent], a flush has been given the item and may still be
// using it: the caller must not read it, change it or reuse its memory.
func (q *Queue[T]) Do(ctx context.Context, item T) error {
	if err := ctx.Err(); err != nil {
		return notSent(err)
	}
	e := q.pool.Get().(*entry[T])
	e.ctx, e.item = ctx, item

	q.mu.Lock()
	if q.waiting.len >= q.cfg.MaxQueued {
		q.mu.Unlock()
		return ErrFull
	}
	q.waiting.push(e)
	q.dispatch()
	q.mu.Unlock()

	select {
	case err := <-e.done:
		*e = entry[T]{done: e.done}
		q.pool.Put(e)
		return err
	case <-ctx.Done():
		return q.leave(e)
	}
}

func notSent(cause error) error { return fmt.Errorf("%w: %w", ErrNotSent, cause) }

// leave withdraws an entry whose context has ended.
func (q *Queue[T]) leave(e *entry[T]) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	select {
	case err := <-e.done: // an answer is worth more than a timeout
		return err
	default:
	}
	if e.runningBatch == nil {
		q.waiting.remove(e)
		return notSent(e.ctx.Err())
	}
	if e.runningBatch.callers--; e.runningBatch.callers == 0 {
		e.runningBatch.cancel()
	}
	return e.ctx.Err()
}

// dispatch sees to it that a worker will look at the queue. q.mu is held.
func (q *Queue[T]) dispatch() {
	switch {
	case q.waiting.len == 0 || q.coming > 0:
	case len(q.idle) > 0:
		last := len(q.idle) - 1
		q.coming++
		q.idle[last] <- struct{}{}
		q.idle = q.idle[:last]
	case q.total == q.cfg.MaxWorkers:
	case q.active < q.cfg.Workers:
		q.coming++
		q.active++
		q.total++
		go q.work(q.generation)
	case !q.watching:
		q.watching = true
		flushes := q.flushes
		time.AfterFunc(q.cfg.Stall, func() { q.replaceHung(flushes) })
	}
}

// replaceHung writes off the workers if none has taken a batch since there had
// been that many flushes.
func (q *Queue[T]) replaceHung(flushes uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.watching = false
	if q.flushes == flushes && q.waiting.len > 0 && q.coming == 0 {
		q.generation++
		q.active = 0
	}
	q.dispatch()
}

func (q *Queue[T]) work(generation uint64) {
	var (
		entries []*entry[T]
		items   []T
		wake    = make(chan struct{}, 1)
		timer   = time.NewTimer(Linger)
	)
	defer timer.Stop()

	q.mu.Lock()
	q.coming--
	for q.rejoin(&generation) {
		if q.waiting.len == 0 && !q.park(wake, timer) {
			q.active--
			break
		}
		if entries = q.take(entries[:0]); len(entries) == 0 {
			continue
		}
		ctx, cancel := context.WithCancel(context.Background())
		f := &runningBatch{callers: len(entries), cancel: cancel}
		items = items[:0]
		for _, e := range entries {
			e.runningBatch = f
			items = append(items, e.item)
		}
		q.flushes++
		q.dispatch()
		q.mu.Unlock()

		err := q.flushSafely(ctx, items)
		cancel()
		for _, e := range entries {
			e.done <- err
		}
		if len(entries) > 1 {
			runtime.Gosched() // those just answered may have more, and one long batch is cheaper than two
		}
		clear(entries)
		clear(items)
		q.mu.Lock()
	}
	q.total--
	q.dispatch()
	q.mu.Unlock()
}

// rejoin reports whether a worker may go on. One that was taken for hung may
// only if its place is still free. q.mu is held.
func (q *Queue[T]) rejoin(generation *uint64) bool {
	if *generation != q.generation {
		if q.active == q.cfg.Workers {
			return false
		}
		*generation = q.generation
		q.active++
	}
	return true
}

// park lets go of q.mu until the worker is woken or has lingered long enough,
// and reports whether it was woken.
func (q *Queue[T]) park(wake chan struct{}, timer *time.Timer) bool {
	q.idle = append(q.idle, wake)
	q.mu.Unlock()
	timer.Reset(Linger)
	select {
	case <-wake:
		q.mu.Lock()
	case <-timer.C:
		q.mu.Lock()
		if i := slices.Index(q.idle, wake); i >= 0 {
			q.idle = slices.Delete(q.idle, i, i+1)
			return false
		}
		<-wake
	}
	q.coming--
	return true
}

// take moves the next batch from the queue to entries. q.mu is held.
func (q *Queue[T]) take(entries []*entry[T]) []*entry[T] {
	for q.waiting.len > 0 && len(entries) < q.cfg.MaxBatch {
		e := q.waiting.head
		q.waiting.remove(e)
		if err := e.ctx.Err(); err != nil {
			e.done <- notSent(err)
			continue
		}
		entries = append(entries, e)
	}
	return entries
}

// flushSafely turns a panic into the callers' error. A flush runs users' hooks
// and drivers, and on a worker no server is there to recover.
func (q *Queue[T]) flushSafely(ctx context.Context, items []T) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("panic: %v", p)
		}
	}()
	q.flush(ctx, items)
	return nil
}

// A runningBatch is a batch that is being flushed.
type runningBatch struct {
	callers int // those that have not left
	cancel  context.CancelFunc
}
