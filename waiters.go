package idempotency

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency/internal/timing"
)

const (
	// maxWaiters bounds the duplicates that wait in one guard. Further ones are
	// answered at once.
	maxWaiters = 10_000

	firstPoll = 5 * time.Millisecond
	maxPoll   = 160 * time.Millisecond
)

// A change is what a waiter learns of the record that it waits on.
type change uint8

const (
	recordSame change = iota
	recordChanged
	recordGone
)

// A pollKey is the state of an unfinished record that waiters want to see end.
type pollKey struct {
	claimKey
	lapsed bool
}

func pollKeyOf(r Record) pollKey { return pollKey{claimKey{r.ID, r.Owner}, r.Lease <= 0} }

// A poll is the one series of reads that all waiters on a record share.
type poll struct {
	waiters int           // guarded by waiters.mu
	nudge   chan struct{} // asks for a look now
	ended   chan struct{} // closed once change and record are set
	change  change
	record  Record
}

// waiters are the duplicates that wait in one guard for a running attempt.
type waiters struct {
	g     *Guard
	count atomic.Int64

	mu    sync.Mutex
	byKey map[pollKey]*poll
}

// wait returns when held has changed or is gone, or patience or ctx has ended.
func (ws *waiters) wait(ctx context.Context, held Record, patience time.Duration) (Record, change) {
	if patience <= 0 {
		return Record{}, recordSame
	}
	defer ws.count.Add(-1)
	if ws.count.Add(1) > maxWaiters {
		return Record{}, recordSame
	}
	p := ws.join(held)
	defer ws.leave(p)

	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-p.ended:
		rec := p.record
		rec.Data = bytes.Clone(rec.Data)
		return rec, p.change
	case <-timer.C:
	case <-ctx.Done():
	}
	return Record{}, recordSame
}

func (ws *waiters) join(held Record) *poll {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	key := pollKeyOf(held)
	p := ws.byKey[key]
	if p == nil {
		p = &poll{nudge: make(chan struct{}, 1), ended: make(chan struct{})}
		if ws.byKey == nil {
			ws.byKey = make(map[pollKey]*poll)
		}
		ws.byKey[key] = p
		go ws.run(key, p)
	}
	p.waiters++
	return p
}

func (ws *waiters) leave(p *poll) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if p.waiters--; p.waiters == 0 {
		p.wake()
	}
}

// wake tells the waiters on a claim that this guard has just written to it.
func (ws *waiters) wake(id ID, owner Owner) {
	if ws.count.Load() == 0 {
		return
	}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, lapsed := range [...]bool{false, true} {
		if p := ws.byKey[pollKey{claimKey{id, owner}, lapsed}]; p != nil {
			p.wake()
		}
	}
}

func (p *poll) wake() {
	select {
	case p.nudge <- struct{}{}:
	default:
	}
}

func (ws *waiters) run(key pollKey, p *poll) {
	pauses := timing.Pause{First: firstPoll, Max: maxPoll}
	pause := pauses.Next()
	timer := time.NewTimer(pause)
	defer timer.Stop()
	for ; p.change == recordSame; timer.Reset(pause) {
		select {
		case <-timer.C:
			pause = pauses.Next()
		case <-p.nudge:
		}
		if ws.dropIfIdle(key, p) {
			return
		}
		p.record, p.change = ws.look(key, pause == maxPoll)
	}
	ws.mu.Lock()
	delete(ws.byKey, key)
	ws.mu.Unlock()
	close(p.ended)
}

func (ws *waiters) dropIfIdle(key pollKey, p *poll) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if p.waiters == 0 {
		delete(ws.byKey, key)
	}
	return p.waiters == 0
}

// look reads the record once. A failure is no change: the next poll may succeed.
func (ws *waiters) look(key pollKey, slow bool) (Record, change) {
	ctx := context.Background()
	rec, err := ws.g.store.get(ctx, key.id)
	switch {
	case errors.Is(err, ErrNotFound) || errors.Is(err, ErrRecordUnreadable):
		return Record{}, recordGone
	case err != nil:
		return Record{}, recordSame
	case rec.Done || pollKeyOf(rec) != key:
		return rec, recordChanged
	case slow:
		// Perhaps nothing is running at all.
		if f, err := ws.g.examine(ctx, rec, true); err == nil && f.state == stateWithdrawn && ws.g.store.release(ctx, f.ID, f.Owner) == nil {
			return Record{}, recordGone
		}
	}
	return Record{}, recordSame
}
