package idemmcp_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
)

type entryChannel struct {
	idempotency.Journal
	entries chan idempotency.Entry
}

func (j entryChannel) Append(_ context.Context, e idempotency.Entry) error {
	j.entries <- e
	return nil
}

func shadowCall(id int) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0", "id":%d,"method":"tools/call","params":{"name":"send","arguments":{"to":"a"}}}`, id)
}

func shadowAnswer(request string) string {
	var m struct{ ID json.RawMessage }
	_ = json.Unmarshal([]byte(request), &m)
	return fmt.Sprintf(`{"jsonrpc":"2.0", "id":%s,"result":{"content":[]}}`, m.ID)
}

func TestShadowedCallsAllRunAndAreJournaled(t *testing.T) {
	for name, cfg := range map[string]idemmcp.Config{
		"server": {Name: "mail", Shadow: true},
		"tool":   {Name: "mail", Tools: map[string]idemmcp.Tool{"send": {Shadow: true}}},
	} {
		t.Run(name, func(t *testing.T) {
			j := entryChannel{entries: make(chan idempotency.Entry, 8)}
			guard, err := idempotency.New(struct{ idempotency.Store }{}, idempotency.Config{Journal: j}) // the store panics if it is used
			require.NoError(t, err)
			g, err := idemmcp.New(guard, cfg)
			require.NoError(t, err)
			check := func(effect string, delivered bool) idempotency.ID {
				e := <-j.entries
				assert.Equal(t, "send", e.Operation)
				assert.Equal(t, "content", e.Shadow.KeyFrom)
				assert.Equal(t, effect, e.Shadow.Effect)
				assert.Equal(t, delivered, e.Shadow.Delivered)
				assert.Contains(t, e.Shadow.Fields, "to")
				return e.ID
			}

			for id, format := range []string{"%s", "data: %s\n\n"} {
				w := httptest.NewRecorder()
				g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
					body, _ := io.ReadAll(r.Body)
					assert.Equal(t, shadowCall(id), string(body))
					w.Header().Set("Content-Type", []string{"application/json", "text/event-stream"}[id])
					fmt.Fprintf(w, format, shadowAnswer(string(body)))
				})).ServeHTTP(w, httptest.NewRequest(http.MethodPost, "/", strings.NewReader(shadowCall(id))))
				assert.Equal(t, fmt.Sprintf(format, shadowAnswer(shadowCall(id))), w.Body.String())
			}
			assert.Equal(t, check("done", true), check("done", true))

			client, clientEnd := net.Pipe()
			server, serverEnd := net.Pipe()
			ended := make(chan error)
			go func() { ended <- g.Relay(t.Context(), clientEnd, serverEnd) }()
			toClient, toServer := bufio.NewScanner(client), bufio.NewScanner(server)
			pass := func(from io.Writer, to *bufio.Scanner, line string) {
				fmt.Fprintln(from, line)
				require.True(t, to.Scan())
				require.Equal(t, line, to.Text())
			}
			pass(client, toServer, shadowCall(1))
			pass(client, toServer, `{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}`)
			lost := check("unknown", false)
			pass(client, toServer, shadowCall(2))
			pass(server, toClient, shadowAnswer(shadowCall(2)))
			assert.Equal(t, lost, check("done", true))
			pass(client, toServer, shadowCall(3))
			require.NoError(t, server.Close())
			require.Error(t, <-ended)
			require.NoError(t, client.Close())
			assert.Equal(t, lost, check("unknown", false))
		})
	}
}
