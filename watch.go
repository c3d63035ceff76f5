package idempotency

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxWaiters bounds the duplicates that wait in one guard. Further ones are
	// answered at once.
	maxWaiters = 10_000

	firstPoll = 5 * time.Millisecond
	maxPoll   = 160 * time.Millisecond
)

type news uint8

const (
	recordSame news = iota
	recordChanged
	recordGone
)

// A watchKey is the state of an unfinished record that waiters want to see end.
type watchKey struct {
	claimKey
	lapsed bool
}

func watchKeyOf(r Record) watchKey { return watchKey{claimKey{r.ID, r.Owner}, r.Lease <= 0} }

// A watch is the one poll that all waiters on a record share.
type watch struct {
	waiters int           // guarded by watches.mu
	nudge   chan struct{} // asks for a look now
	ended   chan struct{} // closed once news and record are set
	news    news
	record  Record
}

type watches struct {
	g       *Guard
	waiters atomic.Int64

	mu    sync.Mutex
	byKey map[watchKey]*watch
}

// wait returns when held has changed or is gone, or patience or ctx has ended.
func (ws *watches) wait(ctx context.Context, held Record, patience time.Duration) (Record, news) {
	if patience <= 0 {
		return Record{}, recordSame
	}
	defer ws.waiters.Add(-1)
	if ws.waiters.Add(1) > maxWaiters {
		return Record{}, recordSame
	}
	w := ws.join(held)
	defer ws.leave(w)

	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-w.ended:
		rec := w.record
		rec.Data = bytes.Clone(rec.Data)
		return rec, w.news
	case <-timer.C:
	case <-ctx.Done():
	}
	return Record{}, recordSame
}

func (ws *watches) join(held Record) *watch {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	key := watchKeyOf(held)
	w := ws.byKey[key]
	if w == nil {
		w = &watch{nudge: make(chan struct{}, 1), ended: make(chan struct{})}
		if ws.byKey == nil {
			ws.byKey = make(map[watchKey]*watch)
		}
		ws.byKey[key] = w
		go ws.poll(key, w)
	}
	w.waiters++
	return w
}

func (ws *watches) leave(w *watch) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w.waiters--; w.waiters == 0 {
		w.wake()
	}
}

// wake tells the waiters on a claim that this guard has just written to it.
func (ws *watches) wake(id ID, owner Owner) {
	if ws.waiters.Load() == 0 {
		return
	}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for _, lapsed := range [...]bool{false, true} {
		if w := ws.byKey[watchKey{claimKey{id, owner}, lapsed}]; w != nil {
			w.wake()
		}
	}
}

func (w *watch) wake() {
	select {
	case w.nudge <- struct{}{}:
	default:
	}
}

func (ws *watches) poll(key watchKey, w *watch) {
	timer := time.NewTimer(firstPoll)
	defer timer.Stop()
	for pause := firstPoll; w.news == recordSame; timer.Reset(pause) {
		select {
		case <-timer.C:
			pause = min(2*pause, maxPoll)
		case <-w.nudge:
		}
		if ws.dropIfIdle(key, w) {
			return
		}
		w.record, w.news = ws.look(key, pause == maxPoll)
	}
	ws.mu.Lock()
	delete(ws.byKey, key)
	ws.mu.Unlock()
	close(w.ended)
}

func (ws *watches) dropIfIdle(key watchKey, w *watch) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if w.waiters == 0 {
		delete(ws.byKey, key)
	}
	return w.waiters == 0
}

// look reads the record once. A failure is no news: the next poll may succeed.
func (ws *watches) look(key watchKey, slow bool) (Record, news) {
	ctx := context.Background()
	rec, err := ws.g.store.get(ctx, key.id)
	switch {
	case errors.Is(err, ErrNotFound) || errors.Is(err, ErrRecordUnreadable):
		return Record{}, recordGone
	case err != nil:
		return Record{}, recordSame
	case rec.Done || watchKeyOf(rec) != key:
		return rec, recordChanged
	case slow:
		// Perhaps nothing is running at all.
		if cleared, err := ws.g.clearWithdrawn(ctx, rec); cleared && err == nil {
			return Record{}, recordGone
		}
	}
	return Record{}, recordSame
}
