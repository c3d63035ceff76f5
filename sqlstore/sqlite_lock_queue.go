package sqlstore

import (
	"os"
	"sync"
)

// A lockQueue orders the processes that have met SQLite's write lock. SQLite has no queue
// for it: if all of them polled, they would take the CPU from the one that holds it,
// and the unlucky would starve. So they sleep on a lock of the kernel's, and only
// the first polls often. No guarantee rests on that order.
type lockQueue struct {
	// path names the log. SQLite sets no locks on that file, so closing it drops none.
	path string

	mu    sync.Mutex
	place *place // this process's, which its calls share
}

type place struct {
	first   chan struct{} // closed when its turn has come
	file    *os.File      // from then on
	waiters int
}

// join returns a channel that is closed when the caller's turn has come, which may be
// never, and a function that the caller must call when it waits no more.
func (l *lockQueue) join() (first <-chan struct{}, leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.place == nil {
		l.place = &place{first: make(chan struct{})}
		go l.wait(l.place)
	}
	p := l.place
	p.waiters++
	return p.first, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		// One call ends the turn, or a busy process would keep it for good.
		if p.waiters--; p.file != nil {
			l.giveUp(p)
		}
	}
}

func (l *lockQueue) wait(p *place) {
	file, err := lockFile(l.path)
	l.mu.Lock()
	defer l.mu.Unlock()
	if err != nil {
		l.place = nil
		return
	}
	close(p.first)
	if p.file = file; p.waiters == 0 {
		l.giveUp(p)
	}
}

func (l *lockQueue) giveUp(p *place) {
	_ = p.file.Close() // nothing was written
	p.file, l.place = nil, nil
}
