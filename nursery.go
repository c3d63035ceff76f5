package idempotency

import (
	"sync"
	"time"
)

// A nursery holds attempts that are too young to need a renewal. Most end here,
// and never pay for a timer: the few that are still running at the next sweep get
// one then.
type nursery [16]nurseryShard

type nurseryShard struct {
	mu       sync.Mutex
	attempts []*attempt
	armed    bool
	_        [64]byte // so that two shards share no cache line
}

func (n *nursery) shardOf(a *attempt) *nurseryShard { return &n[int(a.owner[0])%len(n)] }

func (n *nursery) add(a *attempt) {
	s := n.shardOf(a)
	s.mu.Lock()
	defer s.mu.Unlock()
	a.place = len(s.attempts)
	s.attempts = append(s.attempts, a)
	if !s.armed {
		s.armed = true
		time.AfterFunc(a.g.cfg.Lease/10, s.sweep)
	}
}

// remove reports whether a was still there, and so has no timer.
func (n *nursery) remove(a *attempt) bool {
	s := n.shardOf(a)
	s.mu.Lock()
	defer s.mu.Unlock()
	if a.place < 0 {
		return false
	}
	last := len(s.attempts) - 1
	moved := s.attempts[last]
	s.attempts[a.place], moved.place = moved, a.place
	s.attempts[last], s.attempts = nil, s.attempts[:last]
	a.place = -1
	return true
}

func (s *nurseryShard) sweep() {
	s.mu.Lock()
	grown := s.attempts
	s.attempts, s.armed = nil, false
	for _, a := range grown {
		a.place = -1
	}
	s.mu.Unlock()
	for _, a := range grown {
		go a.keepLease() // each may have to wait for the store
	}
}
