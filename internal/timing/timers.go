package timing

import (
	"math/rand/v2"
	"sync"
	"time"
)

// A Group fires each of its timers within Delay of its start, perhaps much sooner.
// It is for events that seldom come to pass: timers that start at about the same time
// share one of the runtime's, so one that is stopped early costs no allocation.
type Group struct {
	Delay  time.Duration
	shards [16]shard
}

type shard struct {
	mu     sync.Mutex
	timers []*Timer
	armed  bool
	_      [64]byte // so that two shards share no cache line
}

// A Target is what a timer calls, on a goroutine of its own.
type Target interface{ Fire() }

// A Timer is meant to be a field of its target. It is started once.
type Timer struct {
	target Target
	shard  *shard
	index  int // in shard.timers; negative once it has fired or been stopped
}

// Start sets t to call target.
func (g *Group) Start(t *Timer, target Target) {
	s := &g.shards[rand.Uint32()%uint32(len(g.shards))]
	s.mu.Lock()
	defer s.mu.Unlock()
	*t = Timer{target, s, len(s.timers)}
	s.timers = append(s.timers, t)
	if !s.armed {
		s.armed = true
		time.AfterFunc(g.Delay, s.fire)
	}
}

// Stop reports whether it kept t from firing.
func (t *Timer) Stop() bool {
	s := t.shard
	s.mu.Lock()
	defer s.mu.Unlock()
	if t.index < 0 {
		return false
	}
	last := len(s.timers) - 1
	moved := s.timers[last]
	s.timers[t.index], moved.index = moved, t.index
	s.timers[last], s.timers = nil, s.timers[:last]
	t.index = -1
	return true
}

func (s *shard) fire() {
	s.mu.Lock()
	due := s.timers
	s.timers, s.armed = nil, false
	for _, t := range due {
		t.index = -1
	}
	s.mu.Unlock()
	for _, t := range due {
		go t.target.Fire()
	}
}
