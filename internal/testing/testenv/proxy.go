package testenv

import (
	"bytes"
	"net"
	"slices"
	"sync"
	"testing"
	"time"
)

// A FaultProxy relays TCP connections to a server, and fails on demand. It is
// safe for concurrent use.
//
// It knows no protocol: whatever the server sends next on a connection counts
// as the reply to the last request.
type FaultProxy struct {
	Addr string

	t      testing.TB
	closed chan struct{}
	wg     sync.WaitGroup

	mu        sync.Mutex
	target    string
	listener  net.Listener // nil while down
	links     map[*link]struct{}
	traps     []*trap
	blackHole bool
	delay     time.Duration
}

// A link is a client's connection and the one made for it to the server. The
// proxy's mutex guards its state.
type link struct {
	client, server net.Conn
	swallowed      bool  // bytes were lost, so nothing may follow them
	sprung         *trap // the trap that waits for the server's reply
}

// A trap waits for a request that contains some bytes.
type trap struct {
	contains []byte
	release  chan struct{} // nil if the reply is to be dropped, not the request held
	caught   chan struct{}
	answered chan struct{}
}

// NewFaultProxy starts a healthy proxy in front of the address target.
func NewFaultProxy(t testing.TB, target string) *FaultProxy {
	t.Helper()
	p := &FaultProxy{
		Addr: loopback(FreePort(t)), t: t, target: target,
		closed: make(chan struct{}), links: make(map[*link]struct{}),
	}
	p.Heal()
	t.Cleanup(func() {
		close(p.closed)
		p.Down()
		p.mu.Lock()
		for l := range p.links {
			l.server.Close()
		}
		p.mu.Unlock()
		p.wg.Wait()
	})
	return p
}

// Redirect leads new connections to another address, and leaves the old ones.
func (p *FaultProxy) Redirect(target string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.target = target
}

// Down cuts every connection and refuses new ones.
func (p *FaultProxy) Down() {
	p.mu.Lock()
	if p.listener != nil {
		p.listener.Close()
		p.listener = nil
	}
	p.mu.Unlock()
	p.CutAll()
}

// BlackHole loses whatever is sent either way, on old and new connections.
func (p *FaultProxy) BlackHole() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.blackHole = true
	p.listen()
}

// Delay makes each request wait for d on its way to the server.
func (p *FaultProxy) Delay(d time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.delay = d
}

// CutAll cuts every connection. A held request can still be delivered.
func (p *FaultProxy) CutAll() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for l := range p.links {
		l.cut()
	}
}

// Heal ends Down, BlackHole and Delay, and cuts the connections that lost bytes
// to the black hole. DropReply and Hold stay armed.
func (p *FaultProxy) Heal() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.blackHole, p.delay = false, 0
	for l := range p.links {
		if l.swallowed {
			l.cut()
		}
	}
	p.listen()
}

// DropReply lets the next request that contains the given bytes reach the
// server, and cuts its connection in place of the reply. The channel is closed
// when that has happened.
func (p *FaultProxy) DropReply(contains string) <-chan struct{} {
	return p.arm(contains, nil).answered
}

// Hold keeps back the next request that contains the given bytes, and whatever
// follows it on its connection.
func (p *FaultProxy) Hold(contains string) *HeldRequest {
	tr := p.arm(contains, make(chan struct{}))
	return &HeldRequest{Caught: tr.caught, t: p.t, trap: tr}
}

// A HeldRequest is a request that is stuck in the network.
type HeldRequest struct {
	Caught <-chan struct{} // closed once the request has come

	t    testing.TB
	trap *trap
	once sync.Once
}

// Deliver passes the request on, even if its client has hung up, and waits
// until the server has answered it or closed the connection.
func (h *HeldRequest) Deliver() {
	h.t.Helper()
	h.once.Do(func() { close(h.trap.release) })
	select {
	case <-h.trap.answered:
	case <-time.After(patience):
		h.t.Errorf("no request with %q was answered", h.trap.contains)
	}
}

func (p *FaultProxy) arm(contains string, release chan struct{}) *trap {
	tr := &trap{[]byte(contains), release, make(chan struct{}), make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.traps = append(p.traps, tr)
	return tr
}

func (l *link) cut() {
	l.client.Close()
	if l.sprung == nil {
		l.server.Close()
	}
}

// listen starts to accept connections, unless it does already. p.mu is held.
func (p *FaultProxy) listen() {
	select {
	case <-p.closed: // a timer may call Heal after the test
		return
	default:
	}
	if p.listener != nil {
		return
	}
	listener, err := net.Listen("tcp", p.Addr)
	if err != nil {
		p.t.Errorf("fault proxy: %v", err)
		return
	}
	p.listener = listener
	p.wg.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			p.wg.Go(func() { p.serve(listener, client) })
		}
	})
}

func (p *FaultProxy) serve(from net.Listener, client net.Conn) {
	defer client.Close()
	p.mu.Lock()
	target := p.target
	p.mu.Unlock()
	server, err := net.DialTimeout("tcp", target, patience)
	if err != nil {
		return
	}
	defer server.Close()
	l := &link{client: client, server: server}
	p.mu.Lock()
	if p.listener != from { // it went down meanwhile
		p.mu.Unlock()
		return
	}
	p.links[l] = struct{}{}
	p.mu.Unlock()

	p.wg.Go(func() { p.relayRequests(l) })
	p.relayReplies(l)

	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.links, l)
	if l.sprung != nil {
		close(l.sprung.answered)
	}
}

func (p *FaultProxy) relayRequests(l *link) {
	// Closing only this direction lets the server answer what it has been sent.
	defer l.server.(*net.TCPConn).CloseWrite() //nolint:errcheck // it may be closed already
	const overlap = 1 << 10                    // the most that a trap can match across two reads
	buf := make([]byte, overlap+64<<10)
	for kept := 0; ; {
		n, err := l.client.Read(buf[kept:])
		if err != nil {
			return
		}
		seen := buf[:kept+n]
		pass, delay, tr := p.judgeRequest(l, seen, kept)
		if tr != nil && tr.release != nil {
			select {
			case <-tr.release:
			case <-p.closed:
				return
			}
		}
		if delay > 0 {
			select {
			case <-time.After(delay):
			case <-p.closed:
				return
			}
		}
		if pass {
			if _, err := l.server.Write(seen[kept:]); err != nil {
				return
			}
		}
		kept = copy(buf, seen[max(0, len(seen)-overlap):])
	}
}

// judgeRequest decides the fate of seen[old:]. The bytes before them have gone
// already, and count only as the start of a match.
func (p *FaultProxy) judgeRequest(l *link, seen []byte, old int) (pass bool, delay time.Duration, sprung *trap) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.swallowed = l.swallowed || p.blackHole; l.swallowed {
		return false, 0, nil
	}
	if _, open := p.links[l]; !open || l.sprung != nil {
		return open, p.delay, nil
	}
	for i, tr := range p.traps {
		if bytes.Contains(seen[max(0, old-len(tr.contains)+1):], tr.contains) {
			p.traps = slices.Delete(p.traps, i, i+1)
			l.sprung = tr
			close(tr.caught)
			break
		}
	}
	return true, p.delay, l.sprung
}

func (p *FaultProxy) relayReplies(l *link) {
	buf := make([]byte, 64<<10)
	for {
		n, err := l.server.Read(buf)
		if err != nil {
			return
		}
		p.mu.Lock()
		l.swallowed = l.swallowed || p.blackHole
		swallowed, tr := l.swallowed, l.sprung
		l.sprung = nil
		p.mu.Unlock()
		if tr != nil {
			close(tr.answered)
			if tr.release == nil {
				return
			}
		}
		if !swallowed {
			// If the client has gone, what it sent must still reach the server.
			_, _ = l.client.Write(buf[:n])
		}
	}
}
