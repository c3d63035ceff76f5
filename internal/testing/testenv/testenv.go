// Package testenv starts the servers that tests need, on loopback, and breaks
// the network in front of them. Whatever it starts ends with the test.
package testenv

import (
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"
)

// patience bounds every wait. It is only reached when something is broken, so
// it is long enough for a heavily loaded machine.
const patience = time.Minute

// Program returns the path of an installed program. If there is none it skips
// the test, or fails it when IDEMPOTENCY_NO_SKIP=1.
func Program(t testing.TB, name, installHint string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		missing(t, name, installHint)
	}
	return path
}

// File is [Program] for a file or a directory that must have been installed.
func File(t testing.TB, path, installHint string) {
	t.Helper()
	if _, err := os.Stat(path); err != nil {
		missing(t, path, installHint)
	}
}

func missing(t testing.TB, name, installHint string) {
	t.Helper()
	if os.Getenv("IDEMPOTENCY_NO_SKIP") == "1" {
		t.Fatalf("%s is not installed, and IDEMPOTENCY_NO_SKIP=1: %s", name, installHint)
	}
	t.Skipf("%s is not installed: %s", name, installHint)
}

// FreePort returns a loopback TCP port that stays the test's own even while
// nothing listens on it, so that a server can restart there.
//
// The port is below the range that systems give to outgoing connections and to
// listeners on port 0. Tests in other processes keep off it because its UDP
// twin is held until this test ends.
func FreePort(t testing.TB) int {
	t.Helper()
	var err error
	for range 1000 {
		port := 10000 + rand.N(10000)
		var twin net.PacketConn
		if twin, err = net.ListenPacket("udp", loopback(port)); err != nil {
			continue
		}
		// A Redis Cluster node also listens 10000 higher.
		if err = canListen(port, port+10000); err != nil {
			twin.Close()
			continue
		}
		t.Cleanup(func() { twin.Close() })
		return port
	}
	t.Fatalf("no free loopback port: %v", err)
	return 0
}

func canListen(ports ...int) error {
	for _, port := range ports {
		l, err := net.Listen("tcp", loopback(port))
		if err != nil {
			return err
		}
		l.Close()
	}
	return nil
}

func loopback(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

func waitUntil(t testing.TB, what string, ok func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ok(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
