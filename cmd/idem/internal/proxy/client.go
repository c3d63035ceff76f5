package proxy

import (
	"context"
	"net/http"
	"time"

	"github.com/idempotency/idempotency/internal/httpio/spool"
)

// slowestRate, in bytes a second, is what a client must keep up beyond its timeout.
const slowestRate = 64 << 10

// A boundedClient keeps a slow client from holding a guarded request's memory, or
// its attempt, for long. A server's own timeouts would also cut streams.
type boundedClient struct {
	http.ResponseWriter
	timeout time.Duration
	rpc     *rpcWriter // what writes to it, for a JSON-RPC call

	// leave, if it is set, gives up the response's place among those being recorded.
	leave func()
}

// clientKey finds the boundedClient in a guarded request's context.
type clientKey struct{}

// maxRecordingBytes bounds the responses that are on their way to the store, which
// copies each several times.
const maxRecordingBytes = 64 << 20

// awaitRecording holds a large response back until there is memory to save it. The
// write has happened, so after half of the attempt's remaining time it goes on anyway.
func (p *Proxy) awaitRecording(ctx context.Context, size int64) {
	if size <= spool.Small {
		return
	}
	if deadline, ok := ctx.Deadline(); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	ctx.Value(clientKey{}).(*boundedClient).leave, _ = p.recording.Enter(ctx, size)
}

// recorded is called once the response is saved, so that a slow client holds up no other.
func (c *boundedClient) recorded() {
	if c.leave != nil {
		c.leave()
		c.leave = nil
	}
}

func (c *boundedClient) deadline(size int64) time.Time {
	return time.Now().Add(c.timeout + time.Duration(size/slowestRate)*time.Second)
}

// expectBody bounds the read of the body. The server lifts the deadline at its end.
func (c *boundedClient) expectBody(length, limit int64) {
	if length < 0 || length > limit {
		length = limit
	}
	if length > 0 {
		_ = http.NewResponseController(c.ResponseWriter).SetReadDeadline(c.deadline(length)) // a closed connection needs none
	}
}

func (c *boundedClient) expectRead(size int) {
	_ = http.NewResponseController(c.ResponseWriter).SetWriteDeadline(c.deadline(int64(size)))
}

func (c *boundedClient) Write(p []byte) (int, error) {
	c.recorded()
	c.expectRead(len(p))
	return c.ResponseWriter.Write(p)
}

func (c *boundedClient) Unwrap() http.ResponseWriter { return c.ResponseWriter }
