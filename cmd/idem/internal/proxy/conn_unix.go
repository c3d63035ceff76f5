//go:build unix

package proxy

import (
	"errors"
	"net"
	"syscall"
)

// isClosed reports whether either side is known to have closed a socket. It does
// not block, as Go's sockets never do, and takes no data.
func isClosed(socket net.Conn) (closed bool) {
	conn, ok := socket.(syscall.Conn)
	if !ok {
		return false
	}
	raw, err := conn.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) {
			var b [1]byte
			n, _, err := syscall.Recvfrom(int(fd), b[:], syscall.MSG_PEEK)
			closed = n == 0 && err == nil || errors.Is(err, syscall.ECONNRESET)
		})
	}
	return closed || err != nil
}
