//go:build !unix

package proxy

import "net"

// isClosed cannot tell here, so the write goes ahead and counts as sent.
func isClosed(net.Conn) bool { return false }
