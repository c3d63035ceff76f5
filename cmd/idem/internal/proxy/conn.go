package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"math"
	"net"
	"sync/atomic"
)

// A watchedConn can prove that a request was never written to it. It lies above
// TLS, whose own messages are no part of a request.
type watchedConn struct {
	net.Conn
	socket net.Conn // below TLS

	writes   atomic.Int64 // how many have begun; negative once no more may
	starting atomic.Bool  // the next write is the first of a request
}

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

func watchWrites(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		watched := &watchedConn{Conn: conn, socket: conn}
		if secure, ok := conn.(*tls.Conn); ok {
			watched.socket = secure.NetConn()
		}
		return watched, nil
	}
}

// beginRequest returns the count of writes so far, for stopAt.
func (c *watchedConn) beginRequest() int64 {
	c.starting.Store(true)
	return c.writes.Load()
}

// stopAt reports whether there have been only this many writes, and if so refuses all later ones.
func (c *watchedConn) stopAt(writes int64) bool {
	return c.writes.CompareAndSwap(writes, math.MinInt64)
}

var errClosedBeforeWrite = errors.New("the connection was closed before the request was written")

func (c *watchedConn) Write(p []byte) (int, error) {
	// The Transport learns of a close only when its reader is next scheduled, so ask the system.
	if c.starting.Swap(false) && isClosed(c.socket) || c.writes.Add(1) < 0 {
		return 0, errClosedBeforeWrite
	}
	return c.Conn.Write(p)
}

// CloseWrite lets one direction of an upgraded connection end before the other.
func (c *watchedConn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}
