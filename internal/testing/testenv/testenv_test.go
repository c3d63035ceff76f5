package testenv_test

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const incr = "*2\r\n$4\r\nINCR\r\n$5\r\ncount\r\n"

func send(t *testing.T, addr, request string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	_, err = io.WriteString(conn, request)
	require.NoError(t, err)
	return conn
}

// reply returns the answer to an INCR, or "" if there is none in time.
func reply(conn net.Conn, within time.Duration) string {
	conn.SetReadDeadline(time.Now().Add(within))
	buf := make([]byte, 4)
	n, _ := io.ReadFull(conn, buf)
	return string(buf[:n])
}

func TestFaultProxy(t *testing.T) {
	for _, tc := range []struct {
		name  string
		fault func(*testing.T, *testenv.FaultProxy)
		next  string // the reply to an INCR afterwards, which tells how many were applied
	}{
		{"down refuses", func(t *testing.T, p *testenv.FaultProxy) {
			p.Down()
			_, err := net.Dial("tcp", p.Addr)
			assert.Error(t, err)
		}, ":1\r\n"},
		{"a black hole never answers", func(t *testing.T, p *testenv.FaultProxy) {
			p.BlackHole()
			conn := send(t, p.Addr, incr)
			assert.Empty(t, reply(conn, 50*time.Millisecond))
			p.Down()
		}, ":1\r\n"},
		{"a delay is at least that long", func(t *testing.T, p *testenv.FaultProxy) {
			p.Delay(30 * time.Millisecond)
			start := time.Now()
			assert.Equal(t, ":1\r\n", reply(send(t, p.Addr, incr), time.Minute))
			assert.GreaterOrEqual(t, time.Since(start), 30*time.Millisecond)
		}, ":2\r\n"},
		{"a cut ends open connections", func(t *testing.T, p *testenv.FaultProxy) {
			conn := send(t, p.Addr, incr)
			assert.Equal(t, ":1\r\n", reply(conn, time.Minute))
			p.CutAll()
			_, err := conn.Read(make([]byte, 1))
			assert.ErrorIs(t, err, io.EOF)
		}, ":2\r\n"},
		{"a dropped reply was applied, also if the request came in pieces", func(t *testing.T, p *testenv.FaultProxy) {
			dropped := p.DropReply("count")
			conn := send(t, p.Addr, incr[:len(incr)-4])
			time.Sleep(10 * time.Millisecond)
			io.WriteString(conn, incr[len(incr)-4:])
			assert.Empty(t, reply(conn, time.Minute))
			<-dropped
		}, ":2\r\n"},
		{"a held request arrives after its client has gone", func(t *testing.T, p *testenv.FaultProxy) {
			held := p.Hold("count")
			conn := send(t, p.Addr, incr)
			<-held.Caught
			conn.Close()
			p.CutAll()
			assert.Equal(t, ":1\r\n", reply(send(t, p.Addr, incr), time.Minute))
			held.Deliver()
		}, ":3\r\n"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			p := testenv.NewFaultProxy(t, testenv.StartMiniredis(t).Addr())
			tc.fault(t, p)
			p.Heal()
			assert.Equal(t, tc.next, reply(send(t, p.Addr, incr), time.Minute))
		})
	}
}

func TestKeysExpireInRealTime(t *testing.T) {
	testenv.EachRedis(t, func(t *testing.T, addr string) {
		client := redis.NewClient(&redis.Options{Addr: addr})
		defer client.Close()
		require.NoError(t, client.Set(t.Context(), "brief", "v", 10*time.Millisecond).Err())
		require.NoError(t, client.Set(t.Context(), "lasting", "v", time.Hour).Err())
		time.Sleep(20 * time.Millisecond)
		assert.Equal(t, []any{nil, "v"}, client.MGet(t.Context(), "brief", "lasting").Val())
	})
}

func TestRedisRestartsWithItsPortAndFiles(t *testing.T) {
	server := testenv.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	require.NoError(t, server.Client().Set(t.Context(), "k", "v", 0).Err())
	server.Kill()
	_, err := net.Dial("tcp", server.Addr)
	require.Error(t, err)
	server.Restart()
	assert.Equal(t, "v", server.Client().Get(t.Context(), "k").Val())
}
