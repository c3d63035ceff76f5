package proxy

import (
	"net/http"
	"time"
)

// slowestRate, in bytes a second, is what a client must keep up beyond its timeout.
const slowestRate = 64 << 10

// A boundedClient keeps a slow client from holding a guarded request's memory, or
// its attempt, for long. A server's own timeouts would also cut streams.
type boundedClient struct {
	http.ResponseWriter
	timeout time.Duration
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
	c.expectRead(len(p))
	return c.ResponseWriter.Write(p)
}

func (c *boundedClient) Unwrap() http.ResponseWriter { return c.ResponseWriter }
