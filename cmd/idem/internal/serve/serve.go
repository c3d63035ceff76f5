// Package serve is the front for functions of another program, which it speaks JSON Lines with.
// That program only relays: every decision is made here, or in package tool.
package serve

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"strconv"
	"sync"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/mcpwire"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/tool"
)

// Front is that of this package's records and journal entries.
const Front = "function"

const (
	maxLineBytes = settings.MaxRequestBytes
	maxOpenCalls = 10_000
	maxOpenBytes = 256 << 20 // of their lines
)

type server struct {
	guard *idempotency.Guard
	tools *tool.Guard
	log   *slog.Logger

	writing sync.Mutex
	out     *json.Encoder

	mu        sync.Mutex
	open      map[int64]*call
	openBytes int
	unsent    int           // calls whose answer is not yet written
	idle      chan struct{} // gets a value whenever that falls to zero
	stopped   bool
}

// Serve answers the calls in in, whose keys it keeps apart from other programs' by name.
// When in ends, the calls that are running turn unknown. When ctx ends, Serve goes on until
// no call is open, since the client's functions go on too.
func Serve(ctx context.Context, guard *idempotency.Guard, name string, log *slog.Logger, in io.Reader, out io.Writer) error {
	s := &server{
		guard: guard, tools: tool.NewGuard(guard, name, log), log: log,
		out: json.NewEncoder(out), open: map[int64]*call{}, idle: make(chan struct{}, 1),
	}
	s.out.SetEscapeHTML(false)
	s.send(message{Type: "ready", Protocol: protocol})

	ended := make(chan error, 1)
	go func() {
		err := mcpwire.EachLine(in, maxLineBytes, func(line *mcpwire.Buffer) { s.handle(context.WithoutCancel(ctx), line) })
		s.loseAll()
		ended <- err
	}()
	var err error
	select {
	case err = <-ended:
	case <-ctx.Done():
	}
	for !s.stopIfIdle() {
		<-s.idle
	}
	return err
}

// SayFailed tells a client why there is no server, or no longer one.
func SayFailed(out io.Writer, why string) {
	_ = json.NewEncoder(out).Encode(message{Type: "failed", Message: why}) // the same goes to the log
}

func (s *server) stopIfIdle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = s.unsent == 0
	return s.stopped
}

func (s *server) send(m message) bool {
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.out.Encode(m) == nil
}

func (s *server) find(id int64) *call {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.open[id]
}

func (s *server) handle(ctx context.Context, line *mcpwire.Buffer) {
	if line.Over {
		id, _ := strconv.ParseInt(line.ID(), 10, 64)
		if c := s.find(id); c == nil || !c.take(result{Outcome: notKept}) {
			s.complain(id, fmt.Errorf("the line is longer than %d MiB", maxLineBytes>>20))
		}
		return
	}
	r, err := parseRequest(line.Data)
	c := s.find(r.ID)
	switch {
	case err != nil:
		s.complain(r.ID, err)
	case r.Type == "cancel":
		s.tools.NoteCancellation(sessionOf(&r), strconv.FormatInt(r.ID, 10))
		if c != nil && !r.Running {
			c.leave(result{Outcome: notDone})
		}
	case r.Type == "result" && (c == nil || !c.take(*r.Result)):
		s.send(badMessage(0, fmt.Errorf("call %d is not waiting for a result", r.ID)))
	case r.Type == "call" && c != nil:
		s.send(badMessage(0, fmt.Errorf("the id %d is in use", r.ID)))
	case r.Type == "call":
		s.begin(ctx, r, len(line.Data))
	}
}

// complain answers a bad line. An open call is not ended by it.
func (s *server) complain(id int64, why error) {
	if s.find(id) != nil {
		id, why = 0, fmt.Errorf("call %d: %w", id, why)
	}
	s.send(badMessage(max(id, 0), why))
}

var errStopped = errors.New("the server has stopped")

func (s *server) begin(ctx context.Context, r request, size int) {
	c := newCall(ctx, s, r)
	switch err := s.admit(c, size); {
	case errors.Is(err, errStopped): // the client sends it again, to the next server
		c.end()
		return
	case err != nil:
		c.end()
		s.send(refusal(r.ID, idempotency.NewError(idempotency.ErrStoreUnavailable, idempotency.ID{}, err.Error()+", so this one did not run.")))
		return
	}
	go func() {
		defer s.noteSent()
		defer c.end()
		answer := c.decide()
		s.remove(c, size) // first, as the answer frees its id
		c.answer.Deliver(ctx, func() bool { return s.send(answer) })
	}()
}

func (s *server) admit(c *call, size int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopped:
		return errStopped
	case c.Result != nil && len(s.open) < 2*maxOpenCalls && s.openBytes < 2*maxOpenBytes: // new calls must not crowd out a result
	case len(s.open) >= maxOpenCalls || s.openBytes+size > maxOpenBytes:
		return fmt.Errorf("%d calls are open, with %d MiB", len(s.open), s.openBytes>>20)
	}
	s.open[c.ID] = c
	s.openBytes += size
	s.unsent++
	return nil
}

func (s *server) remove(c *call, size int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.open, c.ID)
	s.openBytes -= size
}

func (s *server) noteSent() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unsent--; s.unsent == 0 {
		select {
		case s.idle <- struct{}{}:
		default:
		}
	}
}

// loseAll acts on the end of the client. Whatever it was running may have had its effect.
func (s *server) loseAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.open {
		c.answer.Cancel()
		c.leave(result{Outcome: failed, Message: "the program ended while the function ran"})
	}
}
