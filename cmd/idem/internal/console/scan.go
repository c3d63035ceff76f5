package console

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

const (
	// scanPatience is how long a page waits for a scan before it makes do with the last one.
	scanPatience = 300 * time.Millisecond
	scanTimeout  = 10 * time.Minute

	// scanRest is how many times as long as a scan took its result is used, which bounds the load on the journal.
	scanRest = 10
)

// A scan is an answer that takes a reading of the whole journal, and so is made in the background.
type scan[T any] struct {
	mu      sync.Mutex
	last    scanned[T]
	staleAt time.Time
	running chan struct{}
}

type scanned[T any] struct {
	Value T
	At    time.Time // when the reading began; zero until the first has ended
	err   error
}

// get returns the latest result, and starts the next scan if that is due.
func (s *scan[T]) get(c *Console, read func(context.Context, *operator.Sources) (T, error)) scanned[T] {
	s.mu.Lock()
	if s.running == nil && !time.Now().Before(s.staleAt) {
		done := make(chan struct{})
		s.running = done
		c.scans.Go(func() { s.run(c, read); close(done) })
		s.mu.Unlock()
		select {
		case <-done:
		case <-time.After(scanPatience):
		}
		s.mu.Lock()
	}
	defer s.mu.Unlock()
	return s.last
}

func (s *scan[T]) run(c *Console, read func(context.Context, *operator.Sources) (T, error)) {
	ctx, cancel := context.WithTimeoutCause(c.background, scanTimeout, errors.New("reading the journal took more than "+scanTimeout.String()))
	defer cancel()
	src := &operator.Sources{Options: c.cfg.Backend, Warn: func(string) {}} // the page itself finds a store that is missing
	defer src.Close()
	result := scanned[T]{At: time.Now()}
	if result.Value, result.err = read(ctx, src); result.err != nil && ctx.Err() != nil {
		result.err = context.Cause(ctx)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.last, s.running, s.staleAt = result, nil, time.Now()
	if result.err == nil {
		s.staleAt = s.staleAt.Add(scanRest * time.Since(result.At))
	}
}
