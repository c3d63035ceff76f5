package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

const (
	// spareWait is how long a call waits for the spare connection before it also
	// asks the handle for one.
	spareWait = 10 * time.Millisecond
	// dialGrace lets a connection that is no longer needed finish opening, for
	// the next call.
	dialGrace = time.Second
	// spareTerm is how long a connection serves as the spare before another is
	// sought. Only the handle can retire it, as its lifetime is not told to us.
	spareTerm = time.Second

	maxBadConns  = 16
	maxTxWaiters = 1 << 16
)

var errPoolOfOne = errors.New("a transaction needs a second connection to renew its lease: call SetMaxOpenConns with 3 or more")

// A pool shares a handle's connections between the store and the handlers'
// transactions. While any transaction is open it keeps one connection, the
// spare, out of the handle, where neither they nor their handlers can take it.
type pool struct {
	db   *sql.DB
	idle chan *sql.Conn // holds the spare while no call is using it

	mu      sync.Mutex
	spare   *sql.Conn
	term    time.Time       // when the spare is due for relief
	open    int             // transactions
	waiting []chan struct{} // for a turn to open one
}

func newPool(db *sql.DB) *pool { return &pool{db: db, idle: make(chan *sql.Conn, 1)} }

// with lends f a connection, and another if that one is dead or read-only. Some
// drivers call a connection dead after they have sent a statement, so what f
// writes must be safe to repeat.
func (p *pool) with(ctx context.Context, f func(*sql.Conn) error) error {
	return p.untilUsable(func() error { return p.lend(ctx, f) })
}

// untilUsable calls try again while it fails for the connection that it got,
// which it must drop.
func (p *pool) untilUsable(try func() error) error {
	err := try()
	if err == nil {
		return nil
	}
	// Every idle connection may lead to a standby. If a new one does too, so would the next.
	standbys, dead := p.db.Stats().Idle+1, maxBadConns
	for {
		switch {
		case isReadOnly(err) && standbys > 0:
			standbys--
		case errors.Is(err, driver.ErrBadConn) && dead > 0:
			dead--
		default:
			return err
		}
		err = try()
	}
}

func (p *pool) lend(ctx context.Context, f func(*sql.Conn) error) error {
	conn, err := p.get(ctx)
	if err != nil {
		return err
	}
	sound := false
	defer func() { p.put(conn, sound) }()
	if p.isSpare(conn) {
		if err := checkHealth(ctx, conn); err != nil {
			return err
		}
	}
	err = f(conn)
	sound = err == nil || postgresRefused(err)
	if !sound {
		drop(ctx, conn, err)
	}
	return err
}

// checkHealth does for the spare what database/sql does before it reuses a connection.
func checkHealth(ctx context.Context, conn *sql.Conn) error {
	return conn.Raw(func(driverConn any) error {
		if v, ok := driverConn.(driver.Validator); ok && !v.IsValid() {
			return driver.ErrBadConn
		}
		if r, ok := driverConn.(driver.SessionResetter); ok && errors.Is(r.ResetSession(ctx), driver.ErrBadConn) {
			return driver.ErrBadConn
		}
		return nil
	})
}

func (p *pool) isSpare(conn *sql.Conn) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.spare == conn
}

func (p *pool) hasSpare() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.spare != nil
}

// get returns the spare or a connection of the handle's, whichever comes first.
func (p *pool) get(ctx context.Context) (*sql.Conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if p.hasSpare() {
		select {
		case conn := <-p.idle:
			return conn, nil
		case <-time.After(spareWait):
		}
	}

	var failure error
	dialCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	dialed := make(chan *sql.Conn)
	go func() {
		conn, err := p.db.Conn(dialCtx)
		failure = err
		dialed <- conn
		cancel()
	}()
	abandon := func() {
		timer := time.AfterFunc(dialGrace, cancel)
		go func() {
			defer timer.Stop()
			if conn := <-dialed; conn != nil {
				p.put(conn, true)
			}
		}()
	}

	select {
	case conn := <-p.idle:
		abandon()
		return conn, nil
	case <-ctx.Done():
		abandon()
		return nil, fmt.Errorf("waiting for a connection: %w", ctx.Err())
	case conn := <-dialed:
		if conn != nil {
			return conn, nil
		}
	}
	// The transactions may have taken the last connections that the server allows.
	for p.hasSpare() && ctx.Err() == nil {
		select {
		case conn := <-p.idle:
			return conn, nil
		case <-time.After(spareWait):
		}
	}
	return nil, failure
}

// put takes a connection back, and makes it the spare if one is needed.
func (p *pool) put(conn *sql.Conn, sound bool) {
	p.mu.Lock()
	wasSpare := p.spare == conn
	if wasSpare {
		p.spare = nil
	}
	keep := sound && p.open > 0 && p.spare == nil
	if keep {
		p.spare = conn
		p.idle <- conn
		if now := time.Now(); !wasSpare || now.After(p.term) {
			p.term = now.Add(spareTerm)
			if wasSpare {
				go p.relieveSpare()
			}
		}
	}
	p.mu.Unlock()
	if !keep {
		_ = conn.Close() // it fails only if the connection is closed already
	}
}

// relieveSpare swaps the spare for another of the handle's connections. It takes
// before it gives, or a waiting handler could leave the store with none.
func (p *pool) relieveSpare() {
	ctx, cancel := context.WithTimeout(context.Background(), spareTerm)
	defer cancel()
	conn, err := p.db.Conn(ctx)
	if err != nil {
		return // the spare serves another term
	}
	surplus := conn
	p.mu.Lock()
	if p.open > 0 {
		select {
		case surplus = <-p.idle:
		default: // it is in use, and put will close it
			surplus = nil
		}
		p.spare, p.term = conn, time.Now().Add(spareTerm)
		p.idle <- conn
	}
	p.mu.Unlock()
	if surplus != nil {
		_ = surplus.Close() // as in put
	}
}

// enter waits for a turn to open a transaction, which leave gives back. The turns
// leave the handle room for the spare and, if it can, for a handler's own query.
func (p *pool) enter(ctx context.Context) error {
	size := p.db.Stats().MaxOpenConnections
	if size == 1 {
		return errPoolOfOne
	}
	turn := make(chan struct{})
	p.mu.Lock()
	switch {
	case size <= 0 || p.open < max(size-2, 1):
		p.open++
		close(turn)
	case len(p.waiting) == maxTxWaiters:
		p.mu.Unlock()
		return errors.New("too many transactions are waiting for a connection")
	default:
		p.waiting = append(p.waiting, turn)
	}
	p.mu.Unlock()

	select {
	case <-turn:
	case <-ctx.Done():
		if !p.stopWaiting(turn) {
			p.leave()
		}
		return fmt.Errorf("waiting for a transaction to end, in a pool of %d connections: %w", size, ctx.Err())
	}
	if p.hasSpare() {
		return nil
	}
	conn, err := p.get(ctx)
	if err != nil {
		p.leave()
		return err
	}
	p.put(conn, true)
	return nil
}

// stopWaiting reports false if the turn has been given already.
func (p *pool) stopWaiting(turn chan struct{}) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.Index(p.waiting, turn)
	if i >= 0 {
		// The oldest give up first, so moving those before it is cheap.
		copy(p.waiting[1:], p.waiting[:i])
		p.waiting = p.waiting[1:]
	}
	return i >= 0
}

func (p *pool) leave() {
	var unused *sql.Conn
	p.mu.Lock()
	if len(p.waiting) > 0 {
		close(p.waiting[0])
		p.waiting = p.waiting[1:]
	} else if p.open--; p.open == 0 {
		select {
		case unused = <-p.idle:
			p.spare = nil
		default: // put will see to it
		}
	}
	p.mu.Unlock()
	if unused != nil {
		_ = unused.Close() // as in put
	}
}
