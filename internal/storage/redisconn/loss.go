package redisconn

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/timing"
)

// A Loss is a period whose writes a master may have lost.
type Loss struct {
	ID          string
	From, Until time.Time // From is zero if it may have lost everything
	Certain     bool
}

// A watch lasts from a Conn's first call of OnLoss until the last is stopped.
type watch struct {
	ctx    context.Context
	cancel context.CancelFunc
	guards map[*guard]struct{} // under Conn.watchMu
}

type guard struct {
	ctx     context.Context
	restore func(context.Context, Loss) error
}

// progress is how far a watch has followed a shard.
type progress struct {
	watch    *watch
	epoch    string // the last that was seen
	tick     int64
	loss     Loss   // which began that epoch
	restored string // the last epoch for which every guard has restored
	round    int    // rises when a restore that is under way will not do
	running  bool
}

// restoringKey marks the context of a restore, whose claims pass the hold and wait for no replica.
type restoringKey struct{}

func isRestoring(ctx context.Context) bool { return ctx.Value(restoringKey{}) != nil }

func newName() string { return rand.Text()[:16] }

// OnLoss calls restore after each loss, and again if that fails, until stop is called
// or the client is closed. The claims of all instances are held until it has succeeded.
func (c *Conn) OnLoss(restore func(context.Context, Loss) error) (stop func()) {
	if c.unusable != nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(context.WithValue(context.Background(), restoringKey{}, true))
	g := &guard{ctx, restore}
	c.watchMu.Lock()
	w := c.watch.Load()
	if w == nil {
		w = &watch{guards: make(map[*guard]struct{})}
		w.ctx, w.cancel = context.WithCancel(context.Background())
		c.watch.Store(w)
		go c.tickUntilStopped(w)
	}
	w.guards[g] = struct{}{}
	c.watchMu.Unlock()
	for _, s := range c.knownShards() {
		if v := s.view.Load(); v != nil && v.held {
			s.restoreAgain()
		}
	}
	return sync.OnceFunc(func() {
		cancel()
		c.watchMu.Lock()
		delete(w.guards, g)
		last := len(w.guards) == 0
		if last {
			w.cancel()
			c.watch.Store(nil)
		}
		c.watchMu.Unlock()
		if last {
			c.leaveHolds()
		}
	})
}

// leaveHolds tells the masters that this instance no longer restores. A short-lived
// process would else hold up the next one for restorerLife.
func (c *Conn) leaveHolds() {
	ctx, cancel := context.WithTimeout(context.Background(), leaveTimeout)
	defer cancel()
	for _, s := range c.knownShards() {
		s.mu.Lock()
		unanswered := s.asked != s.applied
		s.mu.Unlock()
		if v := s.view.Load(); unanswered || v != nil && v.held {
			_, _ = s.refresh(ctx) // if it fails, the hold ends by itself
		}
	}
}

// tickUntilStopped keeps each shard's view fresh, so that an idle instance too learns of a loss within the hold.
// It also ends if no master tells its state.
func (c *Conn) tickUntilStopped(w *watch) {
	ticker := time.NewTicker(tickEvery)
	defer ticker.Stop()
	for n := 0; ; n++ {
		select {
		case <-w.ctx.Done():
			return
		case <-ticker.C:
		}
		if c.cluster != nil && n%int(viewLife/tickEvery) == 0 {
			go w.briefly(c.findShards)
		}
		shards := c.knownShards()
		if len(shards) > 0 && !slices.ContainsFunc(shards, (*shard).mayTell) {
			return
		}
		for _, s := range shards {
			if !s.ticking.CompareAndSwap(false, true) {
				continue
			}
			go w.briefly(func(ctx context.Context) error {
				defer s.ticking.Store(false)
				_, err := s.refresh(ctx)
				return err
			})
		}
	}
}

func (s *shard) mayTell() bool {
	v := s.view.Load()
	return v == nil || !v.blind
}

// briefly runs a call that the next tick repeats if it fails, and ends the watch if the client is closed.
func (w *watch) briefly(call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(w.ctx, viewLife)
	defer cancel()
	if errors.Is(call(ctx), redis.ErrClosed) {
		w.cancel()
	}
}

// advance takes in a master's answer, and starts the restore that it asks for. s.mu is held.
func (s *shard) advance(now state) {
	if now.epoch != s.epoch {
		loss := Loss{ID: now.epoch, Until: time.UnixMilli(now.at), Certain: s.tick > now.kept}
		if now.from > 0 && s.lostNothingOlder(now, loss.Certain) {
			loss.From = time.UnixMilli(now.from)
		}
		s.epoch, s.loss = now.epoch, loss
		s.round++
		if !now.restore {
			s.restored = now.epoch
		}
	}
	s.tick = now.tick
	if s.restored != s.epoch && !s.running {
		s.running = true
		go s.restoreUntilDone(s.watch)
	}
}

// lostNothingOlder reports whether this instance needs to put back only what was written in the loss's period.
func (s *shard) lostNothingOlder(now state, certain bool) bool {
	isNew := s.epoch == ""
	if s.conn.cluster != nil && (certain || isNew) {
		return false // a slot's move may have brought records of any age since the moment that the master went back to
	}
	// An instance that has missed a loss, or not finished with it, goes over all that it has.
	return isNew || s.epoch == now.previous && s.restored == s.epoch
}

// restoreAgain has the guards go over the last loss once more.
func (s *shard) restoreAgain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.round++
	s.restored = ""
}

func (s *shard) restoreUntilDone(w *watch) {
	pause := timing.Pause{First: 50 * time.Millisecond, Max: time.Second}
	for said := false; ; {
		s.mu.Lock()
		loss, round, current := s.loss, s.round, s.watch == w
		s.mu.Unlock()
		if !current || w.ctx.Err() != nil {
			return
		}
		if err := s.conn.restoreAll(w, loss); err != nil {
			if !said {
				said = true
				s.conn.cfg.Warn("idempotency: new writes are held until the records that Redis may have lost are put back, which has failed and is tried again", err)
			}
			_ = sleep(w.ctx, pause.Next()) // the next round sees why
			continue
		}
		s.mu.Lock()
		done := s.watch == w && s.round == round
		if done {
			s.restored, s.running = loss.ID, false
		}
		s.mu.Unlock()
		if done {
			w.briefly(func(ctx context.Context) error { _, err := s.refresh(ctx); return err }) // ends the hold without waiting for a tick
			return
		}
	}
}

func (c *Conn) restoreAll(w *watch, loss Loss) error {
	c.watchMu.Lock()
	guards := slices.Collect(maps.Keys(w.guards))
	c.watchMu.Unlock()
	for _, g := range guards {
		if err := g.restore(g.ctx, loss); err != nil && g.ctx.Err() == nil {
			return err
		}
	}
	return nil
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
