//go:build unix

package guides_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

type Email struct {
	To    string `json:"to"`
	Order int    `json:"order"`
	Body  string `json:"body,omitempty"`
}

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) != "mail-server" {
		m.Run()
	} else if err := serveMail(); err != nil {
		log.Fatal(err)
	}
}

// serveMail is an MCP server that adds each email to the file "outbox". It dies after sending one for order 13.
func serveMail() error {
	type status struct {
		Sent bool `json:"sent"`
	}
	server := mcp.NewServer(&mcp.Implementation{Name: "mail"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "send_email"}, func(_ context.Context, _ *mcp.CallToolRequest, e Email) (*mcp.CallToolResult, status, error) {
		outbox, _ := os.ReadFile("outbox")
		err := os.WriteFile("outbox", fmt.Appendln(outbox, e.To, e.Order), 0o600)
		if e.Order == 13 {
			os.Exit(1)
		}
		return nil, status{true}, err
	})
	readOnly := &mcp.ToolAnnotations{ReadOnlyHint: true}
	mcp.AddTool(server, &mcp.Tool{Name: "find_email", Annotations: readOnly}, func(_ context.Context, _ *mcp.CallToolRequest, e Email) (*mcp.CallToolResult, status, error) {
		outbox, err := os.ReadFile("outbox")
		return nil, status{strings.Contains(string(outbox), fmt.Sprintln(e.To, e.Order))}, err
	})
	return server.Run(context.Background(), &mcp.StdioTransport{})
}

func TestTheGuideToAnAgentsTools(t *testing.T) {
	t.Parallel()
	var posted atomic.Int32
	api := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { posted.Add(1) }))
	defer api.Close()
	r := follow(t, "agents.md", api.URL)
	self, err := os.Executable()
	require.NoError(t, err)
	require.NoError(t, os.Symlink(self, filepath.Join(r.dir, "mail-server")))

	var settings struct {
		MCPServers map[string]struct {
			Command string
			Args    []string
		}
	}
	configureHost := func() {
		require.NoError(t, json.Unmarshal([]byte(r.next("json")), &settings))
		require.Equal(t, "idem", settings.MCPServers["mail"].Command)
	}
	mail := func(order int, body string) string { // each in a new session, as after a restart
		cmd := exec.Command(testenv.BuildIdem(t), settings.MCPServers["mail"].Args...)
		cmd.Dir, cmd.Env = r.dir, r.env
		session, err := mcp.NewClient(&mcp.Implementation{Name: "host"}, nil).Connect(t.Context(), &mcp.CommandTransport{Command: cmd}, nil)
		require.NoError(t, err)
		defer session.Close()
		result, _ := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "send_email", Arguments: Email{"a@example.com", order, body}})
		text, _ := json.Marshal(result)
		return string(text)
	}
	configureHost()
	mail(7, "It has shipped.")
	assert.Contains(t, mail(7, "It is on its way."), `"verdict":"repeated"`)
	mail(13, "It has shipped.") // the server dies, and only then does the tool get its intent

	r.run()
	assert.Contains(t, r.output("cat idem.yaml"), "send_email")
	r.write("idem.yaml", r.next("yaml"))
	configureHost()
	mail(881, "It has shipped.")
	assert.Contains(t, mail(881, "It is on its way."), "The new text was not sent")
	assert.Contains(t, mail(13, "It is on its way."), `"verdict":"repeated"`)
	assert.Contains(t, mail(13, "It has shipped."), `"verdict":"reconciled"`)
	assert.Equal(t, "a@example.com 7\na@example.com 13\na@example.com 881\n", r.output("cat outbox"))
	assert.Contains(t, r.run(), "2 attempts")

	r.write("idem.yaml", r.next("yaml"))
	defer r.serve(r.next("sh"))()
	assert.Contains(t, r.run(), "Idempotent-Replayed: true")
	assert.EqualValues(t, 1, posted.Load())

	r.output(`printf '#!/bin/sh\necho sent | tee -a reports\n' > send-report.sh; chmod +x send-report.sh`)
	command := r.next("sh")
	assert.Equal(t, "sent\n", r.output(command))
	assert.Contains(t, r.output(command), "sent\n")
	assert.Equal(t, "sent\n", r.output("cat reports"))
}

func TestAStructWithoutTagsIsToldOfThem(t *testing.T) {
	type untagged struct{ Order int }
	_, _, err := idempotency.Do(t.Context(), guardOn(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{})), idempotency.Task[untagged, string]{
		Name: "send_email", Scope: "acme", Params: untagged{881}, Intent: &idempotency.Intent{Fields: []string{"order"}},
	}, func(context.Context, untagged) (string, error) { return "", nil })
	assert.ErrorContains(t, err, "json tag")
}

func TestARewordedCallOfAFunctionRunsOnce(t *testing.T) {
	ctx, guard, tenant := t.Context(), guardOn(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{})), "acme"
	sent := 0
	send := func(context.Context, Email) (string, error) {
		sent++
		return fmt.Sprint("message ", sent), nil
	}
	for _, email := range []Email{{"a@example.com", 881, "It has shipped."}, {"a@example.com", 881, "It is on its way."}} {
		id, _, err := idempotency.Do(ctx, guard, idempotency.Task[Email, string]{
			Name: "send_email", Scope: tenant, Params: email,
			Intent: &idempotency.Intent{Fields: []string{"to", "order"}, Ignore: []string{"body"}},
		}, send)
		require.NoError(t, err)
		assert.Equal(t, "message 1", id)
	}
}
