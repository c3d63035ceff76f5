package idemmcp_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// This file has a server and a client that speak raw JSON, and need no socket.

var quiet = slog.New(slog.DiscardHandler)

func newGuards(t *testing.T, cfg idemmcp.Config) (*idempotency.Guard, *idemmcp.Guard) {
	core, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Logger: quiet})
	require.NoError(t, err)
	cfg.Name, cfg.Logger = "mail", quiet
	g, err := idemmcp.New(core, cfg)
	require.NoError(t, err)
	return core, g
}

// bubble runs a test on a fake clock.
func bubble(t *testing.T, test func(*testing.T)) {
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() { time.Sleep(time.Hour) }) // for slow tools and polls to end
		test(t)
	})
}

func parse(s string) jsontree.Value {
	v, err := jsontree.Parse([]byte(s))
	if err != nil {
		panic(fmt.Sprintf("%v: %.200s", err, s))
	}
	return v
}

const defaultTools = `{"name":"send","inputSchema":{"type":"object","properties":{"to":{}}},"annotations":{"idempotentHint":true}},
	{"name":"count","inputSchema":{"type":"object"},"annotations":{"readOnlyHint":true}}`

// A script is a server. Its answer gets the params of a tools/call and the number
// of the call, and returns the response's last member, or nothing for no response.
type script struct {
	mu       sync.Mutex
	tools    string // empty if it is too busy to list them
	serial   bool   // on stdio, it takes one message at a time
	answer   func(params jsontree.Value, n int) string
	rewrite  func(response string) string
	calls    []string // their params
	received []string // everything else but lists
}

func numbered(_ jsontree.Value, n int) string {
	return fmt.Sprintf(`"result":{"content":[{"type":"text","text":"call %d"}]}`, n)
}

func (s *script) set(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
}

func (s *script) count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.calls)
}

func (s *script) respond(message string) string {
	m, last := parse(message), `"result":{}`
	s.mu.Lock()
	switch params := m.Get("params"); m.Get("method").Text() {
	case "tools/list":
		// The tools are on the second page.
		last = `"result":{"tools":[],"nextCursor":"2"}`
		if params.Get("cursor").Text() == "2" {
			last = `"result":{"tools":[` + strings.ReplaceAll(s.tools, "\n", "") + `]}`
		}
		if s.tools == "" {
			last = ""
		}
	case "tools/call":
		s.calls = append(s.calls, params.Raw())
		n, answer := len(s.calls), s.answer
		s.mu.Unlock()
		last = answer(params, n)
		s.mu.Lock()
	default:
		s.received = append(s.received, message)
		if m.Get("method").Kind() == jsontree.Missing {
			last = ""
		}
	}
	rewrite := s.rewrite
	s.mu.Unlock()
	if last == "" || m.Get("id").Kind() == jsontree.Missing {
		return ""
	}
	response := `{"jsonrpc":"2.0","id":` + m.Get("id").Raw() + `,` + last + `}`
	if rewrite != nil {
		return rewrite(response)
	}
	return response
}

func (s *script) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", "application/json")
	io.WriteString(w, s.respond(string(body)))
}

func (s *script) serveEvents(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	w.Header().Set("Content-Type", "text/event-stream")
	for event := []byte("event: message\r\ndata: " + s.respond(string(body)) + "\r\n\r\n"); len(event) > 0; {
		n, _ := w.Write(event[:min(len(event), 7)])
		event = event[n:]
	}
}

// A stdio is a relay with both its ends in hand.
type stdio struct {
	fromClient, fromServer *io.PipeWriter
	toClient               chan string
	ended                  chan error
}

type duplex struct {
	io.Reader
	io.WriteCloser
}

func startStdio(t *testing.T, g *idemmcp.Guard, s *script) *stdio {
	clientIn, fromClient := io.Pipe()
	toClient, clientOut := io.Pipe()
	serverIn, toServer := io.Pipe()
	serverOut, fromServer := io.Pipe()
	c := &stdio{fromClient, fromServer, make(chan string, 100), make(chan error, 1)}
	lines := func(r io.Reader, each func(string)) {
		scanner := bufio.NewScanner(r)
		for scanner.Buffer(nil, 1<<26); scanner.Scan(); {
			each(scanner.Text())
		}
	}
	go lines(toClient, func(line string) { c.toClient <- line })
	go func() {
		defer fromServer.Close()
		var wg sync.WaitGroup
		lines(serverIn, func(line string) {
			wg.Go(func() {
				if response := s.respond(line); response != "" {
					io.WriteString(fromServer, response+"\n")
				}
			})
			if s.serial {
				wg.Wait()
			}
		})
		wg.Wait()
	}()
	go func() {
		defer clientOut.Close()
		c.ended <- g.Relay(context.Background(), duplex{clientIn, clientOut}, duplex{serverOut, toServer})
		close(c.ended)
	}()
	t.Cleanup(func() {
		fromClient.Close()
		<-c.ended
	})
	return c
}

func (c *stdio) write(message string) { io.WriteString(c.fromClient, message+"\n") }

func (c *stdio) roundTrip(message string) string {
	c.write(message)
	return <-c.toClient
}

func post(h http.Handler, message string, headers ...string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest("POST", "/mcp", strings.NewReader(message)), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	h.ServeHTTP(w, r)
	return w
}

// A rig is a client, a guard and a script on one of the fronts.
type rig struct {
	*script
	t         *testing.T
	core      *idempotency.Guard
	roundTrip func(message string) string
	nextID    int64
}

func eachFront(t *testing.T, cfg idemmcp.Config, test func(*testing.T, *rig)) {
	for _, front := range []string{"json", "events", "stdio"} {
		t.Run(front, func(t *testing.T) {
			bubble(t, func(t *testing.T) {
				core, g := newGuards(t, cfg)
				r := &rig{script: &script{tools: defaultTools, answer: numbered}, t: t, core: core, nextID: 1 << 53}
				var endpoint http.Handler = r.script
				if front == "events" {
					endpoint = http.HandlerFunc(r.serveEvents)
				}
				h := g.Middleware(endpoint)
				r.roundTrip = func(message string) string {
					body := post(h, message).Body.String()
					return strings.TrimSpace(strings.TrimPrefix(body, "event: message\r\ndata: "))
				}
				if front == "stdio" {
					r.roundTrip = startStdio(t, g, r.script).roundTrip
				}
				test(t, r)
			})
		})
	}
}

func callMessage(id int64, tool, args string, more ...string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":%q,"arguments":%s%s}}`,
		id, tool, args, strings.Join(append([]string{""}, more...), ","))
}

// call makes a tool call under a new id. more are further members of its params.
func (r *rig) call(tool, args string, more ...string) reply {
	r.t.Helper()
	r.nextID++
	got := readReply(r.t, r.roundTrip(callMessage(r.nextID, tool, args, more...)))
	assert.Equal(r.t, fmt.Sprint(r.nextID), got.Get("id").Raw())
	return got
}

type reply struct {
	jsontree.Value
	texts       []string
	isError     bool
	verdict, id string
}

func readReply(t *testing.T, text string) reply {
	t.Helper()
	require.True(t, json.Valid([]byte(text)), text)
	r := reply{Value: parse(text)}
	result := r.Get("result")
	for item := range result.Get("content").Items() {
		r.texts = append(r.texts, item.Get("text").Text())
	}
	meta := result.Get("_meta").Get("idempotency")
	r.isError, r.verdict, r.id = result.Get("isError").Raw() == "true", meta.Get("verdict").Text(), meta.Get("id").Text()
	return r
}

func (r reply) line() string { return r.texts[len(r.texts)-1] }

func (r reply) record(t *testing.T) idempotency.ID {
	id, err := idempotency.ParseID(r.id)
	require.NoError(t, err)
	return id
}
