package console

import (
	"context"
	"errors"
	"math"
	"runtime/debug"
	"sync"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

const (
	// scanPatience is how long a page waits for a scan before it shows the last one, marked as such.
	scanPatience = time.Second
	scanTimeout  = 10 * time.Minute

	// scanHeld is how long a result is held for the page that refreshes itself to get it.
	scanHeld = 10 * time.Second

	// scanMemory is where the collector starts to work harder. Left alone, it lets the heap
	// grow to twice what a reading holds. A reading that needs more still gets it.
	scanMemory = 240 << 20
)

// wholeJournal is held while a whole journal is read. It is the process's, as the memory is.
var wholeJournal = make(chan struct{}, 1)

// readAlone waits for any other reading of a whole journal, so that their memory does not add up.
func readAlone[T any](ctx context.Context, src *operator.Sources, read func(context.Context, *operator.Sources) (T, error)) (T, error) {
	select {
	case wholeJournal <- struct{}{}:
		defer func() { <-wholeJournal }()
	case <-ctx.Done():
		return *new(T), ctx.Err()
	}
	if debug.SetMemoryLimit(-1) == math.MaxInt64 { // else GOMEMLIMIT has the word
		defer debug.SetMemoryLimit(debug.SetMemoryLimit(scanMemory))
	}
	defer debug.FreeOSMemory()
	return read(ctx, src)
}

// A scan is an answer that takes a reading of the whole journal, and so is made in the background.
type scan[T any] struct {
	mu        sync.Mutex
	last      scanned[T]
	slow      bool      // the last took longer than a page waits
	heldUntil time.Time // zero once a page has had the last as current
	running   chan struct{}
}

type scanned[T any] struct {
	Value    T
	At       time.Time // when the reading began; zero until the first has ended
	Counting bool      // Value is an earlier visit's, or none, and the page must say so and come back
	err      error
}

// get returns a result that no earlier visit has had, or else says that one is being counted.
func (s *scan[T]) get(c *Console, read func(context.Context, *operator.Sources) (T, error)) scanned[T] {
	done, patience := s.start(c, read)
	if done != nil {
		select {
		case <-done:
		case <-time.After(patience):
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case done == nil || s.running != done:
		s.heldUntil = time.Time{}
		return s.last
	case s.last.err != nil:
		return scanned[T]{Counting: true}
	}
	return scanned[T]{Value: s.last.Value, At: s.last.At, Counting: true}
}

// start returns the scan to wait for, and for how long, unless a result is being held.
func (s *scan[T]) start(c *Console, read func(context.Context, *operator.Sources) (T, error)) (done chan struct{}, patience time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil && time.Now().After(s.heldUntil) {
		s.running = make(chan struct{})
		c.scans.Go(func() { s.run(c, read) })
	}
	if s.slow {
		return s.running, 0
	}
	return s.running, scanPatience
}

func (s *scan[T]) run(c *Console, read func(context.Context, *operator.Sources) (T, error)) {
	ctx, cancel := context.WithTimeoutCause(c.background, scanTimeout, errors.New("reading the journal took more than "+scanTimeout.String()))
	defer cancel()
	src := &operator.Sources{Options: c.cfg.Backend, Warn: func(string) {}} // the page itself finds a store that is missing
	defer src.Close()
	result := scanned[T]{At: time.Now()}
	if result.Value, result.err = readAlone(ctx, src, read); result.err != nil && ctx.Err() != nil {
		result.err = context.Cause(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.running)
	s.last, s.running = result, nil
	s.slow, s.heldUntil = time.Since(result.At) > scanPatience, time.Now().Add(scanHeld)
}
